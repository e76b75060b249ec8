//! The one gate behind `--fail-above`.

use anyhow::{Result, ensure};

use super::change::{Change, Comparison, Role, Row, Stopped, Subject};
use crate::model::Stat;

#[derive(Debug)]
pub struct Gate<'c> {
    /// Their whole intervals are worse than the limit.
    pub tripped: Vec<Change<'c>>,
    /// No limit allows these.
    pub stopped: &'c [Stopped],
    /// These came out worse than the limit, with intervals that reach back below it.
    pub undecided: Vec<Change<'c>>,
}

impl<'c> Gate<'c> {
    /// `limit` is in percent. Fails where a column has nothing that could have tripped it, as
    /// passing would then mean nothing.
    pub fn of(comparison: &'c Comparison, limit: f64) -> Result<Self> {
        let mut gate = Self {
            tripped: Vec::new(),
            stopped: &comparison.stopped,
            undecided: Vec::new(),
        };
        let mut judged_columns = Vec::new();
        let tested = [Role::Headline, Role::Further, Role::OverAllWindows]
            .into_iter()
            .flat_map(|role| comparison.changes(role));
        for change in tested.filter(|change| is_gated(change.row)) {
            let Some((size, margin)) = change
                .difference
                .in_percent()
                .and_then(|of| Some((of.value.abs(), of.margin?)))
            else {
                continue;
            };
            judged_columns.push(change.column);
            if change.is_worse() && size - margin > limit {
                gate.tripped.push(change);
            } else if change.is_worse() && size > limit {
                gate.undecided.push(change);
            }
        }
        ensure!(
            !gate.passes() || !comparison.has_unlike_windows,
            "--fail-above can't judge figures whose core was quieter on one side than on the \
             other: measure again, or give --windows all"
        );
        for changes in [&mut gate.tripped, &mut gate.undecided] {
            // A figure of the quiet windows isn't named again for all of them.
            let mut named = Vec::new();
            changes.retain(|Change { row, column, .. }| {
                let figure = (row.case, &row.subject, row.key, *column);
                let is_new = !named.contains(&figure);
                named.push(figure);
                is_new
            });
        }
        let columns = comparison.rows.first().map_or(2, |row| row.cells.len());
        ensure!(
            !gate.passes() || (1..columns).all(|column| judged_columns.contains(&column)),
            "--fail-above has nothing to judge: no figure was measured on both sides for long \
             enough to have an interval"
        );
        Ok(gate)
    }

    pub fn passes(&self) -> bool {
        self.tripped.is_empty() && self.stopped.is_empty()
    }
}

/// A tail is too noisy, and the copy's cost also rises where the arm without it gets faster.
fn is_gated(row: &Row) -> bool {
    let is_tail = row.key.stat != Stat::P50 && row.key.stat.fraction_beyond().is_some();
    !is_tail && row.subject != Subject::Linearization
}
