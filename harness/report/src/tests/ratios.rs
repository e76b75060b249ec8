//! The paired ratios that a report begins with.

use super::made_up::{Machine, assert_says, findings, mail, shown};
use crate::Format;
use hookbench_record::Record;
use hookbench_record::model::Key;

/// Generic XDP's packets take 2,400 ns in all and cls_bpf's 2,120, on a machine whose speed wanders.
fn default_run(seed: u64) -> Record {
    let arms = [
        ("xdpgeneric", 400.0),
        ("xdpgeneric-nolinear", 100.0),
        ("cls_bpf", 120.0),
        ("tcx", 100.0),
    ];
    let mut record = Machine::new(seed, 4).steady(&arms);
    for round in &mut record.cases[0].arms[0].rounds {
        round.receiver.as_mut().unwrap().counts.copied = 100;
    }
    record
}

#[test]
fn the_default_report_begins_with_the_ratios_and_has_a_row_for_every_hook() {
    let record = default_run(1);
    let text = mail(&record);
    assert!(text.starts_with("Generic XDP takes 13."), "{text}");
    let phrases = [
        "more CPU time per packet than cls_bpf; the copy makes entry p50 4.0",
        "(paired). Linearization costs",
        " xdpgeneric-nolinear ",
        " cls_bpf 1",
        " tcx ",
        "whole cost arm p50 p90 p99 CPU +/-",
    ];
    assert_says(&text, &phrases);
    let rows = [
        "cost_ratio,cpu_per_packet,1.13",
        "entry_ratio,p50,4.0",
        "entry_ratio,p90,",
        "entry_ratio,p99,",
        ",ratio\n",
    ];
    assert_says(&shown(&record, Format::Csv), &rows);
}

#[test]
fn the_interval_of_a_ratio_covers_the_truth_and_leaves_out_the_drift() {
    let mut covered = 0;
    for seed in 0..100 {
        let findings = findings(&default_run(seed));
        let arms = &findings.cases[0].arms;
        let ratio = arms[0].over(&arms[2], Key::CPU_PER_PACKET).unwrap();
        assert!(ratio.margin.unwrap() < 0.02, "{ratio:?}");
        covered += usize::from((ratio.value - 2400.0 / 2120.0).abs() <= ratio.margin.unwrap());
    }
    assert!(covered >= 90, "{covered}");
}

#[test]
fn a_cheaper_hook_whose_rate_is_lower_and_erratic_is_not_advised() {
    let mut record = Machine::new(1, 4).steady(&[("xdpgeneric", 1000.0), ("cls_bpf", 100.0)]);
    // Its flow spends most of the time waiting, and on one set-up nearly all of it.
    for (number, round) in record.cases[0].arms[1].rounds.iter_mut().enumerate() {
        let delivery = round.delivery.as_mut().unwrap();
        let divisor = if number < 4 { 100 } else { 2 };
        delivery.packets /= divisor;
        delivery.busy = delivery.busy.map(|busy| busy / divisor);
    }
    assert_says(&mail(&record), &["xdpgeneric has the higher throughput"]);
}

#[test]
fn a_hook_that_is_ruled_out_is_in_no_headline() {
    let mut record = default_run(1);
    for round in &mut record.cases[0].arms[2].rounds {
        let counts = &mut round.receiver.as_mut().unwrap().counts;
        (counts.pass, counts.drop) = (0, 100);
    }
    assert_says(
        &mail(&record),
        &["more CPU time per packet than tcx", "cls_bpf is ruled out"],
    );
}
