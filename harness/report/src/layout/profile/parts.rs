//! What the copy is made of, and what a user's program is.

use itertools::Itertools;
use strum::VariantArray;

use super::words;
use crate::analysis::{CopyPart, CopySplit, Costs, Estimate, Findings, Part, ProgramCosts};
use crate::layout::document::{Block, Table};
use crate::layout::names::{Names, titled};
use crate::layout::numbers;

/// A row for each case, and one of its margins.
pub fn of_the_copy(findings: &Findings, copies: &[&CopySplit]) -> Option<Block> {
    let first = copies.first()?;
    let costs = findings.profiles.costs_of(first.case, &first.arm)?;
    let sparing = copies
        .iter()
        .map(|copy| &copy.sparing)
        .unique()
        .join(" or ");
    let title = format!(
        "the copy, in {}; later freeing counts too, measured against the arm '{sparing}'",
        words::per_packet(findings, costs)
    );
    let cases = copies.iter().map(|copy| &findings.cases[copy.case]);
    let names = Names::of(findings, &cases.clone().collect_vec());
    let mut table = Table::new(titled(title, cases), "case")
        .columns(CopyPart::VARIANTS)
        .columns(["sum"]);
    for (index, copy) in copies.iter().enumerate() {
        let parts = copy.parts.iter().map(|(_, cost)| *cost);
        let all = parts.chain([copy.sum]).map(Some);
        let name = Some(names.name(index)).filter(|name| !name.is_empty());
        let name = name.unwrap_or_else(|| copy.arm.to_string());
        table.row(name, all.clone().map(numbers::value));
        table.margin_row(all.map(numbers::margin));
    }
    table.into_block()
}

/// The dearest lines, and then what hookbench has added.
pub fn lines(findings: &Findings, arms: &[&Costs], most: usize) -> Option<Block> {
    let mut parts = arms
        .iter()
        .flat_map(|costs| &costs.program)
        .flat_map(|program| &program.parts);
    let remark = match parts.any(|(part, _)| matches!(part, Part::Line(_))) {
        true => ", with its helpers",
        false => ", which needs an object compiled with -g",
    };
    let (mut table, programs) = by_arm(findings, arms, "line", remark)?;
    let parts = programs.iter().map(|program| &program.parts[..]);
    let (own, added): (Vec<&Part>, _) = dearest_first(parts.clone())
        .into_iter()
        .partition(|part| matches!(part, Part::Line(_) | Part::NoLine));
    for part in own.into_iter().take(most).chain(added) {
        table.row(words::part(part), cells(parts.clone(), part));
    }
    let wholes = programs.iter().map(|program| Some(program.whole));
    table.row("whole program", wholes.flat_map(numbers::cells));
    table.into_block()
}

pub fn helpers(findings: &Findings, arms: &[&Costs], most: usize) -> Option<Block> {
    let (mut table, programs) = by_arm(findings, arms, "helper", "")?;
    let helpers = programs.iter().map(|program| &program.helpers[..]);
    for helper in dearest_first(helpers.clone()).into_iter().take(most) {
        table.row(helper, cells(helpers.clone(), helper));
    }
    table.into_block()
}

/// An empty table with columns for those of one case's arms that ran a user's program.
fn by_arm<'c>(
    findings: &Findings,
    arms: &[&'c Costs],
    item: &str,
    remark: &str,
) -> Option<(Table, Vec<&'c ProgramCosts>)> {
    let with_program = |costs: &&'c Costs| Some((*costs, costs.program.as_ref()?));
    let (arms, programs): (Vec<_>, Vec<_>) = arms.iter().filter_map(with_program).unzip();
    let first = arms.first()?;
    let case = &findings.cases[first.of.case];
    let mut title = format!(
        "{} by {item}{remark}{}",
        words::per_packet(findings, first),
        words::for_case(findings, first.of.case)
    );
    if case.arms.iter().any(|arm| arm.sender.is_some()) {
        title += "; the runs on replies count too";
    }
    let mut table = Table::new(titled(title, [case]), item);
    for costs in arms {
        table = table.columns([&costs.of.label.to_string(), "+/-"]);
    }
    Some((table, programs))
}

/// By the most that each costs in any arm.
fn dearest_first<'c, K: Eq + std::hash::Hash + 'c>(
    arms: impl Iterator<Item = &'c [(K, Estimate)]>,
) -> Vec<&'c K> {
    let all = arms.flatten();
    let sorted = all.sorted_by(|a, b| b.1.value.total_cmp(&a.1.value));
    sorted.map(|(key, _)| key).unique().collect()
}

fn cells<'c, K: PartialEq + 'c>(
    arms: impl Iterator<Item = &'c [(K, Estimate)]>,
    wanted: &K,
) -> Vec<String> {
    let cost = |costs: &[(K, Estimate)]| Some(costs.iter().find(|(key, _)| key == wanted)?.1);
    arms.map(cost).flat_map(numbers::cells).collect()
}
