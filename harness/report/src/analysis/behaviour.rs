//! Whether the program did the same at one hook as at the hook that it was written for.

use std::mem::discriminant;

use itertools::Itertools;

use super::measured::Measured;
use super::shares::{Count, NOTABLE, are_clearly_merged, proportions_differ, shares_differ};
use crate::stats::{Pairing, Summary};
use hookbench_record::model::{Family, Hook, HookDifference, Label, Link, Offloads, Side};
use hookbench_record::{Checked, Counts, Outcome};

/// An arm that never gives a verdict differs once it would have given this many at the other's rate.
const CLEARLY_MISSING: f64 = 20.0;
/// Two audits meet different parts of a capture.
const APART_IN_A_CAPTURE: f64 = 0.1;

/// The kernel's names for the program's own drops, and for those of a transport layer that did get the packet.
const NO_CAUSE_OF_VANISHING: [&str; 7] = [
    "XDP",
    "TC_INGRESS",
    "NO_SOCKET",
    "SOCKET_",
    "TCP_",
    "UDP_",
    "PROTO_MEM",
];

/// What speaks against an arm. A share is of its frames, unless it says otherwise.
#[derive(Debug, Clone, PartialEq)]
pub enum Fault {
    /// The traffic didn't get through it, so it has no rounds.
    Stalled { cause: String },
    /// It delivered what the program didn't pass.
    Escaped { share: f64 },
    /// What it bounced or redirected didn't come out. `None` where that wasn't counted.
    Vanished { share: Option<f64>, loss: Loss },
    /// `shares` are of a side's skbs: its own, and those of `reference`.
    Verdicts {
        fate: Fate,
        side: Side,
        shares: [f64; 2],
        reference: Label,
        causes: Vec<Cause>,
    },
    Outcomes {
        fate: Fate,
        shares: [f64; 2],
        reference: Label,
        loss: Option<Loss>,
    },
    /// It changed the checksums of merged TCP that it sent on.
    Checksums { share: f64 },
    /// This share of the skbs had data that the program reads, and couldn't see.
    LessWork { share: f64 },
    /// Its figures are with GRO, which the program's export turns off because of `what` it does.
    Merged { frames_per_skb: f64, what: String },
    /// `check` found a packet that it treats differently from the original.
    Unlike { how: String },
}

impl Fault {
    /// Whether the two differ in their figures at most.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Vanished { loss: own, .. }, Self::Vanished { loss: theirs, .. }) => {
                discriminant(own) == discriminant(theirs)
            }
            (Self::Verdicts { causes: own, .. }, Self::Verdicts { causes: theirs, .. }) => {
                own == theirs
            }
            (Self::Outcomes { loss: own, .. }, Self::Outcomes { loss: theirs, .. }) => {
                own == theirs
            }
            (Self::Stalled { .. }, _) => self == other,
            _ => discriminant(self) == discriminant(other),
        }
    }
}

/// What was done with a packet.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    Passed,
    Dropped,
    Aborted,
    Bounced,
    /// Bounced or redirected.
    SentOn,
    Resized,
    /// Delivered, and then found to have no socket or a wrong checksum.
    Rejected,
    Delivered,
    Forwarded,
    Returned,
    Redirected,
}

/// Why frames arrived nowhere.
#[derive(Debug, Clone, PartialEq)]
pub enum Loss {
    Oversize {
        longest: u64,
        mtu: Option<usize>,
    },
    NoRedirectTarget,
    /// They were merged, so many frames to an skb.
    Merged {
        frames_per_skb: u64,
    },
    TapHasNoOtherEnd,
    LoopbackHasNoOtherEnd,
    PeerRunsNoNapi,
    /// The reason that the `kfree_skb` tracepoint gave most often.
    Kernel(Option<String>),
}

/// Why verdicts may have differed.
#[derive(Debug, Clone, PartialEq)]
pub enum Cause {
    NonLinear,
    VlanTag,
    Gro,
    /// The same, where the program has the kernel judge a length.
    GroAndMtu,
    /// What `check` saw.
    Checked(String),
}

pub fn fault(case: &Measured, summary: &Summary) -> Option<Fault> {
    // It may have rounds from other runs.
    if let Some(cause) = case.case.stalled.get(summary.label().clone()) {
        let cause = cause.into();
        return Some(Fault::Stalled { cause });
    }
    summary.label().arm.family()?;
    // How a baseline differs from the program is no fault of its hook.
    let reference = reference(case).filter(|_| !summary.label().is_baseline());
    escaped(summary)
        .or_else(|| sent_nowhere(case, summary))
        .or_else(|| difference_in_verdicts(case, summary, reference?))
        .or_else(|| difference_in_outcomes(case, summary, reference?))
        .or_else(|| spoiled_checksums(summary))
        .or_else(|| skipped_work(case, summary))
        .or_else(|| gain_from_gro(case, summary))
        .or_else(|| found_by_check(case, summary))
}

/// What it does to frames that is wrong whatever any other arm does.
pub fn fault_of_its_own(case: &Measured, summary: &Summary) -> Option<Fault> {
    summary.label().arm.family()?;
    escaped(summary)
        .or_else(|| sent_nowhere(case, summary))
        .or_else(|| spoiled_checksums(summary))
}

fn found_by_check(case: &Measured, summary: &Summary) -> Option<Fault> {
    let Some(Checked::Unlike { how }) = &case.case.checked else {
        return None;
    };
    is_moved(case, summary.label()).then(|| Fault::Unlike { how: how.clone() })
}

/// Whether this arm runs a user's program at the hook that it wasn't written for.
pub fn is_moved(case: &Measured, label: &Label) -> bool {
    let is_at_other_hook = label
        .arm
        .family()
        .is_some_and(|family| family != written_for(case));
    is_at_other_hook && !label.is_baseline() && case.users_program().is_some()
}

pub fn written_for(case: &Measured) -> Family {
    case.case.written_for.unwrap_or(Family::Xdp)
}

/// Whether the arm that the others should match is one that was given up.
pub fn original_has_stalled(case: &Measured) -> bool {
    for &hook in written_for(case).reference_hooks() {
        if case.case.stalled.has(Label::of(hook)) {
            return true;
        }
        if case.arm(hook).is_some() {
            return false;
        }
    }
    false
}

/// Passed frames that reached no transport layer at any hook.
#[derive(Debug, Clone, PartialEq)]
pub struct Undelivered {
    pub loss: Loss,
    /// They arrive without a program. Otherwise they may just be addressed to no one.
    pub is_the_programs_doing: bool,
}

pub fn undelivered(case: &Measured) -> Option<Undelivered> {
    let vanishes = |outcome: &Outcome| outcome.share(outcome.undelivered()) > NOTABLE;
    let with_program = case
        .case
        .arms
        .iter()
        .filter(|arm| arm.label.arm != Hook::None.into());
    let mut outcomes = with_program.filter_map(|arm| arm.worst_outcome(Outcome::undelivered));
    let first = outcomes.next()?;
    let without_program = case.arm(Hook::None).and_then(|none| none.arm.outcome());
    (vanishes(first) && outcomes.all(vanishes)).then(|| Undelivered {
        loss: kernels_reason(first),
        is_the_programs_doing: without_program.is_some_and(|outcome| !vanishes(&outcome)),
    })
}

/// Generated traffic has a receiver, except for a tap's GSO frames.
pub fn finds_no_socket(case: &Measured) -> bool {
    let is_refused = |outcome: &Outcome| {
        let count = outcome.drop_reasons.get("NO_SOCKET");
        count.is_some_and(|&count| outcome.share(count) > NOTABLE)
    };
    let is_gso_on_tap =
        case.params.link == Some(Link::Tap) && case.receiver_counts().any(are_clearly_merged);
    is_uniform(case) && !is_gso_on_tap && case.outcomes().any(is_refused)
}

fn kernels_reason(outcome: &Outcome) -> Loss {
    let is_a_cause = |reason: &str| {
        let mut no_causes = NO_CAUSE_OF_VANISHING.iter();
        !no_causes.any(|start| reason.starts_with(start))
    };
    let reasons = outcome.drop_reasons.iter();
    let causes = reasons.filter(|(reason, _)| is_a_cause(reason));
    let commonest = causes.max_by_key(|(_, count)| **count);
    Loss::Kernel(commonest.map(|(reason, _)| reason.clone()))
}

/// The arm at which the program has what it was written for.
fn reference<'c>(case: &'c Measured) -> Option<&'c Summary<'c>> {
    let hooks = written_for(case).reference_hooks().iter();
    hooks
        .filter_map(|&hook| case.arm(hook))
        .chain(&case.arms)
        .find(|summary| summary.counts(Side::Receiver).is_some())
}

/// Generated traffic is the same in every window. A capture, or someone else's, is not.
pub fn is_uniform(case: &Measured) -> bool {
    let traffic = case.params.traffic.clone();
    traffic.is_some_and(|traffic| traffic.is_generated())
}

fn escaped(summary: &Summary) -> Option<Fault> {
    let escaped = |of: &Outcome| of.taken_by_stack().saturating_sub(of.passed);
    let outcome = summary.arm.worst_outcome(escaped)?;
    let share = outcome.share(escaped(outcome));
    (share > NOTABLE).then_some(Fault::Escaped { share })
}

fn sent_nowhere(case: &Measured, summary: &Summary) -> Option<Fault> {
    let link = case.params.link;
    let peer_runs_no_napi = summary.label().arm == Hook::Xdpdrv.into()
        && link == Some(Link::Veth)
        && case.params.offloads != Some(Offloads::Gro);
    let Some(outcome) = summary.arm.worst_outcome(Outcome::sent_nowhere) else {
        let bounces = case.receiver_counts().any(|counts| counts.tx > 0);
        return (peer_runs_no_napi && bounces).then_some(Fault::Vanished {
            share: None,
            loss: Loss::PeerRunsNoNapi,
        });
    };
    let lost = outcome.sent_nowhere();
    if lost as f64 <= NOTABLE * outcome.sent_on as f64 {
        return None;
    }
    let redirects = |counts: Counts| counts.redirect > counts.tx;
    let merging = |arm: &Summary| {
        Some(arm.counts(Side::Receiver)?.packets_per_skb()).filter(|&frames| frames >= 2.0)
    };
    let got_none_out = |arm: &Summary| {
        let outcome = arm.arm.outcome();
        outcome.is_some_and(|outcome| {
            outcome.sent_on > 0 && outcome.redirected + outcome.returned == 0
        })
    };
    let single_frames_fail_too = case
        .arms
        .iter()
        .any(|arm| merging(arm).is_none() && got_none_out(arm));
    let any_was_redirected = case.outcomes().any(|outcome| outcome.redirected > 0);
    let loss = if outcome.oversize >= lost / 2 && outcome.oversize > 0 {
        Loss::Oversize {
            longest: outcome.longest_sent,
            mtu: case.params.mtu,
        }
    } else if let Some(frames) =
        merging(summary).filter(|_| !single_frames_fail_too && link != Some(Link::Lo))
    {
        Loss::Merged {
            frames_per_skb: frames.round() as u64,
        }
    } else if case.receiver_counts().any(redirects) && !any_was_redirected {
        Loss::NoRedirectTarget
    } else if link == Some(Link::Lo) {
        Loss::LoopbackHasNoOtherEnd
    } else if link == Some(Link::Tap) {
        Loss::TapHasNoOtherEnd
    } else if peer_runs_no_napi {
        Loss::PeerRunsNoNapi
    } else {
        kernels_reason(outcome)
    };
    let share = Some(outcome.share(lost));
    Some(Fault::Vanished { share, loss })
}

fn difference_in_verdicts(
    case: &Measured,
    summary: &Summary,
    reference: &Summary,
) -> Option<Fault> {
    // A tc program can't tell an abort from a drop, nor a bounce from a redirect.
    let fates: [(Fate, Count<Counts>); 3] = [
        (Fate::Passed, |of| of.pass),
        (Fate::Dropped, |of| of.drop.saturating_add(of.aborted)),
        (Fate::SentOn, |of| of.tx.saturating_add(of.redirect)),
    ];
    for side in Side::BOTH {
        let (Some(own), Some(theirs)) = (summary.counts(side), reference.counts(side)) else {
            continue;
        };
        for (fate, count) in fates {
            let only_one_has_it = is_uniform(case)
                && (is_missing(count, &own, &theirs) || is_missing(count, &theirs, &own));
            if only_one_has_it
                || shares_differ(count, side, [summary, reference], Pairing::Paired) == Some(true)
            {
                return Some(Fault::Verdicts {
                    fate,
                    side,
                    shares: [own, theirs].map(|counts| counts.share(count(&counts))),
                    reference: reference.label().clone(),
                    causes: likely_causes(case, &own, &theirs),
                });
            }
        }
    }
    None
}

fn is_missing(count: Count<Counts>, from: &Counts, other: &Counts) -> bool {
    count(from) == 0 && other.share(count(other)) * from.seen as f64 >= CLEARLY_MISSING
}

fn likely_causes(case: &Measured, own: &Counts, theirs: &Counts) -> Vec<Cause> {
    let merging = own.packets_per_skb() - theirs.packets_per_skb();
    let may_read_on =
        case.case.reads_past_headers != Some(false) || case.params.tc_program.is_some();
    let judges_mtu = case.case.differences.contains(&HookDifference::MtuHelpers);
    let causes = [
        (merging.abs() > NOTABLE).then_some(if judges_mtu {
            Cause::GroAndMtu
        } else {
            Cause::Gro
        }),
        (may_read_on && (own.partly_visible > 0 || theirs.partly_visible > 0))
            .then_some(Cause::NonLinear),
        (own.vlan_tagged > 0).then_some(Cause::VlanTag),
        match &case.case.checked {
            Some(Checked::Alike { helper, .. }) => helper.clone().map(Cause::Checked),
            Some(Checked::Unlike { how }) => Some(Cause::Checked(how.clone())),
            _ => None,
        },
    ];
    causes.into_iter().flatten().collect()
}

fn difference_in_outcomes(
    case: &Measured,
    summary: &Summary,
    reference: &Summary,
) -> Option<Fault> {
    let theirs = &reference.arm.outcome()?;
    let tolerance = if is_uniform(case) {
        NOTABLE
    } else {
        APART_IN_A_CAPTURE
    };
    let fates: [(Fate, Count<Outcome>); 5] = [
        (Fate::Delivered, |outcome| outcome.delivered),
        (Fate::Forwarded, |outcome| outcome.forwarded),
        (Fate::Returned, |outcome| outcome.returned),
        (Fate::Redirected, |outcome| outcome.redirected),
        (Fate::Dropped, |outcome| outcome.dropped),
    ];
    for ((fate, count), own) in fates.into_iter().cartesian_product(&summary.arm.outcomes) {
        let shares = [own, theirs].map(|outcome| outcome.share(count(outcome)));
        let parts = [own, theirs].map(|outcome| [count(outcome), outcome.offered]);
        if proportions_differ(parts, tolerance) {
            let loses_more = own.share(own.vanished()) > theirs.share(theirs.vanished());
            let loser = if loses_more { own } else { theirs };
            return Some(Fault::Outcomes {
                fate,
                shares,
                reference: reference.label().clone(),
                loss: (loser.vanished() > 0).then(|| kernels_reason(loser)),
            });
        }
    }
    None
}

fn spoiled_checksums(summary: &Summary) -> Option<Fault> {
    let outcome = summary.arm.worst_outcome(|of| of.checksum_edits)?;
    let share = outcome.share(outcome.checksum_edits);
    (share > 0.0).then_some(Fault::Checksums { share })
}

fn runs_own_version(case: &Measured, summary: &Summary) -> bool {
    case.params.tc_program.is_some() && summary.label().arm.family() == Some(Family::Tc)
}

fn skipped_work(case: &Measured, summary: &Summary) -> Option<Fault> {
    // A user's own tc version pulls what it needs, after we have looked.
    if runs_own_version(case, summary) || case.case.reads_past_headers != Some(true) {
        return None;
    }
    // One that asks XDP for fragments has there all that it was written for.
    if case.case.has_frags && summary.label().arm.family() == Some(Family::Xdp) {
        return None;
    }
    let counts = summary.counts(Side::Receiver)?;
    let share = counts.share(counts.partly_visible);
    (share > NOTABLE).then_some(Fault::LessWork { share })
}

/// `attach` turns GRO off for this export, so figures that were made with it aren't the export's.
fn gain_from_gro(case: &Measured, summary: &Summary) -> Option<Fault> {
    let what = case.case.broken_by_merging.clone()?;
    let frames_per_skb = summary.counts(Side::Receiver)?.packets_per_skb();
    // What the sender has merged is about as merged for generic XDP. That arm also meets a few
    // skbs that GRO was holding when it was attached.
    let at_xdp = case
        .arm(Hook::Xdpgeneric)
        .and_then(|arm| arm.counts(Side::Receiver));
    let is_by_sender = case.params.offloads == Some(Offloads::Tso)
        || case.params.link == Some(Link::Tap)
        || at_xdp
            .is_some_and(|counts| 2.0 * (counts.packets_per_skb() - 1.0) > frames_per_skb - 1.0);
    let is_export =
        summary.label().arm.family() == Some(Family::Tc) && !runs_own_version(case, summary);
    (is_export && !is_by_sender && frames_per_skb > 1.0 + NOTABLE).then_some(Fault::Merged {
        frames_per_skb,
        what,
    })
}
