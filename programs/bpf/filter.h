// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Decides which of a device's packets count, from a copy of their headers. */
#pragma once

#define VLAN_HLEN 4
/* Two VLAN tags, the longest IPv4 header, and TCP's up to its data offset. */
#define HEADER_BYTES 96
#define TCP_OFFSET_AT 12
/* Ethernet, IPv4 and TCP with time stamps. */
#define USUAL_HEADER_BYTES 66

/* A field of zeros matches everything. */
struct filter {
	/* Source or destination; IPv4 in its IPv6-mapped form. */
	__u8 address[16] __attribute__((aligned(4)));
	__u16 port;
	__u16 protocol;
};

/* The start of a frame. It is too large for the stack of a spliced function. */
struct headers {
	__u32 copied;     /* how many of the bytes are this frame's */
	__u32 payload_at; /* set by match() */
	__u8 bytes[HEADER_BYTES];
};

enum match {
	OTHER,
	MATCHES,
	UNSEEN, /* the bytes that would decide weren't copied */
};

static __always_inline int is_any_address(const __u32 *a)
{
	return !(a[0] | a[1] | a[2] | a[3]);
}

static __always_inline int same_address(const __u32 *a, const __u32 *b)
{
	return !((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]));
}

static __always_inline int matches_everything(const struct filter *filter)
{
	return !filter->port && !filter->protocol && is_any_address((const __u32 *)filter->address);
}

static __always_inline int is_vlan(__u16 type)
{
	return type == bpf_htons(ETH_P_8021Q) || type == bpf_htons(ETH_P_8021AD);
}

/* From 1 to HEADER_BYTES, in a way that the verifier can follow. */
static __always_inline __u64 bytes_to_copy(__u32 available)
{
	__u64 last;

	/* Or the compiler might fold this into arithmetic on two packet pointers. */
	barrier_var(available);
	last = available - 1;
	barrier_var(last);
	if (last > HEADER_BYTES - 1)
		last = HEADER_BYTES - 1;
	barrier_var(last);
	return last + 1;
}

static __always_inline void copy_linear(struct headers *headers, __u64 frame, __u32 available)
{
	__u64 length = bytes_to_copy(available);

	headers->copied = bpf_probe_read_kernel(headers->bytes, length, (void *)frame) ? 0 : length;
}

/* This also reaches the fragments, where some drivers leave all but the Ethernet header. */
static __always_inline void copy_from_skb(struct headers *headers, struct __sk_buff *skb)
{
	__u64 length = bytes_to_copy(skb->len);

	headers->copied = bpf_skb_load_bytes(skb, 0, headers->bytes, length) ? 0 : length;
}

static __always_inline enum match match(const struct filter *filter, struct headers *headers)
{
	const __u32 *address = (const __u32 *)filter->address;
	int is_host = is_any_address(address), has_ports = 1;
	__u64 at = ETH_HLEN;
	__u8 protocol;
	__u16 *ports;
	__u16 type;

	headers->payload_at = USUAL_HEADER_BYTES;
	type = *(__u16 *)(headers->bytes + at - sizeof(type));
	for (int tags = 0; tags < 2 && is_vlan(type); tags++) {
		at += VLAN_HLEN;
		type = *(__u16 *)(headers->bytes + at - sizeof(type));
	}
	if (at > headers->copied)
		return UNSEEN;

	if (type == bpf_htons(ETH_P_IP)) {
		struct iphdr *ip = (void *)(headers->bytes + at);

		if (at + sizeof(*ip) > headers->copied)
			return UNSEEN;
		if (!address[0] && !address[1] && address[2] == bpf_htonl(0xffff))
			is_host = address[3] == ip->saddr || address[3] == ip->daddr;
		protocol = ip->protocol;
		has_ports = !(ip->frag_off & bpf_htons(0x1fff));
		at += ip->ihl * 4;
	} else if (type == bpf_htons(ETH_P_IPV6)) {
		struct ipv6hdr *ip = (void *)(headers->bytes + at);

		if (at + sizeof(*ip) > headers->copied)
			return UNSEEN;
		is_host = is_host || same_address(address, ip->saddr.in6_u.u6_addr32) ||
			  same_address(address, ip->daddr.in6_u.u6_addr32);
		protocol = ip->nexthdr;
		at += sizeof(*ip);
	} else {
		return matches_everything(filter) ? MATCHES : OTHER;
	}

	if (protocol == IPPROTO_UDP)
		headers->payload_at = at + sizeof(struct udphdr);
	else if (protocol != IPPROTO_TCP)
		has_ports = 0;
	else if (at + TCP_OFFSET_AT < headers->copied)
		headers->payload_at = at + (headers->bytes[at + TCP_OFFSET_AT] >> 4) * 4;

	if (!is_host || (filter->protocol && filter->protocol != protocol))
		return OTHER;
	if (!filter->port)
		return MATCHES;
	if (!has_ports)
		return OTHER;
	if (at + 2 * sizeof(*ports) > headers->copied)
		return UNSEEN;
	ports = (__u16 *)(headers->bytes + at);
	if (bpf_ntohs(ports[0]) == filter->port || bpf_ntohs(ports[1]) == filter->port)
		return MATCHES;
	return OTHER;
}

/* How many frames an skb was merged from. A virtio device or a tap leaves gso_segs at 0. */
static __always_inline __u32 wire_packets(__u32 gso_segs, __u32 gso_size, __u32 length,
					  const struct headers *headers)
{
	if (gso_segs)
		return gso_segs;
	if (!gso_size || length <= headers->payload_at)
		return 1;
	return (length - headers->payload_at + gso_size - 1) / gso_size;
}
