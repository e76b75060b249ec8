// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
#pragma once

#include "common.h"

/* Whether the network header begins 14 bytes in. The helper reads no further than the linear part. */
static __always_inline int has_ethernet_header(struct __sk_buff *skb)
{
	__u32 behind = PACKET_END(skb) - PACKET_START(skb) - ETH_HLEN;
	__u8 byte;

	return bpf_skb_load_bytes_relative(skb, behind, &byte, 1, BPF_HDR_START_NET) &&
	       (!behind || !bpf_skb_load_bytes_relative(skb, behind - 1, &byte, 1, BPF_HDR_START_NET));
}
