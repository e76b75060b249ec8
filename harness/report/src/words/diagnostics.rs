//! Each diagnostic once, with the arms and cases that it is about, and what to do about it.

use itertools::Itertools;

use super::{causes, figures};
use crate::names::{self, Names};
use crate::numbers::{as_list, count, framed, number, percent};
use hookbench_analysis::{Diagnostic, Findings, Problem, WindowSet};
use hookbench_record::Retries;
use hookbench_record::model::{ArmName, Hook, Key};

/// Diagnostics that differ in their figures at most. The first stands for them all.
struct Similar<'f> {
    first: &'f Diagnostic,
    cases: Vec<usize>,
    arms: Vec<&'f ArmName>,
    figures_vary: bool,
}

/// Those that should change what the reader does.
pub fn warnings(findings: &Findings) -> Vec<String> {
    in_sentences(
        findings,
        findings.diagnostics.iter().filter(|of| of.matters),
    )
}

/// The others, which only the whole report has.
pub fn notes(findings: &Findings) -> Vec<String> {
    in_sentences(
        findings,
        findings.diagnostics.iter().filter(|of| !of.matters),
    )
}

pub fn in_sentences<'f>(
    findings: &Findings,
    all: impl IntoIterator<Item = &'f Diagnostic>,
) -> Vec<String> {
    let names = Names::of_cases(findings);
    let sentence = |similar: Similar| {
        let mut text = in_words(findings, &similar.first.problem, &similar.arms);
        let has_several = similar.cases.len() > 1;
        if similar.figures_vary && has_several {
            text += &format!(" (shown for {})", names.name(similar.cases[0]));
        }
        match names.describe(&similar.cases).as_str() {
            "" if has_several => format!("for every case: {text}"),
            which => framed("for ", which, ": ") + &text,
        }
    };
    grouped(all).into_iter().map(sentence).collect()
}

/// First each arm's problem gets its cases, and then arms that have it in the same cases are joined.
fn grouped<'f>(diagnostics: impl IntoIterator<Item = &'f Diagnostic>) -> Vec<Similar<'f>> {
    let mut by_arm: Vec<Similar> = Vec::new();
    for next in diagnostics {
        let fits =
            |of: &&mut Similar| of.first.arm == next.arm && of.first.problem.is_like(&next.problem);
        match by_arm.iter_mut().find(fits) {
            Some(known) => {
                known.cases.extend(next.case);
                known.figures_vary |= known.first.problem != next.problem;
            }
            None => by_arm.push(Similar {
                first: next,
                cases: Vec::from_iter(next.case),
                arms: Vec::from_iter(&next.arm),
                figures_vary: false,
            }),
        }
    }
    let mut all: Vec<Similar> = Vec::new();
    for next in by_arm {
        let fits = |of: &&mut Similar| {
            let have_arms = !of.arms.is_empty() && !next.arms.is_empty();
            have_arms && of.cases == next.cases && of.first.problem.is_like(&next.first.problem)
        };
        match all.iter_mut().find(fits) {
            Some(known) => known.arms.extend(next.arms),
            None => all.push(next),
        }
    }
    all
}

fn in_words(findings: &Findings, problem: &Problem, labels: &[&ArmName]) -> String {
    use Problem::*;
    let arms = as_list(labels);
    // The figures are those of the first.
    let arm = as_list(labels.first());
    let others = framed("; likewise ", &as_list(labels.iter().skip(1)), "");
    let text: &str = match problem {
        EndedEarly => "the run ended early; these are the rounds that it finished",
        QuietWindowsUnused => {
            "the figures are from all windows, as one result has no SMT probe or was asked for all. A \
             neighbour on the core may be in any change"
        }
        Recorded(warning) => &warning.to_string(),
        Differs(name, values) => &format!("{name} differs: {}", by_source(findings, values)),
        Missing(_) if labels.is_empty() => "the case has no counterpart to compare with",
        Missing(None) => &format!("nothing was measured at {arms}"),
        Missing(Some(key)) => &format!("there is no {} for {arms}", figures::name(*key)),
        UnlikeWindows(key) => {
            let what = if *key == Key::ONEWAY {
                "rtt and oneway"
            } else {
                "the figures"
            };
            &format!(
                "{what} are not compared, as the core was quieter in one result than in another: \
                 measure again, or give --windows all"
            )
        }
        Bimodal(arm, key, modes) => {
            let [low, high] = modes.medians.map(number);
            let [few, more] = modes.counts;
            let figure = figures::name(*key);
            &format!(
                "the figures mix two speeds: {arm}'s {figure} was {low} in {few} rounds and {high} in {more}"
            )
        }
        MissedWork(missed) => &causes::missed_work(*missed),
        LessWorkThanBaseline => {
            "the traffic reached work in the baseline that it didn't reach in the program"
        }
        MapsWithoutHits(maps) => &format!(
            "no lookup in {} found anything, so the figures leave out what follows a match there",
            as_list(maps)
        ),
        NoSocket => {
            "what the program passed found no socket, so the figures hold the kernel's ICMP errors in \
             place of a receiver's work. The receiver listens on port 40002"
        }
        WrongChecksums => {
            "the kernel dropped what the program passed, for a wrong TCP or UDP checksum, so the figures \
             lack a receiver's work. A UDP checksum of 0 means none, and must stay 0"
        }
        Prints(per_packet) => &format!(
            "bpf_printk is on the packet's path ({per_packet:.2} calls a packet), and its cost is in \
             every figure: measure a build without it"
        ),
        WrittenForEgress(name) => &format!(
            "the program seems to be written for egress ({name}), and is measured at ingress, where \
             packets go the other way and have no socket"
        ),
        Undelivered(cause) => &format!(
            "frames that the program passed reached no transport layer at any hook ({}), though \
             they do without it",
            causes::cause(cause)
        ),
        Refuted(setting) => &causes::refuted(setting),
        UnlikeLengths([shortest, longest]) => {
            let how = if shortest < longest {
                let [shortest, longest] = [*shortest, *longest].map(number);
                &format!("their median lengths were {shortest} to {longest} bytes")
            } else {
                "they had different shares of shorter ones"
            };
            &format!(
                "the arms didn't get the same packets, so their times aren't like for like: {how}. \
                 TCP sends bare ACKs when a reply is late; one-way traffic has none"
            )
        }
        UnlikeSkbs(Hook::Xdpdrv) => {
            "native XDP on veth turns the peer's TSO off, so xdpdrv got MTU-sized frames: compare bits, \
             not packets"
        }
        UnlikeSkbs(_) => {
            "the arms saw skbs of different sizes, because generic XDP bypasses GRO: compare the cost \
             per wire packet, not per skb"
        }
        UnlikeOffloads(groups) => {
            let each = groups
                .iter()
                .map(|(on, arms)| format!("{} had: {on}", as_list(arms)));
            &format!(
                "the arms had different offloads, as attaching XDP turns some off, and that is in \
                 their figures. {}",
                each.format(". ")
            )
        }
        MovingCpus => "the CPUs' distance changed within every round, so the figures mix distances",
        WakeUpsVary(false) => {
            "the scheduler chose how often the UDP receiver was woken, which can triple a difference in \
             whole cost. Measure again"
        }
        WakeUpsVary(true) => {
            "the receiver may be woken less often while it is sampled, which raises the profile's \
             other costs by up to a third. With both ends on one CPU, and CAP_SYS_NICE, it isn't"
        }
        ProfileHoldsPacing => {
            "under --rate the sender waits by spinning, so the profile's whole cost holds that wait, \
             and few samples fall on the packets. Profile without --rate"
        }
        ProfileHoldsInterrupts => {
            "an emulated NIC's interrupts vary, so the whole cost and the rest may be off by more \
             than their margins"
        }
        Changed(fate, side, counts) => {
            let [before, after] = counts.map(|pair| pair.map(count).join(" of "));
            let what = side.map_or("frames".into(), |side| format!("skbs on the {side}"));
            &format!("{arm} {fate} {after} {what}, against {before} before{others}")
        }
        Faulty(fault, false) => &(causes::fault(fault, Some(&arm)) + &others),
        Faulty(fault, true) => {
            let why = causes::fault(fault, Some(&*arm).filter(|_| labels.len() > 1));
            &format!("{} ruled out: {why}", figures::is_or_are(labels))
        }
        LostSamples(side, lost) => &format!(
            "{arm} lost {} samples on the {side}, as the marker and the program didn't both see them{others}",
            count(*lost)
        ),
        LostEvents(share) => &format!(
            "{arm} lost {} of the program's events{others}. A lost one costs less than one that is \
             read: enlarge a ring buffer with --map-size, or send less with --rate",
            percent(*share)
        ),
        StillCopied(side, share) => &format!(
            "{arm} still copied {} of the {side}'s skbs, so the linearization cost is understated \
             there, and is withheld at the percentiles that those reach",
            percent(*share)
        ),
        Observed(what, None) => &format!("{arms}: {what}"),
        Observed(what, Some(runs)) => &format!("{arms}: {what} (in {runs})"),
        NotAudited(None) => {
            "the program sends packets on, and nothing counted whether they came out: the rates are of \
             arrivals"
        }
        NotAudited(Some(reason)) => {
            let whose = match labels.len() {
                ..=2 => arms,
                count => format!("{count} arms"),
            };
            &format!("what became of the packets of {whose} wasn't counted: {reason}")
        }
        MissingFrames(counts) => {
            let [submitted, received] = counts.map(number);
            &format!(
                "{arm} submitted {submitted} frames and {received} arrived{others}. The rate counts arrivals"
            )
        }
        MissedRate(rates) => {
            let [asked, reached] = rates.map(number);
            &format!(
                "{arm} reached {reached} of the {asked} frames a second asked for, so its latency is \
                 mostly backlog{others}"
            )
        }
        ForeignPackets(counts) => &format!(
            "{arm} timed only {} skbs that arrived, as the others weren't the test flow's{others}",
            counts.map(count).join(" of the ")
        ),
        Retried(tally) => &format!(
            "{arm} met stalled or sparse traffic, which no figure covers ({}){others}",
            retries(*tally)
        ),
        SlowAtTimes([slow, all], highest) => &format!(
            "the program is slow at times: in {slow} of {all} rounds its own p50 at {arm} was far \
             above {}, its baseline's highest{others}",
            number(*highest)
        ),
    };
    text.into()
}

pub fn retries(retries: Retries) -> String {
    let (windows, restarts) = (retries.discarded_windows, retries.restarts);
    format!("windows discarded: {windows}, restarts: {restarts}")
}

fn by_source(findings: &Findings, values: &[(usize, Option<String>)]) -> String {
    let sources = names::of_sources(findings);
    let in_source = |(source, value): &(usize, Option<String>)| {
        let value = value.as_deref().unwrap_or("absent");
        match (sources.len(), source) {
            (2, 0) => format!("{value} before"),
            (2, _) => format!("{value} after"),
            _ => format!("{value} in {}", sources[*source]),
        }
    };
    // The first source's value stands for those that share it.
    let differing = values.iter().filter(|(_, value)| *value != values[0].1);
    values[..1]
        .iter()
        .chain(differing)
        .map(in_source)
        .join(", ")
}

/// `None` if every case has them.
pub fn how_to_get_quiet_times(findings: &Findings) -> Option<String> {
    let mut cases = findings.cases.iter();
    let is_shared = cases.any(|case| case.origin.used() == WindowSet::SharedCore);
    (is_shared && findings.sources.len() == 1).then(|| match findings.duration_for_quiet_times() {
        Some(duration) => format!(
            "--duration {}s would probably get quiet times",
            duration.as_secs()
        ),
        None => "too few quiet windows to say which --duration would get quiet times".into(),
    })
}
