//! Each doubt once, with the arms and cases that it is about, and what to do about it.

use itertools::Itertools;

use super::{figures, observations};
use crate::analysis::{Cause, Concern, Doubt, Fate, Fault, Findings, Loss, Retries};
use crate::layout::names::{self, Names};
use crate::layout::numbers::{as_list, number, percent};
use hookbench_record::model::Label;

/// Stands for an arm that the sentence has just named.
const IT: &str = "it";

/// Doubts that differ in their figures at most. The first stands for them all.
struct Alike<'f> {
    first: &'f Concern,
    cases: Vec<usize>,
    arms: Vec<&'f Label>,
    figures_vary: bool,
}

pub fn of(findings: &Findings, is_wanted: impl Fn(&Concern) -> bool) -> Vec<String> {
    let all = findings.concerns.iter();
    in_sentences(findings, all.filter(|concern| is_wanted(concern)))
}

pub fn in_sentences<'f>(
    findings: &Findings,
    concerns: impl Iterator<Item = &'f Concern>,
) -> Vec<String> {
    let names = Names::of_cases(findings);
    let sentence = |alike: Alike| {
        let text = in_words(findings, &alike);
        let which = names.describe(&alike.cases);
        let example = alike
            .first
            .case
            .filter(|_| alike.figures_vary && alike.cases.len() > 1);
        let example = example.map(|case| format!(" (shown for {})", names.name(case)));
        let example = example.unwrap_or_default();
        match which.as_str() {
            "" if alike.cases.len() > 1 => format!("for every case: {text}{example}"),
            "" => text,
            which => format!("for {which}: {text}{example}"),
        }
    };
    gathered(concerns).into_iter().map(sentence).collect()
}

/// First each arm's doubt gets its cases, and then arms that have it in the same cases are joined.
fn gathered<'f>(concerns: impl Iterator<Item = &'f Concern>) -> Vec<Alike<'f>> {
    let mut by_arm: Vec<Alike> = Vec::new();
    for concern in concerns {
        let fits = |known: &&mut Alike| {
            known.first.arm == concern.arm && known.first.doubt.is_like(&concern.doubt)
        };
        match by_arm.iter_mut().find(fits) {
            Some(known) => {
                known.cases.extend(concern.case);
                known.figures_vary |= known.first.doubt != concern.doubt;
            }
            None => by_arm.push(Alike {
                first: concern,
                cases: Vec::from_iter(concern.case),
                arms: Vec::from_iter(&concern.arm),
                figures_vary: false,
            }),
        }
    }
    let mut all: Vec<Alike> = Vec::new();
    for alike in by_arm {
        let fits = |known: &&mut Alike| {
            known.cases == alike.cases && known.first.doubt.is_like(&alike.first.doubt)
        };
        match all.iter_mut().find(fits) {
            Some(known) => known.arms.extend(alike.arms),
            None => all.push(alike),
        }
    }
    all
}

fn in_words(findings: &Findings, alike: &Alike) -> String {
    let labels = alike
        .arms
        .iter()
        .map(|label| label.to_string())
        .collect_vec();
    let arms = as_list(&labels);
    // Whose figures are given.
    let (arm, others) = match &labels[..] {
        [] => ("", String::new()),
        [only] => (only.as_str(), String::new()),
        [first, others @ ..] => (first.as_str(), format!("; likewise {}", as_list(others))),
    };
    match &alike.first.doubt {
        Doubt::EndedEarly => "the run ended early; these are the rounds that it finished".into(),
        Doubt::QuietWindowsUnused => {
            "the figures are from all windows, as one result has no gauge \
            or was asked for all. A neighbour on the core may be in any change"
                .into()
        }
        Doubt::Recorded(warning) => warning.to_string(),
        Doubt::Differs { name, values } => differs(findings, name, values),
        Doubt::NoCounterpart => "the case has no counterpart to compare with".into(),
        Doubt::NotMeasured => format!("nothing was measured at {arms}"),
        Doubt::LacksFigure(key) => format!("there is no {} for {arms}", figures::name(*key)),
        Doubt::LessWorkThanBaseline => {
            "the traffic reached work in the baseline that it didn't reach in the program".into()
        }
        Doubt::Changed { fate, side, counts } => {
            let [before, after] = counts.map(|[count, all]| {
                format!("{} of {}", number(count as f64), number(all as f64))
            });
            let what = side.map_or("frames".into(), |side| format!("skbs on the {side}"));
            format!("{arm} {} {after} {what}, against {before} before{others}", verb(*fate))
        }
        Doubt::UnlikeWindows { is_latency_only } => format!(
            "{} not compared, as the core was quieter in one result than in another: measure \
             again, or give --windows all",
            if *is_latency_only {
                "rtt and oneway are"
            } else {
                "the figures are"
            }
        ),
        Doubt::TwoLevels { arm, key, levels } => format!(
            "the figures mix two speeds: {arm}'s {} was {} in {} rounds and {} in {}",
            figures::name(*key),
            number(levels.medians[0]),
            levels.counts[0],
            number(levels.medians[1]),
            levels.counts[1]
        ),
        Doubt::MissedWork(missed) => observations::missed_work(*missed),
        Doubt::BarrenMaps(maps) => format!(
            "no lookup in {} found anything, so the figures leave out what follows a match there",
            as_list(maps)
        ),
        Doubt::SamplesFindThePacer => {
            "under --rate the sender waits by spinning, so the profile's whole cost holds that wait, \
            and few samples fall on the packets. Profile without --rate"
                .into()
        }
        Doubt::ProfileHoldsInterrupts => {
            "an emulated NIC's interrupts vary, so the whole cost and the rest may be off by more \
            than their margins"
                .into()
        }
        Doubt::WakeUpsVary => {
            "the scheduler chose how often the UDP receiver was woken, which can triple a \
            difference in whole cost. Measure again"
                .into()
        }
        Doubt::SamplesMoveWakeUps => {
            "the receiver may be woken less often while it is sampled, which raises the profile's \
            other costs by up to a third. With both ends on one CPU, and CAP_SYS_NICE, it isn't"
                .into()
        }
        Doubt::NoSocket => {
            "what the program passed found no socket, so the figures hold the kernel's \
            ICMP errors in place of a receiver's work. The receiver listens on port 40002"
                .into()
        }
        Doubt::Prints(per_packet) => format!(
            "bpf_printk is on the packet's path ({per_packet:.2} calls a packet), and its cost is in \
             every figure: measure a build without it"
        ),
        Doubt::LostEvents { share } => format!(
            "{arm} lost {} of the program's events{others}. A lost one costs less than one that is \
             read: enlarge a ring buffer with --map-size, or send less with --rate",
            percent(*share)
        ),
        Doubt::WrittenForEgress(name) => format!(
            "the program seems to be written for egress ({name}), and is measured at ingress, where \
             packets go the other way and have no socket"
        ),
        Doubt::NotFollowed => {
            "the program sends packets on, and nothing counted whether they came \
            out: the rates are of arrivals"
                .into()
        }
        Doubt::Undelivered(loss) => format!(
            "frames that the program passed reached no transport layer at any hook ({}), though \
             they do without it",
            of_loss(loss)
        ),
        Doubt::Untrue(untrue) => observations::untrue_label(untrue),
        Doubt::UnlikeLengths(medians) => observations::unlike_lengths(*medians),
        Doubt::MovingCpus => {
            "the CPUs' distance changed within every round, so the figures mix distances".into()
        }
        Doubt::NativeXdpStopsTso => "native XDP on veth turns the peer's TSO off, so xdpdrv got \
            MTU-sized frames: compare bits, not packets"
            .into(),
        Doubt::UnequalSkbs => "the arms saw skbs of different sizes, because generic XDP bypasses \
            GRO: compare the cost per wire packet, not per skb"
            .into(),
        Doubt::UnequalOffloads(groups) => {
            let each = groups.iter().map(|(offloads, arms)| {
                let arms = arms.iter().map(Label::to_string).collect_vec();
                format!("{} had: {offloads}", as_list(&arms))
            });
            format!(
                "the arms had different offloads, as attaching XDP turns some off, and that is in \
                 their figures. {}",
                each.format(". ")
            )
        }
        Doubt::Faulty {
            fault,
            is_ruled_out,
        } => match (is_ruled_out, labels.len()) {
            (true, 1) => format!("{arm} is ruled out: {}", of_fault(fault, IT)),
            (true, _) => format!("{arms} are ruled out: {}", of_fault(fault, arm)),
            (false, _) => format!("{}{others}", of_fault(fault, arm)),
        },
        Doubt::SlowAtTimes {
            rounds: [slow, all],
            baselines_highest,
        } => format!(
            "the program is slow at times: in {slow} of {all} rounds its own p50 at {arm} was far \
             above {}, its baseline's highest{others}",
            number(*baselines_highest)
        ),
        Doubt::Lost { side, count } => format!(
            "{arm} lost {} samples on the {side}, as the marker and the program didn't both see them{others}",
            number(*count as f64)
        ),
        Doubt::StillCopied { side, share } => format!(
            "{arm} still copied {} of the {side}'s skbs, so the linearization cost is understated \
             there, and is withheld at the percentiles that those reach",
            percent(*share)
        ),
        Doubt::WrongFrame { what, runs: None } => format!("{arms}: {what}"),
        Doubt::WrongFrame { what, runs: Some(runs) } => format!("{arms}: {what} (in {runs})"),
        Doubt::TapPathUnseen(seen) => format!("{arms}: tap path {seen}"),
        Doubt::NothingRedirected => {
            format!(
                "{arms} redirected packets, but {}",
                of_loss(&Loss::NoRedirectTarget)
            )
        }
        Doubt::NotAudited(reason) => {
            let whose = if labels.len() > 2 {
                format!("{} arms", labels.len())
            } else {
                arms
            };
            format!("what became of the packets of {whose} wasn't counted: {reason}")
        }
        Doubt::MissingFrames {
            submitted,
            received,
        } => format!(
            "{arm} submitted {} frames and {} arrived{others}. The rate counts arrivals",
            number(*submitted),
            number(*received)
        ),
        Doubt::MissedPace { asked, reached } => format!(
            "{arm} reached {} of the {} frames a second asked for, so its latency is mostly backlog{others}",
            number(*reached),
            number(*asked)
        ),
        Doubt::OthersPackets { timed, arrived } => format!(
            "{arm} timed only {} of the {} skbs that arrived, as the others weren't the test flow's{others}",
            number(*timed as f64),
            number(*arrived as f64)
        ),
        Doubt::Retried(tally) => format!(
            "{arm} met stalled or sparse traffic, which no figure covers ({}){others}",
            retries(*tally)
        ),
    }
}

pub fn retries(retries: Retries) -> String {
    let Retries {
        discarded_windows,
        restarts,
    } = retries;
    format!("windows discarded: {discarded_windows}, restarts: {restarts}")
}

fn differs(findings: &Findings, name: &str, values: &[(usize, Option<String>)]) -> String {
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
    let (first, later) = values.split_at(1);
    let differing = later.iter().filter(|(_, value)| *value != first[0].1);
    format!(
        "{name} differs: {}",
        first.iter().chain(differing).map(in_source).join(", ")
    )
}

/// `arm` is the subject: the one whose figures are given.
fn of_fault(fault: &Fault, arm: &str) -> String {
    let at = if arm == IT {
        String::new()
    } else {
        format!(" at {arm}")
    };
    match fault {
        Fault::Stalled { cause } => format!("{arm} {cause}"),
        Fault::Escaped { share } => format!(
            "{arm} delivered {} of the frames though the program didn't pass them",
            percent(*share)
        ),
        Fault::Vanished { share, loss } => {
            let how_many = share.map_or("its".into(), |share| format!("{} of the", percent(share)));
            format!(
                "{arm} sent on {how_many} frames to no avail: {}",
                of_loss(loss)
            )
        }
        Fault::Verdicts {
            fate,
            side,
            shares,
            reference,
            causes,
        } => format!(
            "{arm} {} {} of the {side}'s skbs, and {reference} {}. Likely cause: {}",
            verb(*fate),
            percent(shares[0]),
            percent(shares[1]),
            of_causes(causes)
        ),
        Fault::Outcomes {
            fate,
            shares,
            reference,
            loss,
        } => {
            let why = loss
                .as_ref()
                .map(|loss| format!(". Where they vanished, {}", of_loss(loss)));
            format!(
                "{arm} {} {} of the frames, and {reference} {}{}",
                verb(*fate),
                percent(shares[0]),
                percent(shares[1]),
                why.unwrap_or_default()
            )
        }
        Fault::Checksums { share } => format!(
            "the checksums of merged TCP are spoiled, in {} of the frames that {arm} sent on. A merged \
             skb holds only the pseudo-header's sum, so an update that suits a single frame spoils it",
            percent(*share)
        ),
        Fault::Unlike { how } => format!("{how}. `hookbench check` shows the packet"),
        Fault::LessWork { share } => format!(
            "the program couldn't see the non-linear data in {} of the skbs{at}, and may \
             read past the headers or take the packet's length. At tc it needs cls_bpf-pull, \
             which is what `hookbench export` makes of it",
            percent(*share)
        ),
        Fault::Merged {
            frames_per_skb,
            what,
        } => format!(
            "GRO merged the skbs{at}, {frames_per_skb:.1} frames each. The program {what}, \
             so its export needs GRO off: compare the hooks under --offloads wire"
        ),
    }
}

fn verb(fate: Fate) -> &'static str {
    match fate {
        Fate::Passed => "passed",
        Fate::Dropped => "dropped",
        Fate::Aborted => "aborted",
        Fate::Bounced => "bounced",
        Fate::Resized => "resized",
        Fate::Rejected => "left with no socket or a wrong checksum",
        Fate::SentOn => "sent on",
        Fate::Delivered => "delivered",
        Fate::Forwarded => "had the kernel forward",
        Fate::Returned => "returned",
        Fate::Redirected => "redirected",
    }
}

pub fn of_loss(loss: &Loss) -> String {
    match loss {
        Loss::Oversize { longest, mtu } => format!(
            "at up to {} bytes they exceed the MTU of {}: lower --size, or raise --mtu and keep --size",
            number(*longest as f64),
            mtu.map_or("the link".into(), |mtu| mtu.to_string())
        ),
        Loss::NoRedirectTarget => {
            "none reached the second link: give the program @redirect as its ifindex".into()
        }
        Loss::Merged { frames_per_skb } => format!(
            "they were merged skbs, of {frames_per_skb} frames each, which the kernel couldn't send as \
             the program left them: compare the hooks under --offloads wire"
        ),
        Loss::LoopbackHasNoOtherEnd => "on lo, a bounced frame only meets the program again".into(),
        Loss::TapHasNoOtherEnd => "a tap has no sender's end to return to".into(),
        Loss::PeerRunsNoNapi => {
            "native XDP_TX reaches only a veth peer that runs NAPI: use --offloads gro".into()
        }
        Loss::Kernel(Some(reason)) => format!("the kernel's reason is {reason}"),
        Loss::Kernel(None) => "the kernel gave no reason".into(),
    }
}

fn of_causes(causes: &[Cause]) -> String {
    if causes.is_empty() {
        return "state or time in the program, or a helper that differs at tc; try `hookbench check`".into();
    }
    causes.iter().map(of_cause).join("; or ")
}

fn of_cause(cause: &Cause) -> &str {
    match cause {
        Cause::Checked(what) => what,
        Cause::NonLinear => "non-linear data, which a program can't read directly without a pull",
        Cause::VlanTag => "the VLAN tag, which is stripped between XDP and tc",
        Cause::GroAndMtu => {
            "GRO, which at tc gives bpf_fib_lookup or bpf_check_mtu a length above the MTU"
        }
        Cause::Gro => "GRO, which merges packets for tc but not for generic XDP",
    }
}
