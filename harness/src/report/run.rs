//! The tables of one case of `run`.

use std::collections::BTreeMap;

use super::document::{Block, Table};
use super::numbers::{self, number, percent};
use super::{Analysed, rates};
use crate::arm::name_of;
use crate::record::{Sample, Side, Unit};
use crate::stats::{Estimate, Key, Summary};

const SHOWN: [&str; 3] = ["p50", "p90", "p99"];
const INTERVAL_ROW: &str = "  +/- (95%)";

pub(super) fn tables(case: &Analysed, unit: Unit) -> Vec<Block> {
    let per_skb = |metric, span| {
        let title = format!("{metric}, {} per skb: tracepoint to {span}", unit.name());
        percentiles(case, title, &Side::BOTH.map(|side| (side.name(), side, metric)))
    };
    let mut entry = per_skb("entry", "first instruction");
    let note = add_differences(&mut entry, case);
    let mut blocks = Vec::from_iter(entry.into_block());
    blocks.extend(note.map(Block::Paragraph));
    let tables = [
        per_skb("total", "the program's return"),
        skbs(case, unit),
        verdicts(case),
        rates::table(case, unit, "none"),
    ];
    blocks.extend(
        tables
            .into_iter()
            .chain([latency(case, unit), per_cpu(case, unit)])
            .filter_map(Table::into_block),
    );
    blocks
}

pub(super) fn latency(case: &Analysed, unit: Unit) -> Table {
    let pacing = case
        .case
        .params
        .get("rate")
        .map_or("unpaced, so with queueing".into(), |rate| format!("open-loop at {rate}/s"));
    let groups = [("rtt", Side::Sender, "rtt"), ("oneway", Side::Receiver, "oneway")];
    let is_measured = |&(_, side, metric): &_| {
        case.arms.iter().any(|arm| arm.get(Key { side, metric, stat: "n" }).is_some())
    };
    let groups: Vec<_> = groups.into_iter().filter(is_measured).collect();
    percentiles(case, format!("application latency, {}: {pacing}", unit.name()), &groups)
}

/// A column group's name, and the side and metric that it shows.
type Group = (&'static str, Side, &'static str);

fn keys(groups: &[Group]) -> impl Iterator<Item = Key> {
    groups.iter().flat_map(|&(_, side, metric)| SHOWN.map(|stat| Key { side, metric, stat }))
}

fn percentiles(case: &Analysed, title: String, groups: &[Group]) -> Table {
    let mut table = groups
        .iter()
        .fold(Table::new(title, "arm"), |table, (name, ..)| table.columns(name, &SHOWN));
    for summary in &case.arms {
        add_row(
            &mut table,
            &summary.arm.label,
            keys(groups).map(|key| summary.get(key)).collect(),
            numbers::value,
        );
    }
    table
}

fn add_row(
    table: &mut Table,
    name: &str,
    cells: Vec<Option<Estimate>>,
    write: fn(Option<Estimate>) -> String,
) {
    if cells.iter().any(Option::is_some) {
        table.row(name, cells.iter().copied().map(write));
        table.row(INTERVAL_ROW, cells.into_iter().map(numbers::margin));
    }
}

/// Adds the linearization cost and the null controls. Returns how the former was made.
fn add_differences(table: &mut Table, case: &Analysed) -> Option<String> {
    let groups = Side::BOTH.map(|side| ("", side, "entry"));
    let mut add = |name: &str, a: &Summary, b: &Summary| {
        add_row(
            table,
            name,
            keys(&groups).map(|key| a.minus(b, key)).collect(),
            numbers::difference,
        );
    };
    for control in case.arms.iter().filter(|summary| summary.arm.label != summary.arm.name()) {
        if let Some(first) = case.arm(control.arm.name()) {
            add(&format!("null: {}", control.arm.label), control, first);
        }
    }
    let copying = case.arm("xdpgeneric")?;
    if let Some(nolinear) = case.arm("xdpgeneric-nolinear") {
        add("linearization cost", copying, nolinear);
        let method = nolinear.arm.method.as_ref().map_or("unknown".into(), name_of);
        return Some(format!(
            "The linearization cost is xdpgeneric minus xdpgeneric-nolinear (method: {method}), round by round."
        ));
    }
    case.case.skipped.get("xdpgeneric-nolinear")?;
    add("linearization (est.)", copying, case.arm("cls_bpf")?);
    Some(
        "With no xdpgeneric-nolinear here, the linearization cost is an estimate: the entry of xdpgeneric \
         minus that of cls_bpf, which doesn't copy. It is off by the difference between the two hooks' dispatch."
            .into(),
    )
}

fn skbs(case: &Analysed, unit: Unit) -> Table {
    let counts = || case.arms.iter().filter_map(|summary| summary.counts(Side::Receiver));
    let is_merged = counts().any(|counts| counts.wire_packets > counts.seen);
    let on_device = case.case.param("link") == "dev";
    let cost = format!("{}/wire pkt", if unit == Unit::Ns { "ns" } else { "insns" });
    let mut table = Table::new("receiver's skbs, as observed", "arm")
        .columns("", &["copied"])
        .columns("on arrival", &["cloned", "nonlin", "<256 B"])
        .columns("", &["B/skb", "lost", &cost, "headroom", "sender copied"]);
    for summary in &case.arms {
        let Some(counts) = summary.counts(Side::Receiver) else { continue };
        let shares = [counts.copied, counts.cloned, counts.nonlinear, counts.short_headroom]
            .map(|n| percent(counts.share(n)));
        let senders = summary
            .counts(Side::Sender)
            .filter(|_| summary.arm.method == Some(crate::arm::Method::Knob));
        let rest = [
            Some(number(summary.pooled(Side::Receiver, |sample| &sample.length).mean())),
            Some(number(counts.lost as f64)),
            summary.value(Key::PER_WIRE_PACKET).filter(|_| is_merged).map(number),
            on_device.then(|| number(counts.share(counts.headroom))),
            senders.map(|counts| percent(counts.share(counts.copied))),
        ];
        table.row(&summary.arm.label, shares.into_iter().chain(rest.map(numbers::or_missing)));
    }
    table
}

/// Shown only where something was not passed.
fn verdicts(case: &Analysed) -> Table {
    let names = crate::record::Counts::default().verdicts().map(|(name, _)| name);
    let mut table =
        Table::new("receiver's verdicts", "arm").columns("", &["skbs"]).columns("", &names);
    let counted: Vec<_> =
        case.arms.iter().filter_map(|s| Some((s.arm, s.counts(Side::Receiver)?))).collect();
    for (arm, counts) in
        counted.iter().filter(|_| counted.iter().any(|(_, counts)| counts.pass < counts.seen))
    {
        let shares = counts.verdicts().map(|(_, count)| {
            numbers::or_missing((count > 0).then(|| percent(counts.share(count))))
        });
        table.row(&arm.label, [number(counts.seen as f64)].into_iter().chain(shares));
    }
    table
}

fn per_cpu(case: &Analysed, unit: Unit) -> Table {
    let title = format!("receiver per CPU, {} per skb: all rounds pooled", unit.name());
    let mut table = Table::new(title, "arm")
        .columns("", &["CPU", "skbs"])
        .columns("entry", &["p50", "p99"])
        .columns("total", &["p50", "p99"]);
    for summary in &case.arms {
        let mut pooled = BTreeMap::<u32, Sample>::new();
        for (cpu, sample) in summary.samples(Side::Receiver).flat_map(|sample| &sample.per_cpu) {
            pooled.entry(*cpu).or_default().add(sample);
        }
        for (cpu, sample) in pooled.iter().filter(|(_, sample)| sample.counts.seen > 0) {
            let distributions = [&sample.entry, &sample.total]
                .map(|histogram| histogram.distribution(summary.tick));
            let figures = distributions
                .iter()
                .flat_map(|found| [0.5, 0.99].map(|at| number(found.quantile(at))));
            table.row(
                &summary.arm.label,
                [cpu.to_string(), number(sample.counts.seen as f64)].into_iter().chain(figures),
            );
        }
    }
    table
}
