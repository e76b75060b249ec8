//! A comparison: a row for each case and arm, and a column for each version, result or kernel.

use itertools::Itertools;

use crate::analysis::{Comparison, Findings, Role, Row, Subject};
use crate::layout::document::{Block, Need, Table};
use crate::layout::names::{self, Names, titled_for};
use crate::layout::numbers::{self, or_missing, percent};
use crate::layout::words::figures;

const BEFORE_AND_AFTER: [&str; 2] = ["Before", "After"];

pub fn answer(findings: &Findings) -> Option<Block> {
    let Some(versions) = &findings.versions else {
        return headline(findings, findings.across.as_ref()?);
    };
    let title = format!(
        "own time in {} with one clock read; round_p50 is each round's p50, averaged",
        findings.unit()
    );
    let rows = versions.rows.iter();
    table(
        findings,
        title,
        &BEFORE_AND_AFTER.map(String::from),
        &rows.filter(|row| row.role == Role::Headline).collect_vec(),
    )
}

/// A table for each figure of the sources that the answer doesn't show.
pub fn further(findings: &Findings) -> Vec<Block> {
    let Some(across) = &findings.across else {
        return Vec::new();
    };
    let mut blocks = Vec::new();
    if findings.versions.is_some() {
        blocks.extend(headline(findings, across));
    }
    let further = || across.rows.iter().filter(|row| row.role == Role::Further);
    for key in further().map(|row| row.key).unique() {
        blocks.extend(of_sources(
            findings,
            &further().filter(|row| row.key == key).collect_vec(),
        ));
    }
    blocks
}

fn headline(findings: &Findings, across: &Comparison) -> Option<Block> {
    let has_changed = |row: &Row| row.changes().any(|change| change.difference.differs());
    let rows = across.rows.iter().filter(|row| row.role == Role::Headline);
    let shown = rows.filter(|row| row.subject != Subject::Linearization || has_changed(row));
    of_sources(findings, &shown.collect_vec())
}

fn of_sources(findings: &Findings, rows: &[&Row]) -> Option<Block> {
    let headings = match &findings.sources[..] {
        [first, _] if !first.is_kernel => BEFORE_AND_AFTER.map(String::from).to_vec(),
        _ => names::of_sources(findings),
    };
    let title = figures::with_unit(rows.first()?.key, findings.unit());
    table(findings, title, &headings, rows)
}

fn table(findings: &Findings, title: String, headings: &[String], rows: &[&Row]) -> Option<Block> {
    let cases = rows
        .iter()
        .map(|row| &findings.cases[row.case])
        .collect_vec();
    let subjects = || rows.iter().map(|row| figures::subject(&row.subject));
    let names = Names::of(findings, &cases);
    // The one arm of a sweep heads the column of names.
    let only_arm = subjects()
        .all_equal_value()
        .ok()
        .filter(|_| !names.name(0).is_empty());
    let has_stats = !rows.iter().map(|row| row.key.stat).all_equal();
    let all_cases = rows.iter().flat_map(|row| row.cells.iter().flatten());
    let title = titled_for(
        rows.first()?.key,
        title,
        all_cases.map(|cell| &findings.cases[cell.case]),
    );

    let mut table = Table::new(title, only_arm.as_deref().unwrap_or("arm"));
    for (column, heading) in headings.iter().enumerate() {
        let changes = if column == 0 {
            &[][..]
        } else {
            &["Change", "+/-"]
        };
        table = if headings.len() == 2 {
            table
                .columns([heading, "+/-"])
                .needed(Need::Least)
                .columns(changes)
        } else {
            let figures = table
                .grouped_columns(heading, ["", "+/-"])
                .needed(Need::Least);
            figures.grouped_columns(heading, changes)
        };
    }
    table = table.columns(["copied"]);

    for (index, (row, subject)) in rows.iter().zip(subjects()).enumerate() {
        let words = [
            Some(names.name(index)).filter(|name| !name.is_empty()),
            only_arm.is_none().then_some(subject),
            has_stats.then(|| row.key.stat.to_string()),
        ];
        table.row(words.into_iter().flatten().join(" "), cells(row));
    }
    table.into_block()
}

fn cells(row: &Row) -> Vec<String> {
    let mut cells = Vec::new();
    for (column, cell) in row.cells.iter().enumerate() {
        cells.extend(numbers::cells(cell.as_ref().map(|cell| cell.estimate)));
        if column > 0 {
            cells.extend(numbers::change_cells(
                cell.as_ref().and_then(|cell| cell.change),
            ));
        }
    }
    let has_changed =
        row.role == Role::Headline && row.changes().any(|change| change.in_copying().is_some());
    let shares = row
        .cells
        .iter()
        .map(|cell| or_missing(cell.as_ref().and_then(|cell| cell.copied).map(percent)));
    cells.push(if has_changed {
        shares.collect_vec().join(" -> ")
    } else {
        String::new()
    });
    cells
}
