// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
#include "common.h"

/* The loader puts any array in its place. */
MAP(array, BPF_MAP_TYPE_ARRAY, __u32, 1);

const volatile __u32 value_bytes, entries;

/* Returns whether any of `entries` values is not zero, from the index that is its argument on. */
SEC("raw_tp")
int has_a_value(struct bpf_raw_tracepoint_args *ctx)
{
	__u32 first = ctx->args[0];

	for (__u32 index = 0; index < entries; index++) {
		__u8 *value = lookup(&array, first + index), bits = 0;

		if (!value)
			return 0;
		for (__u32 at = 0; at < value_bytes; at++)
			bits |= value[at];
		if (bits)
			return 1;
	}
	return 0;
}
