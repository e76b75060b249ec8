//! What a sweep shows as a whole.

use super::made_up::{Machine, arm, assert_says, findings, mail, prose, record, set_size};
use super::margins::holds;
use hookbench_record::Record;
use hookbench_record::model::{Key, Kind, Offloads};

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
    sweep.cases[1].params.offloads = Some(Offloads::Gro);
    let text = prose(&sweep);
    assert!(
        text.contains("receiver total per wire packet in ns, by case"),
        "{text}"
    );
    assert!(!text.contains("total p50"), "{text}");
}

/// A cost of 300 ns and 0.1 a byte, in sizes that share their rounds.
fn size_sweep(seed: u64) -> Record {
    let mut machine = Machine::new(seed, 2);
    let mut sweep = record(Vec::new());
    sweep.cases.clear();
    for size in [500, 1000, 1500] {
        let arms = [
            ("xdpgeneric", 400.0 + 0.1 * size as f64),
            ("xdpgeneric-nolinear", 100.0),
        ];
        let mut case = machine.steady(&arms).cases.remove(0);
        set_size(&mut case, size);
        case.job = Some(0);
        sweep.cases.push(case);
    }
    sweep
}

#[test]
fn a_line_through_sizes_that_shared_their_rounds_is_paired() {
    let [mut right, mut narrow] = [0; 2];
    for seed in 0..40 {
        let findings = findings(&size_sweep(seed));
        let (_, line) = findings.fits[0];
        right += usize::from(holds(line.slope, 0.1));
        // Were the sizes independent, the slope would carry the margins of the two ends.
        let margin = |case: usize| {
            let cost = findings.cases[case]
                .linearization
                .as_ref()
                .unwrap()
                .cost(Key::ENTRY);
            cost.unwrap().estimate.margin.unwrap()
        };
        narrow +=
            usize::from(line.slope.margin.unwrap() < 0.5 * margin(0).hypot(margin(2)) / 1000.0);
    }
    assert!(right >= 35 && narrow >= 30, "{right} and {narrow}");
}

#[test]
fn sizes_that_were_measured_one_after_another_get_no_line() {
    let mut sweep = size_sweep(0);
    assert_says(&prose(&sweep), &["A line through the 3 sizes gives "]);
    for case in &mut sweep.cases {
        case.job = None;
    }
    assert!(!prose(&sweep).contains("A line through"));
}

#[test]
fn a_warning_comes_once_with_its_arms_and_cases() {
    let mut sweep = record(Vec::new());
    sweep.cases.clear();
    for (size, hidden) in [(64, 0), (500, 80), (1500, 100)] {
        let tc = |hook| arm(hook, 60, |counts| counts.partly_visible = hidden);
        let mut case = record(vec![
            arm("xdpgeneric", 200, |_| {}),
            tc("cls_bpf"),
            tc("tcx"),
        ])
        .cases
        .remove(0);
        set_size(&mut case, size);
        case.reads_past_headers = Some(true);
        sweep.cases.push(case);
    }
    for text in [mail(&sweep), prose(&sweep)] {
        assert_eq!(text.matches("ruled out").count(), 1, "{text}");
        assert_says(
            &text,
            &[
                "for size=500 or size=1500: cls_bpf and tcx are ruled out",
                "in 80.0% of the skbs",
                "(shown for size=500)",
            ],
        );
    }
}

fn sweep_of(cases: [Record; 2]) -> Record {
    let [mut sweep, other] = cases;
    sweep.cases.extend(other.cases);
    sweep.cases[1].params.offloads = Some(Offloads::Gro);
    sweep
}

#[test]
fn a_case_that_lacks_a_setting_is_not_every_case_and_a_tie_is_no_win() {
    let hooks = |xdp| {
        record(vec![
            arm("xdpgeneric", xdp, |_| {}),
            arm("cls_bpf", 600, |_| {}),
        ])
    };
    let text = mail(&sweep_of([hooks(900), hooks(600)]));
    assert_says(
        &text,
        &[
            "Use cls_bpf for offloads=-; ",
            " or, as good, ",
            " for gro.",
        ],
    );
}

#[test]
fn a_cost_that_the_data_cannot_tell_is_not_called_nothing() {
    let mut sweep = size_sweep(0);
    for case in &mut sweep.cases {
        case.blocks.clear();
        case.arms.iter_mut().for_each(|arm| arm.rounds.truncate(1));
    }
    assert!(mail(&sweep).starts_with("The data doesn't tell what linearization costs."));
}

fn modes(udp: f64, packet: f64) -> Record {
    let mut record = Machine::new(0, 2).steady(&[("udp", udp), ("packet", packet)]);
    record.kind = Kind::Tx;
    for round in record.cases[0]
        .arms
        .iter_mut()
        .flat_map(|arm| &mut arm.rounds)
    {
        round.oneway = round.receiver.take().map(|sample| sample.entry.into());
    }
    record
}

#[test]
fn modes_are_set_against_the_same_one_in_every_case() {
    let text = mail(&sweep_of([modes(100.0, 2000.0), modes(2000.0, 100.0)]));
    assert_says(
        &text,
        &["Send with udp for offloads=-; packet for gro.", "vs udp"],
    );
}

#[test]
fn paced_modes_are_ranked_by_their_latency() {
    let mut record = modes(9000.0, 5000.0);
    record.cases[0].params.rate = Some(1000.0);
    assert_says(
        &mail(&record),
        &[
            "Send with packet: ",
            "ns to the receiving application (p50)",
            "oneway p50",
        ],
    );
}
