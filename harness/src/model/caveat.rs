//! Where a rewritten program parts from its original.

use strum::EnumString;

/// What costs or means something else at tc, after the rewrite.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, EnumString, strum::IntoStaticStr)]
pub enum Caveat {
    #[strum(serialize = "bpf_redirect goes through the target's qdisc at tc; XDP calls its driver")]
    Redirect,
    #[strum(
        to_string = "bpf_redirect_map becomes a lookup and bpf_redirect at tc, which goes \
        through the target's qdisc; the devmap then takes no entry that has a program of its own",
        // As older results have it.
        serialize = "bpf_redirect_map becomes a lookup and bpf_redirect at tc, which goes \
        through the target's qdisc and doesn't run a devmap entry's own program"
    )]
    Devmap,
    #[strum(
        serialize = "bpf_xdp_adjust_head becomes bpf_skb_adjust_room and a header move at tc: \
        it costs more, may copy the skb and has other limits"
    )]
    AdjustHead,
    #[strum(
        serialize = "a merged skb that grows at tc is segmented as the tunnel that its new \
        header's size suggests: IP, GRE or UDP, over IPv4 or IPv6"
    )]
    GuessedTunnel,
    #[strum(
        serialize = "bpf_xdp_adjust_tail becomes bpf_skb_change_tail at tc, which linearizes \
        the skb, resets GSO and has other limits"
    )]
    AdjustTail,
    #[strum(
        serialize = "a direct write to the packet makes the kernel unclone the skb before the \
        program starts at tc"
    )]
    Writes,
    #[strum(
        serialize = "bpf_xdp_load_bytes becomes bpf_skb_load_bytes at tc, which zeroes its buffer \
        when it fails"
    )]
    LoadBytes,
    #[strum(
        serialize = "bpf_xdp_store_bytes becomes bpf_skb_store_bytes at tc, which may copy the skb"
    )]
    StoreBytes,
    #[strum(
        serialize = "bpf_fib_lookup and bpf_check_mtu judge the MTU by the skb at tc, so their \
        answers can differ"
    )]
    Mtu,
    #[strum(serialize = "XDP kfuncs are swapped for their skb twins at tc")]
    Kfunc,
    #[strum(serialize = "rx_queue_index is read from queue_mapping at tc")]
    Queue,
}
