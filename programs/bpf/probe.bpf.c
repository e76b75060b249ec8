// SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0
/*
 * One sample is three clock reads on one CPU: the marker's last act, the
 * prologue's first and the epilogue's first. All other work lies outside.
 *
 * The prologue and epilogue are never loaded alone. The harness splices their
 * bytecode around the program under test. The harness gets its Rust
 * versions of the structs from this object's BTF, through build/layout.rs.
 */
#include "common.h"
#include "watch.h"

#define BUCKETS 3072
#define HEADER_PULL 256 /* a longer pull counts as a copy */
#define LARGEST ((1 << 30) - 1)

struct control {
	__u32 window; /* names the open measuring window; 0 while none is open */
	struct scope scope;
};

/* One bucket per value below 256, then 128 per octave. */
struct histogram {
	__u64 sum, max;
	__u32 buckets[BUCKETS];
};

struct tally_counts {
	__u32 cpu, side;
	__u64 being_written; /* not zero while the CPU is part-way through a sample */
	__u64 seen, lost, unmatched, copied, cloned, nonlinear, short_headroom;
	__u64 partly_visible, vlan_tagged, wire_packets, headroom;
	__u64 verdicts[XDP_REDIRECT + 1];
};

/* What one CPU saw of one side during one window. */
struct tally {
	struct tally_counts counts;
	struct histogram entry, own, length;
	struct histogram totals[XDP_REDIRECT + 1]; /* by verdict */
};

enum state { FINISHED, STARTED, IGNORED };

/* The sample in progress. Softirqs don't nest, so a CPU has at most one. */
struct sample {
	__u64 started_at, entered_at;
	__u64 paused;         /* time spent reading the headers, which is excluded */
	__u64 data, data_end; /* as the program saw them */
	__u64 head;           /* the buffer at the marker */
	__u32 size, length, linear, headroom;
	__u32 window, side, state;
	__u32 tallies[SIDES]; /* this CPU's, each plus one; 0 until it has taken one */
	__u16 wire_packets;
	__u8 cloned, vlan_tagged;
	__u8 is_unseen; /* the marker couldn't tell whether the packet counts */
	struct headers headers;
};

MAP(control, BPF_MAP_TYPE_ARRAY, struct control, 1);
MAP(samples, BPF_MAP_TYPE_PERCPU_ARRAY, struct sample, 1);
/* A CPU allocates one when it first sees a side's packets, so idle CPUs need none. */
MAPPED_ARRAY(tallies, struct tally);

/* The indexes of the unallocated tallies, in order. */
struct {
	__uint(type, BPF_MAP_TYPE_QUEUE);
	__type(value, __u32);
} free_tallies SEC(".maps");

static __always_inline struct tally *tally_of(struct sample *sample)
{
	__u32 *own = sample->side ? &sample->tallies[1] : &sample->tallies[0];
	struct tally *tally;

	if (*own)
		return lookup(&tallies, *own - 1);
	if (bpf_map_pop_elem(&free_tallies, own))
		return NULL;
	tally = lookup(&tallies, (*own)++);
	if (tally) {
		tally->counts.cpu = bpf_get_smp_processor_id();
		tally->counts.side = sample->side;
	}
	return tally;
}

static __always_inline void leave_out(struct sample *sample, __u32 window)
{
	struct tally *tally = window ? tally_of(sample) : NULL;

	sample->state = IGNORED;
	if (tally)
		tally->counts.unmatched++;
}

SEC("raw_tp/netif_receive_skb")
int marker(struct bpf_raw_tracepoint_args *ctx)
{
	struct sk_buff *skb = (void *)ctx->args[0];
	struct control *settings = lookup(&control, 0);
	struct sample *sample = lookup(&samples, 0);
	struct skb_shared_info *shared;
	void *head, *data, *frame;
	__u32 length, linear, gso_segs, gso_size;
	enum match found = MATCHES;
	__u16 type;
	int side;

	if (!settings || !sample)
		return 0;
	if (sample->state == STARTED && sample->window && sample->window == settings->window) {
		/* The previous packet never reached the program. */
		struct tally *tally = tally_of(sample);

		if (tally)
			tally->counts.lost++;
	}
	sample->state = IGNORED;
	side = side_of(&settings->scope, skb);
	if (side < 0)
		return 0;

	head = BPF_CORE_READ(skb, head);
	data = BPF_CORE_READ(skb, data);
	type = BPF_CORE_READ(skb, protocol);
	length = BPF_CORE_READ(skb, len);
	linear = length - BPF_CORE_READ(skb, data_len);
	frame = head + BPF_CORE_READ(skb, mac_header);
	sample->head = (__u64)head;
	sample->size = BPF_CORE_READ(skb, end);
	sample->length = length + (data - frame);
	sample->linear = linear + (data - frame);
	sample->headroom = frame - head;
	sample->vlan_tagged = type == bpf_htons(ETH_P_8021Q) || type == bpf_htons(ETH_P_8021AD);
	shared = head + sample->size;
	sample->side = side;

	gso_segs = BPF_CORE_READ(shared, gso_segs);
	gso_size = BPF_CORE_READ(shared, gso_size);
	if (!matches_everything(&settings->scope.filter) || (gso_size && !gso_segs)) {
		copy_linear(&sample->headers, (__u64)frame, sample->linear);
		found = match(&settings->scope.filter, &sample->headers);
	}
	if (found == OTHER) {
		leave_out(sample, settings->window);
		return 0;
	}
	sample->is_unseen = found == UNSEEN;
	sample->paused = 0;
	sample->wire_packets = wire_packets(gso_segs, gso_size, sample->length, &sample->headers);
	sample->cloned = BPF_CORE_READ_BITFIELD_PROBED(skb, cloned) &&
			 (BPF_CORE_READ(shared, dataref.counter) & 0xffff) != 1;
	sample->window = settings->window;
	sample->state = STARTED;
	sample->started_at = bpf_ktime_get_ns();
	return 0;
}

/* Returns the context, which becomes the program's argument. */
SEC("xdp")
void *prologue(struct xdp_md *ctx)
{
	__u64 now = bpf_ktime_get_ns();
	struct sample *sample = lookup(&samples, 0);

	if (sample) {
		sample->entered_at = now;
		sample->data = ctx->data;
		sample->data_end = ctx->data_end;
	}
	return ctx;
}

/*
 * The prologues for use with a filter. If the marker couldn't reach the headers, they read them
 * again, and exclude that time from the sample.
 */
static __always_inline struct sample *enter(__u64 now, __u64 data, __u64 data_end)
{
	struct sample *sample = lookup(&samples, 0);

	if (!sample)
		return NULL;
	sample->entered_at = now;
	sample->data = data;
	sample->data_end = data_end;
	return sample->is_unseen && sample->state == STARTED ? sample : NULL;
}

static __always_inline void decide(struct sample *sample)
{
	struct control *settings = lookup(&control, 0);

	if (settings && match(&settings->scope.filter, &sample->headers) == OTHER)
		leave_out(sample, settings->window);
	sample->paused = bpf_ktime_get_ns() - sample->entered_at;
}

SEC("xdp")
void *filtering_xdp_prologue(struct xdp_md *ctx)
{
	__u64 now = bpf_ktime_get_ns();
	struct sample *sample = enter(now, ctx->data, ctx->data_end);

	if (sample) {
		copy_linear(&sample->headers, sample->data, sample->data_end - sample->data);
		decide(sample);
	}
	return ctx;
}

SEC("tc")
void *filtering_tc_prologue(struct __sk_buff *skb)
{
	__u64 now = bpf_ktime_get_ns();
	struct sample *sample = enter(now, skb->data, skb->data_end);

	if (sample) {
		copy_from_skb(&sample->headers, skb);
		decide(sample);
	}
	return skb;
}

static __always_inline void record(struct histogram *histogram, __u64 value)
{
	__u64 shift = 0, bucket;

	histogram->sum += value;
	if (value > histogram->max)
		histogram->max = value;
	if (value > LARGEST)
		value = LARGEST;
	/* Shift until eight bits are left. Branch-free, to spare the verifier. */
#pragma unroll
	for (int step = 16; step; step /= 2) {
		__u64 fits = 127 - (value >> shift >> step);

		barrier_var(fits);
		shift += (fits >> 63) * step;
	}
	bucket = shift * 128 + (value >> shift);
	barrier_var(bucket);
	if (bucket < BUCKETS)
		histogram->buckets[bucket]++;
}

/* `pulled` is what the program has made linear since it started. */
static __always_inline void count(struct tally *tally, struct sample *sample, __u64 now,
				  __u64 verdict, __u64 pulled, int is_an_export)
{
	__u64 visible = sample->data_end - sample->data + pulled;
	/* A VLAN tag is gone by the time tc runs. */
	int is_partly_visible = visible + 4 * sample->vlan_tagged < sample->length;

	tally->counts.seen++;
	/*
	 * A copy moves the packet to another buffer, or pulls more of it into this one.
	 * A pull of the headers alone leaves the payload where it is, and is no copy.
	 */
	if (visible > sample->linear)
		tally->counts.copied += visible > HEADER_PULL || !is_partly_visible;
	else
		tally->counts.copied += sample->data - sample->head >= sample->size;
	tally->counts.cloned += sample->cloned;
	tally->counts.nonlinear += sample->linear < sample->length;
	tally->counts.short_headroom += sample->headroom < XDP_PACKET_HEADROOM;
	tally->counts.headroom += sample->headroom;
	tally->counts.partly_visible += is_partly_visible && !is_an_export;
	tally->counts.vlan_tagged += sample->vlan_tagged;
	tally->counts.wire_packets += sample->wire_packets;
	barrier_var(verdict);
	if (verdict > XDP_REDIRECT)
		verdict = XDP_ABORTED;
	barrier_var(verdict);
	tally->counts.verdicts[verdict]++;
	record(&tally->entry, sample->entered_at - sample->started_at);
	record(&tally->totals[verdict], now - sample->started_at - sample->paused);
	record(&tally->own, now - sample->entered_at - sample->paused);
	record(&tally->length, sample->length);
}

/* How many bytes have become linear since the prologue, even if the program has resized the packet. */
static __always_inline __u64 pulled_late(struct sample *sample, struct __sk_buff *skb)
{
	long before = sample->length - (sample->data_end - sample->data);
	long linear = PACKET_END(skb) - PACKET_START(skb), after;

	barrier_var(linear);
	after = skb->len - linear;
	/* The length at the marker may include a VLAN tag that has since been stripped. */
	return before - after > 4 * sample->vlan_tagged ? before - after : 0;
}

static __always_inline long finish(long result, __u64 verdict, struct __sk_buff *skb, int is_an_export)
{
	__u64 now = bpf_ktime_get_ns();
	volatile struct control *settings = lookup(&control, 0);
	struct sample *sample = lookup(&samples, 0);
	struct tally *tally;
	__u32 state;

	if (!settings || !sample)
		return result;
	state = sample->state;
	sample->state = FINISHED;
	if (!settings->window || state == IGNORED)
		return result;
	tally = tally_of(sample);
	if (!tally)
		return result;

	/* A hypervisor can stop this CPU here for long after the window has closed. */
	tally->counts.being_written = 1;
	barrier();
	if (state == FINISHED)
		tally->counts.lost++; /* The marker missed this packet. */
	else if (sample->window && sample->window == settings->window)
		count(tally, sample, now, verdict, skb ? pulled_late(sample, skb) : 0, is_an_export);
	barrier();
	tally->counts.being_written = 0;
	return result;
}

/* `result` is the hook's own return code and is passed on; `verdict` is an xdp_action. */
SEC("xdp")
long epilogue(long result, __u64 verdict)
{
	return finish(result, verdict, NULL, 0);
}

/* An export sees all that it asks for. It passes `skb` if it may have pulled after the prologue. */
SEC("tc")
long export_epilogue(long result, __u64 verdict, struct __sk_buff *skb)
{
	return finish(result, verdict, skb, 1);
}
