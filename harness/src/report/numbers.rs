//! How figures are written in tables and sentences.

use crate::model::Key;
use crate::stats::{Estimate, Summary};

pub const MISSING: &str = "-";
pub const NO_DIFFERENCE: &str = "~";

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
        Some(_) => "?".into(),
        None => String::new(),
    }
}

pub fn with_margin(estimate: Estimate) -> String {
    format!("{} +/- {}", number(estimate.value), margin(Some(estimate)))
}

/// A difference, or `~` where its interval includes zero.
pub fn difference(estimate: Option<Estimate>) -> String {
    match estimate {
        Some(estimate) if estimate.is_significant() => number(estimate.value),
        Some(_) => NO_DIFFERENCE.into(),
        None => MISSING.into(),
    }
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

/// A difference, as a share of the figure that it is a difference from.
#[derive(Clone, Copy)]
pub struct Change {
    difference: Estimate,
    base: f64,
}

impl Change {
    pub fn new(difference: Estimate, base: f64) -> Option<Self> {
        (base > 0.0).then_some(Self { difference, base })
    }

    /// How `arm` differs from `base`, round by round.
    pub fn between(arm: &Summary, base: &Summary, key: Key) -> Option<Self> {
        Self::new(arm.minus(base, key)?, base.value(key)?)
    }

    pub fn is_significant(self) -> bool {
        self.difference.is_significant()
    }

    pub fn percent(self) -> f64 {
        100.0 * self.difference.value / self.base
    }

    /// A percentage, or `~` where its interval includes zero.
    pub fn text(self) -> String {
        if self.is_significant() {
            format!("{:+.1}%", self.percent())
        } else {
            NO_DIFFERENCE.into()
        }
    }

    pub fn margin_text(self) -> String {
        match self.difference.margin {
            Some(margin) => format!("{:.1}%", (100.0 * margin / self.base).max(0.1)),
            None => "?".into(),
        }
    }

    /// The change and its margin, as two cells of a table.
    pub fn cells(change: Option<Self>) -> [String; 2] {
        match change {
            Some(change) => [change.text(), change.margin_text()],
            None => [MISSING.into(), String::new()],
        }
    }
}
