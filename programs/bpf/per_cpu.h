// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/*
 * A value for each CPU, which the harness reads in place. To read one CPU's
 * value of a per-CPU map, it would have to copy those of all possible CPUs.
 */
#pragma once

#include "common.h"

/* Two cache lines, as x86 fetches them in pairs. */
struct cpu_slot {
	__u64 words[16];
};

/* The loader gives it an entry for each possible CPU. */
#define PER_CPU(name) MAPPED_ARRAY(name, struct cpu_slot)

/* Emits a slot's struct into the BTF, from which the build generates the Rust struct. */
#define SHARE(name) struct name *name##_in_btf

static __always_inline void *this_cpu(void *map)
{
	return lookup(map, bpf_get_smp_processor_id());
}
