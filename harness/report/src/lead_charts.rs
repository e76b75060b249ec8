//! The one or two plots at the top of a page: the figures that answer its question, or their distributions.

use anyhow::Result;

use super::charts::{PlottedArm, chart, distribution};
use super::document::Block;
use super::names::{self, Names};
use super::render::intervals::{self, IntervalMark};
use super::render::marks::Style;
use super::{short, words};
use hookbench_analysis::stats::Estimate;
use hookbench_analysis::{CaseFindings, Findings, Tier};
use hookbench_record::model::{Key, Metric, Question, Side};

const RECEIVERS_ENTRY: (Side, Metric) = (Side::Receiver, Metric::Entry);

pub fn of(findings: &Findings) -> Result<Vec<Block>> {
    let by_case = |title: &str, figure: fn(&CaseFindings) -> Option<Estimate>| {
        let names = Names::of_cases(findings);
        let unit = findings.unit().to_string();
        let title = format!("{title}, with 95% intervals");
        one_for_each(&names, &unit, title, findings.cases.iter().map(figure))
    };
    let saving = |case: &CaseFindings| Some(case.ranking()?.saving.estimate);
    let copy = |case: &CaseFindings| Some(case.linearization.as_ref()?.cost(Key::ENTRY)?.estimate);
    let cost = findings.cases[0].cost;
    let charts = match (findings.question, &findings.cases[..]) {
        (Question::DidItChange, _) => [changes(findings)?, None],
        (Question::WhichMode, [case]) => [of_case(case, cost)?, None],
        (Question::WhichMode, _) => [by_arm(findings, cost)?, None],
        (Question::WhichHook, [case]) => [
            of_case(case, cost)?,
            distribution(case, (Side::Receiver, Metric::Total), "")?,
        ],
        (Question::WhichHook, _) => [
            by_case("What the table's hook saves", saving)?,
            by_arm(findings, cost)?,
        ],
        (Question::CostOfCopy, [case]) => [
            distribution(case, RECEIVERS_ENTRY, "")?,
            distribution(case, (Side::Sender, Metric::Entry), "")?.or(of_case(case, cost)?),
        ],
        (Question::CostOfCopy, [first, second]) if short::has_table_for_each_case(findings) => {
            let of = |case: &CaseFindings| {
                distribution(
                    case,
                    RECEIVERS_ENTRY,
                    &names::for_case(findings, case.index),
                )
            };
            [of(first)?, of(second)?]
        }
        (Question::CostOfCopy, _) => [
            by_case("Linearization cost (receiver p50)", copy)?,
            by_arm(findings, Key::ENTRY)?,
        ],
    };
    Ok(charts.into_iter().flatten().collect())
}

/// Those that have the figure, with it.
fn arms_with(case: &CaseFindings, key: Key) -> impl Iterator<Item = (Estimate, PlottedArm<'_>)> {
    let arms = case.arms.iter().enumerate().map(PlottedArm::new);
    arms.filter_map(move |plotted| Some((plotted.arm.get(key)?, plotted)))
}

/// A row for each arm.
fn of_case(case: &CaseFindings, key: Key) -> Result<Option<Block>> {
    let (mut rows, mut marks) = (Vec::new(), Vec::new());
    for (estimate, arm) in arms_with(case, key) {
        marks.push(IntervalMark::new([rows.len(), 0], arm.style, estimate));
        rows.push(arm.legend());
    }
    let svg = intervals::draw(&rows, &case.unit.to_string(), marks, &[])?;
    Ok(chart(title(key), svg))
}

fn title(key: Key) -> String {
    format!("{}, with 95% intervals", words::figures::name(key))
}

fn changes(findings: &Findings) -> Result<Option<Block>> {
    let comparison = findings.comparison().into_iter();
    let all = Vec::from_iter(comparison.flat_map(|of| of.changes(Tier::Primary)));
    let names = Names::of(findings, all.iter().map(|change| change.after.case))
        .and(all.iter().map(|change| &change.row.subject))
        .and(all.iter().map(|change| change.row.key.stat));
    let estimates = all.iter().map(|change| change.difference.in_percent());
    let title = "The table's changes, with their intervals";
    one_for_each(&names, "%", title.into(), estimates)
}

fn one_for_each(
    names: &Names,
    axis: &str,
    title: String,
    estimates: impl Iterator<Item = Option<Estimate>>,
) -> Result<Option<Block>> {
    let mark = |(row, of): (_, Option<_>)| Some(IntervalMark::new([row, 0], Style::default(), of?));
    let marks = estimates.enumerate().filter_map(mark).collect();
    Ok(chart(
        title,
        intervals::draw(&names.all(), axis, marks, &[])?,
    ))
}

/// A row for each case.
fn by_arm(findings: &Findings, key: Key) -> Result<Option<Block>> {
    let (mut legend, mut marks) = (Vec::<(String, Style)>::new(), Vec::new());
    for case in &findings.cases {
        for (
            estimate,
            PlottedArm {
                name, mut style, ..
            },
        ) in arms_with(case, key)
        {
            let lane = legend.iter().take_while(|(of, _)| *of != name).count();
            if lane == legend.len() {
                if legend.iter().any(|(_, of)| of.index == style.index) {
                    style.index = case.arms.len() + lane;
                }
                legend.push((name, Style::new(style.index, false)));
            }
            style.index = legend[lane].1.index;
            marks.push(IntervalMark::new([case.index, lane], style, estimate));
        }
    }
    let mut title = title(key);
    if marks.iter().any(|mark| mark.style.is_ruled_out) {
        title += ". Hollow marks are ruled out";
    }
    let rows = Names::of_cases(findings).all();
    let unit = findings.unit().to_string();
    Ok(chart(title, intervals::draw(&rows, &unit, marks, &legend)?))
}
