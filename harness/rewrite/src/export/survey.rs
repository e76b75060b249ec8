//! Decides which rows of `HookDifference` apply to a program.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use strum::VariantArray;

use crate::Selection;
use crate::bytecode::chain::Pulls;
use crate::bytecode::pull::{Cause, EarlyPull};
use crate::bytecode::usage::{PacketUsage, Reach};
use crate::bytecode::{Bytecode, Refusal};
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

/// What a program and its stages do with a packet, and what their export does about that.
pub struct ProgramAnalysis {
    pub pulls: Pulls,
    /// Why the export may pull more than a packet needs.
    pub excess_pull: Option<Slowdown>,
    /// Why it needs GRO off.
    pub gro_off: Option<Slowdown>,
    /// Each with its cause, as in "resizes packets (my.c:12)".
    pub differences: BTreeMap<HookDifference, String>,
    usage: PacketUsage,
}

/// Something in a program that makes its export slower than a port by hand might be.
#[derive(Debug, Clone)]
pub struct Slowdown {
    /// A predicate of "the program", with the source line.
    pub cause: String,
    /// What to change, in the imperative.
    pub remedy: Option<String>,
}

impl Slowdown {
    fn of_early_pull(pull: EarlyPull, source: &Unlinked) -> Self {
        let [at, needed_by] = [pull.at, pull.needed_by].map(|op| source.place(op.line));
        let (need, meet_it) = match pull.needed_by.is_jump() {
            true => ("a bounds check", "make that check"),
            false => ("a use of the packet or its length", "do that"),
        };
        let (cause, remedy) = match pull.cause {
            Cause::SideEffect => (
                format!("has a side effect{at} before {need}{needed_by}"),
                format!("{meet_it} before the side effect"),
            ),
            Cause::Draw => (
                format!("reads a clock or a random number{at} before {need}{needed_by}"),
                format!("{meet_it} first"),
            ),
            Cause::Use => (
                format!("uses the packet in a way that can't be followed{at}"),
                "compare a packet pointer with a freshly loaded data_end, by > or <=, or call bpf_xdp_load_bytes".into(),
            ),
            Cause::Call => (
                format!(
                    "has a callback, or a function with no spare argument{at}, before or around {need}{needed_by}"
                ),
                format!("{meet_it} in the caller, or in a plain loop"),
            ),
        };
        let remedy = Some(remedy);
        Self { cause, remedy }
    }

    /// The refusal's reason is a clause that begins with "it", and may have a remedy after a semicolon.
    fn of_obstacle(refusal: &Refusal, source: &Unlinked) -> Self {
        let (cause, remedy) = refusal.reason.split_once("; ").unzip();
        let cause = cause.unwrap_or(&refusal.reason).trim_start_matches("it ");
        Self {
            cause: format!("{cause}{}", source.place(refusal.line)),
            remedy: remedy.map(String::from),
        }
    }
}

impl ProgramAnalysis {
    /// `obstacle` is what ruled the fast form out.
    pub(super) fn new(
        usage: PacketUsage,
        pulls: Pulls,
        obstacle: Option<Refusal>,
        source: &Unlinked,
    ) -> Self {
        let cause = |act: Act| format!("{act}{}", source.place(usage.acts[&act]));
        let with_cause = |&difference| Some((difference, cause(usage.cause_of(difference)?)));
        let gro_off = usage.cause_of(HookDifference::Gro).map(|act| Slowdown {
            cause: cause(act),
            remedy: act.way_to_keep_gro().map(String::from),
        });
        let excess_pull = match pulls {
            Pulls::Late(Some(early)) => Some(Slowdown::of_early_pull(early, source)),
            _ => obstacle.map(|refusal| Slowdown::of_obstacle(&refusal, source)),
        };
        Self {
            pulls,
            excess_pull,
            gro_off,
            differences: HookDifference::VARIANTS
                .iter()
                .filter_map(with_cause)
                .collect(),
            usage,
        }
    }

    /// Whether both exports wrap their programs in the same code, have the same bounds checks, and
    /// call nothing that costs more at tc. Their times then differ by as much at tc as at XDP.
    pub fn has_same_overhead_as(&self, other: &Self) -> bool {
        const COSTLIER_AT_TC: [Act; 4] =
            [Act::Resizes, Act::Redirects, Act::ChecksMtu, Act::TailCalls];
        let (a, b) = (&self.usage, &other.usage);
        let checks = |of: &PacketUsage| {
            BTreeSet::from_iter(of.reaches.iter().flat_map(BTreeMap::values).copied())
        };
        checks(a) == checks(b)
            && self.excess_pull.is_none()
            && other.excess_pull.is_none()
            && a.acts.keys().eq(b.acts.keys())
            && !(a.has_indirect_access || b.has_indirect_access)
            && !COSTLIER_AT_TC.iter().any(|&act| a.may(act))
    }

    pub fn is_written_to_bounce(&self) -> bool {
        self.usage.has_literal_tx
    }

    pub fn may_edit_packets(&self) -> bool {
        self.usage.may(Act::Writes) || self.usage.may(Act::Resizes)
    }

    pub fn reads_past_headers(&self) -> bool {
        self.usage.reach > Reach::HEADERS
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
