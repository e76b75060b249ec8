//! Measures a turn in windows, with a reading of the SMT probe before and after each.

use std::time::Duration;

use anyhow::Result;

use super::driver::{JobEnv, Turn};
use crate::host::Request;
use crate::plan::WindowLayout;
use crate::probe::smt::SmtReading;
use hookbench_record::{IpcBin, Round};

/// A window is stolen if other processes and the hypervisor took more than this share of it. A daemon
/// that wakes for a few microseconds takes less.
const MAX_STOLEN_SHARE: f64 = 0.01;

/// Calls `take` for windows that add up to `length`, and returns their sum and their IPC bins. Without
/// the SMT probe there is one window.
pub fn in_windows(
    env: &mut JobEnv,
    turn: Turn,
    length: Duration,
    mut take: impl FnMut(&mut JobEnv, Duration) -> Result<Round>,
) -> Result<Round> {
    let Some(layout) = turn.schedule.layout(turn.kind) else {
        return take(env, length);
    };
    let windows = (length.div_duration_f64(layout.window) as u32).max(1);
    let window = length / windows;
    let mut round = Round::default();
    let mut before = read(env)?;
    for _ in 0..windows {
        env.timer.sleep(layout.pause)?;
        let counted = take(env, window)?;
        let after = read(env)?;
        let lowest = |of: fn(&SmtReading) -> f64| {
            before.iter().chain(&after).map(of).fold(f64::MAX, f64::min)
        };
        let bin = IpcBin {
            pass: turn.kind,
            windows: 1,
            time: window.as_nanos() as u64,
            is_stolen: is_stolen(&before, &after, window, layout),
            ipc: lowest(|reading| reading.ipc),
            frequency: lowest(|reading| reading.frequency),
            counted,
        };
        if !layout.is_paced {
            env.peak_ipc.learn_frequency(&bin);
        }
        env.peak_ipc.add_to_bins(&mut round.by_ipc, bin);
        before = after;
    }
    round.add(&round.of_bins(|_| true));
    Ok(round)
}

fn is_stolen(
    before: &[SmtReading],
    after: &[SmtReading],
    window: Duration,
    layout: WindowLayout,
) -> bool {
    let allowed = window.as_nanos() as f64 * MAX_STOLEN_SHARE;
    let stolen = |of: &SmtReading| of.others_time + of.steal_time * u64::from(!layout.may_idle);
    let mut pairs = before.iter().zip(after);
    pairs.any(|(first, last)| stolen(last).saturating_sub(stolen(first)) as f64 > allowed)
}

fn read(env: &mut JobEnv) -> Result<Vec<SmtReading>> {
    let readings: Vec<SmtReading> = env.ask(Request::ReadSmtProbe)?;
    for reading in &readings {
        env.peak_ipc.learn_under_load(reading.ipc);
    }
    Ok(readings)
}
