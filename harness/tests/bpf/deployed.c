// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Programs whose export would treat a packet differently, if the rewrite took no care. */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/udp.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define START(ctx) ((void *)(long)(ctx)->data)
#define END(ctx) ((void *)(long)(ctx)->data_end)
#define SECOND_LINK 12

char licence[] SEC("license") = "GPL";

struct headers {
	struct ethhdr ethernet;
	struct iphdr ip;
	struct udphdr udp;
} __attribute__((packed));

SEC("xdp")
int pass_all(struct xdp_md *ctx)
{
	return XDP_PASS;
}

static __always_inline int verdict_by_port(struct xdp_md *ctx)
{
	struct headers *headers = START(ctx);

	if ((void *)(headers + 1) > END(ctx) || headers->ip.protocol != IPPROTO_UDP)
		return XDP_PASS;
	return headers->udp.dest == bpf_htons(9999) ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int block_port(struct xdp_md *ctx)
{
	return verdict_by_port(ctx);
}

SEC("xdp")
int block_port_in_either_version(struct xdp_md *ctx)
{
	struct ethhdr *ethernet = START(ctx);
	struct udphdr *behind_ipv6 = START(ctx) + 54;

	if ((void *)(ethernet + 1) > END(ctx))
		return XDP_PASS;
	if (ethernet->h_proto == bpf_htons(ETH_P_IP))
		return verdict_by_port(ctx);
	if ((void *)(behind_ipv6 + 1) > END(ctx))
		return XDP_PASS;
	return behind_ipv6->dest == bpf_htons(9999) ? XDP_DROP : XDP_PASS;
}

volatile __u32 is_enabled;

SEC("xdp")
int idle_store(struct xdp_md *ctx)
{
	struct headers *headers = START(ctx);

	if ((void *)(headers + 1) <= END(ctx) && is_enabled)
		headers->ip.ttl = 1;
	return XDP_PASS;
}

/* From 10.9.0.1 to 10.9.0.2. */
static __always_inline void write_ip_and_udp(struct headers *outer, __u16 payload, __u16 port)
{
	__u32 sum;

	outer->ip = (struct iphdr){.version = 4, .ihl = 5, .ttl = 64, .protocol = IPPROTO_UDP,
				   .tot_len = bpf_htons(payload + 28),
				   .saddr = bpf_htonl(0x0a090001), .daddr = bpf_htonl(0x0a090002)};
	sum = bpf_csum_diff(0, 0, (void *)outer + ETH_HLEN, sizeof(struct iphdr), 0);
	sum = (sum & 0xffff) + (sum >> 16);
	outer->ip.check = ~(sum + (sum >> 16));
	outer->udp = (struct udphdr){bpf_htons(port), bpf_htons(port), bpf_htons(payload + 8)};
}

/* With VNI 42. */
static __always_inline int wrap_in_vxlan(struct xdp_md *ctx, __u16 length)
{
	struct headers *outer;
	__u32 *vxlan;

	if (bpf_xdp_adjust_head(ctx, -50))
		return XDP_DROP;
	outer = START(ctx);
	vxlan = (void *)(outer + 1);
	if ((void *)(vxlan + 2) > END(ctx))
		return XDP_DROP;
	outer->ethernet = (struct ethhdr){{2, 0, 0, 0, 0, 4}, {2, 0, 0, 0, 0, 3}, bpf_htons(ETH_P_IP)};
	write_ip_and_udp(outer, length + 8, 4789);
	vxlan[0] = bpf_htonl(1 << 27);
	vxlan[1] = bpf_htonl(42 << 8);
	return bpf_redirect(SECOND_LINK, 0);
}

SEC("xdp")
int vxlan(struct xdp_md *ctx)
{
	return wrap_in_vxlan(ctx, bpf_xdp_get_buff_len(ctx));
}

SEC("xdp")
int vxlan_by_pointers(struct xdp_md *ctx)
{
	return wrap_in_vxlan(ctx, END(ctx) - START(ctx));
}

SEC("xdp")
int unwrap_6in4(struct xdp_md *ctx)
{
	struct headers *outer = START(ctx);
	struct ethhdr *ethernet;

	if ((void *)(outer + 1) > END(ctx) || outer->ip.protocol != IPPROTO_IPV6)
		return XDP_PASS;
	if (bpf_xdp_adjust_head(ctx, sizeof(struct iphdr)))
		return XDP_DROP;
	ethernet = START(ctx);
	if ((void *)(ethernet + 1) > END(ctx))
		return XDP_DROP;
	*ethernet = (struct ethhdr){{2, 0, 0, 0, 0, 4}, {2, 0, 0, 0, 0, 3}, bpf_htons(ETH_P_IPV6)};
	return bpf_redirect(SECOND_LINK, 0);
}

SEC("xdp")
int forward(struct xdp_md *ctx)
{
	return bpf_redirect(SECOND_LINK, 0);
}

SEC("xdp")
int bounce(struct xdp_md *ctx)
{
	return XDP_TX;
}

/* Could change the destination and the EtherType, and doesn't. */
SEC("xdp")
int idle_readdress(struct xdp_md *ctx)
{
	struct ethhdr *ethernet = START(ctx);

	if ((void *)(ethernet + 1) <= END(ctx) && is_enabled)
		*ethernet = (struct ethhdr){};
	return XDP_PASS;
}

/* On a tun, this is the IPv4 header's TOS. */
SEC("xdp")
int flip_second_byte(struct xdp_md *ctx)
{
	struct iphdr *ip = START(ctx);

	if ((void *)(ip + 1) > END(ctx))
		return XDP_DROP;
	ip->tos ^= 4;
	ip->check = bpf_htons(bpf_ntohs(ip->check) - 4);
	return XDP_PASS;
}

/* Takes off `bytes` behind the Ethernet header, which it writes first, as decapsulators do. */
static __always_inline int unwrap(struct xdp_md *ctx, int bytes)
{
	struct ethhdr *outer = START(ctx), *inner = START(ctx) + bytes;

	if ((void *)(inner + 1) > END(ctx))
		return -1;
	__builtin_memmove(inner, outer, 2 * ETH_ALEN);
	inner->h_proto = bpf_htons(ETH_P_IP);
	return bpf_xdp_adjust_head(ctx, bytes);
}

SEC("xdp")
int unwrap_ipip(struct xdp_md *ctx)
{
	return unwrap(ctx, sizeof(struct iphdr)) ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int unwrap_4in6(struct xdp_md *ctx)
{
	return unwrap(ctx, 40) ? XDP_DROP : XDP_PASS;
}

/* For a frame that isn't IP. The inner headers lie beyond what it read of the outer ones. */
SEC("xdp")
int unwrap_and_block_port(struct xdp_md *ctx)
{
	return unwrap(ctx, 100) ? XDP_DROP : verdict_by_port(ctx);
}

/* Makes any frame the payload of a datagram to 10.9.0.2, port 7777. */
SEC("xdp")
int wrap_and_pass(struct xdp_md *ctx)
{
	__u16 length = bpf_xdp_get_buff_len(ctx);
	struct headers *outer;

	if (bpf_xdp_adjust_head(ctx, -(int)sizeof(*outer)))
		return XDP_DROP;
	outer = START(ctx);
	if ((void *)(outer + 1) + ETH_HLEN > END(ctx))
		return XDP_DROP;
	__builtin_memcpy(&outer->ethernet, outer + 1, 2 * ETH_ALEN);
	outer->ethernet.h_proto = bpf_htons(ETH_P_IP);
	write_ip_and_udp(outer, length, 7777);
	return XDP_PASS;
}

static __always_inline int pass_as_ipv4(struct xdp_md *ctx)
{
	struct ethhdr *ethernet = START(ctx);

	if ((void *)(ethernet + 1) > END(ctx))
		return XDP_DROP;
	ethernet->h_proto = bpf_htons(ETH_P_IP);
	return XDP_PASS;
}

SEC("xdp")
int wrap_twice(struct xdp_md *ctx)
{
	if (bpf_xdp_adjust_head(ctx, -20) || bpf_xdp_adjust_head(ctx, -20))
		return XDP_DROP;
	return pass_as_ipv4(ctx);
}

/* 44 bytes look like GRE over IPv6, and the frame stays IPv4. */
SEC("xdp")
int wrap_like_ipv6(struct xdp_md *ctx)
{
	return bpf_xdp_adjust_head(ctx, -44) ? XDP_DROP : pass_as_ipv4(ctx);
}

#ifdef DYNPTR
struct bpf_dynptr;
extern int bpf_dynptr_from_xdp(struct xdp_md *, __u64, struct bpf_dynptr *) __ksym;
extern void *bpf_dynptr_slice(const struct bpf_dynptr *, __u32, void *, __u32) __ksym;

SEC("xdp")
int retype_by_dynptr(struct xdp_md *ctx)
{
	__be16 type = bpf_htons(ETH_P_IP);
	struct bpf_dynptr packet;

	if (bpf_dynptr_from_xdp(ctx, 0, &packet) || bpf_dynptr_write(&packet, 12, &type, 2, 0))
		return XDP_DROP;
	return XDP_PASS;
}

/* With no buffer, a slice fails outside the linear part. */
SEC("xdp")
int block_port_by_slice(struct xdp_md *ctx)
{
	struct bpf_dynptr packet;
	struct udphdr *udp;

	if (bpf_dynptr_from_xdp(ctx, 0, &packet))
		return XDP_DROP;
	udp = bpf_dynptr_slice(&packet, offsetof(struct headers, udp), NULL, sizeof(*udp));
	return udp && udp->dest == bpf_htons(9999) ? XDP_DROP : XDP_PASS;
}
#endif
