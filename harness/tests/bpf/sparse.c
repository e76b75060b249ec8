// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* A huge array, of which few entries are in use. */
#include "common.h"

MAP(ring, BPF_MAP_TYPE_ARRAY, __u32, 200001);

static __always_inline int is_set(__u32 index)
{
	__u32 *value = lookup(&ring, index);

	return value && *value;
}

SEC("xdp")
int sparse(struct xdp_md *ctx)
{
	return is_set(0) && is_set(1023) && is_set(3072) && is_set(200000) ? XDP_DROP : XDP_PASS;
}
