//! Every figure as one tidy table.

mod profile;
mod row;

use anyhow::Result;
use itertools::Itertools;

use hookbench_analysis::stats::Estimate;
use hookbench_analysis::{CaseFindings, Findings, RowSubject, WindowSet};
use hookbench_record::model::{ArmName, Key, KeyValues, Metric, Stat};
use row::{CsvRow, RowKey};

const COLUMNS: [&str; 10] = [
    "arm", "versus", "side", "params", "metric", "stat", "value", "low", "high", "unit",
];

/// Pairs are split by spaces, so a value's own spaces are percent-encoded.
fn encoded(params: &KeyValues) -> String {
    let encode = |mut text: String, c: char| {
        match c == '%' || c == ' ' || c.is_ascii_control() {
            true => text += &format!("%{:02X}", c as u8),
            false => text.push(c),
        }
        text
    };
    let pair = |(name, value)| {
        format!("{name}={value}")
            .chars()
            .fold(String::new(), encode)
    };
    params.iter().map(pair).join(" ")
}

/// A case's `params` column. In a comparison it names the case's source, and for a change the first too.
fn params(findings: &Findings, case: usize, is_change: bool) -> String {
    let mut params = findings.cases[case].shown_params.clone();
    let own = findings
        .across
        .as_ref()
        .map(|_| ("", findings.cases[case].source));
    for (prefix, source) in own.into_iter().chain(is_change.then_some(("versus-", 0))) {
        let source = &findings.sources[source];
        let kind = if source.is_kernel { "kernel" } else { "file" };
        params.set(format!("{prefix}{kind}"), &source.name);
    }
    encoded(&params)
}

fn rows(findings: &Findings) -> Vec<CsvRow> {
    let mut rows = Vec::from_iter(findings.cases.iter().flat_map(|of| of_case(findings, of)));
    let Some(comparison) = &findings.across else {
        return with_answer_first(rows, findings);
    };
    let changes = comparison.rows.iter().flat_map(|row| row.changes());
    for change in changes.sorted_by_key(|change| change.column) {
        if let RowSubject::Arm(arm) = &change.row.subject {
            let params = params(findings, change.after.case, true);
            let at = RowKey::new(&params, findings).of(arm, Some(arm));
            rows.push(at.row(change.row.key, change.difference.estimate));
        }
    }
    for diff in &findings.profiles.diffs {
        if diff.before.case != diff.after.case {
            let params = params(findings, diff.after.case, true);
            let arm = &diff.after.label;
            let at = RowKey::new(&params, findings).of(arm, Some(arm));
            rows.extend(profile::of_diff(at, diff, 1.0));
        }
    }
    rows
}

fn of_case(findings: &Findings, case: &CaseFindings) -> Vec<CsvRow> {
    let params = params(findings, case.index, false);
    let at = RowKey::new(&params, findings);
    let mut rows = Vec::from_iter(case.distance.map(|of| at.row(Key::CPU_DISTANCE, of)));
    if let Some(probe) = case.origin.probe() {
        let quiet = 100.0 * probe.quiet_share;
        let used = if probe.used == WindowSet::Quiet {
            quiet
        } else {
            100.0
        };
        let figures = [
            (Key::QUIET, quiet),
            (Key::USED, used),
            (Key::FREQUENCY, probe.frequency.round()),
        ];
        rows.extend(figures.map(|(key, value)| at.row(key, Estimate::exact(value))));
        let sender = Key::sender(Metric::Machine, Stat::Used);
        rows.extend(
            case.windows
                .has_all_of_sender()
                .then(|| at.row(sender, Estimate::exact(100.0))),
        );
    }
    let stolen = case
        .windows
        .stolen
        .map(|stolen| (Key::STOLEN, stolen.share));
    let spent = findings.sources[case.source].time_spent;
    let measuring = spent.map(|of| {
        (
            Key::MEASURING,
            of.in_windows as f64 / of.in_all.max(1) as f64,
        )
    });
    let shares = stolen.into_iter().chain(measuring);
    rows.extend(shares.map(|(key, share)| at.row(key, Estimate::exact(100.0 * share))));
    for (index, arm) in case.arms.iter().enumerate() {
        let later = &case.arms[index + 1..];
        for &(key, estimate) in &arm.figures {
            rows.push(at.of(&arm.label, None).row(key, estimate));
            for other in later {
                let at = at.of(&arm.label, Some(&other.label));
                rows.extend(arm.minus(other, key).map(|gap| at.row(key, gap.estimate)));
            }
        }
        for (&(key, _), other) in arm.figures.iter().cartesian_product(later) {
            let at = at.of(&arm.label, Some(&other.label));
            let ratio = key.ratio().zip(arm.over(other, key));
            rows.extend(ratio.map(|(key, ratio)| at.row(key, ratio)));
        }
        rows.extend(profile::of_arm(at, case.index, arm, later));
    }
    rows
}

/// Moves each case's linearization cost to the top.
fn with_answer_first(mut rows: Vec<CsvRow>, findings: &Findings) -> Vec<CsvRow> {
    if let Some(linearization) = findings
        .cases
        .iter()
        .flat_map(|of| &of.linearization)
        .next()
    {
        let arms = linearization.arms.each_ref().map(ArmName::to_string);
        let Key { side, metric, stat } = Key::ENTRY;
        let figure = [side.to_string(), metric.to_string(), stat.to_string()];
        rows.sort_by_key(|row| {
            let is_the_pair = arms.contains(&row.arm) && arms.contains(&row.versus);
            !(is_the_pair && [&row.side, &row.metric, &row.stat] == figure.each_ref())
        });
    }
    rows
}

pub fn as_json(findings: &Findings) -> Result<String> {
    let json = serde_json::json!({ "figures": rows(findings) });
    Ok(serde_json::to_string_pretty(&json)? + "\n")
}

pub fn as_csv(findings: &Findings) -> Result<String> {
    let number = |value: Option<f64>| value.map(|value| value.to_string()).unwrap_or_default();
    let cells = |row: CsvRow| {
        let texts = [
            row.arm, row.versus, row.side, row.params, row.metric, row.stat,
        ];
        let numbers = [Some(row.value), row.low, row.high].map(number);
        [&texts.map(|text| as_text(&text))[..], &numbers, &[row.unit]].concat()
    };
    written(&COLUMNS, rows(findings).into_iter().map(cells))
}

pub fn facts_as_csv(facts: &[(String, String)]) -> Result<String> {
    let rows = facts.iter().map(|(a, b)| vec![as_text(a), as_text(b)]);
    written(&["name", "value"], rows)
}

fn written(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Result<String> {
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record(header)?;
    for row in rows {
        out.write_record(row)?;
    }
    Ok(String::from_utf8(out.into_inner()?)?)
}

/// A spreadsheet would run a cell that starts like a formula. An apostrophe makes it text.
fn as_text(cell: &str) -> String {
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{cell}", if is_formula { "'" } else { "" })
}
