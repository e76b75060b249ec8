//! What was counted and seen of a case's packets.

use strum::VariantArray;

use crate::analysis::{Case, Events, Outcome, Used};
use crate::layout::document::{Block, Table};
use crate::layout::names::{cache_state, titled_counts, with_notes};
use crate::layout::numbers::{self, number, or_missing, percent};
use crate::layout::windows::in_brief;
use hookbench_record::model::{Key, Link, Method, Unit, Verdict};

pub fn skbs(case: &Case) -> Option<Block> {
    let counted = || {
        case.arms
            .iter()
            .filter_map(|arm| Some((arm, arm.receiver?)))
    };
    let is_merged = counted().any(|(_, counts)| counts.wire_packets > counts.seen);
    let has_lost = counted().any(|(_, counts)| counts.lost > 0);
    let on_device = case.params.link == Some(Link::Dev);
    let per_wire_packet = match case.unit {
        Unit::Ns => "ns/wire pkt",
        Unit::Instructions => "insns/wire pkt",
    };
    let mut title = titled_counts("receiver's skbs, as observed on arrival", case);
    if is_merged && case.origin.used() == Used::Quiet {
        title += &format!("; {per_wire_packet} from quiet windows");
    }
    let mut table = Table::new(title, "arm")
        .columns(["cloned", "nonlin", "<256 B", "copied", "B/skb", "lost"])
        .columns([per_wire_packet, "headroom", "timed", "sender copied"]);
    for (arm, counts) in counted() {
        let shares = [
            counts.cloned,
            counts.nonlinear,
            counts.short_headroom,
            counts.copied,
        ];
        let mut cells = shares.map(|count| percent(counts.share(count))).to_vec();
        // The knob still copies cloned skbs, which the sender's often are.
        let senders = arm.sender.filter(|_| arm.method == Some(Method::Knob));
        let others = [
            Some(number(arm.mean_length)),
            has_lost.then(|| number(counts.lost as f64)),
            arm.value(Key::PER_WIRE_PACKET)
                .filter(|_| is_merged)
                .map(number),
            on_device.then(|| number(counts.share(counts.headroom))),
            counts
                .arrived
                .filter(|_| on_device)
                .map(|arrived| percent(counts.seen as f64 / arrived as f64)),
            senders.map(|counts| percent(counts.share(counts.copied))),
        ];
        cells.extend(others.map(or_missing));
        table.row(&arm.label, cells);
    }
    table.into_block()
}

/// Shown only where something was not passed.
pub fn verdicts(case: &Case) -> Option<Block> {
    let counted = || {
        case.arms
            .iter()
            .filter_map(|arm| Some((arm, arm.receiver?)))
    };
    if counted().all(|(_, counts)| counts.pass >= counts.seen) {
        return None;
    }
    let mut table = Table::new(titled_counts("receiver's verdicts", case), "arm")
        .columns(["skbs"])
        .columns(Verdict::VARIANTS);
    for (arm, counts) in counted() {
        let share = |(_, count)| or_missing((count > 0).then(|| percent(counts.share(count))));
        let cells = [number(counts.seen as f64)].into_iter();
        table.row(&arm.label, cells.chain(counts.verdicts().map(share)));
    }
    table.into_block()
}

/// Shown only where some frame was not delivered.
pub fn outcomes(case: &Case) -> Option<Block> {
    let audited = || {
        case.arms
            .iter()
            .filter_map(|arm| Some((arm, arm.outcome.as_ref()?)))
    };
    let any = |test: fn(&Outcome) -> bool| audited().any(|(_, outcome)| test(outcome));
    if !any(|outcome| outcome.delivered < outcome.offered) {
        return None;
    }
    let mut table = Table::new(
        with_notes("what became of the frames", [cache_state([case])]),
        "arm",
    )
    .columns([
        "offered",
        "dropped",
        "delivered",
        "forwarded",
        "returned",
        "redirected",
        "vanished",
    ]);
    let is_router = case.params.forward.is_some();
    let sends_on = any(|outcome| outcome.sent_on > 0);
    for (arm, outcome) in audited() {
        let mut cells = vec![number(outcome.offered as f64)];
        for (count, is_shown) in [
            (outcome.dropped, any(|outcome| outcome.dropped > 0)),
            (
                outcome.delivered,
                !is_router || any(|outcome| outcome.delivered > 0),
            ),
            (outcome.forwarded, is_router),
            (
                outcome.returned,
                sends_on && (!is_router || any(|outcome| outcome.returned > 0)),
            ),
            (outcome.redirected, sends_on),
            (outcome.vanished(), true),
        ] {
            cells.push(or_missing(is_shown.then(|| percent(outcome.share(count)))));
        }
        table.row(&arm.label, cells);
    }
    table.into_block()
}

pub fn events(case: &Case) -> Option<Block> {
    let mut table =
        Table::new(titled_counts("the program's events", case), "arm").columns(["read", "lost"]);
    for arm in &case.arms {
        if let Some(Events { read, lost }) = arm.events {
            table.row(&arm.label, [read, lost].map(|count| number(count as f64)));
        }
    }
    table.into_block()
}

/// The second link's rate, and the path that a tap took.
pub fn paths(case: &Case) -> Option<Block> {
    let redirects = case
        .arms
        .iter()
        .any(|arm| arm.value(Key::FAR_END_PPS) > Some(0.0));
    let mut table = Table::new(
        with_notes("the way that the frames took", [in_brief([case.origin])]),
        "arm",
    )
    .columns(["tap path", "far-end pps"]);
    for arm in &case.arms {
        let far_end = numbers::value(arm.get(Key::FAR_END_PPS).filter(|_| redirects));
        table.row(&arm.label, [observed(&arm.observed.tap_path), far_end]);
    }
    table.into_block()
}

pub fn frames(case: &Case) -> Option<Block> {
    let mut table = Table::new(titled_counts("frames, counted apart", case), "mode").columns([
        "submitted",
        "completed",
        "received",
    ]);
    for arm in &case.arms {
        let counts = [Key::SUBMITTED, Key::COMPLETED, Key::RECEIVED].map(|key| arm.get(key));
        table.row(&arm.label, counts.map(numbers::value));
    }
    table.into_block()
}

pub fn inspected_frames(case: &Case) -> Option<Block> {
    let mut table = Table::new("one frame of each mode, as the receiver got it", "mode")
        .columns(["payload", "checksum", "layout"]);
    for arm in &case.arms {
        let cells = [
            observed(&arm.observed.payload),
            observed(&arm.observed.checksum),
            observed(&arm.observed.layout),
        ];
        table.row(&arm.label, cells);
    }
    table.into_block()
}

/// An observation as a cell. The explanation behind its colon is left to a warning.
fn observed(seen: &Option<impl ToString>) -> String {
    let text = seen.as_ref().map(ToString::to_string);
    or_missing(
        text.as_deref()
            .and_then(|text| text.split(':').next())
            .map(String::from),
    )
}
