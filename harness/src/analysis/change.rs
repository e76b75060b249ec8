//! The one kind of change, for two versions of a program, saved results and kernels alike, and the
//! one gate behind `--fail-above`.

use anyhow::{Result, ensure};

use crate::model::{Key, Label, Stat};
use crate::stats::{Difference, Estimate, Series, Uncertainty};

/// A histogram's buckets move a figure by up to 0.4%, so no smaller change is claimed.
const RESOLUTION: f64 = 0.005;
/// A copied share has no interval, and under TCP it moves by a few points from run to run.
const LEAST_CHANGE_IN_COPYING: f64 = 0.05;

/// Figures in columns, each set against the first column's.
#[derive(Debug)]
pub struct Comparison {
    pub rows: Vec<Row>,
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
    /// Of that change.
    uncertainty: Option<Uncertainty>,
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
            uncertainty: uncertainty_of_change,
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

/// What `--fail-above` finds.
#[derive(Debug)]
pub struct Gate<'c> {
    /// Their whole intervals are worse than the limit.
    pub tripped: Vec<Change<'c>>,
    /// These came out worse than the limit, with intervals that reach back below it.
    pub undecided: Vec<Change<'c>>,
}

impl Comparison {
    /// The headline's intervals hold together at 95%, and so do those of the further figures. The gate
    /// looks at one end of each, so chance trips it at most once in twenty.
    pub(super) fn new(mut rows: Vec<Row>) -> Self {
        let changes_in = |role| -> usize {
            let rows = rows
                .iter()
                .filter(|row| row.role == role && row.cells[0].is_some());
            rows.map(|row| row.cells[1..].iter().flatten().count())
                .sum()
        };
        let [headline, further] = [Role::Headline, Role::Further].map(changes_in);
        for row in &mut rows {
            let family = if row.role == Role::Headline {
                headline
            } else {
                further
            };
            let [Some(first), later @ ..] = &mut row.cells[..] else {
                continue;
            };
            let base = first.estimate.value;
            for cell in later.iter_mut().flatten() {
                let margin = cell.uncertainty.map(|of| of.margin_among(family));
                let estimate = Estimate {
                    value: cell.estimate.value - base,
                    margin: margin.map(|margin| margin.max(RESOLUTION * base.abs())),
                };
                cell.change = Some(Difference { estimate, base });
            }
        }
        Self { rows }
    }

    pub fn changes(&self, role: Role) -> impl Iterator<Item = Change<'_>> {
        let rows = self.rows.iter().filter(move |row| row.role == role);
        rows.flat_map(Row::changes)
    }

    /// The further figures that changed in a way which the headline of their arm doesn't show.
    pub fn surprises(&self) -> Vec<Change<'_>> {
        let is_foretold = |change: &Change| {
            self.changes(Role::Headline).any(|headline| {
                (headline.row.case, &headline.row.subject, headline.column)
                    == (change.row.case, &change.row.subject, change.column)
                    && headline.difference.differs()
                    && headline.is_worse() == change.is_worse()
            })
        };
        let further = self.changes(Role::Further);
        further
            .filter(|change| change.difference.differs() && !is_foretold(change))
            .collect()
    }

    /// `limit` is in percent. Fails where a column has nothing that could have tripped it, as
    /// passing would then mean nothing.
    pub fn gate(&self, limit: f64) -> Result<Gate<'_>> {
        let tested = self
            .changes(Role::Headline)
            .chain(self.changes(Role::Further));
        let judged: Vec<(Change, f64, f64)> = tested
            .filter(|change| change.row.is_gated())
            .filter_map(|change| {
                let Estimate { value, margin } = change.difference.in_percent()?;
                let worse_by = if change.is_worse() {
                    value.abs()
                } else {
                    -value.abs()
                };
                Some((change, worse_by, margin?))
            })
            .collect();
        let columns = self.rows.first().map_or(2, |row| row.cells.len());
        ensure!(
            (1..columns).all(|column| judged.iter().any(|(change, ..)| change.column == column)),
            "--fail-above has nothing to judge: no figure was measured on both sides for long \
             enough to have an interval"
        );
        let mut gate = Gate {
            tripped: Vec::new(),
            undecided: Vec::new(),
        };
        for (change, worse_by, margin) in judged {
            if worse_by - margin > limit {
                gate.tripped.push(change);
            } else if worse_by > limit {
                gate.undecided.push(change);
            }
        }
        Ok(gate)
    }
}

impl Row {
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

    /// A tail is too noisy, and the copy's cost also rises where the arm without it gets faster.
    fn is_gated(&self) -> bool {
        let is_tail = self.key.stat != Stat::P50 && self.key.stat.fraction_beyond().is_some();
        !is_tail && self.subject != Subject::Linearization
    }
}

impl Change<'_> {
    pub fn is_worse(&self) -> bool {
        (self.difference.estimate.value > 0.0) != self.row.key.more_is_better()
    }

    /// The share of skbs that were copied before and after, if it changed.
    pub fn in_copying(&self) -> Option<[f64; 2]> {
        let (before, after) = self.before.copied.zip(self.after.copied)?;
        ((after - before).abs() > LEAST_CHANGE_IN_COPYING).then_some([before, after])
    }
}
