// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Kfuncs that a distribution's kernel keeps in a module. */
#include "common.h"

#define ENOENT 2

struct nf_conn {
	long status;
} *keep_its_type;

struct bpf_ct_opts {
	__s32 netns_id, error;
	__u8 l4proto, reserved[3];
};

extern struct nf_conn *bpf_xdp_ct_lookup(struct xdp_md *, struct bpf_sock_tuple *, __u32,
					 struct bpf_ct_opts *, __u32) __ksym;
extern void bpf_ct_release(struct nf_conn *) __ksym;

/* Passes only if the lookup really ran and found nothing. */
SEC("xdp")
int untracked(struct xdp_md *ctx)
{
	struct bpf_ct_opts options = { .netns_id = BPF_F_CURRENT_NETNS, .l4proto = IPPROTO_UDP };
	struct bpf_sock_tuple tuple = {};
	struct nf_conn *found;

	found = bpf_xdp_ct_lookup(ctx, &tuple, sizeof(tuple.ipv4), &options, sizeof(options));
	if (found)
		bpf_ct_release(found);
	return options.error == -ENOENT ? XDP_PASS : XDP_DROP;
}
