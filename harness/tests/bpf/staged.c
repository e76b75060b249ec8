// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* A port filter whose entry looks at the EtherType and tail-calls the parser. With -DAT_TC, its port by hand. */
#include "common.h"

#ifdef AT_TC
#define HOOK "tc"
#define CONTEXT struct __sk_buff
#define ALLOW TC_ACT_UNSPEC
#define DENY TC_ACT_SHOT
#else
#define HOOK "xdp"
#define CONTEXT struct xdp_md
#define ALLOW XDP_PASS
#define DENY XDP_DROP
#endif

#define TOO_SHORT 99
#define MAX_IPV4_HEADERS 78

int by_port(CONTEXT *);

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__array(values, int(CONTEXT *));
} parsers SEC(".maps") = {.values = {by_port}};

static __always_inline int parse(CONTEXT *ctx)
{
	struct iphdr *ip = PACKET_START(ctx) + ETH_HLEN;
	void *end = PACKET_END(ctx);
	__be16 *ports;

	if ((void *)(ip + 1) > end)
		return TOO_SHORT;
	if (((struct ethhdr *)PACKET_START(ctx))->h_proto != bpf_htons(ETH_P_IP))
		return ALLOW;
	if (ip->protocol != IPPROTO_TCP && ip->protocol != IPPROTO_UDP)
		return ALLOW;
	ports = (void *)ip + 4 * ip->ihl;
	if ((void *)(ports + 2) > end)
		return TOO_SHORT;
	return ports[1] == bpf_htons(23) ? DENY : ALLOW;
}

SEC(HOOK)
int by_port(CONTEXT *ctx)
{
	int verdict = parse(ctx);

#ifdef AT_TC
	if (verdict == TOO_SHORT)
		verdict = bpf_skb_pull_data(ctx, ctx->len < MAX_IPV4_HEADERS ? ctx->len : MAX_IPV4_HEADERS) ?
				  DENY : parse(ctx);
#endif
	return verdict == DENY ? DENY : ALLOW;
}

SEC(HOOK)
int entry(CONTEXT *ctx)
{
	struct ethhdr *ethernet = PACKET_START(ctx);

	if ((void *)(ethernet + 1) <= PACKET_END(ctx) && ethernet->h_proto == bpf_htons(ETH_P_IP))
		bpf_tail_call(ctx, &parsers, 0);
	return ALLOW;
}
