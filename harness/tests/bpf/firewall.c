// SPDX-License-Identifier: GPL-2.0
// A firewall that makes LOOKUPS hash lookups for each packet, and tracks flows if `tracks` is set.
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/ip.h>
#include <linux/udp.h>

#include <bpf/bpf_helpers.h>

#ifndef LOOKUPS
#define LOOKUPS 4
#endif

struct rule {
	__u32 kind;
	__u32 value;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1 << 14);
	__type(key, struct rule);
	__type(value, __u32);
} rules SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 1 << 16);
	__type(key, struct rule);
	__type(value, __u32);
} seen SEC(".maps");

const volatile int tracks;

SEC("xdp")
int firewall(struct xdp_md *ctx)
{
	struct iphdr *ip = (void *)(long)ctx->data + ETH_HLEN;
	struct udphdr *udp = (void *)(ip + 1);

	if ((void *)(udp + 1) > (void *)(long)ctx->data_end)
		return XDP_PASS;
	__u32 fields[] = { ip->saddr, ip->daddr, udp->source, udp->dest, ip->protocol, ip->ttl };
#pragma unroll
	for (__u32 kind = 0; kind < LOOKUPS; kind++) {
		struct rule rule = { kind, fields[kind] };

		if (bpf_map_lookup_elem(&rules, &rule))
			return XDP_DROP;
	}
	struct rule flow = { udp->source, ip->saddr };
	if (tracks && !bpf_map_lookup_elem(&seen, &flow))
		bpf_map_update_elem(&seen, &flow, &flow.kind, BPF_ANY);
	return XDP_PASS;
}

char _license[] SEC("license") = "GPL";
