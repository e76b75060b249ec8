// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Decides, at the netif_receive_skb tracepoint, whether an skb is for a measured device. */
#pragma once

#include "filter.h"
#include "kernel.h"

#define SIDES 2
#define MAX_LOWERS 8
#define VLAN_ID_MASK 0xfff

struct watched {
	/* An ifindex is unique only within its namespace. */
	__u32 ifindex, netns_inode;
	/*
	 * A VLAN, bond or macvlan has no tracepoint of its own: it fires for the
	 * devices below. Their list ends at a zero.
	 */
	__u32 lowers[MAX_LOWERS];
	__u32 lowers_inode; /* 0 where their namespace is unknown */
	/* The VLAN and address that make a lower device's packet this one's. Zeros match everything. */
	__u16 vlan_id;
	__u8 mac[ETH_ALEN];
	/* Where both sides share a device: the destination port of this one's packets. */
	__u32 port;
};

/* Which packets count. */
struct scope {
	struct watched watched[SIDES]; /* the receiver, then the sender */
	struct filter filter;
};

static __always_inline int is_below(const struct watched *watched, __u32 ifindex)
{
	for (int lower = 0; lower < MAX_LOWERS && watched->lowers[lower]; lower++)
		if (watched->lowers[lower] == ifindex)
			return 1;
	return 0;
}

static __always_inline int is_addressed_to(const struct watched *watched, struct sk_buff *skb)
{
	const __u16 *mac = (const __u16 *)watched->mac;
	struct {
		__u16 destination[3], source[3], type, tag;
	} frame;

	bpf_probe_read_kernel(&frame, sizeof(frame),
			      BPF_CORE_READ(skb, head) + BPF_CORE_READ(skb, mac_header));
	if (watched->vlan_id) {
		/* The device may have taken the tag out of the frame. */
		__u16 tag = BPF_CORE_READ(skb, vlan_tci);

		if (!tag && is_vlan(frame.type))
			tag = bpf_ntohs(frame.tag);
		if ((tag & VLAN_ID_MASK) != watched->vlan_id)
			return 0;
	}
	if (!(mac[0] | mac[1] | mac[2]))
		return 1;
	return mac[0] == frame.destination[0] && mac[1] == frame.destination[1] &&
	       mac[2] == frame.destination[2];
}

/* An skb that this host has sent knows where its transport header is. */
static __always_inline int is_for_port(__u32 port, struct sk_buff *skb)
{
	__u16 ports[2];

	bpf_probe_read_kernel(ports, sizeof(ports),
			      BPF_CORE_READ(skb, head) + BPF_CORE_READ(skb, transport_header));
	return bpf_ntohs(ports[1]) == port;
}

/* Returns the index into `watched`, or -1 if the skb is for neither side. */
static __always_inline int side_of(const struct scope *scope, struct sk_buff *skb)
{
	struct net_device *dev = BPF_CORE_READ(skb, dev);
	__u32 ifindex = BPF_CORE_READ(dev, ifindex);

	for (int side = 0; side < SIDES; side++) {
		const struct watched *watched = &scope->watched[side];
		int is_own = watched->ifindex == ifindex;
		__u32 inode;

		if (!is_own && !is_below(watched, ifindex))
			continue;
		inode = BPF_CORE_READ(dev, nd_net.net, ns.inum);
		if (is_own && watched->netns_inode == inode &&
		    (!watched->port || is_for_port(watched->port, skb)))
			return side;
		if (is_below(watched, ifindex) &&
		    (!watched->lowers_inode || watched->lowers_inode == inode) &&
		    is_addressed_to(watched, skb))
			return side;
	}
	return -1;
}
