//! What the counts say against taking a case's figures at face value.

use super::Analysed;
use super::numbers::{number, percent};
use crate::record::{Counts, Side};
use crate::stats::{Key, Summary, interval};

/// A share of skbs above which something is the rule and not a stray.
pub(super) const NOTABLE: f64 = 0.01;

type Class = fn(&Counts) -> u64;

pub(super) fn warnings(case: &Analysed) -> Vec<String> {
    let mut all = Vec::new();
    for summary in &case.arms {
        let label = &summary.arm.label;
        all.extend(behaves_differently(case, summary).map(|how| format!("{label} {how}")));
        for side in Side::BOTH {
            let mut counts = Counts::default();
            summary.samples(side).for_each(|sample| counts.add(&sample.counts));
            if counts.lost > 0 {
                all.push(format!("{label} lost {} samples on the {}: the marker and the program didn't both see them", number(counts.lost as f64), side.name()));
            }
            if summary.arm.method.is_some() && counts.share(counts.copied) > NOTABLE {
                let copied = percent(counts.share(counts.copied));
                all.push(format!("{label} still copied {copied} of the {}'s skbs, so the linearization cost is understated there", side.name()));
            }
        }
        let wrong =
            summary.arm.observed.iter().filter(|(_, found)| {
                found.starts_with("WRONG") || found.starts_with("not observed")
            });
        all.extend(wrong.map(|(what, found)| format!("{label}: {what} {found}")));
        let redirects = summary.counts(Side::Receiver).is_some_and(|counts| counts.redirect > 0);
        if redirects && summary.value(Key::FAR_END_PPS) == Some(0.0) {
            all.push(format!("{label} redirected packets, but none reached the second link: give the program @redirect as its ifindex"));
        }
        all.extend(shortfall(case, summary).map(|what| format!("{label} {what}")));
    }
    all.extend(wrong_tap_path(case));
    let bounces = case
        .arms
        .iter()
        .any(|summary| summary.counts(Side::Receiver).is_some_and(|counts| counts.tx > 0));
    if bounces
        && case.arm("xdpdrv").is_some()
        && case.case.param("link") == "veth"
        && case.case.param("offloads") != "gro"
    {
        all.push("native XDP_TX reaches only a veth peer that runs NAPI, so xdpdrv's frames were dropped: use --offloads gro".into());
    }
    if case.case.param("offloads") == "tso" && case.arm("xdpdrv").is_some() {
        all.push("native XDP on veth turns the peer's TSO off, so xdpdrv got MTU-sized frames: compare bits, not packets".into());
    }
    all.extend(has_unequal_skbs(case).then(|| {
        "the arms saw skbs of different sizes, because generic XDP bypasses GRO: compare the cost per wire packet, not per skb".into()
    }));
    all
}

fn shortfall(case: &Analysed, summary: &Summary) -> Option<String> {
    let count = |side, stat| summary.value(Key { side, metric: "packets", stat });
    if let Some((sent, received)) = count(Side::Sender, "submitted")
        .zip(count(Side::Receiver, "received"))
        .filter(|(a, b)| a != b)
    {
        return Some(format!(
            "submitted {} frames and {} arrived; the rate counts arrivals",
            number(sent),
            number(received)
        ));
    }
    let (asked, reached) = (case.case.param("rate").parse::<f64>().ok()?, summary.value(Key::PPS)?);
    (reached < 0.9 * asked).then(|| {
        format!(
            "reached {} of the {} frames a second asked for, so its latency is mostly backlog",
            number(reached),
            number(asked)
        )
    })
}

fn wrong_tap_path(case: &Analysed) -> Option<String> {
    let asked = case.case.params.get("tap-path")?;
    let mut taken = case.arms.iter().filter_map(|summary| summary.arm.observed.get("tap path"));
    let taken = taken.find(|taken| *taken != asked && !taken.starts_with("not observed"))?;
    Some(format!(
        "tap-path={asked} was asked for, but the path observed was {taken}: a GSO frame, or one that exceeds a page with its headroom, never takes the fast path"
    ))
}

fn merging(counts: &Counts) -> f64 {
    counts.share(counts.wire_packets)
}

fn has_unequal_skbs(case: &Analysed) -> bool {
    let merging = || {
        case.arms
            .iter()
            .filter_map(|summary| summary.counts(Side::Receiver))
            .map(|counts| merging(&counts))
    };
    merging().any(|ratio| ratio > 1.1) && merging().any(|ratio| ratio < 1.0 + NOTABLE)
}

/// The arm at which the program has what it was written for.
fn reference<'c>(case: &'c Analysed) -> Option<&'c Summary<'c>> {
    let preferred: &[&str] = match case.case.facts.get("written for").map(String::as_str) {
        Some("tc") => &["cls_bpf", "tcx"],
        _ => &["xdpgeneric", "xdpgeneric-nolinear", "xdpgeneric-frags", "cls_bpf-pull"],
    };
    preferred
        .iter()
        .filter_map(|label| case.arm(label))
        .chain(&case.arms)
        .find(|summary| summary.counts(Side::Receiver).is_some())
}

/// How an arm's program behaved unlike the reference's, with the likely cause.
pub(super) fn behaves_differently(case: &Analysed, summary: &Summary) -> Option<String> {
    let reference = reference(case)?;
    for side in Side::BOTH {
        let Some((own, theirs)) = summary.counts(side).zip(reference.counts(side)) else {
            continue;
        };
        // A tc program can't tell an abort from a drop, nor a bounce from a redirect.
        let classes: [(&str, Class); 3] = [
            ("passed", |c| c.pass),
            ("dropped", |c| c.drop.saturating_add(c.aborted)),
            ("sent on", |c| c.tx.saturating_add(c.redirect)),
        ];
        for (verb, class) in classes {
            let shares = |of: &Summary| -> Vec<f64> {
                let share = |counts: &Counts| class(counts) as f64 / counts.seen as f64;
                of.arm
                    .rounds
                    .iter()
                    .map(|round| round.sample(side).map_or(f64::NAN, |s| share(&s.counts)))
                    .collect()
            };
            let Some(difference) = interval::paired(&shares(summary), &shares(reference)) else {
                continue;
            };
            // Windows cut a varied flow at random, hence three margins. A verdict that one
            // arm never gives is a difference however rare it is.
            let floor = if class(&own).min(class(&theirs)) == 0 { 0.0 } else { 0.001 };
            if difference.value.abs()
                > difference.margin.map_or(0.05, |margin| 3.0 * margin).max(floor)
            {
                let [own_share, their_share] =
                    [own, theirs].map(|counts| percent(counts.share(class(&counts))));
                return Some(format!(
                    "behaved differently: it {verb} {own_share} of the {}'s skbs, and {} {their_share}. Likely cause: {}",
                    side.name(),
                    reference.arm.label,
                    likely_cause(&own, &theirs)
                ));
            }
        }
    }
    // A user's own tc version pulls what it needs, after we have looked.
    let is_own_version =
        case.case.params.contains_key("tc-program") && !summary.arm.label.starts_with("xdp");
    let counts = summary.counts(Side::Receiver).filter(|_| !is_own_version)?;
    let hidden = counts.share(counts.partly_visible);
    (case.case.reads_past_headers == Some(true) && hidden > NOTABLE).then(|| {
        format!("did less work: the program reads past the headers, and {} of the skbs had non-linear data that it couldn't see", percent(hidden))
    })
}

fn likely_cause(own: &Counts, theirs: &Counts) -> String {
    let causes = [
        (
            own.partly_visible + theirs.partly_visible > 0,
            "non-linear data, which a program can't read directly without a pull",
        ),
        (own.vlan_tagged > 0, "the VLAN tag, which is stripped between XDP and tc"),
        (
            (merging(own) - merging(theirs)).abs() > NOTABLE,
            "GRO, which merges packets for tc but not for generic XDP",
        ),
    ];
    match causes
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, cause)| cause)
        .collect::<Vec<_>>()
        .join("; or ")
    {
        none if none.is_empty() => {
            "state or time in the program, or a helper that differs at tc; try `hookbench check`"
                .into()
        }
        causes => causes,
    }
}
