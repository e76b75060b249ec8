//! What speaks against taking figures at face value.

use std::mem::discriminant;

use super::advice::is_a_choice;
use super::behaviour::{self, Fate, Fault, Loss};
use super::case::Case;
use super::labels::Untrue;
use super::measured::Measured;
use super::shares::{CLEARLY_MERGED, NOTABLE};
use super::windows::Used;
use super::work::{self, Missed};
use crate::stats::{Levels, Summary, is_same_distance, two_levels};
use hookbench_record::model::{
    Fact, Hook, Key, Label, Metric, Offloads, Question, Side, TapPathSeen, Traffic, Unit,
};
use hookbench_record::{Retries, Warning};

/// A paced sender that reaches less than this share of its rate is falling behind.
const KEEPING_PACE: f64 = 0.9;
/// A shared machine moves a median by less than this factor.
const FAR_SLOWER: f64 = 2.0;
/// A set-up's luck moves a span by less than this.
const LUCK_IN_CLOCK_READS: f64 = 2.0;

/// A doubt, and what it is about.
#[derive(Debug, Clone)]
pub struct Concern {
    /// A place among the cases of the findings. `None` for all of them.
    pub case: Option<usize>,
    pub arm: Option<Label>,
    pub doubt: Doubt,
    /// Whether it bears on the answer to the question. If not, the short form leaves it out.
    pub matters: bool,
}

/// Places among the sources of the findings, each with its value if it has one.
pub type ValueBySource = Vec<(usize, Option<String>)>;

#[derive(Debug, Clone, PartialEq)]
pub enum Doubt {
    // Of whole results.
    EndedEarly,
    /// Some of those that are compared have quiet windows to offer, and others don't.
    QuietWindowsUnused,
    Recorded(Warning),
    /// A fact or a setting, with its value in each result that is compared.
    Differs {
        name: String,
        values: ValueBySource,
    },

    // Of a case.
    NoCounterpart,
    /// Its core was quieter in one of the results that are compared than in another.
    UnlikeWindows {
        is_latency_only: bool,
    },
    /// This arm's figure had the two that lay furthest apart.
    TwoLevels {
        arm: Label,
        key: Key,
        levels: Levels,
    },
    MissedWork(Missed),
    /// The baseline did work that the program didn't get to.
    LessWorkThanBaseline,
    BarrenMaps(Vec<String>),
    /// What the program passed found no socket.
    NoSocket,
    /// So many times for each packet.
    Prints(f64),
    WrittenForEgress(String),
    NotFollowed,
    /// Passed frames vanished at every hook, and not without a program.
    Undelivered(Loss),
    Untrue(Untrue),
    /// The least and the greatest of the arms' medians.
    UnlikeLengths([f64; 2]),
    MovingCpus,
    /// The scheduler chose how many datagrams the receiver took for each wake-up.
    WakeUpsVary,
    /// How often a receiver on another CPU is woken depends on timing, which samples disturb.
    SamplesMoveWakeUps,
    /// The sender spins until a frame is due, and most samples find it doing so.
    SamplesFindThePacer,
    /// The emulator decides how many there are, and that changes with the packets' own cost.
    ProfileHoldsInterrupts,
    NativeXdpStopsTso,
    UnequalSkbs,
    /// Each set of offloads, with the arms that had it.
    UnequalOffloads(Vec<(String, Vec<Label>)>),

    // Of an arm.
    /// Its counterpart was, in the first of the results that are compared.
    NotMeasured,
    /// The same for one of its figures.
    LacksFigure(Key),
    /// Before and after: how many of a side's skbs had this fate, and how many there were. Without a
    /// side they are the audit's frames.
    Changed {
        fate: Fate,
        side: Option<Side>,
        counts: [[u64; 2]; 2],
    },
    Faulty {
        fault: Fault,
        is_ruled_out: bool,
    },
    Lost {
        side: Side,
        count: u64,
    },
    LostEvents {
        share: f64,
    },
    StillCopied {
        side: Side,
        share: f64,
    },
    WrongFrame {
        /// As in "payload WRONG".
        what: String,
        /// Those that saw one, unless all did.
        runs: Option<String>,
    },
    TapPathUnseen(TapPathSeen),
    NothingRedirected,
    NotAudited(String),
    MissingFrames {
        submitted: f64,
        received: f64,
    },
    MissedPace {
        asked: f64,
        reached: f64,
    },
    OthersPackets {
        timed: u64,
        arrived: u64,
    },
    Retried(Retries),
    /// In so many of all the rounds, its own p50 was far above this, the highest that its baseline had.
    SlowAtTimes {
        rounds: [usize; 2],
        baselines_highest: f64,
    },
}

impl Doubt {
    /// Whether the two differ in their figures at most, so that one can stand for both.
    pub fn is_like(&self, other: &Self) -> bool {
        use Doubt::*;
        match (self, other) {
            (
                Faulty {
                    fault,
                    is_ruled_out,
                },
                Faulty {
                    fault: theirs,
                    is_ruled_out: is_too,
                },
            ) => fault.is_like(theirs) && is_ruled_out == is_too,
            (Lost { side, .. }, Lost { side: theirs, .. })
            | (StillCopied { side, .. }, StillCopied { side: theirs, .. }) => side == theirs,
            (Changed { fate, .. }, Changed { fate: theirs, .. }) => fate == theirs,
            (Untrue(own), Untrue(theirs)) => {
                own.name == theirs.name && discriminant(&own.seen) == discriminant(&theirs.seen)
            }
            (MissedWork(own), MissedWork(theirs)) => {
                discriminant(&own.work) == discriminant(&theirs.work)
                    && (own.is_baseline, own.lacks_routes)
                        == (theirs.is_baseline, theirs.lacks_routes)
            }
            (
                TwoLevels { .. }
                | Prints(_)
                | UnlikeLengths(_)
                | LostEvents { .. }
                | MissingFrames { .. }
                | MissedPace { .. }
                | OthersPackets { .. }
                | SlowAtTimes { .. }
                | Retried(_),
                _,
            ) => discriminant(self) == discriminant(other),
            _ => self == other,
        }
    }
}

impl Concern {
    pub(super) fn is_change_in_fate(&self) -> bool {
        matches!(self.doubt, Doubt::Changed { .. })
    }

    pub(super) fn recorded(case: usize, warning: &Warning) -> Self {
        Self::about_case(case, Doubt::Recorded(warning.clone()))
    }

    pub(super) fn about_case(case: usize, doubt: Doubt) -> Self {
        Self {
            case: Some(case),
            ..Self::general(doubt)
        }
    }

    pub(super) fn general(doubt: Doubt) -> Self {
        Self {
            case: None,
            arm: None,
            doubt,
            matters: true,
        }
    }
}

/// The results' own warnings. One that only some of them have is about the cases of those.
pub fn recorded(cases: &[Measured]) -> Vec<Concern> {
    let mut all = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        for warning in case.record.warnings.iter() {
            let has_it = |other: &Measured| other.record.warnings.contains(warning);
            let is_general = cases.iter().all(has_it);
            if index == 0 || !is_general {
                all.push(Concern {
                    case: (!is_general).then_some(index),
                    ..Concern::general(Doubt::Recorded(warning.clone()))
                });
            }
        }
    }
    all
}

/// `index` is the case's place, and `found` what it shows.
pub fn of_case(index: usize, case: &Measured, found: &Case, question: Question) -> Vec<Concern> {
    let mut all = Vec::new();
    let mut add = |arm: Option<&Label>, doubt: Doubt| {
        all.push(Concern {
            case: Some(index),
            matters: matters(&doubt, arm.and_then(|arm| case.labelled(arm)), question),
            arm: arm.cloned(),
            doubt,
        });
    };
    let faulty = |label: &Label, method, fault| Doubt::Faulty {
        fault,
        is_ruled_out: found.advice.is_some() && is_a_choice(label, method),
    };
    for arm in &found.arms {
        if let Some(fault) = arm.fault.clone() {
            add(Some(&arm.label), faulty(&arm.label, arm.method, fault));
        }
    }
    for (label, cause) in case.case.stalled.iter() {
        if found.labelled(label).is_none() {
            let cause = cause.into();
            add(Some(label), faulty(label, None, Fault::Stalled { cause }));
        }
    }
    for doubt in of_whole_case(case, found) {
        add(None, doubt);
    }
    for summary in &case.arms {
        for doubt in of_arm(case, summary) {
            add(Some(summary.label()), doubt);
        }
    }
    all
}

fn matters(doubt: &Doubt, arm: Option<&Summary>, question: Question) -> bool {
    match (doubt, arm) {
        (Doubt::Lost { side, count }, Some(arm)) => arm.all_counts(*side).share(*count) > NOTABLE,
        // The set-up gives their number.
        (Doubt::Retried(_), _) => false,
        // Hooks are ranked per packet, and the copy is measured in two arms that both bypass GRO.
        (Doubt::UnequalSkbs, _) => question == Question::DidItChange,
        (Doubt::UnequalOffloads(_), _) => question != Question::CostOfCopy,
        (Doubt::StillCopied { .. }, _) => question != Question::WhichHook,
        _ => true,
    }
}

fn of_whole_case(case: &Measured, found: &Case) -> impl Iterator<Item = Doubt> {
    let printing = case.case.calls.as_ref().filter(|calls| calls.printed > 0);
    let undelivered = found
        .undelivered
        .clone()
        .filter(|found| found.is_the_programs_doing);
    let egress_section = case.case.facts.get(Fact::EgressProgram);
    let has_profile = case.case.has_profile();
    let cache = case.params.cache;
    let uses_two_cpus = cache.is_some_and(|cache| !cache.uses_one_cpu());
    let is_unsegmented = case.params.offloads == Some(Offloads::Tso);
    let doubts = [
        work::missed(case)
            .or_else(|| work::missed_by_baseline(case))
            .map(Doubt::MissedWork),
        work::maps_without_hits(case).map(Doubt::BarrenMaps),
        behaviour::finds_no_socket(case).then_some(Doubt::NoSocket),
        printing.map(|calls| Doubt::Prints(calls.printed as f64 / calls.runs.max(1) as f64)),
        case.unlike_lengths.map(Doubt::UnlikeLengths),
        egress_section.map(|sign| Doubt::WrittenForEgress(sign.into())),
        case.sends_on_unwatched().then_some(Doubt::NotFollowed),
        undelivered.map(|found| Doubt::Undelivered(found.loss)),
        (is_unsegmented && case.arm(Hook::Xdpdrv).is_some()).then_some(Doubt::NativeXdpStopsTso),
        has_unequal_skbs(case).then_some(Doubt::UnequalSkbs),
        unequal_offloads(case),
        moving_cpus(case),
        wake_ups_vary(case).then_some(Doubt::WakeUpsVary),
        (has_profile && uses_two_cpus).then_some(Doubt::SamplesMoveWakeUps),
        (has_profile && case.params.rate.is_some()).then_some(Doubt::SamplesFindThePacer),
        (has_profile && case.params.nic.is_some()).then_some(Doubt::ProfileHoldsInterrupts),
        levels(case),
    ];
    let untrue = case.untrue.clone().into_iter().map(Doubt::Untrue);
    untrue.chain(doubts.into_iter().flatten())
}

fn wake_ups_vary(case: &Measured) -> bool {
    let cache = case.params.cache;
    case.params.traffic == Some(Traffic::UdpStream)
        && case.unit() == Unit::Ns
        && cache.is_some_and(|cache| cache.uses_one_cpu())
        && !case.case.facts.has(Fact::UdpReceiver)
        && case.receiver_counts().any(|counts| counts.pass > 0)
}

fn of_arm(case: &Measured, summary: &Summary) -> Vec<Doubt> {
    let mut all = Vec::new();
    for side in Side::BOTH {
        let counts = summary.all_counts(side);
        if counts.lost > 0 {
            let count = counts.lost;
            all.push(Doubt::Lost { side, count });
        }
        let share = counts.share(counts.copied);
        if summary.arm.method.is_some() && share > NOTABLE {
            all.push(Doubt::StillCopied { side, share });
        }
    }
    let seen = &summary.arm.observed;
    let is_unseen = |seen: &TapPathSeen| matches!(seen, TapPathSeen::NotObserved { .. });
    let nothing_redirected = summary.all_counts(Side::Receiver).redirect > 0
        && summary.arm.outcome().is_none()
        && summary.value(Key::FAR_END_PPS) == Some(0.0);
    let lost_events = summary.events().map(|events| events.share_lost());
    let retries = summary.arm.retries;
    let doubts = [
        seen.tap_path
            .clone()
            .filter(is_unseen)
            .map(Doubt::TapPathUnseen),
        seen.not_audited.clone().map(Doubt::NotAudited),
        lost_events
            .filter(|&share| share > NOTABLE)
            .map(|share| Doubt::LostEvents { share }),
        nothing_redirected.then_some(Doubt::NothingRedirected),
        missing_frames(summary).or_else(|| missed_pace(case, summary)),
        others_packets(case, summary),
        slow_at_times(case, summary),
        (!retries.is_none()).then_some(Doubt::Retried(retries)),
    ];
    all.extend(wrong_frames(summary).chain(doubts.into_iter().flatten()));
    all
}

/// What was wrong with the frames that it sent.
pub(super) fn wrong_frames(summary: &Summary) -> impl Iterator<Item = Doubt> {
    let seen = &summary.arm.observed;
    let runs = seen.wrong_in.clone();
    seen.wrong_parts()
        .into_iter()
        .map(move |what| Doubt::WrongFrame {
            what,
            runs: runs.clone(),
        })
}

/// Looks at each arm's `entry` p50 and then at its `total`, or at its throughput if nothing is timed. Every
/// round stays in the figures whatever this finds: a level may be the machine's, or the program's own.
fn levels(case: &Measured) -> Option<Doubt> {
    let in_figure = |key: Key, by_round: &dyn Fn(&Summary) -> Vec<Option<f64>>| {
        let of_arm = |summary: &Summary| {
            let all = by_round(summary);
            let counted = case.batches.rounds().filter_map(|round| all[round]);
            let values: Vec<f64> = counted.filter(|value| value.is_normal()).collect();
            let levels = two_levels(&values).filter(|levels| gap(levels) > least_gap(case, key))?;
            Some((summary.label().clone(), levels))
        };
        let found = case.arms.iter().filter_map(of_arm);
        let (arm, levels) = found.max_by(|a, b| gap(&a.1).total_cmp(&gap(&b.1)))?;
        Some(Doubt::TwoLevels { arm, key, levels })
    };
    if case.receiver_counts().next().is_none() {
        return in_figure(Key::throughput(case.unit()), &|arm| {
            arm.throughput_by_round(case.unit())
        });
    }
    let in_median = |key: Key| in_figure(key, &|arm| arm.median_by_round(key.metric));
    in_median(Key::ENTRY).or_else(|| in_median(Key::TOTAL))
}

fn gap(levels: &Levels) -> f64 {
    levels.medians[1] - levels.medians[0]
}

/// Quiet windows are steady enough for a set-up's luck to look like a level. The intervals hold that.
fn least_gap(case: &Measured, key: Key) -> f64 {
    let is_a_span = [Key::ENTRY, Key::TOTAL].contains(&key);
    if is_a_span && case.windows.origin.used() == Used::Quiet {
        LUCK_IN_CLOCK_READS * case.record.clock.read_cost
    } else {
        0.0
    }
}

/// A few such rounds are too few for a second level, or for the gate.
fn slow_at_times(case: &Measured, summary: &Summary) -> Option<Doubt> {
    let baseline = case.labelled(&summary.label().for_baseline())?;
    let [own, theirs] = [summary, baseline].map(|arm| {
        let all = arm.median_by_round(Metric::Own);
        case.batches
            .rounds()
            .filter_map(|round| all[round])
            .collect::<Vec<f64>>()
    });
    let baselines_highest = theirs.into_iter().reduce(f64::max)?;
    let slow = own
        .iter()
        .filter(|&&median| median > FAR_SLOWER * baselines_highest)
        .count();
    (slow > 0 && 2 * slow < own.len()).then_some(Doubt::SlowAtTimes {
        rounds: [slow, own.len()],
        baselines_highest,
    })
}

/// On an existing device, attaching XDP may turn some off.
fn unequal_offloads(case: &Measured) -> Option<Doubt> {
    let mut groups: Vec<(String, Vec<Label>)> = Vec::new();
    for arm in &case.case.arms {
        let offloads = arm.observed.offloads.clone()?;
        match groups.iter_mut().find(|(known, _)| *known == offloads) {
            Some((_, arms)) => arms.push(arm.label.clone()),
            None => groups.push((offloads, vec![arm.label.clone()])),
        }
    }
    (groups.len() > 1).then_some(Doubt::UnequalOffloads(groups))
}

pub(super) fn missing_frames(summary: &Summary) -> Option<Doubt> {
    let submitted = summary.value(Key::SUBMITTED)?;
    let received = summary.value(Key::RECEIVED)?;
    (submitted != received).then_some(Doubt::MissingFrames {
        submitted,
        received,
    })
}

fn missed_pace(case: &Measured, summary: &Summary) -> Option<Doubt> {
    let asked = case.params.rate?;
    let reached = summary.value(Key::PPS)?;
    (reached < KEEPING_PACE * asked).then_some(Doubt::MissedPace { asked, reached })
}

/// A filter of the user's own leaves packets out on purpose, so this is about our traffic only.
fn others_packets(case: &Measured, summary: &Summary) -> Option<Doubt> {
    case.params
        .traffic
        .clone()
        .filter(|traffic| traffic.is_ours())?;
    let counts = summary.all_counts(Side::Receiver);
    let arrived = counts.arrived?;
    let others = arrived.saturating_sub(counts.seen.saturating_add(counts.lost));
    (others as f64 > NOTABLE * arrived as f64).then_some(Doubt::OthersPackets {
        timed: counts.seen,
        arrived,
    })
}

/// Rounds in which the CPUs moved are left out, unless there are no others.
fn moving_cpus(case: &Measured) -> Option<Doubt> {
    let &[before, after] = case.case.distances.get(case.batches.rounds().next()?)?;
    (!is_same_distance(before, after)).then_some(Doubt::MovingCpus)
}

fn has_unequal_skbs(case: &Measured) -> bool {
    let merging = || {
        case.receiver_counts()
            .map(|counts| counts.packets_per_skb())
    };
    merging().any(|ratio| ratio > CLEARLY_MERGED) && merging().any(|ratio| ratio < 1.0 + NOTABLE)
}
