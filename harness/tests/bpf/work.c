// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Programs whose work needs routes, a reader, an entry or a flag. */
#include "common.h"

#define AF_INET 2
#define AF_INET6 10

struct {
	__uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
	__uint(key_size, 4);
	__uint(value_size, 4);
} perf_events SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 20);
} ring SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 16);
	__type(key, __be16);
	__type(value, __u32);
} ports SEC(".maps");

MAP(by_device, BPF_MAP_TYPE_HASH, __u64, 4);
MAP(totals, BPF_MAP_TYPE_ARRAY, __u64, 1);

/* The first word of .bss. */
__u64 counted;
volatile __be16 port = 1;
volatile struct {
	__u16 port, verdict;
} config = { .verdict = XDP_DROP };

SEC("xdp")
int router(struct xdp_md *ctx)
{
	struct bpf_fib_lookup route = { .ifindex = ctx->ingress_ifindex };
	struct ethhdr *ethernet = PACKET_START(ctx);
	struct ipv6hdr *ip6 = (void *)(ethernet + 1);
	struct iphdr *ip = (void *)(ethernet + 1);

	if ((void *)(ip6 + 1) > PACKET_END(ctx))
		return XDP_PASS;
	if (ethernet->h_proto == bpf_htons(ETH_P_IP)) {
		route.family = AF_INET;
		route.ipv4_dst = ip->daddr;
	} else {
		route.family = AF_INET6;
		__builtin_memcpy(route.ipv6_dst, &ip6->daddr, sizeof(ip6->daddr));
	}
	if (bpf_fib_lookup(ctx, &route, sizeof(route), 0) != BPF_FIB_LKUP_RET_SUCCESS)
		return XDP_PASS;
	__builtin_memcpy(ethernet->h_dest, route.dmac, ETH_ALEN);
	__builtin_memcpy(ethernet->h_source, route.smac, ETH_ALEN);
	return bpf_redirect(route.ifindex, 0);
}

/* Its map has work for it, whether or not there are routes. */
SEC("xdp")
int counting_router(struct xdp_md *ctx)
{
	struct bpf_fib_lookup route = {
		.ifindex = ctx->ingress_ifindex,
		.family = AF_INET,
		.ipv4_dst = bpf_htonl(0xc0000201),
	};
	__u32 device = ctx->ingress_ifindex;
	__u64 one = 1;

	if (!bpf_map_lookup_elem(&by_device, &device))
		bpf_map_update_elem(&by_device, &device, &one, BPF_ANY);
	counted += bpf_fib_lookup(ctx, &route, sizeof(route), 0) == BPF_FIB_LKUP_RET_SUCCESS;
	return XDP_PASS;
}

SEC("xdp.frags")
int takes_fragments(struct xdp_md *ctx)
{
	counted += bpf_xdp_get_buff_len(ctx) != PACKET_END(ctx) - PACKET_START(ctx);
	return XDP_PASS;
}

SEC("xdp")
int report_each(struct xdp_md *ctx)
{
	__u64 event = 1;

	counted += !bpf_perf_event_output(ctx, &perf_events, BPF_F_CURRENT_CPU, &event, sizeof(event));
	return XDP_PASS;
}

SEC("xdp")
int ring_each(struct xdp_md *ctx)
{
	__u64 *event = bpf_ringbuf_reserve(&ring, sizeof(*event), 0);

	if (event)
		bpf_ringbuf_submit(event, 0);
	return XDP_PASS;
}

/* No buffer has room for this. */
SEC("xdp")
int ring_in_vain(struct xdp_md *ctx)
{
	void *event = bpf_ringbuf_reserve(&ring, 2 << 20, 0);

	if (event)
		bpf_ringbuf_submit(event, 0);
	return XDP_PASS;
}

SEC("xdp")
int chatty(struct xdp_md *ctx)
{
	bpf_printk("a packet");
	return XDP_PASS;
}

static __always_inline __be16 *destination_port(struct xdp_md *ctx)
{
	struct udphdr *udp = PACKET_START(ctx) + ETH_HLEN + sizeof(struct iphdr);

	return (void *)(udp + 1) > PACKET_END(ctx) ? NULL : &udp->dest;
}

/* Its array always has the entry, which is no sign of work. */
SEC("xdp")
int allowlist(struct xdp_md *ctx)
{
	__be16 *found = destination_port(ctx), key;
	__u64 *total = lookup(&totals, 0);

	if (!found || !total)
		return XDP_PASS;
	++*total;
	key = *found;
	return bpf_map_lookup_elem(&ports, &key) ? XDP_PASS : XDP_DROP;
}

SEC("xdp")
int counting_allowlist(struct xdp_md *ctx)
{
	__u32 device = ctx->ingress_ifindex;
	__u64 one = 1;
	__be16 key = 0;

	bpf_map_update_elem(&by_device, &device, &one, BPF_ANY);
	return bpf_map_lookup_elem(&ports, &key) ? XDP_PASS : XDP_DROP;
}

SEC("xdp")
int next_port(struct xdp_md *ctx)
{
	__be16 *found = destination_port(ctx);

	if (found && *found == bpf_htons(40002))
		*found = bpf_htons(40003);
	return XDP_PASS;
}

/* Gives a checksum to a datagram that had none, and a wrong one. */
SEC("xdp")
int wrong_checksum(struct xdp_md *ctx)
{
	struct udphdr *udp = PACKET_START(ctx) + ETH_HLEN + sizeof(struct iphdr);

	if ((void *)(udp + 1) <= PACKET_END(ctx))
		udp->check = 1;
	return XDP_PASS;
}

SEC("xdp")
int bounce_port(struct xdp_md *ctx)
{
	__be16 *found = destination_port(ctx);

	return found && *found == port ? XDP_TX : XDP_PASS;
}

SEC("xdp")
int divert_port(struct xdp_md *ctx)
{
	__be16 *found = destination_port(ctx);

	return found && *found == port ? bpf_redirect(12, 0) : XDP_PASS;
}

SEC("xdp")
int configured(struct xdp_md *ctx)
{
	return config.port == 80 ? config.verdict : XDP_PASS;
}
