//! Whether the program did the same at one hook as at the hook that it was written for.

use super::numbers::percent;
use super::{Analysed, NOTABLE, outcome};
use crate::model::{Family, Hook, Link, Offloads, Side, fact, param};
use crate::record::{Counts, Outcome};
use crate::stats::Summary;

/// Windows cut a varied flow at random, so shares must differ by this many margins.
const MARGINS_APART: f64 = 2.0;
/// With too few rounds for a margin, they must differ by this much.
const APART_WITHOUT_MARGIN: f64 = 0.05;
/// A smaller difference is ignored, unless one of the arms never gives the verdict at all.
const LEAST_DIFFERENCE: f64 = 0.001;

/// An arm that never gives a verdict differs once it would have given this many at the other's rate.
const CLEARLY_MISSING: f64 = 20.0;
/// Two audits meet different parts of a capture.
const APART_IN_A_CAPTURE: f64 = 0.1;
const DEVIATIONS_APART: f64 = 4.0;

/// Why an arm is ruled out.
#[derive(Debug, Clone, Copy, PartialEq, strum::Display)]
pub(super) enum Fault {
    #[strum(serialize = "the traffic didn't get through")]
    Stalled,
    #[strum(serialize = "frames that were sent on vanished")]
    Vanishing,
    #[strum(serialize = "the verdicts were not the original's")]
    Verdicts,
    #[strum(serialize = "the packets fared differently after the verdict")]
    Outcomes,
    #[strum(serialize = "the checksums of merged TCP are spoiled")]
    Checksums,
    #[strum(serialize = "the program couldn't see the non-linear data")]
    LessWork,
    #[strum(serialize = "GRO merged the skbs, and this program needs it off at tc")]
    Merged,
}

pub(super) struct Objection {
    pub fault: Fault,
    /// With the figures and the likely cause, to follow the arm's name.
    pub detail: String,
}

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

/// What speaks against an arm, if anything does.
pub(super) fn objection(case: &Analysed, summary: &Summary) -> Option<Objection> {
    summary.label().arm.family()?;
    // A baseline is held against the newer version at its own hook.
    let reference = if summary.label().is_baseline() {
        case.arm(summary.label().arm.clone())
    } else {
        reference(case)
    };
    let findings = [
        (Fault::Outcomes, outcome::escaped(summary)),
        (Fault::Vanishing, outcome::sent_nowhere(case, summary)),
        (
            Fault::Verdicts,
            reference.and_then(|reference| difference_in_verdicts(case, summary, reference)),
        ),
        (
            Fault::Outcomes,
            reference.and_then(|reference| difference_in_outcomes(case, summary, reference)),
        ),
        (Fault::Checksums, spoiled_checksums(summary)),
        (Fault::LessWork, skipped_work(case, summary)),
        (Fault::Merged, gain_from_gro(case, summary)),
    ];
    findings.into_iter().find_map(|(fault, detail)| {
        Some(Objection {
            fault,
            detail: detail?,
        })
    })
}

pub(super) fn written_for(case: &Analysed) -> Family {
    case.case
        .facts
        .get(fact::WRITTEN_FOR)
        .unwrap_or(Family::Xdp)
}

/// Whether the arm that the others should match is one that was given up.
pub(super) fn original_has_stalled(case: &Analysed) -> bool {
    for &hook in written_for(case).reference_hooks() {
        if case.arm(hook).is_some() {
            return false;
        }
        if case.case.stalled.text(&hook.to_string()).is_some() {
            return true;
        }
    }
    false
}

/// Generated traffic is the same in every window. A capture, or someone else's, is not.
fn is_uniform(case: &Analysed) -> bool {
    case.params()
        .get(param::TRAFFIC)
        .is_some_and(|traffic| traffic.is_generated())
}

fn difference_in_verdicts(
    case: &Analysed,
    summary: &Summary,
    reference: &Summary,
) -> Option<String> {
    for side in Side::BOTH {
        for fate in [Fate::Passed, Fate::Dropped, Fate::SentOn] {
            if let Some(how) = difference_in_fate(case, summary, reference, side, fate) {
                return Some(how);
            }
        }
    }
    None
}

fn difference_in_outcomes(
    case: &Analysed,
    summary: &Summary,
    reference: &Summary,
) -> Option<String> {
    type Count = fn(&Outcome) -> u64;
    let own = summary.arm.outcome.as_ref()?;
    let theirs = reference.arm.outcome.as_ref()?;
    let tolerance = if is_uniform(case) {
        NOTABLE
    } else {
        APART_IN_A_CAPTURE
    };
    let counts: [(&str, Count); 4] = [
        ("delivered", |outcome| outcome.delivered),
        ("returned", |outcome| outcome.returned),
        ("redirected", |outcome| outcome.redirected),
        ("dropped", |outcome| outcome.dropped),
    ];
    for (what, count) in counts {
        let [own_share, their_share] = [own, theirs].map(|outcome| outcome.share(count(outcome)));
        // A program may decide by chance or by hash, so few frames need a wider berth.
        let variance = |share: f64, of: &Outcome| share * (1.0 - share) / of.offered.max(1) as f64;
        let chance =
            DEVIATIONS_APART * (variance(own_share, own) + variance(their_share, theirs)).sqrt();
        if (own_share - their_share).abs() > tolerance.max(chance) {
            let loser = if own.share(own.vanished()) > theirs.share(theirs.vanished()) {
                own
            } else {
                theirs
            };
            let mut how = format!(
                "behaved differently: it {what} {} of the frames, and {} {}",
                percent(own_share),
                reference.label(),
                percent(their_share)
            );
            if loser.vanished() > 0 {
                how += &format!(". Where they vanished, {}", outcome::kernels_reason(loser));
            }
            return Some(how);
        }
    }
    None
}

fn spoiled_checksums(summary: &Summary) -> Option<String> {
    let outcome = summary
        .arm
        .outcome
        .as_ref()
        .filter(|outcome| outcome.checksum_edits > 0)?;
    Some(format!(
        "changed the TCP checksum of merged skbs that it sent on, {} of the frames. A merged skb \
         holds only the pseudo-header's sum, so an update that suits a single frame spoils it",
        percent(outcome.share(outcome.checksum_edits))
    ))
}

/// The arm at which the program has what it was written for.
fn reference<'c>(case: &'c Analysed) -> Option<&'c Summary<'c>> {
    let preferred = written_for(case)
        .reference_hooks()
        .iter()
        .filter_map(|&hook| case.arm(hook));
    preferred
        .chain(&case.arms)
        .find(|summary| summary.counts(Side::Receiver).is_some())
}

fn difference_in_fate(
    case: &Analysed,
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
    let is_missing_from = |one: &Counts, other: &Counts| {
        fate.count(one) == 0 && other.share(fate.count(other)) * one.seen as f64 >= CLEARLY_MISSING
    };
    let only_one_has_it =
        is_uniform(case) && (is_missing_from(&own, &theirs) || is_missing_from(&theirs, &own));
    if difference.value.abs() <= tolerance && !only_one_has_it {
        return None;
    }
    Some(format!(
        "behaved differently: it {fate} {} of the {side}'s skbs, and {} {}. Likely cause: {}",
        percent(own.share(fate.count(&own))),
        reference.label(),
        percent(theirs.share(fate.count(&theirs))),
        if summary.label().is_baseline() {
            "the versions decide differently, so their times are of different work".into()
        } else {
            likely_cause(&own, &theirs)
        }
    ))
}

fn runs_own_version(case: &Analysed, summary: &Summary) -> bool {
    case.params().has(param::TC_PROGRAM) && summary.label().arm.family() == Some(Family::Tc)
}

/// The export's commands turn GRO off, so figures that were made with it aren't the export's.
fn gain_from_gro(case: &Analysed, summary: &Summary) -> Option<String> {
    let what = case.case.broken_by_merging.as_ref()?;
    let per_skb = summary.counts(Side::Receiver)?.packets_per_skb();
    // What the sender has merged is about as merged for generic XDP. That arm also meets a few
    // skbs that GRO was holding when it was attached.
    let at_xdp = case
        .arm(Hook::Xdpgeneric)
        .and_then(|arm| arm.counts(Side::Receiver));
    let is_by_sender = case.params().get(param::OFFLOADS) == Some(Offloads::Tso)
        || case.params().get(param::LINK) == Some(Link::Tap)
        || at_xdp.is_some_and(|counts| 2.0 * (counts.packets_per_skb() - 1.0) > per_skb - 1.0);
    let is_export =
        summary.label().arm.family() == Some(Family::Tc) && !runs_own_version(case, summary);
    (is_export && !is_by_sender && per_skb > 1.0 + NOTABLE).then(|| {
        format!(
            "ran on skbs that GRO had merged, {per_skb:.1} frames each. The program {what}, so its \
             export needs GRO off: compare the hooks under --offloads wire"
        )
    })
}

fn skipped_work(case: &Analysed, summary: &Summary) -> Option<String> {
    // A user's own tc version pulls what it needs, after we have looked.
    if runs_own_version(case, summary) || case.case.reads_past_headers != Some(true) {
        return None;
    }
    let counts = summary.counts(Side::Receiver)?;
    let hidden = counts.share(counts.partly_visible);
    if hidden <= NOTABLE {
        return None;
    }
    Some(format!(
        "did less work: the program may read past the headers, and {} of the skbs had non-linear \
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
