// SPDX-License-Identifier: GPL-2.0
// A small layer 4 load balancer. It picks a backend for each UDP flow from a ring, remembers the
// choice in a table of the CPU's own, and sends the packet back out to that backend.
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define RING_SIZE 65537
#define MOST_CPUS 1024

struct service_key {
	__be32 address;
	__be16 port;
	__u8 protocol;
};

enum stickiness { BY_HASH_ALONE, REMEMBERED };

struct service {
	enum stickiness stickiness;
	__u8 is_draining : 1;
};

struct backend {
	unsigned char mac[ETH_ALEN];
};

struct flow {
	__be32 source;
	__be16 port;
	__u16 zero;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 64);
	__type(key, struct service_key);
	__type(value, struct service);
} services SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, RING_SIZE);
	__type(key, __u32);
	__type(value, __u32);
} ring SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 16);
	__type(key, __u32);
	__type(value, struct backend);
} backends SEC(".maps");

struct flow_table {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 1000);
	__uint(key_size, sizeof(struct flow));
	__uint(value_size, sizeof(__u32));
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, MOST_CPUS);
	__type(key, __u32);
	__array(values, struct flow_table);
} flows_by_cpu SEC(".maps");

struct {
	__u64 new_flows;
	__u64 known_flows;
} counts;

static __always_inline __u32 *backend_by_hash(const struct flow *flow)
{
	__u32 place = ((flow->source ^ flow->port) * 2654435761u) % RING_SIZE;

	return bpf_map_lookup_elem(&ring, &place);
}

static __always_inline __u32 *remembered_backend(const struct flow *flow, int takes_new_flows)
{
	__u32 cpu = bpf_get_smp_processor_id();
	void *flows = bpf_map_lookup_elem(&flows_by_cpu, &cpu);
	__u32 *choice;

	if (!flows)
		return NULL;
	choice = bpf_map_lookup_elem(flows, flow);
	if (choice) {
		counts.known_flows++;
		return choice;
	}
	choice = takes_new_flows ? backend_by_hash(flow) : NULL;
	if (choice) {
		counts.new_flows++;
		bpf_map_update_elem(flows, flow, choice, BPF_ANY);
	}
	return choice;
}

SEC("xdp")
int balance(struct xdp_md *ctx)
{
	struct ethhdr *eth = (void *)(long)ctx->data;
	struct iphdr *ip = (void *)(eth + 1);
	struct udphdr *udp = (void *)(ip + 1);
	struct service_key key = {};
	struct flow flow = {};
	struct service *service;
	struct backend *backend;
	__u32 *choice;

	if ((void *)(udp + 1) > (void *)(long)ctx->data_end)
		return XDP_PASS;
	if (eth->h_proto != bpf_htons(ETH_P_IP) || ip->ihl != 5)
		return XDP_PASS;
	key.address = ip->daddr;
	key.port = udp->dest;
	key.protocol = ip->protocol;
	service = bpf_map_lookup_elem(&services, &key);
	if (!service)
		return XDP_PASS;

	flow.source = ip->saddr;
	flow.port = udp->source;
	if (service->stickiness == REMEMBERED)
		choice = remembered_backend(&flow, !service->is_draining);
	else
		choice = backend_by_hash(&flow);
	backend = choice ? bpf_map_lookup_elem(&backends, choice) : NULL;
	if (!backend)
		return XDP_DROP;
	__builtin_memcpy(eth->h_source, eth->h_dest, ETH_ALEN);
	__builtin_memcpy(eth->h_dest, backend->mac, ETH_ALEN);
	return XDP_TX;
}

char _license[] SEC("license") = "GPL";
