//! Whether the program did the same at one hook as at the hook that it was written for.

use std::mem::discriminant;

use itertools::Itertools;

use super::case_stats::CaseStats;
use super::shares::{
    CountOf, any_are_merged, are_steadily_merged, beyond_strays, proportions_differ, shares_differ,
};
use crate::stats::{ArmStats, Pairing};
use crate::thresholds::{
    MAJORITY_MERGING, MIN_EXPECTED_VERDICTS, MIN_SHARE_GAP_IN_CAPTURE, STRAY_SHARE,
};
use hookbench_record::model::{
    Act, ArmName, Family, Hook, HookDifference, Link, Offloads, Side, Traffic,
};
use hookbench_record::{Checked, Counts, Outcome};

/// The prefixes in `enum skb_drop_reason` of the program's own drops, and of those by a transport layer
/// that did get the packet.
const EXPECTED_DROPS: [&str; 7] = [
    "XDP",
    "TC_INGRESS",
    "NO_SOCKET",
    "SOCKET_",
    "TCP_",
    "UDP_",
    "PROTO_MEM",
];

/// What rules an arm out. An `f64` is a share of its frames, unless the variant says otherwise.
#[derive(Debug, Clone, PartialEq)]
pub enum Fault {
    /// The traffic didn't get through it, for this reason.
    Stalled(String),
    /// It delivered what the program didn't pass.
    Escaped(f64),
    /// What it bounced or redirected didn't come out. There is no share where that wasn't counted.
    Vanished(Option<f64>, Cause),
    /// Packets fared differently than at `reference`: a side's skbs, or without a side the audit's frames.
    Mismatch {
        fate: Fate,
        side: Option<Side>,
        /// Its own, and that of `reference`.
        shares: [f64; 2],
        reference: ArmName,
        causes: Vec<Cause>,
    },
    /// It changed the checksums of merged TCP that it sent on.
    Checksums(f64),
    /// This share of the skbs had non-linear data that the program reads, and couldn't see.
    UnseenData(f64),
    /// GRO merged so many frames to an skb. The program's export turns it off, because of what it does.
    Merged(f64, String),
    /// `check` found a packet that it treats differently from the original, in this way.
    Counterexample(String),
}

impl Fault {
    /// Whether the two differ in their figures at most.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Vanished(_, a), Self::Vanished(_, b)) => discriminant(a) == discriminant(b),
            (Self::Mismatch { causes: a, .. }, Self::Mismatch { causes: b, .. }) => {
                a == b && self.is_unexplained_verdict() == other.is_unexplained_verdict()
            }
            (Self::Stalled(_), _) => self == other,
            _ => discriminant(self) == discriminant(other),
        }
    }

    pub(super) fn is_unexplained_verdict(&self) -> bool {
        matches!(self, Self::Mismatch { side: Some(_), causes, .. } if causes.is_empty())
    }
}

/// What was done with a packet. Each displays as the verb for that.
#[derive(Debug, Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Fate {
    Passed,
    Dropped,
    Aborted,
    Bounced,
    /// Bounced or redirected.
    #[strum(to_string = "sent on")]
    SentOn,
    Resized,
    #[strum(to_string = "left with no socket or a wrong checksum")]
    Rejected,
    Delivered,
    #[strum(to_string = "had the kernel forward")]
    Forwarded,
    Returned,
    Redirected,
}

/// Why frames arrived nowhere, or why verdicts may have differed.
#[derive(Debug, Clone, PartialEq)]
pub enum Cause {
    /// With the longest frame and the MTU.
    Oversize(u64, Option<usize>),
    NoRedirectTarget,
    /// They were merged, so many frames to an skb.
    Merged(u64),
    /// On lo or a tap, a bounced frame has nowhere to go.
    NoOtherEnd(Link),
    PeerRunsNoNapi,
    /// The reason that the `kfree_skb` tracepoint gave most often.
    DropReason(Option<String>),
    NonLinear,
    VlanTag,
    /// With whether the program has the kernel check a length against the MTU.
    Gro(bool),
    /// What `check` saw.
    Checked(String),
}

pub fn fault(case: &CaseStats, arm: &ArmStats) -> Option<Fault> {
    // It may have rounds from other runs.
    if let Some(cause) = case.result.stalled.get(arm.label.clone()) {
        return Some(Fault::Stalled(cause.into()));
    }
    arm.label.arm.family()?;
    // How a baseline differs from the program is no fault of its hook.
    let reference = reference(case).filter(|_| !arm.label.is_baseline());
    escaped(arm)
        .or_else(|| sent_nowhere(case, arm))
        .or_else(|| verdict_mismatch(case, arm, reference?))
        .or_else(|| outcome_mismatch(case, arm, reference?))
        .or_else(|| broken_checksums(arm))
        .or_else(|| unseen_data(case, arm))
        .or_else(|| gain_from_gro(case, arm))
        .or_else(|| match &case.result.checked {
            Some(Checked::Unlike { how }) if is_moved(case, arm.label) => {
                Some(Fault::Counterexample(how.clone()))
            }
            _ => None,
        })
}

/// What it does to frames that is wrong whatever any other arm does.
pub fn fault_of_its_own(case: &CaseStats, arm: &ArmStats) -> Option<Fault> {
    arm.label.arm.family()?;
    let fault = escaped(arm).or_else(|| sent_nowhere(case, arm));
    fault.or_else(|| broken_checksums(arm))
}

/// Whether this arm runs a user's program at the hook that it wasn't written for.
pub fn is_moved(case: &CaseStats, label: &ArmName) -> bool {
    let is_at_other_hook = label
        .arm
        .family()
        .is_some_and(|of| of != case.written_for());
    is_at_other_hook && !label.is_baseline() && case.has_users_program()
}

/// Whether the arm that the others should match is one that was given up.
pub fn original_has_stalled(case: &CaseStats) -> bool {
    let has_stalled = |hook: &Hook| case.result.stalled.has(ArmName::of(*hook));
    let mut hooks = case.written_for().reference_hooks().iter();
    let original = hooks.find(|hook| has_stalled(hook) || case.arm(**hook).is_some());
    original.is_some_and(has_stalled)
}

/// The arm at the hook that the program was written for.
fn reference<'c>(case: &'c CaseStats) -> Option<&'c ArmStats<'c>> {
    let hooks = case.written_for().reference_hooks().iter();
    let mut arms = hooks.filter_map(|&hook| case.arm(hook)).chain(&case.arms);
    arms.find(|arm| arm.receiver().is_some())
}

/// Passed frames that reached no transport layer at any hook.
#[derive(Debug, Clone, PartialEq)]
pub struct Undelivered {
    pub cause: Cause,
    /// They arrive without a program. Otherwise they may just be addressed to no one.
    pub is_due_to_program: bool,
}

pub fn undelivered(case: &CaseStats) -> Option<Undelivered> {
    let vanishes = |outcome: &Outcome| outcome.share(outcome.undelivered()) > STRAY_SHARE;
    let arms = case.result.arms.iter();
    let with_program = arms.filter(|arm| arm.label.arm != Hook::None.into());
    let mut outcomes = with_program.filter_map(|arm| arm.worst_outcome(Outcome::undelivered));
    let first = outcomes.next()?;
    let without_program = case.arm(Hook::None).and_then(|none| none.result.outcome());
    (vanishes(first) && outcomes.all(vanishes)).then(|| Undelivered {
        cause: drop_reason(first),
        is_due_to_program: without_program.is_some_and(|outcome| !vanishes(&outcome)),
    })
}

/// Generated traffic has a receiver, except for a tap's GSO frames.
pub fn finds_no_socket(case: &CaseStats) -> bool {
    let is_refused = |of: &Outcome| of.share(of.without_socket()) > STRAY_SHARE;
    let is_gso = case.params.link == Some(Link::Tap) && case.receivers().any(are_steadily_merged);
    case.traffic_is(Traffic::is_generated) && !is_gso && case.outcomes().any(is_refused)
}

/// Generated traffic has valid checksums, so any others are the program's doing.
pub fn spoils_checksums(case: &CaseStats) -> bool {
    let is_refused = |of: &Outcome| of.share(of.with_wrong_checksum()) > STRAY_SHARE;
    case.traffic_is(Traffic::is_generated) && case.outcomes().any(is_refused)
}

fn drop_reason(outcome: &Outcome) -> Cause {
    let is_expected = |reason: &str| EXPECTED_DROPS.iter().any(|of| reason.starts_with(of));
    let reasons = outcome.drop_reasons.iter();
    let unexpected = reasons.filter(|(reason, _)| !is_expected(reason));
    let commonest = unexpected.max_by_key(|(_, count)| **count);
    Cause::DropReason(commonest.map(|(reason, _)| reason.clone()))
}

fn escaped(arm: &ArmStats) -> Option<Fault> {
    let escaped = |of: &Outcome| of.taken_by_stack().saturating_sub(of.passed);
    let outcome = arm.result.worst_outcome(escaped)?;
    beyond_strays(outcome.share(escaped(outcome))).map(Fault::Escaped)
}

fn sent_nowhere(case: &CaseStats, arm: &ArmStats) -> Option<Fault> {
    let link = case.params.link;
    // veth_xdp_xmit() needs NAPI on the peer, which GRO turns on.
    let peer_runs_no_napi = arm.label.arm == Hook::Xdpdrv.into()
        && link == Some(Link::Veth)
        && case.params.offloads != Some(Offloads::Gro);
    let Some(outcome) = arm.result.worst_outcome(Outcome::sent_nowhere) else {
        let are_lost = peer_runs_no_napi && case.receivers().any(|counts| counts.tx > 0);
        return are_lost.then_some(Fault::Vanished(None, Cause::PeerRunsNoNapi));
    };
    let lost = outcome.sent_nowhere();
    if lost as f64 <= STRAY_SHARE * outcome.sent_on as f64 {
        return None;
    }
    let frames_per_skb = |arm: &ArmStats| arm.all_counts(Side::Receiver).packets_per_skb();
    let loses_single_frames = |arm: &ArmStats| {
        let got_none_out = |of: Outcome| of.sent_on > 0 && of.redirected + of.returned == 0;
        frames_per_skb(arm) < MAJORITY_MERGING && arm.result.outcome().is_some_and(got_none_out)
    };
    let is_due_to_merging = frames_per_skb(arm) >= MAJORITY_MERGING
        && link != Some(Link::Lo)
        && !case.arms.iter().any(loses_single_frames);
    let lacks_target = case.receivers().any(|counts| counts.redirect > counts.tx)
        && case.outcomes().all(|outcome| outcome.redirected == 0);
    let cause = match link {
        _ if outcome.oversize >= lost / 2 && outcome.oversize > 0 => {
            Cause::Oversize(outcome.longest_sent, case.params.mtu)
        }
        _ if is_due_to_merging => Cause::Merged(frames_per_skb(arm).round() as u64),
        _ if lacks_target => Cause::NoRedirectTarget,
        Some(link @ (Link::Lo | Link::Tap)) => Cause::NoOtherEnd(link),
        _ if peer_runs_no_napi => Cause::PeerRunsNoNapi,
        _ => drop_reason(outcome),
    };
    Some(Fault::Vanished(Some(outcome.share(lost)), cause))
}

fn verdict_mismatch(case: &CaseStats, arm: &ArmStats, reference: &ArmStats) -> Option<Fault> {
    // A tc program can't tell an abort from a drop, nor a bounce from a redirect.
    let fates: [(Fate, CountOf<Counts>); 3] = [
        (Fate::Passed, |of| of.pass),
        (Fate::Dropped, |of| of.drop.saturating_add(of.aborted)),
        (Fate::SentOn, |of| of.tx.saturating_add(of.redirect)),
    ];
    let mut all = Side::BOTH.into_iter().cartesian_product(fates);
    all.find_map(|(side, (fate, count))| {
        let (own, theirs) = (arm.counts(side)?, reference.counts(side)?);
        let is_missing = |from: &Counts, other: &Counts| {
            let expected = other.share(count(other)) * from.seen as f64;
            count(from) == 0 && expected >= MIN_EXPECTED_VERDICTS
        };
        // Generated traffic is the same in every window. A capture, or someone else's, is not.
        let only_one_has_it = case.traffic_is(Traffic::is_generated)
            && (is_missing(&own, &theirs) || is_missing(&theirs, &own));
        // The windows meet different stretches of a capture, whereas each audit has the same frames.
        let gap = (own.share(count(&own)) - theirs.share(count(&theirs))).abs();
        let verdicts = |of: &ArmStats| {
            of.result
                .outcome()
                .map(|of| [of.passed, of.dropped, of.sent_on])
        };
        let is_by_chance = case.traffic_is(Traffic::is_capture)
            && gap < MIN_SHARE_GAP_IN_CAPTURE
            && verdicts(arm).is_some_and(|own| Some(own) == verdicts(reference));
        let differ = only_one_has_it
            || !is_by_chance && shares_differ(count, side, [arm, reference], Pairing::Paired);
        differ.then(|| Fault::Mismatch {
            fate,
            side: Some(side),
            shares: [own, theirs].map(|counts| counts.share(count(&counts))),
            reference: reference.label.clone(),
            causes: likely_causes(case, &own, &theirs),
        })
    })
}

fn likely_causes(case: &CaseStats, own: &Counts, theirs: &Counts) -> Vec<Cause> {
    let result = case.result;
    let merging = own.packets_per_skb() - theirs.packets_per_skb();
    let may_read_on = result.reads_past_headers != Some(false) || case.params.tc_program.is_some();
    let is_partly_visible = own.partly_visible > 0 || theirs.partly_visible > 0;
    let checks_mtu = result.differences.contains(&HookDifference::MtuHelpers);
    let causes = [
        (merging.abs() > STRAY_SHARE).then_some(Cause::Gro(checks_mtu)),
        (may_read_on && is_partly_visible).then_some(Cause::NonLinear),
        (own.vlan_tagged > 0).then_some(Cause::VlanTag),
        match &result.checked {
            Some(Checked::Alike { helper, .. }) => helper.clone().map(Cause::Checked),
            Some(Checked::Unlike { how }) => Some(Cause::Checked(how.clone())),
            _ => None,
        },
    ];
    causes.into_iter().flatten().collect()
}

fn outcome_mismatch(case: &CaseStats, arm: &ArmStats, reference: &ArmStats) -> Option<Fault> {
    let theirs = &reference.result.outcome()?;
    let tolerance = match case.traffic_is(Traffic::is_generated) {
        true => STRAY_SHARE,
        false => MIN_SHARE_GAP_IN_CAPTURE,
    };
    let fates: [(Fate, CountOf<Outcome>); 5] = [
        (Fate::Delivered, |of| of.delivered),
        (Fate::Forwarded, |of| of.forwarded),
        (Fate::Returned, |of| of.returned),
        (Fate::Redirected, |of| of.redirected),
        (Fate::Dropped, |of| of.dropped),
    ];
    let mut all = fates.into_iter().cartesian_product(&arm.result.outcomes);
    let ((fate, count), own) = all.find(|&((_, count), own)| {
        proportions_differ([own, theirs].map(|of| [count(of), of.offered]), tolerance)
    })?;
    let loses_more = own.share(own.vanished()) > theirs.share(theirs.vanished());
    let loser = if loses_more { own } else { theirs };
    Some(Fault::Mismatch {
        fate,
        side: None,
        shares: [own, theirs].map(|of| of.share(count(of))),
        reference: reference.label.clone(),
        causes: Vec::from_iter((loser.vanished() > 0).then(|| drop_reason(loser))),
    })
}

fn broken_checksums(arm: &ArmStats) -> Option<Fault> {
    let outcome = arm.result.worst_outcome(|of| of.checksum_edits)?;
    let share = outcome.share(outcome.checksum_edits);
    (share > 0.0).then_some(Fault::Checksums(share))
}

fn unseen_data(case: &CaseStats, arm: &ArmStats) -> Option<Fault> {
    let is_exempt = match arm.label.arm.family()? {
        // A user's own tc version pulls what it needs, after the marker has looked.
        Family::Tc => case.params.tc_program.is_some(),
        // An `xdp.frags` program was written for non-linear data.
        Family::Xdp => case.result.has_frags,
    };
    if is_exempt || !case.result.reads_past_headers? {
        return None;
    }
    let counts = arm.receiver()?;
    beyond_strays(counts.share(counts.partly_visible)).map(Fault::UnseenData)
}

/// `attach` turns GRO off for this export, so figures that were made with it aren't the export's.
fn gain_from_gro(case: &CaseStats, arm: &ArmStats) -> Option<Fault> {
    // An export that pulls everything first has the plain form, which doesn't count segments.
    let has = |difference| case.result.differences.contains(&difference);
    let is_plain = arm.label.arm == Hook::ClsBpfPull.into() || !has(HookDifference::Segments);
    let of_plain_form = (is_plain && has(HookDifference::Gro)).then(|| Act::Records.to_string());
    let what = case.result.broken_by_merging.clone().or(of_plain_form)?;
    let counts = arm.receiver().filter(|&counts| any_are_merged(counts))?;
    let frames_per_skb = counts.packets_per_skb();
    // What the sender has merged is about as merged for generic XDP. That arm also meets a few
    // skbs that GRO was holding when it was attached.
    let at_xdp = case.arm(Hook::Xdpgeneric).and_then(ArmStats::receiver);
    let is_by_sender = case.params.offloads == Some(Offloads::Tso)
        || case.params.link == Some(Link::Tap)
        || at_xdp.is_some_and(|of| 2.0 * (of.packets_per_skb() - 1.0) > frames_per_skb - 1.0);
    let is_export = arm.label.arm.family()? == Family::Tc && case.params.tc_program.is_none();
    (is_export && !is_by_sender).then_some(Fault::Merged(frames_per_skb, what))
}
