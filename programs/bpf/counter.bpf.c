// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/*
 * Counts the frames that arrive at an existing device. Its driver's counters
 * hold other traffic too, and may be seconds old.
 *
 * A program counts in a prologue, which also sees what native XDP drops and
 * headers that lie in fragments. With no program, the tracepoint counts. It is
 * attached in every arm, so that none is spared its cost.
 */
#include "common.h"
#include "watch.h"

struct counter_settings {
	struct scope scope;
	__u32 has_program;
};

struct frame_count {
	__u64 packets, bytes;
};

MAP(counter_settings, BPF_MAP_TYPE_ARRAY, struct counter_settings, 1);
MAP(frame_counts, BPF_MAP_TYPE_PERCPU_ARRAY, struct frame_count, SIDES);
MAP(header_copies, BPF_MAP_TYPE_PERCPU_ARRAY, struct headers, 1);

/* A packet whose headers can't be seen counts. */
static __always_inline void count(const struct scope *scope, struct headers *headers, int side,
				  __u32 length, __u32 gso_segs, __u32 gso_size)
{
	struct frame_count *counted = lookup(&frame_counts, side);
	__u64 frames;

	if (!counted || match(&scope->filter, headers) == OTHER)
		return;
	frames = wire_packets(gso_segs, gso_size, length, headers);
	counted->packets += frames;
	counted->bytes += length + (frames - 1) * headers->payload_at;
}

SEC("raw_tp/netif_receive_skb")
int at_tracepoint(struct bpf_raw_tracepoint_args *ctx)
{
	struct counter_settings *settings = lookup(&counter_settings, 0);
	struct headers *headers = lookup(&header_copies, 0);
	struct sk_buff *skb = (void *)ctx->args[0];
	struct skb_shared_info *shared;
	__u32 length, linear, gso_segs, gso_size;
	void *head, *frame;
	int side;

	if (!settings || !headers)
		return 0;
	side = side_of(&settings->scope, skb);
	if (side < 0)
		return 0;
	head = BPF_CORE_READ(skb, head);
	frame = head + BPF_CORE_READ(skb, mac_header);
	length = BPF_CORE_READ(skb, len) + ((void *)BPF_CORE_READ(skb, data) - frame);
	linear = length - BPF_CORE_READ(skb, data_len);
	shared = head + BPF_CORE_READ(skb, end);
	gso_segs = BPF_CORE_READ(shared, gso_segs);
	gso_size = BPF_CORE_READ(shared, gso_size);
	if (settings->has_program)
		return 0;
	copy_linear(headers, (__u64)frame, linear);
	count(&settings->scope, headers, side, length, gso_segs, gso_size);
	return 0;
}

/* Native XDP on a bond runs on the devices below it. */
static __always_inline int side_of_program(const struct scope *scope, __u32 ifindex)
{
	const struct watched *sender = &scope->watched[1];

	return sender->ifindex == ifindex || is_below(sender, ifindex);
}

/* Each returns the context, which becomes the program's argument. */
SEC("xdp")
void *at_xdp(struct xdp_md *ctx)
{
	struct counter_settings *settings = lookup(&counter_settings, 0);
	struct headers *headers = lookup(&header_copies, 0);
	__u32 visible = PACKET_END(ctx) - PACKET_START(ctx);
	__u32 length = visible;

	if (!settings || !headers)
		return ctx;
	/* The knob and BPF_F_XDP_HAS_FRAGS leave a part out of sight. */
	if (bpf_core_enum_value_exists(enum bpf_func_id, BPF_FUNC_xdp_get_buff_len))
		length = bpf_xdp_get_buff_len(ctx);
	copy_linear(headers, ctx->data, visible);
	count(&settings->scope, headers, side_of_program(&settings->scope, ctx->ingress_ifindex),
	      length, 1, 0);
	return ctx;
}

SEC("tc")
void *at_tc(struct __sk_buff *skb)
{
	struct counter_settings *settings = lookup(&counter_settings, 0);
	struct headers *headers = lookup(&header_copies, 0);

	if (!settings || !headers)
		return skb;
	copy_from_skb(headers, skb);
	count(&settings->scope, headers, side_of_program(&settings->scope, skb->ifindex), skb->len,
	      skb->gso_segs, skb->gso_size);
	return skb;
}
