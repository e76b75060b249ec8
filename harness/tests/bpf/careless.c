// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* tc versions of programs in deployed.c. Each leaves out one thing that an export takes care of. */
#include "deployed.c"

#include <linux/if_packet.h>
#include <linux/pkt_cls.h>

#define ROOM_FLAGS BPF_F_ADJ_ROOM_FIXED_GSO

static __always_inline int filter_by_port(struct __sk_buff *skb)
{
	struct headers *headers = START(skb);

	if ((void *)(headers + 1) > END(skb) || headers->ip.protocol != IPPROTO_UDP)
		return TC_ACT_UNSPEC;
	return headers->udp.dest == bpf_htons(9999) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

SEC("tc")
int pass_all_ending_the_chain(struct __sk_buff *skb)
{
	return TC_ACT_OK;
}

SEC("tc")
int block_port_without_pull(struct __sk_buff *skb)
{
	return filter_by_port(skb);
}

static __always_inline int wrap_at_tc(struct __sk_buff *skb, __u16 length)
{
	struct headers *outer;
	__u32 *vxlan;

	if (bpf_skb_change_head(skb, 50, 0))
		return TC_ACT_SHOT;
	outer = START(skb);
	vxlan = (void *)(outer + 1);
	if ((void *)(vxlan + 2) > END(skb))
		return TC_ACT_SHOT;
	outer->ethernet = (struct ethhdr){{2, 0, 0, 0, 0, 4}, {2, 0, 0, 0, 0, 3}, bpf_htons(ETH_P_IP)};
	write_ip_and_udp(outer, length + 8, 4789);
	vxlan[0] = bpf_htonl(1 << 27);
	vxlan[1] = bpf_htonl(42 << 8);
	return bpf_redirect(SECOND_LINK, 0);
}

SEC("tc")
int vxlan_with_gro(struct __sk_buff *skb)
{
	return wrap_at_tc(skb, skb->len);
}

SEC("tc")
int vxlan_by_linear_length(struct __sk_buff *skb)
{
	return wrap_at_tc(skb, END(skb) - START(skb));
}

SEC("tc")
int unwrap_6in4_keeping_the_protocol(struct __sk_buff *skb)
{
	struct ethhdr ethernet = {{2, 0, 0, 0, 0, 4}, {2, 0, 0, 0, 0, 3}, bpf_htons(ETH_P_IPV6)};
	struct headers *outer;

	bpf_skb_pull_data(skb, skb->len);
	outer = START(skb);
	if ((void *)(outer + 1) > END(skb) || outer->ip.protocol != IPPROTO_IPV6)
		return TC_ACT_UNSPEC;
	if (bpf_skb_adjust_room(skb, -(int)sizeof(struct iphdr), BPF_ADJ_ROOM_MAC, ROOM_FLAGS))
		return TC_ACT_SHOT;
	bpf_skb_store_bytes(skb, 0, &ethernet, sizeof(ethernet), 0);
	return bpf_redirect(SECOND_LINK, 0);
}

/* It sets the first bytes against the skb, where generic XDP asks whether they have changed. */
SEC("tc")
int idle_store_classing_anew(struct __sk_buff *skb)
{
	__be16 type;

	if (!bpf_skb_load_bytes(skb, offsetof(struct ethhdr, h_proto), &type, sizeof(type)) &&
	    bpf_ntohs(type) >= ETH_P_802_3_MIN && type != skb->protocol)
		bpf_skb_change_type(skb, PACKET_OTHERHOST);
	return TC_ACT_UNSPEC;
}

/* The helper takes the bytes that it removes out of the sum, and these have been overwritten. */
SEC("tc")
int unwrap_ipip_spoiling_the_sum(struct __sk_buff *skb)
{
	struct ethhdr ethernet;

	if (bpf_skb_load_bytes(skb, 0, &ethernet, sizeof(ethernet)))
		return TC_ACT_SHOT;
	ethernet.h_proto = bpf_htons(ETH_P_IP);
	if (bpf_skb_store_bytes(skb, sizeof(struct iphdr), &ethernet, sizeof(ethernet), 0) ||
	    bpf_skb_adjust_room(skb, -(int)sizeof(struct iphdr), BPF_ADJ_ROOM_MAC, ROOM_FLAGS))
		return TC_ACT_SHOT;
	return TC_ACT_UNSPEC;
}
