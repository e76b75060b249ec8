//! Parsers for the values that options take.

use std::time::Duration;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use strum::{EnumMessage, VariantArray};

/// An enum whose values have names, and doc comments that serve as their help.
pub trait Named: Copy + Into<&'static str> + EnumMessage + VariantArray + Send + Sync {}

impl<T: Copy + Into<&'static str> + EnumMessage + VariantArray + Send + Sync> Named for T {}

/// Takes any value of `T`, by name.
pub fn named<T: Named>() -> impl TypedValueParser<Value = T> {
    one_of(T::VARIANTS)
}

/// Takes one of `values`, by name.
pub fn one_of<T: Named>(values: &'static [T]) -> impl TypedValueParser<Value = T> {
    let with_help = values.iter().map(|&value| {
        let name = PossibleValue::new(value.into());
        match value.get_documentation() {
            Some(help) => name.help(help),
            None => name,
        }
    });
    PossibleValuesParser::new(with_help).map(move |name| {
        let found = values.iter().find(|&&value| value.into() == name);
        *found.expect("clap lets only these names through")
    })
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    const UNITS: [(&str, f64); 6] = [
        ("ms", 1e-3),
        ("s", 1.0),
        ("min", 60.0),
        ("m", 60.0),
        ("h", 3600.0),
        ("", 1.0),
    ];
    const DAY: f64 = 86_400.0;
    match scaled(text, &UNITS) {
        Some(seconds) if (0.001..=DAY).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected a time from 1ms to 24h, such as 500ms, 10s or 2m"),
    }
}

pub fn rate(text: &str) -> Result<f64, &'static str> {
    const UNITS: [(&str, f64); 4] = [("k", 1e3), ("K", 1e3), ("M", 1e6), ("", 1.0)];
    match scaled(text.trim_end_matches("pps"), &UNITS) {
        Some(rate) if (100.0..=1e9).contains(&rate) => Ok(rate),
        _ => Err("expected 100 or more frames a second, such as 50k"),
    }
}

pub fn percentage(text: &str) -> Result<f64, &'static str> {
    match text.trim_end_matches('%').trim().parse::<f64>() {
        Ok(number) if number.is_finite() && number >= 0.0 => Ok(number),
        _ => Err("expected a percentage, such as 5%"),
    }
}

/// A number with the first of the suffixes that fits, multiplied by that suffix's scale.
fn scaled(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    units.iter().find_map(|(suffix, scale)| {
        let number: f64 = text.strip_suffix(suffix)?.trim().parse().ok()?;
        Some(number * scale)
    })
}
