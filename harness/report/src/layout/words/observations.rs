//! Where the traffic wasn't what its label says, or missed the program's work.

use crate::analysis::{Missed, Seen, Trait, Untrue, Work};
use crate::layout::numbers::{number, percent};

pub fn untrue_label(Untrue { name, asked, seen }: &Untrue) -> String {
    let count = |count: &u64| number(*count as f64);
    let why = match seen {
        Seen::Lengths { share, median } => format!(
            "{} of an arm's skbs had that length, and their median was {} bytes",
            percent(*share),
            number(*median)
        ),
        Seen::MeanFrame(bytes) => format!(
            "the frames in an arm's merged skbs averaged {} bytes",
            number(*bytes)
        ),
        Seen::Share { of, share } => {
            let what = match of {
                Trait::Ip(version) => format!("were IPv{version}"),
                Trait::Tagged => "had a VLAN tag".into(),
                Trait::NonLinear => "had their payload in pages that no one had copied".into(),
            };
            format!("{} of an arm's skbs {what}", percent(*share))
        }
        Seen::Vlan(id) => format!("the frames were tagged with VLAN {id}"),
        Seen::Flows { flows, skbs } => {
            format!("{} skbs came from {} sources", count(skbs), count(flows))
        }
        Seen::Mtu(mtu) => format!("the device reported an MTU of {mtu}"),
        Seen::Merged { longest } => format!(
            "skbs of up to {} bytes arrived. The link's other end, or a virtual machine's host, leaves them merged",
            count(longest)
        ),
        Seen::NothingMerged { has_vlan: false } => "no skb held more than one frame".into(),
        Seen::NothingMerged { has_vlan: true } => "no skb held more than one frame. GRO merges tagged frames only on a kernel with CONFIG_VLAN_8021Q".into(),
        Seen::TapPath(path) => format!(
            "the path observed was {path}. A GSO frame, or one that exceeds a page with its \
             headroom, never takes the fast path"
        ),
    };
    format!("--{name} {asked} didn't take effect, so the case doesn't bear that label: {why}")
}

pub fn unlike_lengths([shortest, longest]: [f64; 2]) -> String {
    let how = if shortest < longest {
        format!(
            "their median lengths were {} to {} bytes",
            number(shortest),
            number(longest)
        )
    } else {
        "they had different shares of shorter ones".into()
    };
    format!(
        "the arms didn't get the same packets, so their times aren't like for like: {how}. TCP \
         sends bare ACKs when a reply is late; one-way traffic has none"
    )
}

pub fn missed_work(missed: Missed) -> String {
    let Missed {
        is_baseline,
        work,
        lacks_routes,
    } = missed;
    let whose = if is_baseline { "baseline" } else { "program" };
    let what = match work {
        Work::Lookups {
            lookups: 0,
            packets,
        } => format!(
            "none of {} packets reached a lookup",
            number(packets as f64)
        ),
        Work::Lookups { lookups, packets } => format!(
            "every lookup failed ({} in {} packets)",
            number(lookups as f64),
            number(packets as f64)
        ),
        Work::Routes { lookups } => {
            format!("every route lookup failed ({})", number(lookups as f64))
        }
        Work::PartOfCapture { share } => {
            return format!(
                "the windows missed a part of the capture: {} of its frames get a verdict that no timed \
                 one got. Measure for longer, or cut the capture short",
                percent(share)
            );
        }
        Work::Events => "every event was lost".into(),
        Work::Redirects => "it can redirect, and never did".into(),
    };
    let remedy = match work {
        Work::Events => "Check the buffer's size, and the index that the program gives",
        _ if lacks_routes => "It looks up routes, which the link has with --forward",
        Work::Routes { .. } => "The link has routes only to the test traffic's own addresses",
        _ => "Give it entries that match with --map or --map-file, or other packets with --traffic",
    };
    format!("the figures are of the {whose}'s fall-through path: {what}. {remedy}")
}
