//! The tables of what was delivered.

use super::document::{Block, Table};
use super::numbers::{self, number, or_missing};
use super::{Analysed, run};
use crate::model::{Arm, Field, Hook, Key, Mode, Offloads, Unit, fact, param};
use crate::stats::Summary;

const BITS_PER_MEGABIT: f64 = 1e6;

pub(super) fn of_run(case: &Analysed) -> Option<Block> {
    let sends_on = |summary: &Summary| {
        summary
            .arm
            .outcome
            .as_ref()
            .is_some_and(|outcome| outcome.sent_on > 0)
    };
    let how = if case.arms.iter().any(sends_on) {
        "as it came out, with no marker attached"
    } else {
        "as delivered, with no marker attached"
    };
    rates(case, Hook::None.into(), how, "arm")
}

pub(super) fn of_tx(case: &Analysed) -> Option<Block> {
    rates(
        case,
        Mode::XskCopy.into(),
        "as delivered to the receiver",
        "mode",
    )
}

pub(super) fn tx_tables(case: &Analysed) -> Vec<Block> {
    let tables = [
        of_tx(case),
        frame_counts(case),
        inspected_frames(case),
        run::latency(case),
    ];
    tables.into_iter().flatten().collect()
}

/// Each arm is set against `baseline`, or against the first that has a rate if that has none.
fn rates(case: &Analysed, baseline: Arm, how: &str, row_kind: &str) -> Option<Block> {
    let mut candidates = case.arm(baseline).into_iter().chain(&case.arms);
    let key = Key::throughput(case.unit);
    let base = candidates.find(|summary| summary.has(key))?;
    let is_timed = case.unit == Unit::Ns;
    // Merged skbs are no measure of throughput, so bits are compared there.
    let is_merged = case.params().get(param::OFFLOADS) == Some(Offloads::Tso);
    let compared = if is_timed && is_merged { Key::BPS } else { key };
    let redirects = case
        .arms
        .iter()
        .any(|summary| summary.value(Key::FAR_END_PPS) > Some(0.0));
    let link = case.params().get(param::LINK);
    let has_bits = link.is_none_or(|link| link.has_reliable_counters());
    // A tap's table has no room for the inverse of the rate beside the far end and the path.
    let has_inverse = is_timed && (has_bits || !redirects);

    let (what, heading) = match case.unit {
        Unit::Ns => ("rate", "pps"),
        Unit::Instructions => ("instructions per packet, both ends", "insns/pkt"),
    };
    // Where a packet is an skb of any size, the heading says that bits are what is compared.
    let bits = if compared == Key::BPS { "bits " } else { "" };
    let versus = format!("{bits}vs {}", base.label());
    let mut table = Table::new(case.titled(format!("{what}: {how}")), row_kind).columns([
        heading,
        "+/-",
        "Mbit/s",
        "ns/pkt",
        &versus,
        "+/-",
        "far-end pps",
        "path",
    ]);
    for summary in case.arms.iter().filter(|summary| summary.has(key)) {
        let value_if = |is_shown: bool, key| if is_shown { summary.value(key) } else { None };
        let megabits = value_if(has_bits, Key::BPS).map(|bits| bits / BITS_PER_MEGABIT);
        let is_base = summary.label() == base.label();
        let change = if is_base {
            None
        } else {
            summary.minus(base, compared)
        };
        let [change, change_margin] = numbers::change_cells(change);
        let cells = [
            numbers::value(summary.get(key)),
            numbers::margin(summary.get(key)),
            or_missing(megabits.map(number)),
            or_missing(value_if(has_inverse, Key::PER_PACKET).map(number)),
            change,
            change_margin,
            or_missing(value_if(redirects, Key::FAR_END_PPS).map(number)),
            observed(summary, fact::TAP_PATH),
        ];
        table.row(summary.label(), cells);
    }
    table.into_block()
}

/// The whole bill, beside what the span between the marker and the program's return shows of it.
pub(super) fn cpu_per_packet(case: &Analysed) -> Option<Block> {
    let key = Key::CPU_PER_PACKET;
    let mut candidates = case.arm(Hook::None).into_iter().chain(&case.arms);
    let base = candidates.find(|summary| summary.has(key))?;
    let is_merged = case.params().get(param::OFFLOADS) == Some(Offloads::Tso);
    let per = if is_merged { "skb" } else { "packet" };
    let title = format!("whole cost: busy CPU, {} per {per}, no marker", case.unit);
    let versus = format!("vs {}", base.label());
    let mut table = Table::new(case.titled(title), "arm").columns(["cost", "+/-", &versus, "+/-"]);
    for summary in case.arms.iter().filter(|summary| summary.has(key)) {
        let is_base = summary.label() == base.label();
        let added = if is_base {
            None
        } else {
            summary.minus(base, key)
        };
        table.row(
            summary.label(),
            [
                numbers::cells(summary.get(key)),
                numbers::difference_cells(added),
            ]
            .concat(),
        );
    }
    table.into_block()
}

fn frame_counts(case: &Analysed) -> Option<Block> {
    let mut table =
        Table::new("frames, counted apart", "mode").columns(["submitted", "completed", "received"]);
    for summary in &case.arms {
        let counts = [Key::SUBMITTED, Key::COMPLETED, Key::RECEIVED].map(|key| summary.get(key));
        table.row(summary.label(), counts.map(numbers::value));
    }
    table.into_block()
}

fn inspected_frames(case: &Analysed) -> Option<Block> {
    let mut table = Table::new("one frame of each mode, as the receiver got it", "mode")
        .columns(["payload", "checksum", "layout"]);
    for summary in &case.arms {
        let cells = [
            observed(summary, fact::PAYLOAD),
            observed(summary, fact::CHECKSUM),
            observed(summary, fact::LAYOUT),
        ];
        table.row(summary.label(), cells);
    }
    table.into_block()
}

/// An observation as a cell. The explanation behind its colon is left to a warning.
fn observed<T>(summary: &Summary, field: Field<T>) -> String {
    let text = summary.arm.observed.text(field.name);
    or_missing(
        text.and_then(|text| text.split(':').next())
            .map(String::from),
    )
}
