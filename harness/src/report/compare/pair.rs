//! A case of the first result, and its counterpart in another.

use std::collections::BTreeSet;

use super::{Column, settings};
use crate::model::{Facts, Key, Label, Metric, Side, Stat, Unit};
use crate::report::Analysed;
use crate::report::document::{Block, Table};
use crate::report::numbers::{self, Change};
use crate::stats::unpaired::{self, Runs};
use crate::stats::{Estimate, Summary};

/// The figures that get a table, on either side, where the results have them.
const TABULATED: [(Metric, Stat); 7] = [
    (Metric::Entry, Stat::P50),
    (Metric::Entry, Stat::P99),
    (Metric::Total, Stat::P50),
    (Metric::Rtt, Stat::P50),
    (Metric::Rtt, Stat::P99),
    (Metric::Oneway, Stat::P50),
    (Metric::Oneway, Stat::P99),
];

#[derive(Clone, Copy)]
pub(super) struct Member<'c> {
    pub column: &'c Column<'c>,
    pub case: &'c Analysed<'c>,
}

#[derive(Clone, Copy)]
pub(super) struct Pair<'c> {
    pub before: Member<'c>,
    pub after: Member<'c>,
}

/// One figure of one arm, in both.
pub(super) struct FigureChange<'c> {
    pub label: &'c Label,
    pub key: Key,
    pub before: Estimate,
    pub after: Estimate,
    pub difference: Estimate,
}

impl FigureChange<'_> {
    fn relative(&self) -> Option<Change> {
        Change::new(self.difference, self.before.value)
    }
}

impl<'c> Member<'c> {
    fn runs(&self, label: &Label, key: Key) -> Option<Runs<'c>> {
        let rounds = self.case.labelled(label)?.rounds(key)?;
        Some(Runs {
            rounds,
            lengths: &self.case.case.runs,
        })
    }

    /// Every setting, machine fact and arm.
    fn conditions(&self) -> Facts {
        let record = self.column.record;
        let mut all = record.environment.clone();
        all.merge(&self.case.case.facts);
        all.merge(&settings(self.case));
        all.note("tool", &record.tool);
        for arm in &self.case.case.arms {
            let how = arm.method.map_or("measured", <&str>::from);
            all.note(format!("arm {}", arm.label), how);
        }
        all
    }
}

impl<'c> Pair<'c> {
    pub fn holds(&self, case: &Analysed) -> bool {
        std::ptr::eq(self.before.case, case) || std::ptr::eq(self.after.case, case)
    }

    /// The arms of both, each with its name for a legend.
    pub fn named_arms(&self) -> Vec<(String, &'c Summary<'c>)> {
        let mut arms = Vec::new();
        for (member, when) in [(self.before, "before"), (self.after, "after")] {
            for summary in &member.case.arms {
                arms.push((format!("{}, {when}", summary.label()), summary));
            }
        }
        arms
    }

    pub fn changes(&self) -> Vec<FigureChange<'c>> {
        let mut changes = Vec::new();
        for summary in &self.before.case.arms {
            changes.extend(
                summary
                    .keys()
                    .filter_map(|key| self.change(summary.label(), key)),
            );
        }
        changes
    }

    fn change(&self, label: &'c Label, key: Key) -> Option<FigureChange<'c>> {
        let before = self.before.runs(label, key)?;
        let after = self.after.runs(label, key)?;
        Some(FigureChange {
            label,
            key,
            before: before.estimate()?,
            after: after.estimate()?,
            difference: unpaired::difference(after, before)?,
        })
    }

    pub fn blocks(&self) -> Vec<Block> {
        let unit = self.before.case.unit;
        let changes = self.changes();
        let has_entry = changes.iter().any(|change| change.key == Key::ENTRY);
        let headline = if has_entry {
            Key::ENTRY
        } else {
            Key::throughput(unit)
        };
        let mut keys = Vec::new();
        for side in Side::BOTH {
            keys.extend(TABULATED.map(|(metric, stat)| Key { side, metric, stat }));
        }
        keys.push(Key::throughput(unit));
        keys.sort_by_key(|key| *key != headline);

        let mut blocks = vec![Block::Facts(vec![
            ("Before".into(), self.before.column.name.into()),
            ("After".into(), self.after.column.name.into()),
        ])];
        blocks.extend(
            keys.into_iter()
                .filter_map(|key| table(&changes, key, unit)),
        );
        blocks.push(Block::Advice(self.conclusion(&changes, headline)));
        blocks.push(Block::Paragraph(self.method()));
        blocks.extend(self.differences().into_iter().map(Block::Warning));
        blocks
    }

    fn conclusion(&self, changes: &[FigureChange], headline: Key) -> String {
        let mut moved = Vec::new();
        for change in changes {
            if change.key == headline && change.difference.is_significant() {
                let [percent, _] = Change::cells(change.relative());
                moved.push(format!("{} {percent}", change.label));
            }
        }
        if moved.is_empty() {
            moved.push("no arm shows a difference (~)".into());
        }
        format!(
            "From {} to {}, {}: {}.",
            self.before.column.name,
            self.after.column.name,
            describe(headline, self.before.case.unit),
            moved.join(", ")
        )
    }

    fn method(&self) -> String {
        let before = self.before.case.case;
        let after = self.after.case.case;
        let runs_before = before.run_lengths().len();
        let runs_after = after.run_lengths().len();
        let basis = if runs_before.min(runs_after) >= Runs::ENOUGH {
            "the spread between runs"
        } else {
            "the drift within a run, which may be less than that between runs; three runs a side \
             settle it"
        };
        format!(
            "Unpaired, n={runs_before}+{runs_after} runs of {}+{} rounds in all. The intervals \
             come from {basis}.",
            before.rounds(),
            after.rounds()
        )
    }

    /// Each condition in which the two differ.
    fn differences(&self) -> Vec<String> {
        let before = self.before.conditions();
        let after = self.after.conditions();
        let names: BTreeSet<&str> = before
            .iter()
            .chain(after.iter())
            .map(|(name, _)| name)
            .collect();
        let mut differences = Vec::new();
        for name in names {
            if before.text(name) != after.text(name) {
                differences.push(format!(
                    "{name} differs: {} before, {} after",
                    before.text(name).unwrap_or("absent"),
                    after.text(name).unwrap_or("absent")
                ));
            }
        }
        differences
    }
}

fn table(changes: &[FigureChange], key: Key, unit: Unit) -> Option<Block> {
    let mut table = Table::new(describe(key, unit), "arm")
        .columns(["Before", "+/-", "After", "+/-", "Change", "+/-"]);
    for change in changes.iter().filter(|change| change.key == key) {
        let mut cells = Vec::new();
        for estimate in [Some(change.before), Some(change.after)] {
            cells.extend([numbers::value(estimate), numbers::margin(estimate)]);
        }
        cells.extend(Change::cells(change.relative()));
        table.row(change.label, cells);
    }
    table.into_block()
}

fn describe(key: Key, unit: Unit) -> String {
    match key {
        Key::PPS => "packets per second".into(),
        Key::PER_PACKET => format!("{unit} per packet"),
        Key { side, metric, stat } => format!("{side} {metric} {stat} in {unit}"),
    }
}
