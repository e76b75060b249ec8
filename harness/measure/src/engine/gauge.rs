//! Measures a turn in windows, with a reading of the gauge before and after each.

use std::time::Duration;

use anyhow::Result;

use super::driver::Tools;
use crate::host::Request;
use crate::plan::Schedule;
use crate::probe::smt::SmtReading;
use hookbench_record::model::PassKind;
use hookbench_record::{IpcBin, Round};

/// Of a window. A daemon that wakes for a few microseconds takes less.
const MOST_SHARE_OF_OTHERS: f64 = 0.01;

/// What `take` counts in windows that add up to `length`, with its pools. Where the gauge isn't
/// read, there is one window.
pub fn in_windows(
    tools: &mut Tools,
    kind: PassKind,
    length: Duration,
    schedule: &Schedule,
    mut take: impl FnMut(&mut Tools, Duration) -> Result<Round>,
) -> Result<Round> {
    let Some(cut) = schedule.cut(kind) else {
        return take(tools, length);
    };
    let windows = (length.div_duration_f64(cut.window) as u32).max(1);
    let window = length / windows;
    let mut pools = Vec::new();
    let mut before = read(tools)?;
    for _ in 0..windows {
        tools.timer.sleep(cut.pause)?;
        let counted = take(tools, window)?;
        let after = read(tools)?;
        let frequencies = before.iter().chain(&after).map(|reading| reading.frequency);
        let pool = IpcBin {
            pass: kind,
            windows: 1,
            time: window.as_nanos() as u64,
            ipc: width_between(&before, &after, window),
            frequency: frequencies.fold(f64::MAX, f64::min),
            counted,
        };
        if !cut.is_paced {
            tools.plateau.learn_frequency(&pool);
        }
        tools.plateau.sort_into(&mut pools, pool);
        before = after;
    }
    let mut round = Round {
        by_ipc: pools,
        ..Round::default()
    };
    round.add(&round.of_bins(|_| true));
    Ok(round)
}

/// The lowest that any working CPU showed, or 0 if another process ran on one of them.
fn width_between(before: &[SmtReading], after: &[SmtReading], window: Duration) -> f64 {
    let allowed = window.as_nanos() as f64 * MOST_SHARE_OF_OTHERS;
    let mut pairs = before.iter().zip(after);
    if pairs.any(|(first, last)| (last.others_time - first.others_time) as f64 > allowed) {
        return 0.0;
    }
    let widths = before.iter().chain(after).map(|reading| reading.ipc);
    widths.fold(f64::MAX, f64::min)
}

/// Learns from other CPUs, in case a sibling never leaves ours.
pub fn survey(tools: &mut Tools) -> Result<()> {
    let readings: Vec<SmtReading> = tools.hosts.local().ask(Request::SurveyCpus)?;
    for reading in readings {
        tools.plateau.learn(reading.ipc);
    }
    Ok(())
}

fn read(tools: &mut Tools) -> Result<Vec<SmtReading>> {
    let readings: Vec<SmtReading> = tools.hosts.local().ask(Request::ReadSmtProbe)?;
    for reading in &readings {
        tools.plateau.learn_at_work(reading.ipc);
    }
    Ok(readings)
}
