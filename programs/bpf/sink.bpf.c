// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
#include "per_cpu.h"

struct sink_settings {
	/* The sender's IPv4 address, or zeros to count every frame. */
	__u8 source[4] __attribute__((aligned(4)));
	__u16 port; /* the UDP destination port, with a source */
	__u16 lets_through;
};

struct arrivals {
	__u64 packets, bytes, nonlinear;
};
SHARE(arrivals);

MAP(settings, BPF_MAP_TYPE_ARRAY, struct sink_settings, 1);
PER_CPU(arrivals);

static __always_inline int is_test_traffic(struct __sk_buff *skb, const struct sink_settings *wanted)
{
	struct {
		struct iphdr ip;
		struct udphdr udp;
	} headers;
	__u32 source = *(const __u32 *)wanted->source;

	if (!source)
		return 1;
	return skb->protocol == bpf_htons(ETH_P_IP) &&
	       !bpf_skb_load_bytes(skb, ETH_HLEN, &headers, sizeof(headers)) &&
	       headers.ip.saddr == source && headers.ip.protocol == IPPROTO_UDP &&
	       headers.udp.dest == bpf_htons(wanted->port);
}

/* Counts what `hookbench tx` delivers, and drops it unless an application is to receive it. */
SEC("tc")
int sink(struct __sk_buff *skb)
{
	struct sink_settings *wanted = lookup(&settings, 0);
	struct arrivals *counted = this_cpu(&arrivals);

	if (!wanted || !counted || !is_test_traffic(skb, wanted))
		return TC_ACT_UNSPEC;
	counted->packets += skb->gso_segs ?: 1;
	counted->bytes += skb->len;
	counted->nonlinear += PACKET_END(skb) - PACKET_START(skb) < skb->len;
	return wanted->lets_through ? TC_ACT_UNSPEC : TC_ACT_SHOT;
}
