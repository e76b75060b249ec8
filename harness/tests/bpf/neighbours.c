// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Other people's programs, beside ours. */
#include "common.h"

SEC("tc")
int drop_all(struct __sk_buff *skb)
{
	return TC_ACT_SHOT;
}

MAP(seen, BPF_MAP_TYPE_ARRAY, __u32, 1);

SEC("tc")
int count_and_drop(struct __sk_buff *skb)
{
	__u32 *count = lookup(&seen, 0);

	if (count)
		++*count;
	return TC_ACT_SHOT;
}

/* Behind an export, it shows what that has passed. */
SEC("tc")
int forward_all(struct __sk_buff *skb)
{
	return bpf_redirect(12, 0);
}

/* This ends the chain. */
SEC("tc")
int accept_all(struct __sk_buff *skb)
{
	return TC_ACT_OK;
}

/* cls_bpf consumes the packet, and TCX takes this for "next". */
SEC("tc")
int steal(struct __sk_buff *skb)
{
	return TC_ACT_STOLEN;
}

/* Its verdict says that nothing comes out. */
SEC("tc")
int copy_back_and_drop(struct __sk_buff *skb)
{
	bpf_clone_redirect(skb, skb->ifindex, 0);
	return TC_ACT_SHOT;
}

SEC("xdp")
int drop_at_xdp(struct xdp_md *ctx)
{
	return XDP_DROP;
}

SEC("xdp/devmap")
int in_devmap(struct xdp_md *ctx)
{
	return XDP_PASS;
}

/* For egress. */
SEC("tc")
int push_tag_100(struct __sk_buff *skb)
{
	return bpf_skb_vlan_push(skb, bpf_htons(ETH_P_8021Q), 100) ? TC_ACT_SHOT : TC_ACT_OK;
}
