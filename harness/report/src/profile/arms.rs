//! One arm's profile: its costliest functions, and those that were asked for with their callees.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::words;
use crate::document::{Block, Table};
use crate::names;
use crate::numbers::{self, number};
use crate::titles::titled;
use crate::words::figures;
use hookbench_analysis::Findings;
use hookbench_analysis::profile::{ArmCosts, Stacks};
use hookbench_record::Profile;
use hookbench_record::model::ArmName;

/// A callee with a smaller percentage of all samples is left out of the tree, as in `perf report`.
const MIN_PERCENT_SHOWN: f64 = 0.5;
const CALLEE_LEVELS: usize = 2;
/// Deeper callees are indented no further, so that they fit a mail.
const MAX_INDENT_DEPTH: usize = 14;

/// For an arm that has no other to be compared with.
pub fn costliest(findings: &Findings, costs: &ArmCosts, rows: usize) -> Option<Block> {
    let unit = words::per_packet(findings, &costs.id);
    let case = costs.id.case;
    let title = format!("{unit} by function under {}", costs.id.label);
    let title = titled(
        &(title + &names::for_case(findings, case)),
        [&findings.cases[case]],
    );
    let mut table = Table::new(title, "function").with_margins("", ["cost"]);
    let mut rest = costs.whole.value;
    for (name, cost) in costs.functions.iter().take(rows) {
        table.row(name, numbers::cells(Some(*cost)));
        rest -= cost.value;
    }
    table.row("all the rest", [number(rest), String::new()]);
    table.row("whole cost", numbers::cells(Some(costs.whole)));
    table.into_block()
}

/// Those of `--functions`, with their callees. There are no `costs` where the shares have no scale.
pub fn inclusive(
    findings: &Findings,
    arm: &ArmName,
    stacks: &Stacks,
    costs: Option<&ArmCosts>,
) -> Vec<Block> {
    let samples = number(stacks.samples());
    let event = &stacks.profile.event;
    let title = format!("profile of {arm}: {samples} samples of {event}");
    let table = Table::new(title, "function, with its callees").columns(["share"]);
    let mut table = table.with_margins("", [findings.unit()]);
    let mut unseen = Vec::new();
    for (function, has_symbol) in stacks.functions() {
        let mut inclusive = costs.iter().flat_map(|costs| &costs.inclusive);
        let cost = numbers::cells(inclusive.find(|of| of.0 == function).map(|of| of.1));
        match stacks.share(function) {
            Some(share) => table.row(function, [format!("{share:.2}%")].into_iter().chain(cost)),
            None if function == Profile::USER => unseen.push(("no samples", function)),
            None if has_symbol => unseen.push(("inlined, or not reached", function)),
            None => unseen.push(("no such symbol", function)),
        }
    }
    let sentence = |why| {
        let alike = unseen.iter().filter(|(reason, _)| *reason == why);
        let names = alike.map(|(_, function)| function).collect_vec();
        format!("{} not visible ({why}).", figures::is_or_are(&names))
    };
    let text = unseen
        .iter()
        .map(|of| of.0)
        .unique()
        .map(sentence)
        .join(" ");
    let mut blocks = Vec::from_iter(table.into_block());
    blocks.extend((!text.is_empty()).then_some(Block::Paragraph(text)));
    let tree = tree(stacks);
    blocks.extend((!tree.is_empty()).then_some(Block::Listing(tree)));
    blocks
}

#[derive(Default)]
struct CalleeTree<'a> {
    samples: f64,
    callees: BTreeMap<&'a str, CalleeTree<'a>>,
}

/// The functions that were asked for as they call one another, each with its nearest callees.
fn tree(stacks: &Stacks) -> Vec<String> {
    let mut root = CalleeTree::default();
    for (stack, &samples) in &stacks.folded {
        let mut node = &mut root;
        let mut levels_left = 0;
        for function in stack.split(';') {
            if stacks.profile.functions.iter().any(|of| of.0 == function) {
                levels_left = CALLEE_LEVELS + 1;
            }
            if levels_left > 0 {
                levels_left -= 1;
                node = node.callees.entry(function).or_default();
                node.samples += samples as f64;
            }
        }
    }
    list(&root, 0, 100.0 / stacks.samples())
}

fn list(node: &CalleeTree, depth: usize, percent_per_sample: f64) -> Vec<String> {
    let callees = node.callees.iter();
    let mut lines = Vec::new();
    let indent = "  ".repeat(depth.min(MAX_INDENT_DEPTH));
    for (name, callee) in callees.sorted_by(|a, b| b.1.samples.total_cmp(&a.1.samples)) {
        let share = callee.samples * percent_per_sample;
        if depth == 0 || share >= MIN_PERCENT_SHOWN {
            lines.push(format!("{indent}{share:5.2}% {name}"));
            lines.extend(list(callee, depth + 1, percent_per_sample));
        }
    }
    lines
}
