// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
#include "common.h"

/* XDP_PACKET_HEADROOM and a cache line to spare. */
#define ROOM 320
#define FLAGS (BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_NO_CSUM_RESET)

#define ETHER_TYPE_AT 12
#define VLAN_HLEN 4

/* Growing and shrinking by the same amount changes no byte of the packet. */
static __always_inline int make_headroom(struct __sk_buff *skb)
{
	if (bpf_skb_adjust_room(skb, ROOM, BPF_ADJ_ROOM_MAC, FLAGS))
		return TC_ACT_UNSPEC;
	if (bpf_skb_adjust_room(skb, -ROOM, BPF_ADJ_ROOM_MAC, FLAGS))
		return TC_ACT_SHOT;
	return TC_ACT_UNSPEC;
}

/*
 * bpf_skb_adjust_room takes only an skb whose protocol is IP. Popping a VLAN
 * tag sets the protocol from the bytes behind it. So any other frame, tagged
 * or not, is given a tag that says "IP", which is popped again. The first tag
 * that is pushed stays in the skb's metadata, hence two of each. The receiver
 * works the protocol out anew.
 */
static __always_inline int pass_off_as_ip(struct __sk_buff *skb)
{
	__u16 ip = bpf_htons(ETH_P_IP), own;

	return bpf_skb_load_bytes(skb, ETHER_TYPE_AT, &own, sizeof(own)) ||
	       bpf_skb_vlan_push(skb, bpf_htons(ETH_P_8021Q), 0) ||
	       bpf_skb_vlan_push(skb, bpf_htons(ETH_P_8021Q), 0) ||
	       bpf_skb_store_bytes(skb, ETHER_TYPE_AT + VLAN_HLEN, &ip, sizeof(ip), 0) ||
	       bpf_skb_vlan_pop(skb) || bpf_skb_vlan_pop(skb) ||
	       bpf_skb_store_bytes(skb, ETHER_TYPE_AT, &own, sizeof(own), 0);
}

/*
 * On the peer's egress: leaves the skb linear, uncloned and with enough headroom, so that
 * netif_receive_generic_xdp has no reason to copy it.
 */
SEC("tc")
int prelinearize(struct __sk_buff *skb)
{
	__u32 protocol = skb->protocol;
	int is_ip = protocol == bpf_htons(ETH_P_IP) || protocol == bpf_htons(ETH_P_IPV6);
	__u32 header = protocol == bpf_htons(ETH_P_IPV6) ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);

	/* bpf_skb_adjust_room would grow a frame that is shorter than an IP header, and not shrink it again. */
	if (skb->len < ETH_HLEN + header)
		return TC_ACT_UNSPEC;
	if (bpf_skb_pull_data(skb, skb->len))
		return TC_ACT_UNSPEC;
	if (!is_ip && !skb->vlan_present && pass_off_as_ip(skb))
		return TC_ACT_SHOT;
	return make_headroom(skb);
}

SEC("tc")
int no_op(struct __sk_buff *skb)
{
	return TC_ACT_UNSPEC;
}
