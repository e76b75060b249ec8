//! What reading the clock costs, and how finely it ticks.

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::Itertools;

use hookbench_net::program::Linked;
use hookbench_net::sys;
use hookbench_record::Clock;
use hookbench_record::model::Unit;

/// The program reads the clock this many times in each run.
const READS_PER_RUN: f64 = 100.0;
const RUNS: usize = 101;

pub fn measure(unit: Unit) -> Result<Clock> {
    let program = Linked::built_in(hookbench_programs::CLOCK, &[])?
        .load_unchanged("clock_reads", libbpf_sys::BPF_PROG_TYPE_XDP)?;
    let mut times = Vec::new();
    for _ in 0..RUNS {
        times.push(program.test_run(&[0; 64])?.returned);
    }
    times.sort();
    let read_cost = f64::from(times[RUNS / 2]) / READS_PER_RUN;
    let resolution = match unit {
        Unit::Ns => tick(&spans()),
        Unit::Instructions => 1.0,
    };
    Ok(Clock {
        unit,
        read_cost,
        resolution,
    })
}

/// The distinct durations that the clock reports for busy loops of many lengths.
fn spans() -> BTreeSet<u64> {
    const MAX_STEPS: u32 = 500;
    const LOOPS: u32 = 20_000;
    let span = |index: u32| {
        let start = sys::now_ns();
        for step in 0..index % MAX_STEPS {
            std::hint::black_box(step);
        }
        sys::now_ns() - start
    };
    (0..LOOPS).map(span).collect()
}

/// clock_getres says 1 ns on every machine, yet some counters advance in larger steps. Their
/// readings come in clusters one tick apart, each one or two values wide.
fn tick(readings: &BTreeSet<u64>) -> f64 {
    let lowest: Vec<u64> = readings.iter().copied().take(20).collect();
    let gaps = lowest.windows(2).map(|pair| pair[1] - pair[0]);
    if gaps.filter(|&gap| gap == 1).count() * 3 > lowest.len() * 2 {
        return 1.0;
    }
    let starts = lowest.chunk_by(|a, b| b - a == 1).map(|cluster| cluster[0]);
    let mut steps: Vec<u64> = starts.tuple_windows().map(|(a, b)| b - a).collect();
    steps.sort();
    steps.get(steps.len() / 2).map_or(1.0, |&step| step as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_tick_of_fine_and_coarse_clocks() {
        assert_eq!(tick(&(18..200).filter(|n| n % 9 != 0).collect()), 1.0);
        assert_eq!(
            tick(&(2..40).flat_map(|n| [n * 10, n * 10 + 1]).collect()),
            10.0
        );
        assert_eq!(tick(&(1..40).map(|n| n * 40).collect()), 40.0);
    }
}
