//! A comparison: a row for each case and arm, and a column for each version, result or kernel.

use itertools::Itertools;

use crate::document::{Block, MARGIN, Priority, Table};
use crate::names::{self, Names};
use crate::numbers::{self, or_missing, percent};
use crate::titles::titled_for;
use crate::words::figures;
use hookbench_analysis::{Comparison, ComparisonRow, Findings, RowSubject, Tier};

pub fn answer(findings: &Findings) -> Option<Block> {
    let Some(versions) = &findings.versions else {
        return primary(findings, findings.across.as_ref()?);
    };
    let unit = findings.unit();
    let title =
        format!("own time in {unit} with one clock read; round_p50 is each round's p50, averaged");
    let rows = versions.rows_in(Tier::Primary).collect_vec();
    table(findings, &title, &figures::before_and_after(), &rows)
}

/// A table for each figure of the sources that the answer doesn't show.
pub fn secondary(findings: &Findings) -> Vec<Block> {
    let across = findings.across.iter();
    let not_in_answer = across.clone().filter(|_| findings.versions.is_some());
    let mut blocks = Vec::from_iter(not_in_answer.flat_map(|of| primary(findings, of)));
    let rows = across
        .flat_map(|of| of.rows_in(Tier::Secondary))
        .collect_vec();
    for key in rows.iter().map(|row| row.key).unique() {
        let of_figure = rows.iter().copied().filter(|row| row.key == key);
        blocks.extend(of_sources(findings, &of_figure.collect_vec()));
    }
    blocks
}

fn primary(findings: &Findings, across: &Comparison) -> Option<Block> {
    let mut rows = across.rows_in(Tier::Primary).collect_vec();
    rows.retain(|row| {
        row.subject != RowSubject::Linearization || row.changes().any(|of| of.difference.differs())
    });
    of_sources(findings, &rows)
}

fn of_sources(findings: &Findings, rows: &[&ComparisonRow]) -> Option<Block> {
    let headings = match &findings.sources[..] {
        [first, _] if !first.is_kernel => figures::before_and_after().to_vec(),
        _ => names::of_sources(findings),
    };
    let title = figures::with_unit(rows.first()?.key, findings.unit());
    table(findings, &title, &headings, rows)
}

fn table(
    findings: &Findings,
    title: &str,
    headings: &[String],
    rows: &[&ComparisonRow],
) -> Option<Block> {
    let cells = rows.iter().flat_map(|row| row.cells.iter().flatten());
    let cases = cells.map(|cell| &findings.cases[cell.case]).collect_vec();
    let title = titled_for(rows.first()?.key, title, &cases);
    let names = Names::of(findings, rows.iter().map(|row| row.case));
    // The one arm of a sweep heads the column of names.
    let only_arm = rows
        .iter()
        .map(|row| row.subject.to_string())
        .all_equal_value();
    let only_arm = only_arm.ok().filter(|_| !names.name(0).is_empty());
    let has_stats = !rows.iter().map(|row| row.key.stat).all_equal();

    let mut table = Table::new(title, only_arm.as_deref().unwrap_or("arm"));
    for (column, heading) in headings.iter().enumerate() {
        let (group, name) = match headings.len() {
            2 => ("", heading.as_str()),
            _ => (heading.as_str(), ""),
        };
        table = table.group(group, [name, MARGIN]).priority(Priority::Low);
        table = table.with_margins(group, (column > 0).then_some("Change"));
    }
    table = table.columns(["copied"]);
    for (index, row) in rows.iter().enumerate() {
        let words = [
            Some(names.name(index)).filter(|name| !name.is_empty()),
            only_arm.is_none().then(|| row.subject.to_string()),
            has_stats.then(|| row.key.stat.to_string()),
        ];
        table.row(words.iter().flatten().join(" "), cells_of(row));
    }
    table.into_block()
}

fn cells_of(row: &ComparisonRow) -> Vec<String> {
    let (mut cells, mut copied) = (Vec::new(), Vec::new());
    for (column, cell) in row.cells.iter().map(Option::as_ref).enumerate() {
        cells.extend(numbers::cells(cell.map(|cell| cell.estimate)));
        if column > 0 {
            cells.extend(numbers::change_cells(cell.and_then(|cell| cell.change)));
        }
        copied.push(or_missing(cell.and_then(|cell| cell.copied).map(percent)));
    }
    if row.tier != Tier::Primary || row.changes().all(|of| of.in_copying().is_none()) {
        copied.clear();
    }
    cells.push(copied.join(" -> "));
    cells
}
