// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/*
 * Counts what a program did with the receiver's packets, and why the kernel
 * dropped any afterwards. Nothing is timed while this is attached.
 *
 * The four *_before and *_after functions are spliced around the program under
 * test.
 */
#include "common.h"
#include "kernel.h"

#define VERDICTS (XDP_REDIRECT + 1)
#define DROP_REASONS 256
#define KEPT_FRAMES 32
#define KEPT_BYTES 2048
#define FLOW_BITS 20
#define MAX_CENSUS_SKBS 50000 /* few enough that flow hashes rarely collide */
#define VLAN_ID_MASK 0xfff
#define TCP_OFFSET_AT 12
#define TCP_CHECKSUM_AT 16

struct audit_settings {
	__u32 ifindex, netns_inode; /* the receiver */
	__u32 counts_segments;      /* whether a merged skb counts as the frames that GRO made it of */
	__u32 longest_frame;        /* that the link's MTU allows */
	__u32 keeps_frames;
};

/* Counts of the headers that packets had on arrival. */
struct census {
	__u64 skbs, ipv4, ipv6, tagged, vlan, flows;
};

/* A bit for each hash of a source address and port. */
struct flows_seen {
	__u8 bits[(1 << FLOW_BITS) / 8];
};

struct audit {
	struct census census;
	__u64 skbs_in, frames_in; /* after native XDP and GRO, before the other hooks */
	__u64 skbs[VERDICTS], frames[VERDICTS];
	__u64 resized, oversize, longest_sent, checksum_edits, kept;
	__u64 drop_reasons[DROP_REASONS];
};

struct kept_frame {
	__u32 length, verdict;
	__u8 bytes[KEPT_BYTES];
};

/* The packet as the program got it. */
struct arrival {
	__u32 length, frames;
	__u32 frame_length;      /* of each frame on the wire */
	__u32 checksum_from_end; /* 0 unless it is merged TCP; a new header doesn't move this */
	__u16 checksum;
};

MAP(audit_settings, BPF_MAP_TYPE_ARRAY, struct audit_settings, 1);
MAP(audit, BPF_MAP_TYPE_ARRAY, struct audit, 1);
MAP(flows_seen, BPF_MAP_TYPE_ARRAY, struct flows_seen, 1);
MAP(kept_frames, BPF_MAP_TYPE_ARRAY, struct kept_frame, KEPT_FRAMES);
MAP(arrivals, BPF_MAP_TYPE_PERCPU_ARRAY, struct arrival, 1);

#define ADD(counter, amount) __sync_fetch_and_add(&(counter), amount)

static __always_inline int is_in_receivers_namespace(struct audit_settings *settings,
						     struct sk_buff *skb)
{
	return BPF_CORE_READ(skb, dev, nd_net.net, ns.inum) == settings->netns_inode;
}

/* Reads the next `bytes` of an skb's linear area. */
static __always_inline int take(void *to, __u32 bytes, void **from, void *end)
{
	void *start = *from;

	*from += bytes;
	return *from <= end && !bpf_probe_read_kernel(to, bytes, start);
}

static __always_inline void count_flow(struct census *census, __u32 address, __u16 port)
{
	struct flows_seen *seen = lookup(&flows_seen, 0);
	__u64 hash = (((__u64)address << 16 | port) * 0x9e3779b97f4a7c15) >> (64 - FLOW_BITS);
	__u8 bit = 1 << hash % 8;

	if (seen && !(seen->bits[hash / 8] & bit)) {
		seen->bits[hash / 8] |= bit;
		census->flows++;
	}
}

/* Needs no atomics: the sender's CPU runs the whole receive path. */
static __always_inline void take_census(struct census *census, struct sk_buff *skb)
{
	void *at = BPF_CORE_READ(skb, data);
	void *end = at + BPF_CORE_READ(skb, len) - BPF_CORE_READ(skb, data_len);
	__u16 type = BPF_CORE_READ(skb, protocol), tag[2] = {}, port = 0;
	int is_tagged = type == bpf_htons(ETH_P_8021Q);
	struct ipv6hdr ip6;
	struct iphdr ip;

	if (census->skbs >= MAX_CENSUS_SKBS || (is_tagged && !take(tag, sizeof(tag), &at, end)))
		return;
	if (is_tagged)
		type = tag[1];
	if (type == bpf_htons(ETH_P_IP)) {
		if (!take(&ip, sizeof(ip), &at, end) || !take(&port, sizeof(port), &at, end))
			return;
		census->ipv4++;
		count_flow(census, ip.saddr, port);
	} else if (type == bpf_htons(ETH_P_IPV6)) {
		if (!take(&ip6, sizeof(ip6), &at, end) || !take(&port, sizeof(port), &at, end))
			return;
		census->ipv6++;
		count_flow(census, ip6.saddr.in6_u.u6_addr32[3], port);
	}
	census->skbs++;
	if (is_tagged) {
		census->tagged++;
		census->vlan = bpf_ntohs(tag[0]) & VLAN_ID_MASK;
	}
}

SEC("raw_tp/netif_receive_skb")
int on_receive(struct bpf_raw_tracepoint_args *ctx)
{
	struct audit_settings *settings = lookup(&audit_settings, 0);
	struct sk_buff *skb = (void *)ctx->args[0];
	struct audit *counts = lookup(&audit, 0);
	struct skb_shared_info *shared;

	if (!settings || !counts || !is_in_receivers_namespace(settings, skb) ||
	    BPF_CORE_READ(skb, dev, ifindex) != settings->ifindex)
		return 0;
	shared = (void *)BPF_CORE_READ(skb, head) + BPF_CORE_READ(skb, end);
	take_census(&counts->census, skb);
	ADD(counts->skbs_in, 1);
	ADD(counts->frames_in, settings->counts_segments ? BPF_CORE_READ(shared, gso_segs) ?: 1 : 1);
	return 0;
}

SEC("raw_tp/kfree_skb")
int on_drop(struct bpf_raw_tracepoint_args *ctx)
{
	struct audit_settings *settings = lookup(&audit_settings, 0);
	struct audit *counts = lookup(&audit, 0);
	__u64 reason = (__u32)ctx->args[2];

	if (!settings || !counts || !is_in_receivers_namespace(settings, (void *)ctx->args[0]))
		return 0;
	barrier_var(reason);
	if (reason < DROP_REASONS)
		ADD(counts->drop_reasons[reason], 1);
	return 0;
}

static __always_inline struct arrival *begin(__u32 length)
{
	struct arrival *arrival = lookup(&arrivals, 0);

	if (arrival)
		*arrival = (struct arrival){ .length = length, .frames = 1, .frame_length = length };
	return arrival;
}

SEC("xdp")
void *xdp_before(struct xdp_md *ctx)
{
	begin(bpf_xdp_get_buff_len(ctx));
	return ctx;
}

/* Where the TCP header begins. 0 if the packet isn't plain TCP. */
static __always_inline __u32 tcp_offset(struct __sk_buff *skb)
{
	__u8 ip[offsetof(struct iphdr, protocol) + 1];

	if (bpf_skb_load_bytes(skb, ETH_HLEN, ip, sizeof(ip)))
		return 0;
	if (skb->protocol == bpf_htons(ETH_P_IP) && ip[sizeof(ip) - 1] == IPPROTO_TCP)
		return ETH_HLEN + (ip[0] & 0xf) * 4;
	if (skb->protocol == bpf_htons(ETH_P_IPV6) &&
	    ip[offsetof(struct ipv6hdr, nexthdr)] == IPPROTO_TCP)
		return ETH_HLEN + sizeof(struct ipv6hdr);
	return 0;
}

SEC("tc")
void *tc_before(struct __sk_buff *skb)
{
	struct audit_settings *settings = lookup(&audit_settings, 0);
	struct arrival *arrival = begin(skb->len);
	__u8 data_offset;
	__u32 tcp;

	if (!settings || !arrival || !skb->gso_size)
		return skb;
	if (settings->counts_segments && skb->gso_segs)
		arrival->frames = skb->gso_segs;
	arrival->frame_length = skb->gso_size;
	tcp = tcp_offset(skb);
	if (!tcp || bpf_skb_load_bytes(skb, tcp + TCP_OFFSET_AT, &data_offset, 1) ||
	    bpf_skb_load_bytes(skb, tcp + TCP_CHECKSUM_AT, &arrival->checksum, 2))
		return skb;
	arrival->frame_length += tcp + (data_offset >> 4) * 4;
	arrival->checksum_from_end = skb->len - tcp - TCP_CHECKSUM_AT;
	return skb;
}

static __always_inline int is_sent_on(__u64 verdict)
{
	return verdict == XDP_TX || verdict == XDP_REDIRECT;
}

/* Returns the slot to save the frame in, if it is to be saved. */
static __always_inline struct kept_frame *finish(__u64 verdict, __u32 length)
{
	struct audit_settings *settings = lookup(&audit_settings, 0);
	struct arrival *arrival = lookup(&arrivals, 0);
	struct audit *counts = lookup(&audit, 0);
	struct kept_frame *kept;
	__u32 frame_length;

	if (!settings || !arrival || !counts)
		return NULL;
	barrier_var(verdict);
	if (verdict >= VERDICTS)
		verdict = XDP_ABORTED;
	barrier_var(verdict);
	ADD(counts->skbs[verdict], 1);
	ADD(counts->frames[verdict], arrival->frames);
	if (length != arrival->length)
		ADD(counts->resized, arrival->frames);
	frame_length = arrival->frame_length + length - arrival->length;
	if (is_sent_on(verdict)) {
		if (frame_length > settings->longest_frame)
			ADD(counts->oversize, arrival->frames);
		if (frame_length > counts->longest_sent)
			counts->longest_sent = frame_length;
	}
	if (!settings->keeps_frames || verdict <= XDP_DROP)
		return NULL;
	kept = lookup(&kept_frames, counts->kept);
	if (kept) {
		counts->kept++;
		kept->length = length;
		kept->verdict = verdict;
	}
	return kept;
}

/* From 1 to KEPT_BYTES, in a way that the verifier can follow. */
static __always_inline __u64 bytes_to_keep(__u32 length)
{
	__u64 last = length - 1;

	barrier_var(last);
	if (last > KEPT_BYTES - 1)
		last = KEPT_BYTES - 1;
	barrier_var(last);
	return last + 1;
}

/* `result` is the hook's own return code and is passed on; `verdict` is an xdp_action. */
SEC("xdp")
long xdp_after(long result, __u64 verdict, struct xdp_md *ctx)
{
	struct kept_frame *kept = finish(verdict, bpf_xdp_get_buff_len(ctx));

	if (kept)
		bpf_xdp_load_bytes(ctx, 0, kept->bytes, bytes_to_keep(kept->length));
	return result;
}

/*
 * A TCP GSO skb holds only the pseudo-header sum, so an incremental update meant for a frame
 * corrupts it.
 */
static __always_inline void look_for_checksum_edit(struct __sk_buff *skb)
{
	struct arrival *arrival = lookup(&arrivals, 0);
	struct audit *counts = lookup(&audit, 0);
	__u16 checksum;

	if (!arrival || !counts || !arrival->checksum_from_end ||
	    bpf_skb_load_bytes(skb, skb->len - arrival->checksum_from_end, &checksum, 2))
		return;
	if (checksum != arrival->checksum)
		ADD(counts->checksum_edits, arrival->frames);
}

SEC("tc")
long tc_after(long result, __u64 verdict, struct __sk_buff *skb)
{
	struct kept_frame *kept;

	if (is_sent_on(verdict))
		look_for_checksum_edit(skb);
	kept = finish(verdict, skb->len);
	if (kept)
		bpf_skb_load_bytes(skb, 0, kept->bytes, bytes_to_keep(kept->length));
	return result;
}
