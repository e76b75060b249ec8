//! Before and after: separate results side by side, each against the first.

mod pair;

use anyhow::{Result, ensure};

use super::csv::{self, Row};
use super::document::{Block, Document};
use super::{Analysed, Format, Rendered, charts, mail, profile, rates, setup, warnings};
use crate::model::{Facts, Key, Kind, Stat, Unit, param};
use crate::record::Record;
use crate::stats::{Estimate, is_same_distance};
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
    /// How many figures it tests.
    tested: usize,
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
        let mut comparison = Self {
            columns,
            unit,
            tested: 1,
        };
        let mut tested = 0;
        for column in &comparison.columns[1..] {
            let pairs = comparison.pairs_with(column);
            let figures: usize = pairs.iter().map(|pair| pair.tabulated().len()).sum();
            let is_remote = column.cases.iter().any(|case| case.distance.is_some());
            let at_one_distance = if is_remote {
                ", at one distance between the CPUs"
            } else {
                ""
            };
            ensure!(
                figures > 0,
                "{first} and {} have no case and arm in common{at_one_distance}",
                column.name
            );
            tested += figures;
        }
        comparison.tested = tested;
        Ok(comparison)
    }

    /// Cases with equal settings. Failing any, and if there are equally many, those in the same
    /// place. Cases whose CPUs were at different distances are never paired.
    fn pairs_with<'c>(&'c self, other: &'c Column) -> Vec<Pair<'c>> {
        let base = &self.columns[0];
        let mut matched = Vec::new();
        for before in &base.cases {
            let wanted = settings(before);
            let is_alike =
                |after: &&Analysed| are_equally_far(before, after) && settings(after) == wanted;
            matched.extend(
                other
                    .cases
                    .iter()
                    .find(is_alike)
                    .map(|after| (before, after)),
            );
        }
        if matched.is_empty() && base.cases.len() == other.cases.len() {
            matched.extend(base.cases.iter().zip(&other.cases));
            matched.retain(|(before, after)| are_equally_far(before, after));
        }
        let pair = |(before, after)| Pair {
            before: Member {
                column: base,
                case: before,
            },
            after: Member {
                column: other,
                case: after,
            },
            tested: self.tested,
        };
        matched.into_iter().map(pair).collect()
    }

    fn pairs(&self) -> Vec<Pair<'_>> {
        self.columns[1..]
            .iter()
            .flat_map(|column| self.pairs_with(column))
            .collect()
    }

    /// The medians, rates and costs whose whole interval is worse by more than `limit` percent.
    pub fn regressions(&self, limit: f64) -> Vec<String> {
        let mut found = Vec::new();
        for pair in self.pairs() {
            for change in pair.tabulated() {
                let Key { side, metric, stat } = change.key;
                let Some(Estimate {
                    value,
                    margin: Some(margin),
                }) = change.difference.in_percent()
                else {
                    continue;
                };
                let worse_by = if change.key.more_is_better() {
                    -value
                } else {
                    value
                };
                let is_tail = stat != Stat::P50 && stat.fraction_beyond().is_some();
                if !is_tail && worse_by - margin > limit {
                    found.push(format!(
                        "{}: {} {side} {metric} {stat} {value:+.1}% +/- {margin:.1}%, in {}",
                        pair.after.column.name,
                        change.label,
                        setup::title(&settings(pair.after.case))
                    ));
                }
            }
        }
        found
    }

    pub fn render(&self, format: Format) -> Result<Rendered> {
        let mut document = self.document(format == Format::Html)?;
        let text = match format {
            Format::Csv => csv::write(&self.rows())?,
            Format::Json => {
                let json = serde_json::json!({ "figures": self.rows() });
                serde_json::to_string_pretty(&json)? + "\n"
            }
            Format::Mail => return Ok(Rendered::of(&self.mail(&document), format)),
            _ => {
                document.mail = Some(self.mail(&document).into());
                return Ok(Rendered::of(&document, format));
            }
        };
        Ok(Rendered {
            text,
            warnings: document.warnings(),
        })
    }

    /// What changed in each pair.
    fn conclusions(&self) -> Block {
        let names = setup::short_names(&self.columns[0].cases);
        let mut sentences = Vec::new();
        for pair in self.pairs() {
            let mut subject = format!(
                "From {} to {}",
                pair.before.column.name, pair.after.column.name
            );
            for (case, name) in pair.before.column.cases.iter().zip(&names) {
                if pair.holds(case) && !name.is_empty() {
                    subject += &format!(" for {name}");
                }
            }
            sentences.push(format!("{subject}, {}.", pair.conclusion()));
        }
        Block::Advice(sentences.join(" "))
    }

    /// Each pair's first table, with the warnings of the whole document.
    fn mail(&self, whole: &Document) -> Document {
        let mut document = Document::new(&whole.title);
        document.push(self.conclusions());
        let pairs = self.pairs();
        for pair in &pairs {
            if pairs.len() > 1 {
                let title = setup::title(&settings(pair.after.case));
                document.push(Block::Paragraph(format!(
                    "{}: {title}",
                    pair.after.column.name
                )));
            }
            document.extend(pair.tables().into_iter().next());
        }
        document.extend(whole.warnings().into_iter().map(Block::Warning));
        document.push(mail::colophon(
            self.columns[0].record,
            &self.columns[0].cases,
        ));
        document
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
                    change.difference.estimate,
                    self.unit,
                );
                rows.push(row.versus(change.label));
            }
        }
        rows
    }

    fn document(&self, with_charts: bool) -> Result<Document> {
        let mut document = Document::new("hookbench: before and after");
        document.push(self.conclusions());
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
            for warning in warnings::of_cases(&column.cases) {
                document.push(Block::Warning(format!("{}: {warning}", column.name)));
            }
        }
        let base = self.columns[0].record;
        let mut all = base.with_cases(Vec::new());
        for column in &self.columns {
            all.complete &= column.record.complete;
            all.add_warnings(column.record.warnings.clone());
        }
        document.extend(setup::warnings(&all).into_iter().map(Block::Warning));
        document.extend(setup::blocks(&all, &setup::common_facts(base)));
        document.gather_warnings();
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
    blocks.extend(setup::remarks(case));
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
    case.params()
        .without(param::KERNEL)
        .without(param::DISTANCE)
}

fn are_equally_far(a: &Analysed, b: &Analysed) -> bool {
    match (a.distance, b.distance) {
        (Some(a), Some(b)) => is_same_distance(a.value, b.value),
        _ => true,
    }
}
