// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
#include "common.h"

/* XDP_PACKET_HEADROOM and a cache line to spare. */
#define ROOM 320
#define FLAGS (BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_NO_CSUM_RESET)

/*
 * On the peer's egress: leaves the skb linear, private and with enough
 * headroom, so that generic XDP finds no reason to copy it. Growing and
 * shrinking by the same amount changes no byte of the packet.
 */
SEC("tc")
int prelinearize(struct __sk_buff *skb)
{
	if (bpf_skb_pull_data(skb, skb->len))
		return TC_ACT_UNSPEC;
	if (bpf_skb_adjust_room(skb, ROOM, BPF_ADJ_ROOM_MAC, FLAGS))
		return TC_ACT_UNSPEC;
	if (bpf_skb_adjust_room(skb, -ROOM, BPF_ADJ_ROOM_MAC, FLAGS))
		return TC_ACT_SHOT;
	return TC_ACT_UNSPEC;
}
