// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
#include "common.h"

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1024);
	__type(key, __u32);
	__type(value, __u32);
} flows SEC(".maps");

/* Notes each pair of ports that large IPv4 frames have had. */
SEC("tc")
int note_ports(struct __sk_buff *skb)
{
	__u32 ports;

	if (skb->len > 1000 && !bpf_skb_load_bytes(skb, ETH_HLEN + sizeof(struct iphdr), &ports, sizeof(ports)))
		bpf_map_update_elem(&flows, &ports, &ports, BPF_NOEXIST);
	return TC_ACT_UNSPEC;
}
