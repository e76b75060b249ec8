//! Whether the program did the same at one hook as at the hook that it was written for.

use super::numbers::percent;
use super::{Analysed, NOTABLE};
use crate::model::{Family, Side, fact, param};
use crate::record::Counts;
use crate::stats::Summary;

/// Windows cut a varied flow at random, so shares must differ by this many margins.
const MARGINS_APART: f64 = 2.0;
/// With too few rounds for a margin, they must differ by this much.
const APART_WITHOUT_MARGIN: f64 = 0.05;
/// A smaller difference is ignored, unless one of the arms never gives the verdict at all.
const LEAST_DIFFERENCE: f64 = 0.001;

/// A tc program can't tell an abort from a drop, nor a bounce from a redirect.
#[derive(Clone, Copy, strum::Display)]
enum Fate {
    #[strum(serialize = "passed")]
    Passed,
    #[strum(serialize = "dropped")]
    Dropped,
    #[strum(serialize = "sent on")]
    SentOn,
}

impl Fate {
    fn count(self, counts: &Counts) -> u64 {
        match self {
            Self::Passed => counts.pass,
            Self::Dropped => counts.drop.saturating_add(counts.aborted),
            Self::SentOn => counts.tx.saturating_add(counts.redirect),
        }
    }
}

/// How an arm's program behaved unlike the reference's, with the likely cause.
pub(super) fn difference(case: &Analysed, summary: &Summary) -> Option<String> {
    let reference = reference(case)?;
    for side in Side::BOTH {
        for fate in [Fate::Passed, Fate::Dropped, Fate::SentOn] {
            if let Some(how) = difference_in_fate(summary, reference, side, fate) {
                return Some(how);
            }
        }
    }
    skipped_work(case, summary)
}

/// The arm at which the program has what it was written for.
fn reference<'c>(case: &'c Analysed) -> Option<&'c Summary<'c>> {
    let family = case
        .case
        .facts
        .get(fact::WRITTEN_FOR)
        .unwrap_or(Family::Xdp);
    let preferred = family
        .reference_hooks()
        .iter()
        .filter_map(|&hook| case.arm(hook));
    preferred
        .chain(&case.arms)
        .find(|summary| summary.counts(Side::Receiver).is_some())
}

fn difference_in_fate(
    summary: &Summary,
    reference: &Summary,
    side: Side,
    fate: Fate,
) -> Option<String> {
    let own = summary.counts(side)?;
    let theirs = reference.counts(side)?;
    let shares = |of: &Summary| {
        of.over_rounds(|round| {
            let counts = &round.sample(side)?.counts;
            Some(fate.count(counts) as f64 / counts.seen as f64)
        })
    };
    let difference = shares(summary)?.minus(&shares(reference)?).estimate();
    let mut tolerance = match difference.margin {
        Some(margin) => MARGINS_APART * margin,
        None => APART_WITHOUT_MARGIN,
    };
    if fate.count(&own) > 0 && fate.count(&theirs) > 0 {
        tolerance = tolerance.max(LEAST_DIFFERENCE);
    }
    if difference.value.abs() <= tolerance {
        return None;
    }
    Some(format!(
        "behaved differently: it {fate} {} of the {side}'s skbs, and {} {}. Likely cause: {}",
        percent(own.share(fate.count(&own))),
        reference.label(),
        percent(theirs.share(fate.count(&theirs))),
        likely_cause(&own, &theirs)
    ))
}

fn skipped_work(case: &Analysed, summary: &Summary) -> Option<String> {
    // A user's own tc version pulls what it needs, after we have looked.
    let runs_own_version =
        case.params().has(param::TC_PROGRAM) && summary.label().arm.family() == Some(Family::Tc);
    if runs_own_version || case.case.reads_past_headers != Some(true) {
        return None;
    }
    let counts = summary.counts(Side::Receiver)?;
    let hidden = counts.share(counts.partly_visible);
    if hidden <= NOTABLE {
        return None;
    }
    Some(format!(
        "did less work: the program reads past the headers, and {} of the skbs had non-linear \
         data that it couldn't see",
        percent(hidden)
    ))
}

fn likely_cause(own: &Counts, theirs: &Counts) -> String {
    let mut causes = Vec::new();
    if own.partly_visible > 0 || theirs.partly_visible > 0 {
        causes.push("non-linear data, which a program can't read directly without a pull");
    }
    if own.vlan_tagged > 0 {
        causes.push("the VLAN tag, which is stripped between XDP and tc");
    }
    if (own.packets_per_skb() - theirs.packets_per_skb()).abs() > NOTABLE {
        causes.push("GRO, which merges packets for tc but not for generic XDP");
    }
    if causes.is_empty() {
        causes.push(
            "state or time in the program, or a helper that differs at tc; try `hookbench check`",
        );
    }
    causes.join("; or ")
}
