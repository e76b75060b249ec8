// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* What only Cilium's own loader understands: a pinning value of its own, and a static program
 * whose declaration says where in a map of tail calls it belongs. */
#include "common.h"

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 4);
	__type(key, __u32);
	__type(value, __u32);
	__uint(pinning, 16);
} calls SEC(".maps");

__attribute__((used, section("xdp/tail"), btf_decl_tag("tail:calls/3")))
static int bounce(struct xdp_md *ctx)
{
	return XDP_TX;
}

SEC("xdp/entry")
int entry(struct xdp_md *ctx)
{
	bpf_tail_call(ctx, &calls, 3);
	return XDP_DROP;
}
