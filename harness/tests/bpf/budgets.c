// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Programs that use up one of the verifier's budgets, or an instruction that is easily mistaken. */
#include "common.h"

static __noinline int fill_the_stack(__u32 length)
{
	volatile __u64 words[60];

	asm volatile("" : : "r"(words) : "memory");
	words[0] = length;
	return words[0] > 100 ? XDP_DROP : XDP_PASS;
}

/* With the least frame that Linux 6.1 counts for the entry, that is all 512 bytes. */
SEC("xdp")
int deep_callee(struct xdp_md *ctx)
{
	__u8 *data = PACKET_START(ctx);

	if (data + ETH_HLEN > (__u8 *)PACKET_END(ctx))
		return XDP_PASS;
	/* At tc this takes the adapter's largest function. */
	data[5] |= data[11] & data[5];
	return fill_the_stack(data[13]);
}

SEC("xdp")
int pass(struct xdp_md *ctx)
{
	return XDP_PASS;
}

/* Ports of that, in which every register is live throughout a basic block. */
#define WITH_NO_REGISTER_FREE(name, stack_bytes)                                              \
	SEC("tc") __attribute__((naked)) int name(void)                                       \
	{                                                                                     \
		asm volatile("r0 = *(u32 *)(r1 + 0); *(u64 *)(r10 - " #stack_bytes ") = r0;"  \
			     "r1 = r0; r2 = r0; r3 = r0; r4 = r0; r5 = r0;"                   \
			     "r6 = r0; r7 = r0; r8 = r0; r9 = r0;"                            \
			     "if r0 == 60 goto +0; if r0 == 61 goto +0;"                      \
			     "r0 -= r1; r0 += r2; r0 -= r3; r0 += r4; r0 -= r5;"              \
			     "r0 += r6; r0 -= r7; r0 += r8; r0 -= r9;"                        \
			     "if r0 == 0 goto +2; r0 = 2; exit; r0 = -1; exit");              \
	}

WITH_NO_REGISTER_FREE(two_slots_free, 496)
WITH_NO_REGISTER_FREE(one_slot_free, 504)

MAP(ports, BPF_MAP_TYPE_DEVMAP, __u32, 8);

/* What clang 19 makes of `int arrived_on = ctx->ingress_ifindex` with -mcpu=v4. */
SEC("xdp")
int across(struct xdp_md *ctx)
{
	register struct xdp_md *context asm("r1") = ctx;
	register long arrived_on asm("r2");

	/* r2 = *(s32 *)(r1 + 12) */
	asm volatile(".byte 0x81, 0x12, 12, 0, 0, 0, 0, 0" : "=r"(arrived_on) : "r"(context));
	return bpf_redirect_map(&ports, arrived_on, XDP_PASS);
}

unsigned long long load_byte(void *skb, unsigned long long at) asm("llvm.bpf.load.byte");

/* No frame is that long, so LD_ABS returns TC_ACT_OK for it. */
SEC("tc")
int past_the_end(struct __sk_buff *skb)
{
	KEEP(load_byte(skb, 60000));
	return TC_ACT_SHOT;
}
