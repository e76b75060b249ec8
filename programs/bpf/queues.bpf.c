// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Finds which of a device's queues the test traffic takes. No program of these is attached during a window. */
#include "common.h"
#include "watch.h"

#define MAX_QUEUES_SEEN 256

enum direction { RECEIVED, TRANSMITTED, DIRECTIONS };

struct queue_taken {
	__u32 direction, side, queue_mapping;
};

MAP(scopes, BPF_MAP_TYPE_ARRAY, struct scope, DIRECTIONS);
MAP(headers, BPF_MAP_TYPE_PERCPU_ARRAY, struct headers, 1);

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, MAX_QUEUES_SEEN);
	__type(key, struct queue_taken);
	__type(value, __u64);
} counts SEC(".maps");

/* A packet whose headers can't be seen counts, so the flow's queue is the one with the most. */
static __always_inline int count_queue(struct sk_buff *skb, enum direction direction)
{
	struct scope *wanted = lookup(&scopes, direction);
	struct headers *copy = lookup(&headers, 0);
	struct queue_taken key = { .direction = direction };
	__u64 *count, first = 1;
	void *frame;
	int side;

	if (!wanted || !copy)
		return 0;
	side = side_of(wanted, skb);
	if (side < 0)
		return 0;
	frame = BPF_CORE_READ(skb, head) + BPF_CORE_READ(skb, mac_header);
	copy_linear(copy, (__u64)frame,
		    BPF_CORE_READ(skb, len) - BPF_CORE_READ(skb, data_len) +
			    ((void *)BPF_CORE_READ(skb, data) - frame));
	if (match(&wanted->filter, copy) == OTHER)
		return 0;
	key.side = side;
	key.queue_mapping = BPF_CORE_READ(skb, queue_mapping);
	count = bpf_map_lookup_elem(&counts, &key);
	if (count)
		__sync_fetch_and_add(count, 1);
	else
		bpf_map_update_elem(&counts, &key, &first, BPF_NOEXIST);
	return 0;
}

SEC("raw_tp/netif_receive_skb")
int count_received(struct bpf_raw_tracepoint_args *ctx)
{
	return count_queue((void *)ctx->args[0], RECEIVED);
}

/* __dev_queue_xmit() has just picked the queue. */
SEC("raw_tp/net_dev_queue")
int count_transmitted(struct bpf_raw_tracepoint_args *ctx)
{
	return count_queue((void *)ctx->args[0], TRANSMITTED);
}

struct transmission {
	__u64 socket_cookie;
	__u64 queue_plus_one; /* the answer */
};

MAP(transmission, BPF_MAP_TYPE_ARRAY, struct transmission, 1);

SEC("raw_tp/net_dev_queue")
int follow_socket(struct bpf_raw_tracepoint_args *ctx)
{
	struct transmission *wanted = lookup(&transmission, 0);
	struct sk_buff *skb = (void *)ctx->args[0];

	if (wanted && BPF_CORE_READ(skb, sk, __sk_common.skc_cookie.counter) == wanted->socket_cookie)
		wanted->queue_plus_one = BPF_CORE_READ(skb, queue_mapping) + 1;
	return 0;
}
