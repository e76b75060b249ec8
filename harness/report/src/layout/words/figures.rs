//! What figures are called in sentences and titles.

use crate::analysis::Subject;
use hookbench_record::model::{Key, Metric, Unit};

pub fn name(key: Key) -> String {
    match key {
        Key::PPS => "packets per second".into(),
        Key::BPS => "throughput".into(),
        Key::PER_PACKET => "cost per packet".into(),
        Key::CPU_PER_PACKET => "CPU time per packet".into(),
        Key::CPU_PER_WIRE_PACKET => "CPU time per wire packet".into(),
        Key::PER_WIRE_PACKET => "receiver total per wire packet".into(),
        Key {
            metric: Metric::Own,
            stat,
            ..
        } => format!("own time {stat}"),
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

pub fn subject(subject: &Subject) -> String {
    match subject {
        Subject::Arm(label) => label.to_string(),
        Subject::Linearization => "linearization cost".into(),
    }
}
