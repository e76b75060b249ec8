// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Programs for the tests of what follows a verdict, and of what a run shows of the work done. */
#include "common.h"

#include <linux/tcp.h>

MAP(seen, BPF_MAP_TYPE_PERCPU_ARRAY, __u64, 1);
MAP(huge, BPF_MAP_TYPE_ARRAY, __u8, (1 << 20) + 1);

static __always_inline void swap_macs(struct ethhdr *to, const struct ethhdr *from)
{
	struct ethhdr old = *from;

	__builtin_memcpy(to->h_dest, old.h_source, ETH_ALEN);
	__builtin_memcpy(to->h_source, old.h_dest, ETH_ALEN);
	to->h_proto = old.h_proto;
}

/* IP in IP, and back out. */
SEC("xdp")
int tunnel(struct xdp_md *ctx)
{
	struct ethhdr *ethernet;
	struct iphdr *outer;

	if (bpf_xdp_adjust_head(ctx, -(int)sizeof(*outer)))
		return XDP_DROP;
	ethernet = PACKET_START(ctx);
	outer = (void *)(ethernet + 1);
	if ((void *)(outer + 2) > PACKET_END(ctx))
		return XDP_DROP;
	swap_macs(ethernet, (void *)ethernet + sizeof(*outer));
	outer[0] = outer[1];
	outer->protocol = IPPROTO_IPIP;
	outer->tot_len = bpf_htons(bpf_ntohs(outer->tot_len) + sizeof(*outer));
	return XDP_TX;
}

/* Moves TCP to the next port, with the incremental checksum update that suits one frame. */
SEC("xdp")
int next_port(struct xdp_md *ctx)
{
	struct ethhdr *ethernet = PACKET_START(ctx);
	struct tcphdr *tcp = (void *)(ethernet + 1) + sizeof(struct iphdr);

	if ((void *)(tcp + 1) > PACKET_END(ctx))
		return XDP_DROP;
	swap_macs(ethernet, ethernet);
	tcp->dest = bpf_htons(bpf_ntohs(tcp->dest) + 1);
	tcp->check = bpf_htons(bpf_ntohs(tcp->check) - 1);
	return XDP_TX;
}

/* Counts the packets, and takes 2 us over every second one, which it drops. */
SEC("xdp")
int slow_to_drop(struct xdp_md *ctx)
{
	__u64 *count = lookup(&seen, 0);
	__u64 start;

	if (!count || ++*count % 2)
		return XDP_PASS;
	start = bpf_ktime_get_ns();
	for (int turn = 0; turn < 1000 && bpf_ktime_get_ns() - start < 2000; turn++)
		;
	return XDP_DROP;
}

SEC("tc/egress")
int outgoing(struct __sk_buff *skb)
{
	return TC_ACT_OK;
}

/* Passes what `decap` in cases.c does with the same bytes, but leaves skb->protocol stale. */
SEC("tc")
int careless_decap(struct __sk_buff *skb)
{
	__u16 ip = bpf_htons(ETH_P_IP);

	if (bpf_skb_adjust_room(skb, -(int)sizeof(struct ipv6hdr), BPF_ADJ_ROOM_MAC, 0))
		return TC_ACT_SHOT;
	bpf_skb_store_bytes(skb, 2 * ETH_ALEN, &ip, sizeof(ip), 0);
	return TC_ACT_OK;
}
