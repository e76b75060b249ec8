// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
#include "common.h"

#define BLOCK 64
/* The verifier follows a packet pointer for 64 KiB and no further. */
#define MAX_BLOCKS 1022

/* Sums every byte that the hook shows it, and passes everything. */
SEC("xdp")
int payload(struct xdp_md *ctx)
{
	void *start = PACKET_START(ctx), *end = PACKET_END(ctx), *at = start;
	__u64 odd = end - start, sum = 0;

	/* The odd bytes go first, so that the long loop has no tail to verify. */
	barrier_var(odd);
	odd %= BLOCK;
#pragma nounroll
	for (int i = 0; i < BLOCK && i < odd && at + 1 <= end; i++, at++)
		sum += *(__u8 *)at;

	odd = PACKET_END((volatile struct xdp_md *)ctx) - start;
	barrier_var(odd);
	at = start + odd % BLOCK;
#pragma nounroll
	for (int i = 0; i < MAX_BLOCKS; i++) {
		barrier_var(at);
		if (at + BLOCK > end)
			break;
#pragma unroll
		for (int word = 0; word < BLOCK / 8; word++)
			sum += ((__u64 *)at)[word];
		at += BLOCK;
	}
	KEEP(sum);
	return XDP_PASS;
}
