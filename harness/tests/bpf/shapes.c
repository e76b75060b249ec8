// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* A port filter in several shapes, each for XDP and ported by hand. A port pulls only after a check fails. */
#include "common.h"

#define TELNET 23
#define MAX_IPV4_HEADERS 78
#define MAX_EXTENSION_HEADERS 6

struct sums {
	__u64 packets, bytes;
};

MAP(sums, BPF_MAP_TYPE_PERCPU_ARRAY, struct sums, 2);

/* A parser returns one of these, or else how many bytes it lacked. */
enum { ALLOW, DENY };

static __always_inline int by_port(__u8 protocol, void *start, __be16 *ports, void *end)
{
	if (protocol != IPPROTO_TCP && protocol != IPPROTO_UDP)
		return ALLOW;
	if ((void *)(ports + 2) > end)
		return (void *)(ports + 2) - start;
	return ports[1] == bpf_htons(TELNET);
}

static __always_inline int ipv4(void *start, void *end)
{
	struct iphdr *ip = start + ETH_HLEN;

	if ((void *)(ip + 1) > end)
		return MAX_IPV4_HEADERS;
	if (((struct ethhdr *)start)->h_proto != bpf_htons(ETH_P_IP))
		return ALLOW;
	return by_port(ip->protocol, start, (void *)ip + 4 * ip->ihl, end);
}

static __always_inline int ipv6(void *start, void *end)
{
	struct ipv6hdr *ip = start + ETH_HLEN;
	struct ipv6_opt_hdr *header = (void *)(ip + 1);
	__u8 next;

	if ((void *)header > end)
		return (void *)header - start;
	if (((struct ethhdr *)start)->h_proto != bpf_htons(ETH_P_IPV6))
		return ALLOW;
	next = ip->nexthdr;
#pragma nounroll
	for (int i = 0; i < MAX_EXTENSION_HEADERS; i++) {
		if (next != IPPROTO_HOPOPTS && next != IPPROTO_ROUTING && next != IPPROTO_DSTOPTS)
			break;
		if ((void *)(header + 1) > end)
			return (void *)(header + 1) - start;
		next = header->nexthdr;
		header = (void *)header + 8 * (header->hdrlen + 1);
	}
	return by_port(next, start, (void *)header, end);
}

static __noinline int ipv4_called(void *start, void *end)
{
	return ipv4(start, end);
}

static __always_inline void add(__u32 index, __u32 bytes)
{
	struct sums *own = lookup(&sums, index);

	if (own) {
		own->packets++;
		own->bytes += bytes;
	}
}

#define DENIES(parse, ctx) (parse(PACKET_START(ctx), PACKET_END(ctx)) == DENY)

#define DENIES_AT_TC(parse, skb)                                                      \
	({                                                                            \
		__u32 found = parse(PACKET_START(skb), PACKET_END(skb));              \
		if (found > DENY)                                                     \
			found = bpf_skb_pull_data(skb, skb->len < 256 ? skb->len : 256) || \
				DENIES(parse, skb);                                   \
		found;                                                                \
	})

#define PAIR(name, parse, before, after)                                         \
	SEC("xdp") int name##_xdp(struct xdp_md *ctx)                            \
	{                                                                        \
		__u32 length = PACKET_END(ctx) - PACKET_START(ctx), is_denied;   \
		before;                                                          \
		is_denied = DENIES(parse, ctx);                                  \
		after;                                                           \
		(void)length;                                                    \
		return is_denied ? XDP_DROP : XDP_PASS;                          \
	}                                                                        \
	SEC("tc") int name##_tc(struct __sk_buff *skb)                           \
	{                                                                        \
		__u32 length = skb->len, is_denied;                              \
		before;                                                          \
		is_denied = DENIES_AT_TC(parse, skb);                            \
		after;                                                           \
		(void)length;                                                    \
		return is_denied ? TC_ACT_SHOT : TC_ACT_UNSPEC;                  \
	}

PAIR(filter, ipv4, , )
PAIR(totals, ipv4, , add(is_denied, length))
PAIR(counts_first, ipv4, add(0, length), )
PAIR(extensions, ipv6, , add(is_denied, length))
PAIR(subprogram, ipv4_called, , add(is_denied, length))
