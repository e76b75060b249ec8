//! Decides which rows of `HookDifference` apply to a program.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use strum::VariantArray;

use crate::Selection;
use crate::bytecode::usage::{PacketUsage, Reach};
use crate::bytecode::{Bytecode, LineInfo, Refusal};
use crate::source_line;
use crate::unlinked::Unlinked;
use hookbench_record::model::{Act, HookDifference, Remedy};

/// The list in the kernel's `license_is_gpl_compatible`.
const GPL_COMPATIBLE: [&str; 6] = [
    "GPL",
    "GPL v2",
    "GPL and additional rights",
    "Dual BSD/GPL",
    "Dual MIT/GPL",
    "Dual MPL/GPL",
];
/// A page, less `XDP_PACKET_HEADROOM` and `skb_shared_info`.
const FIRST_PAGE: Reach = Reach::Bytes(3520);
/// Whether, by default, libxdp's dispatcher runs the next program after each verdict.
const CHAIN_CALLS: [(&str, bool); 5] = [
    ("XDP_ABORTED", false),
    ("XDP_DROP", false),
    ("XDP_PASS", true),
    ("XDP_TX", false),
    ("XDP_REDIRECT", false),
];

/// What a program and its stages do with a packet.
pub struct ProgramAnalysis {
    pub reach: Reach,
    /// The file and line that decide `reach`, if the object has line info.
    pub reach_location: Option<String>,
    /// Each with its cause, as in "resizes packets (my.c:12)".
    pub differences: BTreeMap<HookDifference, String>,
    usage: PacketUsage,
}

impl ProgramAnalysis {
    pub(super) fn new(usage: PacketUsage, source: &Unlinked) -> Self {
        let location =
            |line: Option<LineInfo>| Some(source_line(line?, source.btf.as_ref()?)?.place());
        let with_cause = |&difference| {
            let act = usage.cause_of(difference)?;
            let at = location(usage.acts[&act]).map_or(String::new(), |at| format!(" ({at})"));
            Some((difference, format!("{act}{at}")))
        };
        let all = HookDifference::VARIANTS.iter();
        Self {
            reach: usage.reach,
            reach_location: location(usage.reach_line),
            differences: all.filter_map(with_cause).collect(),
            usage,
        }
    }

    /// Whether both exports wrap their programs in the same code, and neither calls anything that
    /// costs more at tc. Their times then differ by as much at tc as at XDP.
    pub fn has_same_overhead_as(&self, other: &Self) -> bool {
        const COSTLIER_AT_TC: [Act; 4] =
            [Act::Resizes, Act::Redirects, Act::ChecksMtu, Act::TailCalls];
        let (a, b) = (&self.usage, &other.usage);
        (a.reach, a.ipv4_reach) == (b.reach, b.ipv4_reach)
            && a.acts.keys().eq(b.acts.keys())
            && !(a.has_indirect_access || b.has_indirect_access)
            && !COSTLIER_AT_TC.iter().any(|&act| a.may(act))
    }

    pub fn reads_past_headers(&self) -> bool {
        self.reach > Reach::HEADERS
    }

    /// Why GRO must be off, if it must.
    pub fn why_gro_must_be_off(&self) -> Option<String> {
        self.differences.get(&HookDifference::Gro).cloned()
    }
}

/// Analyses the code, and adds what follows from the licence, the section and libxdp's config.
pub(super) fn usage(
    programs: &[&Bytecode],
    selection: &Selection,
    source: &Unlinked,
) -> Result<PacketUsage> {
    let mut usage = PacketUsage::of(programs, &source.symbols).map_err(|r| source.explain(r))?;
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

pub(super) fn check_refusals(usage: &PacketUsage, source: &Unlinked) -> Result<()> {
    for &difference in HookDifference::VARIANTS {
        let (remedy, what) = (difference.row().remedy, difference.row().what);
        if remedy == Remedy::Refusal
            && let Some(act) = usage.cause_of(difference)
        {
            let cause = source.explain(Refusal {
                reason: format!("it {act}"),
                line: usage.acts[&act],
            });
            bail!("{cause}\nAt tc {what}. `export --force` writes the object all the same");
        }
    }
    Ok(())
}
