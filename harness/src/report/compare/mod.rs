//! Before and after: separate results side by side, each against the first.

mod pair;

use std::collections::HashMap;

use anyhow::{Result, ensure};

use super::csv::{self, Row};
use super::document::{Block, Document};
use super::{Analysed, Format, Rendered, charts, profile, rates, setup, warnings};
use crate::model::{Facts, Key, Kind, Stat, Unit, param};
use crate::record::Record;
use pair::{Member, Pair};

/// One result.
struct Column<'a> {
    name: &'a str,
    record: &'a Record,
    cases: Vec<Analysed<'a>>,
}

impl Column<'_> {
    /// The setting by which the CSV tells this column from the others.
    fn tag(&self, prefix: &str) -> Facts {
        let kernel = Some(self.name.to_string());
        let is_kernel = self
            .cases
            .iter()
            .all(|case| case.params().get(param::KERNEL) == kernel);
        let kind = if is_kernel { "kernel" } else { "file" };
        let mut tag = Facts::default();
        tag.note(format!("{prefix}{kind}"), self.name);
        tag
    }
}

pub struct Comparison<'a> {
    /// At least two. The first is the baseline.
    columns: Vec<Column<'a>>,
    unit: Unit,
}

impl<'a> Comparison<'a> {
    pub fn new(results: &'a [(String, Record)]) -> Result<Self> {
        ensure!(
            results.len() > 1,
            "a comparison needs two results, or one that holds two kernels"
        );
        let (first, base) = &results[0];
        let unit = base.clock.unit;
        let mut columns = Vec::new();
        for (name, record) in results {
            let other_unit = record.clock.unit;
            ensure!(
                other_unit == unit,
                "{first} is in {unit} and {name} in {other_unit}: they can't be compared"
            );
            ensure!(
                record.kind == base.kind,
                "one of {first} and {name} is from `run` and the other from `tx`"
            );
            columns.push(Column {
                name,
                record,
                cases: Analysed::all(record),
            });
        }
        let comparison = Self { columns, unit };
        for column in &comparison.columns[1..] {
            let pairs = comparison.pairs_with(column);
            let has_figures = pairs.iter().any(|pair| !pair.changes().is_empty());
            ensure!(
                has_figures,
                "{first} and {} have no case and arm in common",
                column.name
            );
        }
        Ok(comparison)
    }

    /// Cases with equal settings. Failing any, and if there are equally many, those in the same
    /// place.
    fn pairs_with<'c>(&'c self, other: &'c Column) -> Vec<Pair<'c>> {
        let base = &self.columns[0];
        let pair = |before, after| Pair {
            before: Member {
                column: base,
                case: before,
            },
            after: Member {
                column: other,
                case: after,
            },
        };
        let by_settings: HashMap<Facts, &Analysed> = other
            .cases
            .iter()
            .map(|case| (settings(case), case))
            .collect();
        let mut pairs = Vec::new();
        for case in &base.cases {
            if let Some(counterpart) = by_settings.get(&settings(case)) {
                pairs.push(pair(case, counterpart));
            }
        }
        if pairs.is_empty() && base.cases.len() == other.cases.len() {
            for (before, after) in base.cases.iter().zip(&other.cases) {
                pairs.push(pair(before, after));
            }
        }
        pairs
    }

    fn pairs(&self) -> Vec<Pair<'_>> {
        self.columns[1..]
            .iter()
            .flat_map(|column| self.pairs_with(column))
            .collect()
    }

    /// The medians and rates that got significantly worse by more than `limit` percent.
    pub fn regressions(&self, limit: f64) -> Vec<String> {
        let mut found = Vec::new();
        for pair in self.pairs() {
            for change in pair.changes() {
                let Key { side, metric, stat } = change.key;
                let is_gated = stat == Stat::P50 || change.key == Key::throughput(self.unit);
                let percent = 100.0 * change.difference.value / change.before.value;
                let worse_by = if change.key.more_is_better() {
                    -percent
                } else {
                    percent
                };
                if is_gated && change.difference.is_significant() && worse_by > limit {
                    let name = pair.after.column.name;
                    let arm = change.label;
                    found.push(format!(
                        "{name}: {arm} {side} {metric} {stat} {percent:+.1}%"
                    ));
                }
            }
        }
        found
    }

    pub fn render(&self, format: Format) -> Result<Rendered> {
        let document = self.document(format == Format::Html)?;
        let text = match format {
            Format::Csv => csv::write(&self.rows())?,
            Format::Json => {
                let json = serde_json::json!({ "figures": self.rows() });
                serde_json::to_string_pretty(&json)? + "\n"
            }
            _ => {
                return Ok(Rendered::of(&document, format));
            }
        };
        Ok(Rendered {
            text,
            warnings: document.warnings(),
        })
    }

    fn rows(&self) -> Vec<Row> {
        let mut rows = Vec::new();
        for column in &self.columns {
            rows.extend(csv::rows(&column.cases, &column.tag("")));
        }
        for pair in self.pairs() {
            let mut params = pair.after.case.params().clone();
            params.merge(&pair.after.column.tag(""));
            params.merge(&pair.before.column.tag("versus-"));
            let params = csv::params(&params);
            for change in pair.changes() {
                let row = Row::new(
                    change.label,
                    &params,
                    change.key,
                    change.difference,
                    self.unit,
                );
                rows.push(row.versus(change.label));
            }
        }
        rows
    }

    fn document(&self, with_charts: bool) -> Result<Document> {
        let mut document = Document::new("hookbench: before and after");
        let pairs = self.pairs();
        for pair in &pairs {
            document.push(Block::Heading(setup::title(&settings(pair.before.case))));
            document.extend(pair.blocks());
            if with_charts {
                let clock = &pair.before.column.record.clock;
                document.extend(charts::of_arms(&pair.named_arms(), clock)?);
            }
        }
        for column in &self.columns {
            for case in &column.cases {
                let is_paired = pairs.iter().any(|pair| pair.holds(case));
                document.extend(of_one_case(column, case, is_paired, with_charts)?);
            }
        }
        let base = self.columns[0].record;
        let mut all = base.with_cases(Vec::new());
        for column in &self.columns {
            all.complete &= column.record.complete;
            all.add_warnings(column.record.warnings.clone());
        }
        document.extend(setup::blocks(&all, &setup::common_facts(base)));
        Ok(document)
    }
}

/// What there is to say about one side of a comparison alone, under a heading if there is any.
fn of_one_case(
    column: &Column,
    case: &Analysed,
    is_paired: bool,
    with_charts: bool,
) -> Result<Vec<Block>> {
    let title = format!("{}: {}", column.name, setup::title(&settings(case)));
    let mut blocks = Vec::new();
    if !is_paired {
        blocks.push(Block::Warning(format!(
            "{title} has no counterpart to compare with"
        )));
    }
    if column.record.kind == Kind::Tx {
        blocks.extend(rates::tx_tables(case));
    }
    for warning in warnings::of_case(case) {
        blocks.push(Block::Warning(format!("{}: {warning}", column.name)));
    }
    blocks.extend(setup::remarks(case.case));
    for arm in &case.case.arms {
        blocks.extend(profile::blocks(arm, with_charts)?);
    }
    if !blocks.is_empty() {
        blocks.insert(0, Block::Heading(title));
    }
    Ok(blocks)
}

/// What must be equal in two cases for one to be the other's counterpart.
fn settings(case: &Analysed) -> Facts {
    case.params().without(param::KERNEL)
}
