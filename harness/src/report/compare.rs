//! Before and after: separate results side by side, each against the first.

use anyhow::{Result, ensure};

use super::csv::{self, Row};
use super::document::{Block, Document, Table};
use super::{Analysed, Format, Rendered, charts, doubts, numbers, profile, rates, setup};
use crate::record::{Facts, Kind, Record, Side, Unit};
use crate::stats::unpaired::{self, Runs};
use crate::stats::{Estimate, Key, Summary};

struct Column<'a> {
    name: &'a str,
    record: &'a Record,
    cases: Vec<Analysed<'a>>,
}

/// A case of the first column and its counterpart in another.
#[derive(Clone, Copy)]
struct Pair<'c> {
    columns: [&'c Column<'c>; 2],
    cases: [&'c Analysed<'c>; 2],
}

/// One figure of one arm, in both.
struct Change<'c> {
    arm: &'c str,
    key: Key,
    before: Estimate,
    after: Estimate,
    difference: Estimate,
}

pub struct Comparison<'a> {
    columns: Vec<Column<'a>>,
    unit: Unit,
}

impl<'a> Comparison<'a> {
    pub fn new(results: &'a [(String, Record)]) -> Result<Self> {
        ensure!(results.len() > 1, "a comparison needs two results, or one that holds two kernels");
        let (first, base) = &results[0];
        for (name, record) in results {
            let units = [base, record].map(|record| record.clock.unit.name());
            ensure!(
                units[0] == units[1],
                "{first} is in {} and {name} in {}: they can't be compared",
                units[0],
                units[1]
            );
            ensure!(
                base.kind == record.kind,
                "one of {first} and {name} is from `run` and the other from `tx`"
            );
        }
        let columns = results.iter().map(|(name, record)| Column {
            name,
            record,
            cases: Analysed::all(record),
        });
        let comparison = Self { columns: columns.collect(), unit: base.clock.unit };
        for column in &comparison.columns[1..] {
            let has_figures =
                comparison.pairs_with(column).iter().any(|pair| !pair.changes().is_empty());
            ensure!(has_figures, "{first} and {} have no case and arm in common", column.name);
        }
        Ok(comparison)
    }

    /// Cases with equal settings; failing any, those in the same place.
    fn pairs_with<'c>(&'c self, other: &'c Column) -> Vec<Pair<'c>> {
        let base = &self.columns[0];
        let pair = |before, after| Pair { columns: [base, other], cases: [before, after] };
        let index: std::collections::HashMap<Facts, &Analysed> =
            other.cases.iter().map(|case| (settings(case), case)).collect();
        let equal: Vec<Pair> = base
            .cases
            .iter()
            .filter_map(|case| Some(pair(case, *index.get(&settings(case))?)))
            .collect();
        if equal.len() == base.cases.len()
            || base.cases.len() != other.cases.len()
            || !equal.is_empty()
        {
            return equal;
        }
        base.cases.iter().zip(&other.cases).map(|(before, after)| pair(before, after)).collect()
    }

    fn pairs(&self) -> Vec<Pair<'_>> {
        self.columns[1..].iter().flat_map(|column| self.pairs_with(column)).collect()
    }

    /// The medians and rates that got significantly worse by more than `percent`.
    pub fn regressions(&self, percent: f64) -> Vec<String> {
        let mut found = Vec::new();
        for pair in self.pairs() {
            for change in pair
                .changes()
                .iter()
                .filter(|c| c.key.stat == "p50" || c.key == rates::throughput_key(self.unit))
            {
                let signed = 100.0 * change.difference.value / change.before.value;
                let worse = if change.key == Key::PPS { -signed } else { signed };
                if change.difference.is_significant() && worse > percent {
                    let Key { side, metric, stat } = change.key;
                    found.push(format!(
                        "{}: {} {} {metric} {stat} {signed:+.1}%",
                        pair.columns[1].name,
                        change.arm,
                        side.name()
                    ));
                }
            }
        }
        found
    }

    pub fn render(&self, format: Format) -> Result<Rendered> {
        let text = match format {
            Format::Csv => csv::write(self.rows())?,
            Format::Json => {
                serde_json::to_string_pretty(&serde_json::json!({ "figures": self.rows() }))? + "\n"
            }
            _ => return super::rendered(format, |with_charts| self.document(with_charts)),
        };
        Ok(Rendered { text, warnings: self.document(false)?.warnings() })
    }

    fn rows(&self) -> Vec<Row> {
        let tag = |column: &Column, prefix: &str| {
            let is_kernel =
                column.cases.iter().all(|case| case.case.param("kernel") == column.name);
            (
                format!("{prefix}{}", if is_kernel { "kernel" } else { "file" }),
                column.name.to_string(),
            )
        };
        let mut rows: Vec<Row> = self
            .columns
            .iter()
            .flat_map(|c| csv::rows(&c.cases, self.unit, Some(tag(c, ""))))
            .collect();
        for pair in self.pairs() {
            let tags = [tag(pair.columns[1], ""), tag(pair.columns[0], "versus-")];
            let params =
                csv::params(&pair.cases[1].case.params.clone().into_iter().chain(tags).collect());
            rows.extend(
                pair.changes()
                    .iter()
                    .map(|c| Row::new([c.arm, c.arm], &params, c.key, c.difference, self.unit)),
            );
        }
        rows
    }

    fn document(&self, with_charts: bool) -> Result<Document> {
        let mut document = Document::new("hookbench: before and after");
        let pairs = self.pairs();
        for pair in &pairs {
            document.push(Block::Heading(setup::title(&settings(pair.cases[0]))));
            document.extend(pair.blocks(self.unit));
            if with_charts {
                let arms = pair.cases.iter().zip(["before", "after"]).flat_map(|(case, when)| {
                    case.arms
                        .iter()
                        .map(move |summary| (format!("{}, {when}", summary.arm.label), summary))
                });
                document.extend(charts::of_arms(
                    &arms.collect::<Vec<_>>(),
                    &pair.columns[0].record.clock,
                )?);
            }
        }
        for column in &self.columns {
            for case in &column.cases {
                let title = format!("{}: {}", column.name, setup::title(&settings(case)));
                let mut own = Vec::new();
                if !pairs
                    .iter()
                    .any(|pair| pair.cases.iter().any(|paired| std::ptr::eq(*paired, case)))
                {
                    own.push(Block::Warning(format!("{title} has no counterpart to compare with")));
                }
                if column.record.kind == Kind::Tx {
                    own.extend(rates::tx_tables(case, self.unit));
                }
                own.extend(
                    doubts::warnings(case)
                        .into_iter()
                        .map(|warning| Block::Warning(format!("{}: {warning}", column.name))),
                );
                own.extend(setup::remarks(case.case));
                for arm in &case.case.arms {
                    own.extend(profile::blocks(arm, with_charts)?);
                }
                document.extend(
                    (!own.is_empty()).then_some(Block::Heading(title)).into_iter().chain(own),
                );
            }
        }
        let base = self.columns[0].record;
        let mut all = Record { cases: Vec::new(), warnings: Vec::new(), ..base.clone() };
        all.complete = self.columns.iter().all(|column| column.record.complete);
        self.columns.iter().for_each(|column| all.add_warnings(column.record.warnings.clone()));
        document.extend(setup::blocks(&all, &setup::common_facts(base)));
        Ok(document)
    }
}

fn settings(case: &Analysed) -> Facts {
    case.case.params.clone().into_iter().filter(|(name, _)| name != "kernel").collect()
}

impl<'c> Pair<'c> {
    fn changes(&self) -> Vec<Change<'c>> {
        let [before, after] = self.cases;
        let runs = |case: &'c Analysed, summary: &'c Summary, key| {
            Some(Runs { rounds: summary.rounds(key)?, lengths: &case.case.runs })
        };
        let change = |old: &'c Summary, key: Key| {
            let (old_runs, new_runs) =
                (runs(before, old, key)?, runs(after, after.arm(&old.arm.label)?, key)?);
            let difference = unpaired::difference(new_runs, old_runs)?;
            Some(Change {
                arm: &old.arm.label,
                key,
                before: old_runs.estimate()?,
                after: new_runs.estimate()?,
                difference,
            })
        };
        before
            .arms
            .iter()
            .flat_map(|old| old.figures.iter().filter_map(move |(key, _)| change(old, *key)))
            .collect()
    }

    fn blocks(&self, unit: Unit) -> Vec<Block> {
        let (changes, [before, after]) = (self.changes(), self.columns.map(|column| column.name));
        let throughput = rates::throughput_key(unit);
        let headline = if changes.iter().any(|change| change.key == Key::ENTRY) {
            Key::ENTRY
        } else {
            throughput
        };
        let latencies = Side::BOTH.into_iter().flat_map(|side| {
            let figures = [
                ("entry", "p50"),
                ("entry", "p99"),
                ("total", "p50"),
                ("rtt", "p50"),
                ("rtt", "p99"),
                ("oneway", "p50"),
                ("oneway", "p99"),
            ];
            figures.map(|(metric, stat)| Key { side, metric, stat })
        });
        let mut blocks = vec![Block::Facts(vec![
            ("Before".into(), before.into()),
            ("After".into(), after.into()),
        ])];
        for key in [headline]
            .into_iter()
            .chain(latencies.chain([throughput]).filter(|key| *key != headline))
        {
            let mut table = Table::new(describe(key, unit), "arm")
                .columns("", &["Before", "+/-", "After", "+/-", "Change", "+/-"]);
            for Change { arm, before, after, difference, .. } in
                changes.iter().filter(|change| change.key == key)
            {
                let values = [before, after].map(|&estimate| {
                    [numbers::value(Some(estimate)), numbers::margin(Some(estimate))]
                });
                table.row(
                    *arm,
                    values
                        .into_iter()
                        .flatten()
                        .chain(numbers::change(Some(*difference), Some(before.value))),
                );
            }
            blocks.extend(table.into_block());
        }
        let moved = changes
            .iter()
            .filter(|change| change.key == headline && change.difference.is_significant());
        let moved: Vec<String> = moved
            .map(|c| {
                format!(
                    "{} {}",
                    c.arm,
                    numbers::change(Some(c.difference), Some(c.before.value))[0]
                )
            })
            .collect();
        let moved = if moved.is_empty() {
            "no arm shows a difference (~)".into()
        } else {
            moved.join(", ")
        };
        blocks.push(Block::Advice(format!(
            "From {before} to {after}, {}: {moved}.",
            describe(headline, unit)
        )));
        blocks.push(Block::Paragraph(self.method()));
        blocks.extend(self.differences().into_iter().map(Block::Warning));
        blocks
    }

    fn method(&self) -> String {
        let runs = self.cases.map(|case| case.case.run_lengths().len());
        let rounds = self.cases.map(|case| case.case.rounds());
        let basis = match runs.iter().all(|&runs| runs >= Runs::ENOUGH) {
            true => "the spread between runs",
            false => {
                "the drift within a run, which may be less than that between runs; three runs a side settle it"
            }
        };
        format!(
            "Unpaired, n={}+{} runs of {}+{} rounds in all. The intervals come from {basis}.",
            runs[0], runs[1], rounds[0], rounds[1]
        )
    }

    /// Each setting, machine fact and arm in which the two differ.
    fn differences(&self) -> Vec<String> {
        let [before, after] = [0, 1].map(|at| {
            let (case, record) = (self.cases[at], self.columns[at].record);
            let mut all = record.environment.clone();
            all.extend(
                case.case
                    .facts
                    .clone()
                    .into_iter()
                    .chain(settings(case))
                    .chain([("tool".into(), record.tool.clone())]),
            );
            for arm in &case.case.arms {
                all.insert(
                    format!("arm {}", arm.label),
                    arm.method.as_ref().map_or("measured".into(), crate::arm::name_of),
                );
            }
            all
        });
        let names: std::collections::BTreeSet<&String> =
            before.keys().chain(after.keys()).collect();
        let shown = |facts: &Facts, name: &String| {
            facts.get(name).map_or("absent", String::as_str).to_string()
        };
        let differing = names.into_iter().filter(|name| before.get(*name) != after.get(*name));
        differing
            .map(|name| {
                format!(
                    "{name} differs: {} before, {} after",
                    shown(&before, name),
                    shown(&after, name)
                )
            })
            .collect()
    }
}

fn describe(key: Key, unit: Unit) -> String {
    match key {
        Key::PPS => "packets per second".into(),
        Key::PER_PACKET => format!("{} per packet", unit.name()),
        Key { side, metric, stat } => format!("{} {metric} {stat} in {}", side.name(), unit.name()),
    }
}
