// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/*
 * Instrumentation for `check`, which records how each packet arrives and what becomes of it. The
 * filters are attached at tc. The functions at the end are inlined around the program.
 */
#include "skb.h"

#define KEPT_BYTES 4096
#define VLAN_ID 100
/* Generic XDP promises 256 bytes of headroom, and keeps a struct xdp_frame there. */
#define USABLE_HEADROOM 216
/* A NIC's buffer has tailroom. A packet socket's has only what kmalloc happens to leave. */
#define TAILROOM 128
/* The net crate's testbed gives the segmenting device this ifindex. */
#define SEGMENTING_IFINDEX 0x70000001

/* The conditions for the next packet, which the harness sets. */
struct case_params {
	__u64 time; /* what the program's clock says */
	__u32 random; /* what bpf_get_prandom_u32 gives it */
	__u32 absent_target; /* where the program redirected to, if no such device is here */
	__u32 has_stripped_tag;
	__u32 has_filter_behind;
	__u32 needs_tailroom;
	__u32 unused;
};

enum event_kind {
	ARRIVAL,
	VERDICT,
	STACK,
	STACK_AS_SEGMENTS,
	SENDER,
	SECOND_LINK,
	WRONG_PROTOCOL,
};

struct skb_event {
	__u32 kind;
	__u32 length;
	__u32 linear_length;
	__u32 verdict; /* an xdp_action */
	__u32 absent_target;
	__u16 segments;
	__u16 protocol;
	__u16 tag_protocol; /* 0 unless the kernel holds a VLAN tag in skb->vlan_tci */
	__u16 tag;
	__u16 packet_type;
	__u16 has_ethernet_header;
};

struct skb_event_with_frame {
	struct skb_event skb_event;
	__u8 frame[KEPT_BYTES];
};

MAP(case_params, BPF_MAP_TYPE_ARRAY, struct case_params, 1);

/* Nothing else would get the struct into the BTF, where the build reads its layout. */
const struct skb_event *skb_event_layout;

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 17);
} skb_events SEC(".maps");

static __always_inline void describe(struct skb_event *seen, struct __sk_buff *skb, enum event_kind kind)
{
	*seen = (struct skb_event){
		.kind = kind,
		.length = skb->len,
		.linear_length = PACKET_END(skb) - PACKET_START(skb),
		.segments = skb->gso_size ? skb->gso_segs : 1,
		.protocol = bpf_ntohs(skb->protocol),
		.packet_type = skb->pkt_type,
		.has_ethernet_header = has_ethernet_header(skb),
	};
	if (skb->vlan_present) {
		seen->tag_protocol = bpf_ntohs(skb->vlan_proto);
		seen->tag = skb->vlan_tci;
	}
}

static __always_inline void report(struct __sk_buff *skb, enum event_kind kind)
{
	struct skb_event *seen = bpf_ringbuf_reserve(&skb_events, sizeof(*seen), 0);

	if (!seen)
		return;
	describe(seen, skb, kind);
	bpf_ringbuf_submit(seen, BPF_RB_NO_WAKEUP);
}

/* Records the packet and drops it, so that no stack replies. */
static __always_inline int take(struct __sk_buff *skb, enum event_kind kind)
{
	struct skb_event_with_frame *seen = bpf_ringbuf_reserve(&skb_events, sizeof(*seen), 0);
	__u64 last = (long)skb->len - 1;

	if (!seen)
		return TC_ACT_SHOT;
	describe(&seen->skb_event, skb, kind);
	barrier_var(last);
	if (last >= KEPT_BYTES)
		last = KEPT_BYTES - 1;
	barrier_var(last);
	bpf_skb_load_bytes(skb, 0, seen->frame, last + 1);
	bpf_ringbuf_submit(seen, BPF_RB_NO_WAKEUP);
	return TC_ACT_SHOT;
}

/* At the sender's egress. A veth delivers the tag in skb->vlan_tci, like a NIC that strips it. */
SEC("tc")
int before_sending(struct __sk_buff *skb)
{
	struct case_params *now = lookup(&case_params, 0);

	if (now && now->needs_tailroom && !bpf_skb_change_tail(skb, skb->len + TAILROOM, 0))
		bpf_skb_change_tail(skb, skb->len - TAILROOM, 0);
	if (now && now->has_stripped_tag)
		bpf_skb_vlan_push(skb, bpf_htons(ETH_P_8021Q), VLAN_ID);
	return TC_ACT_UNSPEC;
}

/*
 * Before GSO. skb_segment() can hit a BUG_ON if a program's pull has ended inside a member of
 * frag_list, and that would panic the machine on which the program is being checked.
 */
static __always_inline long linearize_merged(struct __sk_buff *skb)
{
	return skb->gso_size ? bpf_skb_pull_data(skb, skb->len) : 0;
}

SEC("tc")
int behind_program(struct __sk_buff *skb)
{
	if (!skb->gso_size)
		return take(skb, STACK);
	report(skb, STACK);
	return linearize_merged(skb) ? TC_ACT_SHOT : bpf_redirect(SEGMENTING_IFINDEX, 0);
}

SEC("tc")
int after_segmenting(struct __sk_buff *skb)
{
	return take(skb, STACK_AS_SEGMENTS);
}

SEC("tc")
int at_sender(struct __sk_buff *skb)
{
	return take(skb, SENDER);
}

SEC("tc")
int at_far_end(struct __sk_buff *skb)
{
	return take(skb, SECOND_LINK);
}

/* Drivers, qdiscs and GSO rely on skb->protocol, which the far end can't see, so it is checked here. */
SEC("tc")
int at_egress(struct __sk_buff *skb)
{
	__be16 type;

	if (!bpf_skb_load_bytes(skb, offsetof(struct ethhdr, h_proto), &type, sizeof(type)) &&
	    (type == bpf_htons(ETH_P_IP) || type == bpf_htons(ETH_P_IPV6)) && type != skb->protocol)
		report(skb, WRONG_PROTOCOL);
	return linearize_merged(skb) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

/* It runs before the pull. */
SEC("tc")
void *report_arrival(struct __sk_buff *skb)
{
	report(skb, ARRIVAL);
	return skb;
}

SEC("xdp")
void *do_nothing(void *context)
{
	return context;
}

/* A program may add room and not write all of it. It would then send whatever the buffer held. */
SEC("xdp")
void *clear_headroom(struct xdp_md *context)
{
	__u64 *room;

	if (bpf_xdp_adjust_head(context, -USABLE_HEADROOM))
		return context;
	room = PACKET_START(context);
	if ((void *)room + USABLE_HEADROOM <= PACKET_END(context))
		__builtin_memset(room, 0, USABLE_HEADROOM);
	bpf_xdp_adjust_head(context, USABLE_HEADROOM);
	return context;
}

static __always_inline struct case_params *report_verdict(__u32 verdict)
{
	struct case_params *now = lookup(&case_params, 0);
	struct skb_event *seen;

	if (!now || !(seen = bpf_ringbuf_reserve(&skb_events, sizeof(*seen), 0)))
		return now;
	*seen = (struct skb_event){.kind = VERDICT, .verdict = verdict, .absent_target = now->absent_target};
	bpf_ringbuf_submit(seen, BPF_RB_NO_WAKEUP);
	return now;
}

/* `result` is the hook's own return code. */
SEC("xdp")
long xdp_after(long result, __u64 verdict)
{
	report_verdict(verdict);
	return result;
}

/* Sends a passed packet on to the next filter whatever the code, unless that is what is being tested. */
SEC("tc")
long tc_after(long result, __u64 verdict)
{
	struct case_params *now = report_verdict(verdict);

	return now && !now->has_filter_behind && (__u32)verdict == XDP_PASS ? TC_ACT_UNSPEC : result;
}
