//! The tables of what was delivered.

use super::document::{Block, Table};
use super::numbers::{self, number, or_missing};
use super::{Analysed, run};
use crate::record::{Side, Unit};
use crate::stats::{Key, Summary};

/// Under the instruction clock there is no rate, only a cost.
pub(super) fn throughput_key(unit: Unit) -> Key {
    if unit == Unit::Ns { Key::PPS } else { Key::PER_PACKET }
}

/// The arm named `preferred` if it has a rate, else the first that has one.
pub(super) fn baseline<'c>(case: &'c Analysed, preferred: &str) -> Option<&'c Summary<'c>> {
    case.arm(preferred)
        .into_iter()
        .chain(&case.arms)
        .find(|summary| summary.get(Key::PER_PACKET).is_some())
}

pub(super) fn table(case: &Analysed, unit: Unit, preferred: &str) -> Table {
    let Some(base) = baseline(case, preferred) else { return Table::default() };
    let (key, is_timed) = (throughput_key(unit), unit == Unit::Ns);
    // Merged skbs are no measure of throughput, so bits are compared there.
    let compared = if is_timed && case.case.param("offloads") == "tso" { Key::BPS } else { key };
    let redirects = case.arms.iter().any(|summary| summary.value(Key::FAR_END_PPS) > Some(0.0));
    let on_tap = case.case.param("link") == "tap";
    let what = if is_timed { "rate" } else { "instructions per packet, both ends" };
    let mut table = Table::new(format!("{what}: as delivered, with no marker attached"), "arm")
        .columns(
            "",
            &[
                if is_timed { "pps" } else { "insns/pkt" },
                "+/-",
                "Mbit/s",
                "ns/pkt",
                &format!("vs {}", base.arm.label),
                "+/-",
            ],
        )
        .columns("", &["far-end pps", "path"]);
    for summary in case.arms.iter().filter(|summary| summary.get(key).is_some()) {
        let is_base = summary.arm.label == base.arm.label;
        let cells = [
            numbers::value(summary.get(key)),
            numbers::margin(summary.get(key)),
            or_missing(summary.value(Key::BPS).filter(|_| !on_tap).map(|bps| number(bps / 1e6))),
            numbers::value(
                summary.get(Key::PER_PACKET).filter(|_| is_timed && !(on_tap && redirects)),
            ),
        ];
        let change = numbers::change(
            summary.minus(base, compared).filter(|_| !is_base),
            base.value(compared),
        );
        let observed = [
            summary.value(Key::FAR_END_PPS).filter(|_| redirects).map(number),
            summary
                .arm
                .observed
                .get("tap path")
                .map(|path| path.split(':').next().unwrap_or_default().into()),
        ];
        table.row(
            &summary.arm.label,
            cells.into_iter().chain(change).chain(observed.map(or_missing)),
        );
    }
    table
}

pub(super) fn tx_tables(case: &Analysed, unit: Unit) -> Vec<Block> {
    let mut counts = Table::new("frames, counted apart", "mode")
        .columns("", &["submitted", "completed", "received"]);
    let mut frames = Table::new("one frame of each mode, as the receiver got it", "mode")
        .columns("", &["payload", "checksum", "layout"]);
    for summary in &case.arms {
        let keys = [
            (Side::Sender, "submitted"),
            (Side::Sender, "completed"),
            (Side::Receiver, "received"),
        ];
        counts.row(
            &summary.arm.label,
            keys.map(|(side, stat)| {
                numbers::value(summary.get(Key { side, metric: "packets", stat }))
            }),
        );
        let found = |name| {
            summary
                .arm
                .observed
                .get(name)
                .map(|found| found.split(':').next().unwrap_or_default().into())
        };
        frames
            .row(&summary.arm.label, ["payload", "checksum", "layout"].map(found).map(or_missing));
    }
    let mut rates = table(case, unit, "xsk-copy");
    rates.title = rates.title.replace(", with no marker attached", " to the receiver");
    rates.columns.iter_mut().take(1).for_each(|(_, name)| *name = "mode".into());
    [rates, counts, frames, run::latency(case, unit)]
        .into_iter()
        .filter_map(Table::into_block)
        .collect()
}
