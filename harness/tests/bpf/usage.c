// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* One program for each way of reaching into a packet, and of being hurt by a merged skb. */
#include "common.h"

MAP(counts, BPF_MAP_TYPE_ARRAY, __u64, 1);
MAP(blocked, BPF_MAP_TYPE_HASH, __u32, 8);

#define IP_HEADER(ctx)                                        \
	struct iphdr *ip = PACKET_START(ctx) + ETH_HLEN; \
	if ((void *)(ip + 1) > PACKET_END(ctx))               \
		return XDP_PASS

SEC("xdp")
int behind_options(struct xdp_md *ctx)
{
	IP_HEADER(ctx);
	struct udphdr *udp = (void *)ip + ip->ihl * 4;

	return (void *)(udp + 1) <= PACKET_END(ctx) && udp->dest == 9 ? XDP_DROP : XDP_PASS;
}

/* `>=` asks for one byte more than `>`. */
SEC("xdp")
int longer_than(struct xdp_md *ctx)
{
	return PACKET_START(ctx) + 60 >= PACKET_END(ctx) ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int by_total_length(struct xdp_md *ctx)
{
	IP_HEADER(ctx);
	return (void *)ip + bpf_ntohs(ip->tot_len) > PACKET_END(ctx) ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int by_csum_diff(struct xdp_md *ctx)
{
	if (PACKET_START(ctx) + 400 > PACKET_END(ctx))
		return XDP_PASS;
	return bpf_csum_diff(0, 0, PACKET_START(ctx), 400, 0) ? XDP_DROP : XDP_PASS;
}

struct cursor {
	void *at, *end;
};

static __noinline int has_room(struct cursor *cursor, __u64 bytes)
{
	return cursor->at + bytes <= cursor->end;
}

SEC("xdp")
int through_a_struct(struct xdp_md *ctx)
{
	struct cursor cursor = { PACKET_START(ctx) + ETH_HLEN, PACKET_END(ctx) };

	asm volatile("" : : "r"(&cursor) : "memory");
	return has_room(&cursor, 20) && has_room(&cursor, 70) ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int by_load_bytes(struct xdp_md *ctx)
{
	__u8 byte = 0;

	bpf_xdp_load_bytes(ctx, 900, &byte, 1);
	return byte ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int counting_firewall(struct xdp_md *ctx)
{
	IP_HEADER(ctx);
	__u32 *action = lookup(&blocked, ip->saddr);
	__u64 *count = lookup(&counts, 0);

	if (count)
		++*count;
	return action && *action ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int rate_limiter(struct xdp_md *ctx)
{
	__u64 *count = lookup(&counts, 0);

	return count && ++*count > 1000 ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int no_giants(struct xdp_md *ctx)
{
	IP_HEADER(ctx);
	return bpf_ntohs(ip->tot_len) > 1500 ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int by_message_type(struct xdp_md *ctx)
{
	IP_HEADER(ctx);
	__u8 *payload = (void *)ip + ip->ihl * 4 + sizeof(struct udphdr);

	if (ip->protocol != IPPROTO_UDP || (void *)(payload + 1) > PACKET_END(ctx))
		return XDP_PASS;
	return *payload > 4 ? XDP_DROP : XDP_PASS;
}

#define RELOCATED __attribute__((preserve_access_index))

struct ethhdr___own {
	__u8 addresses[12];
	__u16 h_proto;
} RELOCATED;

SEC("xdp")
int by_relocated_type(struct xdp_md *ctx)
{
	void *data = PACKET_START(ctx), *end = PACKET_END(ctx);

	if (data + 34 > end || ((struct ethhdr___own *)data)->h_proto == bpf_htons(ETH_P_IP))
		return XDP_PASS;
	return data + 74 > end ? XDP_PASS : XDP_DROP;
}

/* This takes no comparison with the end. */
SEC("xdp")
int by_probe(struct xdp_md *ctx)
{
	__u8 byte;

	bpf_probe_read_kernel(&byte, 1, PACKET_START(ctx) + 100);
	return byte ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int by_chance(struct xdp_md *ctx)
{
	return bpf_get_prandom_u32() & 1 ? XDP_DROP : XDP_PASS;
}

/* The first `bytes` behind either IP header and up to two tags, or NULL. */
static __always_inline void *transport(struct xdp_md *ctx, int bytes, __u8 *protocol)
{
	void *end = PACKET_END(ctx);
	struct ethhdr *eth = PACKET_START(ctx);
	__be16 *next = (void *)(eth + 1), type;

	if ((void *)next > end)
		return NULL;
	type = eth->h_proto;
#pragma unroll
	for (int tags = 0; tags < 2; tags++) {
		if (type != bpf_htons(ETH_P_8021Q) && type != bpf_htons(ETH_P_8021AD))
			break;
		if ((void *)(next + 2) > end)
			return NULL;
		type = next[1];
		next += 2;
	}
	if (type == bpf_htons(ETH_P_IP) && (void *)next + sizeof(struct iphdr) <= end) {
		*protocol = ((struct iphdr *)next)->protocol;
		next += ((struct iphdr *)next)->ihl * 2;
	} else if (type == bpf_htons(ETH_P_IPV6) && (void *)next + sizeof(struct ipv6hdr) <= end) {
		*protocol = ((struct ipv6hdr *)next)->nexthdr;
		next += sizeof(struct ipv6hdr) / 2;
	} else {
		return NULL;
	}
	return (void *)next + bytes <= end ? next : NULL;
}

SEC("xdp")
int by_port_behind_tags(struct xdp_md *ctx)
{
	__u8 protocol;
	__be16 *ports = transport(ctx, 4, &protocol);

	if (!ports || (protocol != IPPROTO_TCP && protocol != IPPROTO_UDP))
		return XDP_PASS;
	return lookup(&blocked, ports[1]) ? XDP_DROP : XDP_PASS;
}

/* In IPIP, those bytes are the inner length. */
SEC("xdp")
int by_port_behind_any_protocol(struct xdp_md *ctx)
{
	__u8 protocol;
	__be16 *ports = transport(ctx, 4, &protocol);

	return ports && ports[1] == 9 ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int by_key_in_the_packet(struct xdp_md *ctx)
{
	__u8 protocol;
	void *ports = transport(ctx, 4, &protocol);

	return ports && protocol == IPPROTO_UDP && bpf_map_lookup_elem(&blocked, ports) ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int by_sequence_number_in_a_key(struct xdp_md *ctx)
{
	__u8 protocol;
	__u32 *words = transport(ctx, 8, &protocol);

	return words && protocol == IPPROTO_TCP && lookup(&blocked, words[1]) ? XDP_DROP : XDP_PASS;
}

struct turns {
	struct xdp_md *ctx;
	int last;
};

static long stop_at_odd_length(__u64 index, struct turns *turns)
{
	__u8 *bytes = (void *)(long)turns->ctx->data;

	turns->last = index;
	return (void *)(bytes + 34) > (void *)(long)turns->ctx->data_end ? 1 : bytes[17] & 1;
}

/* IP's length reaches the verdict only through how often the callback runs. */
SEC("xdp")
int by_turns_of_a_loop(struct xdp_md *ctx)
{
	struct turns turns = {ctx};

	bpf_loop(4, stop_at_odd_length, &turns, 0);
	return turns.last ? XDP_DROP : XDP_PASS;
}
