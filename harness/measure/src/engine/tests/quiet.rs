//! From a core that is shared in known ways, through the engine, to the figures and their labels.

use std::ops::Range;
use std::time::Duration;

use itertools::Itertools;

use super::fake::{
    Core, Event, FULL_FREQUENCY, FULL_IPC, Outcome, Script, Stall, USUAL_ENTRY, measure,
};
use super::{arm_of, stalling};
use crate::plan::{Plan, RunOptions, TxOptions, plan_run, plan_tx};
use hookbench_analysis::{Findings, WindowSet};
use hookbench_record::Round;
use hookbench_record::model::{ArmName, Cache, Hook, Key, Metric, Stat, Windows};
use hookbench_report::Format;

/// Beside a steady sibling. `entry` then takes twice as long.
const HALF_IPC: f64 = FULL_IPC / 2.0;
const DEFAULT_RUN: Range<Duration> = Duration::from_millis(4950)..Duration::from_millis(5300);

fn default_run() -> Plan {
    plan_run(&RunOptions::defaults()).unwrap()
}

/// Nothing but the working CPU ever shows the peak IPC.
fn core(ipc: fn(Duration) -> f64) -> Core {
    Core {
        ipc,
        frequency: |_| FULL_FREQUENCY,
        ipc_of_other_cpus: HALF_IPC,
        remembered: 0.0,
        stolen_time: |_| Duration::ZERO,
    }
}

/// A sibling is there for 70% of the time, in bursts of some tens of milliseconds.
fn mostly_shared(time: Duration) -> f64 {
    match time.as_millis() % 97 {
        ..29 => FULL_IPC,
        _ => HALF_IPC,
    }
}

fn measure_on(plan: &Plan, core: Core) -> Outcome {
    let script = Script {
        core: Some(core),
        ..Script::default()
    };
    fastrand::seed(1);
    measure(plan, script)
}

impl Outcome {
    fn findings(&self) -> Findings {
        self.result.as_ref().unwrap();
        Findings::of(&self.record).unwrap()
    }

    fn used(&self) -> WindowSet {
        self.findings().cases[0].origin.used()
    }

    fn quiet_share(&self) -> f64 {
        let origin = self.findings().cases[0].origin;
        origin.probe().unwrap().quiet_share
    }

    fn entry(&self, hook: Hook, stat: Stat) -> u64 {
        let findings = self.findings();
        let arm = findings.cases[0].labelled(&ArmName::of(hook)).unwrap();
        let value = arm.value(Key::receiver(Metric::Entry, stat));
        value.unwrap().round() as u64
    }

    #[track_caller]
    fn assert_shared_core(&self) {
        assert_eq!(self.used(), WindowSet::SharedCore);
        assert!(DEFAULT_RUN.contains(&self.elapsed), "{:?}", self.elapsed);
        for format in [Format::Mail, Format::Text] {
            let text = hookbench_report::of(&self.findings(), format).unwrap().text;
            let text = text.split_whitespace().join(" ");
            let alarms = ["Warning: the figures mix two speeds", "probably"];
            assert!(!alarms.iter().any(|it| text.contains(it)), "{text}");
            assert!(text.contains("shared core, 0% quiet, 3.00 GHz"), "{text}");
        }
    }
}

#[test]
fn on_a_core_of_its_own_every_window_counts() {
    for plan in [default_run(), plan_tx(&TxOptions::default()).unwrap()] {
        let outcome = measure_on(&plan, core(|_| FULL_IPC));
        assert_eq!(
            (outcome.used(), outcome.quiet_share()),
            (WindowSet::Quiet, 1.0)
        );
        assert!(
            DEFAULT_RUN.contains(&outcome.elapsed),
            "{:?}",
            outcome.elapsed
        );
        assert!(outcome.events.contains(&Event::Remembered(FULL_IPC)));
    }
}

#[test]
fn a_sibling_that_comes_and_goes_stays_out_of_the_figures_unless_all_windows_are_asked_for() {
    let mut outcome = measure_on(&default_run(), core(mostly_shared));
    assert_eq!(outcome.used(), WindowSet::Quiet);
    assert!((0.15..0.3).contains(&outcome.quiet_share()));
    assert_eq!(outcome.entry(Hook::ClsBpf, Stat::Max), USUAL_ENTRY);

    outcome.record.windows = Windows::All;
    assert_eq!(outcome.used(), WindowSet::All);
    assert_eq!(outcome.entry(Hook::ClsBpf, Stat::P50), 2 * USUAL_ENTRY);
}

#[test]
fn a_core_that_is_never_quiet_is_named_and_not_waited_for() {
    let restless = |time: Duration| FULL_IPC * (0.5 + (time.as_millis() % 40) as f64 / 100.0);
    let core = Core {
        ipc_of_other_cpus: FULL_IPC,
        ..core(restless)
    };
    measure_on(&default_run(), core).assert_shared_core();
}

#[test]
fn a_window_that_lost_the_cpu_is_not_quiet() {
    let beside = |stolen_time| {
        let core = Core {
            stolen_time,
            ..core(|_| FULL_IPC)
        };
        measure_on(&default_run(), core)
    };
    beside(|time| time / 2).assert_shared_core();
    assert_eq!(beside(|time| time / 1000).quiet_share(), 1.0);
    let for_two_seconds = beside(|time| time.min(Duration::from_secs(2)) / 2);
    assert_eq!(for_two_seconds.used(), WindowSet::Quiet);
    assert!((0.3..0.9).contains(&for_two_seconds.quiet_share()));
}

#[test]
fn a_window_in_which_the_core_was_throttled_is_not_quiet() {
    let at = |frequency| {
        let core = Core {
            frequency,
            ..core(|_| FULL_IPC)
        };
        measure_on(&default_run(), core)
    };
    let mut throttled = at(|time| match time.as_millis() % 97 {
        ..20 => FULL_FREQUENCY / 4.0,
        _ => FULL_FREQUENCY,
    });
    assert_eq!(throttled.used(), WindowSet::Quiet);
    assert!((0.7..0.85).contains(&throttled.quiet_share()));
    assert_eq!(throttled.entry(Hook::ClsBpf, Stat::Max), USUAL_ENTRY);
    throttled.record.windows = Windows::All;
    assert_eq!(throttled.entry(Hook::ClsBpf, Stat::Max), 4 * USUAL_ENTRY);

    let one_turbo_step = at(|time| FULL_FREQUENCY - 1e8 * (time.as_millis() % 97 / 70) as f64);
    let always_slow = at(|_| FULL_FREQUENCY / 2.0);
    for outcome in [one_turbo_step, always_slow] {
        assert_eq!(outcome.quiet_share(), 1.0);
    }
}

#[test]
fn under_paced_traffic_the_frequency_chooses_no_window() {
    let mut options = TxOptions::default();
    options.shared.rate = Some(5e5);
    let plan = plan_tx(&options).unwrap();
    let core = Core {
        frequency: |time| FULL_FREQUENCY / (1 + time.as_millis() % 97 / 70) as f64,
        ..core(|_| FULL_IPC)
    };
    assert_eq!(measure_on(&plan, core).quiet_share(), 1.0);
}

#[test]
fn a_steady_low_peak_is_seen_through_by_another_cpu_or_an_earlier_run() {
    let steady = core(|_| HALF_IPC);
    let beside_an_idle_cpu = Core {
        ipc_of_other_cpus: FULL_IPC,
        ..steady
    };
    let after_a_quiet_run = Core {
        remembered: FULL_IPC,
        ..steady
    };
    for core in [beside_an_idle_cpu, after_a_quiet_run] {
        let outcome = measure_on(&default_run(), core);
        outcome.assert_shared_core();
        assert_eq!(outcome.entry(Hook::ClsBpf, Stat::P50), 2 * USUAL_ENTRY);
    }
}

#[test]
fn a_low_peak_stops_counting_once_the_real_one_shows() {
    let leaves_late = |time: Duration| match time.as_secs() {
        ..2 => HALF_IPC,
        _ => FULL_IPC,
    };
    let outcome = measure_on(&default_run(), core(leaves_late));
    assert_eq!(outcome.used(), WindowSet::Quiet);
    assert_eq!(outcome.entry(Hook::ClsBpf, Stat::Max), USUAL_ENTRY);
}

#[test]
fn a_program_that_is_slow_now_and_then_stays_in_the_figures() {
    const SEEDS: u64 = 8;
    let mean_of_run = |seed| {
        let script = Script {
            core: Some(core(mostly_shared)),
            entry: |arm, time| match time.as_millis() % 50 {
                ..10 if *arm == Hook::ClsBpf.into() => 10 * USUAL_ENTRY,
                _ => USUAL_ENTRY,
            },
            ..Script::default()
        };
        fastrand::seed(seed);
        let outcome = measure(&default_run(), script);
        assert_eq!(outcome.used(), WindowSet::Quiet);
        assert_eq!(outcome.entry(Hook::ClsBpf, Stat::Max), 10 * USUAL_ENTRY);
        assert_eq!(outcome.entry(Hook::Xdpgeneric, Stat::Mean), USUAL_ENTRY);
        outcome.entry(Hook::ClsBpf, Stat::Mean)
    };
    // A fifth of its packets take ten times as long. One run meets only a few of those bursts.
    let means = (1..=SEEDS).map(mean_of_run).collect_vec();
    assert!(
        (200..360).contains(&(means.iter().sum::<u64>() / SEEDS)),
        "{means:?}"
    );
}

#[test]
fn the_end_of_a_run_follows_no_figure() {
    let length = |entry| {
        let script = Script {
            core: Some(core(mostly_shared)),
            entry,
            ..Script::default()
        };
        fastrand::seed(1);
        measure(&default_run(), script).elapsed
    };
    let wild = length(|_, time| 100 + time.as_millis() as u64 % 1000);
    assert_eq!(wild, length(|_, _| USUAL_ENTRY));
}

#[test]
fn a_duration_and_a_number_of_rounds_hold_whatever_the_smt_probe_shows() {
    for remembered in [HALF_IPC, FULL_IPC] {
        let core = Core {
            remembered,
            ..core(|_| HALF_IPC)
        };
        let mut plan = default_run();
        plan.effort.duration = Some(Duration::from_secs(9));
        assert_eq!(measure_on(&plan, core).elapsed.as_secs(), 9);

        let mut plan = default_run();
        plan.effort.rounds = Some(7);
        assert_eq!(measure_on(&plan, core).record.cases[0].rounds(), 7);
    }
}

#[test]
fn the_empty_windows_of_a_stall_are_not_kept_as_quiet_ones() {
    let arm = Hook::ClsBpf.into();
    let stall = Stall::Between(Duration::from_millis(1000), Duration::from_millis(1600));
    let script = Script {
        core: Some(core(|_| FULL_IPC)),
        ..stalling(&arm, stall)
    };
    fastrand::seed(1);
    let outcome = measure(&default_run(), script);
    let stalled = arm_of(&outcome.record, &arm);
    assert!(stalled.retries.discarded_windows > 0);
    let windows = |round: &Round| round.by_ipc.iter().map(|bin| bin.windows).sum::<u32>();
    assert!(stalled.rounds.iter().map(windows).all_equal());
}

#[test]
fn stolen_windows_are_counted_and_are_in_no_rate_even_over_all_windows() {
    // The CPU is gone for 1 ms in every 10.
    let stolen_time = |time: Duration| {
        let micros = time.as_micros() as u64;
        Duration::from_micros(micros / 10_000 * 1000 + (micros % 10_000).min(1000))
    };
    let script = Script {
        core: Some(Core {
            stolen_time,
            ..core(|_| FULL_IPC)
        }),
        packets_per_second: 100_000.0,
        ..Script::default()
    };
    fastrand::seed(1);
    let mut outcome = measure(&default_run(), script);
    for windows in [Windows::Quiet, Windows::All] {
        outcome.record.windows = windows;
        let case = &outcome.findings().cases[0];
        let stolen = case.windows.stolen.unwrap();
        assert!(
            stolen.are_left_out && (0.3..0.5).contains(&stolen.share),
            "{stolen:?}"
        );
        let rate = case
            .labelled(&ArmName::of(Hook::ClsBpf))
            .unwrap()
            .value(Key::PPS);
        assert!((99_500.0..100_500.0).contains(&rate.unwrap()), "{rate:?}");
    }
}

#[test]
fn steal_time_chooses_no_window_of_a_cpu_that_may_idle() {
    let options = RunOptions {
        caches: vec![Cache::Remote],
        ..RunOptions::defaults()
    };
    let waking = Core {
        stolen_time: |time| time / 20,
        ..core(|_| FULL_IPC)
    };
    let outcome = measure_on(&plan_run(&options).unwrap(), waking);
    let stolen = outcome.findings().cases[0].windows.stolen.unwrap();
    assert_eq!((stolen.share, stolen.has_steal_clock), (0.0, false));
}

#[test]
fn the_duration_that_is_suggested_gets_quiet_times() {
    // Spells with a period could fall in step with the rounds, and so never meet some pass.
    let seldom_quiet = core(|time| {
        let spell = time.as_millis() as u64 / 13;
        match fastrand::Rng::with_seed(spell).u8(..25) {
            0 => FULL_IPC,
            _ => HALF_IPC,
        }
    });
    let short = measure_on(&default_run(), seldom_quiet);
    assert_eq!(short.used(), WindowSet::SharedCore);
    let mut plan = default_run();
    plan.effort.duration = short.findings().duration_for_quiet_times();
    assert_eq!(measure_on(&plan, seldom_quiet).used(), WindowSet::Quiet);
}

#[test]
fn a_slow_machine_gets_the_time_that_the_senders_p99_needs_from_all_windows_if_need_be() {
    let script = Script {
        core: Some(core(mostly_shared)),
        packets_per_second: 2500.0,
        ..Script::default()
    };
    fastrand::seed(1);
    let outcome = measure(&default_run(), script);
    assert!((DEFAULT_RUN.end..DEFAULT_RUN.end * 2).contains(&outcome.elapsed));
    let findings = outcome.findings();
    assert_eq!(outcome.used(), WindowSet::Quiet);
    for arm in findings.cases[0]
        .arms
        .iter()
        .filter(|arm| arm.receiver.is_some())
    {
        assert!(
            arm.has(Key::sender(Metric::Entry, Stat::P99)),
            "{}",
            arm.label
        );
    }
    let text = hookbench_report::of(&findings, Format::Mail).unwrap().text;
    assert!(
        text.split_whitespace()
            .join(" ")
            .contains("; sender: all windows)"),
        "{text}"
    );
}
