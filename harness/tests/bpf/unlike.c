// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Programs that `check` could misjudge, or fail to follow. */
#include "common.h"

#define RECEIVER 10

SEC("xdp")
int block_receiver(struct xdp_md *ctx)
{
	return ctx->ingress_ifindex == RECEIVER ? XDP_DROP : XDP_PASS;
}

/* A short frame's buffer has no room for this at XDP, and tc makes room. */
SEC("xdp")
int long_reply(struct xdp_md *ctx)
{
	return bpf_xdp_adjust_tail(ctx, 400) ? XDP_ABORTED : XDP_TX;
}

/* It leaves one stack slot, which the export takes for its context. */
SEC("xdp")
int full_stack(struct xdp_md *ctx)
{
	volatile __u64 words[63];

	asm volatile("" : : "r"(words) : "memory");
	words[0] = PACKET_END(ctx) - PACKET_START(ctx);
	return words[0] > 100 ? XDP_DROP : XDP_PASS;
}

/* The clock and the random numbers decide. */
SEC("xdp")
int by_chance(struct xdp_md *ctx)
{
	return (bpf_ktime_get_ns() / 10000 ^ bpf_get_prandom_u32()) & 1 ? XDP_DROP : XDP_PASS;
}

__u32 is_strict, sum;

SEC("xdp")
int with_a_switch(struct xdp_md *ctx)
{
	if (is_strict)
		sum += bpf_xdp_get_buff_len(ctx);
	return XDP_PASS;
}

__u64 own_address;

/* Each copy of the program has maps of its own, and so stores another value. */
SEC("xdp")
int unrepeatable(struct xdp_md *ctx)
{
	own_address = (long)&own_address;
	return XDP_PASS;
}

/* The compiler may leave the subtraction until after the call. */
SEC("xdp")
int length_before_growing(struct xdp_md *ctx)
{
	long start = (long)PACKET_START(ctx), end = (long)PACKET_END(ctx);

	bpf_xdp_adjust_head(ctx, -20);
	asm volatile("%0 += 1; %0 -= %1" : "+r"(end) : "r"(start));
	return end > 100 ? XDP_DROP : XDP_TX;
}

SEC("xdp")
int bouncing_stage(struct xdp_md *ctx)
{
	return XDP_TX;
}

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__array(values, int(struct xdp_md *));
} stages SEC(".maps") = {.values = {bouncing_stage}};

SEC("xdp")
int in_stages(struct xdp_md *ctx)
{
	bpf_tail_call(ctx, &stages, 0);
	return XDP_PASS;
}

#ifdef LARGE
#define TEN_TIMES(code) code code code code code code code code code code

/* Its first jump passes over 2,000 blocks, which tracing makes longer than 16 bits can span. */
SEC("xdp")
int large(struct xdp_md *ctx)
{
	volatile __u8 *bytes = PACKET_START(ctx);

	if ((void *)bytes + 20 > PACKET_END(ctx))
		return XDP_DROP;
	TEN_TIMES(TEN_TIMES(TEN_TIMES(if (bytes[14] == 0x45) bytes[15]++;)))
	return XDP_PASS;
}
#endif
