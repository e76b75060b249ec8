//! What became of each arm's packets, and why some arrived nowhere.

use super::document::{Block, Table};
use super::numbers::{number, or_missing, percent};
use super::{Analysed, NOTABLE};
use crate::model::{Caveat, Hook, Key, Link, Offloads, Side, fact, param};
use crate::record::{Counts, Outcome};
use crate::stats::Summary;

/// The program's own drops, and those of a transport layer that did get the packet.
const NO_CAUSE_OF_VANISHING: [&str; 7] = [
    "XDP",
    "TC_INGRESS",
    "NO_SOCKET",
    "SOCKET_",
    "TCP_",
    "UDP_",
    "PROTO_MEM",
];

/// Shown only where some frame was not delivered.
pub(super) fn table(case: &Analysed) -> Option<Block> {
    if outcomes(case).all(|outcome| outcome.delivered >= outcome.offered) {
        return None;
    }
    let columns = [
        "offered",
        "dropped",
        "delivered",
        "returned",
        "redirected",
        "vanished",
    ];
    let mut table = Table::new(case.titled("what became of the frames"), "arm").columns(columns);
    for summary in &case.arms {
        let Some(outcome) = &summary.arm.outcome else {
            continue;
        };
        let mut cells = vec![number(outcome.offered as f64)];
        let is_sending_on = outcomes(case).any(|outcome| outcome.sent_on > 0);
        for (count, is_shown) in [
            (
                outcome.dropped,
                outcomes(case).any(|outcome| outcome.dropped > 0),
            ),
            (outcome.delivered, true),
            (outcome.returned, is_sending_on),
            (outcome.redirected, is_sending_on),
            (outcome.vanished(), true),
        ] {
            cells.push(or_missing(is_shown.then(|| percent(outcome.share(count)))));
        }
        table.row(summary.label(), cells);
    }
    table.into_block()
}

fn outcomes<'c>(case: &'c Analysed) -> impl Iterator<Item = &'c Outcome> {
    case.case.arms.iter().filter_map(|arm| arm.outcome.as_ref())
}

/// What to say of an arm that delivered more than its verdicts allow.
pub(super) fn escaped(summary: &Summary) -> Option<String> {
    let outcome = summary.arm.outcome.as_ref()?;
    let share = outcome.share(outcome.delivered.saturating_sub(outcome.passed));
    (share > NOTABLE).then(|| {
        format!(
            "delivered {} of the frames though the program didn't pass them",
            percent(share)
        )
    })
}

/// What to say of an arm whose bounced or redirected frames didn't come out.
pub(super) fn sent_nowhere(case: &Analysed, summary: &Summary) -> Option<String> {
    let is_native_on_veth = summary.label().arm == Hook::Xdpdrv.into()
        && case.params().get(param::LINK) == Some(Link::Veth)
        && case.params().get(param::OFFLOADS) != Some(Offloads::Gro);
    let no_napi = "native XDP_TX reaches only a veth peer that runs NAPI: use --offloads gro";
    let Some(outcome) = &summary.arm.outcome else {
        let bounces = case.receiver_counts().any(|counts| counts.tx > 0);
        return (is_native_on_veth && bounces)
            .then(|| format!("had its frames dropped, as {no_napi}"));
    };
    let lost = outcome.sent_nowhere();
    if lost as f64 <= NOTABLE * outcome.sent_on as f64 {
        return None;
    }
    let redirects = case
        .receiver_counts()
        .any(|counts| counts.redirect > counts.tx);
    let cause = if outcome.oversize >= lost / 2 && outcome.oversize > 0 {
        format!(
            "at up to {} bytes they exceed the MTU of {}: lower --size, or raise --mtu and keep --size",
            number(outcome.longest_sent as f64),
            case.params().text(param::MTU.name).unwrap_or("the link")
        )
    } else if redirects && outcome.redirected == 0 {
        "none reached the second link: give the program @redirect as its ifindex".into()
    } else if case.params().get(param::LINK) == Some(Link::Tap) {
        "a tap has no sender's end to return to".into()
    } else if is_native_on_veth {
        no_napi.into()
    } else {
        kernels_reason(outcome)
    };
    let share = percent(outcome.share(lost));
    Some(format!(
        "sent on {share} of the frames to no avail: {cause}"
    ))
}

pub(super) fn kernels_reason(outcome: &Outcome) -> String {
    let is_a_cause = |reason: &str| {
        !NO_CAUSE_OF_VANISHING
            .iter()
            .any(|start| reason.starts_with(start))
    };
    let causes = outcome
        .drop_reasons
        .iter()
        .filter(|(reason, _)| is_a_cause(reason));
    match causes.max_by_key(|(_, count)| **count) {
        Some((reason, _)) => format!("the kernel's reason is {reason}"),
        None => "the kernel gave no reason".into(),
    }
}

/// Passed frames that vanish alike in every arm are no fault of a hook, and get one remark.
pub(super) fn undelivered(case: &Analysed) -> Option<Block> {
    let with_program = case
        .case
        .arms
        .iter()
        .filter(|arm| arm.label.arm != Hook::None.into());
    let mut outcomes = with_program.filter_map(|arm| arm.outcome.as_ref());
    let vanishes = |outcome: &Outcome| outcome.share(outcome.undelivered()) > NOTABLE;
    let first = outcomes.next()?;
    if !vanishes(first) || !outcomes.all(vanishes) {
        return None;
    }
    let text = format!(
        "frames that the program passed reached no transport layer at any hook ({})",
        kernels_reason(first)
    );
    let without = case
        .arm(Hook::None)
        .and_then(|summary| summary.arm.outcome.as_ref());
    Some(match without {
        Some(without) if !vanishes(without) => {
            Block::Warning(format!("{text}, though they do without it"))
        }
        _ => Block::Paragraph(format!(
            "Some {text}. That is no fault if they are addressed to no one."
        )),
    })
}

pub(super) fn warnings(case: &Analysed) -> Vec<String> {
    let mut all = Vec::new();
    for arm in &case.case.arms {
        if let Some(reason) = arm.observed.get(fact::NOT_AUDITED) {
            all.push(format!(
                "what became of {}'s packets wasn't counted: {reason}",
                arm.label
            ));
        }
    }
    if sends_on_unwatched(case) {
        all.push("the program sends packets on, and nothing counted whether they came out: the rates are of arrivals".into());
    }
    all
}

/// As on an existing device, and in a result that has no outcomes.
pub(super) fn sends_on_unwatched(case: &Analysed) -> bool {
    let came_out = |summary: &Summary| summary.value(Key::FAR_END_PPS) > Some(0.0);
    let sends_on = case
        .receiver_counts()
        .any(|counts| counts.tx > 0 || counts.redirect > 0);
    sends_on && outcomes(case).next().is_none() && !case.arms.iter().any(came_out)
}

/// Whether this case's traffic met what a caveat is about. One that can't be judged applies.
pub(super) fn caveat_applies(case: &Analysed, caveat: &str) -> bool {
    let any = |test: fn(&Counts) -> bool| {
        let sides = case
            .arms
            .iter()
            .flat_map(|summary| Side::BOTH.map(|side| summary.all_counts(side)));
        sides.into_iter().any(|counts| test(&counts))
    };
    let may_resize =
        outcomes(case).next().is_none() || outcomes(case).any(|outcome| outcome.resized > 0);
    match caveat.parse() {
        Ok(Caveat::Redirect | Caveat::Devmap) => any(|counts| counts.redirect > 0),
        Ok(Caveat::AdjustHead | Caveat::AdjustTail) => may_resize,
        Ok(Caveat::GuessedTunnel) => may_resize && any(|counts| counts.wire_packets > counts.seen),
        Ok(Caveat::Writes) => any(|counts| counts.cloned > 0),
        _ => true,
    }
}
