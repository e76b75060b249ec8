// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
#include "common.h"

/* Reads the five-tuple, as a firewall would, and passes everything. */
SEC("xdp")
int parse(struct xdp_md *ctx)
{
	struct ethhdr *eth = PACKET_START(ctx);
	void *end = PACKET_END(ctx), *next = eth + 1;
	__u32 flow, protocol;
	__u16 type;

	if (next > end)
		return XDP_PASS;
	type = eth->h_proto;
	if (type == bpf_htons(ETH_P_8021Q) || type == bpf_htons(ETH_P_8021AD)) {
		if (next + 4 > end)
			return XDP_PASS;
		type = ((__u16 *)next)[1];
		next += 4;
	}

	if (type == bpf_htons(ETH_P_IP)) {
		struct iphdr *ip = next;

		if ((void *)(ip + 1) > end)
			return XDP_PASS;
		flow = ip->saddr ^ ip->daddr;
		protocol = ip->protocol;
		next += ip->ihl * 4;
	} else if (type == bpf_htons(ETH_P_IPV6)) {
		struct ipv6hdr *ip = next;

		next = ip + 1;
		if (next > end)
			return XDP_PASS;
		flow = 0;
		for (int i = 0; i < 4; i++)
			flow ^= ip->saddr.in6_u.u6_addr32[i] ^ ip->daddr.in6_u.u6_addr32[i];
		protocol = ip->nexthdr;
	} else {
		return XDP_PASS;
	}

	if ((protocol == IPPROTO_TCP || protocol == IPPROTO_UDP) && next + 4 <= end)
		flow ^= *(__u32 *)next;
	KEEP(flow);
	return XDP_PASS;
}
