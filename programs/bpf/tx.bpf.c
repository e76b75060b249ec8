// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
#include "common.h"

/* Returns each frame to where it came from. */
SEC("xdp")
int tx(struct xdp_md *ctx)
{
	__u16 *macs = PACKET_START(ctx);

	if ((void *)macs + ETH_HLEN > PACKET_END(ctx))
		return XDP_DROP;
	for (int i = 0; i < 3; i++) {
		__u16 destination = macs[i];

		macs[i] = macs[i + 3];
		macs[i + 3] = destination;
	}
	return XDP_TX;
}
