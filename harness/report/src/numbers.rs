//! How figures are written in tables and sentences.

use std::fmt::Display;

use itertools::Itertools;

use hookbench_analysis::stats::{Difference, Estimate, Significance};

pub(super) const MISSING: &str = "-";
const EQUIVALENT: &str = "~";
const INCONCLUSIVE: &str = "?";

/// Whole, with digits grouped. A small figure keeps a decimal, so as not to read as zero.
pub(super) fn number(value: f64) -> String {
    const ROUNDS_TO_TEN: f64 = 9.95;
    if value.abs() < ROUNDS_TO_TEN && value.fract() != 0.0 {
        return format!("{:.1}", value.abs().max(0.1).copysign(value));
    }
    let digits = format!("{:.0}", value.abs());
    let groups = digits.as_bytes().rchunks(3).rev();
    let sign = if value < 0.0 { "-" } else { "" };
    format!("{sign}{}", groups.flat_map(str::from_utf8).join(","))
}

pub(super) fn count(count: u64) -> String {
    number(count as f64)
}

pub(super) fn or_missing(text: Option<String>) -> String {
    text.unwrap_or_else(|| MISSING.into())
}

pub(super) fn value(estimate: Option<Estimate>) -> String {
    or_missing(estimate.map(|estimate| number(estimate.value)))
}

/// `?` where there are too few rounds for one.
pub(super) fn margin(estimate: Estimate, written: fn(f64) -> String) -> String {
    estimate.margin.map_or(INCONCLUSIVE.into(), written)
}

pub(super) fn with_margin(estimate: Estimate) -> String {
    cells(Some(estimate)).join(" +/- ")
}

/// Rounded up, so that "within" it stays true.
pub(super) fn bound(bound: f64) -> String {
    match bound {
        ..10.0 => number(up_to_a_tenth(bound)),
        _ => number(bound.ceil()),
    }
}

pub(super) fn percent_bound(bound: f64) -> String {
    percent_margin(up_to_a_tenth(bound))
}

/// A value that is a tenth but for rounding errors stays as it is.
pub(super) fn up_to_a_tenth(value: f64) -> f64 {
    (10.0 * value - 1e-9).ceil() / 10.0
}

/// A figure and its margin, as two cells of a table.
pub(super) fn cells(estimate: Option<Estimate>) -> [String; 2] {
    let margin = estimate.map(|estimate| margin(estimate, number));
    [value(estimate), margin.unwrap_or_default()]
}

/// The same for a difference. A mark stands for one that isn't significant. Beside the mark for
/// equivalence is the bound of the whole interval, so that all of it lies within what is claimed.
pub(super) fn difference_cells(difference: Option<Difference>) -> [String; 2] {
    let estimate = difference.map(|difference| difference.estimate);
    let [value, margin] = cells(estimate);
    match (
        difference.map(Difference::significance),
        estimate.and_then(Estimate::bound),
    ) {
        (None | Some(Significance::Differs), _) => [value, margin],
        (Some(Significance::Equivalent), Some(within)) => [EQUIVALENT.into(), bound(within)],
        _ => [INCONCLUSIVE.into(), margin],
    }
}

/// The same in percent of the base, where that is above zero.
pub(super) fn change_cells(difference: Option<Difference>) -> [String; 2] {
    let Some(change) = difference.and_then(Difference::in_percent) else {
        return difference_cells(difference);
    };
    let margin = margin(change, percent_margin);
    match (difference.map(Difference::significance), change.bound()) {
        (Some(Significance::Differs), _) => [format!("{:+.1}%", change.value), margin],
        (Some(Significance::Equivalent), Some(bound)) => [EQUIVALENT.into(), percent_bound(bound)],
        _ => [INCONCLUSIVE.into(), margin],
    }
}

/// Never zero, which no margin is.
pub(super) fn percent_margin(margin: f64) -> String {
    format!("{:.1}%", margin.max(0.1))
}

/// The lowest and the highest of some values, or one if those read alike. Empty if there are none.
pub(super) fn range(
    values: impl IntoIterator<Item = f64>,
    written: impl Fn(f64) -> String,
) -> String {
    let ends = values.into_iter().minmax_by(f64::total_cmp).into_option();
    let ends = ends.into_iter().flat_map(<[f64; 2]>::from);
    ends.map(written).dedup().join(" to ")
}

/// A share that never rounds to none or all unless it is.
pub(super) fn percent(share: f64) -> String {
    match share * 100.0 {
        exact @ (0.0 | 100.0) => format!("{exact}%"),
        ..0.1 => "<0.1%".into(),
        99.9..100.0 => ">99.9%".into(),
        percent => format!("{percent:.1}%"),
    }
}

/// Such as "a, b and c".
pub fn as_list(items: impl IntoIterator<Item: Display>) -> String {
    match &items.into_iter().collect_vec()[..] {
        [others @ .., last] if !others.is_empty() => {
            format!("{} and {last}", others.iter().join(", "))
        }
        items => items.iter().join(""),
    }
}

/// `text` between two fixed parts, or nothing if it is empty.
pub(super) fn framed(before: &str, text: &str, after: &str) -> String {
    match text {
        "" => String::new(),
        _ => format!("{before}{text}{after}"),
    }
}
