// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
#include "per_cpu.h"

#define PWR_EVENT_EXIT 0xffffffffu

/*
 * Each CPU's total idle time. While the CPU is idle, the start of that period has been subtracted,
 * which makes the value negative. It is one word, so a reader never sees a torn update.
 */
PER_CPU(idle_time);

/* Runs only as a CPU goes idle or wakes, so a busy CPU pays nothing for it. */
SEC("raw_tp/cpu_idle")
int idle(struct bpf_raw_tracepoint_args *ctx)
{
	int is_waking = (__u32)ctx->args[0] == PWR_EVENT_EXIT;
	__s64 *time = this_cpu(&idle_time);

	if (!time)
		return 0;
	if (is_waking && *time < 0)
		*time += bpf_ktime_get_ns();
	else if (!is_waking && *time >= 0)
		*time -= bpf_ktime_get_ns();
	return 0;
}

/*
 * A halted CPU handles the interrupt that wakes it, and the softirqs which that
 * raises, before default_idle_call() reports that it is awake.
 */
SEC("raw_tp/irq_handler_entry")
int interrupted(struct bpf_raw_tracepoint_args *ctx)
{
	__s64 *time = this_cpu(&idle_time);

	if (time && *time < 0)
		*time += bpf_ktime_get_ns();
	return 0;
}
