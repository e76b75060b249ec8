// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Its tc version drops everything in a boot whose date is before 2004. */
#include "common.h"

#define SECONDS_TO_2004 (1ull << 30)

SEC("xdp")
int at_xdp(struct xdp_md *ctx)
{
	return XDP_PASS;
}

SEC("tc")
int at_tc(struct __sk_buff *skb)
{
	return bpf_ktime_get_tai_ns() < SECONDS_TO_2004 * 1000000000 ? TC_ACT_SHOT : TC_ACT_OK;
}
