// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/*
 * Emulates what the kernel does around a generic XDP program but not around a tc program. These
 * functions are never loaded alone: adapter.rs inlines them around an export's entry. Those that
 * run before it return the context. Those that run after it take and return the XDP verdict.
 */
#include "export.h"
#include "room.h"

#include <linux/if_packet.h>

#define ADDRESS_BITS (8 * ETH_ALEN)
#define BROADCAST ((1ULL << ADDRESS_BITS) - 1)

/*
 * Indexes into skb->cb, which is used so as to take none of the program's stack. The rewrite's op.rs
 * has the words that are in use while the program runs.
 */
enum { ADDRESSING_LOW, ADDRESSING_HIGH, TARGET_LACKS_ETHERNET };

SEC("tc")
void *begin_run(struct __sk_buff *skb)
{
	struct scratch *scratch = lookup(&hookbench_run, 0);

	if (scratch)
		scratch->target = scratch->index = scratch->removed = scratch->checksum_depth = 0;
	return skb;
}

/* skb_vlan_untag runs between the two hooks, and leaves an skb as a NIC that strips the tag would. */
static __always_inline int has_tag_from_frame(struct __sk_buff *skb)
{
	if (!skb->vlan_present)
		return 0;
	if (skb->vlan_proto == bpf_htons(ETH_P_8021AD))
		return !hookbench_device.strips_8021ad;
	return !hookbench_device.strips_8021q;
}

/*
 * For a program that changes neither the EtherType nor the length. A copy of the tag stays in
 * skb->vlan_tci, for hide_tag to find. Returns NULL on failure.
 */
SEC("tc")
void *show_tag(struct __sk_buff *skb)
{
	if (has_tag_from_frame(skb) && bpf_skb_vlan_push(skb, skb->vlan_proto, skb->vlan_tci))
		return NULL;
	return skb;
}

SEC("tc")
long hide_tag(struct __sk_buff *skb, __u64 verdict)
{
	if (verdict < XDP_PASS || verdict > XDP_REDIRECT)
		return verdict;
	return has_tag_from_frame(skb) && bpf_skb_vlan_pop(skb) ? XDP_ABORTED : verdict;
}

/*
 * For any other program. bpf_skb_vlan_push would also work, but on Linux 6.1 it leaves the network
 * header after the tag, which the program may then remove. reclassify strips whichever tag the
 * frame ends up with. Returns NULL on failure.
 */
SEC("tc")
void *move_tag_into_frame(struct __sk_buff *skb)
{
	__be16 protocol = skb->vlan_proto, rest[2] = {bpf_htons(skb->vlan_tci)};

	if (!has_tag_from_frame(skb))
		return skb;
	/* This also keeps the pop from moving an inner tag into skb->vlan_tci. */
	pose_as_ipv4(skb);
	if (bpf_skb_load_bytes(skb, TYPE_AT, &rest[1], sizeof(rest[1])) || bpf_skb_vlan_pop(skb) ||
	    bpf_skb_adjust_room(skb, VLAN_HLEN, BPF_ADJ_ROOM_MAC, ROOM_FLAGS) ||
	    bpf_skb_store_bytes(skb, TYPE_AT, &protocol, sizeof(protocol), 0) ||
	    bpf_skb_store_bytes(skb, ETH_HLEN, rest, sizeof(rest), BPF_F_RECOMPUTE_CSUM))
		return NULL;
	return skb;
}

/* The destination address in the low bits, and the EtherType above it. */
static __always_inline __u64 read_addressing(struct __sk_buff *skb)
{
	struct ethhdr *ethernet = PACKET_START(skb);
	__u16 *words = PACKET_START(skb);

	if ((void *)(ethernet + 1) > PACKET_END(skb))
		return 0;
	return *(__u32 *)words | (__u64)words[2] << 32 | (__u64)ethernet->h_proto << ADDRESS_BITS;
}

/* Saves the addressing, for reclassify to compare with. */
SEC("tc")
void *note_addressing(struct __sk_buff *skb)
{
	*(__u64 *)&skb->cb[ADDRESSING_LOW] = read_addressing(skb);
	return skb;
}

/* A PACKET_HOST frame had the device's address, even if hookbench_device is out of date. */
static __always_inline __u32 new_packet_type(struct __sk_buff *skb, __u64 before, __u64 now)
{
	__u64 change = before ^ now, own = *(const volatile __u64 *)&hookbench_device;
	int is_multicast = now & 1;

	if (!(change & BROADCAST))
		return skb->pkt_type;
	if (!is_multicast && !((own ^ now) & BROADCAST))
		return PACKET_HOST;
	if (skb->pkt_type != PACKET_HOST && !(change & 1) && !(change >> ADDRESS_BITS))
		return skb->pkt_type;
	if (!is_multicast)
		return PACKET_OTHERHOST;
	return (now & BROADCAST) == BROADCAST ? PACKET_BROADCAST : PACKET_MULTICAST;
}

static __always_inline int has_stale_protocol(struct __sk_buff *skb, __u64 before, __u64 now)
{
	__be16 type = now >> ADDRESS_BITS;

	/* pose_as_ipv4 and tunnel_of_size change skb->protocol without the program's knowledge. */
	return type != skb->protocol &&
	       (type != before >> ADDRESS_BITS || skb->protocol == bpf_htons(ETH_P_IP) ||
		skb->protocol == bpf_htons(ETH_P_IPV6));
}

/*
 * Like bpf_prog_run_generic_xdp, recomputes pkt_type and protocol if the program has changed the
 * destination address or the EtherType.
 */
SEC("tc")
long reclassify(struct __sk_buff *skb, __u64 verdict)
{
	struct ethhdr *ethernet = PACKET_START(skb);
	__u64 before = *(__u64 *)&skb->cb[ADDRESSING_LOW], now;
	__u32 packet_type;

	if ((void *)(ethernet + 1) > PACKET_END(skb))
		return verdict;
	/* pkt_type matters only after a pass, so a forwarder's new addresses aren't read back. */
	if (verdict != XDP_PASS && ethernet->h_proto == skb->protocol)
		return verdict;
	now = read_addressing(skb);
	if (verdict == XDP_PASS) {
		packet_type = new_packet_type(skb, before, now);
		if (packet_type != skb->pkt_type && (skb->vlan_present || has_ethernet_header(skb)))
			bpf_skb_change_type(skb, packet_type);
	} else if (verdict != XDP_TX && verdict != XDP_REDIRECT) {
		return verdict;
	}
	if (has_stale_protocol(skb, before, now) && has_ethernet_header(skb))
		reread_protocol(skb);
	return verdict;
}

/* Checks a redirect as xdp_ok_fwd_dev does: it allows for a VLAN tag, but not for GSO. */
SEC("tc")
long hold_to_mtu(struct __sk_buff *skb, __u64 verdict)
{
	struct scratch *scratch = lookup(&hookbench_run, 0);
	__u32 mtu = 0, no_length = 0;
	long result;

	skb->cb[TARGET_LACKS_ETHERNET] = 0;
	if (!scratch || !scratch->target)
		return verdict;
	result = bpf_check_mtu(skb, scratch->target, &mtu, -VLAN_HLEN, 0);
	if (result < 0)
		return verdict;
	if (result || (skb->gso_size && skb->len > mtu + ETH_HLEN + VLAN_HLEN))
		bpf_redirect(0, 0);
	else
		skb->cb[TARGET_LACKS_ETHERNET] =
			bpf_check_mtu(skb, scratch->target, &no_length, mtu + ETH_HLEN - skb->len, 0);
	return verdict;
}

/* On a redirect to an L3 device such as a tun, XDP sends every byte, but tc strips the first 14. */
SEC("tc")
long keep_link_header(struct __sk_buff *skb, __u64 verdict)
{
	__u8 header[ETH_HLEN];

	if (!skb->cb[TARGET_LACKS_ETHERNET] || !has_ethernet_header(skb))
		return verdict;
	if (bpf_skb_load_bytes(skb, 0, header, ETH_HLEN) || adjust_room(skb, ETH_HLEN) ||
	    bpf_skb_store_bytes(skb, ETH_HLEN, header, ETH_HLEN, 0))
		return XDP_ABORTED;
	return verdict;
}
