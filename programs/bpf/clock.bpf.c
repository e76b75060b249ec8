// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
#include "common.h"

/* Returns the time that 100 clock reads take. */
SEC("xdp")
int clock_reads(struct xdp_md *ctx)
{
	__u64 first = bpf_ktime_get_ns();

#pragma unroll
	for (int i = 0; i < 99; i++)
		bpf_ktime_get_ns();
	return bpf_ktime_get_ns() - first;
}
