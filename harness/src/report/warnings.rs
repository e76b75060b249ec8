//! What the counts say against taking a case's figures at face value.

use super::grouping::Grouping;
use super::numbers::{number, percent};
use super::{Analysed, NOTABLE, behaviour, device, outcome};
use crate::model::{Hook, Key, Offloads, Side, TapPathSeen, fact, param};
use crate::record::{ArmResult, Retries};
use crate::stats::{Stratum, Summary, is_same_distance};

/// A paced sender that reaches less than this share of its rate is falling behind.
const KEEPING_PACE: f64 = 0.9;
/// Skbs that hold this many wire packets on average have clearly been merged.
const CLEARLY_MERGED: f64 = 1.1;
/// One kind of packet takes a large program through about a fifth of its basic blocks.
const HARDLY_RAN: f64 = 0.1;

/// In a sweep each comes once, with the cases that it is about.
pub(super) fn of_cases(cases: &[Analysed]) -> Vec<String> {
    if let [case] = cases {
        return of_case(case);
    }
    let mut keyed = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        let mut texts = of_counts(case);
        if !case.slow_arms.is_empty() {
            texts.push(
                "the machine changed speed during the run. The figures are from the faster rounds"
                    .into(),
            );
        }
        if case.case.arms.iter().any(|arm| !arm.retries.is_none()) {
            texts.push("the traffic was stalled or sparse at times, which no figure covers".into());
        }
        keyed.extend(texts.into_iter().map(|text| (index, text)));
    }
    let groups = Grouping::of(cases).by(keyed);
    groups
        .into_iter()
        .map(|(text, cases)| format!("for {cases}: {text}"))
        .collect()
}

/// The figures behind the two warnings that a sweep words alike for all its cases.
pub(super) fn details(case: &Analysed) -> Vec<String> {
    let retries = case.case.arms.iter().filter_map(of_retries);
    of_step(case).into_iter().chain(retries).collect()
}

fn of_case(case: &Analysed) -> Vec<String> {
    let mut all = Vec::from_iter(of_step(case));
    all.extend(of_counts(case));
    all.extend(case.case.arms.iter().filter_map(of_retries));
    all
}

/// Gives both levels, for the arm whose figure moved the most.
pub(super) fn of_step(case: &Analysed) -> Option<String> {
    let is_timed = case.arms.iter().any(|summary| summary.has(Key::ENTRY));
    let (key, figure) = if is_timed {
        (Key::ENTRY, "entry p50")
    } else {
        (Key::PER_PACKET, "cost per packet")
    };
    let mut levels = Vec::new();
    for (when_fast, when_slow) in case.arms.iter().zip(&case.slow_arms) {
        if let (Some(fast), Some(slow)) = (when_fast.value(key), when_slow.value(key)) {
            levels.push((when_fast.label(), fast, slow));
        }
    }
    let (label, fast, slow) = levels
        .into_iter()
        .max_by(|a, b| (a.2 - a.1).total_cmp(&(b.2 - b.1)))?;
    let Stratum {
        rounds,
        fast: fast_rounds,
        slow: slow_rounds,
    } = &case.stratum;
    Some(format!(
        "the machine changed speed during the run: {label}'s {figure} was {} {} in {} of the {} \
         rounds, and {} in {}. Times and rates are from the faster ones",
        number(fast),
        case.unit,
        fast_rounds.len(),
        rounds.len(),
        number(slow),
        slow_rounds.len()
    ))
}

pub(super) fn of_counts(case: &Analysed) -> Vec<String> {
    let mut all = Vec::new();
    for summary in &case.arms {
        all.extend(of_arm(case, summary));
    }
    for (arm, cause) in case.case.stalled.iter() {
        all.push(format!("{arm} {cause}"));
    }
    all.extend(outcome::warnings(case));
    all.extend(device::warnings(case));
    all.extend(hardly_ran(case));
    if let Some(name) = case.case.facts.get(fact::EGRESS_SECTION) {
        all.push(format!(
            "the program seems to be written for egress ({name}), and is measured at ingress, where \
             packets go the other way and have no socket"
        ));
    }
    all.extend(moving_cpus(case));
    all.extend(wrong_tap_path(case));
    all.extend(of_native_xdp(case));
    if has_unequal_skbs(case) {
        all.push(
            "the arms saw skbs of different sizes, because generic XDP bypasses GRO: compare the \
             cost per wire packet, not per skb"
                .into(),
        );
    }
    all
}

fn of_arm(case: &Analysed, summary: &Summary) -> Vec<String> {
    let label = summary.label();
    let mut all = Vec::new();
    if let Some(objection) = behaviour::objection(case, summary) {
        all.push(format!("{label} {}", objection.detail));
    }
    for side in Side::BOTH {
        let counts = summary.all_counts(side);
        if counts.lost > 0 {
            all.push(format!(
                "{label} lost {} samples on the {side}: the marker and the program didn't both \
                 see them",
                number(counts.lost as f64)
            ));
        }
        let copied = counts.share(counts.copied);
        if summary.arm.method.is_some() && copied > NOTABLE {
            all.push(format!(
                "{label} still copied {} of the {side}'s skbs, so the linearization cost is \
                 understated there, and is withheld at the percentiles that those reach",
                percent(copied)
            ));
        }
    }
    for fault in faults(summary.arm) {
        all.push(format!("{label}: {fault}"));
    }
    if let Some(seen @ TapPathSeen::NotObserved { .. }) = summary.arm.observed.get(fact::TAP_PATH) {
        all.push(format!("{label}: tap path {seen}"));
    }
    let redirects = summary.all_counts(Side::Receiver).redirect > 0;
    if redirects && summary.arm.outcome.is_none() && summary.value(Key::FAR_END_PPS) == Some(0.0) {
        all.push(format!(
            "{label} redirected packets, but none reached the second link: give the program \
             @redirect as its ifindex"
        ));
    }
    if let Some(what) = missing_frames(summary).or_else(|| missed_pace(case, summary)) {
        all.push(format!("{label} {what}"));
    }
    all
}

pub(super) fn hardly_ran(case: &Analysed) -> Option<String> {
    let coverage = case
        .case
        .coverage
        .filter(|coverage| coverage.share() < HARDLY_RAN)?;
    Some(format!(
        "the program hardly ran: the traffic reached {coverage}. Give it work with --set, --map, \
         --map-file or --traffic pcap:FILE"
    ))
}

fn of_retries(arm: &ArmResult) -> Option<String> {
    let tally = retries_in_words(arm.retries)?;
    Some(format!(
        "{} met stalled or sparse traffic, which no figure covers ({tally})",
        arm.label
    ))
}

/// `None` if there were none.
pub(super) fn retries_in_words(retries: Retries) -> Option<String> {
    let Retries {
        discarded_windows,
        restarts,
    } = retries;
    (!retries.is_none())
        .then(|| format!("windows discarded: {discarded_windows}, restarts: {restarts}"))
}

/// What was wrong with the frame that a mode of `tx` was tried with.
pub(super) fn faults(arm: &ArmResult) -> Vec<String> {
    let mut faults = Vec::new();
    if let Some(seen) = arm.observed.get(fact::CHECKSUM)
        && seen.is_wrong()
    {
        faults.push(format!("checksum {seen}"));
    }
    if let Some(seen) = arm.observed.get(fact::LAYOUT)
        && seen.is_wrong()
    {
        faults.push(format!("layout {seen}"));
    }
    if let Some(seen) = arm.observed.get(fact::PAYLOAD)
        && seen.is_wrong()
    {
        faults.push(format!("payload {seen}"));
    }
    faults
}

fn missing_frames(summary: &Summary) -> Option<String> {
    let submitted = summary.value(Key::SUBMITTED)?;
    let received = summary.value(Key::RECEIVED)?;
    if submitted == received {
        return None;
    }
    Some(format!(
        "submitted {} frames and {} arrived; the rate counts arrivals",
        number(submitted),
        number(received)
    ))
}

fn missed_pace(case: &Analysed, summary: &Summary) -> Option<String> {
    let asked = case.params().get(param::RATE)?;
    let reached = summary.value(Key::PPS)?;
    if reached >= KEEPING_PACE * asked {
        return None;
    }
    Some(format!(
        "reached {} of the {} frames a second asked for, so its latency is mostly backlog",
        number(reached),
        number(asked)
    ))
}

/// Rounds in which the CPUs moved are left out, unless there are no others.
fn moving_cpus(case: &Analysed) -> Option<String> {
    let &[before, after] = case.case.distances.get(case.stratum.rounds[0])?;
    let warning = "the CPUs' distance changed within every round, so the figures mix distances";
    (!is_same_distance(before, after)).then(|| warning.into())
}

fn wrong_tap_path(case: &Analysed) -> Option<String> {
    let asked = case.params().get(param::TAP_PATH)?;
    let mut seen = case
        .arms
        .iter()
        .filter_map(|summary| summary.arm.observed.get(fact::TAP_PATH));
    let taken = seen.find(|seen| match seen {
        TapPathSeen::One(path) => *path != asked,
        TapPathSeen::Both => true,
        TapPathSeen::NotObserved { .. } => false,
    })?;
    Some(format!(
        "tap-path={asked} was asked for, but the path observed was {taken}: a GSO frame, or one \
         that exceeds a page with its headroom, never takes the fast path"
    ))
}

fn of_native_xdp(case: &Analysed) -> Vec<String> {
    let mut all = Vec::new();
    if case.arm(Hook::Xdpdrv).is_none() {
        return all;
    }
    let offloads = case.params().get(param::OFFLOADS);
    if offloads == Some(Offloads::Tso) {
        all.push(
            "native XDP on veth turns the peer's TSO off, so xdpdrv got MTU-sized frames: compare \
             bits, not packets"
                .into(),
        );
    }
    all
}

fn has_unequal_skbs(case: &Analysed) -> bool {
    let merging: Vec<f64> = case
        .receiver_counts()
        .map(|counts| counts.packets_per_skb())
        .collect();
    merging.iter().any(|&ratio| ratio > CLEARLY_MERGED)
        && merging.iter().any(|&ratio| ratio < 1.0 + NOTABLE)
}
