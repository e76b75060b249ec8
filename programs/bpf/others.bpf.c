// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* Adds up how long each CPU has run processes that are not hookbench's. */
#include "per_cpu.h"
#include "kernel.h"

#define PF_KTHREAD 0x00200000
/* netperf is a child of ours, and a user's command may be behind a few shells. */
#define MAX_GENERATIONS 6

/* Our PID in the initial PID namespace. */
MAP(own_id, BPF_MAP_TYPE_ARRAY, __u32, 1);
/* When the CPU began to run someone else's process, or 0 if it runs none. */
MAP(began_at, BPF_MAP_TYPE_PERCPU_ARRAY, __u64, 1);
PER_CPU(others_time);

/* Run once by BPF_PROG_TEST_RUN. In a container, getpid() differs from the scheduler's tgid. */
SEC("xdp")
int introduce(struct xdp_md *ctx)
{
	struct task_struct *task = (void *)bpf_get_current_task();
	__u32 *id = lookup(&own_id, 0);

	if (id)
		*id = BPF_CORE_READ(task, tgid);
	return XDP_PASS;
}

/* Kernel threads, such as ksoftirqd, do the packets' work. The idle task is one of them too. */
static __always_inline int is_someone_elses(struct task_struct *task, __u32 own)
{
	if (BPF_CORE_READ(task, flags) & PF_KTHREAD)
		return 0;
	for (int generation = 0; generation < MAX_GENERATIONS; generation++) {
		if (BPF_CORE_READ(task, tgid) == own)
			return 0;
		task = BPF_CORE_READ(task, real_parent);
	}
	return 1;
}

/* A switch between two tasks of ours reads no clock. */
SEC("raw_tp/sched_switch")
int on_switch(struct bpf_raw_tracepoint_args *ctx)
{
	struct task_struct *next = (void *)ctx->args[2];
	__u64 *time = this_cpu(&others_time);
	__u64 *began = lookup(&began_at, 0);
	__u32 *own = lookup(&own_id, 0);

	if (!time || !began || !own)
		return 0;
	if (*began)
		*time += bpf_ktime_get_ns() - *began;
	*began = is_someone_elses(next, *own) ? bpf_ktime_get_ns() : 0;
	return 0;
}
