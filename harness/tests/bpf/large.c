// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* A blocklist of sources that counts its hits, in a map of the type KIND. */
#include "common.h"

struct rule {
	__u32 mark, hits;
};

MAP(rules, KIND, struct rule, 1100000);

SEC("xdp")
int block(struct xdp_md *ctx)
{
	__u32 *source = PACKET_START(ctx) + 26;
	struct rule *rule;

	if ((void *)(source + 1) > PACKET_END(ctx))
		return XDP_PASS;
	rule = lookup(&rules, *source);
	if (!rule)
		return XDP_PASS;
	rule->hits++;
	return XDP_DROP;
}
