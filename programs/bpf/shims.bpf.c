// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/*
 * XDP helpers that tc lacks, written with the helpers that it has. None is
 * loaded alone: the rewrite appends each to a program as a static function,
 * except for own_mac and reclassify, which are spliced in around it.
 */
#include "common.h"

#include <linux/if_packet.h>

#define EINVAL 22
#define FLAGS (BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_NO_CSUM_RESET)
#define GRE_HLEN 4
#define CHUNK 64
#define MAX_CHUNKS 32

/* adjust_room takes IP packets only. Any other frame is moved down bodily. */
static __always_inline long slide_down(struct __sk_buff *skb, __u32 by, void *buffer)
{
	__u32 left = skb->len - by;

	if (left > CHUNK * MAX_CHUNKS)
		return -EINVAL;
#pragma nounroll
	for (__u32 at = 0; at < CHUNK * MAX_CHUNKS; at += CHUNK) {
		__u64 last = (long)skb->len - by - at - 1;

		if ((long)last < 0)
			break;
		barrier_var(last);
		if (last > CHUNK - 1)
			last = CHUNK - 1;
		if (bpf_skb_load_bytes(skb, at + by, buffer, last + 1) ||
		    bpf_skb_store_bytes(skb, at, buffer, last + 1, 0))
			return -EINVAL;
	}
	return bpf_skb_change_tail(skb, left, 0);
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

/* adjust_room works behind the Ethernet header, so that header is carried over. */
SEC("tc")
long adjust_head(struct __sk_buff *skb, int delta)
{
	__u8 buffer[CHUNK];
	__u32 from = delta > 0 ? delta : 0, to = delta > 0 ? 0 : -delta;
	__u64 flags = FLAGS;

	if (delta < -XDP_PACKET_HEADROOM || bpf_skb_load_bytes(skb, from, buffer, ETH_HLEN))
		return -EINVAL;
	if (!delta)
		return 0;
	if (delta < 0 && skb->gso_size)
		flags |= tunnel_of_size(to);
	if (!bpf_skb_adjust_room(skb, -delta, BPF_ADJ_ROOM_MAC, flags))
		return bpf_skb_store_bytes(skb, to, buffer, ETH_HLEN, 0);
	if (delta < 0)
		return bpf_skb_change_head(skb, to, 0);
	return slide_down(skb, from, buffer);
}

SEC("tc")
long adjust_tail(struct __sk_buff *skb, int delta)
{
	long length = (long)skb->len + delta;

	if (length < ETH_HLEN)
		return -EINVAL;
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

static __always_inline __u32 packet_type(const struct ethhdr *ethernet, __u32 mac_start,
					 __u16 mac_end)
{
	__u32 start = *(__u32 *)ethernet->h_dest;
	__u16 end = *(__u16 *)(ethernet->h_dest + sizeof(start));

	if (start == mac_start && end == mac_end)
		return PACKET_HOST;
	if (start == 0xffffffff && end == 0xffff)
		return PACKET_BROADCAST;
	return ethernet->h_dest[0] & 1 ? PACKET_MULTICAST : PACKET_OTHERHOST;
}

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

/*
 * Generic XDP works out pkt_type and protocol again for a packet whose Ethernet
 * header was edited, and tc doesn't. The device's MAC comes in two parts.
 */
SEC("tc")
long reclassify(struct __sk_buff *skb, __u32 mac_start, __u16 mac_end)
{
	struct ethhdr *ethernet = PACKET_START(skb);
	__u16 protocol;
	__u32 type;

	if ((void *)(ethernet + 1) > PACKET_END(skb))
		return 0;
	protocol = ethernet->h_proto;
	type = packet_type(ethernet, mac_start, mac_end);
	if (type != skb->pkt_type)
		bpf_skb_change_type(skb, type);
	if (protocol != skb->protocol && bpf_ntohs(protocol) >= ETH_P_802_3_MIN)
		reread_protocol(skb);
	return 0;
}


/*
 * An exported program isn't told its device's MAC. But a frame that the kernel
 * has classed as this host's bears it. For any other frame this gives 0.
 */
SEC("tc")
__u64 own_mac(struct __sk_buff *skb)
{
	struct ethhdr *ethernet = PACKET_START(skb);

	if ((void *)(ethernet + 1) > PACKET_END(skb) || skb->pkt_type != PACKET_HOST)
		return 0;
	return *(__u32 *)ethernet->h_dest | (__u64)*(__u16 *)(ethernet->h_dest + 4) << 32;
}

