// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/*
 * XDP's helpers, implemented with tc's. These functions are never loaded alone: each is appended to
 * an export as a static function. Rows in the rewrite's helpers.rs refer to them by name.
 */
#include "export.h"
#include "room.h"

/* bpf_skb_adjust_room leaves no less, and no transport header starts earlier. */
#define ETHERNET_AND_IP (ETH_HLEN + sizeof(struct iphdr))

/*
 * After an XDP helper that resizes, the verifier turns every packet pointer into a scalar, and
 * compiled code may go on to do arithmetic on it. So every path through a shim calls a helper that
 * has the same effect (bpf_helper_changes_pkt_data). This call always fails.
 */
static __always_inline long invalid(struct __sk_buff *skb)
{
	return bpf_skb_change_tail(skb, 0, ~0ULL);
}

/*
 * A virtual device can deliver a GSO skb, which generic XDP transmits unsegmented. tc segments it,
 * and after an encapsulation that works only if bpf_skb_adjust_room was told the tunnel's type. The
 * header's size is the only clue to that.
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

/* BPF_ADJ_ROOM_MAC inserts the room after the Ethernet header, so that header has to be moved. */
static __always_inline long grow(struct __sk_buff *skb, long by, int is_new)
{
	__u8 header[ETH_HLEN], zeros[ETH_HLEN] = {};

	if (bpf_skb_load_bytes(skb, 0, header, ETH_HLEN))
		return invalid(skb);
	/* The kernel takes one tunnel for an skb, and refuses a second. */
	if ((!is_new || !skb->gso_size ||
	     bpf_skb_adjust_room(skb, by, BPF_ADJ_ROOM_MAC, ROOM_FLAGS | tunnel_of_size(by))) &&
	    adjust_room(skb, by))
		return -EINVAL;
	if (bpf_skb_store_bytes(skb, 0, zeros, ETH_HLEN, 0) ||
	    bpf_skb_store_bytes(skb, by, header, ETH_HLEN, 0))
		return -EINVAL;
	return 0;
}

/*
 * Generic XDP leaves a CHECKSUM_COMPLETE sum alone. The skb helpers subtract the removed bytes,
 * which the program may have overwritten, so the sum is restored. Afterwards `pulled` bytes must be
 * linear again.
 */
static __always_inline long shrink(struct __sk_buff *skb, long by, __u64 pulled)
{
	__s64 sum = bpf_csum_update(skb, 0);
	__u8 header[ETH_HLEN];
	__u32 left = skb->len - by;

	if (bpf_skb_load_bytes(skb, by, header, ETH_HLEN))
		return invalid(skb);
	if (left < ETHERNET_AND_IP && bpf_skb_change_tail(skb, by + ETHERNET_AND_IP, 0))
		return -EINVAL;
	if (adjust_room(skb, -by) || bpf_skb_store_bytes(skb, 0, header, ETH_HLEN, 0))
		return -EINVAL;
	if (skb->len != left && bpf_skb_change_tail(skb, left, 0))
		return -EINVAL;
	if (sum >= 0) {
		bpf_csum_update(skb, ~bpf_csum_update(skb, 0));
		bpf_csum_update(skb, sum);
	}
	if (pulled > skb->len)
		pulled = skb->len;
	if (PACKET_END(skb) - PACKET_START(skb) < pulled && bpf_skb_pull_data(skb, pulled))
		return -ENOMEM;
	return 0;
}

/* For a program that only adds room, or only removes it. XDP's headroom is within a page. */
SEC("tc")
long adjust_head(struct __sk_buff *skb, int delta, __u64 pulled)
{
	if (delta > 0)
		return shrink(skb, delta, pulled);
	if (delta < -ROOM_STEP)
		return invalid(skb);
	if (delta < 0)
		return grow(skb, -delta, 1);
	invalid(skb);
	return 0;
}

/* bpf_l4_csum_replace leaves the field unchanged only under CHECKSUM_PARTIAL. */
static __always_inline int has_partial_checksum(struct __sk_buff *skb)
{
	__u16 before, after;

	bpf_skb_load_bytes(skb, 0, &before, sizeof(before));
	bpf_l4_csum_replace(skb, 0, 0, 1, sizeof(before));
	bpf_skb_load_bytes(skb, 0, &after, sizeof(after));
	bpf_skb_store_bytes(skb, 0, &before, sizeof(before), 0);
	return before == after;
}

static __always_inline long remove_and_keep(struct __sk_buff *skb, struct scratch *scratch, __u64 by,
					    __u64 pulled)
{
	__u64 at = scratch->removed, last = by - 1;
	int was_partial = 0;
	long error;

	barrier_var(at);
	barrier_var(last);
	if (at > LONGEST_FRAME || last >= LONGEST_FRAME)
		return invalid(skb);
	barrier_var(last);
	if (bpf_skb_load_bytes(skb, 0, scratch->headroom + at, last + 1))
		return invalid(skb);
	if (at + by > ETHERNET_AND_IP)
		was_partial = has_partial_checksum(skb);
	error = shrink(skb, by, pulled);
	if (error)
		return error;
	if (was_partial && !has_partial_checksum(skb))
		scratch->checksum_depth = at > ETHERNET_AND_IP ? at : ETHERNET_AND_IP;
	scratch->removed += by;
	return 0;
}

static __always_inline long take_back(struct __sk_buff *skb, struct scratch *scratch, __u64 by)
{
	__u64 back = by < scratch->removed ? by : scratch->removed, at, last;

	if (by - back > ROOM_STEP)
		return invalid(skb);
	if (grow(skb, by, !back))
		return -EINVAL;
	scratch->removed -= back;
	at = scratch->removed;
	last = back - 1;
	barrier_var(at);
	barrier_var(last);
	if (at > LONGEST_FRAME || last >= LONGEST_FRAME)
		return 0;
	barrier_var(last);
	if (bpf_skb_store_bytes(skb, by - back, scratch->headroom + at, last + 1, 0))
		return -EINVAL;
	/* skb_postpull_rcsum drops CHECKSUM_PARTIAL once csum_start has been removed. */
	if (scratch->checksum_depth && at <= scratch->checksum_depth) {
		bpf_csum_level(skb, BPF_CSUM_LEVEL_INC);
		scratch->checksum_depth = 0;
	}
	return 0;
}

/* For a program that does both. At XDP the bytes that it removes stay in the headroom. */
SEC("tc")
long adjust_head_both_ways(struct __sk_buff *skb, int delta, __u64 pulled)
{
	struct scratch *scratch = lookup(&hookbench_run, 0);

	if (!scratch)
		return invalid(skb);
	if (delta > 0)
		return remove_and_keep(skb, scratch, delta, pulled);
	if (delta < 0)
		return take_back(skb, scratch, -(long)delta);
	invalid(skb);
	return 0;
}

/*
 * bpf_skb_change_tail won't cut into the headers of an skb whose transport header is set
 * (__bpf_skb_min_len). Removing that header from the head gets around it.
 */
static __always_inline long cut_into_headers(struct __sk_buff *skb, __u64 length)
{
	struct scratch *scratch = lookup(&hookbench_run, 0);
	__u64 last = length - 1;

	barrier_var(last);
	if (!scratch || last >= SHORT_FRAME)
		return -EINVAL;
	barrier_var(last);
	if (bpf_skb_load_bytes(skb, 0, scratch->short_frame, last + 1) ||
	    bpf_skb_change_tail(skb, SHORT_FRAME + ETHERNET_AND_IP, 0) ||
	    adjust_room(skb, -SHORT_FRAME) || bpf_skb_change_tail(skb, length, 0) ||
	    bpf_skb_store_bytes(skb, 0, scratch->short_frame, last + 1, 0))
		return -EINVAL;
	return 0;
}

SEC("tc")
long adjust_tail(struct __sk_buff *skb, int delta)
{
	long length = (long)skb->len + delta;

	if (length < ETH_HLEN)
		return invalid(skb);
	if (!delta)
		invalid(skb);
	else if (bpf_skb_change_tail(skb, length, 0))
		return delta < 0 ? cut_into_headers(skb, length) : -EINVAL;
	return 0;
}

/* hold_to_mtu needs the target, once the program is done. */
static __always_inline void aim_at(struct scratch *scratch, __u32 ifindex, __u32 index)
{
	scratch->target = ifindex;
	scratch->index = index;
	bpf_redirect(ifindex, 0);
}

SEC("tc")
long redirect(__u32 ifindex, __u64 flags)
{
	struct scratch *scratch = lookup(&hookbench_run, 0);

	if (flags || !scratch)
		return XDP_ABORTED;
	aim_at(scratch, ifindex, ifindex);
	return XDP_REDIRECT;
}

/* After a miss, XDP forgets the map of an earlier hit, and treats that hit's key as an ifindex. */
SEC("tc")
long redirect_map(void *devmap, __u32 key, __u64 flags)
{
	struct scratch *scratch = lookup(&hookbench_run, 0);
	const __u64 on_miss = XDP_DROP | XDP_PASS;
	__u32 *ifindex;

	if (flags & ~(on_miss | BPF_F_EXCLUDE_INGRESS) || !scratch)
		return XDP_ABORTED;
	ifindex = bpf_map_lookup_elem(devmap, &key);
	if (!ifindex) {
		aim_at(scratch, scratch->index, scratch->index);
		return flags & on_miss;
	}
	aim_at(scratch, *ifindex, key);
	return XDP_REDIRECT;
}

/* If tot_len is 0, tc's helper checks the skb's length against the MTU, and XDP's checks nothing. */
SEC("tc")
long fib_lookup(struct __sk_buff *skb, struct bpf_fib_lookup *params, int size, __u32 flags)
{
	const __u16 fits_any_mtu = 1;
	__u16 length = params->tot_len;
	long result;

	if (!length)
		params->tot_len = fits_any_mtu;
	result = bpf_fib_lookup(skb, params, size, flags);
	if (!length && params->tot_len == fits_any_mtu)
		params->tot_len = 0;
	return result;
}

/* Unlike XDP's, tc's helper accepts a flag, and lets any GSO skb pass. */
SEC("tc")
long check_mtu(struct __sk_buff *skb, __u32 ifindex, __u32 *mtu, int growth, __u64 flags)
{
	int length = (*mtu ?: skb->len - ETH_HLEN) + growth;
	long result = bpf_check_mtu(skb, ifindex, mtu, growth, flags ? ~0ULL : 0);

	return !result && skb->gso_size && length > (int)*mtu ? BPF_MTU_CHK_RET_FRAG_NEEDED : result;
}
