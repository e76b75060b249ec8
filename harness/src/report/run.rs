//! The tables of one case of `run`.

use std::collections::BTreeMap;

use strum::VariantArray;

use super::baseline::Versions;
use super::document::{Block, Table};
use super::linearization::Linearization;
use super::numbers::{self, MISSING, number, or_missing, percent};
use super::{Analysed, advice, device, outcome, rates};
use crate::model::{Key, Link, Method, Metric, Side, Stat, Unit, Verdict, fact, param};
use crate::record::Sample;
use crate::stats::{FEWEST_BEYOND, Summary};

const SHOWN: [Stat; 3] = [Stat::P50, Stat::P90, Stat::P99];

pub(super) fn tables(case: &Analysed) -> Vec<Block> {
    let note = Linearization::of(case).map(Linearization::how_it_is_made);
    let blocks = [
        versions(case),
        entry(case),
        note.map(Block::Paragraph),
        total(case),
        skbs(case),
        device::offloads_by_arm(case),
        verdicts(case),
        by_verdict(case),
        outcome::table(case),
        outcome::undelivered(case),
        rates::of_run(case),
        rates::cpu_per_packet(case),
        advice::table(case),
        latency(case),
        per_cpu(case),
        withheld_tails(case),
    ];
    blocks.into_iter().flatten().collect()
}

/// The table that bears out the case's first sentence, with one line for each arm.
pub(super) fn main_table(case: &Analysed) -> Option<Block> {
    if let Some(table) = versions(case) {
        Some(table)
    } else if Linearization::of(case).is_some() {
        in_brief(case, Metric::Entry)
    } else if let Some(table) = advice::table(case) {
        Some(table)
    } else if case.span == Key::PER_WIRE_PACKET {
        per_wire_packet(case)
    } else {
        in_brief(case, Metric::Total).or_else(|| rates::of_run(case))
    }
}

fn versions(case: &Analysed) -> Option<Block> {
    Versions::of(std::slice::from_ref(case), &[])?.table()
}

/// The receiver's percentiles and the sender's median, each with its margin beside it.
fn in_brief(case: &Analysed, metric: Metric) -> Option<Block> {
    let mut table = Table::new(title_of_span(case, metric), "arm");
    let mut keys = Vec::new();
    for (side, stats) in [(Side::Receiver, &SHOWN[..]), (Side::Sender, &[Stat::P50])] {
        for &stat in stats {
            let key = Key { side, metric, stat };
            if case.arms.iter().any(|summary| summary.has(key)) {
                table = table.grouped_columns(&side.to_string(), [&stat.to_string(), "+/-"]);
                keys.push(key);
            }
        }
    }
    for summary in &case.arms {
        if keys.iter().any(|&key| summary.has(key)) {
            table.row(
                summary.label(),
                keys.iter()
                    .flat_map(|&key| numbers::cells(summary.get(key))),
            );
        }
    }
    if let Some(linearization) = Linearization::of(case) {
        let costs = keys
            .iter()
            .map(|key| linearization.cost(key.side, key.stat));
        table.row(
            linearization.row_name(),
            costs.flat_map(numbers::difference_cells),
        );
    }
    table.into_block()
}

fn entry(case: &Analysed) -> Option<Block> {
    let mut table = per_skb(case, Metric::Entry);
    let groups = Group::of_both_sides(Metric::Entry);
    for control in case
        .arms
        .iter()
        .filter(|summary| summary.label().is_null_control())
    {
        if let Some(first) = case.arm(control.label().arm.clone()) {
            let cells =
                keys(&groups).map(|key| numbers::difference_cells(control.minus(first, key)));
            add_figures(&mut table, &format!("null: {}", control.label()), cells);
        }
    }
    if let Some(linearization) = Linearization::of(case) {
        let costs = keys(&groups).map(|key| linearization.cost(key.side, key.stat));
        add_figures(
            &mut table,
            linearization.row_name(),
            costs.map(numbers::difference_cells),
        );
    }
    table.into_block()
}

fn total(case: &Analysed) -> Option<Block> {
    per_skb(case, Metric::Total).into_block()
}

fn per_wire_packet(case: &Analysed) -> Option<Block> {
    let title = case.titled(format!(
        "receiver's mean total, {} per wire packet",
        case.unit
    ));
    let mut table = Table::new(title, "arm").columns(["cost", "+/-"]);
    for summary in case
        .arms
        .iter()
        .filter(|summary| summary.has(Key::PER_WIRE_PACKET))
    {
        table.row(
            summary.label(),
            numbers::cells(summary.get(Key::PER_WIRE_PACKET)),
        );
    }
    table.into_block()
}

fn withheld_tails(case: &Analysed) -> Option<Block> {
    let withholds = |summary: &Summary| {
        let mut tails = summary
            .keys()
            .flat_map(|key| SHOWN.map(|stat| Key { stat, ..key }));
        tails.any(|key| key.metric != Metric::Length && summary.withholds(key))
    };
    let note = format!(
        "A tail is withheld ({MISSING}) where fewer than {FEWEST_BEYOND} packets lie beyond it."
    );
    case.arms
        .iter()
        .any(withholds)
        .then_some(Block::Paragraph(note))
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

fn title_of_span(case: &Analysed, metric: Metric) -> String {
    let end = match metric {
        Metric::Entry => "first instruction",
        _ => "the program's return",
    };
    case.titled(format!(
        "{metric}, {} per skb: tracepoint to {end}",
        case.unit
    ))
}

fn per_skb(case: &Analysed, metric: Metric) -> Table {
    percentiles(
        case,
        title_of_span(case, metric),
        &Group::of_both_sides(metric),
    )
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
    let title = match case.case.facts.get(fact::LATENCY_CPUS) {
        Some(cpus) => format!("{title} (on {cpus} CPUs)"),
        None => case.titled(title),
    };
    percentiles(case, title, &groups).into_block()
}

fn percentiles(case: &Analysed, title: String, groups: &[Group]) -> Table {
    let mut table = Table::new(title, "arm");
    for group in groups {
        table = table.grouped_columns(&group.name, SHOWN);
    }
    for summary in &case.arms {
        let cells = keys(groups).map(|key| numbers::cells(summary.get(key)));
        add_figures(&mut table, &summary.label().to_string(), cells);
    }
    table
}

/// Adds a row of figures and a row of their margins, unless there is nothing to put in them.
fn add_figures(table: &mut Table, name: &str, cells: impl Iterator<Item = [String; 2]>) {
    let (figures, margins): (Vec<String>, Vec<String>) =
        cells.map(<(String, String)>::from).unzip();
    if figures.iter().any(|figure| figure != MISSING) {
        table.row(name, figures);
        table.margin_row(margins);
    }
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
    let mut table = Table::new(case.titled("receiver's skbs, as observed"), "arm")
        .columns(["copied"])
        .grouped_columns("on arrival", ["cloned", "nonlin", "<256 B"])
        .columns([
            "B/skb",
            "lost",
            cost_heading,
            "headroom",
            "timed",
            "sender copied",
        ]);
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
        let timed =
            (on_device && counts.arrived > 0).then(|| counts.seen as f64 / counts.arrived as f64);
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
            or_missing(timed.map(percent)),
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
    let mut table = Table::new(case.titled("receiver's verdicts"), "arm")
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

fn by_verdict(case: &Analysed) -> Option<Block> {
    let title = format!("receiver's total by verdict, {} per skb", case.unit);
    let mut table = Table::new(case.titled(title), "arm").columns(["verdict"]);
    for stat in SHOWN {
        table = table.columns([&stat.to_string(), "+/-"]);
    }
    for summary in &case.arms {
        for &verdict in Verdict::VARIANTS {
            let figures =
                SHOWN.map(|stat| summary.get(Key::receiver(Metric::TotalOf(verdict), stat)));
            if figures[0].is_some() {
                let cells = figures.into_iter().flat_map(numbers::cells);
                table.row(
                    summary.label(),
                    [verdict.to_string()].into_iter().chain(cells),
                );
            }
        }
    }
    table.into_block()
}

fn per_cpu(case: &Analysed) -> Option<Block> {
    let title = format!("receiver per CPU, {} per skb: all rounds pooled", case.unit);
    let mut table = Table::new(case.titled(title), "arm")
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
