//! What the copy is made of, and what a user's program is.

use std::hash::Hash;

use itertools::Itertools;
use strum::VariantArray;

use super::words;
use crate::document::{Block, Table};
use crate::names::{self, Names};
use crate::numbers;
use crate::titles::titled;
use hookbench_analysis::Findings;
use hookbench_analysis::profile::{ArmCosts, CopyPart, CopySplit, ProgramCosts};
use hookbench_analysis::stats::Estimate;
use hookbench_record::Code;

/// A row for each case, and one of its margins.
pub fn of_the_copy(findings: &Findings, copies: &[&CopySplit]) -> Option<Block> {
    let unit = words::per_packet(findings, &copies.first()?.id);
    let baselines = copies.iter().map(|of| &of.baseline).unique().join(" or ");
    let title = format!(
        "the copy, in {unit}; later freeing counts too, measured against the arm '{baselines}'"
    );
    let cases = copies.iter().map(|copy| copy.id.case);
    let title = titled(&title, cases.clone().map(|case| &findings.cases[case]));
    let table = Table::new(title, "case").columns(CopyPart::VARIANTS);
    let mut table = table.columns(["sum"]);
    for (copy, name) in copies.iter().zip(Names::of(findings, cases).all()) {
        let costs = copy.parts.iter().map(|(_, cost)| *cost).chain([copy.sum]);
        let name = Some(name).filter(|name| !name.is_empty());
        let name = name.unwrap_or_else(|| copy.id.label.to_string());
        table.row_with_margins(name, costs.map(Some).map(numbers::cells));
    }
    table.into_block()
}

/// The costliest lines, and then what hookbench has added.
pub fn lines(findings: &Findings, arms: &[&ArmCosts], rows: usize) -> Option<Block> {
    let lines = costliest_first(arms, |program| &program.lines);
    let remark = match lines.iter().any(|(code, _)| matches!(code, Code::Line(_))) {
        true => ", with its helpers",
        false => ", which needs an object compiled with -g",
    };
    let mut table = by_arm(findings, arms, "line", remark)?;
    let is_own = |(code, _): &(&Code, _)| matches!(code, Code::Line(_) | Code::NoLine);
    let (own, added): (Vec<_>, _) = lines.into_iter().partition(is_own);
    for (code, cells) in own.into_iter().take(rows).chain(added) {
        table.row(words::code(code), cells);
    }
    let wholes = programs(arms).map(|program| Some(program.whole));
    table.row("whole program", wholes.flat_map(numbers::cells));
    table.into_block()
}

pub fn helpers(findings: &Findings, arms: &[&ArmCosts], rows: usize) -> Option<Block> {
    let mut table = by_arm(findings, arms, "helper", "")?;
    let helpers = costliest_first(arms, |program| &program.helpers);
    for (helper, cells) in helpers.into_iter().take(rows) {
        table.row(helper, cells);
    }
    table.into_block()
}

fn programs<'c>(arms: &'c [&ArmCosts]) -> impl Iterator<Item = &'c ProgramCosts> {
    arms.iter().flat_map(|costs| &costs.program)
}

/// An empty table with columns for those of one case's arms that ran a user's program.
fn by_arm(findings: &Findings, arms: &[&ArmCosts], item: &str, remark: &str) -> Option<Table> {
    let arms = arms.iter().filter(|costs| costs.program.is_some());
    let first = &arms.clone().next()?.id;
    let case = &findings.cases[first.case];
    let unit = words::per_packet(findings, first);
    let mut title = format!("{unit} by {item}{remark}") + &names::for_case(findings, first.case);
    if case.arms.iter().any(|arm| arm.sender.is_some()) {
        title += "; the runs on replies count too";
    }
    let labels = arms.map(|costs| &costs.id.label);
    Some(Table::new(titled(&title, [case]), item).with_margins("", labels))
}

/// Each item of a list with its cells, by the most that it costs in any arm.
fn costliest_first<'c, K: Eq + Hash>(
    arms: &'c [&ArmCosts],
    list: fn(&ProgramCosts) -> &[(K, Estimate)],
) -> Vec<(&'c K, Vec<String>)> {
    let with_cells = |key: &'c K| {
        let cost = |program| Some(list(program).iter().find(|(own, _)| own == key)?.1);
        (
            key,
            programs(arms).map(cost).flat_map(numbers::cells).collect(),
        )
    };
    let all = programs(arms).flat_map(list);
    let sorted = all.sorted_by(|a, b| b.1.value.total_cmp(&a.1.value));
    sorted
        .map(|(key, _)| key)
        .unique()
        .map(with_cells)
        .collect()
}
