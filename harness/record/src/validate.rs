//! Refuses a result that no run could have saved, so that the analysis never meets such numbers.

use anyhow::{Result, ensure};

use super::histogram::MAX_COUNT;
use super::{Calls, Case, Clock, Delivery, Outcome, Record, Round, Sample, SmtProbing};
use crate::model::MAX_ARMS;

/// In ns. No clock read and no core-to-core latency takes a second.
const MAX_TIME: f64 = 1e9;
/// In Hz.
const MAX_FREQUENCY: f64 = 1e12;
/// In no-ops a cycle.
const MAX_IPC: f64 = 1e6;
const MAX_LOOKS: usize = 20;

pub fn validate(record: &Record) -> Result<()> {
    ensure!(!record.cases.is_empty(), "it holds no measurement");
    clock(&record.clock)?;
    let mut spent = record.time_spent.iter();
    ensure!(
        spent.all(|spent| spent.in_windows <= spent.in_all),
        "its windows outlast the run"
    );
    record.cases.iter().try_for_each(case)
}

fn clock(clock: &Clock) -> Result<()> {
    let times = [clock.resolution, clock.read_cost];
    ensure!(
        times.iter().all(|time| (0.0..=MAX_TIME).contains(time)),
        "its clock is impossible"
    );
    Ok(())
}

fn counts(all: impl IntoIterator<Item = u64>) -> Result<()> {
    ensure!(
        all.into_iter().all(|count| count <= MAX_COUNT),
        "a count is impossible"
    );
    Ok(())
}

fn case(case: &Case) -> Result<()> {
    let rounds = case.rounds();
    ensure!(rounds > 0, "a case has no rounds");
    let lengths = [case.params.size, case.params.mtu];
    counts(lengths.into_iter().flatten().map(|bytes| bytes as u64))?;
    ensure!(
        case.params.rate.is_none_or(f64::is_normal),
        "a rate is impossible"
    );
    ensure!(case.arms.len() <= MAX_ARMS, "a case has too many arms");
    ensure!(
        case.arms.iter().all(|arm| arm.rounds.len() == rounds),
        "the arms' rounds don't pair up"
    );
    for (lengths, what) in [(&case.runs, "runs"), (&case.blocks, "blocks")] {
        let total = lengths.iter().copied().fold(0, usize::saturating_add);
        ensure!(
            lengths.is_empty() || total == rounds,
            "the {what} don't add up to the rounds"
        );
    }
    ensure!(
        case.distances.is_empty() || case.distances.len() == rounds,
        "the distances don't pair up with the rounds"
    );
    let mut distances = case.distances.as_flattened().iter();
    ensure!(
        distances.all(|&distance| distance > 0.0 && distance <= MAX_TIME),
        "a distance is impossible"
    );
    ensure!(
        case.looks.len() <= MAX_LOOKS
            && case
                .looks
                .iter()
                .all(|look| (1.0..=MAX_TIME).contains(look))
            && case.looks.is_sorted_by(|one, next| one < next),
        "the gate's looks are impossible"
    );
    if let Some(SmtProbing::Read {
        peak_ipc,
        ipc_cutoff,
        usual_frequency,
        ..
    }) = case.smt_probe
    {
        let is_ipc = |ipc| (0.0..=MAX_IPC).contains(&ipc);
        ensure!(
            is_ipc(peak_ipc)
                && is_ipc(ipc_cutoff)
                && (0.0..=MAX_FREQUENCY).contains(&usual_frequency),
            "a peak IPC is impossible"
        );
    }
    case.sender_clock.iter().try_for_each(clock)?;
    counts(case.job.map(|job| job as u64))?;
    case.calls
        .iter()
        .chain(&case.baseline_calls)
        .try_for_each(calls)?;
    ensure!(case.call_tree.is_valid(), "a tree of calls is impossible");
    for arm in &case.arms {
        arm.outcomes.iter().try_for_each(outcome)?;
        counts([arm.retries.discarded_windows, arm.retries.restarts])?;
        for each in &arm.rounds {
            round(each, case.call_tree.calls.len())?;
        }
    }
    Ok(())
}

fn calls(of: &Calls) -> Result<()> {
    counts([
        of.runs,
        of.lookups,
        of.found,
        of.route_lookups,
        of.routes_found,
        of.inserted,
        of.printed,
    ])
}

fn outcome(of: &Outcome) -> Result<()> {
    counts([
        of.offered,
        of.passed,
        of.dropped,
        of.sent_on,
        of.delivered,
        of.forwarded,
    ])?;
    counts([
        of.returned,
        of.redirected,
        of.resized,
        of.oversize,
        of.longest_sent,
        of.checksum_edits,
    ])?;
    counts(of.drop_reasons.values().copied())?;
    counts(
        of.headers
            .iter()
            .flat_map(|of| [of.skbs, of.ipv4, of.ipv6, of.tagged, of.flows]),
    )
}

/// `calls` is the size of its case's tree of calls.
fn round(of: &Round, calls: usize) -> Result<()> {
    if let Some(sampled) = &of.sampled {
        ensure!(
            sampled.samples.keys().all(|&call| (call as usize) < calls),
            "a sample has no stack"
        );
        counts(
            sampled
                .samples
                .values()
                .copied()
                .chain([sampled.elapsed, sampled.busy]),
        )?;
    }
    of.receiver
        .iter()
        .chain(&of.sender)
        .try_for_each(|of| sample(of))?;
    of.delivery.as_deref().map_or(Ok(()), delivery)?;
    counts(of.events.iter().flat_map(|of| [of.read, of.lost]))?;
    for bin in &of.by_ipc {
        ensure!(
            bin.windows > 0
                && (0.0..=MAX_IPC).contains(&bin.ipc)
                && (1.0..=MAX_FREQUENCY).contains(&bin.frequency),
            "a reading of the SMT probe is impossible"
        );
        counts([bin.time])?;
        round(&bin.counted, calls)?;
    }
    Ok(())
}

fn sample(of: &Sample) -> Result<()> {
    ensure!(
        [&of.entry, &of.total]
            .iter()
            .all(|times| times.count() == of.counts.seen),
        "a histogram doesn't hold the skbs that were seen"
    );
    counts(
        of.per_cpu
            .values()
            .chain([of])
            .map(|of| of.counts.largest()),
    )
}

fn delivery(of: &Delivery) -> Result<()> {
    counts([of.elapsed, of.packets, of.bytes])?;
    counts(
        [of.submitted, of.completed, of.nonlinear, of.busy]
            .into_iter()
            .flatten(),
    )?;
    of.far_end
        .iter()
        .chain(&of.returned)
        .try_for_each(|of| delivery(of))
}
