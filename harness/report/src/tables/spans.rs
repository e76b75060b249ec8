//! The percentiles of a case's times.

use itertools::Itertools;
use strum::VariantArray;

use crate::document::{Block, Table};
use crate::numbers::{self, count, number, or_missing};
use crate::titles::{self, titled, with_notes};
use hookbench_analysis::{ArmFindings, CaseFindings};
use hookbench_record::model::{Fact, Key, Metric, Side, Stat, Verdict};

pub const SHOWN: [Stat; 3] = [Stat::P50, Stat::P90, Stat::P99];

fn percentiles(side: Side, metric: Metric) -> [Key; 3] {
    SHOWN.map(|stat| Key { side, metric, stat })
}

fn add_arm(table: &mut Table, arm: &ArmFindings, keys: &[Key]) {
    let cells = keys.iter().map(|&key| numbers::cells(arm.get(key)));
    table.row_with_margins(&arm.label, cells);
}

fn title_of_span(case: &CaseFindings, metric: Metric, end: &str) -> String {
    let title = format!("{metric}, {} per skb: tracepoint to {end}", case.unit);
    titles::titled_for_both_sides(&title, case)
}

/// A table of `entry` on both sides, with the rows that `fill` adds and then the linearization cost.
fn of_entry(prefix: &str, case: &CaseFindings, fill: impl Fn(&mut Table, &[Key])) -> Table {
    let title = prefix.to_string() + &title_of_span(case, Metric::Entry, "first instruction");
    let table = Table::new(title, "arm").group(Side::Receiver, SHOWN);
    let mut table = table.group(Side::Sender, SHOWN);
    let keys = Side::BOTH
        .map(|side| percentiles(side, Metric::Entry))
        .concat();
    fill(&mut table, &keys);
    if let Some(linearization) = &case.linearization {
        let name = match linearization.is_estimate {
            true => "linearization (est.)",
            false => "linearization cost",
        };
        let costs = keys.iter().map(|&key| linearization.cost(key));
        table.row_with_margins(name, costs.map(numbers::difference_cells));
    }
    table
}

/// Every hook on both sides, as in the table that was first posted to netdev. `prefix` names the case.
/// The whole cost is there too if the answer compares that.
pub fn of_the_copy(prefix: &str, case: &CaseFindings) -> Option<Block> {
    let mut table = of_entry(prefix, case, |table, keys| {
        for arm in case.arms.iter().filter(|arm| arm.receiver.is_some()) {
            match case.linearization {
                Some(_) => table.row(
                    &arm.label,
                    keys.iter().map(|&key| numbers::value(arm.get(key))),
                ),
                None => add_arm(table, arm, keys),
            }
        }
    });
    if case.headline.is_some() && case.cost == Key::CPU_PER_PACKET {
        table = table.with_margins("whole cost", ["CPU"]);
        for row in &mut table.rows {
            let arm = case.arms.iter().find(|arm| arm.label.to_string() == row[0]);
            row.extend(arm.map_or(Default::default(), |arm| numbers::cells(arm.get(case.cost))));
        }
    }
    table.into_block()
}

pub fn entry(case: &CaseFindings) -> Option<Block> {
    of_entry("", case, |table, keys| {
        case.arms.iter().for_each(|arm| add_arm(table, arm, keys));
        for control in case.arms.iter().filter(|arm| arm.label.is_null_control()) {
            let first = case
                .arms
                .iter()
                .find(|of| of.label.arm == control.label.arm);
            let gaps = keys.iter().map(|&key| control.minus(first?, key));
            let name = format!("null: {}", control.label);
            table.row_with_margins(name, gaps.map(numbers::difference_cells));
        }
    })
    .into_block()
}

pub fn total(case: &CaseFindings) -> Option<Block> {
    let title = title_of_span(case, Metric::Total, "the program's return");
    let table = Table::new(title, "arm").with_margins(Side::Receiver, SHOWN);
    let mut table = table.with_margins(Side::Sender, [Stat::P50]);
    let mut keys = percentiles(Side::Receiver, Metric::Total).to_vec();
    keys.push(Key::sender(Metric::Total, Stat::P50));
    for arm in &case.arms {
        let cells = keys.iter().flat_map(|&key| numbers::cells(arm.get(key)));
        table.row(&arm.label, cells);
    }
    table.into_block()
}

pub fn latency(case: &CaseFindings) -> Option<Block> {
    let pacing = match case.params.rate {
        Some(rate) => format!("open-loop at {rate}/s"),
        None => "unpaced, so with queueing".into(),
    };
    let title = format!("application latency, {}: {pacing}", case.unit);
    let cpus = match case.facts.get(Fact::LatencyCpus) {
        Some(cpus) => Some(format!("on {cpus} CPUs")),
        None => titles::cache_state(&[case]),
    };
    let title = with_notes(&title, [cpus, titles::windows(&[case], Key::ONEWAY)]);
    let table = Table::new(title, "arm").group(Metric::Rtt, SHOWN);
    let mut table = table.group(Metric::Oneway, SHOWN);
    let rtt = percentiles(Side::Sender, Metric::Rtt);
    let keys = [rtt, percentiles(Side::Receiver, Metric::Oneway)].concat();
    for arm in &case.arms {
        add_arm(&mut table, arm, &keys);
    }
    table.into_block()
}

pub fn by_verdict(case: &CaseFindings) -> Option<Block> {
    let title = format!("receiver's total by verdict, {} per skb", case.unit);
    let table = Table::new(titled(&title, [case]), "arm").columns(["verdict"]);
    let mut table = table.with_margins("", SHOWN);
    for (arm, &verdict) in case.arms.iter().cartesian_product(Verdict::VARIANTS) {
        let figures = percentiles(Side::Receiver, Metric::TotalOf(verdict)).map(|key| arm.get(key));
        if figures[0].is_some() {
            let cells = figures.into_iter().flat_map(numbers::cells);
            table.row(&arm.label, [verdict.to_string()].into_iter().chain(cells));
        }
    }
    table.into_block()
}

pub fn per_cpu(case: &CaseFindings) -> Option<Block> {
    let title = format!("receiver per CPU, {} per skb: all rounds pooled", case.unit);
    let mut table = Table::new(titled(&title, [case]), "arm")
        .columns(["CPU", "skbs"])
        .group("entry", ["p50", "p99"])
        .group("total", ["p50", "p99"]);
    for arm in &case.arms {
        for on in &arm.per_cpu {
            let times = on
                .times
                .iter()
                .flatten()
                .map(|of| or_missing(of.map(number)));
            let cells = [on.cpu.to_string(), count(on.skbs)];
            table.row(&arm.label, cells.into_iter().chain(times));
        }
    }
    table.into_block()
}
