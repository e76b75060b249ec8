// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Tail calls that the verifier or a shared pin can spoil. */
#include "common.h"

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 4);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, __u32);
	__type(value, __u32);
} next SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_DEVMAP);
	__uint(max_entries, 1);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
	__type(key, __u32);
	__type(value, struct bpf_devmap_val);
} ports SEC(".maps");

/* Its caller looks at the result of the tail call. */
static __noinline int try_next(struct xdp_md *ctx)
{
	volatile int verdict = XDP_PASS;

	bpf_tail_call(ctx, &next, 1);
	return verdict;
}

/* Takes one off the TTL's lowest bits for each turn, and drops the packet on the last. */
SEC("xdp")
int count_down(struct xdp_md *ctx)
{
	struct iphdr *ip = PACKET_START(ctx) + ETH_HLEN;

	if ((void *)(ip + 1) > PACKET_END(ctx) || !(ip->ttl & 3))
		return XDP_DROP;
	/* The two changes cancel in the checksum. */
	ip->ttl--;
	*(__u8 *)&ip->id += 1;
	bpf_tail_call(ctx, &next, 0);
	return XDP_PASS;
}

SEC("xdp")
int through_subprogram(struct xdp_md *ctx)
{
	return try_next(ctx) == XDP_DROP ? XDP_DROP : XDP_PASS;
}

/* No one looks at their results, so the compiler gives these two none. */
static __noinline int offer(struct xdp_md *ctx)
{
	bpf_tail_call(ctx, &next, 1);
	return 0;
}

static __noinline int offer_twice(struct xdp_md *ctx)
{
	offer(ctx);
	offer(ctx);
	return 0;
}

SEC("xdp")
int whatever_comes_back(struct xdp_md *ctx)
{
	offer_twice(ctx);
	return XDP_DROP;
}

SEC("xdp")
int to_port(struct xdp_md *ctx)
{
	return bpf_redirect_map(&ports, 0, XDP_DROP);
}

#ifdef WITH_SOCKETS
MAP(sockets, BPF_MAP_TYPE_XSKMAP, __u32, 1);

SEC("xdp")
int to_socket(struct xdp_md *ctx)
{
	return bpf_redirect_map(&sockets, 0, XDP_DROP);
}

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__array(values, int(struct xdp_md *));
} last SEC(".maps") = { .values = { to_socket } };

SEC("xdp")
int before_socket(struct xdp_md *ctx)
{
	bpf_tail_call(ctx, &last, 0);
	return XDP_PASS;
}
#endif
