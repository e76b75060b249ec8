//! The difference between two costs, as a table whose rows add up to it.

use super::words;
use crate::analysis::{Breakdown, Contrast, Findings, Item, Part};
use crate::layout::document::{Block, Table};
use crate::layout::names::titled;
use crate::layout::numbers::{self, number, or_missing};

/// What a table is broken down by, and what its rows add up to.
struct Headings {
    item: &'static str,
    whole: &'static str,
}

pub fn by_function(findings: &Findings, contrast: &Contrast, most: usize) -> Option<Block> {
    let headings = Headings {
        item: "function",
        whole: "whole cost",
    };
    let name = |item: &Item<String>| item.name.clone();
    table(
        findings,
        contrast,
        &contrast.functions,
        headings,
        name,
        most,
    )
}

pub fn by_line(findings: &Findings, contrast: &Contrast, most: usize) -> Option<Block> {
    let headings = Headings {
        item: "line",
        whole: "whole program",
    };
    let name = |item: &Item<Part>| match (&item.name, item.costs) {
        (Part::Line(_), [_, None]) => format!("was {}", words::part(&item.name)),
        _ => words::part(&item.name),
    };
    table(
        findings,
        contrast,
        contrast.parts.as_ref()?,
        headings,
        name,
        most,
    )
}

/// A sentence takes its place where no item is shown to differ.
fn table<T>(
    findings: &Findings,
    contrast: &Contrast,
    breakdown: &Breakdown<T>,
    Headings { item, whole }: Headings,
    name: impl Fn(&Item<T>) -> String,
    most: usize,
) -> Option<Block> {
    let Contrast { before, after, .. } = contrast;
    let (arm, sides) = words::sides(findings, contrast);
    let unit = words::per_packet(
        findings,
        findings.profiles.costs_of(after.case, &after.label)?,
    );
    let subject = arm.map_or(String::new(), |arm| format!(" under {arm}"));
    let subject = subject + &words::for_case(findings, after.case);
    let (top, rest) = breakdown.top(most);
    if top.is_empty() {
        let margins = breakdown
            .items
            .iter()
            .map(|of| of.difference.estimate.margin);
        let widest = margins.collect::<Option<Vec<f64>>>();
        let limit = match widest.and_then(|all| all.into_iter().reduce(f64::max)) {
            Some(widest) => format!(
                "The widest margin is {} {unit}, which a longer --duration narrows",
                numbers::bound(widest)
            ),
            None => "There were too few rounds for margins".into(),
        };
        let [before, after] = sides;
        return Some(Block::Paragraph(format!(
            "No {item} is shown to differ between {before} and {after}{subject}. {limit}."
        )));
    }

    let title = format!("{unit} by {item}{subject}");
    let cases = [before, after].map(|side| &findings.cases[side.case]);
    let mut table = Table::new(titled(title, cases), item)
        .columns(sides)
        .columns(["Change", "+/-"]);
    for found in top {
        table.row(name(found), cells(found));
    }
    table.row("all the rest", cells(rest));
    table.row(whole, cells(&breakdown.whole));
    table.into_block()
}

/// A difference that is within its margin is written too, so that the column adds up.
fn cells<T>(item: &Item<T>) -> Vec<String> {
    let estimate = item.difference.estimate;
    let sign = if estimate.value > 0.0 { "+" } else { "" };
    let mut cells = Vec::from(item.costs.map(|cost| or_missing(cost.map(number))));
    cells.push(format!("{sign}{}", number(estimate.value)));
    cells.push(numbers::margin(Some(estimate)));
    cells
}
