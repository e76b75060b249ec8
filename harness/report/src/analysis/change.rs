//! The one kind of change, for two versions of a program, saved results and kernels alike.

use super::doubts::Concern;
use crate::stats::{Difference, Estimate, MISS_RATE, Series, Uncertainty, pocock_level};
use hookbench_record::model::{Key, Label, Stat};

/// A histogram's buckets move a figure by up to 0.4%, so no smaller change is claimed.
pub const RESOLUTION: f64 = 0.005;
/// A copied share has no interval, and under TCP it moves by a few points from run to run.
const LEAST_CHANGE_IN_COPYING: f64 = 0.05;

/// Figures in columns, each set against the first column's.
#[derive(Debug)]
pub struct Comparison {
    pub rows: Vec<Row>,
    pub problems: Problems,
}

/// What a comparison shows besides its figures.
#[derive(Debug, Default)]
pub struct Problems {
    pub stopped: Vec<Stopped>,
    /// What else went wrong in a later column, or became of its packets. No limit allows these.
    pub failures: Vec<Concern>,
    /// Why some of it couldn't be compared.
    pub gaps: Vec<Concern>,
    /// Why no figure of some column could.
    pub incomparable: Option<String>,
}

/// An arm that worked in the first column, and in a later one stalled or couldn't be loaded.
#[derive(Debug)]
pub struct Stopped {
    /// Where it didn't work, as a place among the cases of the findings.
    pub case: usize,
    pub arm: Label,
}

#[derive(Debug)]
pub struct Row {
    /// The first column's case, as a place among the cases of the findings.
    pub case: usize,
    pub subject: Subject,
    pub key: Key,
    pub role: Role,
    /// One for each column.
    pub cells: Vec<Option<Cell>>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Subject {
    Arm(Label),
    Linearization,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    /// The figure that answers the question.
    Headline,
    /// Another that is tested.
    Further,
    /// A headline figure of quiet windows, tested again over all windows.
    OverAllWindows,
    /// Only the CSV has it.
    Listed,
}

#[derive(Debug)]
pub struct Cell {
    /// A place among the cases of the findings.
    pub case: usize,
    pub estimate: Estimate,
    /// The share of the receiver's skbs.
    pub copied: Option<f64>,
    /// From the first column's.
    pub change: Option<Difference>,
    /// The margin on the side on which that change may be worse, for this figure by itself.
    one_sided_margin: Option<f64>,
    /// Of that change.
    uncertainty: Option<Uncertainty>,
    /// By what share its core's frequency differed from the first column's. A figure may have moved
    /// by as much for that reason alone.
    pub(super) frequency_gap: f64,
}

impl Cell {
    pub fn new(
        case: usize,
        figure: &Series,
        copied: Option<f64>,
        uncertainty_of_change: Option<Uncertainty>,
    ) -> Self {
        Self {
            case,
            estimate: figure.estimate(),
            copied,
            change: None,
            one_sided_margin: None,
            uncertainty: uncertainty_of_change,
            frequency_gap: 0.0,
        }
    }
}

/// One figure in one column, against the first.
#[derive(Debug, Clone, Copy)]
pub struct Change<'c> {
    pub row: &'c Row,
    pub column: usize,
    pub before: &'c Cell,
    pub after: &'c Cell,
    pub difference: Difference,
}

impl Comparison {
    /// The headline's intervals hold together at 95%, and so do those of the further figures. The gate
    /// looks at one end of each, so chance trips it at most once in twenty.
    ///
    /// To pass, every figure has to be within the limit, so more figures make a false pass no likelier
    /// (an intersection-union test: Berger, 1982). Each gets a one-sided test at 5%, and never a
    /// narrower margin than that of a plain 95% interval.
    ///
    /// `looks` are the times at which the run could have stopped on these figures.
    pub(super) fn new(mut rows: Vec<Row>, problems: Problems, looks: &[f64]) -> Self {
        let changes_in = |role| -> usize {
            let rows = rows
                .iter()
                .filter(|row| row.role == role && row.cells[0].is_some());
            rows.map(|row| row.cells[1..].iter().flatten().count())
                .sum()
        };
        let headline = changes_in(Role::Headline);
        let further = changes_in(Role::Further) + changes_in(Role::OverAllWindows);
        let [of_headline, of_further] =
            [headline, further].map(|family| pocock_level(looks, MISS_RATE / family.max(1) as f64));
        let one_sided = pocock_level(looks, 2.0 * MISS_RATE).min(MISS_RATE);
        for row in &mut rows {
            let level = if row.role == Role::Headline {
                of_headline
            } else {
                of_further
            };
            let [Some(first), later @ ..] = &mut row.cells[..] else {
                continue;
            };
            let base = first.estimate.value;
            for cell in later.iter_mut().flatten() {
                let of_frequency = cell.frequency_gap * base.abs();
                let margin_at = |level| {
                    let margin = cell.uncertainty?.margin_at(level) + of_frequency;
                    Some(margin.max(RESOLUTION * base.abs()))
                };
                let estimate = Estimate {
                    value: cell.estimate.value - base,
                    margin: margin_at(level),
                };
                cell.one_sided_margin = margin_at(one_sided);
                cell.change = Some(Difference { estimate, base });
            }
        }
        Self { rows, problems }
    }

    /// Whether packets fared differently in a later column.
    pub fn has_change_in_fate(&self) -> bool {
        let mut all = self.problems.failures.iter();
        all.any(Concern::is_change_in_fate)
    }

    pub fn changes(&self, role: Role) -> impl Iterator<Item = Change<'_>> {
        let rows = self.rows.iter().filter(move |row| row.role == role);
        rows.flat_map(Row::changes)
    }
}

impl Row {
    /// A tail is too noisy, and the copy's cost also rises where the arm without it gets faster.
    pub(super) fn is_gated(&self) -> bool {
        let is_tail = self.key.stat != Stat::P50 && self.key.stat.fraction_beyond().is_some();
        self.role != Role::Listed && !is_tail && self.subject != Subject::Linearization
    }

    pub fn changes(&self) -> impl Iterator<Item = Change<'_>> {
        self.cells.iter().enumerate().filter_map(|(column, cell)| {
            let after = cell.as_ref()?;
            Some(Change {
                row: self,
                column,
                before: self.cells[0].as_ref()?,
                after,
                difference: after.change?,
            })
        })
    }
}

impl Change<'_> {
    pub fn is_worse(&self) -> bool {
        (self.difference.estimate.value > 0.0) != self.row.key.more_is_better()
    }

    /// By how many percent the figure has got worse at least, and at most. Negative is better.
    pub fn bounds(&self) -> Option<[f64; 2]> {
        let Estimate { value, margin } = self.difference.in_percent()?;
        let worse_by = if self.is_worse() {
            value.abs()
        } else {
            -value.abs()
        };
        let one_sided = 100.0 * self.after.one_sided_margin? / self.difference.base;
        Some([worse_by - margin?, worse_by + one_sided])
    }

    /// The share of skbs that were copied before and after, if it changed.
    pub fn in_copying(&self) -> Option<[f64; 2]> {
        let (before, after) = self.before.copied.zip(self.after.copied)?;
        ((after - before).abs() > LEAST_CHANGE_IN_COPYING).then_some([before, after])
    }
}
