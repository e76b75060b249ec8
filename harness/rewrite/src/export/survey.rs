//! Which rows of the table of differences apply to a program.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use strum::VariantArray;

use crate::Selection;
use crate::bytecode::usage::{Reach, Usage};
use crate::bytecode::{Code, Refusal};
use crate::unlinked::Unlinked;
use hookbench_record::model::{Act, HookDifference, Remedy};

/// As `license_is_gpl_compatible` has them.
const GPL_COMPATIBLE: [&str; 6] = [
    "GPL",
    "GPL v2",
    "GPL and additional rights",
    "Dual BSD/GPL",
    "Dual MIT/GPL",
    "Dual MPL/GPL",
];
/// A page, less XDP's headroom and the shared info.
const FIRST_PAGE: Reach = Reach::Bytes(3520);
/// The verdicts after which libxdp's dispatcher goes on to the next program, unless it is told otherwise.
const CHAIN_CALLS: [(&str, bool); 5] = [
    ("XDP_ABORTED", false),
    ("XDP_DROP", false),
    ("XDP_PASS", true),
    ("XDP_TX", false),
    ("XDP_REDIRECT", false),
];

/// What a program and its stages do with a packet. A place is a file and a line, where the object has them.
pub struct Survey {
    pub reach: Reach,
    pub reach_place: Option<String>,
    /// Each with its cause, as in "resizes packets (my.c:12)".
    pub differences: BTreeMap<HookDifference, String>,
    ipv4_reach: Reach,
    acts: BTreeSet<Act>,
    has_indirect_access: bool,
}

impl Survey {
    pub(super) fn new(usage: &Usage, source: &Unlinked) -> Self {
        let with_cause = |&difference| {
            let act = usage.cause_of(difference)?;
            let cause = match source.place(usage.acts[&act]) {
                Some(place) => format!("{act} ({place})"),
                None => act.to_string(),
            };
            Some((difference, cause))
        };
        let all = HookDifference::VARIANTS.iter();
        Self {
            reach: usage.reach,
            reach_place: source.place(usage.reach_line),
            differences: all.filter_map(with_cause).collect(),
            ipv4_reach: usage.ipv4_reach,
            acts: usage.acts.keys().copied().collect(),
            has_indirect_access: usage.has_indirect_access,
        }
    }

    /// Whether the two exports put the same code around their programs, and nothing into them that
    /// costs more at tc. Their times then differ at tc as they do at XDP.
    pub fn adds_as_much_as(&self, other: &Self) -> bool {
        use Act::*;
        const DEARER_AT_TC: [Act; 7] = [
            GrowsHead,
            ShrinksHead,
            GrowsTail,
            ShrinksTail,
            Redirects,
            JudgesMtu,
            TailCalls,
        ];
        (self.reach, self.ipv4_reach) == (other.reach, other.ipv4_reach)
            && self.acts == other.acts
            && !self.has_indirect_access
            && !other.has_indirect_access
            && !DEARER_AT_TC.iter().any(|act| self.acts.contains(act))
    }

    pub fn reads_past_headers(&self) -> bool {
        self.reach > Reach::HEADERS
    }

    /// What it does that a merged skb can break, if anything.
    pub fn broken_by_merging(&self) -> Option<String> {
        self.differences.get(&HookDifference::Gro).cloned()
    }
}

/// What the code does, and what follows from the rest of its object.
pub(super) fn usage(programs: &[&Code], selection: &Selection, source: &Unlinked) -> Result<Usage> {
    let usage = Usage::of(programs, &source.symbols());
    let mut usage = usage.map_err(|refusal| source.explain(&refusal))?;
    if let Some(&line) = usage.acts.get(&Act::Redirects)
        && !GPL_COMPATIBLE.contains(&&*selection.object.license)
    {
        usage.acts.insert(Act::RedirectsWithoutGpl, line);
    }
    if selection.takes_fragments() && usage.reach > FIRST_PAGE {
        usage.acts.insert(Act::ReadsPastFirstPage, usage.reach_line);
    }
    let config = format!("_{}", selection.function);
    let is_changed = |(verdict, goes_on): &(&str, bool)| {
        let btf = source.btf.as_ref();
        let set = btf.and_then(|btf| btf.map_field(&config, verdict));
        set.is_some_and(|set| (set != 0) != *goes_on)
    };
    if CHAIN_CALLS.iter().any(is_changed) {
        let line = programs[0].ops().find_map(|op| op.line);
        usage.acts.insert(Act::ChangesChainCalls, line);
    }
    Ok(usage)
}

pub(super) fn refuse(usage: &Usage, source: &Unlinked) -> Result<()> {
    for &difference in HookDifference::VARIANTS {
        let row = difference.row();
        if row.remedy == Remedy::Refusal
            && let Some(act) = usage.cause_of(difference)
        {
            let cause = source.explain(&Refusal {
                reason: format!("it {act}"),
                line: usage.acts[&act],
            });
            bail!(
                "{cause}\nAt tc {}. `export --force` writes the object all the same",
                row.what
            );
        }
    }
    Ok(())
}
