// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Three programs, each written once for XDP and once for tc. */
#include "common.h"

MAP(per_protocol, BPF_MAP_TYPE_PERCPU_ARRAY, __u64, 256);
MAP(blocked_ports, BPF_MAP_TYPE_HASH, __u32, 64);

static __always_inline void count(void *start, void *end)
{
	struct iphdr *ip = start + ETH_HLEN;
	__u64 *packets;

	if ((void *)(ip + 1) <= end && (packets = lookup(&per_protocol, ip->protocol)))
		++*packets;
}

static __always_inline int is_blocked(void *start, void *end)
{
	struct iphdr *ip = start + ETH_HLEN;
	struct udphdr *udp = (void *)(ip + 1);

	return (void *)(udp + 1) <= end && ip->protocol == IPPROTO_UDP &&
	       lookup(&blocked_ports, bpf_ntohs(udp->dest));
}

static __always_inline int swap_macs(struct ethhdr *eth, void *end)
{
	__u8 source[ETH_ALEN];

	if ((void *)(eth + 1) > end)
		return 0;
	__builtin_memcpy(source, eth->h_source, ETH_ALEN);
	__builtin_memcpy(eth->h_source, eth->h_dest, ETH_ALEN);
	__builtin_memcpy(eth->h_dest, source, ETH_ALEN);
	return 1;
}

#define PACKET(ctx) PACKET_START(ctx), PACKET_END(ctx)

SEC("xdp")
int counter_xdp(struct xdp_md *ctx)
{
	count(PACKET(ctx));
	return XDP_PASS;
}

SEC("tc")
int counter_tc(struct __sk_buff *skb)
{
	count(PACKET(skb));
	return TC_ACT_OK;
}

SEC("xdp")
int firewall_xdp(struct xdp_md *ctx)
{
	return is_blocked(PACKET(ctx)) ? XDP_DROP : XDP_PASS;
}

SEC("tc")
int firewall_tc(struct __sk_buff *skb)
{
	return is_blocked(PACKET(skb)) ? TC_ACT_SHOT : TC_ACT_OK;
}

SEC("xdp")
int reflector_xdp(struct xdp_md *ctx)
{
	return swap_macs(PACKET(ctx)) ? XDP_TX : XDP_DROP;
}

SEC("tc")
int reflector_tc(struct __sk_buff *skb)
{
	return swap_macs(PACKET(skb)) ? bpf_redirect(skb->ifindex, 0) : TC_ACT_SHOT;
}
