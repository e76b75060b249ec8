//! The longer explanations in diagnostics: faults and their causes, refuted settings, and missed work.

use itertools::Itertools;

use crate::numbers::{count, framed, number, percent};
use hookbench_analysis::{Cause, Fault, MissedWork, Observation, RefutedSetting, WorkKind};
use hookbench_record::model::Link;

/// `arm` is the one whose figures are given, or `None` where the sentence has just named it.
pub fn fault(fault: &Fault, arm: Option<&str>) -> String {
    let at = framed(" at ", arm.unwrap_or_default(), "");
    let arm = arm.unwrap_or("it");
    match fault {
        Fault::Stalled(cause) => format!("{arm} {cause}"),
        Fault::Escaped(share) => {
            let share = percent(*share);
            format!("{arm} delivered {share} of the frames though the program didn't pass them")
        }
        Fault::Vanished(share, why) => {
            let how_many = share.map_or("its".into(), |share| format!("{} of the", percent(share)));
            format!(
                "{arm} sent on {how_many} frames to no avail: {}",
                cause(why)
            )
        }
        Fault::Mismatch {
            fate,
            side,
            shares,
            reference,
            causes,
        } => {
            let ([own, theirs], causes) =
                (shares.map(percent), causes.iter().map(cause).join("; or "));
            let what = side.map_or("frames".into(), |side| format!("{side}'s skbs"));
            let why = match side {
                None => &framed(". Where they vanished, ", &causes, ""),
                Some(_) if causes.is_empty() => {
                    ". Likely cause: state or time in the program, or a helper that differs at tc; try \
                     `hookbench check`"
                }
                Some(_) => &format!(". Likely cause: {causes}"),
            };
            format!("{arm} {fate} {own} of the {what}, and {reference} {theirs}{why}")
        }
        Fault::Checksums(share) => format!(
            "the checksums of merged TCP are spoiled, in {} of the frames that {arm} sent on. A merged \
             skb holds only the pseudo-header's sum, so an update that suits a single frame spoils it",
            percent(*share)
        ),
        Fault::Counterexample(how) => format!("{how}. `hookbench check` shows the packet"),
        Fault::UnseenData(share) => format!(
            "the program couldn't see the non-linear data in {} of the skbs{at}, and may \
             read past the headers or take the packet's length",
            percent(*share)
        ),
        Fault::Merged(frames_per_skb, what) => format!(
            "GRO merged the skbs{at}, {frames_per_skb:.1} frames each. The program {what}, \
             so its export needs GRO off: compare the hooks under --offloads wire"
        ),
    }
}

pub fn cause(cause: &Cause) -> String {
    use Cause::*;
    let text: &str = match cause {
        Oversize(longest, mtu) => &format!(
            "at up to {} bytes they exceed the MTU of {}: raise --mtu, and keep any --size as it is",
            count(*longest),
            mtu.map_or("the link".into(), |mtu| mtu.to_string())
        ),
        NoRedirectTarget => {
            "none reached the second link: give the program @redirect as its ifindex"
        }
        Merged(frames) => &format!(
            "they were merged skbs, of {frames} frames each, which the kernel couldn't send as \
             the program left them: compare the hooks under --offloads wire"
        ),
        NoOtherEnd(Link::Lo) => "on lo, a bounced frame only meets the program again",
        NoOtherEnd(_) => "a tap has no sender's end to return to",
        PeerRunsNoNapi => {
            "native XDP_TX reaches only a veth peer that runs NAPI: use --offloads gro"
        }
        DropReason(Some(reason)) => &format!("the kernel's reason is {reason}"),
        DropReason(None) => "the kernel gave no reason",
        NonLinear => "non-linear data, which a program can't read directly without a pull",
        VlanTag => "the VLAN tag, which is stripped between XDP and tc",
        Gro(true) => {
            "GRO, which at tc gives bpf_fib_lookup or bpf_check_mtu a length above the MTU"
        }
        Gro(false) => "GRO, which merges packets for tc but not for generic XDP",
        Checked(what) => what,
    };
    text.into()
}

pub fn refuted(RefutedSetting { name, asked, seen }: &RefutedSetting) -> String {
    use Observation::*;
    let of_skbs = |share: &f64, what: &str| format!("{} of an arm's skbs {what}", percent(*share));
    let why = match seen {
        Lengths(share, median) => {
            let median = number(*median);
            of_skbs(
                share,
                &format!("had that length, and their median was {median} bytes"),
            )
        }
        MeanFrame(bytes) => {
            let bytes = number(*bytes);
            format!("the frames in an arm's merged skbs averaged {bytes} bytes")
        }
        IpShare(version, share) => of_skbs(share, &format!("were IPv{version}")),
        TaggedShare(share) => of_skbs(share, "had a VLAN tag"),
        NonLinearShare(share) => {
            of_skbs(share, "had their payload in pages that no one had copied")
        }
        Vlan(id) => format!("the frames were tagged with VLAN {id}"),
        Flows(of) => format!(
            "{} skbs came from {} sources",
            count(of.skbs),
            count(of.flows)
        ),
        Mtu(mtu) => format!("the device reported an MTU of {mtu}"),
        Merged(longest) => format!(
            "skbs of up to {} bytes arrived. The link's other end, or a virtual machine's host, leaves \
             them merged",
            count(*longest)
        ),
        NothingMerged(false) => "no skb held more than one frame".into(),
        NothingMerged(true) => {
            "no skb held more than one frame. GRO merges tagged frames only on a \
            kernel with CONFIG_VLAN_8021Q"
                .into()
        }
        TapPath(path) => format!(
            "the path observed was {path}. A GSO frame, or one that exceeds a page with its \
             headroom, never takes the fast path"
        ),
    };
    format!("--{name} {asked} didn't take effect, so the case doesn't bear that label: {why}")
}

pub fn missed_work(missed: MissedWork) -> String {
    let what = match missed.kind {
        WorkKind::Lookups { lookups, packets } => match (lookups, count(packets)) {
            (0, packets) => format!("none of {packets} packets reached a lookup"),
            (_, packets) => format!(
                "every lookup failed ({} in {packets} packets)",
                count(lookups)
            ),
        },
        WorkKind::Routes(lookups) => format!("every route lookup failed ({})", count(lookups)),
        WorkKind::Events => "every event was lost".into(),
        WorkKind::Redirects => "it can redirect, and never did".into(),
        WorkKind::Bounces => "it can return XDP_TX, and never did".into(),
        WorkKind::EmptyArrays => "its tables hold nothing but zeros".into(),
        WorkKind::Edits => "it can edit packets, and never did".into(),
        WorkKind::PartOfCapture(share) => {
            return format!(
                "the windows missed a part of the capture: {} of its frames get a verdict that no timed \
                 one got. Measure for longer, or cut the capture short",
                percent(share)
            );
        }
    };
    let remedy = match missed.kind {
        WorkKind::Events => "Check the buffer's size, and the index that the program gives",
        WorkKind::EmptyArrays => "Fill them with --map or --map-file",
        _ if missed.lacks_socket => {
            "Its xskmap gets a socket with --receiver xsk and --traffic udp-stream or xsk"
        }
        _ if missed.lacks_routes => "It looks up routes, which the link has with --forward",
        WorkKind::Routes(_) => "The link has routes only to the test traffic's own addresses",
        _ => "Give it entries that match with --map or --map-file, or other packets with --traffic",
    };
    let whose = if missed.is_baseline {
        "baseline"
    } else {
        "program"
    };
    format!("the figures are of the {whose}'s fall-through path: {what}. {remedy}")
}
