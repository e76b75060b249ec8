//! What a packet costs in each arm, and how many get through.

use itertools::{Itertools, chain};

use crate::document::{Block, MARGIN, Priority, Table};
use crate::names::Names;
use crate::numbers;
use crate::titles::titled;
use crate::words::figures;
use hookbench_analysis::stats::Estimate;
use hookbench_analysis::{ArmFindings, CaseFindings, Findings};
use hookbench_record::model::{Key, Link, Offloads, Unit};

const MEGABITS_PER_BIT: f64 = 1e-6;

/// The figures that the advice rests on.
pub fn of_hooks(case: &CaseFindings) -> Option<Block> {
    with_prefix("", case)
}

/// The same, as one of two tables.
pub fn with_gro_state(case: &CaseFindings) -> Option<Block> {
    let is_on = case.params.offloads == Some(Offloads::Gro);
    with_prefix(if is_on { "GRO on: " } else { "GRO off: " }, case)
}

fn with_prefix(prefix: &str, case: &CaseFindings) -> Option<Block> {
    let cost = case.cost;
    let throughput = case.throughput;
    let reference = case.reference()?;
    let title = figures::with_unit(cost, case.unit);
    let title = format!("{prefix}{title}; diff is from {}", reference.label);
    // Under the instruction clock the whole cost is the same figure as the throughput.
    let has_throughput = case.unit == Unit::Ns || cost != Key::CPU_PER_PACKET;
    let other_rate = match throughput {
        Key::BPS => Key::PPS,
        _ => Key::BPS,
    };
    let mut table = Table::new(titled(&title, [case]), "arm")
        .with_margins("cost", [per_packet(case.unit), "diff"])
        .group("throughput", [heading(other_rate)])
        .priority(Priority::Low)
        .with_margins("throughput", [heading(throughput)])
        .priority(Priority::Medium)
        .with_margins("throughput", ["diff"]);
    for arm in &case.arms {
        let cells = chain!(
            numbers::cells(arm.get(cost)),
            numbers::difference_cells(arm.minus(reference, cost)),
            [numbers::value(rate(case, arm, other_rate))],
            numbers::cells(rate(case, arm, throughput).filter(|_| has_throughput)),
            numbers::change_cells(arm.minus(reference, throughput).filter(|_| has_throughput))
        );
        table.row(&arm.label, cells);
    }
    table.into_block()
}

/// A row for each case and mode of `tx`.
pub fn of_modes(findings: &Findings) -> Option<Block> {
    let cases = &findings.cases;
    let key = Key::throughput(findings.unit());
    let title = match findings.unit() {
        Unit::Ns => "rate, as delivered to the receiver",
        Unit::Instructions => "instructions per delivered packet, both ends",
    };
    let mut references = cases.iter().filter_map(|of| Some(&of.reference()?.label));
    let versus = match references.all_equal_value() {
        Ok(label) if key == Key::PPS => format!("pps vs {label}"),
        Ok(label) => format!("vs {label}"),
        Err(_) => "vs first".into(),
    };
    let mut table = Table::new(titled(title, cases), "mode")
        .columns([heading(key), MARGIN, "Mbit/s"])
        .priority(Priority::Low)
        .columns([per_packet(findings.unit())])
        .priority(Priority::Medium)
        .with_margins("", [&versus, "oneway p50"]);
    let measured = findings.cases_where(|case| !case.arms.is_empty());
    for (name, index) in Names::of(findings, measured.clone())
        .all()
        .iter()
        .zip(measured)
    {
        let case = &cases[index];
        let is_paced = cases[index].cost == Key::ONEWAY;
        for arm in &case.arms {
            let change = case.reference().and_then(|first| arm.minus(first, key));
            let cost = arm.get(Key::PER_PACKET).filter(|_| key != Key::PER_PACKET);
            let cells = chain!(
                numbers::cells(arm.get(key)),
                [rate(case, arm, Key::BPS), cost.filter(|_| !is_paced)].map(numbers::value),
                numbers::change_cells(change.filter(|_| !is_paced)),
                numbers::cells(arm.get(Key::ONEWAY).filter(|_| is_paced))
            );
            table.row(format!("{name} {}", arm.label).trim_start(), cells);
        }
    }
    table.into_block()
}

fn per_packet(unit: Unit) -> &'static str {
    match unit {
        Unit::Ns => "ns/pkt",
        Unit::Instructions => "insns/pkt",
    }
}

fn heading(rate: Key) -> &'static str {
    match rate {
        Key::BPS => "Mbit/s",
        Key::PPS => "pps",
        _ => per_packet(Unit::Instructions),
    }
}

/// In the unit of its heading.
fn rate(case: &CaseFindings, arm: &ArmFindings, key: Key) -> Option<Estimate> {
    let counts_bytes = case.params.link.is_none_or(Link::has_reliable_counters);
    match key {
        Key::BPS => counts_bytes.then_some(arm.get(key)?.times(MEGABITS_PER_BIT)),
        _ => arm.get(key),
    }
}
