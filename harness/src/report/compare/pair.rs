//! A case of the first result, and its counterpart in another.

use super::Column;
use crate::model::{self, Facts, Key, Label, Metric, Side, Stat, Unit};
use crate::report::Analysed;
use crate::report::charts::Drawn;
use crate::report::document::{Block, Table};
use crate::report::numbers;
use crate::stats::{Answer, Basis, Difference, Estimate, Uncertainty};

/// A histogram's buckets move a figure by up to 0.4%, so no smaller change is claimed.
const RESOLUTION: f64 = 0.005;

/// The figures that get a table, on either side, where the results have them.
const TABULATED: [(Metric, Stat); 8] = [
    (Metric::Entry, Stat::P50),
    (Metric::Entry, Stat::P99),
    (Metric::Total, Stat::P50),
    (Metric::Own, Stat::P50),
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
    /// How many figures the whole comparison tests. Their intervals hold together.
    pub tested: usize,
}

/// One figure of one arm, in both.
pub(super) struct FigureChange<'c> {
    pub label: &'c Label,
    pub key: Key,
    pub before: Estimate,
    pub after: Estimate,
    pub difference: Difference,
}

impl Member<'_> {
    fn conditions(&self) -> Facts {
        self.column.record.conditions_of(self.case.case)
    }
}

impl<'c> Pair<'c> {
    pub fn holds(&self, case: &Analysed) -> bool {
        std::ptr::eq(self.before.case, case) || std::ptr::eq(self.after.case, case)
    }

    /// The arms of both, each with its name for a legend.
    pub fn named_arms(&self) -> Vec<Drawn<'c>> {
        let mut arms = Vec::new();
        for (member, when) in [(self.before, "before"), (self.after, "after")] {
            for mut arm in Drawn::all(member.case) {
                arm.name += &format!(", {when}");
                arms.push(arm);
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

    /// Before and after are the figures of `report`, and the change's interval is Welch's from theirs.
    fn change(&self, label: &'c Label, key: Key) -> Option<FigureChange<'c>> {
        let before = self.before.case.labelled(label)?.series(key)?;
        let after = self.after.case.labelled(label)?.series(key)?;
        let mut margin = None;
        if let (Some(of_before), Some(of_after)) = (before.uncertainty(), after.uncertainty()) {
            let uncertainty = Uncertainty::of_sum(&[(1.0, of_after), (-1.0, of_before)]);
            margin = Some(
                uncertainty
                    .margin_among(self.tested)
                    .max(RESOLUTION * before.value.abs()),
            );
        }
        let estimate = Estimate {
            value: after.value - before.value,
            margin,
        };
        Some(FigureChange {
            label,
            key,
            before: before.estimate(),
            after: after.estimate(),
            difference: Difference {
                estimate,
                base: before.value,
            },
        })
    }

    /// The figures that get a table, the headline first.
    fn tabulated_keys(&self) -> Vec<Key> {
        let mut keys = Vec::new();
        for side in Side::BOTH {
            keys.extend(TABULATED.map(|(metric, stat)| Key { side, metric, stat }));
        }
        keys.extend([Key::throughput(self.before.case.unit), Key::CPU_PER_PACKET]);
        let is_timed = self
            .before
            .case
            .arms
            .iter()
            .any(|summary| summary.has(Key::ENTRY));
        if !is_timed {
            keys.sort_by_key(|key| *key != Key::throughput(self.before.case.unit));
        }
        keys
    }

    /// The changes that the tables show, and so that the comparison tests.
    pub fn tabulated(&self) -> Vec<FigureChange<'c>> {
        let mut changes = Vec::new();
        for key in self.tabulated_keys() {
            let arms = self.before.case.arms.iter();
            changes.extend(arms.filter_map(|summary| self.change(summary.label(), key)));
        }
        changes
    }

    /// The headline's first.
    pub fn tables(&self) -> Vec<Block> {
        let changes = self.tabulated();
        let by_key = changes.chunk_by(|a, b| a.key == b.key);
        by_key.filter_map(|changes| self.table(changes)).collect()
    }

    fn table(&self, changes: &[FigureChange]) -> Option<Block> {
        let mut title = describe(changes[0].key, self.before.case.unit);
        let states = [self.before, self.after].map(|member| member.case.cache_state());
        match states {
            [Some(before), Some(after)] if before == after => title += &format!(" ({before})"),
            [Some(before), Some(after)] => title += &format!(" ({before}; then {after})"),
            _ => {}
        }
        let mut table =
            Table::new(title, "arm").columns(["Before", "+/-", "After", "+/-", "Change", "+/-"]);
        for change in changes {
            let cells = [
                numbers::cells(Some(change.before)),
                numbers::cells(Some(change.after)),
                numbers::change_cells(Some(change.difference)),
            ];
            table.row(change.label, cells.concat());
        }
        table.into_block()
    }

    pub fn blocks(&self) -> Vec<Block> {
        let mut blocks = vec![Block::Facts(vec![
            ("Before".into(), self.before.column.name.into()),
            ("After".into(), self.after.column.name.into()),
        ])];
        blocks.extend(self.tables());
        blocks.push(Block::Paragraph(self.method()));
        blocks.extend(self.differences().into_iter().map(Block::Warning));
        blocks
    }

    /// Names every figure that changed, whichever it is.
    pub fn conclusion(&self) -> String {
        let changes = self.tabulated();
        let mut findings = Vec::new();
        for of_figure in changes.chunk_by(|a, b| a.key == b.key) {
            let mut moved = Vec::new();
            for change in of_figure
                .iter()
                .filter(|change| change.difference.differs())
            {
                let [percent, _] = numbers::change_cells(Some(change.difference));
                moved.push(format!("{} {percent}", change.label));
            }
            if !moved.is_empty() {
                let figure = describe(of_figure[0].key, self.before.case.unit);
                findings.push(format!("{figure}: {}", moved.join(", ")));
            }
        }
        if !findings.is_empty() {
            return findings.join("; ");
        }
        let count = |answer| {
            changes
                .iter()
                .filter(|change| change.difference.answer() == answer)
                .count()
        };
        match (count(Answer::Same), count(Answer::CannotTell)) {
            (_, 0) => "no arm shows a difference within the margins (~)".into(),
            (0, all) => {
                format!("no arm shows a difference, but all {all} margins are too wide to tell (?)")
            }
            (same, unknown) => format!(
                "no arm shows a difference: {same} figures are the same within their margins (~), \
                 and {unknown} have too wide a margin to tell (?)"
            ),
        }
    }

    pub fn method(&self) -> String {
        let before = self.before.case;
        let after = self.after.case;
        let is_over_runs = |case: &Analysed| matches!(case.batches.basis, Basis::Runs(_));
        let basis = if is_over_runs(before) && is_over_runs(after) {
            "the spread between runs"
        } else {
            "the spread within a run, which may be less than that between runs; three runs a side \
             settle it"
        };
        format!(
            "Unpaired, n={}+{} runs of {}+{} rounds in all. The intervals come from {basis}. Those \
             of the changes allow for all {} figures that are tested.",
            before.case.run_lengths().len(),
            after.case.run_lengths().len(),
            before.stratum.fast.len(),
            after.stratum.fast.len(),
            self.tested
        )
    }

    /// Each condition in which the two differ.
    pub fn differences(&self) -> Vec<String> {
        let differences = self
            .before
            .conditions()
            .differences(&self.after.conditions());
        let sentence =
            |model::Difference {
                 name,
                 first,
                 second,
             }| format!("{name} differs: {first} before, {second} after");
        differences.into_iter().map(sentence).collect()
    }
}

fn describe(key: Key, unit: Unit) -> String {
    match key {
        Key::PPS => "packets per second".into(),
        Key::PER_PACKET => format!("{unit} per packet"),
        Key::CPU_PER_PACKET => format!("busy CPU in {unit} per packet"),
        Key { side, metric, stat } => format!("{side} {metric} {stat} in {unit}"),
    }
}
