//! How figures are written in tables and sentences.

use crate::stats::{Answer, Difference, Estimate};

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

/// `figure` where the two differ, and otherwise the mark of the answer.
fn if_it_differs(difference: Difference, figure: String) -> String {
    match difference.answer() {
        Answer::Differs => figure,
        Answer::Same => NO_DIFFERENCE.into(),
        Answer::CannotTell => CANNOT_TELL.into(),
    }
}

/// A figure and its margin, as two cells of a table.
pub fn cells(estimate: Option<Estimate>) -> [String; 2] {
    [value(estimate), margin(estimate)]
}

/// A difference and its margin, as two cells of a table.
pub fn difference_cells(difference: Option<Difference>) -> [String; 2] {
    let text = difference.map(|found| if_it_differs(found, number(found.estimate.value)));
    [
        or_missing(text),
        margin(difference.map(|found| found.estimate)),
    ]
}

/// The same in percent of the base.
pub fn change_cells(difference: Option<Difference>) -> [String; 2] {
    let (Some(difference), Some(change)) =
        (difference, difference.and_then(Difference::in_percent))
    else {
        return [MISSING.into(), String::new()];
    };
    let margin = match change.margin {
        Some(margin) => format!("{:.1}%", margin.max(0.1)),
        None => CANNOT_TELL.into(),
    };
    [
        if_it_differs(difference, format!("{:+.1}%", change.value)),
        margin,
    ]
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
