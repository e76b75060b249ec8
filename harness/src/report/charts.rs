//! Which charts a page has, and their data.

use std::collections::BTreeMap;

use anyhow::Result;

use super::document::Block;
use super::render::intervals::{self, Mark};
use super::render::marks::Style;
use super::render::plot::{self, Axis, Scale, Series};
use super::{Analysed, behaviour, setup};
use crate::model::{Key, Kind, Metric, Side, Unit, param};
use crate::record::{Clock, Histogram, Round};
use crate::stats::{Estimate, FEWEST_BEYOND, Summary};

/// An arm as the plots show it.
pub(super) struct Drawn<'a> {
    pub name: String,
    pub summary: &'a Summary<'a>,
    is_ruled_out: bool,
}

impl<'a> Drawn<'a> {
    pub fn all(case: &'a Analysed) -> Vec<Self> {
        let drawn = |summary: &'a Summary<'a>| Self {
            name: summary.label().to_string(),
            summary,
            is_ruled_out: behaviour::objection(case, summary).is_some(),
        };
        case.arms.iter().map(drawn).collect()
    }

    pub fn legend(&self) -> String {
        let mark = if self.is_ruled_out { RULED_OUT } else { "" };
        format!("{}{mark}", self.name)
    }

    pub fn style(&self, index: usize) -> Style {
        Style {
            index,
            is_ruled_out: self.is_ruled_out,
        }
    }
}

const RULED_OUT: &str = " (ruled out)";

type Points = Vec<(f64, f64)>;

const LATENCIES: [(&str, Side, Metric); 4] = [
    ("receiver entry", Side::Receiver, Metric::Entry),
    ("receiver total", Side::Receiver, Metric::Total),
    ("round trip", Side::Sender, Metric::Rtt),
    ("one-way latency", Side::Receiver, Metric::Oneway),
];

pub(super) fn of_arms(arms: &[Drawn], clock: &Clock) -> Result<Vec<Block>> {
    let unit = clock.unit.to_string();
    let mut blocks = Vec::new();
    for (name, side, metric) in LATENCIES {
        let pooled: Vec<_> = arms
            .iter()
            .map(|arm| arm.summary.pooled(side, metric))
            .collect();
        let curves = series(arms, pooled.iter().map(|all| cumulative(all, clock)));
        let y = Axis::new("% at or below", Scale::Linear);
        let svg = plot::lines(Axis::new(&unit, Scale::Log), y, curves)?;
        blocks.extend(chart(format!("Distribution of {name}, rounds pooled"), svg));

        let tails = series(arms, pooled.iter().map(|all| tail(all, clock)));
        let x = Axis::new("percentile", Scale::Tail);
        let svg = plot::lines(x, Axis::new(&unit, Scale::Log), tails)?;
        blocks.extend(chart(format!("Tail of {name}"), svg));
    }
    let entry = |round: &Round| {
        round
            .receiver
            .as_ref()?
            .entry
            .distribution(clock.resolution)
            .quantile(0.5)
    };
    blocks.extend(round_by_round(arms, "Receiver entry p50", &unit, entry)?);
    let rate = |round: &Round| {
        round
            .delivery
            .as_ref()
            .map(|got| got.per_second(got.packets))
    };
    let cost = |round: &Round| {
        round
            .delivery
            .as_ref()
            .map(|got| got.elapsed as f64 / got.packets as f64)
    };
    blocks.extend(match clock.unit {
        Unit::Ns => round_by_round(arms, "Rate", "packets per second", rate)?,
        Unit::Instructions => round_by_round(arms, "Cost per packet", &unit, cost)?,
    });
    blocks.extend(reasons_for_copying(arms)?);
    Ok(blocks)
}

pub(super) fn chart(title: String, svg: Option<String>) -> Option<Block> {
    Some(Block::Chart {
        title,
        svg: svg?,
        is_wide: false,
    })
}

/// Gives each arm its points. An arm has one colour and shape in every chart, even where others are absent.
fn series(arms: &[Drawn], points: impl Iterator<Item = Points>) -> Vec<Series> {
    let mut all = Vec::new();
    for (index, (arm, points)) in arms.iter().zip(points).enumerate() {
        if !points.is_empty() {
            all.push(Series {
                name: arm.legend(),
                style: arm.style(index),
                points,
            });
        }
    }
    all
}

/// Values, each with the percentage of the samples at or below it.
fn cumulative(histogram: &Histogram, clock: &Clock) -> Points {
    const STEPS: u32 = 200;
    let distribution = histogram.distribution(clock.resolution);
    let fractions = (1..STEPS).map(|step| f64::from(step) / f64::from(STEPS));
    let point = |fraction| Some((distribution.quantile(fraction)?, fraction * 100.0));
    fractions.filter_map(point).collect()
}

/// For "one sample in N lies beyond this value": N, and the value.
fn tail(histogram: &Histogram, clock: &Clock) -> Points {
    const STEPS: u32 = 48;
    const STEPS_PER_DECADE: f64 = 10.0;

    let distribution = histogram.distribution(clock.resolution);
    let count = histogram.count() as f64;
    (0..STEPS)
        .map(|step| 2.0 * 10f64.powf(f64::from(step) / STEPS_PER_DECADE))
        .take_while(|odds| odds * FEWEST_BEYOND <= count)
        .filter_map(|odds| Some((odds, distribution.quantile(1.0 - 1.0 / odds)?)))
        .collect()
}

/// Every round is drawn, also those that the figures leave out.
fn round_by_round(
    arms: &[Drawn],
    name: &str,
    y_title: &str,
    value_of: impl Fn(&Round) -> Option<f64>,
) -> Result<Option<Block>> {
    let points = arms.iter().map(|arm| {
        let numbered = (1..).zip(&arm.summary.arm.rounds);
        numbered
            .filter_map(|(number, round)| Some((f64::from(number), value_of(round)?)))
            .collect()
    });
    let x = Axis::new("round", Scale::Linear);
    let svg = plot::lines(x, Axis::new(y_title, Scale::Linear), series(arms, points))?;
    Ok(chart(format!("{name}, round by round"), svg))
}

fn reasons_for_copying(arms: &[Drawn]) -> Result<Option<Block>> {
    let rows = ["copied", "cloned", "non-linear", "short headroom"].map(String::from);
    let mut legend = Vec::new();
    let mut marks = Vec::new();
    for (index, arm) in arms.iter().enumerate() {
        let Some(counts) = arm.summary.counts(Side::Receiver) else {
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
    let svg = intervals::draw(&rows, "% of the receiver's skbs", &marks, &legend)?;
    Ok(chart("Why skbs were copied".into(), svg))
}

/// A chart for each set of cases that differ in size alone.
pub(super) fn by_size(cases: &[Analysed], kind: Kind, unit: Unit) -> Result<Vec<Block>> {
    let key = match kind {
        Kind::Run => Key::PER_WIRE_PACKET,
        Kind::Tx => Key::PER_PACKET,
    };
    let mut sweeps = BTreeMap::<String, Vec<(usize, &Analysed)>>::new();
    for case in cases {
        if let Some(size) = case.params().get(param::SIZE) {
            let rest = case.params().without(param::SIZE).without(param::MTU);
            sweeps
                .entry(setup::title(&rest))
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
        for (index, label) in smallest.arms.iter().map(Summary::label).enumerate() {
            let points = sweep.iter().filter_map(|(size, case)| {
                let cost = case.labelled(label)?.value(key)?;
                Some((*size as f64, cost))
            });
            let is_ruled_out = sweep.iter().any(|(_, case)| {
                case.labelled(label)
                    .is_some_and(|arm| behaviour::objection(case, arm).is_some())
            });
            lines.push(Series {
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
