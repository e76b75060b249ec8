// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Maps and section names as they were written before libbpf 1.0. */
#include "common.h"

struct {
	__u32 type, key_size, value_size, max_entries, flags;
} counts SEC("maps") = { BPF_MAP_TYPE_ARRAY, 4, 8, 2 };

const volatile int every = 2;

static __noinline int length(struct xdp_md *ctx)
{
	return ctx->data_end - ctx->data;
}

SEC("xdp_sampler")
int sampler(struct xdp_md *ctx)
{
	__u64 *count = lookup(&counts, length(ctx) > 100);

	return count && ++*count % every ? XDP_PASS : XDP_DROP;
}


#ifdef CALLS_A_PROGRAM
SEC("other")
CALLS_A_PROGRAM __attribute__((noinline)) int elsewhere(int number)
{
	return number + 1;
}

SEC("xdp")
int caller(struct xdp_md *ctx)
{
	return elsewhere(ctx->ingress_ifindex);
}
#endif

