//! The reasons not to take figures at face value. `layout/words/diagnostics.rs` words them.

use std::mem::discriminant;

use super::advice::is_candidate;
use super::behaviour::{self, Cause, Fate, Fault};
use super::case::CaseFindings;
use super::case_stats::CaseStats;
use super::settings::RefutedSetting;
use super::shares::{any_are_merged, are_steadily_merged, beyond_strays};
use super::windows::WindowSet;
use super::work::{self, MissedWork};
use crate::stats::{ArmStats, Bimodal, is_same_distance};
use crate::thresholds::{
    MAX_NOISE_FACTOR, MAX_SETUP_BIAS_IN_CLOCK_READS, MIN_SHARE_OF_RATE, STRAY_SHARE,
};
use hookbench_record::model::{
    ArmName, Cache, Fact, Hook, Key, Metric, Offloads, Question, Side, Stat, TapPathSeen, Traffic,
    Unit,
};
use hookbench_record::{Retries, Warning};

/// A problem, and where it was found.
#[derive(Debug, Clone)]
pub struct Diagnostic {
    /// `None` for all of them.
    pub case: Option<usize>,
    pub arm: Option<ArmName>,
    pub problem: Problem,
    /// Whether it should change what the reader does. If not, it is a note in the whole report, and no
    /// warning.
    pub matters: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Problem {
    // Of whole results.
    EndedEarly,
    /// Some of those that are compared have quiet windows to offer, and others don't.
    QuietWindowsUnused,
    Recorded(Warning),
    /// A fact or a setting, with the index of each compared result and its value there.
    Differs(String, Vec<(usize, Option<String>)>),
    /// The other result lacks this case, this arm, or this figure of the arm.
    Missing(Option<Key>),

    // Of a case.
    /// Its core was quieter in one result than in another, for this figure and those like it.
    UnlikeWindows(Key),
    /// Of the arms whose figure had two modes, this one's lay furthest apart.
    Bimodal(ArmName, Key, Bimodal),
    MissedWork(MissedWork),
    /// The baseline did work that the program didn't get to.
    LessWorkThanBaseline,
    MapsWithoutHits(Vec<String>),
    /// What the program passed found no socket.
    NoSocket,
    /// What it passed had a wrong TCP or UDP checksum.
    WrongChecksums,
    /// It called `bpf_printk` so many times for each packet.
    Prints(f64),
    /// With the name that suggests it.
    WrittenForEgress(String),
    /// Passed frames vanished at every hook, and not without a program.
    Undelivered(Cause),
    Refuted(RefutedSetting),
    /// The lowest and the highest of the arms' medians.
    UnlikeLengths([f64; 2]),
    /// Skbs were merged in some arms only, because this hook bypasses GRO or turns TSO off.
    UnlikeSkbs(Hook),
    /// Each set of offloads, with the arms that had it.
    UnlikeOffloads(Vec<(String, Vec<ArmName>)>),
    MovingCpus,
    /// How often the receiver was woken depended on timing. With whether the profiler disturbed that.
    WakeUpsVary(bool),
    /// The sender spins until a frame is due, and most samples find it doing so.
    ProfileHoldsPacing,
    /// The emulator decides how many there are, and that changes with the packets' own cost.
    ProfileHoldsInterrupts,

    // Of an arm.
    /// Before and after: how many of a side's skbs had this fate, and how many there were. Without a
    /// side they are the audit's frames.
    Changed(Fate, Option<Side>, [[u64; 2]; 2]),
    /// With whether that keeps it from being advised.
    Faulty(Fault, bool),
    LostSamples(Side, u64),
    /// This share of them.
    LostEvents(f64),
    /// It is meant not to copy, and copied this share of the skbs.
    StillCopied(Side, f64),
    /// A read-back that was wrong or failed, as in "payload WRONG". With the runs that saw it, unless all did.
    Observed(String, Option<String>),
    /// With the reason. Without one it is of a case that has no audit, and whose program sends packets on.
    NotAudited(Option<String>),
    /// The frames that were submitted, and those that were received.
    MissingFrames([f64; 2]),
    /// The rate that was asked for, and the one that was reached.
    MissedRate([f64; 2]),
    /// The skbs that were timed, and those that arrived.
    ForeignPackets([u64; 2]),
    Retried(Retries),
    /// In so many of all the rounds, its own p50 was far above this, the highest that its baseline had.
    SlowAtTimes([usize; 2], f64),
}

impl Problem {
    /// Whether the two differ in their figures at most, so that one sentence can stand for both.
    pub fn is_like(&self, other: &Self) -> bool {
        use Problem::*;
        match (self, other) {
            (Faulty(a, x), Faulty(b, y)) => a.is_like(b) && x == y,
            (LostSamples(a, _), LostSamples(b, _)) | (StillCopied(a, _), StillCopied(b, _)) => {
                a == b
            }
            (Changed(a, ..), Changed(b, ..)) => a == b,
            (Refuted(a), Refuted(b)) => {
                a.name == b.name && discriminant(&a.seen) == discriminant(&b.seen)
            }
            (MissedWork(a), MissedWork(b)) => {
                discriminant(&a.kind) == discriminant(&b.kind)
                    && (a.is_baseline, a.lacks_routes) == (b.is_baseline, b.lacks_routes)
            }
            (Bimodal(..) | Prints(_) | UnlikeLengths(_) | LostEvents(_) | Retried(_), _)
            | (MissingFrames(_) | MissedRate(_) | ForeignPackets(_) | SlowAtTimes(..), _) => {
                discriminant(self) == discriminant(other)
            }
            _ => self == other,
        }
    }

    pub(super) fn everywhere(self) -> Diagnostic {
        Diagnostic {
            case: None,
            arm: None,
            problem: self,
            matters: true,
        }
    }

    pub(super) fn at(self, case: &CaseStats, arm: Option<&ArmName>) -> Diagnostic {
        Diagnostic {
            case: Some(case.index),
            arm: arm.cloned(),
            ..self.everywhere()
        }
    }
}

/// The results' own warnings. One that only some of them have is about the cases of those.
pub fn recorded(cases: &[CaseStats]) -> Vec<Diagnostic> {
    let mut all = Vec::new();
    for case in cases {
        for warning in case.record.warnings.iter() {
            let problem = Problem::Recorded(warning.clone());
            let mut diagnostic = match cases.iter().all(|of| of.record.warnings.contains(warning)) {
                false => problem.at(case, None),
                true if case.index == 0 => problem.everywhere(),
                true => continue,
            };
            let mut affected = cases
                .iter()
                .filter(|of| diagnostic.case.is_none_or(|own| own == of.index));
            diagnostic.matters = !affected.all(|case| is_allowed_for(warning, case));
            all.push(diagnostic);
        }
    }
    all
}

/// Whether a case's figures are already clear of what the warning is about, or name it.
fn is_allowed_for(warning: &Warning, case: &CaseStats) -> bool {
    // An application's latency holds the time in which it waited for its CPU.
    let has_latency = case.has(Key::ONEWAY) || case.has(Key::sender(Metric::Rtt, Stat::P50));
    let is_latency_clear =
        !has_latency || case.windows.origin_of(Key::ONEWAY).used() == WindowSet::Quiet;
    let stolen = case
        .windows
        .stolen
        .filter(|stolen| stolen.are_left_out && is_latency_clear);
    match warning.without_kernel() {
        Warning::BusyCpu { .. } => stolen.is_some(),
        Warning::Steal { .. } => stolen.is_some_and(|stolen| stolen.has_steal_clock),
        // A CPU that never idles runs as fast as its governor lets it, and each table gives that speed.
        Warning::FrequencyScaling { .. } => {
            case.windows.origin.probe().is_some()
                && case.params.rate.is_none()
                && case.params.cache.is_none_or(Cache::uses_one_cpu)
        }
        _ => false,
    }
}

pub fn of_case(case: &CaseStats, found: &CaseFindings, question: Question) -> Vec<Diagnostic> {
    let faulty = |label: &ArmName, method, fault| {
        let is_ruled_out = found.advice.is_some() && is_candidate(label, method);
        Problem::Faulty(fault, is_ruled_out).at(case, Some(label))
    };
    let mut all = Vec::new();
    for arm in &found.arms {
        all.extend(
            arm.fault
                .clone()
                .map(|of| faulty(&arm.label, arm.method, of)),
        );
    }
    for (label, cause) in case.result.stalled.iter() {
        if found.labelled(label).is_none() {
            all.push(faulty(label, None, Fault::Stalled(cause.into())));
        }
    }
    all.extend(of_whole_case(case, found).map(|problem| problem.at(case, None)));
    for arm in &case.arms {
        all.extend(of_arm(case, arm).map(|problem| problem.at(case, Some(arm.label))));
    }
    for diagnostic in &mut all {
        let arm = diagnostic.arm.as_ref().and_then(|arm| case.labelled(arm));
        diagnostic.matters = matters(&diagnostic.problem, case, arm, question);
    }
    all
}

fn matters(
    problem: &Problem,
    case: &CaseStats,
    arm: Option<&ArmStats>,
    question: Question,
) -> bool {
    match (problem, arm) {
        (&Problem::LostSamples(side, count), Some(arm)) => {
            arm.all_counts(side).share(count) > STRAY_SHARE
        }
        // The machine alone can do this much, and the intervals cover it. Without the SMT probe, no
        // label says that it did. In quiet windows a user's program is the likelier cause.
        (Problem::Bimodal(_, _, modes), _) => {
            modes.medians[1] > MAX_NOISE_FACTOR * modes.medians[0]
                || case.windows.origin.probe().is_none() && question != Question::DidItChange
                || case.windows.are_quiet() && case.has_users_program()
        }
        // The footer gives their number.
        (Problem::Retried(_), _) => false,
        // Hooks are ranked per packet, and the copy is measured in two arms that both bypass GRO.
        (Problem::UnlikeSkbs(Hook::Xdpgeneric), _) => question == Question::DidItChange,
        (Problem::UnlikeOffloads(_), _) => question != Question::CostOfCopy,
        (Problem::StillCopied(..), _) => question != Question::WhichHook,
        _ => true,
    }
}

fn of_whole_case(case: &CaseStats, found: &CaseFindings) -> impl Iterator<Item = Problem> {
    let result = case.result;
    let params = &case.params;
    let has_profile = case.result.has_profile();
    let missed_work = work::missed(case).or_else(|| work::missed_by_baseline(case));
    let printing = result.calls.as_ref().filter(|calls| calls.printed > 0);
    let egress_name = result.facts.get(Fact::EgressProgram);
    let undelivered = found.undelivered.clone().filter(|of| of.is_due_to_program);
    let stops_tso = params.offloads == Some(Offloads::Tso) && case.arm(Hook::Xdpdrv).is_some();
    let bypasses_gro =
        case.receivers().any(are_steadily_merged) && !case.receivers().all(any_are_merged);
    let problems = [
        missed_work.map(Problem::MissedWork),
        work::maps_without_hits(case).map(Problem::MapsWithoutHits),
        behaviour::finds_no_socket(case).then_some(Problem::NoSocket),
        behaviour::spoils_checksums(case).then_some(Problem::WrongChecksums),
        printing.map(|calls| Problem::Prints(calls.printed as f64 / calls.runs.max(1) as f64)),
        case.unlike_lengths.map(Problem::UnlikeLengths),
        egress_name.map(|name| Problem::WrittenForEgress(name.into())),
        case.sends_on_unaudited()
            .then_some(Problem::NotAudited(None)),
        undelivered.map(|found| Problem::Undelivered(found.cause)),
        stops_tso.then_some(Problem::UnlikeSkbs(Hook::Xdpdrv)),
        bypasses_gro.then_some(Problem::UnlikeSkbs(Hook::Xdpgeneric)),
        unlike_offloads(case),
        moving_cpus(case),
        wake_ups_vary(case),
        (has_profile && params.rate.is_some()).then_some(Problem::ProfileHoldsPacing),
        (has_profile && params.nic.is_some()).then_some(Problem::ProfileHoldsInterrupts),
        bimodal(case),
    ];
    let refuted = case.refuted.iter().cloned().map(Problem::Refuted);
    refuted.chain(problems.into_iter().flatten())
}

fn of_arm(case: &CaseStats, arm: &ArmStats) -> impl Iterator<Item = Problem> {
    let of_sides = Side::BOTH.map(|side| {
        let counts = arm.all_counts(side);
        let copied = arm
            .result
            .method
            .and(beyond_strays(counts.share(counts.copied)));
        [
            (counts.lost > 0).then_some(Problem::LostSamples(side, counts.lost)),
            copied.map(|share| Problem::StillCopied(side, share)),
        ]
    });
    let seen = &arm.result.observed;
    let retries = arm.result.retries;
    let is_unseen = |path: &&TapPathSeen| matches!(path, TapPathSeen::NotObserved { .. });
    let unseen_path = seen.tap_path.as_ref().filter(is_unseen);
    let lost_events = arm.events().and_then(|of| beyond_strays(of.share_lost()));
    let nothing_redirected = arm.all_counts(Side::Receiver).redirect > 0
        && arm.result.outcomes.is_empty()
        && arm.value(Key::FAR_END_PPS) == Some(0.0);
    let vanished = Fault::Vanished(None, Cause::NoRedirectTarget);
    let problems = [
        unseen_path.map(|path| Problem::Observed(format!("tap path {path}"), None)),
        seen.not_audited.clone().map(Some).map(Problem::NotAudited),
        lost_events.map(Problem::LostEvents),
        nothing_redirected.then_some(Problem::Faulty(vanished, false)),
        missing_frames(arm).or_else(|| missed_rate(case, arm)),
        foreign_packets(case, arm),
        slow_at_times(case, arm),
        (!retries.is_none()).then_some(Problem::Retried(retries)),
    ];
    let first = of_sides
        .into_iter()
        .flatten()
        .flatten()
        .chain(wrong_frames(arm));
    first.chain(problems.into_iter().flatten())
}

/// What was wrong with the frames that it sent.
pub(super) fn wrong_frames(arm: &ArmStats) -> impl Iterator<Item = Problem> {
    let seen = &arm.result.observed;
    let parts = seen.wrong_parts().into_iter();
    parts.map(|what| Problem::Observed(what, seen.wrong_in.clone()))
}

/// On one CPU, a UDP receiver without a scheduling policy gets as many datagrams for each wake-up as
/// the scheduler chooses. On two, that depends on timing, which sampling disturbs.
fn wake_ups_vary(case: &CaseStats) -> Option<Problem> {
    if !case.params.cache.map(Cache::uses_one_cpu)? {
        return case
            .result
            .has_profile()
            .then_some(Problem::WakeUpsVary(true));
    }
    let varies = case
        .params
        .traffic
        .as_ref()
        .is_some_and(Traffic::is_udp_stream)
        && case.unit() == Unit::Ns
        && !case.result.facts.has(Fact::UdpReceiver)
        && case.receivers().any(|counts| counts.pass > 0);
    varies.then_some(Problem::WakeUpsVary(false))
}

/// Of `by_round`, the values of the rounds that count.
fn in_counted_rounds(case: &CaseStats, by_round: Vec<Option<f64>>) -> Vec<f64> {
    case.batches
        .rounds()
        .filter_map(|at| by_round[at])
        .collect()
}

/// Looks at each arm's `entry` p50 and then at its `total`, or at its throughput if nothing is timed. Every
/// round stays in the figures whatever this finds: a mode may be the machine's, or the program's own.
fn bimodal(case: &CaseStats) -> Option<Problem> {
    let in_figure = |key: Key, min_gap: f64, by_round: &dyn Fn(&ArmStats) -> Vec<Option<f64>>| {
        let found = case.arms.iter().filter_map(|arm| {
            let mut values = in_counted_rounds(case, by_round(arm));
            values.retain(|value| value.is_normal());
            Some((arm, Bimodal::find(&values).filter(|of| of.gap() > min_gap)?))
        });
        let (arm, modes) = found.max_by(|a, b| a.1.gap().total_cmp(&b.1.gap()))?;
        Some(Problem::Bimodal(arm.label.clone(), key, modes))
    };
    let unit = case.unit();
    if case.receivers().next().is_none() {
        return in_figure(Key::throughput(unit), 0.0, &|of| {
            of.throughput_by_round(unit)
        });
    }
    // Quiet windows are steady enough for per-setup bias to look like a mode. The intervals cover that.
    let bias = MAX_SETUP_BIAS_IN_CLOCK_READS * case.record.clock.read_cost;
    let min_gap = if case.windows.are_quiet() { bias } else { 0.0 };
    let in_median = |key: Key| in_figure(key, min_gap, &|arm| arm.median_by_round(key.metric));
    in_median(Key::ENTRY).or_else(|| in_median(Key::TOTAL))
}

/// A few such rounds are too few for a second mode, or for the gate.
fn slow_at_times(case: &CaseStats, arm: &ArmStats) -> Option<Problem> {
    let pair = [arm, case.labelled(&arm.label.for_baseline())?];
    let [own, older] = pair.map(|arm| in_counted_rounds(case, arm.median_by_round(Metric::Own)));
    let highest = older.into_iter().reduce(f64::max)?;
    let is_slow = |median: &&f64| **median > MAX_NOISE_FACTOR * highest;
    let slow = own.iter().filter(is_slow).count();
    (slow > 0 && 2 * slow < own.len()).then_some(Problem::SlowAtTimes([slow, own.len()], highest))
}

/// On an existing device, attaching XDP may turn some off.
fn unlike_offloads(case: &CaseStats) -> Option<Problem> {
    let mut groups: Vec<(String, Vec<ArmName>)> = Vec::new();
    for arm in &case.result.arms {
        let offloads = arm.observed.offloads.as_ref()?;
        match groups.iter_mut().find(|(known, _)| known == offloads) {
            Some((_, arms)) => arms.push(arm.label.clone()),
            None => groups.push((offloads.clone(), vec![arm.label.clone()])),
        }
    }
    (groups.len() > 1).then_some(Problem::UnlikeOffloads(groups))
}

pub(super) fn missing_frames(arm: &ArmStats) -> Option<Problem> {
    let (submitted, received) = (arm.value(Key::SUBMITTED)?, arm.value(Key::RECEIVED)?);
    (submitted != received).then_some(Problem::MissingFrames([submitted, received]))
}

fn missed_rate(case: &CaseStats, arm: &ArmStats) -> Option<Problem> {
    let asked = case.params.rate?;
    let reached = arm.value(Key::PPS)?;
    (reached < MIN_SHARE_OF_RATE * asked).then_some(Problem::MissedRate([asked, reached]))
}

/// A filter of the user's own leaves packets out on purpose, so this is about our traffic only.
fn foreign_packets(case: &CaseStats, arm: &ArmStats) -> Option<Problem> {
    let counts = arm.all_counts(Side::Receiver);
    let arrived = counts
        .arrived
        .filter(|_| case.traffic_is(Traffic::is_ours))?;
    let foreign = arrived.saturating_sub(counts.seen.saturating_add(counts.lost));
    let are_many = foreign as f64 > STRAY_SHARE * arrived as f64;
    are_many.then_some(Problem::ForeignPackets([counts.seen, arrived]))
}

/// Rounds in which the CPUs moved are left out, unless there are no others.
fn moving_cpus(case: &CaseStats) -> Option<Problem> {
    let &[before, after] = case.result.distances.get(case.batches.rounds().next()?)?;
    (!is_same_distance(before, after)).then_some(Problem::MovingCpus)
}
