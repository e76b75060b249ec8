//! What a sweep shows as a whole.

use super::{arm, prose, record};
use crate::model::{Offloads, param};
use crate::record::Record;

#[test]
fn a_sweeps_summary_has_one_unit() {
    let arms = |wire_packets| {
        vec![
            arm("xdpgeneric", 200, |_| {}),
            arm("cls_bpf", 70, move |c| c.wire_packets = wire_packets),
        ]
    };
    let mut sweep = record(arms(100));
    sweep.cases.extend(record(arms(1000)).cases);
    sweep.cases[1].params.set(param::OFFLOADS, Offloads::Gro);
    let text = prose(&sweep);
    assert!(text.contains("saving in ns per wire packet"), "{text}");
    assert!(!text.contains("(total p50)"), "{text}");
}

/// A cost of 100 ns and 0.1 a byte. In its first `slow_rounds`, the machine is slower.
fn size_sweep(slow_rounds: usize) -> Record {
    let mut sweep = record(Vec::new());
    sweep.cases.clear();
    for size in [500, 1000, 1500] {
        let mut arms = Vec::new();
        for (label, entry) in [("xdpgeneric", 140 + size / 10), ("xdpgeneric-nolinear", 40)] {
            let mut fast = arm(label, entry, |_| {});
            // The largest size steps too little to show it by itself.
            let slow = if size == 1500 {
                entry + entry / 10
            } else {
                entry * 2
            };
            fast.rounds.splice(
                ..slow_rounds,
                arm(label, slow, |_| {}).rounds.drain(..slow_rounds),
            );
            arms.push(fast);
        }
        let mut case = record(arms).cases.remove(0);
        case.params.set(param::SIZE, size as usize);
        case.job = Some(0);
        sweep.cases.push(case);
    }
    sweep
}

#[test]
fn a_line_is_fitted_through_sizes_that_shared_their_rounds() {
    for slow_rounds in [0, 12] {
        let text = prose(&size_sweep(slow_rounds));
        assert!(
            text.contains("A line through the 3 sizes gives 100 +/-"),
            "{text}"
        );
        assert!(text.contains("plus 0.100 +/-"), "{text}");
    }
    let mut one_by_one = size_sweep(0);
    for case in &mut one_by_one.cases {
        case.job = None;
    }
    assert!(!prose(&one_by_one).contains("A line through"));
}
