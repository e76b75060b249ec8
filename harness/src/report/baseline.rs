//! Two versions of a program in the same rounds: did the change make it slower?

use super::document::{Block, Table};
use super::numbers::{self, number};
use super::{Analysed, setup};
use crate::model::{Key, Label, Metric, Stat, param};
use crate::record::{Histogram, Record};
use crate::stats::{Answer, Batches, Difference, Estimate, Series, Summary};

/// The mean misses no path through the program, and the median no interrupt disturbs.
const JUDGED: [Stat; 2] = [Stat::Mean, Stat::P50];

/// One figure of the program's own time, at one hook.
struct Change<'c> {
    case: &'c Analysed<'c>,
    /// Empty for the only case.
    case_name: &'c str,
    label: &'c Label,
    stat: Stat,
    before: Estimate,
    after: Estimate,
    difference: Difference,
}

impl Change<'_> {
    fn place(&self) -> String {
        match self.case_name {
            "" => self.label.to_string(),
            name => format!("{} for {name}", self.label),
        }
    }

    /// As a percentage: the least by which it can have got slower.
    fn least_rise(&self) -> Option<f64> {
        let Estimate { value, margin } = self.difference.in_percent()?;
        Some(value - margin?)
    }

    fn in_words(&self) -> String {
        let [change, margin] = numbers::change_cells(Some(self.difference));
        format!(
            "its own time at {} went from {} to {} {} a packet ({}, {change} +/- {margin})",
            self.place(),
            number(self.before.value),
            number(self.after.value),
            self.case.unit,
            self.stat
        )
    }
}

/// The baseline and the program, for each hook that has both.
fn pairs_in<'s, 'c>(arms: &'s [Summary<'c>]) -> impl Iterator<Item = [&'s Summary<'c>; 2]> {
    let newer = arms.iter().filter(|summary| !summary.label().is_baseline());
    newer.filter_map(|newer| {
        let label = newer.label().for_baseline();
        Some([arms.iter().find(|older| *older.label() == label)?, newer])
    })
}

pub(super) struct Versions<'c> {
    changes: Vec<Change<'c>>,
}

impl<'c> Versions<'c> {
    pub fn of(cases: &'c [Analysed<'c>], names: &'c [String]) -> Option<Self> {
        cases.first()?.params().get(param::BASELINE)?;
        let pairs: usize = cases.iter().map(|case| pairs_in(&case.arms).count()).sum();
        let mut changes = Vec::new();
        for (index, case) in cases.iter().enumerate() {
            // A ratio holds at either speed of the machine, so every round counts.
            let batches = Batches::of_single_blocks(case.case, &case.stratum.rounds);
            let in_all_rounds =
                Summary::of_case(case.case, case.clock, &case.stratum.rounds, &batches);
            for (shown, paired) in pairs_in(&case.arms).zip(pairs_in(&in_all_rounds)) {
                changes.extend(JUDGED.into_iter().filter_map(|stat| {
                    let key = Key::receiver(Metric::Own, stat);
                    let [before, after] =
                        [shown[0].series(key)?, shown[1].series(key)?].map(Series::estimate);
                    let rise = paired[1]
                        .series(key)?
                        .rise_by_round(paired[0].series(key)?, &batches)?;
                    // A mean is exact, and a median is known to half a bucket.
                    let finest = if stat == Stat::Mean {
                        0.0
                    } else {
                        Histogram::PRECISION / 2.0
                    };
                    let margin = rise
                        .uncertainty()
                        .map(|of| of.margin_among(pairs * JUDGED.len()).max(finest));
                    Some(Change {
                        case,
                        case_name: names.get(index).map_or("", String::as_str),
                        label: shown[1].label(),
                        stat,
                        before,
                        after,
                        difference: Difference {
                            estimate: Estimate {
                                value: rise.value * before.value,
                                margin: margin.map(|share| share * before.value),
                            },
                            base: before.value,
                        },
                    })
                }));
            }
        }
        Some(Self { changes })
    }

    pub fn finding(&self) -> String {
        let differing = || {
            self.changes
                .iter()
                .filter(|change| change.difference.differs())
        };
        let by_size = |a: &&Change, b: &&Change| {
            let share =
                |change: &Change| (change.difference.estimate.value / change.before.value).abs();
            share(a).total_cmp(&share(b))
        };
        let slower = differing()
            .filter(|change| change.difference.estimate.value > 0.0)
            .max_by(by_size);
        let faster = differing()
            .filter(|change| change.difference.estimate.value < 0.0)
            .max_by(by_size);
        let margins = self
            .changes
            .iter()
            .map(|change| change.difference.in_percent()?.margin);
        let widest = margins
            .collect::<Option<Vec<f64>>>()
            .and_then(|all| all.into_iter().reduce(f64::max));
        let is_narrow = self
            .changes
            .iter()
            .all(|change| change.difference.answer() == Answer::Same);
        match (slower, faster, widest) {
            (Some(slower), Some(faster), _) => format!(
                "The program is slower than its baseline in part: {}, and {}.",
                slower.in_words(),
                faster.in_words()
            ),
            (Some(slower), None, _) => format!(
                "The program is slower than its baseline: {}.",
                slower.in_words()
            ),
            (None, Some(faster), _) => format!(
                "The program is faster than its baseline: {}.",
                faster.in_words()
            ),
            _ if self.changes.is_empty() => {
                "No hook timed both the program and its baseline.".into()
            }
            (.., None) => "Too few rounds to tell the program from its baseline.".into(),
            (.., Some(widest)) if is_narrow => format!(
                "The program's own time shows no difference from its baseline's, within +/- {:.1}%.",
                widest.max(0.1)
            ),
            (.., Some(widest)) => format!(
                "The data can't tell the program from its baseline: the margins reach +/- {widest:.1}%. Measure for longer."
            ),
        }
    }

    /// The block for a commit message.
    pub fn table(&self) -> Option<Block> {
        let case = self.changes.first()?.case;
        let title = format!(
            "own time, {} per skb with one clock read; change paired by round",
            case.unit
        );
        let mut table = Table::new(title, "arm")
            .columns(["", "Before", "+/-", "After", "+/-", "Change", "+/-"]);
        for change in &self.changes {
            let mut cells = vec![change.stat.to_string()];
            cells.extend(numbers::cells(Some(change.before)));
            cells.extend(numbers::cells(Some(change.after)));
            cells.extend(numbers::change_cells(Some(change.difference)));
            table.row(change.place(), cells);
        }
        table.into_block()
    }
}

/// What `--fail-above` finds: each figure whose whole interval is slower by over `limit` percent.
/// Fails where nothing could have tripped it, as passing would then mean nothing.
pub fn regressions(record: &Record, limit: f64) -> anyhow::Result<Vec<String>> {
    let cases = Analysed::all(record);
    let names = setup::short_names(&cases);
    let changes = Versions::of(&cases, &names)
        .map(|versions| versions.changes)
        .unwrap_or_default();
    anyhow::ensure!(
        changes.iter().any(|change| change.least_rise().is_some()),
        "--fail-above has nothing to judge: no hook timed both versions for long enough"
    );
    let worse = changes
        .iter()
        .filter(|change| change.least_rise() > Some(limit));
    Ok(worse.map(Change::in_words).collect())
}
