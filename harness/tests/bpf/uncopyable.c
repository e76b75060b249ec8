// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Programs whose live maps can't simply be read and written again. */
#include "common.h"

struct session {
	struct bpf_timer timer;
};

MAP(sessions, BPF_MAP_TYPE_HASH, struct session, 4);
MAP(ports, BPF_MAP_TYPE_DEVMAP_HASH, __u32, 4);

struct bloom {
	__uint(type, BPF_MAP_TYPE_BLOOM_FILTER);
	__uint(max_entries, 64);
	__type(value, __u32);
} seen SEC(".maps");

struct locked {
	__u32 count;
	struct bpf_spin_lock lock;
};

struct table {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 4);
	__type(key, __u32);
	__type(value, struct locked);
} first SEC(".maps");

#define OUTER(name, inner_type, inner)                    \
	struct {                                          \
		__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS); \
		__uint(max_entries, 2);                   \
		__type(key, __u32);                       \
		__array(values, inner_type);              \
	} name SEC(".maps") = { .values = { &inner } }

OUTER(filters, struct bloom, seen);
OUTER(tables, struct table, first);

SEC("xdp")
int timed(struct xdp_md *ctx)
{
	return lookup(&sessions, 0) ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int flood(struct xdp_md *ctx)
{
	return bpf_redirect_map(&ports, 0, BPF_F_BROADCAST);
}

SEC("xdp")
int sieve_twice(struct xdp_md *ctx)
{
	void *filter = lookup(&filters, 0);
	__u32 value = 5;

	if (!filter || bpf_map_peek_elem(&seen, &value))
		return XDP_PASS;
	return bpf_map_peek_elem(filter, &value) ? XDP_PASS : XDP_DROP;
}

SEC("xdp")
int count_under_lock(struct xdp_md *ctx)
{
	void *table = lookup(&tables, 1);
	struct locked *entry = table ? lookup(table, 0) : NULL;

	if (!entry)
		return XDP_PASS;
	bpf_spin_lock(&entry->lock);
	entry->count++;
	bpf_spin_unlock(&entry->lock);
	return XDP_DROP;
}
