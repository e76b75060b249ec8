// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/*
 * Counts the frames that arrive at an existing device. Its driver's counters include other traffic,
 * and may be seconds old.
 *
 * A program counts in a prologue, which also sees what native XDP drops and
 * headers that lie in fragments. With no program, the tracepoint counts. It is
 * attached in every arm, so that none is spared its cost.
 */
#include "per_cpu.h"
#include "watch.h"

struct counter_settings {
	struct scope scope;
	__u32 has_program;
	__u32 is_native; /* so that the program runs ahead of the tracepoint */
};

struct frame_count {
	__u64 packets, bytes;
};
SHARE(frame_count);

/* The current packet. An XDP program can't see its GSO fields, so the tracepoint records them. */
struct packet {
	__u32 gso_segs, gso_size;
	struct headers headers;
};

MAP(counter_settings, BPF_MAP_TYPE_ARRAY, struct counter_settings, 1);
PER_CPU(frame_counts); /* a struct frame_count for each side */
MAP(packets, BPF_MAP_TYPE_PERCPU_ARRAY, struct packet, 1);

/* A packet whose headers can't be seen counts. */
static __always_inline void count(const struct scope *scope, struct packet *packet, int side,
				  __u32 length)
{
	struct frame_count *counted = this_cpu(&frame_counts);
	__u64 frames;

	if (!counted || match(&scope->filter, &packet->headers) == OTHER)
		return;
	if (side)
		counted++;
	frames = wire_packets(packet->gso_segs, packet->gso_size, length, &packet->headers);
	counted->packets += frames;
	counted->bytes += length + (frames - 1) * packet->headers.payload_at;
}

SEC("raw_tp/netif_receive_skb")
int at_tracepoint(struct bpf_raw_tracepoint_args *ctx)
{
	struct counter_settings *settings = lookup(&counter_settings, 0);
	struct packet *packet = lookup(&packets, 0);
	struct sk_buff *skb = (void *)ctx->args[0];
	struct skb_shared_info *shared;
	__u32 length, linear;
	void *head, *frame;
	int side;

	if (!settings || !packet)
		return 0;
	side = side_of(&settings->scope, skb);
	if (side < 0)
		return 0;
	head = BPF_CORE_READ(skb, head);
	frame = head + BPF_CORE_READ(skb, mac_header);
	length = BPF_CORE_READ(skb, len) + ((void *)BPF_CORE_READ(skb, data) - frame);
	linear = length - BPF_CORE_READ(skb, data_len);
	shared = head + BPF_CORE_READ(skb, end);
	packet->gso_segs = BPF_CORE_READ(shared, gso_segs);
	packet->gso_size = BPF_CORE_READ(shared, gso_size);
	if (settings->has_program)
		return 0;
	copy_linear(&packet->headers, (__u64)frame, linear);
	count(&settings->scope, packet, side, length);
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
	struct packet *packet = lookup(&packets, 0);
	__u32 visible = PACKET_END(ctx) - PACKET_START(ctx);
	__u32 length = visible;

	if (!settings || !packet)
		return ctx;
	/* With the patched kernel's knob or BPF_F_XDP_HAS_FRAGS, part of the packet is in fragments. */
	if (bpf_core_enum_value_exists(enum bpf_func_id, BPF_FUNC_xdp_get_buff_len))
		length = bpf_xdp_get_buff_len(ctx);
	copy_linear(&packet->headers, ctx->data, visible);
	if (settings->is_native)
		packet->gso_segs = 1;
	count(&settings->scope, packet, side_of_program(&settings->scope, ctx->ingress_ifindex),
	      length);
	return ctx;
}

SEC("tc")
void *at_tc(struct __sk_buff *skb)
{
	struct counter_settings *settings = lookup(&counter_settings, 0);
	struct packet *packet = lookup(&packets, 0);

	if (!settings || !packet)
		return skb;
	copy_from_skb(&packet->headers, skb);
	packet->gso_segs = skb->gso_segs;
	packet->gso_size = skb->gso_size;
	count(&settings->scope, packet, side_of_program(&settings->scope, skb->ifindex), skb->len);
	return skb;
}
