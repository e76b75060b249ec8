// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* What real objects are made of. */
#include "common.h"
#include "kernel.h"

struct prefix {
	__u32 length, address;
};

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(pinning, LIBBPF_PIN_BY_NAME);
#ifdef SIZED
	__uint(max_entries, 16);
#endif
	__type(key, struct prefix);
	__type(value, __u32);
} hookbench_blocked SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
#ifdef SIZED
	__uint(key_size, 4);
	__uint(value_size, 4);
#endif
} events SEC(".maps");

int drop_ipv6(struct xdp_md *ctx);

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 4);
	__type(key, __u32);
	__array(values, int(struct xdp_md *));
} stages SEC(".maps") = { .values = { [1] = drop_ipv6 } };

const volatile __u32 constant = XDP_PASS;
__u32 variable = 1, zeroed;
__u64 last_seen, total_bytes;

__noinline int ether_type(struct xdp_md *ctx)
{
	struct ethhdr *eth = PACKET_START(ctx);

	return (void *)(eth + 1) > PACKET_END(ctx) ? 0 : bpf_ntohs(eth->h_proto);
}

SEC("odd/name")
int globals(struct xdp_md *ctx)
{
	last_seen = bpf_ktime_get_ns();
	total_bytes += PACKET_END(ctx) - PACKET_START(ctx) + bpf_core_field_offset(struct sk_buff, len);
	return constant * variable + zeroed;
}

SEC("xdp")
int blocklist(struct xdp_md *ctx)
{
	struct iphdr *ip = PACKET_START(ctx) + ETH_HLEN;
	struct prefix key = { 32 };

	if ((void *)(ip + 1) > PACKET_END(ctx))
		return XDP_PASS;
	key.address = ip->saddr;
	return bpf_map_lookup_elem(&hookbench_blocked, &key) ? XDP_DROP : XDP_PASS;
}

struct walk {
	struct xdp_md *ctx;
	__u32 sum;
};

static long add_byte(__u32 index, struct walk *walk)
{
	__u8 *at = PACKET_START(walk->ctx) + (index & 0x3ff);

	if ((void *)(at + 1) > PACKET_END(walk->ctx))
		return 1;
	walk->sum += *at;
	return 0;
}

SEC("xdp")
int callback(struct xdp_md *ctx)
{
	struct walk walk = { ctx };

	bpf_loop(200, add_byte, &walk, 0);
	return walk.sum & 1 ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int drop_ipv6(struct xdp_md *ctx)
{
	return ether_type(ctx) == ETH_P_IPV6 ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int bounce(struct xdp_md *ctx)
{
	return XDP_TX;
}

SEC("xdp")
int dispatch(struct xdp_md *ctx)
{
	bpf_tail_call(ctx, &stages, variable);
	return XDP_ABORTED;
}

/* Whether it is shown the payload decides its verdict. */
SEC("xdp")
int deep(struct xdp_md *ctx)
{
	return PACKET_START(ctx) + 5000 <= PACKET_END(ctx) ? XDP_DROP : XDP_PASS;
}

/* Its port, which isn't shown the payload. */
SEC("tc")
int deep_at_tc(struct __sk_buff *skb)
{
	return PACKET_START(skb) + 5000 <= PACKET_END(skb) ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

SEC("xdp")
int drop_vlan(struct xdp_md *ctx)
{
	return ether_type(ctx) == ETH_P_8021Q ? XDP_DROP : XDP_PASS;
}
