//! What was counted and seen of a case's packets.

use strum::VariantArray;

use crate::document::{Block, Table};
use crate::numbers::{count, number, or_missing, percent};
use crate::titles::{self, titled_counts, with_notes};
use hookbench_analysis::{ArmFindings, CaseFindings};
use hookbench_record::model::{Key, Link, Method, Unit, Verdict};
use hookbench_record::{Counts, Outcome};

/// Adds a row for each arm that has cells.
fn by_arm<const N: usize>(
    mut table: Table,
    case: &CaseFindings,
    cells: impl Fn(&ArmFindings) -> Option<[Option<String>; N]>,
) -> Option<Block> {
    for arm in &case.arms {
        if let Some(cells) = cells(arm) {
            table.row(&arm.label, cells.map(or_missing));
        }
    }
    table.into_block()
}

fn any_receiver(case: &CaseFindings, test: fn(Counts) -> bool) -> bool {
    case.arms.iter().flat_map(|arm| arm.receiver).any(test)
}

pub fn skbs(case: &CaseFindings) -> Option<Block> {
    let is_merged = any_receiver(case, |counts| counts.wire_packets > counts.seen);
    let has_lost = any_receiver(case, |counts| counts.lost > 0);
    let on_device = case.params.link == Some(Link::Dev);
    let per_wire_packet = match case.unit {
        Unit::Ns => "ns/wire pkt",
        Unit::Instructions => "insns/wire pkt",
    };
    let mut title = titled_counts("receiver's skbs, as observed on arrival", case);
    if is_merged && case.windows.are_quiet() {
        title += &format!("; {per_wire_packet} from quiet windows");
    }
    let table = Table::new(title, "arm")
        .columns(["cloned", "nonlin", "<256 B", "copied", "B/skb", "lost"])
        .columns([per_wire_packet, "headroom", "timed", "sender copied"]);
    by_arm(table, case, |arm| {
        let counts = arm.receiver?;
        let share = |count| Some(percent(counts.share(count)));
        let cost = arm.value(Key::PER_WIRE_PACKET).filter(|_| is_merged);
        let arrived = counts.arrived.filter(|_| on_device);
        // The knob still copies cloned skbs, which the sender's often are.
        let senders = arm.sender.filter(|_| arm.method == Some(Method::Knob));
        Some([
            share(counts.cloned),
            share(counts.nonlinear),
            share(counts.short_headroom),
            share(counts.copied),
            Some(number(arm.mean_length)),
            has_lost.then(|| count(counts.lost)),
            cost.map(number),
            on_device.then(|| number(counts.share(counts.headroom))),
            arrived.map(|arrived| percent(counts.seen as f64 / arrived as f64)),
            senders.map(|counts| percent(counts.share(counts.copied))),
        ])
    })
}

/// Shown only where something was not passed.
pub fn verdicts(case: &CaseFindings) -> Option<Block> {
    let table = Table::new(titled_counts("receiver's verdicts", case), "arm").columns(["skbs"]);
    let mut table = table.columns(Verdict::VARIANTS);
    for arm in &case.arms {
        if let Some(counts) = arm.receiver {
            let share = |(_, of)| or_missing((of > 0).then(|| percent(counts.share(of))));
            let cells = [count(counts.seen)].into_iter();
            table.row(&arm.label, cells.chain(counts.verdicts().map(share)));
        }
    }
    any_receiver(case, |counts| counts.pass < counts.seen).then_some(table.into_block()?)
}

/// Shown only where some frame was not delivered.
pub fn outcomes(case: &CaseFindings) -> Option<Block> {
    let any = |test: fn(&Outcome) -> bool| case.arms.iter().flat_map(|of| &of.outcome).any(test);
    let title = with_notes("what became of the frames", [titles::cache_state(&[case])]);
    let table = Table::new(title, "arm")
        .columns(["offered", "dropped", "delivered", "forwarded"])
        .columns(["returned", "redirected", "vanished"]);
    let is_host = case.params.forward.is_none();
    let sends_on = any(|of| of.sent_on > 0);
    let block = by_arm(table, case, |arm| {
        let outcome = arm.outcome.as_ref()?;
        let share = |count, is_shown: bool| is_shown.then(|| percent(outcome.share(count)));
        Some([
            Some(count(outcome.offered)),
            share(outcome.dropped, any(|of| of.dropped > 0)),
            share(outcome.delivered, is_host || any(|of| of.delivered > 0)),
            share(outcome.forwarded, !is_host),
            share(
                outcome.returned,
                sends_on && (is_host || any(|of| of.returned > 0)),
            ),
            share(outcome.redirected, sends_on),
            share(outcome.vanished(), true),
        ])
    });
    block.filter(|_| any(|of| of.delivered < of.offered))
}

pub fn events(case: &CaseFindings) -> Option<Block> {
    let table = Table::new(titled_counts("the program's events", case), "arm");
    by_arm(table.columns(["read", "lost"]), case, |arm| {
        Some([arm.events?.read, arm.events?.lost].map(count).map(Some))
    })
}

/// The second link's rate, and the path that a tap took.
pub fn paths(case: &CaseFindings) -> Option<Block> {
    let far_end = |arm: &ArmFindings| arm.value(Key::FAR_END_PPS);
    let redirects = case.arms.iter().any(|arm| far_end(arm) > Some(0.0));
    let windows = titles::windows(&[case], Key::FAR_END_PPS);
    let table = Table::new(with_notes("the way that the frames took", [windows]), "arm");
    by_arm(table.columns(["tap path", "far-end pps"]), case, |arm| {
        let rate = far_end(arm).filter(|_| redirects).map(number);
        Some([observed(&arm.observed.tap_path), rate])
    })
}

pub fn frames(case: &CaseFindings) -> Option<Block> {
    let table = Table::new(titled_counts("frames, counted apart", case), "mode");
    let table = table.columns(["submitted", "completed", "received"]);
    by_arm(table, case, |arm| {
        Some([Key::SUBMITTED, Key::COMPLETED, Key::RECEIVED].map(|key| arm.value(key).map(number)))
    })
}

pub fn inspected_frames(case: &CaseFindings) -> Option<Block> {
    let table = Table::new("one frame of each mode, as the receiver got it", "mode");
    let table = table.columns(["payload", "checksum", "layout"]);
    by_arm(table, case, |ArmFindings { observed: of, .. }| {
        Some([
            observed(&of.payload),
            observed(&of.checksum),
            observed(&of.layout),
        ])
    })
}

/// An observation as a cell. The explanation behind its colon is left to a warning.
fn observed(seen: &Option<impl ToString>) -> Option<String> {
    let text = seen.as_ref()?.to_string();
    text.split(':').next().map(String::from)
}
