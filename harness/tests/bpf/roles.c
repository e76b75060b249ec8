// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Programs that the stock traffic only passes by, and a pair whose maps differ. */
#include "common.h"

struct datagram {
	struct ethhdr ethernet;
	struct iphdr ip;
	struct udphdr udp;
	__u8 flags, kind;
} __attribute__((packed));

struct service {
	__be32 address;
	__be16 port;
	__u16 unused;
};

struct usage {
	__u32 packets;
	__s32 credit;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_HASH);
	__uint(max_entries, 4096);
	__type(key, struct service);
	__type(value, struct usage);
} services SEC(".maps");

MAP(by_verdict, BPF_MAP_TYPE_ARRAY, __u64, 5);

volatile __be16 port;
struct usage total;

static __always_inline struct datagram *datagram(struct xdp_md *ctx)
{
	struct datagram *found = PACKET_START(ctx);

	if ((void *)(found + 1) > PACKET_END(ctx) || found->ethernet.h_proto != bpf_htons(ETH_P_IP))
		return NULL;
	return found->ip.protocol == 17 ? found : NULL;
}

/* The verdict is the map's key, so it is returned from the stack. */
static __always_inline __u32 counted(__u32 verdict)
{
	__u64 *count = bpf_map_lookup_elem(&by_verdict, &verdict);

	if (!count)
		return XDP_ABORTED;
	++*count;
	return verdict;
}

static __always_inline void turn_round(struct datagram *request)
{
	__u8 mac[ETH_ALEN];

	__builtin_memcpy(mac, request->ethernet.h_dest, ETH_ALEN);
	__builtin_memcpy(request->ethernet.h_dest, request->ethernet.h_source, ETH_ALEN);
	__builtin_memcpy(request->ethernet.h_source, mac, ETH_ALEN);
}

SEC("xdp")
int responder(struct xdp_md *ctx)
{
	struct datagram *query = datagram(ctx);

	if (!query || query->udp.dest != port)
		return counted(XDP_PASS);
	turn_round(query);
	query->flags |= 0x80;
	return counted(XDP_TX);
}

SEC("xdp")
int reflector(struct xdp_md *ctx)
{
	struct datagram *query = datagram(ctx);

	return counted(query && query->udp.dest == port ? XDP_TX : XDP_PASS);
}

/* It edits what its table has, and passes everything. */
SEC("xdp")
int translator(struct xdp_md *ctx)
{
	struct datagram *request = datagram(ctx);
	struct service key = {};

	if (!request)
		return XDP_PASS;
	key.address = request->ip.daddr;
	key.port = request->udp.dest;
	if (bpf_map_lookup_elem(&services, &key))
		request->ethernet.h_source[5] ^= 1;
	return XDP_PASS;
}

SEC("xdp")
int marker(struct xdp_md *ctx)
{
	struct datagram *request = datagram(ctx);

	if (request && request->udp.dest == port)
		request->ethernet.h_source[5] ^= 1;
	return XDP_PASS;
}

static __always_inline void charge(int credit)
{
	struct service key = { .address = bpf_htonl(0xc6120002), .port = bpf_htons(53) };
	struct usage value = { .packets = 1, .credit = credit };

	if (port)
		total = value;
	else
		bpf_map_update_elem(&services, &key, &value, BPF_ANY);
}

SEC("xdp")
int meter(struct xdp_md *ctx)
{
	charge(-1);
	return XDP_PASS;
}

SEC("tc")
int meter_wrong(struct __sk_buff *skb)
{
	charge(-2);
	return TC_ACT_UNSPEC;
}
