//! Which windows a report is from, and which results may be set against each other.

use super::made_up::{
    Machine, assert_decides, assert_says, compared, findings, gate, joined, mail, program, prose,
    shown, words,
};
use crate::Format;
use hookbench_analysis::{Decision, Findings, WindowSet};
use hookbench_record::model::{PassKind, Unread, Windows};
use hookbench_record::{ArmResult, IpcBin, Record, Round, SmtProbing, Warning};

const PEAK_IPC: f64 = 6.0;
const SHARED: f64 = 3.5;

/// What the SMT probe read.
#[derive(Clone, Copy)]
struct Core {
    /// In each round.
    ipc: fn(usize) -> f64,
    /// As far as the run knew.
    peak_ipc: f64,
    frequency: f64,
}

const HALF_QUIET: Core = Core {
    ipc: |round| if round % 2 == 0 { PEAK_IPC } else { SHARED },
    peak_ipc: PEAK_IPC,
    frequency: 3e9,
};
const NEVER_QUIET: Core = Core {
    ipc: |_| SHARED,
    ..HALF_QUIET
};

/// One arm, which takes 300 ns on a quiet core at 3 GHz.
fn result(seed: u64, core: Core) -> Record {
    result_of(seed, core, |_| 300.0)
}

/// `cost` is what the arm takes in each round, on a quiet core at 3 GHz.
fn result_of(seed: u64, core: Core, cost: impl Fn(usize) -> f64) -> Record {
    let mut machine = Machine::new(seed, 4);
    machine.slowness.fill(1.0);
    let time = |round| cost(round) * PEAK_IPC / (core.ipc)(round) * 3e9 / core.frequency;
    let mut arm = machine.arm("cls_bpf", time);
    put_in_pools(&mut arm, core);
    probe(machine.record(vec![arm]), core)
}

fn put_in_pools(arm: &mut ArmResult, core: Core) {
    for (number, round) in arm.rounds.iter_mut().enumerate() {
        let marked = Round {
            delivery: None,
            ..round.clone()
        };
        let unmarked = Round {
            receiver: None,
            ..round.clone()
        };
        let bin = |pass, counted| IpcBin {
            pass,
            windows: 3,
            time: 6_000_000,
            is_stolen: false,
            ipc: (core.ipc)(number),
            frequency: core.frequency,
            counted,
        };
        round.by_ipc = vec![
            bin(PassKind::Marked, marked),
            bin(PassKind::Unmarked, unmarked),
        ];
    }
}

fn probe(mut record: Record, core: Core) -> Record {
    record.cases[0].smt_probe = Some(SmtProbing::Read {
        model: "made up".into(),
        peak_ipc: core.peak_ipc,
        ipc_cutoff: 0.98 * core.peak_ipc,
        usual_frequency: core.frequency,
        has_steal_clock: true,
    });
    record
}

fn without_probe(mut record: Record, probe: Option<SmtProbing>) -> Record {
    record.cases[0].smt_probe = probe;
    for round in &mut record.cases[0].arms[0].rounds {
        round.by_ipc.clear();
    }
    record
}

#[test]
fn no_whole_cost_holds_the_time_of_a_process_that_took_every_window() {
    let mut record = result(1, HALF_QUIET);
    let rounds = &mut record.cases[0].arms[0].rounds;
    let bins = rounds.iter_mut().flat_map(|round| &mut round.by_ipc);
    bins.for_each(|bin| bin.is_stolen = true);
    let has_whole_cost =
        |record: &Record| shown(record, Format::Csv).contains(",cost,cpu_per_packet,");
    assert!(has_whole_cost(&record));

    record
        .warnings
        .add([Warning::BusyCpu { cpu: 0, share: 0.9 }]);
    assert!(!has_whole_cost(&record));
    assert_says(&mail(&record), &["Warning: other processes took"]);
}

#[test]
fn a_report_names_its_windows_their_share_and_the_frequency() {
    let mut record = result(1, HALF_QUIET);
    for text in [mail(&record), prose(&record)] {
        assert_says(&text, &["quiet windows, 50% quiet, 3.00 GHz"]);
    }
    let csv = shown(&record, Format::Csv);
    assert_says(
        &csv,
        &[
            "machine,quiet,50,,,percent",
            "machine,used,50,,,percent",
            "machine,frequency,3000000000,,,1/s",
        ],
    );
    record.windows = Windows::All;
    assert_says(&mail(&record), &["all windows, 50% quiet, 3.00 GHz"]);
}

#[test]
fn a_probe_that_was_not_read_is_said_with_its_reason() {
    let unread = Some(SmtProbing::Unread(Unread::Architecture));
    let record = without_probe(result(1, HALF_QUIET), unread);
    for text in [mail(&record), prose(&record)] {
        assert_says(&text, &["all windows", "it needs an x86-64 CPU"]);
    }
}

#[test]
fn counts_come_from_every_window() {
    let record = result(1, HALF_QUIET);
    assert_says(
        &shown(&record, Format::Csv),
        &["skbs,seen,4800,", "entry,n,2400,"],
    );
}

#[test]
fn quiet_windows_of_too_few_set_ups_are_not_enough() {
    let briefly_quiet = Core {
        ipc: |round| if round < 8 { PEAK_IPC } else { SHARED },
        ..HALF_QUIET
    };
    let used = findings(&result(1, briefly_quiet)).cases[0].origin.used();
    assert_eq!(used, WindowSet::SharedCore);
}

fn why_incomparable(before: Record, after: Record) -> Option<String> {
    let findings = compared(before, after).unwrap();
    let why = findings.across.as_ref()?.problems.incomparable.clone()?;
    assert_decides(&findings, 1000.0, Decision::CouldNotTell, &["not compared"]);
    Some(why)
}

#[test]
fn a_quiet_result_is_not_set_against_a_shared_core() {
    // This run took the sibling's level for the peak. The other result knows better.
    let misled = Core {
        peak_ipc: SHARED,
        ..NEVER_QUIET
    };
    for core in [NEVER_QUIET, misled] {
        assert_says(
            &why_incomparable(result(1, HALF_QUIET), result(2, core)).unwrap(),
            &["the core is quiet in old and shared", "--windows all"],
        );
    }
}

#[test]
fn against_a_result_without_a_probe_all_windows_count_on_both_sides() {
    let old = without_probe(result(1, HALF_QUIET), None);
    let findings = compared(old, result(2, HALF_QUIET)).unwrap();
    assert!(
        findings
            .cases
            .iter()
            .all(|case| case.origin.used() == WindowSet::All)
    );
    assert_says(
        &words(&findings, Format::Mail),
        &["the figures are from all windows"],
    );
}

#[test]
fn a_lower_frequency_alone_trips_no_gate() {
    let slower_clock = Core {
        frequency: 2.8e9,
        ..HALF_QUIET
    };
    let findings = compared(result(1, HALF_QUIET), result(2, slower_clock)).unwrap();
    assert_decides(&findings, 1.0, Decision::CouldNotTell, &[]);
}

#[test]
fn in_quiet_windows_two_levels_must_be_further_apart_than_a_set_ups_luck() {
    let warns_of = |slow: f64| {
        let core = Core {
            ipc: |_| PEAK_IPC,
            ..HALF_QUIET
        };
        let mut record = result_of(1, core, |round| if round < 16 { slow } else { 100.0 });
        record.clock.read_cost = 25.0;
        prose(&record).contains("two speeds")
    };
    assert!(!warns_of(130.0));
    assert!(warns_of(200.0));
}

#[test]
fn versions_that_were_quiet_in_different_blocks_are_not_taken_to_differ() {
    let mut machine = Machine::new(1, 4);
    let is_a_slow_block = |round: usize| round / 4 % 2 == 1;
    machine.slowness = (0..48)
        .map(|round| if is_a_slow_block(round) { 1.2 } else { 1.0 })
        .collect();
    // Each block's first round is quiet for both. Its others are for one version only.
    let widths: [fn(usize) -> f64; 2] = [
        |round| {
            if round % 4 == 0 || round / 4 % 2 == 1 {
                PEAK_IPC
            } else {
                SHARED
            }
        },
        |round| {
            if round % 4 == 0 || round / 4 % 2 == 0 {
                PEAK_IPC
            } else {
                SHARED
            }
        },
    ];
    let mut arms = Vec::new();
    for (label, width) in ["cls_bpf", "cls_bpf@baseline"].into_iter().zip(widths) {
        let mut arm = machine.arm(label, |_| 100.0);
        put_in_pools(
            &mut arm,
            Core {
                ipc: width,
                ..HALF_QUIET
            },
        );
        arms.push(arm);
    }
    let mut record = probe(machine.record(arms), HALF_QUIET);
    record.cases[0].params.baseline = Some(program("old.o"));
    assert_says(
        &mail(&record),
        &["shows no difference from its baseline's", "quiet windows"],
    );
}

#[test]
fn the_gate_does_not_pass_a_sweep_of_which_a_case_was_quiet_on_one_side_only() {
    let sweep = |seed, second: Core| {
        let mut record = result(seed, HALF_QUIET);
        record.cases.extend(result(seed, second).cases);
        for (case, size) in record.cases.iter_mut().zip([100, 200]) {
            case.params.size = Some(size);
        }
        record
    };
    let findings = compared(sweep(1, HALF_QUIET), sweep(2, NEVER_QUIET)).unwrap();
    assert_says(
        &words(&findings, Format::Mail),
        &["the figures are not compared"],
    );
    assert_decides(
        &findings,
        50.0,
        Decision::CouldNotTell,
        &["the figures are not compared"],
    );
}

#[test]
fn a_latency_has_the_label_of_its_own_windows_in_a_comparison() {
    let with_latency = |seed, width| {
        let mut record = result(seed, HALF_QUIET);
        for round in &mut record.cases[0].arms[0].rounds {
            round.rtt = Some(Box::new(std::iter::repeat_n(5000, 100).collect()));
            let counted = Round {
                rtt: round.rtt.clone(),
                ..Round::default()
            };
            round.by_ipc.push(IpcBin {
                pass: PassKind::Latency,
                ipc: width,
                counted,
                ..round.by_ipc[0].clone()
            });
        }
        record
    };
    let text = |first, second| {
        let findings = compared(with_latency(1, first), with_latency(2, second)).unwrap();
        words(&findings, Format::Text)
    };
    assert_says(
        &text(SHARED, SHARED),
        &["rtt p50 in ns (cache unknown; shared core"],
    );
    assert_says(
        &text(PEAK_IPC, SHARED),
        &["rtt and oneway are not compared"],
    );
}

#[test]
fn a_run_that_was_mostly_quiet_gets_by_with_little_quiet_time_in_one_pass() {
    let with_unmarked_quiet_in = |is_quiet: fn(usize) -> bool| {
        let always_quiet = Core {
            ipc: |_| PEAK_IPC,
            ..HALF_QUIET
        };
        let mut record = result(1, always_quiet);
        for (number, round) in record.cases[0].arms[0].rounds.iter_mut().enumerate() {
            if !is_quiet(number) {
                round.by_ipc[1].ipc = SHARED;
            }
        }
        mail(&record)
    };
    let in_three_set_ups = with_unmarked_quiet_in(|round| round % 16 == 0);
    assert_says(&in_three_set_ups, &["quiet windows, 53% quiet"]);
    assert_says(
        &with_unmarked_quiet_in(|round| round == 0),
        &["shared core, 51% quiet"],
    );
}

#[test]
fn two_shared_cores_are_compared_only_if_they_were_about_equally_quiet() {
    assert_eq!(
        why_incomparable(result(1, NEVER_QUIET), result(2, NEVER_QUIET)),
        None
    );
    let mut half_quiet = result(1, NEVER_QUIET);
    for round in &mut half_quiet.cases[0].arms[0].rounds {
        round.by_ipc[0].ipc = PEAK_IPC;
    }
    assert_says(
        &why_incomparable(half_quiet, result(2, NEVER_QUIET)).unwrap(),
        &["shared (50% quiet) in old and shared (0% quiet) in new"],
    );
}

/// Against a baseline of 100 ns. Every other round is quiet, beginning with the first.
fn version_that_takes(time: impl Fn(usize) -> f64) -> Findings {
    let mut machine = Machine::new(1, 4);
    let mut arms = vec![
        machine.arm("cls_bpf", time),
        machine.arm("cls_bpf@baseline", |_| 100.0),
    ];
    for arm in &mut arms {
        put_in_pools(arm, HALF_QUIET);
    }
    let mut record = probe(machine.record(arms), HALF_QUIET);
    record.cases[0].params.baseline = Some(program("old.o"));
    findings(&record)
}

#[test]
fn a_version_that_was_slow_outside_the_quiet_windows_is_named_and_trips_the_gate() {
    const OVER_ALL: &str = "Over all windows, the program is slower than its baseline";
    for (quiet_and_shared, tripped, is_named) in [
        ([100.0, 100.0], 0, false),
        ([100.0, 200.0], 2, true),
        ([110.0, 200.0], 2, true),
        ([150.0, 150.0], 2, false),
    ] {
        let findings = version_that_takes(|round| quiet_and_shared[round % 2]);
        assert_eq!(
            gate(&findings, 2.0).over.len(),
            tripped,
            "{quiet_and_shared:?}"
        );
        let text = words(&findings, Format::Mail);
        assert_eq!(text.contains(OVER_ALL), is_named, "{text}");
    }
}

#[test]
fn a_version_that_was_far_slower_in_one_shared_round_gets_a_warning() {
    let findings = version_that_takes(|round| if round == 1 { 3000.0 } else { 100.0 });
    assert_says(
        &words(&findings, Format::Mail),
        &["It may be far slower over all windows"],
    );
}

#[test]
fn a_hook_that_leads_only_beside_a_busy_sibling_is_not_advised() {
    let mut machine = Machine::new(1, 4);
    machine.slowness.fill(1.0);
    let mut arms = vec![
        machine.arm("xdpgeneric", |round| [100.0, 1000.0][round % 2]),
        machine.arm("cls_bpf", |_| 300.0),
    ];
    for arm in &mut arms {
        put_in_pools(arm, HALF_QUIET);
    }
    let text = mail(&probe(machine.record(arms), HALF_QUIET));
    assert_says(
        &text,
        &["No advice", "xdpgeneric takes less in the quiet ones"],
    );
}

#[test]
fn a_joined_run_without_a_usual_frequency_lets_no_throttled_window_in() {
    let mut throttled = result(1, HALF_QUIET);
    for round in throttled.cases[0].arms[0].rounds.iter_mut().step_by(4) {
        for bin in &mut round.by_ipc {
            bin.frequency = 1e9;
        }
    }
    let mut never_quiet = result(2, NEVER_QUIET);
    if let Some(SmtProbing::Read {
        usual_frequency, ..
    }) = &mut never_quiet.cases[0].smt_probe
    {
        *usual_frequency = 0.0;
    }
    let joined = joined([throttled, never_quiet]);
    assert_says(&mail(&joined), &["quiet windows, 12% quiet, 3.00 GHz"]);
}
