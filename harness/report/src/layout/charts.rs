//! Which charts a page has, and their data.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::document::Block;
use super::names;
use super::render::intervals::{self, Mark};
use super::render::marks::Style;
use super::render::plot::{self, Axis, Curve, Scale};
use crate::analysis::{Arm, Case, Estimate, Findings, Points};
use hookbench_record::model::{Key, Kind, Metric, Unit};

/// An arm as the plots show it.
pub struct Drawn<'a> {
    pub name: String,
    pub arm: &'a Arm,
}

impl<'a> Drawn<'a> {
    pub fn all(case: &'a Case) -> Vec<Self> {
        let drawn = |arm: &'a Arm| Self {
            name: arm.label.to_string(),
            arm,
        };
        case.arms.iter().map(drawn).collect()
    }

    pub fn legend(&self) -> String {
        let mark = if self.arm.fault.is_some() {
            RULED_OUT
        } else {
            ""
        };
        format!("{}{mark}", self.name)
    }

    pub fn style(&self, index: usize) -> Style {
        Style {
            index,
            is_ruled_out: self.arm.fault.is_some(),
        }
    }
}

const RULED_OUT: &str = " (ruled out)";

pub fn of_case(case: &Case) -> Result<Vec<Block>> {
    of_arms(&Drawn::all(case), case.unit, "")
}

/// For each case of a comparison, the arms of all its sources together.
pub fn side_by_side(findings: &Findings) -> Result<Vec<Block>> {
    let sources = names::of_sources(findings);
    let rows = findings
        .across
        .iter()
        .flat_map(|comparison| &comparison.rows);
    let mut counterparts = BTreeMap::<usize, BTreeSet<usize>>::new();
    for row in rows {
        let cases = row.cells.iter().flatten().map(|cell| cell.case);
        counterparts.entry(row.case).or_default().extend(cases);
    }
    let firsts: Vec<&Case> = counterparts
        .keys()
        .map(|&case| &findings.cases[case])
        .collect();
    let case_names = names::Names::of(findings, &firsts);
    let mut blocks = Vec::new();
    for (index, places) in counterparts.values().enumerate() {
        let mut arms = Vec::new();
        for case in places.iter().map(|&place| &findings.cases[place]) {
            for mut arm in Drawn::all(case) {
                arm.name += &format!(", {}", sources[case.source]);
                arms.push(arm);
            }
        }
        blocks.extend(of_arms(
            &arms,
            findings.unit(),
            &case_names.only_for(&[index]),
        )?);
    }
    Ok(blocks)
}

/// `which` ends each title.
fn of_arms(arms: &[Drawn], clock: Unit, which: &str) -> Result<Vec<Block>> {
    let unit = clock.to_string();
    let curves = || arms.iter().map(|drawn| &drawn.arm.curves);
    let mut blocks = Vec::new();
    let spreads = curves().take(1).flat_map(|curves| &curves.spreads);
    for (index, spread) in spreads.enumerate() {
        let name = match spread.metric {
            Metric::Rtt => "round trip".into(),
            Metric::Oneway => "one-way latency".into(),
            metric => format!("receiver {metric}"),
        };
        let cumulative = series(
            arms,
            curves().map(|of| of.spreads[index].cumulative.clone()),
        );
        let y = Axis::new("% at or below", Scale::Linear);
        let svg = plot::lines(Axis::new(&unit, Scale::Log), y, cumulative)?;
        blocks.extend(chart(format!("Distribution of {name}{which}"), svg));

        let tails = series(arms, curves().map(|of| of.spreads[index].tail.clone()));
        let x = Axis::new("percentile", Scale::Tail);
        let svg = plot::lines(x, Axis::new(&unit, Scale::Log), tails)?;
        blocks.extend(chart(format!("Tail of {name}{which}"), svg));
    }
    let (throughput, its_unit) = match clock {
        Unit::Ns => ("Rate", "packets per second"),
        Unit::Instructions => ("Cost per packet", unit.as_str()),
    };
    let entries = series(arms, curves().map(|of| of.entry_by_round.clone()));
    let throughputs = series(arms, curves().map(|of| of.throughput_by_round.clone()));
    for (name, unit, lines) in [
        ("Receiver entry p50", unit.as_str(), entries),
        (throughput, its_unit, throughputs),
    ] {
        let x = Axis::new("round", Scale::Linear);
        let svg = plot::lines(x, Axis::new(unit, Scale::Linear), lines)?;
        blocks.extend(chart(format!("{name}{which}, round by round"), svg));
    }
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

/// Gives each arm its points. An arm has one colour and shape in every chart, even where others are absent.
fn series(arms: &[Drawn], points: impl Iterator<Item = Points>) -> Vec<Curve> {
    let mut all = Vec::new();
    for (index, (arm, points)) in arms.iter().zip(points).enumerate() {
        if !points.is_empty() {
            all.push(Curve {
                name: arm.legend(),
                style: arm.style(index),
                points,
            });
        }
    }
    all
}

fn reasons_for_copying(arms: &[Drawn]) -> Result<Option<String>> {
    let rows = ["copied", "cloned", "non-linear", "short headroom"].map(String::from);
    let mut legend = Vec::new();
    let mut marks = Vec::new();
    for (index, arm) in arms.iter().enumerate() {
        let Some(counts) = arm.arm.receiver else {
            continue;
        };
        let in_rows = [
            counts.copied,
            counts.cloned,
            counts.nonlinear,
            counts.short_headroom,
        ];
        for (row, count) in in_rows.into_iter().enumerate() {
            let estimate = Estimate {
                value: 100.0 * counts.share(count),
                margin: None,
            };
            marks.push(Mark {
                row,
                lane: legend.len(),
                style: arm.style(index),
                estimate,
            });
        }
        legend.push((arm.legend(), arm.style(index)));
    }
    intervals::draw(&rows, "% of the receiver's skbs", &marks, &legend)
}

/// A chart for each set of cases that differ in size alone.
pub fn by_size(findings: &Findings) -> Result<Vec<Block>> {
    let unit = findings.unit();
    let key = match findings.kind {
        Kind::Run => Key::PER_WIRE_PACKET,
        Kind::Tx => Key::PER_PACKET,
    };
    let mut sweeps = BTreeMap::<String, Vec<(usize, &Case)>>::new();
    for case in &findings.cases {
        if let Some(size) = case.params.size {
            let rest = case.shown_params.without("size").without("mtu");
            sweeps
                .entry(names::in_full(&rest))
                .or_default()
                .push((size, case));
        }
    }
    sweeps.retain(|_, sweep| sweep.len() > 1);
    let mut blocks = Vec::new();
    for (title, mut sweep) in sweeps {
        sweep.sort_by_key(|(size, _)| *size);
        let (_, smallest) = sweep[0];
        let mut lines = Vec::new();
        for (index, label) in smallest.arms.iter().map(|arm| &arm.label).enumerate() {
            let points = sweep.iter().filter_map(|(size, case)| {
                let cost = case.labelled(label)?.value(key)?;
                Some((*size as f64, cost))
            });
            let is_ruled_out = sweep
                .iter()
                .any(|(_, case)| case.labelled(label).is_some_and(|arm| arm.fault.is_some()));
            lines.push(Curve {
                name: format!("{label}{}", if is_ruled_out { RULED_OUT } else { "" }),
                style: Style {
                    index,
                    is_ruled_out,
                },
                points: points.collect(),
            });
        }
        let x = Axis::new("frame bytes", Scale::Linear);
        let y = Axis::new(&format!("{unit} per packet"), Scale::Linear);
        blocks.extend(chart(
            format!("Cost against size: {title}"),
            plot::lines(x, y, lines)?,
        ));
    }
    Ok(blocks)
}
