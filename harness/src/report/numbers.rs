//! How figures are written in tables and sentences.

use crate::stats::Estimate;

pub const MISSING: &str = "-";
pub const NO_DIFFERENCE: &str = "~";

/// Whole, with digits grouped. A small figure keeps a decimal, so as not to read as zero.
pub fn number(value: f64) -> String {
    if value.abs() < 9.95 && value.fract() != 0.0 {
        return format!("{:.1}", value.abs().max(0.1).copysign(value));
    }
    let digits = format!("{:.0}", value.abs());
    let groups: Vec<&str> = digits.as_bytes().rchunks(3).rev().flat_map(str::from_utf8).collect();
    format!("{}{}", if value < 0.0 { "-" } else { "" }, groups.join(","))
}

pub fn or_missing(text: Option<String>) -> String {
    text.unwrap_or_else(|| MISSING.into())
}

pub fn value(estimate: Option<Estimate>) -> String {
    or_missing(estimate.map(|estimate| number(estimate.value)))
}

pub fn margin(estimate: Option<Estimate>) -> String {
    estimate.map_or(String::new(), |estimate| estimate.margin.map_or("?".into(), number))
}

/// A difference, or `~` where its interval includes zero.
pub fn difference(estimate: Option<Estimate>) -> String {
    or_missing(
        estimate.map(|e| if e.is_significant() { number(e.value) } else { NO_DIFFERENCE.into() }),
    )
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

/// A difference as a percentage of `base`, or `~`; then its margin.
pub fn change(difference: Option<Estimate>, base: Option<f64>) -> [String; 2] {
    let Some((difference, base)) = difference.zip(base).filter(|(_, base)| *base > 0.0) else {
        return [MISSING.into(), String::new()];
    };
    let change = format!("{:+.1}%", 100.0 * difference.value / base);
    let margin = difference
        .margin
        .map_or("?".into(), |margin| format!("{:.1}%", (100.0 * margin / base).max(0.1)));
    [if difference.is_significant() { change } else { NO_DIFFERENCE.into() }, margin]
}
