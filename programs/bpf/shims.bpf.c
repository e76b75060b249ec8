// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/*
 * XDP helpers that tc lacks, written with the helpers that it has. None is
 * loaded alone: the rewrite appends each to a program as a static function.
 */
#include "common.h"

#define EINVAL 22
#define FLAGS (BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_NO_CSUM_RESET)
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

/* adjust_room works behind the Ethernet header, so that header is carried over. */
SEC("tc")
long adjust_head(struct __sk_buff *skb, int delta)
{
	__u8 buffer[CHUNK];
	__u32 from = delta > 0 ? delta : 0, to = delta > 0 ? 0 : -delta;

	if (delta < -XDP_PACKET_HEADROOM || bpf_skb_load_bytes(skb, from, buffer, ETH_HLEN))
		return -EINVAL;
	if (!delta)
		return 0;
	if (!bpf_skb_adjust_room(skb, -delta, BPF_ADJ_ROOM_MAC, FLAGS))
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
