// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/*
 * A gateway for XDP, and its port to tc. With SLIP defined as 0 the port is right. Each other number
 * gives it one of the mistakes that people make.
 */
#include "common.h"

#include <linux/tcp.h>

#define SECOND_LINK 12
#define DOWNLINK 7 /* no such device is on the test bed */
#define FRAGMENT_BITS 0x3fff
#define LEAST_TTL 2
#define LARGEST_PING 1000
#define MEDIA_PORTS_START 20000
#define MEDIA_PORTS_END 20500
#define MAGIC 0xfeedc0de

/* <linux/icmp.h> needs the C library's headers. */
#define ICMP_ECHOREPLY 0
#define ICMP_ECHO 8

struct icmphdr {
	__u8 type;
	__u8 rest[7];
};

struct service {
	__be32 address;
	__be16 port;
	__u16 protocol;
};

struct prefix {
	__u32 length;
	__be32 address;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 16);
	__type(key, struct service);
	__type(value, __be32);
} services SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(max_entries, 16);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, struct prefix);
	__type(value, __u32);
} blocked SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 4096);
} alerts SEC(".maps");

MAP(bytes_by_protocol, BPF_MAP_TYPE_PERCPU_ARRAY, __u64, 256);
MAP(syns_by_source, BPF_MAP_TYPE_LRU_HASH, __u32, 100000);

enum action { PASS, DROP, BOUNCE, FORWARD, SEND_DOWN };

static __always_inline __u16 checksum(struct iphdr *ip, int slip)
{
	__u32 sum = 0;

#pragma unroll
	for (int word = 0; word < sizeof(*ip) / 2; word++)
		sum += ((__u16 *)ip)[word];
	sum = (sum & 0xffff) + (sum >> 16);
	return ~(slip == 1 ? sum : sum + (sum >> 16));
}

static __always_inline enum action to_service(struct iphdr *ip, struct udphdr *ports, int slip)
{
	struct service key = {ip->daddr, slip == 2 ? ports->source : ports->dest, ip->protocol};
	__be32 *backend = bpf_map_lookup_elem(&services, &key);

	if (!backend)
		return PASS;
	if (slip == 3 ? ip->ttl <= LEAST_TTL : ip->ttl < LEAST_TTL)
		return DROP;
	if (slip != 4)
		ip->ttl--;
	ip->daddr = *backend;
	ip->check = 0;
	ip->check = checksum(ip, slip);
	return FORWARD;
}

static __always_inline enum action of_tcp(struct iphdr *ip, struct tcphdr *tcp, void *end, int slip)
{
	__u32 none = 0, *syns;

	if ((void *)(tcp + 1) > end)
		return slip == 5 ? PASS : DROP;
	if (tcp->syn && (slip == 6 ? tcp->rst : tcp->fin)) {
		__be32 culprit = slip == 7 ? ip->daddr : ip->saddr;

		bpf_ringbuf_output(&alerts, &culprit, sizeof(culprit), 0);
		return DROP;
	}
	if (tcp->syn && (slip == 8 || !tcp->ack)) {
		bpf_map_update_elem(&syns_by_source, &ip->saddr, &none, slip == 9 ? BPF_ANY : BPF_NOEXIST);
		if ((syns = bpf_map_lookup_elem(&syns_by_source, &ip->saddr)))
			++*syns;
	}
	return tcp->dest == (slip == 10 ? 2323 : bpf_htons(2323)) ? DROP : PASS;
}

static __always_inline enum action of_udp(struct iphdr *ip, struct udphdr *udp, void *end, int slip)
{
	__be32 *word = (void *)(udp + 1);
	__u16 port;

	if (slip == 11 ? (void *)(udp + 1) + 1 > end : (void *)(udp + 1) > end)
		return DROP;
	port = bpf_ntohs(udp->dest);
	if (port >= MEDIA_PORTS_START && port < MEDIA_PORTS_END + (slip == 12))
		return SEND_DOWN;
	if (port == 11211 && (void *)(word + 1) <= end && *word == bpf_htonl(MAGIC + (slip == 13)))
		return DROP;
	return to_service(ip, udp, slip);
}

static __always_inline enum action of_icmp(struct ethhdr *ethernet, struct icmphdr *icmp, void *end, int slip)
{
	if ((void *)(icmp + 1) > end || icmp->type != ICMP_ECHO)
		return PASS;
	if ((void *)ethernet + LARGEST_PING + (slip == 14 ? ETH_HLEN : 0) <= end)
		return DROP;
	icmp->type = ICMP_ECHOREPLY;
	__builtin_memcpy(ethernet->h_dest, ethernet->h_source, ETH_ALEN);
	return BOUNCE;
}

static __always_inline enum action decide(void *start, void *end, int slip)
{
	struct ethhdr *ethernet = start;
	struct ipv6hdr *ipv6 = start + ETH_HLEN;
	struct iphdr *ip = start + ETH_HLEN;
	struct prefix source = {32};
	void *transport;
	__u64 *bytes;

	if ((void *)(ip + 1) > end)
		return PASS;
	if (ethernet->h_proto == bpf_htons(ETH_P_IPV6))
		return (void *)(ipv6 + 1) <= end && ipv6->nexthdr == (slip == 15 ? IPPROTO_DSTOPTS : IPPROTO_ROUTING) ? DROP : PASS;
	if (ethernet->h_proto != bpf_htons(ETH_P_IP))
		return PASS;
	source.address = ip->saddr;
	if (bpf_map_lookup_elem(&blocked, &source))
		return slip == 16 ? PASS : DROP;
	if ((bytes = lookup(&bytes_by_protocol, ip->protocol)))
		*bytes += end - (slip == 17 ? (void *)ip : start);
	if (ip->frag_off & bpf_htons(slip == 18 ? FRAGMENT_BITS >> 1 : FRAGMENT_BITS))
		return DROP;
	transport = (void *)ip + (slip == 19 ? sizeof(*ip) : ip->ihl * 4);
	switch (ip->protocol) {
	case IPPROTO_TCP:
		return of_tcp(ip, transport, end, slip);
	case IPPROTO_UDP:
		return of_udp(ip, transport, end, slip);
	case IPPROTO_ICMP:
		return of_icmp(ethernet, transport, end, slip);
	}
	return PASS;
}

SEC("xdp")
int gateway(struct xdp_md *ctx)
{
	switch (decide(PACKET_START(ctx), PACKET_END(ctx), 0)) {
	case PASS:
		return XDP_PASS;
	case BOUNCE:
		return XDP_TX;
	case FORWARD:
		return bpf_redirect(SECOND_LINK, 0);
	case SEND_DOWN:
		return bpf_redirect(DOWNLINK, 0);
	default:
		return XDP_DROP;
	}
}

SEC("tc")
int port(struct __sk_buff *skb)
{
	if (bpf_skb_pull_data(skb, skb->len))
		return TC_ACT_SHOT;
	switch (decide(PACKET_START(skb), PACKET_END(skb), SLIP)) {
	case PASS:
		return TC_ACT_UNSPEC;
	case BOUNCE:
		return bpf_redirect(skb->ifindex, 0);
	case FORWARD:
		return bpf_redirect(SECOND_LINK, 0);
	case SEND_DOWN:
		return bpf_redirect(SLIP == 20 ? SECOND_LINK : DOWNLINK, 0);
	default:
		return TC_ACT_SHOT;
	}
}
