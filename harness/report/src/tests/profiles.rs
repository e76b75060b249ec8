//! Profiles whose true costs are known.

use super::made_up::{
    Machine, assert_says, compared, findings, joined, mail, normal, program, shown, words,
};
use crate::Format;
use hookbench_analysis::Findings;
use hookbench_analysis::profile::CopyPart;
use hookbench_record::model::{Scale, SourceLine};
use hookbench_record::{Code, Profile, Record, Sampled, Site, StackFrame, TreeBuilder, file};

const SAMPLES_PER_ROUND: usize = 400;
/// What [`Machine::arm`] adds to the time that it is given.
const BASE_COST: f64 = 2000.0;
const EXPAND: &str = "rx do_xdp_generic pskb_expand_head";

/// Stacks, each with its true cost per packet.
type Truth = Vec<(String, f64)>;

/// Forty functions that cost [`BASE_COST`] in all, and these stacks.
fn truth(more: &[(&str, f64)]) -> Truth {
    let common = (1..=40).map(|at| (format!("rx f{at}"), BASE_COST * f64::from(at) / 820.0));
    let more = more.iter().map(|&(stack, cost)| (stack.to_string(), cost));
    common.chain(more).collect()
}

/// A word such as `7:parse();` is a line of the program, and `no-line` is the rest of its code.
fn frame(word: &str) -> StackFrame {
    if word == "no-line" {
        return StackFrame::Program(Site {
            function: "firewall".into(),
            code: Code::NoLine,
            helper: None,
        });
    }
    let Some((number, text)) = word.split_once(':') else {
        return StackFrame::Function(word.into());
    };
    let line = SourceLine {
        file: "fw.c".into(),
        number: number.parse().unwrap(),
        text: text.into(),
    };
    StackFrame::Program(Site {
        function: "firewall".into(),
        code: Code::Line(line),
        helper: text
            .contains("lookup")
            .then(|| "bpf_map_lookup_elem".into()),
    })
}

/// Each function's cost differs by `bias`, as a share, from one set-up to the next.
fn profiled(seed: u64, bias: f64, arms: &[(&str, &Truth)]) -> Record {
    let mut machine = Machine::new(seed, 2);
    let extra = |truth: &Truth| truth.iter().map(|(_, cost)| cost).sum::<f64>() - BASE_COST;
    let times = arms.iter().map(|(label, truth)| (*label, extra(truth)));
    let mut record = machine.steady(&Vec::from_iter(times));
    let (case, rng) = (&mut record.cases[0], &mut machine.rng);
    let mut tree = TreeBuilder::default();
    for (arm, (label, truth)) in case.arms.iter_mut().zip(arms) {
        arm.profile = Some(Profile {
            scale: Some(Scale::WholeCost),
            ..Profile::default()
        });
        let mut truth = truth.to_vec();
        rng.shuffle(&mut truth);
        let mut call_of = |stack: &str| tree.stack(stack.split(' ').map(frame)).unwrap();
        let calls = Vec::from_iter(truth.iter().map(|(stack, _)| call_of(stack)));
        for block in arm.rounds.chunks_mut(2) {
            let mut so_far = 0.0;
            let ends = Vec::from_iter(truth.iter().map(|(_, cost)| {
                so_far += cost * (1.0 + bias * normal(rng));
                so_far
            }));
            for round in block {
                let mut sampled = Sampled::default();
                for _ in 0..SAMPLES_PER_ROUND {
                    let at = rng.f64() * so_far;
                    let call = calls[ends.partition_point(|&end| end < at)];
                    *sampled.samples.entry(call).or_default() += 1;
                }
                round.sampled = Some(sampled.into());
                let counts = &mut round.receiver.as_mut().unwrap().counts;
                counts.copied = counts.seen * u64::from(*label == "xdpgeneric");
            }
        }
    }
    case.call_tree = tree.take_additions();
    record
}

fn with_and_without_the_copy(seed: u64) -> Record {
    let copying = truth(&[
        (&format!("{EXPAND} kmalloc"), 60.0),
        (&format!("{EXPAND} kmalloc memset"), 200.0),
        (&format!("{EXPAND} memcpy"), 120.0),
        (&format!("{EXPAND} kfree"), 30.0),
        ("recv skb_release_data kfree", 110.0),
    ]);
    let sparing = truth(&[("recv skb_release_data kfree", 20.0)]);
    profiled(
        seed,
        0.0,
        &[("xdpgeneric", &copying), ("cls_bpf", &sparing)],
    )
}

/// The sum of the CSV's rows that start and go on so.
fn sum(csv: &str, arms: &str, figure: &str) -> f64 {
    let rows = csv.lines();
    let rows = rows.filter(|row| row.starts_with(arms) && row.contains(figure));
    rows.map(|row| row.split(',').nth(6).unwrap().parse::<f64>().unwrap())
        .sum()
}

fn changed_functions(findings: &Findings) -> Vec<String> {
    let diffs = findings.profiles.diffs.iter();
    let items = diffs.flat_map(|diff| diff.functions.top(usize::MAX).0);
    items.map(|(name, _)| name.clone()).collect()
}

#[test]
fn functions_add_up_to_the_whole_cost_and_to_its_difference() {
    let record = with_and_without_the_copy(1);
    let csv = shown(&record, Format::Csv);
    for arms in ["xdpgeneric,,", "cls_bpf,,", "xdpgeneric,cls_bpf,"] {
        let [parts, whole] =
            [",function_cost,", ",cost,cpu_per_packet,"].map(|of| sum(&csv, arms, of));
        assert!(whole > 400.0 && (parts - whole).abs() < 0.1, "{arms}");
    }
    let findings = findings(&record);
    assert_eq!(changed_functions(&findings)[0], "memset");
    assert_eq!(changed_functions(&findings).len(), 4);
    let functions = &findings.profiles.diffs[0].functions;
    let (top, rest) = functions.top(2);
    let listed: f64 = top
        .iter()
        .map(|(_, item)| item.difference.estimate.value)
        .sum();
    let whole = functions.whole.difference.estimate.value;
    assert!((listed + rest.difference.estimate.value - whole).abs() < 1e-6);
    assert_says(
        &mail(&record),
        &[
            "function cls_bpf xdpgeneric Change +/- memset - ",
            "all the rest",
        ],
    );
}

#[test]
fn the_copys_parts_hold_their_true_costs_with_the_later_freeing() {
    let truths = [60.0, 200.0, 120.0, 30.0 + 90.0, 0.0];
    let mut misses = 0;
    for seed in 0..20 {
        let findings = findings(&with_and_without_the_copy(seed));
        let parts = &findings.profiles.copies[0].parts;
        assert_eq!(parts[3].0, CopyPart::Freeing);
        for ((_, cost), truth) in parts.iter().zip(truths) {
            misses += usize::from((cost.value - truth).abs() > cost.margin.unwrap());
        }
    }
    assert!(misses <= 8, "{misses} of 100");
}

#[test]
fn equal_arms_seldom_show_any_function_changed() {
    let truth = truth(&[]);
    for bias in [0.0, 0.4] {
        let shows_one = |seed: &u64| {
            let record = profiled(*seed, bias, &[("cls_bpf", &truth), ("tcx", &truth)]);
            !changed_functions(&findings(&record)).is_empty()
        };
        let alarms = (0..40).filter(shows_one).count();
        assert!(alarms <= 4, "{alarms} of 40 with bias of {bias}");
    }
}

#[test]
fn joined_runs_keep_each_sample_in_its_function_and_are_compared() {
    let runs = |first: u64, truth: &Truth| {
        let run = |seed| profiled(seed, 0.0, &[("cls_bpf", truth)]);
        let joined = joined((first..first + 3).map(run));
        file::parse(&file::to_json(&joined).unwrap()).unwrap()
    };
    let (before, after) = (truth(&[("rx slow", 600.0)]), truth(&[]));
    let findings = compared(runs(0, &before), runs(3, &after)).unwrap();
    assert_eq!(changed_functions(&findings), ["slow"]);
    let text = words(&findings, Format::Mail);
    assert_says(&text, &["by function under cls_bpf", "old new Change"]);
    let csv = words(&findings, Format::Csv);
    assert_says(&csv, &["versus-file=old,function_cost,slow,-"]);
    let page = words(&findings, Format::Html);
    let header = page.split_once("</header>").unwrap().0;
    assert_says(header, &[">Differential flame graph</a>"]);
    assert_says(&page, &["Widths are costs in old", "<title>slow ("]);
}

#[test]
fn a_line_that_has_only_moved_is_not_one_that_grew() {
    let older = truth(&[("rx 7:parse();", 300.0), ("rx 9:lookup(); jhash", 100.0)]);
    let newer = truth(&[
        ("rx 7:</svg><img/src=x>", 200.0),
        ("rx 8:parse();", 300.0),
        ("rx 10:lookup(); jhash", 400.0),
    ]);
    let arms = [("cls_bpf", &newer), ("cls_bpf@baseline", &older)];
    let mut record = profiled(5, 0.0, &arms);
    let params = &mut record.cases[0].params;
    params.program = Some(program("new.o:firewall"));
    params.baseline = Some(program("old.o:firewall"));
    let text = mail(&record);
    assert_says(&text, &["+/- fw.c:10 lookup();", "fw.c:7 </svg>"]);
    assert!(!text.contains("parse"), "{text}");
    assert!(!shown(&record, Format::Html).contains("<img"));

    let csv = shown(&record, Format::Csv);
    let cost = |figure| sum(&csv, "cls_bpf,,", figure);
    assert!((cost(",line_cost,fw.c:10,") / 400.0 - 1.0).abs() < 0.1);
    assert_eq!(cost(",line_cost,fw.c:10,"), cost(",function_cost,jhash,"));
    assert_eq!(cost(",helper_cost,bpf_map_"), cost(",function_cost,jhash,"));
    assert!((cost(",function_cost,[program],") / 500.0 - 1.0).abs() < 0.1);
}

#[test]
fn no_line_is_called_new_against_a_baseline_that_has_no_lines() {
    let lines = truth(&[("rx 7:parse();", 600.0)]);
    let older = truth(&[("rx no-line", 600.0)]);
    let mut record = profiled(5, 0.0, &[("cls_bpf", &lines), ("cls_bpf@baseline", &older)]);
    let params = &mut record.cases[0].params;
    params.program = Some(program("new.o:firewall"));
    params.baseline = Some(program("old.o:firewall"));
    assert_says(&mail(&record), &["No function is shown to differ"]);
}

#[test]
fn a_profile_on_one_side_alone_is_not_shown_as_a_change() {
    let before = profiled(1, 0.0, &[("cls_bpf", &truth(&[]))]);
    let after = Machine::new(2, 2).steady(&[("cls_bpf", 0.0)]);
    let text = words(&compared(before, after).unwrap(), Format::Mail);
    assert_says(&text, &["No functions are compared"]);
}

#[test]
fn a_paced_profile_gets_a_warning() {
    let mut record = with_and_without_the_copy(0);
    assert!(!mail(&record).contains("Profile without --rate"));
    record.cases[0].params.rate = Some(1000.0);
    assert_says(&mail(&record), &["Profile without --rate"]);
}

#[test]
fn a_sample_without_a_stack_is_a_damaged_result() {
    let mut record = with_and_without_the_copy(0);
    record.cases[0].call_tree.calls.pop();
    let error = file::parse(&file::to_json(&record).unwrap()).unwrap_err();
    assert_says(&format!("{error:#}"), &["a sample has no stack"]);
}
