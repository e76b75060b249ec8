//! Which charts a page has for its cases, and their data.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::document::Block;
use super::names::{self, Names};
use super::render::intervals::{self, IntervalMark};
use super::render::marks::Style;
use super::render::plot::{self, AxisScale::*, Curve};
use hookbench_analysis::stats::Estimate;
use hookbench_analysis::{ArmFindings, CaseFindings, Curves, Findings, Points};
use hookbench_record::model::{Key, Kind, Metric, Side, Unit};

/// An arm as the plots show it. It has one colour and shape in every chart, even where others are absent.
pub struct PlottedArm<'a> {
    pub arm: &'a ArmFindings,
    pub name: String,
    pub style: Style,
}

impl<'a> PlottedArm<'a> {
    pub fn new((index, arm): (usize, &'a ArmFindings)) -> Self {
        let name = arm.label.to_string();
        let style = Style::new(index, arm.fault.is_some());
        Self { arm, name, style }
    }

    pub fn legend(&self) -> String {
        let remark = if self.style.is_ruled_out {
            " (ruled out)"
        } else {
            ""
        };
        format!("{}{remark}", self.name)
    }

    fn curve(&self, points: Points) -> Curve {
        let name = self.legend();
        let style = self.style;
        Curve {
            name,
            style,
            points,
        }
    }
}

pub fn of_case(case: &CaseFindings) -> Result<Vec<Block>> {
    let arms = Vec::from_iter(case.arms.iter().enumerate().map(PlottedArm::new));
    of_arms(&arms, case.unit, "")
}

/// For each case of a comparison, the arms of all its sources together.
pub fn side_by_side(findings: &Findings) -> Result<Vec<Block>> {
    let mut counterparts = BTreeMap::<usize, BTreeSet<usize>>::new();
    for row in findings.across.iter().flat_map(|across| &across.rows) {
        let cases = row.cells.iter().flatten().map(|cell| cell.case);
        counterparts.entry(row.case).or_default().extend(cases);
    }
    let sources = names::of_sources(findings);
    let names = Names::of(findings, counterparts.keys().copied());
    let mut blocks = Vec::new();
    for (index, cases) in counterparts.values().enumerate() {
        let mut arms = Vec::new();
        for case in cases.iter().map(|&case| &findings.cases[case]) {
            for mut arm in (arms.len()..).zip(&case.arms).map(PlottedArm::new) {
                arm.name += &format!(", {}", sources[case.source]);
                arms.push(arm);
            }
        }
        blocks.extend(of_arms(&arms, findings.unit(), &names.only_for(&[index]))?);
    }
    Ok(blocks)
}

/// The cumulative distribution of one of [`Curves::METRICS`] in each of a case's arms.
pub fn distribution(
    case: &CaseFindings,
    metric: (Side, Metric),
    which: &str,
) -> Result<Option<Block>> {
    let arms = Vec::from_iter(case.arms.iter().enumerate().map(PlottedArm::new));
    distribution_in(&arms, metric, case.unit, which)
}

fn distribution_in(
    arms: &[PlottedArm],
    metric: (Side, Metric),
    unit: Unit,
    which: &str,
) -> Result<Option<Block>> {
    let index = Curves::METRICS.iter().position(|of| *of == metric);
    let curve = |of: &PlottedArm| Some(of.curve(of.arm.curves.cdfs[index?].clone()));
    let curves = arms.iter().filter_map(curve).collect();
    let svg = plot::lines((&unit.to_string(), Log), ("% at or below", Linear), curves)?;
    Ok(chart(
        format!("Distribution of {}{which}", name_of(metric)),
        svg,
    ))
}

fn name_of((side, metric): (Side, Metric)) -> String {
    match metric {
        Metric::Rtt => "round trip".into(),
        Metric::Oneway => "one-way latency".into(),
        _ => format!("{side} {metric}"),
    }
}

/// `which` ends each title.
fn of_arms(arms: &[PlottedArm], clock: Unit, which: &str) -> Result<Vec<Block>> {
    let unit = &*clock.to_string();
    let mut blocks = Vec::new();
    let lines = |title, x, y, points: &dyn Fn(&Curves) -> &Points| {
        let curves = arms
            .iter()
            .map(|of| of.curve(points(&of.arm.curves).clone()));
        plot::lines(x, y, curves.collect()).map(|svg| chart(title, svg))
    };
    for (index, metric) in Curves::METRICS.into_iter().enumerate() {
        blocks.extend(distribution_in(arms, metric, clock, which)?);
        let title = format!("Tail of {}{which}", name_of(metric));
        blocks.extend(lines(title, ("percentile", Tail), (unit, Log), &|of| {
            &of.tails[index]
        })?);
    }
    let title = format!("Receiver entry p50{which}, round by round");
    let x = ("round", Linear);
    blocks.extend(lines(title, x, (unit, Linear), &|of| &of.entry_by_round)?);
    let (name, unit) = match clock {
        Unit::Ns => ("Rate", "packets per second"),
        Unit::Instructions => ("Cost per packet", unit),
    };
    let title = format!("{name}{which}, round by round");
    blocks.extend(lines(title, x, (unit, Linear), &|of| {
        &of.throughput_by_round
    })?);
    let svg = reasons_for_copying(arms)?;
    blocks.extend(chart(format!("Why skbs were copied{which}"), svg));
    Ok(blocks)
}

pub fn chart(title: String, svg: Option<String>) -> Option<Block> {
    Some(Block::Chart {
        title,
        svg: svg?,
        is_wide: false,
    })
}

fn reasons_for_copying(arms: &[PlottedArm]) -> Result<Option<String>> {
    let rows = ["copied", "cloned", "non-linear", "short headroom"].map(String::from);
    let (mut legend, mut marks) = (Vec::new(), Vec::new());
    for (arm, of) in arms.iter().filter_map(|of| Some((of, of.arm.receiver?))) {
        let counts = [of.copied, of.cloned, of.nonlinear, of.short_headroom];
        for (row, count) in counts.into_iter().enumerate() {
            let share = Estimate::exact(100.0 * of.share(count));
            marks.push(IntervalMark::new([row, legend.len()], arm.style, share));
        }
        legend.push((arm.legend(), arm.style));
    }
    intervals::draw(&rows, "% of the receiver's skbs", marks, &legend)
}

/// A chart for each set of cases that differ in size alone.
pub fn by_size(findings: &Findings) -> Result<Vec<Block>> {
    let key = match findings.kind {
        Kind::Run => Key::PER_WIRE_PACKET,
        Kind::Tx => Key::PER_PACKET,
    };
    let mut sweeps = BTreeMap::<String, Vec<(usize, &CaseFindings)>>::new();
    for case in &findings.cases {
        let rest = case.shown_without(|of| (of.size, of.mtu) = (None, None));
        let sweep = sweeps.entry(names::settings(&rest, &[])).or_default();
        sweep.extend(case.params.size.map(|size| (size, case)));
    }
    let mut blocks = Vec::new();
    for (title, mut sweep) in sweeps.into_iter().filter(|(_, sweep)| sweep.len() > 1) {
        sweep.sort_by_key(|(size, _)| *size);
        let mut curves = Vec::new();
        for mut plotted in sweep[0].1.arms.iter().enumerate().map(PlottedArm::new) {
            let mut points = Vec::new();
            for (size, case) in &sweep {
                if let Some(arm) = case.labelled(&plotted.arm.label) {
                    plotted.style.is_ruled_out |= arm.fault.is_some();
                    points.extend(arm.value(key).map(|cost| (*size as f64, cost)));
                }
            }
            curves.push(plotted.curve(points));
        }
        let unit = format!("{} per packet", findings.unit());
        let svg = plot::lines(("frame bytes", Linear), (&unit, Linear), curves)?;
        blocks.extend(chart(format!("Cost against size: {title}"), svg));
    }
    Ok(blocks)
}
