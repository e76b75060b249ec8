// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* CO-RE as with vmlinux.h. No struct here is laid out as the kernel's is, so each access is right
 * only once it has been relocated. */
#include "common.h"

struct xdp_md___backwards {
	__u32 ingress_ifindex, data_end, data;
} __attribute__((preserve_access_index));

struct sk_buff___partial {
	unsigned int len;
	int no_kernel_has_this;
} __attribute__((preserve_access_index));

#define FIELD_OFFSET 0
#define FIELD_EXISTS 2

/* Global, so that the verifier judges it by its type. */
__attribute__((noinline)) int has_a_header(struct xdp_md *ctx)
{
	struct xdp_md___backwards *context = (void *)ctx;

	return (void *)(long)context->data + ETH_HLEN <= (void *)(long)context->data_end;
}

SEC("xdp")
int relocated(struct xdp_md *ctx)
{
	struct sk_buff___partial *skb = 0;

	if (__builtin_preserve_field_info(skb->no_kernel_has_this, FIELD_EXISTS) ||
	    __builtin_preserve_field_info(skb->len, FIELD_OFFSET) == 0)
		return XDP_DROP;
	return has_a_header(ctx) ? XDP_PASS : XDP_DROP;
}
