//! Every figure as one tidy table.

use anyhow::Result;
use serde::Serialize;

use super::Analysed;
use crate::record::{Facts, Unit};
use crate::stats::{Estimate, Key};

#[derive(Serialize)]
pub(super) struct Row {
    arm: String,
    versus: String,
    side: &'static str,
    params: String,
    metric: &'static str,
    stat: String,
    value: f64,
    low: Option<f64>,
    high: Option<f64>,
    unit: &'static str,
}

impl Row {
    pub fn new(
        [arm, versus]: [&str; 2],
        params: &str,
        key: Key,
        Estimate { value, margin }: Estimate,
        unit: Unit,
    ) -> Self {
        let rounded = |value: f64| (value * 1000.0).round() / 1000.0 + 0.0;
        Self {
            arm: arm.into(),
            versus: versus.into(),
            side: key.side.name(),
            params: params.into(),
            metric: key.metric,
            stat: key.stat.into(),
            value: rounded(value),
            low: margin.map(|margin| rounded(value - margin)),
            high: margin.map(|margin| rounded(value + margin)),
            unit: key.unit(unit),
        }
    }
}

/// Pairs are split by spaces, so a value's own spaces are percent-encoded.
pub(super) fn params(params: &Facts) -> String {
    let escape = |c: char| {
        if c == '%' || c.is_ascii_whitespace() || c.is_ascii_control() {
            format!("%{:02X}", c as u8)
        } else {
            c.into()
        }
    };
    let pair = |(name, value): (&String, &String)| {
        format!("{name}={value}").chars().map(escape).collect::<String>()
    };
    params.iter().map(pair).collect::<Vec<_>>().join(" ")
}

/// `extra` is a setting to add to every case's.
pub(super) fn rows(cases: &[Analysed], unit: Unit, extra: Option<(String, String)>) -> Vec<Row> {
    let mut rows = Vec::new();
    for case in cases {
        let params = params(&case.case.params.clone().into_iter().chain(extra.clone()).collect());
        for (index, summary) in case.arms.iter().enumerate() {
            let label = &*summary.arm.label;
            for (key, figure) in &summary.figures {
                rows.extend(
                    figure
                        .estimate()
                        .map(|estimate| Row::new([label, ""], &params, *key, estimate, unit)),
                );
                let differences = case.arms[index + 1..]
                    .iter()
                    .filter_map(|other| Some((other, summary.minus(other, *key)?)));
                rows.extend(differences.map(|(other, found)| {
                    Row::new([label, &other.arm.label], &params, *key, found, unit)
                }));
            }
            let Some(profile) = &summary.arm.profile else { continue };
            // A function that isn't visible has no row, so that no one takes it for 0%.
            for function in profile
                .functions
                .iter()
                .map(|(name, _)| &**name)
                .chain([crate::record::Profile::USER])
            {
                let key = Key { side: crate::record::Side::Sender, metric: "profile", stat: "" };
                let row = |value| {
                    Row::new([label, ""], &params, key, Estimate { value, margin: None }, unit)
                };
                rows.extend(
                    profile
                        .share(function)
                        .map(|share| Row { stat: function.into(), ..row(share) }),
                );
            }
        }
    }
    rows
}

pub(super) fn write(rows: Vec<Row>) -> Result<String> {
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record([
        "arm", "versus", "side", "params", "metric", "stat", "value", "low", "high", "unit",
    ])?;
    let number = |value: Option<f64>| value.map(|value| value.to_string()).unwrap_or_default();
    for Row { arm, versus, side, params, metric, stat, value, low, high, unit } in rows {
        let [arm, versus, params, stat] = [arm, versus, params, stat].map(as_text);
        out.write_record([
            &arm,
            &versus,
            side,
            &params,
            metric,
            &stat,
            &number(Some(value)),
            &number(low),
            &number(high),
            unit,
        ])?;
    }
    Ok(String::from_utf8(out.into_inner()?)?)
}

pub fn facts_as_csv(facts: &[(String, String)]) -> Result<String> {
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record(["name", "value"])?;
    facts.iter().try_for_each(|(name, fact)| {
        out.write_record([name, fact].map(|cell| as_text(cell.clone())))
    })?;
    Ok(String::from_utf8(out.into_inner()?)?)
}

/// A spreadsheet would run a cell that starts like a formula. An apostrophe makes it text.
fn as_text(cell: String) -> String {
    if cell.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{cell}") } else { cell }
}
