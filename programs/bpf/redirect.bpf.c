// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
#include "common.h"

/* The harness points this at its second link. */
MAP(target, BPF_MAP_TYPE_DEVMAP, __u32, 1);

SEC("xdp")
int redirect(struct xdp_md *ctx)
{
	return bpf_redirect_map(&target, 0, XDP_ABORTED);
}
