// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/* How long each CPU has run processes that are not hookbench's, and how long the hypervisor has kept it. */
#include "per_cpu.h"
#include "kernel.h"

#define PF_WQ_WORKER 0x00000020
#define PF_KTHREAD 0x00200000
/* netperf is a child of ours, and a user's command may be behind a few shells. */
#define MAX_GENERATIONS 6

/* Our PID in the initial PID namespace. */
MAP(own_id, BPF_MAP_TYPE_ARRAY, __u32, 1);
/* When the CPU began to run someone else's process, or 0 if it runs none. */
MAP(began_at, BPF_MAP_TYPE_PERCPU_ARRAY, __u64, 1);
PER_CPU(others_time);
/* The distance from a CPU's run queue to its `struct kvm_steal_time`, which begins with the steal time. */
MAP(steal_offset, BPF_MAP_TYPE_ARRAY, __s64, 1);
PER_CPU(steal_time);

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

/*
 * Run by BPF_PROG_TEST_RUN on the CPU in question. Returns whether it could tell.
 *
 * Nothing else has this to the nanosecond on a stock kernel. /proc/stat counts in ticks, a thread's CPU
 * clock leaves steal out only with CONFIG_PARAVIRT_TIME_ACCOUNTING, and a __ksym needs CONFIG_KALLSYMS_ALL.
 */
SEC("xdp")
int read_steal_time(struct xdp_md *ctx)
{
	struct task_struct *task = (void *)bpf_get_current_task();
	__s64 *offset = lookup(&steal_offset, 0);
	__u64 *time = this_cpu(&steal_time);
	struct rq *rq = NULL;

	if (!offset || !time || !bpf_core_field_exists(task->se.cfs_rq) || !bpf_core_field_exists(rq->cpu))
		return 0;
	rq = BPF_CORE_READ(task, se.cfs_rq, rq);
	if (!rq || BPF_CORE_READ(rq, cpu) != bpf_get_smp_processor_id())
		return 0;
	/* It stays 0 without KVM. */
	return !bpf_probe_read_kernel(time, sizeof(*time), (void *)rq + *offset) && *time;
}

/*
 * Kernel threads, such as ksoftirqd, do the packets' work, and the idle task is one of them too.
 * Workqueues don't: they take the last set-up apart, among other things.
 */
static __always_inline int is_someone_elses(struct task_struct *task, __u32 own)
{
	unsigned int flags = BPF_CORE_READ(task, flags);

	if (flags & PF_KTHREAD)
		return flags & PF_WQ_WORKER;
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
