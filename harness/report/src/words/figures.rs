//! What figures and arms are called in sentences and titles.

use std::fmt::Display;

use crate::numbers::{as_list, framed, number};
use hookbench_analysis::CaseFindings;
use hookbench_analysis::stats::Estimate;
use hookbench_record::model::{Key, Metric, Unit};

pub fn name(key: Key) -> String {
    match key {
        Key::PPS => "packets per second".into(),
        Key::BPS => "throughput".into(),
        Key::PER_PACKET => "cost per packet".into(),
        Key::CPU_PER_PACKET => "CPU time per packet".into(),
        Key::CPU_PER_WIRE_PACKET => "CPU time per wire packet".into(),
        Key::PER_WIRE_PACKET => "receiver total per wire packet".into(),
        _ if key.metric == Metric::Own => format!("own time {}", key.stat),
        Key { side, metric, stat } => format!("{side} {metric} {stat}"),
    }
}

/// For a title.
pub fn with_unit(key: Key, unit: Unit) -> String {
    match (key, unit) {
        (Key::PPS | Key::BPS, _) => name(key),
        (Key::PER_PACKET, _) | (Key::CPU_PER_PACKET, Unit::Instructions) => {
            format!("{unit} per packet")
        }
        (Key::CPU_PER_WIRE_PACKET, Unit::Instructions) => format!("{unit} per wire packet"),
        _ => format!("{} in {unit}", name(key)),
    }
}

/// What follows the number of a cost in a sentence.
pub fn after_amount(key: Key, unit: Unit) -> String {
    match (key, unit) {
        (Key::CPU_PER_PACKET | Key::CPU_PER_WIRE_PACKET, Unit::Ns) => {
            format!("ns of {}", name(key))
        }
        (Key::ONEWAY, _) => format!("{unit} to the receiving application (p50)"),
        (Key::TOTAL, _) => format!("{unit} per packet on the receiver (total p50)"),
        (Key::PER_WIRE_PACKET, _) => format!("{unit} per wire packet on the receiver (mean total)"),
        _ => with_unit(key, unit),
    }
}

/// What an arm takes more or less of than another.
pub fn what_is_taken(key: Key, unit: Unit) -> String {
    match (key, unit) {
        (Key::CPU_PER_PACKET | Key::CPU_PER_WIRE_PACKET, Unit::Ns) => name(key),
        (_, Unit::Ns) => after_amount(key, unit).replacen("ns", "time", 1),
        (_, Unit::Instructions) => after_amount(key, unit),
    }
}

/// Such as ", or 1,020 cycles". Empty where the core's frequency isn't known.
pub fn or_cycles(case: &CaseFindings, time: Estimate) -> String {
    let cycles = case.in_cycles(time).map(|cycles| number(cycles.value));
    framed(", or ", &cycles.unwrap_or_default(), " cycles")
}

pub fn before_and_after() -> [String; 2] {
    ["Before", "After"].map(String::from)
}

/// A list with its verb.
pub fn is_or_are(items: &[impl Display]) -> String {
    let verb = if items.len() == 1 { "is" } else { "are" };
    format!("{} {verb}", as_list(items))
}
