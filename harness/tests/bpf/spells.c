// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
#include "common.h"

#ifndef WAIT
#define WAIT 0
#endif

/* Waits WAIT ns for each packet, but only in one spell of 17 ms in six. */
SEC("xdp")
int slow_in_spells(struct xdp_md *ctx)
{
	__u64 start = bpf_ktime_get_ns();

	if ((start >> 24) % 6)
		return XDP_PASS;
#pragma nounroll
	for (int i = 0; i < 2000 && bpf_ktime_get_ns() - start < WAIT; i++)
		;
	return XDP_PASS;
}
