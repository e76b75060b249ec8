//! A table of changes, for two versions of a program, saved results and kernels alike.

use super::case_stats::CaseStats;
use super::diagnostics::{Diagnostic, Problem};
use crate::stats::{Difference, Estimate, Series, Uncertainty, pocock_level};
use crate::thresholds::{ALPHA, MIN_RELATIVE_MARGIN, MIN_SHARE_GAP_WITHOUT_INTERVAL};
use hookbench_record::model::{ArmName, Key, Stat};

/// Figures in columns, each compared with the first column's.
#[derive(Debug)]
pub struct Comparison {
    pub rows: Vec<ComparisonRow>,
    pub problems: ComparisonProblems,
}

/// What a comparison shows besides its figures.
#[derive(Debug, Default)]
pub struct ComparisonProblems {
    pub stopped: Vec<StoppedArm>,
    /// What else went wrong in a later column, or became of its packets. No limit allows these.
    pub failures: Vec<Diagnostic>,
    /// Why some of it couldn't be compared.
    pub gaps: Vec<Diagnostic>,
    /// Why no figure of some column could.
    pub incomparable: Option<String>,
}

/// An arm that worked in the first column, and in this later case stalled or couldn't be loaded.
#[derive(Debug)]
pub struct StoppedArm {
    pub case: usize,
    pub arm: ArmName,
}

#[derive(Debug)]
pub struct ComparisonRow {
    /// That of the first column.
    pub case: usize,
    pub subject: RowSubject,
    pub key: Key,
    pub tier: Tier,
    /// One for each column.
    pub cells: Vec<Option<ComparisonCell>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, strum::Display)]
pub enum RowSubject {
    #[strum(to_string = "{0}")]
    Arm(ArmName),
    #[strum(to_string = "linearization cost")]
    Linearization,
}

/// How prominent a figure or a profile diff is.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Tier {
    /// It answers the question.
    Primary,
    /// It is tested too, and the full report shows it.
    Secondary,
    /// A primary figure of quiet windows, tested again over all windows.
    AllWindows,
    CsvOnly,
}

#[derive(Debug)]
pub struct ComparisonCell {
    pub case: usize,
    pub estimate: Estimate,
    /// The share of the receiver's skbs.
    pub copied: Option<f64>,
    /// From the first column's.
    pub change: Option<Difference>,
    /// The margin of a one-sided test of that change, without a correction for the other figures.
    one_sided_margin: Option<f64>,
    /// Of that change.
    pub(super) uncertainty: Option<Uncertainty>,
    /// The relative difference of its core's frequency from the first column's. A figure may have moved
    /// by as much for that reason alone.
    pub(super) frequency_gap: f64,
}

impl ComparisonCell {
    pub(super) fn new(case: &CaseStats, figure: &Series, copied: Option<f64>) -> Self {
        Self {
            case: case.index,
            estimate: figure.estimate(),
            copied,
            change: None,
            one_sided_margin: None,
            uncertainty: None,
            frequency_gap: 0.0,
        }
    }
}

/// One figure in one column, against the first.
#[derive(Debug, Clone, Copy)]
pub struct Delta<'c> {
    pub row: &'c ComparisonRow,
    pub column: usize,
    pub before: &'c ComparisonCell,
    pub after: &'c ComparisonCell,
    pub difference: Difference,
}

impl Comparison {
    /// The primary figures have simultaneous 95% intervals, and so have the others. The gate tests one
    /// end of each, so its false positive rate is at most 5%.
    ///
    /// To pass, every figure has to be within the limit, so more figures make a false pass no likelier
    /// (an intersection-union test: Berger, 1982). Each gets a one-sided test at 5%, and never a
    /// narrower margin than that of a plain 95% interval.
    ///
    /// `looks` are the times at which the run could have stopped on these figures.
    pub(super) fn new(
        mut rows: Vec<ComparisonRow>,
        problems: ComparisonProblems,
        looks: &[f64],
    ) -> Self {
        let alpha_of = |tiers: &[Tier]| {
            let rows = rows
                .iter()
                .filter(|row| tiers.contains(&row.tier) && row.cells[0].is_some());
            let family = rows.flat_map(|row| &row.cells[1..]).flatten().count();
            pocock_level(looks, ALPHA / family.max(1) as f64)
        };
        let primary = alpha_of(&[Tier::Primary]);
        let secondary = alpha_of(&[Tier::Secondary, Tier::AllWindows]);
        let one_sided = pocock_level(looks, 2.0 * ALPHA).min(ALPHA);
        for row in &mut rows {
            let is_primary = row.tier == Tier::Primary;
            let [Some(first), later @ ..] = &mut row.cells[..] else {
                continue;
            };
            let base = first.estimate.value;
            for cell in later.iter_mut().flatten() {
                let margin_at = |alpha| {
                    let margin = cell.uncertainty?.margin_at(alpha);
                    Some(between_runs(margin, cell.frequency_gap, base))
                };
                let estimate = Estimate {
                    value: cell.estimate.value - base,
                    margin: margin_at(if is_primary { primary } else { secondary }),
                };
                cell.one_sided_margin = margin_at(one_sided);
                cell.change = Some(Difference { estimate, base });
            }
        }
        Self { rows, problems }
    }

    /// Whether packets fared differently in a later column.
    pub fn has_change_in_fate(&self) -> bool {
        self.problems.failures.iter().any(is_change_in_fate)
    }

    /// The diagnostics that say what became of packets before and after.
    pub(super) fn changes_in_fate(&self) -> impl Iterator<Item = Diagnostic> {
        let all = self.problems.failures.iter().chain(&self.problems.gaps);
        all.filter(|of| is_change_in_fate(of)).cloned()
    }

    pub fn rows_in(&self, tier: Tier) -> impl Iterator<Item = &ComparisonRow> {
        self.rows.iter().filter(move |row| row.tier == tier)
    }

    pub fn changes(&self, tier: Tier) -> impl Iterator<Item = Delta<'_>> {
        self.rows_in(tier).flat_map(ComparisonRow::changes)
    }

    /// The primary changes, without those of the linearization cost.
    pub fn changes_of_arms(&self) -> Vec<Delta<'_>> {
        let is_of_arm = |change: &Delta| change.row.subject != RowSubject::Linearization;
        self.changes(Tier::Primary).filter(is_of_arm).collect()
    }
}

fn is_change_in_fate(diagnostic: &Diagnostic) -> bool {
    matches!(diagnostic.problem, Problem::Changed(..))
}

/// Widens the margin of a change from `base` for a difference in frequency, and for the histograms' buckets.
pub(super) fn between_runs(margin: f64, frequency_gap: f64, base: f64) -> f64 {
    (margin + frequency_gap * base.abs()).max(MIN_RELATIVE_MARGIN * base.abs())
}

impl ComparisonRow {
    /// A tail is too noisy, and the copy's cost also rises where the arm without it gets faster.
    pub(super) fn is_gated(&self) -> bool {
        let is_tail = self.key.stat != Stat::P50 && self.key.stat.fraction_beyond().is_some();
        self.tier != Tier::CsvOnly && !is_tail && self.subject != RowSubject::Linearization
    }

    pub fn changes(&self) -> impl Iterator<Item = Delta<'_>> {
        self.cells.iter().enumerate().filter_map(|(column, cell)| {
            Some(Delta {
                row: self,
                column,
                before: self.cells[0].as_ref()?,
                after: cell.as_ref()?,
                difference: cell.as_ref()?.change?,
            })
        })
    }
}

impl Delta<'_> {
    pub fn is_worse(&self) -> bool {
        (self.difference.estimate.value > 0.0) != self.row.key.more_is_better()
    }

    /// By how many percent the figure has got worse at least, and at most. Negative is better.
    pub fn bounds(&self) -> Option<[f64; 2]> {
        let Estimate { value, margin } = self.difference.in_percent()?;
        let worse_by = value.copysign(if self.is_worse() { 1.0 } else { -1.0 });
        let one_sided = 100.0 * self.after.one_sided_margin? / self.difference.base;
        Some([worse_by - margin?, worse_by + one_sided])
    }

    /// The share of skbs that were copied before and after, if it changed.
    pub fn in_copying(&self) -> Option<[f64; 2]> {
        let (before, after) = self.before.copied.zip(self.after.copied)?;
        ((after - before).abs() > MIN_SHARE_GAP_WITHOUT_INTERVAL).then_some([before, after])
    }
}
