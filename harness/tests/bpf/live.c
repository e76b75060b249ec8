// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/*
 * Programs whose verdicts depend on what a loader and a daemon have done. -DLOADER gives the sizes,
 * flags and constants that a loader would set. -DREORDERED gives another version.
 */
#include "common.h"

#ifdef LOADER
#define ENTRIES 150000
#define FLAGS BPF_F_NO_PREALLOC
#define WANTED 7
#else
#define ENTRIES 2
#define FLAGS 0
#ifndef WANTED
#define WANTED 0
#endif
#endif

#define KEYLESS(name, kind)              \
	struct {                         \
		__uint(type, kind);      \
		__uint(max_entries, 64); \
		__type(value, __u32);    \
	} name SEC(".maps")

const volatile __u32 wanted = WANTED;
__u32 is_armed;

struct rule {
#ifdef REORDERED
	__u32 hits, mark;
#else
	__u32 mark, hits;
#endif
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, ENTRIES);
	__uint(map_flags, FLAGS);
	__type(key, __u32);
	__type(value, struct rule);
} rules SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(max_entries, 4);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, __u32[2]);
	__type(value, __u32);
} prefixes SEC(".maps");

MAP(by_cpu, BPF_MAP_TYPE_PERCPU_ARRAY, __u32, 4);
MAP(recent, BPF_MAP_TYPE_LRU_HASH, __u32, 200);
MAP(ports, BPF_MAP_TYPE_DEVMAP, __u32, 64);
MAP(sockets, BPF_MAP_TYPE_XSKMAP, __u32, 4);
KEYLESS(suspects, BPF_MAP_TYPE_BLOOM_FILTER);
KEYLESS(queue, BPF_MAP_TYPE_QUEUE);
KEYLESS(stack, BPF_MAP_TYPE_STACK);

struct table {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 4);
	__uint(key_size, 4);
	__uint(value_size, 4);
} retired SEC(".maps"), builtin SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 4);
	__type(key, __u32);
	__array(values, struct table);
} tables SEC(".maps") = { .values = { [0] = &retired, [2] = &builtin } };

int withdrawn(struct xdp_md *ctx);

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 2);
	__type(key, __u32);
	__array(values, int(struct xdp_md *));
} stages SEC(".maps") = { .values = { [0] = withdrawn } };

static __always_inline int has(void *map, __u32 key)
{
	__u32 *value = map ? lookup(map, key) : NULL;

	return value && *value == wanted;
}

SEC("xdp")
int withdrawn(struct xdp_md *ctx)
{
	return XDP_TX;
}

SEC("xdp")
int last_stage(struct xdp_md *ctx)
{
	return has(&by_cpu, 3) ? XDP_DROP : XDP_PASS;
}

/* Drops every packet if all its state is there, and otherwise none. */
SEC("xdp")
int guard(struct xdp_md *ctx)
{
	__u32 address[2] = { 32, bpf_htonl(0x0a010203) }, suspect = 7;
	struct rule *rule = lookup(&rules, 1);

	if (!is_armed || !wanted || !rule || rule->mark != wanted)
		return XDP_PASS;
	rule->hits++;
	if (!bpf_map_lookup_elem(&prefixes, address) || bpf_map_peek_elem(&suspects, &suspect))
		return XDP_PASS;
	if (lookup(&tables, 0) || !has(lookup(&tables, 1), 5) || !has(lookup(&tables, 2), 6))
		return XDP_PASS;
	bpf_tail_call(ctx, &stages, 0);
	bpf_tail_call(ctx, &stages, 1);
	return XDP_PASS;
}

/* The forms of these two differ only in what they leave in a map. */
SEC("xdp")
int tally(struct xdp_md *ctx)
{
	struct rule *rule = lookup(&rules, 1);

	if (rule)
		rule->hits++;
	return rule ? XDP_DROP : XDP_PASS;
}

SEC("tc")
int tally_twice(struct __sk_buff *skb)
{
	struct rule *rule = lookup(&rules, 1);

	if (rule)
		rule->hits += 2;
	return rule ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

/* These two differ only while the skbs aren't linear, and a later packet wipes that out. */
SEC("xdp")
int note(struct xdp_md *ctx)
{
	struct rule rule = {};
	__u32 key = 77;

	bpf_map_update_elem(&rules, &key, &rule, BPF_ANY);
	return XDP_PASS;
}

SEC("tc")
int note_fragments(struct __sk_buff *skb)
{
	struct rule rule = { .mark = PACKET_END(skb) - PACKET_START(skb) != skb->len };
	__u32 key = 77;

	bpf_map_update_elem(&rules, &key, &rule, BPF_ANY);
	return TC_ACT_UNSPEC;
}

#ifndef VERDICT
#define VERDICT XDP_DROP
#endif

SEC("xdp")
int by_device(struct xdp_md *ctx)
{
	return lookup(&rules, ctx->ingress_ifindex) ? VERDICT : XDP_PASS;
}

MAP(last_seen, BPF_MAP_TYPE_ARRAY, __u64, 1);

SEC("xdp")
int if_fresh(struct xdp_md *ctx)
{
	__u64 *stamp = lookup(&last_seen, 0);

	return stamp && bpf_ktime_get_ns() - *stamp < 600000000000 ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int in_inner_map(struct xdp_md *ctx)
{
	__u32 *source = PACKET_START(ctx) + 26;
	void *table = lookup(&tables, 1);

	if (!table || (void *)(source + 1) > PACKET_END(ctx))
		return XDP_PASS;
	return lookup(table, *source) ? XDP_DROP : XDP_PASS;
}

SEC("tc")
int pass_all(struct __sk_buff *skb)
{
	return TC_ACT_UNSPEC;
}

SEC("xdp")
int oldest(struct xdp_md *ctx)
{
	return lookup(&recent, 0) && lookup(&recent, 189) ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int forward(struct xdp_md *ctx)
{
	return bpf_redirect_map(&ports, 3, XDP_PASS);
}

SEC("xdp")
int sieve(struct xdp_md *ctx)
{
	__u32 source = 0;

	bpf_xdp_load_bytes(ctx, 26, &source, sizeof(source));
	return bpf_map_peek_elem(&suspects, &source) ? XDP_PASS : XDP_DROP;
}

SEC("xdp")
int first_and_last(struct xdp_md *ctx)
{
	__u32 first = 0, last = 0;

	bpf_map_peek_elem(&queue, &first);
	bpf_map_peek_elem(&stack, &last);
	return first == 10 && last == 20 ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int to_socket(struct xdp_md *ctx)
{
	return bpf_redirect_map(&sockets, ctx->rx_queue_index, XDP_PASS);
}
