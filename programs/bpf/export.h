// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* The constants and the map that an export has beside its original's. */
#pragma once

#include "common.h"

/* What a loader tells the export of its device. Each default suits a device of which nothing is known. */
struct hookbench_device {
	__u8 address[ETH_ALEN]; /* a multicast one stands for none */
	/* Whether such a tag is out of the frame before generic XDP would run. */
	__u8 strips_8021q;
	__u8 strips_8021ad;
};

const volatile struct hookbench_device hookbench_device SEC(".rodata.hookbench");

/* The helpers resize no longer frame than SKB_MAX_ALLOC, which is a little more. */
#define LONGEST_FRAME 16000
/* No driver marks a transport header further in. */
#define SHORT_FRAME 256

/* What a packet's run keeps across subprograms and tail calls, as XDP does in its per-CPU state. */
struct scratch {
	__u32 is_running;
	__u32 target; /* the ifindex of the last redirect, or 0 */
	__u32 index; /* that ifindex, or the key in the devmap: XDP's tgt_index */
	__u32 removed; /* how much of `headroom` is in use */
	__u32 checksum_depth; /* 0, or the most that can stay removed if a partial checksum is to hold */
	__u8 short_frame[SHORT_FRAME];
	/* Only an export that needs this has it. The verifier bounds an offset and a length apart. */
	__u8 headroom[2 * LONGEST_FRAME];
};

MAP(hookbench_run, BPF_MAP_TYPE_PERCPU_ARRAY, struct scratch, 1);
