//! Whether the traffic reached the program's work, judged by its helper calls, its verdicts and its coverage.
//!
//! A responder or a balancer works on the packets that it edits or sends on, and traffic that it only lets
//! by has missed that. A filter can do neither. Its work is the lookup, which most of its load misses.

use itertools::Itertools;

use super::case_stats::CaseStats;
use super::shares::beyond_strays;
use crate::stats::ArmStats;
use crate::thresholds::{MIN_COVERAGE, MIN_SHARE_GAP_WITHOUT_INTERVAL};
use hookbench_record::model::{Link, ProgramName, Receiver, Traffic};
use hookbench_record::{Calls, Checked, Counts, TableState};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct MissedWork {
    pub is_baseline: bool,
    pub kind: WorkKind,
    /// The program looks up routes, and the link has none.
    pub lacks_routes: bool,
    /// It has an xskmap, and the receiver has no AF_XDP socket to put there.
    pub lacks_socket: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum WorkKind {
    /// It made this many in so many packets, and none found anything.
    Lookups { lookups: u64, packets: u64 },
    /// It looked up so many routes, and found none, though it found other things.
    Routes(u64),
    /// Every one was lost.
    Events,
    /// It can redirect, and sent nothing on.
    Redirects,
    /// It can bounce, and sent nothing on.
    Bounces,
    /// This share of a capture's frames get a verdict that none of an arm's timed frames got.
    PartOfCapture(f64),
    /// Its tables are arrays, in which no lookup fails, and they held only zeros.
    EmptyArrays,
    /// It can write to a packet or resize one, and never did.
    Edits,
}

/// What a filter did with all of the traffic.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum FilterLoad {
    LetThrough,
    Dropped,
}

/// By the program itself.
pub fn missed(case: &CaseStats) -> Option<MissedWork> {
    missed_by(case, false).or_else(|| Some(MissedWork::new(case, false, idled(case)?)))
}

pub fn missed_by_baseline(case: &CaseStats) -> Option<MissedWork> {
    missed_by(case, true)
}

fn missed_by(case: &CaseStats, is_baseline: bool) -> Option<MissedWork> {
    let is_filter = is_filter_with_rules(&calls_of(case, is_baseline));
    let is_usual =
        |kind: &WorkKind| is_filter && matches!(kind, WorkKind::Lookups { lookups: 1.., .. });
    let kind = omissions(case, is_baseline).find(|kind| !is_usual(kind))?;
    Some(MissedWork::new(case, is_baseline, kind))
}

impl MissedWork {
    fn new(case: &CaseStats, is_baseline: bool, kind: WorkKind) -> Self {
        Self {
            is_baseline,
            kind,
            lacks_routes: calls_of(case, is_baseline).can_route && case.params.forward.is_none(),
            lacks_socket: calls_of(case, is_baseline).uses_an_xskmap
                && case.params.receiver != Some(Receiver::Xsk),
        }
    }
}

fn calls_of(case: &CaseStats, is_baseline: bool) -> Calls {
    match is_baseline {
        true => case.result.baseline_calls.clone().unwrap_or_default(),
        false => case.result.calls.clone().unwrap_or_default(),
    }
}

fn is_filter_with_rules(calls: &Calls) -> bool {
    calls.tables == Some(TableState::Filled)
        && !(calls.can_edit || calls.can_bounce || calls.can_redirect)
}

/// `None` unless the program is a filter with rules, and every arm treated all of the traffic alike.
pub fn filter_load(case: &CaseStats) -> Option<FilterLoad> {
    let load = |counts: Counts| match [counts.pass, counts.drop.saturating_add(counts.aborted)]
        .map(|part| beyond_strays(counts.share(part)))
    {
        [Some(_), None] => Some(FilterLoad::LetThrough),
        [None, Some(_)] => Some(FilterLoad::Dropped),
        _ => None,
    };
    let has_program = |arm: &&ArmStats| arm.label.arm.family().is_some();
    let counts = arms_of(case, false)
        .filter(has_program)
        .filter_map(ArmStats::receiver);
    let load = counts.map(load).all_equal_value().ok().flatten();
    load.filter(|_| is_filter_with_rules(&calls_of(case, false)))
}

/// The file in which `check` is to save its packets, if replaying them may run much more of the program.
pub fn packets_file(case: &CaseStats) -> Option<String> {
    let Some(ProgramName::Users { function, .. }) = &case.params.program else {
        return None;
    };
    let file = format!("{function}-check.pcap");
    let timed = case.result.coverage?;
    // `check` has no tc form of it to compare with.
    if calls_of(case, false).uses_an_xskmap {
        return None;
    }
    let lacks_packets = missed(case).is_some_and(|missed| match missed.kind {
        WorkKind::Redirects | WorkKind::Bounces | WorkKind::Edits => true,
        WorkKind::Lookups { .. } => calls_of(case, false).tables == Some(TableState::Filled),
        _ => false,
    });
    let is_in_vain = matches!(
        case.result.checked,
        Some(Checked::Alike { coverage: Some(found), .. }) if found.share() <= timed.share()
    );
    let is_that_replay = case.params.traffic == Some(Traffic::Pcap(file.clone().into()));
    let can_replay =
        matches!(case.params.link, Some(Link::Veth | Link::Tap)) && case.params.nic.is_none();
    let is_wanted = lacks_packets || timed.share() < MIN_COVERAGE;
    (is_wanted && can_replay && !is_in_vain && !is_that_replay).then_some(file)
}

/// Whether some arm was spared the cost of events that another paid.
pub fn lost_unlike_shares_of_events(case: &CaseStats) -> bool {
    let events = case.arms.iter().filter_map(ArmStats::events);
    let ends = events.map(|of| of.share_lost()).minmax().into_option();
    ends.is_some_and(|(min, max)| max - min > MIN_SHARE_GAP_WITHOUT_INTERVAL)
}

/// Whether the traffic reached the work of one version, and not that of the other.
pub fn versions_differ(case: &CaseStats) -> bool {
    let [newer, older] = [false, true].map(|is_baseline| omissions(case, is_baseline).next());
    case.params.baseline.is_some()
        && (newer.is_some() != older.is_some() || lost_unlike_shares_of_events(case))
}

/// Whether the program's time lacks work that its baseline's has, so that it can't be shown to be no slower.
pub fn did_less_than_baseline(case: &CaseStats) -> bool {
    let older = case.result.baseline_calls.as_ref();
    let is_missed_by_program_alone = omissions(case, false)
        .next()
        .is_some_and(|kind| match kind {
            WorkKind::Lookups { .. } => older.is_some_and(|of| of.found > 0 || of.inserted > 0),
            WorkKind::Routes(_) => older.is_some_and(|of| of.routes_found > 0),
            WorkKind::Redirects | WorkKind::Bounces | WorkKind::EmptyArrays | WorkKind::Edits => {
                false
            }
            WorkKind::Events | WorkKind::PartOfCapture(_) => omissions(case, true).next().is_none(),
        });
    is_missed_by_program_alone || lost_unlike_shares_of_events(case)
}

fn arms_of<'c>(case: &'c CaseStats, is_baseline: bool) -> impl Iterator<Item = &'c ArmStats<'c>> {
    let arms = case.arms.iter();
    arms.filter(move |arm| arm.label.is_baseline() == is_baseline)
}

fn sent_nothing_on(case: &CaseStats, is_baseline: bool) -> bool {
    let arms = || arms_of(case, is_baseline);
    let counts = || arms().filter_map(ArmStats::receiver);
    let sent_on = counts().any(|counts| counts.tx > 0 || counts.redirect > 0)
        || arms().any(|arm| arm.result.outcomes.iter().any(|of| of.sent_on > 0));
    counts().next().is_some() && !sent_on
}

/// What a version could do and never did, with the likeliest cause of the others first.
fn omissions(case: &CaseStats, is_baseline: bool) -> impl Iterator<Item = WorkKind> {
    let calls = calls_of(case, is_baseline);
    let events = || arms_of(case, is_baseline).filter_map(ArmStats::events);
    let lost_all = events().any(|of| of.lost > 0) && events().all(|of| of.read == 0);
    let sent_nothing_on = sent_nothing_on(case, is_baseline);
    let untimed = arms_of(case, is_baseline).find_map(untimed_share);
    let (lookups, packets) = (calls.lookups, calls.runs);
    let all = [
        calls
            .found_nothing()
            .then_some(WorkKind::Lookups { lookups, packets }),
        calls
            .found_no_route()
            .then_some(WorkKind::Routes(calls.route_lookups)),
        lost_all.then_some(WorkKind::Events),
        (calls.can_redirect && sent_nothing_on).then_some(WorkKind::Redirects),
        (calls.can_bounce && sent_nothing_on).then_some(WorkKind::Bounces),
        untimed
            .filter(|_| case.traffic_is(Traffic::is_capture))
            .map(WorkKind::PartOfCapture),
    ];
    all.into_iter().flatten()
}

/// Signs of missed work that the calls don't give. Two versions aren't compared by them.
fn idled(case: &CaseStats) -> Option<WorkKind> {
    let calls = calls_of(case, false);
    // The blocks are counted in one short pass, which meets only some of many flows or of ambient traffic.
    let is_sampled_well = case.traffic_is(Traffic::is_ours) && case.params.flows.is_none();
    let skipped_edits = case.result.coverage.is_some_and(|of| of.skipped_edits);
    if !sent_nothing_on(case, false) {
        None
    } else if calls.tables == Some(TableState::Empty) && calls.found == 0 && calls.inserted == 0 {
        Some(WorkKind::EmptyArrays)
    } else {
        (skipped_edits && is_sampled_well).then_some(WorkKind::Edits)
    }
}

/// The windows meet only some stretches of a long capture, where the audit samples all of it.
fn untimed_share(arm: &ArmStats) -> Option<f64> {
    let audited = arm.result.outcome()?;
    let timed = arm.receiver()?;
    let verdicts = [
        (audited.passed, timed.pass),
        (audited.dropped, timed.drop.max(timed.aborted)),
        (audited.sent_on, timed.tx.max(timed.redirect)),
    ];
    let untimed = verdicts.into_iter().filter(|&(_, timed)| timed == 0);
    let mut shares = untimed.map(|(frames, _)| audited.share(frames));
    shares.find(|&share| share > MIN_SHARE_GAP_WITHOUT_INTERVAL)
}

/// The maps in which no lookup hit, though the program found other work.
pub fn maps_without_hits(case: &CaseStats) -> Option<Vec<String>> {
    let calls = case.result.calls.as_ref();
    let maps = &calls
        .filter(|calls| !calls.found_nothing())?
        .maps_without_hits;
    (!maps.is_empty() && missed(case).is_none()).then(|| maps.clone())
}
