//! One arm's profile: its dearest functions, and those that were asked for with their callees.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::words;
use crate::analysis::{Costs, Findings, OTHER, Profile, Stacks};
use crate::layout::document::{Block, Table};
use crate::layout::names::titled;
use crate::layout::numbers::{self, number};
use hookbench_record::model::Label;

/// A callee below this share of all samples is left out of the tree, as in `perf report`.
const SHOWN_PERCENT: f64 = 0.5;
const CALLEE_LEVELS: usize = 2;
/// Deeper callees are indented no further, so that they fit a mail.
const DEEPEST_INDENT: usize = 14;

/// For an arm that has no other to be set against.
pub fn dearest(findings: &Findings, costs: &Costs, most: usize) -> Option<Block> {
    let title = format!(
        "{} by function under {}{}",
        words::per_packet(findings, costs),
        costs.of.label,
        words::for_case(findings, costs.of.case)
    );
    let title = titled(title, [&findings.cases[costs.of.case]]);
    let mut table = Table::new(title, "function").columns(["cost", "+/-"]);
    let mut rest = costs.whole.value;
    let named = costs.functions.iter().filter(|(name, _)| name != OTHER);
    for (name, cost) in named.take(most) {
        table.row(name, numbers::cells(Some(*cost)));
        rest -= cost.value;
    }
    table.row("all the rest", [number(rest), String::new()]);
    table.row("whole cost", numbers::cells(Some(costs.whole)));
    table.into_block()
}

/// There are no `costs` where the shares have no scale.
pub fn chosen(
    findings: &Findings,
    arm: &Label,
    stacks: &Stacks,
    costs: Option<&Costs>,
) -> Vec<Block> {
    let title = format!(
        "profile of {arm}: {} samples of {}",
        number(stacks.samples()),
        stacks.profile.event
    );
    let mut table = Table::new(title, "function, with its callees").columns([
        "share",
        &findings.unit().to_string(),
        "+/-",
    ]);
    let user = (Profile::USER.to_string(), true);
    let mut unseen = Vec::new();
    for (function, has_symbol) in stacks.profile.functions.iter().chain([&user]) {
        let Some(share) = stacks.share(function) else {
            let why = match has_symbol {
                _ if function == Profile::USER => "not visible (no samples)",
                true => "not visible (inlined, or not reached)",
                false => "not visible (no such symbol)",
            };
            unseen.push((why, function));
            continue;
        };
        let mut chosen = costs.iter().flat_map(|costs| &costs.chosen);
        let cost = chosen.find(|(name, _)| name == function);
        let cost = numbers::cells(cost.map(|(_, cost)| *cost));
        table.row(function, [format!("{share:.2}%")].into_iter().chain(cost));
    }
    let sentence = |why: &str| {
        let alike = unseen.iter().filter(|(reason, _)| *reason == why);
        let names = alike.map(|(_, function)| function).collect_vec();
        let verb = if names.len() == 1 { "is" } else { "are" };
        format!("{} {verb} {why}.", names.iter().join(", "))
    };
    let mut unseen = unseen.iter().map(|(why, _)| *why).unique().map(sentence);
    let unseen = Some(unseen.join(" ")).filter(|text| !text.is_empty());
    let tree = Some(tree(stacks)).filter(|lines| !lines.is_empty());
    let blocks = [
        table.into_block(),
        unseen.map(Block::Paragraph),
        tree.map(Block::Listing),
    ];
    blocks.into_iter().flatten().collect()
}

#[derive(Default)]
struct Node<'a> {
    samples: f64,
    callees: BTreeMap<&'a str, Node<'a>>,
}

/// The chosen functions as they call one another, each with its nearest callees.
fn tree(stacks: &Stacks) -> Vec<String> {
    let is_chosen = |name: &str| {
        stacks
            .profile
            .functions
            .iter()
            .any(|(chosen, _)| chosen == name)
    };
    let mut root = Node::default();
    for (stack, &samples) in &stacks.folded {
        let mut node = &mut root;
        let mut levels_left = 0;
        for function in stack.split(';') {
            if is_chosen(function) {
                levels_left = CALLEE_LEVELS + 1;
            }
            if levels_left > 0 {
                levels_left -= 1;
                node = node.callees.entry(function).or_default();
                node.samples += samples as f64;
            }
        }
    }
    let mut lines = Vec::new();
    list(&root, 0, 100.0 / stacks.samples(), &mut lines);
    lines
}

fn list(node: &Node, depth: usize, percent_per_sample: f64, lines: &mut Vec<String>) {
    let mut callees: Vec<_> = node.callees.iter().collect();
    callees.sort_by(|a, b| b.1.samples.total_cmp(&a.1.samples));
    for (name, callee) in callees {
        let share = callee.samples * percent_per_sample;
        if depth == 0 || share >= SHOWN_PERCENT {
            lines.push(format!(
                "{:indent$}{share:5.2}% {name}",
                "",
                indent = 2 * depth.min(DEEPEST_INDENT)
            ));
            list(callee, depth + 1, percent_per_sample, lines);
        }
    }
}
