//! The one or two plots at the top of a page: the figures that answer its question, with their intervals.

use anyhow::Result;

use super::charts::{Drawn, chart};
use super::document::Block;
use super::names::Names;
use super::render::intervals::{self, Mark};
use super::render::marks::Style;
use super::words;
use crate::analysis::{Case, Estimate, Findings, Role};
use hookbench_record::model::{Key, Question};

pub fn of(findings: &Findings) -> Result<Vec<Block>> {
    let cost = findings.cases[0].measures.cost;
    let charts = match (findings.question, &findings.cases[..]) {
        (Question::DidItChange, _) => [changes(findings)?, None],
        (Question::WhichMode, [case]) => [of_case(case, cost)?, None],
        (Question::WhichMode, _) => [by_arm(findings, cost)?, None],
        (Question::WhichHook, [case]) => [of_case(case, cost)?, of_case(case, Key::ENTRY)?],
        (Question::WhichHook, _) => [savings(findings)?, by_arm(findings, cost)?],
        (Question::CostOfCopy, [case]) => [of_case(case, Key::ENTRY)?, of_case(case, cost)?],
        (Question::CostOfCopy, _) => [copies(findings)?, by_arm(findings, Key::ENTRY)?],
    };
    Ok(charts.into_iter().flatten().collect())
}

/// A row for each arm.
fn of_case(case: &Case, key: Key) -> Result<Option<Block>> {
    let mut rows = Vec::new();
    let mut marks = Vec::new();
    for (index, arm) in Drawn::all(case).iter().enumerate() {
        if let Some(estimate) = arm.arm.get(key) {
            marks.push(Mark {
                row: rows.len(),
                lane: 0,
                style: arm.style(index),
                estimate,
            });
            rows.push(arm.legend());
        }
    }
    let svg = intervals::draw(&rows, &case.unit.to_string(), &marks, &[])?;
    Ok(chart(title(key), svg))
}

fn title(key: Key) -> String {
    format!("{}, with 95% intervals", words::figures::name(key))
}

fn changes(findings: &Findings) -> Result<Option<Block>> {
    let comparison = findings.comparison();
    let all: Vec<_> = comparison
        .iter()
        .flat_map(|of| of.changes(Role::Headline))
        .collect();
    let cases: Vec<&Case> = all
        .iter()
        .map(|change| &findings.cases[change.after.case])
        .collect();
    let names = Names::of(findings, &cases)
        .and(
            all.iter()
                .map(|change| words::figures::subject(&change.row.subject)),
        )
        .and(all.iter().map(|change| change.row.key.stat.to_string()));
    let estimates = all.iter().map(|change| change.difference.in_percent());
    one_for_each(
        &names,
        "%",
        "The table's changes, with their intervals",
        estimates,
    )
}

fn copies(findings: &Findings) -> Result<Option<Block>> {
    let cost = |case: &Case| Some(case.linearization.as_ref()?.cost(Key::ENTRY)?.estimate);
    let title = "Linearization cost (receiver p50), with 95% intervals";
    let unit = findings.unit().to_string();
    one_for_each(
        &Names::of_cases(findings),
        &unit,
        title,
        findings.cases.iter().map(cost),
    )
}

fn savings(findings: &Findings) -> Result<Option<Block>> {
    let saving = |case: &Case| Some(case.advice.as_ref()?.contest()?.saving.estimate);
    let title = "What the table's hook saves, with 95% intervals";
    let unit = findings.unit().to_string();
    one_for_each(
        &Names::of_cases(findings),
        &unit,
        title,
        findings.cases.iter().map(saving),
    )
}

fn one_for_each(
    names: &Names,
    axis: &str,
    title: &str,
    estimates: impl Iterator<Item = Option<Estimate>>,
) -> Result<Option<Block>> {
    let mark = |(row, estimate): (usize, Option<Estimate>)| {
        Some(Mark {
            row,
            lane: 0,
            style: Style::default(),
            estimate: estimate?,
        })
    };
    let marks: Vec<Mark> = estimates.enumerate().filter_map(mark).collect();
    let svg = intervals::draw(&names.all(), axis, &marks, &[])?;
    Ok(chart(title.into(), svg))
}

/// A row for each case.
fn by_arm(findings: &Findings, key: Key) -> Result<Option<Block>> {
    let mut legend: Vec<(String, Style)> = Vec::new();
    let mut marks = Vec::new();
    for (row, case) in findings.cases.iter().enumerate() {
        for (index, arm) in Drawn::all(case).iter().enumerate() {
            let Some(estimate) = arm.arm.get(key) else {
                continue;
            };
            let lane = legend
                .iter()
                .position(|(name, _)| *name == arm.name)
                .unwrap_or_else(|| {
                    let is_taken = legend.iter().any(|(_, style)| style.index == index);
                    let index = if is_taken {
                        case.arms.len() + legend.len()
                    } else {
                        index
                    };
                    legend.push((
                        arm.name.clone(),
                        Style {
                            index,
                            is_ruled_out: false,
                        },
                    ));
                    legend.len() - 1
                });
            marks.push(Mark {
                row,
                lane,
                style: arm.style(legend[lane].1.index),
                estimate,
            });
        }
    }
    let mut title = title(key);
    if marks.iter().any(|mark| mark.style.is_ruled_out) {
        title += ". Hollow marks are ruled out";
    }
    let svg = intervals::draw(
        &Names::of_cases(findings).all(),
        &findings.unit().to_string(),
        &marks,
        &legend,
    )?;
    Ok(chart(title, svg))
}
