//! Which charts a page has, and their data.

use std::collections::BTreeMap;

use anyhow::Result;

use super::document::Block;
use super::render::plot::{self, Axis, Scale, Series};
use super::{Analysed, rates, setup};
use crate::record::{Clock, Histogram, Kind, Round, Side, Unit};
use crate::stats::{Key, Summary};

type Points = Vec<(f64, f64)>;
type Pick = fn(&Round) -> Option<&Histogram>;

const LATENCIES: [(&str, Pick); 4] = [
    ("receiver entry", |round| round.receiver.as_ref().map(|sample| &sample.entry)),
    ("receiver total", |round| round.receiver.as_ref().map(|sample| &sample.total)),
    ("round trip", |round| round.rtt.as_ref()),
    ("one-way latency", |round| round.oneway.as_ref()),
];

fn chart(title: String, svg: Option<String>) -> Option<Block> {
    svg.map(|svg| Block::Chart { title, svg, is_wide: false })
}

pub(super) fn of_arms(arms: &[(String, &Summary)], clock: &Clock) -> Result<Vec<Block>> {
    let unit = clock.unit.name();
    let series = |points: &dyn Fn(usize, &Summary) -> Points| -> Vec<Series> {
        let one = |(colour, (name, arm)): (usize, &(String, &Summary))| Series {
            name: name.clone(),
            colour,
            points: points(colour, arm),
        };
        arms.iter().enumerate().map(one).filter(|series| !series.points.is_empty()).collect()
    };
    let mut blocks = Vec::new();
    for (name, pick) in LATENCIES {
        let pooled = arms.iter().map(|(_, summary)| {
            let mut all = Histogram::default();
            summary.arm.rounds.iter().filter_map(pick).for_each(|histogram| all.add(histogram));
            (all.count() as f64, all.distribution(clock.resolution))
        });
        let pooled: Vec<_> = pooled.collect();
        let cumulative = series(&|at, _| {
            (1..200)
                .map(|step| f64::from(step) / 200.0)
                .map(|p| (pooled[at].1.quantile(p), p * 100.0))
                .collect()
        });
        let svg = plot::lines(
            Axis(unit.into(), Scale::Log),
            Axis("% at or below".into(), Scale::Linear),
            cumulative,
        )?;
        blocks.extend(chart(format!("Distribution of {name}, all rounds pooled"), svg));
        // A tail is drawn only as far out as ten samples still lie beyond it.
        let odds = || (0..48).map(|step| 2.0 * 10f64.powf(f64::from(step) / 10.0));
        let tail = series(&|at, _| {
            odds()
                .take_while(|odds| odds * 10.0 <= pooled[at].0)
                .map(|odds| (odds, pooled[at].1.quantile(1.0 - 1.0 / odds)))
                .collect()
        });
        blocks.extend(chart(
            format!("Tail of {name}"),
            plot::lines(
                Axis("percentile".into(), Scale::Tail),
                Axis(unit.into(), Scale::Log),
                tail,
            )?,
        ));
    }

    let throughput = if clock.unit == Unit::Ns {
        ("Rate", "packets per second")
    } else {
        ("Cost per packet", unit)
    };
    for (key, (name, y_title)) in [
        (Key::ENTRY, ("Receiver entry p50", unit)),
        (rates::throughput_key(clock.unit), throughput),
    ] {
        let rounds = series(&|_, summary| {
            (1..)
                .map(f64::from)
                .zip(summary.rounds(key).unwrap_or_default().iter().copied())
                .collect()
        });
        let svg = plot::lines(
            Axis("round".into(), Scale::Linear),
            Axis(y_title.into(), Scale::Linear),
            rounds,
        )?;
        blocks.extend(chart(format!("{name}, round by round"), svg));
    }

    let reasons = series(&|_, summary| {
        let shares = summary.counts(Side::Receiver).map(|c| {
            [c.copied, c.cloned, c.nonlinear, c.short_headroom].map(|n| 100.0 * c.share(n))
        });
        (0..).map(f64::from).zip(shares.into_iter().flatten()).collect()
    });
    let groups = ["copied", "cloned", "non-linear", "short headroom"];
    let svg = (!reasons.is_empty())
        .then(|| plot::bars(&groups, "% of the receiver's skbs", &reasons))
        .transpose()?;
    blocks.extend(chart("Why skbs were copied".into(), svg));
    Ok(blocks)
}

/// A chart for each set of cases that differ in size alone.
pub(super) fn by_size(cases: &[Analysed], kind: Kind, unit: Unit) -> Result<Vec<Block>> {
    let key = if kind == Kind::Run { Key::PER_WIRE_PACKET } else { Key::PER_PACKET };
    let mut sweeps = BTreeMap::<String, Vec<(f64, &Analysed)>>::new();
    for case in cases {
        let mut rest = case.case.params.clone();
        rest.remove("mtu");
        if let Some(size) = rest.remove("size").and_then(|size| size.parse().ok()) {
            sweeps.entry(setup::title(&rest)).or_default().push((size, case));
        }
    }
    let mut blocks = Vec::new();
    for (title, mut sweep) in sweeps.into_iter().filter(|(_, sweep)| sweep.len() > 1) {
        sweep.sort_by(|a, b| a.0.total_cmp(&b.0));
        let series = sweep[0].1.arms.iter().enumerate().map(|(colour, first)| {
            let points = sweep
                .iter()
                .filter_map(|(size, case)| Some((*size, case.arm(&first.arm.label)?.value(key)?)));
            Series { name: first.arm.label.clone(), colour, points: points.collect() }
        });
        let y = Axis(format!("{} per packet", unit.name()), Scale::Linear);
        blocks.extend(chart(
            format!("Cost against size: {title}"),
            plot::lines(Axis("frame bytes".into(), Scale::Linear), y, series.collect())?,
        ));
    }
    Ok(blocks)
}
