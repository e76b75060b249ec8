// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Programs that would differ at tc, and harmless ones that look like them. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#ifdef PROPRIETARY
char licence[] SEC("license") = "Proprietary";
#else
char licence[] SEC("license") = "GPL";
#endif

static __always_inline int by_word_at(const void *address)
{
	long word;

	bpf_probe_read_kernel(&word, sizeof(word), address);
	return word & 1 ? XDP_DROP : XDP_PASS;
}

SEC("xdp")
int context_as_a_number(struct xdp_md *ctx)
{
	long address = (long)ctx;

	asm volatile("%0 = -%0; %0 = -%0" : "+r"(address));
	return by_word_at((void *)address);
}

void *volatile kept;

SEC("xdp")
int context_through_a_map(struct xdp_md *ctx)
{
	kept = ctx;
	return by_word_at(kept);
}

SEC("xdp")
int context_from_the_stack(struct xdp_md *ctx)
{
	void *copy;

	bpf_probe_read_kernel(&copy, sizeof(copy), &ctx);
	return by_word_at(copy);
}

SEC("xdp")
int copy_on_the_stack(struct xdp_md *ctx)
{
	long queue = ctx->rx_queue_index;

	return by_word_at(&queue);
}

struct xdp_frame {
	__u32 frame_sz;
} __attribute__((preserve_access_index));

SEC("xdp")
int context_as_another_struct(struct xdp_md *ctx)
{
	return ((struct xdp_frame *)ctx)->frame_sz & 1;
}

struct {
	__uint(XDP_PASS, 0);
} _final_pass SEC(".xdp_run_config");

SEC("xdp")
int final_pass(struct xdp_md *ctx)
{
	return XDP_PASS;
}

struct {
	__uint(priority, 10);
	__uint(XDP_PASS, 1);
} _usual_chain SEC(".xdp_run_config");

SEC("xdp")
int usual_chain(struct xdp_md *ctx)
{
	return XDP_PASS;
}

SEC("xdp")
int route_through_vlans(struct xdp_md *ctx)
{
	struct bpf_fib_lookup route = {};

	return bpf_fib_lookup(ctx, &route, sizeof(route), 1 << 6) ? XDP_PASS : XDP_DROP;
}

SEC("xdp")
int forward(struct xdp_md *ctx)
{
	return bpf_redirect(12, 0);
}
