// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/*
 * Emulates a VLAN device at each end of a private link, since the kernel may lack 8021q. It tags
 * what the stack sends, and untags after every hook has run.
 */
#include "common.h"

MAP(vlan_id, BPF_MAP_TYPE_ARRAY, __u32, 1);

SEC("tc")
int tag(struct __sk_buff *skb)
{
	int is_ip = skb->protocol == bpf_htons(ETH_P_IP) || skb->protocol == bpf_htons(ETH_P_IPV6);
	__u32 *id = lookup(&vlan_id, 0);

	/* A frame that we built, or that a program bounced, has its tag already. */
	if (id && is_ip && !skb->vlan_present)
		bpf_skb_vlan_push(skb, bpf_htons(ETH_P_8021Q), *id);
	return TC_ACT_UNSPEC;
}

SEC("tc")
int untag(struct __sk_buff *skb)
{
	bpf_skb_vlan_pop(skb);
	return TC_ACT_UNSPEC;
}
