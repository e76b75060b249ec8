// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Decides which of a device's packets count. */
#pragma once

/* A field of zeros matches everything. */
struct filter {
	/* Source or destination; IPv4 in its IPv6-mapped form. */
	__u8 address[16] __attribute__((aligned(4)));
	__u16 port;
	__u16 protocol;
};

static __always_inline int same_address(const __u32 *a, const __u32 *b)
{
	return !((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]));
}

/* Looks at the linear part only: what isn't there doesn't match. */
static __always_inline int matches(const struct filter *filter, __u16 type, void *at, void *end)
{
	__u32 any[4] = {}, source[4] = {}, destination[4] = {};
	const __u32 *address = (const __u32 *)filter->address;
	int has_ports = 1;
	__u16 ports[2];
	__u8 protocol;

	if (!filter->port && !filter->protocol && same_address(address, any))
		return 1;
	if (type == bpf_htons(ETH_P_8021Q) || type == bpf_htons(ETH_P_8021AD)) {
		bpf_probe_read_kernel(&type, sizeof(type), at + 2);
		at += 4;
	}
	if (type == bpf_htons(ETH_P_IP)) {
		struct iphdr ip;

		if (at + sizeof(ip) > end || bpf_probe_read_kernel(&ip, sizeof(ip), at))
			return 0;
		source[2] = destination[2] = bpf_htonl(0xffff);
		source[3] = ip.saddr;
		destination[3] = ip.daddr;
		protocol = ip.protocol;
		has_ports = !(ip.frag_off & bpf_htons(0x1fff));
		at += ip.ihl * 4;
	} else if (type == bpf_htons(ETH_P_IPV6)) {
		struct ipv6hdr ip;

		if (at + sizeof(ip) > end || bpf_probe_read_kernel(&ip, sizeof(ip), at))
			return 0;
		__builtin_memcpy(source, &ip.saddr, sizeof(source));
		__builtin_memcpy(destination, &ip.daddr, sizeof(destination));
		protocol = ip.nexthdr;
		at += sizeof(ip);
	} else {
		return 0;
	}

	if (filter->protocol && filter->protocol != protocol)
		return 0;
	if (!same_address(address, any) && !same_address(address, source) &&
	    !same_address(address, destination))
		return 0;
	if (!filter->port)
		return 1;
	if (!has_ports || (protocol != IPPROTO_TCP && protocol != IPPROTO_UDP))
		return 0;
	if (at + sizeof(ports) > end || bpf_probe_read_kernel(ports, sizeof(ports), at))
		return 0;
	return bpf_ntohs(ports[0]) == filter->port || bpf_ntohs(ports[1]) == filter->port;
}
