//! The tables of one case of `run`.

use std::collections::BTreeMap;

use strum::VariantArray;

use super::document::{Block, Table};
use super::numbers::{self, number, or_missing, percent};
use super::{Analysed, rates};
use crate::model::{Hook, Key, Link, Method, Metric, Side, Stat, Unit, Verdict, param};
use crate::record::Sample;
use crate::stats::{Estimate, Summary};

const SHOWN: [Stat; 3] = [Stat::P50, Stat::P90, Stat::P99];

pub(super) fn tables(case: &Analysed) -> Vec<Block> {
    let mut entry = per_skb(case, Metric::Entry, "first instruction");
    add_null_controls(&mut entry, case);
    let note = add_linearization_cost(&mut entry, case);
    let blocks = [
        entry.into_block(),
        note.map(Block::Paragraph),
        per_skb(case, Metric::Total, "the program's return").into_block(),
        skbs(case),
        verdicts(case),
        rates::of_run(case),
        latency(case),
        per_cpu(case),
    ];
    blocks.into_iter().flatten().collect()
}

/// The percentiles of one side and metric, as a group of columns.
struct Group {
    name: String,
    side: Side,
    metric: Metric,
}

impl Group {
    fn of_both_sides(metric: Metric) -> [Self; 2] {
        Side::BOTH.map(|side| Self {
            name: side.to_string(),
            side,
            metric,
        })
    }
}

fn keys(groups: &[Group]) -> impl Iterator<Item = Key> {
    groups
        .iter()
        .flat_map(|&Group { side, metric, .. }| SHOWN.map(|stat| Key { side, metric, stat }))
}

fn per_skb(case: &Analysed, metric: Metric, end_of_span: &str) -> Table {
    let title = format!(
        "{metric}, {} per skb: tracepoint to {end_of_span}",
        case.unit
    );
    percentiles(case, title, &Group::of_both_sides(metric))
}

pub(super) fn latency(case: &Analysed) -> Option<Block> {
    let pacing = match case.params().get(param::RATE) {
        Some(rate) => format!("open-loop at {rate}/s"),
        None => "unpaced, so with queueing".into(),
    };
    let mut groups = Vec::new();
    for (side, metric) in [
        (Side::Sender, Metric::Rtt),
        (Side::Receiver, Metric::Oneway),
    ] {
        if case.arms.iter().any(|arm| {
            arm.has(Key {
                side,
                metric,
                stat: Stat::N,
            })
        }) {
            groups.push(Group {
                name: metric.to_string(),
                side,
                metric,
            });
        }
    }
    let title = format!("application latency, {}: {pacing}", case.unit);
    percentiles(case, title, &groups).into_block()
}

fn percentiles(case: &Analysed, title: String, groups: &[Group]) -> Table {
    let mut table = Table::new(title, "arm");
    for group in groups {
        table = table.grouped_columns(&group.name, SHOWN);
    }
    for summary in &case.arms {
        let figures = keys(groups).map(|key| summary.get(key)).collect();
        add_figures(
            &mut table,
            &summary.label().to_string(),
            figures,
            numbers::value,
        );
    }
    table
}

/// Adds a row and a row of its margins, unless there is nothing to put in them.
fn add_figures(
    table: &mut Table,
    name: &str,
    figures: Vec<Option<Estimate>>,
    write: fn(Option<Estimate>) -> String,
) {
    if figures.iter().any(Option::is_some) {
        table.row(name, figures.iter().copied().map(write));
        table.margin_row(figures.into_iter().map(numbers::margin));
    }
}

/// Adds the `entry` of `a` minus that of `b`.
fn add_difference(table: &mut Table, name: &str, a: &Summary, b: &Summary) {
    let groups = Group::of_both_sides(Metric::Entry);
    let differences = keys(&groups).map(|key| a.minus(b, key)).collect();
    add_figures(table, name, differences, numbers::difference);
}

fn add_null_controls(table: &mut Table, case: &Analysed) {
    for control in case
        .arms
        .iter()
        .filter(|summary| summary.label().is_null_control())
    {
        if let Some(first) = case.arm(control.label().arm.clone()) {
            add_difference(table, &format!("null: {}", control.label()), control, first);
        }
    }
}

/// Returns how it was made.
fn add_linearization_cost(table: &mut Table, case: &Analysed) -> Option<String> {
    let copying = case.arm(Hook::Xdpgeneric)?;
    if let Some(nolinear) = case.arm(Hook::XdpgenericNolinear) {
        add_difference(table, "linearization cost", copying, nolinear);
        let method = nolinear.arm.method.map_or("unknown", <&str>::from);
        return Some(format!(
            "The linearization cost is xdpgeneric minus xdpgeneric-nolinear (method: {method}), \
             round by round."
        ));
    }
    if !case.case.skipped(Hook::XdpgenericNolinear) {
        return None;
    }
    add_difference(
        table,
        "linearization (est.)",
        copying,
        case.arm(Hook::ClsBpf)?,
    );
    let note = "With no xdpgeneric-nolinear here, the linearization cost is an estimate: the \
        entry of xdpgeneric minus that of cls_bpf, which doesn't copy. It is off by the \
        difference between the two hooks' dispatch.";
    Some(note.into())
}

fn skbs(case: &Analysed) -> Option<Block> {
    let is_merged = case
        .receiver_counts()
        .any(|counts| counts.wire_packets > counts.seen);
    let on_device = case.params().get(param::LINK) == Some(Link::Dev);
    let cost_heading = match case.unit {
        Unit::Ns => "ns/wire pkt",
        Unit::Instructions => "insns/wire pkt",
    };
    let mut table = Table::new("receiver's skbs, as observed", "arm")
        .columns(["copied"])
        .grouped_columns("on arrival", ["cloned", "nonlin", "<256 B"])
        .columns(["B/skb", "lost", cost_heading, "headroom", "sender copied"]);
    for summary in &case.arms {
        let Some(counts) = summary.counts(Side::Receiver) else {
            continue;
        };
        let cost = if is_merged {
            summary.value(Key::PER_WIRE_PACKET)
        } else {
            None
        };
        let mean_headroom = on_device.then(|| counts.share(counts.headroom));
        // The knob still copies cloned skbs, which the sender's often are.
        let uses_knob = summary.arm.method == Some(Method::Knob);
        let senders = if uses_knob {
            summary.counts(Side::Sender)
        } else {
            None
        };
        let cells = [
            percent(counts.share(counts.copied)),
            percent(counts.share(counts.cloned)),
            percent(counts.share(counts.nonlinear)),
            percent(counts.share(counts.short_headroom)),
            number(summary.pooled(Side::Receiver, Metric::Length).mean()),
            number(counts.lost as f64),
            or_missing(cost.map(number)),
            or_missing(mean_headroom.map(number)),
            or_missing(senders.map(|counts| percent(counts.share(counts.copied)))),
        ];
        table.row(summary.label(), cells);
    }
    table.into_block()
}

/// Shown only where something was not passed.
fn verdicts(case: &Analysed) -> Option<Block> {
    if case
        .receiver_counts()
        .all(|counts| counts.pass >= counts.seen)
    {
        return None;
    }
    let mut table = Table::new("receiver's verdicts", "arm")
        .columns(["skbs"])
        .columns(Verdict::VARIANTS);
    for summary in &case.arms {
        let Some(counts) = summary.counts(Side::Receiver) else {
            continue;
        };
        let mut cells = vec![number(counts.seen as f64)];
        for (_, count) in counts.verdicts() {
            let share = (count > 0).then(|| percent(counts.share(count)));
            cells.push(or_missing(share));
        }
        table.row(summary.label(), cells);
    }
    table.into_block()
}

fn per_cpu(case: &Analysed) -> Option<Block> {
    let title = format!("receiver per CPU, {} per skb: all rounds pooled", case.unit);
    let mut table = Table::new(title, "arm")
        .columns(["CPU", "skbs"])
        .grouped_columns("entry", ["p50", "p99"])
        .grouped_columns("total", ["p50", "p99"]);
    for summary in &case.arms {
        let mut pooled = BTreeMap::<u32, Sample>::new();
        for (cpu, sample) in summary
            .samples(Side::Receiver)
            .flat_map(|sample| &sample.per_cpu)
        {
            pooled.entry(*cpu).or_default().add(sample);
        }
        for (cpu, sample) in pooled.iter().filter(|(_, sample)| sample.counts.seen > 0) {
            let mut cells = vec![cpu.to_string(), number(sample.counts.seen as f64)];
            for histogram in [&sample.entry, &sample.total] {
                let distribution = histogram.distribution(summary.tick);
                for fraction in [0.5, 0.99] {
                    cells.push(or_missing(distribution.quantile(fraction).map(number)));
                }
            }
            table.row(summary.label(), cells);
        }
    }
    table.into_block()
}
