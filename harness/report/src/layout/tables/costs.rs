//! What a packet costs in each arm, and how many get through.

use itertools::Itertools;

use crate::analysis::{Arm, Case, Estimate, Findings};
use crate::layout::document::{Block, Need, Table};
use crate::layout::names::{Names, titled};
use crate::layout::numbers;
use crate::layout::words::figures;
use hookbench_record::model::{Key, Unit};

const BITS_PER_MEGABIT: f64 = 1e6;

/// The figures that the advice rests on.
pub fn of_hooks(case: &Case) -> Option<Block> {
    let (cost, throughput) = (case.measures.cost, case.measures.throughput);
    let reference = case.reference()?;
    let title = format!(
        "{}; diff is from {}",
        figures::with_unit(cost, case.unit),
        reference.label
    );
    // Under the instruction clock the whole cost is the same figure as the throughput.
    let has_throughput = case.unit == Unit::Ns || cost != Key::CPU_PER_PACKET;
    let other_rate = if throughput == Key::BPS {
        Key::PPS
    } else {
        Key::BPS
    };
    let rates = "throughput";
    let mut table = Table::new(titled(title, [case]), "arm")
        .grouped_columns("cost", [per_packet(case.unit), "+/-", "diff", "+/-"])
        .grouped_columns(rates, [heading(other_rate)])
        .needed(Need::Least)
        .grouped_columns(rates, [heading(throughput), "+/-"])
        .needed(Need::Less)
        .grouped_columns(rates, ["diff", "+/-"]);
    for arm in &case.arms {
        let mut cells = numbers::cells(arm.get(cost)).to_vec();
        cells.extend(numbers::difference_cells(arm.minus(reference, cost)));
        cells.push(numbers::value(rate(case, arm, other_rate)));
        cells.extend(numbers::cells(
            rate(case, arm, throughput).filter(|_| has_throughput),
        ));
        cells.extend(numbers::change_cells(
            arm.minus(reference, throughput).filter(|_| has_throughput),
        ));
        table.row(&arm.label, cells);
    }
    table.into_block()
}

/// A row for each case and mode of `tx`.
pub fn of_modes(findings: &Findings, cases: &[Case]) -> Option<Block> {
    let rows = cases
        .iter()
        .flat_map(|case| case.arms.iter().map(move |arm| (case, arm)))
        .collect_vec();
    let names = Names::of(findings, &rows.iter().map(|(case, _)| *case).collect_vec());
    let key = Key::throughput(findings.unit());
    let is_paced = |case: &Case| case.measures.cost == Key::ONEWAY;
    let title = match findings.unit() {
        Unit::Ns => "rate, as delivered to the receiver",
        Unit::Instructions => "instructions per delivered packet, both ends",
    };
    let mut references = cases
        .iter()
        .filter_map(|case| Some(&case.reference()?.label));
    let versus = match references.all_equal_value() {
        Ok(label) => format!("vs {label}"),
        Err(_) => "vs first".into(),
    };
    let mut table = Table::new(titled(title, cases), "mode")
        .columns([heading(key), "+/-", "Mbit/s"])
        .needed(Need::Least)
        .columns([per_packet(findings.unit())])
        .needed(Need::Less)
        .columns([&versus, "+/-"])
        .columns(["oneway p50", "+/-"]);
    for (index, (case, arm)) in rows.iter().enumerate() {
        let mut cells = numbers::cells(arm.get(key)).to_vec();
        cells.push(numbers::value(rate(case, arm, Key::BPS)));
        cells.push(numbers::value(
            arm.get(Key::PER_PACKET)
                .filter(|_| key != Key::PER_PACKET && !is_paced(case)),
        ));
        cells.extend(numbers::change_cells(
            case.reference()
                .and_then(|first| arm.minus(first, key))
                .filter(|_| !is_paced(case)),
        ));
        cells.extend(numbers::cells(
            arm.get(Key::ONEWAY).filter(|_| is_paced(case)),
        ));
        table.row(
            format!("{} {}", names.name(index), arm.label).trim_start(),
            cells,
        );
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
fn rate(case: &Case, arm: &Arm, key: Key) -> Option<Estimate> {
    let Estimate { value, margin } = arm.get(key)?;
    if key != Key::BPS {
        return Some(Estimate { value, margin });
    }
    let link = case.params.link;
    link.is_none_or(|link| link.has_reliable_counters())
        .then(|| Estimate {
            value: value / BITS_PER_MEGABIT,
            margin: margin.map(|margin| margin / BITS_PER_MEGABIT),
        })
}
