//! Every figure as one tidy table.

mod profile;

use anyhow::Result;
use itertools::Itertools;
use serde::Serialize;

use crate::analysis::{Case, Estimate, Findings, Source, Subject};
use hookbench_record::model::{Key, KeyValues, Label, Unit};

const COLUMNS: [&str; 10] = [
    "arm", "versus", "side", "params", "metric", "stat", "value", "low", "high", "unit",
];

#[derive(Serialize)]
struct Row {
    arm: String,
    /// Empty, unless the figure is `arm` minus this one.
    versus: String,
    side: String,
    params: String,
    metric: String,
    stat: String,
    value: f64,
    low: Option<f64>,
    high: Option<f64>,
    unit: String,
}

impl Row {
    fn new(arm: &impl ToString, params: &str, key: Key, estimate: Estimate, clock: Unit) -> Self {
        let Estimate { value, margin } = estimate;
        Self {
            arm: arm.to_string(),
            versus: String::new(),
            side: key.side.to_string(),
            params: params.into(),
            metric: key.metric.to_string(),
            stat: key.stat.to_string(),
            value: rounded(value),
            low: margin.map(|margin| rounded(value - margin)),
            high: margin.map(|margin| rounded(value + margin)),
            unit: key.unit(clock).to_string(),
        }
    }

    fn versus(self, other: &Label) -> Self {
        Self {
            versus: other.to_string(),
            ..self
        }
    }
}

/// To three decimals. Adding zero turns -0 into 0.
fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0 + 0.0
}

/// Pairs are split by spaces, so a value's own spaces are percent-encoded.
fn params(params: &KeyValues) -> String {
    let mut pairs = Vec::new();
    for (name, value) in params.iter() {
        let mut pair = String::new();
        for c in format!("{name}={value}").chars() {
            if c == '%' || c.is_ascii_whitespace() || c.is_ascii_control() {
                pair += &format!("%{:02X}", c as u8);
            } else {
                pair.push(c);
            }
        }
        pairs.push(pair);
    }
    pairs.join(" ")
}

fn rows(findings: &Findings) -> Vec<Row> {
    let Some(comparison) = &findings.across else {
        let cases = findings.cases.iter().enumerate();
        let rows =
            cases.flat_map(|(at, case)| rows_of_case(findings, at, &params(&case.shown_params)));
        return with_answer_first(rows.collect(), findings);
    };
    let tagged = |case: &Case| {
        let mut settings = case.shown_params.clone();
        settings.merge(&tag("", &findings.sources[case.source]));
        settings
    };
    let mut rows = Vec::new();
    for (at, case) in findings.cases.iter().enumerate() {
        rows.extend(rows_of_case(findings, at, &params(&tagged(case))));
    }
    let of_change_in = |case: usize| {
        let mut settings = tagged(&findings.cases[case]);
        settings.merge(&tag("versus-", &findings.sources[0]));
        params(&settings)
    };
    let changes = comparison.rows.iter().flat_map(|row| row.changes());
    for change in changes.sorted_by_key(|change| change.column) {
        let Subject::Arm(label) = &change.row.subject else {
            continue;
        };
        let params = of_change_in(change.after.case);
        let (key, estimate) = (change.row.key, change.difference.estimate);
        rows.push(Row::new(label, &params, key, estimate, findings.unit()).versus(label));
    }
    for contrast in &findings.profiles.contrasts {
        if contrast.before.case != contrast.after.case {
            let params = of_change_in(contrast.after.case);
            rows.extend(profile::of_change(findings, contrast, &params));
        }
    }
    rows
}

/// The setting by which a comparison's rows tell their source.
fn tag(prefix: &str, source: &Source) -> KeyValues {
    let kind = if source.is_kernel { "kernel" } else { "file" };
    let mut tag = KeyValues::default();
    tag.set(format!("{prefix}{kind}"), &source.name);
    tag
}

fn rows_of_case(findings: &Findings, place: usize, params: &str) -> Vec<Row> {
    let case = &findings.cases[place];
    let mut rows = Vec::new();
    if let Some(distance) = case.distance {
        rows.push(Row::new(
            &"",
            params,
            Key::CPU_DISTANCE,
            distance,
            case.unit,
        ));
    }
    if let Some(gauged) = case.origin.gauged() {
        for (key, value) in [
            (Key::QUIET, 100.0 * gauged.quiet_share),
            (Key::USED, 100.0 * gauged.used_share()),
            (Key::FREQUENCY, gauged.frequency.round()),
        ] {
            let exact = Estimate {
                value,
                margin: None,
            };
            rows.push(Row::new(&"", params, key, exact, case.unit));
        }
    }
    for arm in &case.arms {
        for &(key, estimate) in &arm.figures {
            let row = |estimate| Row::new(&arm.label, params, key, estimate, case.unit);
            rows.push(row(estimate));
            for (other, differences) in &arm.differences {
                let difference = differences.iter().find(|(known, _)| *known == key);
                rows.extend(difference.map(|(_, estimate)| row(*estimate).versus(other)));
            }
        }
        rows.extend(profile::of_arm(findings, place, arm, params));
    }
    rows
}

/// Moves each case's linearization cost to the top.
fn with_answer_first(mut rows: Vec<Row>, findings: &Findings) -> Vec<Row> {
    let mut cases = findings.cases.iter();
    let Some(linearization) = cases.find_map(|case| case.linearization.as_ref()) else {
        return rows;
    };
    let arms = linearization.arms.each_ref().map(Label::to_string);
    let Key { side, metric, stat } = Key::ENTRY;
    let figure = [side.to_string(), metric.to_string(), stat.to_string()];
    rows.sort_by_key(|row| {
        let is_the_pair = arms.contains(&row.arm) && arms.contains(&row.versus);
        let is_the_answer = is_the_pair && [&row.side, &row.metric, &row.stat] == figure.each_ref();
        !is_the_answer
    });
    rows
}

pub fn as_json(findings: &Findings) -> Result<String> {
    let json = serde_json::json!({ "figures": rows(findings) });
    Ok(serde_json::to_string_pretty(&json)? + "\n")
}

pub fn as_csv(findings: &Findings) -> Result<String> {
    let number = |value: Option<f64>| value.map(|value| value.to_string()).unwrap_or_default();
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record(COLUMNS)?;
    for row in rows(findings) {
        out.write_record([
            &as_text(&row.arm),
            &as_text(&row.versus),
            &row.side,
            &as_text(&row.params),
            &row.metric,
            &as_text(&row.stat),
            &row.value.to_string(),
            &number(row.low),
            &number(row.high),
            &row.unit,
        ])?;
    }
    Ok(String::from_utf8(out.into_inner()?)?)
}

pub fn facts_as_csv(facts: &[(String, String)]) -> Result<String> {
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record(["name", "value"])?;
    for (name, fact) in facts {
        out.write_record([as_text(name), as_text(fact)])?;
    }
    Ok(String::from_utf8(out.into_inner()?)?)
}

/// A spreadsheet would run a cell that starts like a formula. An apostrophe makes it text.
fn as_text(cell: &str) -> String {
    if cell.trim_start().starts_with(['=', '+', '-', '@']) {
        format!("'{cell}")
    } else {
        cell.into()
    }
}
