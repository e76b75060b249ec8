// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/*
 * What generic XDP does for a program and tc doesn't, written with the helpers
 * that tc has. None is loaded alone. The stand-ins for XDP helpers are appended
 * to a program as static functions, and addressing and reclassify are
 * spliced in around it.
 */
#include "skb.h"

#include <linux/if_packet.h>

#define EINVAL 22
#define ENOMEM 12
#define FLAGS (BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_NO_CSUM_RESET)
#define GRE_HLEN 4
#define TYPE_AT offsetof(struct ethhdr, h_proto)
/* bpf_skb_adjust_room leaves no less than an IP header. */
#define SHORT_FRAME (ETH_HLEN + sizeof(struct ipv6hdr))

#define ADDRESS_BITS (8 * ETH_ALEN)
#define BROADCAST ((1ULL << ADDRESS_BITS) - 1)

/*
 * No helper sets skb->protocol, but popping a VLAN tag takes it from the bytes
 * behind the tag. A push puts its tag in the metadata, and moves one that was
 * there into the frame. So this takes one of each if the skb came with a tag,
 * and two if not.
 */
static __always_inline void reread_protocol(struct __sk_buff *skb)
{
	int was_tagged = skb->vlan_present;

	if (!was_tagged)
		bpf_skb_vlan_push(skb, bpf_htons(ETH_P_8021Q), 0);
	if (!bpf_skb_vlan_push(skb, bpf_htons(ETH_P_8021Q), 0))
		bpf_skb_vlan_pop(skb);
	if (!was_tagged)
		bpf_skb_vlan_pop(skb);
}

/* bpf_skb_adjust_room takes IP only. The frame stays as it is, and reclassify puts the protocol right. */
static __always_inline void pose_as_ipv4(struct __sk_buff *skb)
{
	__be16 type, ipv4 = bpf_htons(ETH_P_IP);

	if (bpf_skb_load_bytes(skb, TYPE_AT, &type, sizeof(type)) ||
	    bpf_skb_store_bytes(skb, TYPE_AT, &ipv4, sizeof(ipv4), 0))
		return;
	reread_protocol(skb);
	bpf_skb_store_bytes(skb, TYPE_AT, &type, sizeof(type), 0);
}

/*
 * A merged skb can be segmented after encapsulation only if the kernel is told
 * of the tunnel as the room is made. The program has yet to write the header,
 * so its size is all there is to go by.
 */
static __always_inline __u64 tunnel_of_size(__u32 size)
{
	__u64 outer = BPF_F_ADJ_ROOM_ENCAP_L3_IPV4;

	if (size >= sizeof(struct ipv6hdr)) {
		outer = BPF_F_ADJ_ROOM_ENCAP_L3_IPV6;
		size -= sizeof(struct ipv6hdr);
	} else {
		size -= sizeof(struct iphdr);
	}
	if (size == GRE_HLEN)
		return outer | BPF_F_ADJ_ROOM_ENCAP_L4_GRE;
	if (size == sizeof(struct udphdr))
		return outer | BPF_F_ADJ_ROOM_ENCAP_L4_UDP;
	return size ? 0 : outer;
}

/* Adds or removes bytes behind the Ethernet header. */
static __always_inline long adjust_room(struct __sk_buff *skb, int growth)
{
	/* The kernel takes one tunnel for an skb, and refuses a second. */
	if (growth > 0 && skb->gso_size &&
	    !bpf_skb_adjust_room(skb, growth, BPF_ADJ_ROOM_MAC, FLAGS | tunnel_of_size(growth)))
		return 0;
	if (!bpf_skb_adjust_room(skb, growth, BPF_ADJ_ROOM_MAC, FLAGS))
		return 0;
	if (skb->protocol == bpf_htons(ETH_P_IP) || !has_ethernet_header(skb))
		return -EINVAL;
	pose_as_ipv4(skb);
	return bpf_skb_adjust_room(skb, growth, BPF_ADJ_ROOM_MAC, FLAGS);
}

/* Moves what is left of a short frame to its start, and cuts it there. */
static __always_inline long slide_down(struct __sk_buff *skb, __u32 by, void *buffer)
{
	__u64 last = (long)skb->len - by - 1;

	barrier_var(last);
	if (last >= SHORT_FRAME)
		return -EINVAL;
	barrier_var(last);
	if (bpf_skb_load_bytes(skb, by, buffer, last + 1) ||
	    bpf_skb_store_bytes(skb, 0, buffer, last + 1, 0))
		return -EINVAL;
	return bpf_skb_change_tail(skb, last + 1, 0);
}

/*
 * Generic XDP leaves a CHECKSUM_COMPLETE sum alone. The helpers take the removed
 * bytes out of it, and by now the program may have overwritten those.
 */
static __always_inline long shrink(struct __sk_buff *skb, __u32 by, void *buffer)
{
	__s64 sum = bpf_csum_update(skb, 0);
	long error;

	if (adjust_room(skb, -by))
		error = slide_down(skb, by, buffer);
	else
		error = bpf_skb_store_bytes(skb, 0, buffer, ETH_HLEN, 0);
	if (sum >= 0) {
		bpf_csum_update(skb, ~bpf_csum_update(skb, 0));
		bpf_csum_update(skb, sum);
	}
	return error;
}

/*
 * After a call of an XDP helper that resizes, the verifier takes every packet
 * pointer for a mere number, and a compiler may go on to calculate with it. So each
 * way out of a stand-in calls a helper that has the same effect. This one always fails.
 */
static __always_inline long invalid(struct __sk_buff *skb)
{
	return bpf_skb_change_tail(skb, 0, ~0ULL);
}

/*
 * The room is made or taken behind the Ethernet header, so that header is carried
 * over, and new room is all zeros. Afterwards the program is to find `pulled` bytes
 * linear again.
 */
SEC("tc")
long adjust_head(struct __sk_buff *skb, int delta, __u64 pulled)
{
	__u8 buffer[SHORT_FRAME], zeros[ETH_HLEN] = {};

	if (delta < -XDP_PACKET_HEADROOM ||
	    bpf_skb_load_bytes(skb, delta > 0 ? delta : 0, buffer, ETH_HLEN))
		return invalid(skb);
	if (delta < 0) {
		if (adjust_room(skb, -delta) || bpf_skb_store_bytes(skb, 0, zeros, ETH_HLEN, 0) ||
		    bpf_skb_store_bytes(skb, -delta, buffer, ETH_HLEN, 0))
			return -EINVAL;
	} else if (delta > 0) {
		if (shrink(skb, delta, buffer))
			return -EINVAL;
		if (pulled > skb->len)
			pulled = skb->len;
		if (PACKET_END(skb) - PACKET_START(skb) < pulled && bpf_skb_pull_data(skb, pulled))
			return -ENOMEM;
	} else {
		invalid(skb);
	}
	return 0;
}

SEC("tc")
long adjust_tail(struct __sk_buff *skb, int delta)
{
	long length = (long)skb->len + delta;

	if (length < ETH_HLEN)
		return invalid(skb);
	return bpf_skb_change_tail(skb, length, 0);
}

SEC("tc")
long redirect_map(void *devmap, __u32 key, __u64 flags)
{
	__u32 *ifindex;

	if (flags & ~3)
		return XDP_ABORTED;
	ifindex = bpf_map_lookup_elem(devmap, &key);
	if (!ifindex)
		return flags;
	return bpf_redirect(*ifindex, 0) == TC_ACT_REDIRECT ? XDP_REDIRECT : XDP_ABORTED;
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

/* Runs before the program, for reclassify to compare with. */
SEC("tc")
__u64 addressing(struct __sk_buff *skb)
{
	return read_addressing(skb);
}

/*
 * An export isn't told its device's MAC. But a frame that was classed as this
 * host's bore it, so any other address is another host's.
 */
static __always_inline __u32 new_packet_type(struct __sk_buff *skb, __u64 before, __u64 now)
{
	__u64 change = before ^ now;
	int is_multicast = now & 1;

	if (!(change & BROADCAST))
		return skb->pkt_type;
	if (skb->pkt_type != PACKET_HOST && !(change & 1) && !(change >> ADDRESS_BITS))
		return skb->pkt_type;
	if (!is_multicast)
		return PACKET_OTHERHOST;
	return (now & BROADCAST) == BROADCAST ? PACKET_BROADCAST : PACKET_MULTICAST;
}

static __always_inline int has_stale_protocol(struct __sk_buff *skb, __u64 before, __u64 now)
{
	__be16 type = now >> ADDRESS_BITS;

	/* Posing as IPv4, or a guess at a tunnel, changes the protocol behind the program's back. */
	return type != skb->protocol &&
	       (type != before >> ADDRESS_BITS || skb->protocol == bpf_htons(ETH_P_IP) ||
		skb->protocol == bpf_htons(ETH_P_IPV6));
}

/*
 * As bpf_prog_run_generic_xdp does, this works out pkt_type and protocol again if
 * the program has changed what they follow from. Returns the verdict.
 */
SEC("tc")
long reclassify(struct __sk_buff *skb, __u64 before, __u64 verdict)
{
	struct ethhdr *ethernet = PACKET_START(skb);
	__u32 packet_type;
	__be16 type;
	__u64 now;

	if ((void *)(ethernet + 1) > PACKET_END(skb))
		return verdict;
	type = ethernet->h_proto;
	/* pkt_type matters only after a pass, so a forwarder's new addresses aren't read back. */
	if (verdict != XDP_PASS && type == skb->protocol)
		return verdict;
	now = read_addressing(skb);
	if (verdict == XDP_PASS) {
		packet_type = new_packet_type(skb, before, now);
		if (packet_type != skb->pkt_type && has_ethernet_header(skb))
			bpf_skb_change_type(skb, packet_type);
	} else if (verdict != XDP_TX && verdict != XDP_REDIRECT) {
		return verdict;
	} else if (type == bpf_htons(ETH_P_8021Q) || type == bpf_htons(ETH_P_8021AD)) {
		/* Rereading would move the tag out of a frame that is about to be sent. */
		return verdict;
	}
	if (has_stale_protocol(skb, before, now) && has_ethernet_header(skb))
		reread_protocol(skb);
	return verdict;
}
