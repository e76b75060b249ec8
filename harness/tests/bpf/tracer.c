// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
#include "common.h"

SEC("tracepoint/sched/sched_switch")
int no_network_program(void *ctx)
{
	return 0;
}
