//! The difference between two costs, as a table whose rows add up to it.

use super::words;
use crate::document::{Block, Table};
use crate::numbers::{self, number, or_missing};
use crate::titles::titled;
use hookbench_analysis::Findings;
use hookbench_analysis::profile::{Breakdown, DiffItem, ProfileDiff};
use hookbench_record::Code;

pub fn by_function(findings: &Findings, diff: &ProfileDiff, rows: usize) -> Option<Block> {
    let (headings, name) = (["function", "whole cost"], |name: &String, _| name.clone());
    table(findings, diff, &diff.functions, headings, name, rows)
}

pub fn by_line(findings: &Findings, diff: &ProfileDiff, rows: usize) -> Option<Block> {
    let name = |code: &Code, item: DiffItem| match (code, item.costs) {
        (Code::Line(_), [_, None]) => format!("was {}", words::code(code)),
        _ => words::code(code),
    };
    let headings = ["line", "whole program"];
    table(findings, diff, diff.lines.as_ref()?, headings, name, rows)
}

/// The headings name an item, and what all add up to. A sentence stands in where no item differs.
fn table<T>(
    findings: &Findings,
    diff: &ProfileDiff,
    breakdown: &Breakdown<T>,
    [item, whole]: [&str; 2],
    name: impl Fn(&T, DiffItem) -> String,
    rows: usize,
) -> Option<Block> {
    let ([before, after], subject) = words::sides(findings, diff);
    let unit = words::per_packet(findings, &diff.after);
    let (top, rest) = breakdown.top(rows);
    if top.is_empty() {
        let margins = breakdown
            .items
            .iter()
            .map(|of| of.1.difference.estimate.margin);
        let widest = margins.reduce(|a, b| Some(a?.max(b?))).flatten();
        let limit = match widest.map(numbers::bound) {
            Some(widest) => {
                &format!("The widest margin is {widest} {unit}, which a longer --duration narrows")
            }
            None => "There were too few rounds for margins",
        };
        let text = format!("No {item} is shown to differ between {before} and {after}{subject}.");
        return Some(Block::Paragraph(format!("{text} {limit}.")));
    }
    let cases = [&diff.before, &diff.after].map(|side| &findings.cases[side.case]);
    let table = Table::new(titled(&format!("{unit} by {item}{subject}"), cases), item);
    let mut table = table.columns([before, after]).with_margins("", ["Change"]);
    for (key, item) in top {
        table.row(name(key, *item), cells(*item));
    }
    table.row("all the rest", cells(rest));
    table.row(whole, cells(breakdown.whole));
    table.into_block()
}

/// A difference that is within its margin is written too, so that the column adds up.
fn cells(item: DiffItem) -> [String; 4] {
    let estimate = item.difference.estimate;
    let sign = if estimate.value > 0.0 { "+" } else { "" };
    let [before, after] = item.costs.map(|cost| or_missing(cost.map(number)));
    let [change, margin] = numbers::cells(Some(estimate));
    [before, after, format!("{sign}{change}"), margin]
}
