// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* The kernel fields that the probe reads. CO-RE finds their offsets at load time. */
#pragma once

#include <bpf/bpf_core_read.h>

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct ns_common {
	unsigned int inum;
};

struct net {
	struct ns_common ns;
};

typedef struct {
	struct net *net;
} possible_net_t;

struct net_device {
	int ifindex;
	possible_net_t nd_net;
};

typedef struct {
	int counter;
} atomic_t;

struct skb_shared_info {
	unsigned short gso_size, gso_segs;
	atomic_t dataref;
};

typedef struct {
	long long counter;
} atomic64_t;

struct sock_common {
	atomic64_t skc_cookie;
};

struct sock {
	struct sock_common __sk_common;
};

struct sk_buff {
	struct net_device *dev;
	struct sock *sk;
	unsigned int len, data_len, end;
	__u8 cloned : 1;
	__u16 protocol, transport_header, mac_header, vlan_tci, queue_mapping;
	unsigned char *head, *data;
};

struct rq {
	int cpu;
};

struct cfs_rq {
	struct rq *rq;
};

struct sched_entity {
	struct cfs_rq *cfs_rq;
};

struct task_struct {
	struct sched_entity se;
	unsigned int flags;
	int tgid;
	struct task_struct *real_parent;
};

#pragma clang attribute pop
