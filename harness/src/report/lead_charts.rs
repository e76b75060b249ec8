//! The one or two plots at the top of a page: the figures that answer its question, with their intervals.

use anyhow::Result;

use super::charts::{Drawn, chart};
use super::decision::{self, Choice, Decision};
use super::document::Block;
use super::linearization::Linearization;
use super::overview::Question;
use super::render::intervals::{self, Mark};
use super::render::marks::Style;
use super::{Analysed, setup};
use crate::model::{Key, Kind, Metric, Side, Stat, param};

const OWN: Key = Key {
    side: Side::Receiver,
    metric: Metric::Own,
    stat: Stat::P50,
};

/// A row for each arm.
pub(super) fn of_case(case: &Analysed, kind: Kind) -> Result<Vec<Block>> {
    let cases = std::slice::from_ref(case);
    let keys = match kind {
        Kind::Tx => vec![Key::PER_PACKET],
        Kind::Run if case.params().has(param::BASELINE) => vec![OWN],
        Kind::Run => vec![Key::ENTRY, ranking_key(cases)],
    };
    let mut blocks = Vec::new();
    for key in keys {
        let mut rows = Vec::new();
        let mut marks = Vec::new();
        for (index, arm) in Drawn::all(case).iter().enumerate() {
            if let Some(estimate) = arm.summary.get(key) {
                marks.push(Mark {
                    row: rows.len(),
                    lane: 0,
                    style: arm.style(index),
                    estimate,
                });
                rows.push(arm.legend());
            }
        }
        blocks.extend(chart(
            title(key),
            intervals::draw(&rows, &case.unit.to_string(), &marks, &[])?,
        ));
    }
    Ok(blocks)
}

/// A row for each case.
pub(super) fn of_sweep(cases: &[Analysed], question: Question) -> Result<Vec<Block>> {
    let charts = match question {
        Question::WhichHook => [savings(cases)?, by_arm(cases, ranking_key(cases))?],
        Question::CostOfTheCopy => [copies(cases)?, by_arm(cases, Key::ENTRY)?],
        Question::WhichVersion => [by_arm(cases, OWN)?, None],
        Question::WhichMode => [by_arm(cases, Key::PER_PACKET)?, None],
    };
    Ok(charts.into_iter().flatten().collect())
}

/// What the hooks were ranked by, in the first case that ranked them.
fn ranking_key(cases: &[Analysed]) -> Key {
    let key = |case| match Decision::of(case).choice {
        Choice::Contest(contest) => Some(contest.ranking.key),
        Choice::Unopposed(ranking) => Some(ranking.key),
        Choice::Withheld(_) => None,
    };
    cases.iter().find_map(key).unwrap_or(cases[0].span)
}

fn title(key: Key) -> String {
    let figure = match key {
        OWN => "The program's own time (p50)".into(),
        Key::ENTRY => "Time to reach the program (receiver entry p50)".into(),
        Key::PER_PACKET => "Cost per delivered packet".into(),
        Key::CPU_PER_PACKET | Key::CPU_PER_WIRE_PACKET => {
            format!("Cost {}", decision::measure(key).replacen("of", "in", 1))
        }
        _ => format!("Cost {}", decision::measure(key)),
    };
    format!("{figure}, with 95% intervals")
}

fn copies(cases: &[Analysed]) -> Result<Option<Block>> {
    let cost = |case: &Analysed| Some(Linearization::of(case)?.headline()?.estimate);
    one_for_each(
        cases,
        "Linearization cost (receiver p50), with 95% intervals",
        cost,
    )
}

fn savings(cases: &[Analysed]) -> Result<Option<Block>> {
    let saving = |case: &Analysed| match Decision::of(case).choice {
        Choice::Contest(contest) => Some(contest.saving.estimate),
        _ => None,
    };
    one_for_each(
        cases,
        "What the table's best hook saves, with 95% intervals",
        saving,
    )
}

fn one_for_each(
    cases: &[Analysed],
    title: &str,
    figure: impl Fn(&Analysed) -> Option<crate::stats::Estimate>,
) -> Result<Option<Block>> {
    let mark = |(row, case)| {
        Some(Mark {
            row,
            lane: 0,
            style: Style::default(),
            estimate: figure(case)?,
        })
    };
    let marks: Vec<Mark> = cases.iter().enumerate().filter_map(mark).collect();
    let svg = intervals::draw(
        &setup::short_names(cases),
        &cases[0].unit.to_string(),
        &marks,
        &[],
    )?;
    Ok(chart(title.into(), svg))
}

fn by_arm(cases: &[Analysed], key: Key) -> Result<Option<Block>> {
    let mut legend: Vec<(String, Style)> = Vec::new();
    let mut marks = Vec::new();
    for (row, case) in cases.iter().enumerate() {
        for (index, arm) in Drawn::all(case).iter().enumerate() {
            let Some(estimate) = arm.summary.get(key) else {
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
        &setup::short_names(cases),
        &cases[0].unit.to_string(),
        &marks,
        &legend,
    )?;
    Ok(chart(title, svg))
}
