// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/*
 * Pairs of an XDP program and its port. Those whose port ends in _wrong differ in a way that a known
 * difference between the hooks could hide, or that no branch leads to. Those in _right look as if they did.
 */
#include "common.h"

#include <linux/if_packet.h>
#include <linux/tcp.h>

#define SECOND_LINK 12
#define SECOND 1000000000ULL
#define PULL(skb) bpf_skb_pull_data(skb, (skb)->len)

#define AT_XDP(name) SEC("xdp") int name(struct xdp_md *ctx)
#define AT_TC(name) SEC("tc") int name(struct __sk_buff *ctx)

/* Returns the packet's bytes if it has so many, and this EtherType. */
#define FRAME(type, bytes) \
	({ struct ethhdr *frame = PACKET_START(ctx); \
	   (void *)frame + (bytes) <= PACKET_END(ctx) && frame->h_proto == bpf_htons(type) ? (__u8 *)frame : 0; })

AT_XDP(copy_addresses)
{
	__u8 *frame = FRAME(0x9000, 60);

	if (!frame)
		return XDP_PASS;
	__builtin_memcpy(frame + 20, frame, 12);
	return XDP_PASS;
}

/* Also of a frame that came for this host. */
AT_TC(copy_addresses_wrong)
{
	__u8 *frame;

	PULL(ctx);
	if (!(frame = FRAME(0x9000, 60)))
		return TC_ACT_UNSPEC;
	__builtin_memcpy(frame + 20, frame, 12);
	bpf_skb_change_type(ctx, PACKET_OTHERHOST);
	return TC_ACT_UNSPEC;
}

AT_XDP(cut)
{
	int excess = bpf_xdp_get_buff_len(ctx) - 30;

	return FRAME(0x9000, 42) && bpf_xdp_adjust_tail(ctx, -excess) ? XDP_DROP : XDP_PASS;
}

/* It fails for its flags, and not for the length. */
AT_TC(cut_wrong)
{
	PULL(ctx);
	return FRAME(0x9000, 42) && bpf_skb_change_tail(ctx, 30, 1) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

AT_XDP(pad)
{
	if (FRAME(0x9000, 42) && bpf_xdp_get_buff_len(ctx) < 100)
		bpf_xdp_adjust_tail(ctx, 3000);
	return XDP_PASS;
}

AT_TC(pad_wrong)
{
	PULL(ctx);
	if (FRAME(0x9000, 42) && ctx->len < 100)
		bpf_skb_change_tail(ctx, ctx->len + 3, 0);
	return TC_ACT_UNSPEC;
}

AT_XDP(fit)
{
	__u32 mtu = 0;

	return bpf_check_mtu(ctx, SECOND_LINK, &mtu, 0, 0) ? XDP_DROP : XDP_PASS;
}

AT_TC(fit_wrong)
{
	__u32 mtu = 0;

	return bpf_check_mtu(ctx, 0, &mtu, 0, 0) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

__u64 last_seen, window_start;

AT_XDP(stamp)
{
	last_seen = bpf_ktime_get_ns();
	return XDP_PASS;
}

AT_TC(stamp_wrong)
{
	last_seen = bpf_ktime_get_tai_ns();
	return TC_ACT_UNSPEC;
}

static __always_inline void keep_window(__u64 length)
{
	__u64 now = bpf_ktime_get_ns();

	if (now - window_start > length)
		window_start = now;
}

AT_XDP(window)
{
	keep_window(SECOND);
	return XDP_PASS;
}

AT_TC(window_wrong)
{
	keep_window(10 * SECOND);
	return TC_ACT_UNSPEC;
}

static __always_inline int is_cut_short(void *start, void *end)
{
	struct iphdr *ip = start + ETH_HLEN;

	if ((void *)(ip + 1) > end || ((struct ethhdr *)start)->h_proto != bpf_htons(ETH_P_IP))
		return 0;
	return ip->protocol == IPPROTO_TCP && (void *)ip + 4 * ip->ihl + sizeof(struct tcphdr) > end;
}

AT_XDP(whole_tcp)
{
	return is_cut_short(PACKET_START(ctx), PACKET_END(ctx)) ? XDP_DROP : XDP_PASS;
}

/* That is too little for the longest IP header. */
AT_TC(whole_tcp_wrong)
{
	bpf_skb_pull_data(ctx, ctx->len < 90 ? ctx->len : 90);
	return is_cut_short(PACKET_START(ctx), PACKET_END(ctx)) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

static __always_inline struct udphdr *to_port_7(void *start, void *end)
{
	struct iphdr *ip = start + ETH_HLEN;
	struct udphdr *udp = (void *)(ip + 1);

	return (void *)(udp + 1) <= end && ip->protocol == IPPROTO_UDP && udp->dest == bpf_htons(7) ? udp : 0;
}

AT_XDP(next_port)
{
	struct udphdr *udp = to_port_7(PACKET_START(ctx), PACKET_END(ctx));

	if (udp) {
		udp->dest = bpf_htons(8);
		udp->check -= udp->check ? bpf_htons(1) : 0;
	}
	return XDP_PASS;
}

/* A checksum of 0 says that there is none. */
AT_TC(next_port_wrong)
{
	struct udphdr *udp;

	PULL(ctx);
	if ((udp = to_port_7(PACKET_START(ctx), PACKET_END(ctx)))) {
		udp->dest = bpf_htons(8);
		udp->check -= bpf_htons(1);
	}
	return TC_ACT_UNSPEC;
}

__u32 has_knocked;

static __always_inline int is_shut_out(__u8 *frame, int knock)
{
	if (frame && frame[23] == knock)
		has_knocked = 1;
	return frame && frame[23] == IPPROTO_ICMP && !has_knocked;
}

AT_XDP(knock)
{
	return is_shut_out(FRAME(ETH_P_IP, 34), IPPROTO_UDP) ? XDP_DROP : XDP_PASS;
}

/* The packet that it mistakes fares alike, and a later one shows it. */
AT_TC(knock_wrong)
{
	PULL(ctx);
	return is_shut_out(FRAME(ETH_P_IP, 34), IPPROTO_SCTP) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

AT_XDP(bounce)
{
	return XDP_TX;
}

AT_TC(bounce_right)
{
	bpf_clone_redirect(ctx, ctx->ifindex, 0);
	return TC_ACT_STOLEN;
}

AT_XDP(block_vlans)
{
	return FRAME(ETH_P_8021Q, ETH_HLEN) ? XDP_DROP : XDP_PASS;
}

AT_TC(block_vlans_right)
{
	return ctx->vlan_present && ctx->vlan_proto == bpf_htons(ETH_P_8021Q) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

AT_XDP(block_ipv6)
{
	return FRAME(ETH_P_IPV6, ETH_HLEN) ? XDP_DROP : XDP_PASS;
}

AT_TC(block_ipv6_right)
{
	return ctx->protocol == bpf_htons(ETH_P_IPV6) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

#ifdef WITH_MORE
/* Only the ports' object has these. */
__u64 a_global_ahead[4];
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 4096);
} debugging SEC(".maps");

AT_TC(stamp_right)
{
	a_global_ahead[0] = last_seen = bpf_ktime_get_ns();
	bpf_ringbuf_output(&debugging, a_global_ahead, 8, 0);
	return TC_ACT_UNSPEC;
}
#endif
