//! How figures are written in tables and sentences.

use itertools::Itertools;

use crate::analysis::{Answer, Difference, Estimate};

pub const MISSING: &str = "-";
pub const NO_DIFFERENCE: &str = "~";
pub const CANNOT_TELL: &str = "?";

/// Whole, with digits grouped. A small figure keeps a decimal, so as not to read as zero.
pub fn number(value: f64) -> String {
    const ROUNDS_TO_TEN: f64 = 9.95;
    if value.abs() < ROUNDS_TO_TEN && value.fract() != 0.0 {
        return format!("{:.1}", value.abs().max(0.1).copysign(value));
    }
    let digits = format!("{:.0}", value.abs());
    let groups: Vec<&str> = digits
        .as_bytes()
        .rchunks(3)
        .rev()
        .flat_map(str::from_utf8)
        .collect();
    format!("{}{}", if value < 0.0 { "-" } else { "" }, groups.join(","))
}

pub fn or_missing(text: Option<String>) -> String {
    text.unwrap_or_else(|| MISSING.into())
}

pub fn value(estimate: Option<Estimate>) -> String {
    or_missing(estimate.map(|estimate| number(estimate.value)))
}

/// Empty where there is no figure, and `?` where there are too few rounds for a margin.
pub fn margin(estimate: Option<Estimate>) -> String {
    match estimate {
        Some(Estimate {
            margin: Some(margin),
            ..
        }) => number(margin),
        Some(_) => CANNOT_TELL.into(),
        None => String::new(),
    }
}

pub fn with_margin(estimate: Estimate) -> String {
    format!("{} +/- {}", number(estimate.value), margin(Some(estimate)))
}

/// A mark stands for a value that isn't shown to differ from zero. Beside the mark for no difference
/// stands how far from zero the interval reaches, so that all of it lies within what is claimed.
fn by_answer(
    answer: Answer,
    estimate: Estimate,
    value: fn(f64) -> String,
    margin: fn(f64) -> String,
    bound: fn(f64) -> String,
) -> [String; 2] {
    let margin = estimate.margin.map_or(CANNOT_TELL.into(), margin);
    match (answer, estimate.reach()) {
        (Answer::Differs, _) => [value(estimate.value), margin],
        (Answer::Same, Some(reach)) => [NO_DIFFERENCE.into(), bound(reach)],
        _ => [CANNOT_TELL.into(), margin],
    }
}

/// Rounded up, so that "within" it stays true.
pub fn bound(reach: f64) -> String {
    number(if reach < 10.0 {
        up_to_a_tenth(reach)
    } else {
        reach.ceil()
    })
}

pub fn percent_bound(reach: f64) -> String {
    percent_margin(up_to_a_tenth(reach))
}

/// A value that is a tenth but for rounding errors stays as it is.
fn up_to_a_tenth(value: f64) -> f64 {
    (10.0 * value - 1e-9).ceil() / 10.0
}

/// A figure and its margin, as two cells of a table.
pub fn cells(estimate: Option<Estimate>) -> [String; 2] {
    [value(estimate), margin(estimate)]
}

/// A difference and its margin, as two cells of a table.
pub fn difference_cells(difference: Option<Difference>) -> [String; 2] {
    match difference {
        Some(difference) => by_answer(
            difference.answer(),
            difference.estimate,
            number,
            number,
            bound,
        ),
        None => cells(None),
    }
}

/// The same in percent of the base, where that is above zero.
pub fn change_cells(difference: Option<Difference>) -> [String; 2] {
    match difference.and_then(|found| Some((found.answer(), found.in_percent()?))) {
        Some((answer, change)) => by_answer(
            answer,
            change,
            |value| format!("{value:+.1}%"),
            percent_margin,
            percent_bound,
        ),
        None => difference_cells(difference),
    }
}

/// Never zero, which no margin is.
pub fn percent_margin(margin: f64) -> String {
    format!("{:.1}%", margin.max(0.1))
}

/// The least and the most of some values, or one if those read alike.
pub fn range(values: impl IntoIterator<Item = f64>, written: impl Fn(f64) -> String) -> String {
    let ends = values.into_iter().minmax_by(f64::total_cmp).into_option();
    let ends = ends.into_iter().flat_map(<[f64; 2]>::from);
    ends.map(written).dedup().join(" to ")
}

/// A share that never rounds to none or all unless it is.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        exact @ (0.0 | 100.0) => format!("{exact}%"),
        ..0.1 => "<0.1%".into(),
        99.9..100.0 => ">99.9%".into(),
        percent => format!("{percent:.1}%"),
    }
}

pub fn as_list(names: &[String]) -> String {
    match names {
        [others @ .., last] if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => names.concat(),
    }
}
