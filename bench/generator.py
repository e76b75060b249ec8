"""Writes small XDP programs in C, each decided by a seed.

Every statement takes the packet's pointers afresh, so that any may follow any other. What a program
reads is mixed into `sum`, which decides its branches and goes into what it writes and records.
"""

import random
from collections.abc import Callable

PRELUDE = """#include "common.h"
#include <bpf/bpf_core_read.h>

#define SECOND_LINK 12
#define BYTES(at, length) \\
	({ __u8 *bytes = PACKET_START(ctx) + (at), *end = bytes + (length); barrier_var(end); \\
	(void *)end <= PACKET_END(ctx) ? bytes : 0; })

/* Each declares a few fields only, so the loader gives them other offsets and another size. */
struct iphdr___part {
	__be32 saddr;
	__u8 ttl;
} __attribute__((preserve_access_index));
struct udphdr___part {
	__be16 dest;
} __attribute__((preserve_access_index));
struct tcphdr___part {
	__be32 seq;
	__be16 dest;
} __attribute__((preserve_access_index));

struct bpf_dynptr;
extern int bpf_dynptr_from_xdp(struct xdp_md *, __u64, struct bpf_dynptr *) __ksym;
extern void *bpf_dynptr_slice(const struct bpf_dynptr *, __u32, void *, __u32) __ksym;

MAP(counters, BPF_MAP_TYPE_ARRAY, __u64, 16);
MAP(seen, BPF_MAP_TYPE_HASH, __u32, 4096);
MAP(ports, BPF_MAP_TYPE_DEVMAP, __u32, 2);
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 16);
} events SEC(".maps");
"""

STAGES = """
int stage0(struct xdp_md *), stage1(struct xdp_md *);
struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 3);
	__type(key, __u32);
	__array(values, int(struct xdp_md *));
} stages SEC(".maps") = {.values = {stage0, stage1}};
"""

# An offset, a width, and values that packets often have there.
FIELDS = [
    (0, 1, [2, 0xFF, 1]),
    (12, 2, [0x0800, 0x86DD, 0x0806, 0x8100]),
    (14, 1, [0x45, 0x46, 0x60]),
    (16, 2, [40, 100, 576, 1500]),
    (20, 1, [6, 17, 58]),
    (22, 1, [1, 64]),
    (23, 1, [1, 4, 6, 17, 41]),
    (30, 4, [0xC6120002, 0x0A000001]),
    (36, 2, [53, 80, 4789, 40002]),
    (47, 1, [2, 0x10, 0x18]),
    (56, 2, [80, 443, 40002]),
]
HEADERS = [4, 8, 14, 20, 24, 28, 36, 40, 50]
VERDICTS = [
    *["XDP_PASS"] * 4,
    *["XDP_TX"] * 2,
    "XDP_DROP",
    "XDP_ABORTED",
    "77",
    "sum & 3",
    "bpf_redirect(SECOND_LINK, 0)",
    "bpf_redirect_map(&ports, sum & 3, XDP_PASS)",
]
# A struct, where it lies in an IPv4 frame, and its fields.
PARTIAL_STRUCTS = [
    ("iphdr___part", 14, ["saddr", "ttl"]),
    ("udphdr___part", 34, ["dest"]),
    ("tcphdr___part", 34, ["seq", "dest"]),
]
LENGTHS = ["PACKET_END(ctx) - PACKET_START(ctx)", "bpf_xdp_get_buff_len(ctx)"]
DEEPEST = 2
# What XDP always has at the head, and `check` at the tail. For more, only tc may find room.
HEADROOM = 216
TAILROOM = 128


class Generator:
    def __init__(self, seed: int, has_dynptrs: bool) -> None:
        self.random = random.Random(seed)
        self.functions: list[str] = []
        self.may_tail_call = False
        self.verdicts = VERDICTS
        self.headroom = HEADROOM
        self.tailroom = TAILROOM
        self.kinds: list[Callable[[int], str]] = [self.read, self.branch, self.branch]
        others: list[Callable[[int], str]] = [self.read_behind_ip, self.loop, self.length]
        others += [self.load, self.write, self.write]
        others += [self.readdress, self.store, self.push, self.pop, self.move_tail, self.count]
        others += [self.remember, self.report, self.call, self.call, self.tail_call, self.tail_call]
        others += [self.read_behind_tags, self.pop_tag, self.push_tag, self.tcp_flags]
        others += [self.forth_and_back, self.relocated]
        others += [self.count_bytes, self.length_check, self.parse_in_call, self.extension_headers]
        others += [self.dynptr] * 2 * has_dynptrs
        # A filter that only reads may have an export that keeps GRO on, and so has more to prove.
        if self.random.random() < 0.2:
            self.kinds = [self.read_behind_tags, self.tcp_flags]
            others = [self.read, self.branch, self.relocated, self.load, self.call, self.tcp_flags]
            self.verdicts = ["XDP_PASS", "XDP_DROP"]
        # So may one that counts, which then runs once for each segment.
        elif self.random.random() < 0.25:
            self.kinds = [self.count_bytes, self.count_bytes, self.extension_headers]
            others = [self.read_behind_tags, self.tcp_flags, self.parse_in_call, self.count]
            others += [self.count_long_frames, self.remember, self.report, self.call, self.length]
            self.verdicts = ["XDP_PASS", "XDP_PASS", "XDP_DROP"]
        most = min(6, len(others) - 4)
        self.kinds += self.random.sample(others, self.random.randint(1, most))

    def source(self) -> str:
        has_stages = self.tail_call in self.kinds
        for stage in ["stage0", "stage1"] * has_stages:
            self.function(f'SEC("xdp") int {stage}', 1)
        self.may_tail_call = has_stages
        self.function('SEC("xdp") int entry', 0)
        return PRELUDE + STAGES * has_stages + "".join(self.functions)

    def function(self, declaration: str, depth: int) -> None:
        body = self.block(depth, 5)
        self.functions.append(
            f"\n{declaration}(struct xdp_md *ctx)\n{{\n__u32 sum = 0;\n__u8 *p;\n{body}\n"
            f"if (sum % 3 == 1) {self.verdict()}\n{self.verdict()}\n}}\n"
        )

    def block(self, depth: int, most: int) -> str:
        count = self.random.randint(1, most)
        return "\n".join(self.random.choice(self.kinds)(depth) for _ in range(count))

    def verdict(self) -> str:
        return f"return {self.random.choice(self.verdicts)};"

    def otherwise(self) -> str:
        return self.random.choice([";", self.verdict()])

    def offset(self) -> int:
        return self.random.randrange(self.random.choice([14, 42, 42, 80, 300]))

    def read(self, _depth: int) -> str:
        return (
            f"if ((p = BYTES({self.offset()}, 2))) sum = sum * 31 + p[0] + (p[1] << 8); "
            f"else {self.otherwise()}"
        )

    def branch(self, depth: int) -> str:
        at, width, values = self.random.choice(FIELDS)
        field = " | ".join(f"(__u32)p[{i}] << {8 * (width - 1 - i)}" for i in range(width))
        test = self.random.choice(["==", "==", "!=", "<", ">="])
        body = self.block(depth + 1, 3) if depth < DEEPEST else "sum++;"
        return (
            f"if ((p = BYTES({at}, {width})) && ({field}) {test} {self.random.choice(values)}u) "
            f"{{\n{body}\n{self.otherwise()}\n}}"
        )

    def read_behind_ip(self, _depth: int) -> str:
        at = 14 + self.random.randrange(24)
        return f"if ((p = BYTES(14, 1)) && (p = BYTES({at} + (*p & 15) * 4, 1))) sum += *p;"

    def read_behind_tags(self, _depth: int) -> str:
        """Mixes in the VLAN ids, and two bytes of an IPv4 packet behind them."""
        tag = (
            "if ((p = BYTES(at, 4)) && (p[0] << 8 | p[1]) == 0x8100 || p && p[0] == 0x88 "
            "&& p[1] == 0xa8) { sum += (p[2] & 15) << 8 | p[3]; at += 4; }"
        )
        offset = 2 + self.random.choice([2, 8, 12, 18, 22, 22, 24])
        return (
            f"{{ __u64 at = 12; {tag * self.random.randint(1, 2)} "
            f"if ((p = BYTES(at, {offset + 2})) && p[0] == 8 && p[1] == 0) "
            f"sum += p[{offset}] + p[{offset + 1}]; }}"
        )

    def pop_tag(self, _depth: int) -> str:
        return (
            "if ((p = BYTES(0, 18)) && p[12] == 0x81 && p[13] == 0) { "
            "__builtin_memmove(p + 4, p, 12); "
            f"if (bpf_xdp_adjust_head(ctx, 4)) {self.otherwise()} }}"
        )

    def push_tag(self, depth: int) -> str:
        if not self.takes_headroom(4):
            return self.read(depth)
        high, low = self.random.choice([(0x81, 0), (0x88, 0xA8)])
        return (
            "if (!bpf_xdp_adjust_head(ctx, -4) && (p = BYTES(0, 18))) { "
            f"__builtin_memmove(p, p + 4, 12); p[12] = {high}; p[13] = {low}; "
            "p[14] = 0x20; p[15] = sum; }"
        )

    def tcp_flags(self, _depth: int) -> str:
        flags = self.random.choice([0x01, 0x02, 0x02, 0x04, 0x08, 0x10, 0x12, 0x18, 0x80])
        return (
            "if ((p = BYTES(0, 54)) && p[12] == 8 && p[13] == 0 && p[14] == 0x45 && p[23] == 6 "
            f"&& p[47] & {flags}) {{ sum++; {self.otherwise()} }}"
        )

    def forth_and_back(self, depth: int) -> str:
        forth = self.random.choice([*HEADERS, 300])
        back = self.random.choice([forth, forth, min(forth, 14)])
        return (
            f"if (!bpf_xdp_adjust_head(ctx, {forth})) {{ {self.read(depth)} "
            f"if (bpf_xdp_adjust_head(ctx, {-back})) {self.otherwise()} }}"
        )

    def relocated(self, _depth: int) -> str:
        name, at, fields = self.random.choice(PARTIAL_STRUCTS)
        field = f"((struct {name} *)p)->{self.random.choice(fields)}"
        use = f"sum += {field};"
        if self.verdicts is VERDICTS:
            use = self.random.choice([use, use, f"{field} = sum;"])
        return f"if ((p = BYTES({at}, bpf_core_type_size(struct {name})))) {use}"

    def loop(self, _depth: int) -> str:
        turns = self.random.choice([8, 40])
        stride = self.random.choice([1, 9, 37])
        return (
            f'_Pragma("nounroll") for (__u64 i = 0; i < {turns * stride}; i += {stride}) '
            "{ if (!(p = BYTES(i, 1))) break; sum += *p; }"
        )

    def length(self, _depth: int) -> str:
        return f"sum += {self.random.choice(LENGTHS)};"

    def load(self, _depth: int) -> str:
        return (
            f"{{ __u32 word = 0; sum += bpf_xdp_load_bytes(ctx, {self.offset()}, &word, 4); "
            "sum += word; }"
        )

    def write(self, _depth: int) -> str:
        value = self.random.choice(["sum", "*p + 1", "*p"])
        return f"if ((p = BYTES({self.offset()}, 1))) *p = {value};"

    def readdress(self, _depth: int) -> str:
        changes = [
            "__u8 mac[6]; __builtin_memcpy(mac, p, 6); __builtin_memcpy(p, p + 6, 6); "
            "__builtin_memcpy(p + 6, mac, 6);",
            "__builtin_memset(p, 0xff, 6);",
            self.ethernet_header(),
        ]
        return f"if ((p = BYTES(0, 14))) {{ {self.random.choice(changes)} }}"

    def ethernet_header(self) -> str:
        last = self.random.choice([2, 2, 4])
        ether_type = self.random.choice([0x0800, 0x0800, 0x86DD, 0x8100, 0x8847])
        header = [2, 0, 0, 0, 0, last, 2, 0, 0, 0, 0, 1, ether_type >> 8, ether_type & 0xFF]
        return " ".join(f"p[{at}] = {byte};" for at, byte in enumerate(header))

    def store(self, _depth: int) -> str:
        call = f"bpf_xdp_store_bytes(ctx, {self.offset()}, &word, 2)"
        return f"{{ __u16 word = sum; sum += {call}; }}"

    def move_head(self, delta: int) -> str:
        header = f"if ((p = BYTES(0, 14))) {{ {self.ethernet_header()} }}"
        return (
            f"if (bpf_xdp_adjust_head(ctx, {delta})) {self.otherwise()}\n"
            f"{self.random.choice([header, header, ''])}"
        )

    def takes_headroom(self, size: int) -> bool:
        has_room = size <= self.headroom
        self.headroom -= size * has_room
        return has_room

    def push(self, depth: int) -> str:
        size = self.random.choice(HEADERS)
        return self.move_head(-size) if self.takes_headroom(size) else self.read(depth)

    def pop(self, _depth: int) -> str:
        return self.move_head(self.random.choice(HEADERS))

    def move_tail(self, _depth: int) -> str:
        delta = min(self.random.choice([-100, -20, -4, -1, 1, 4, 32]), self.tailroom)
        self.tailroom -= max(delta, 0)
        return f"if (bpf_xdp_adjust_tail(ctx, {delta})) {self.otherwise()}"

    def count(self, _depth: int) -> str:
        return "{ __u64 *count = lookup(&counters, sum & 15); if (count) ++*count; }"

    def count_bytes(self, _depth: int) -> str:
        amount = self.random.choice([*LENGTHS, "1"])
        add = self.random.choice([f"*count += {amount}", f"__sync_fetch_and_add(count, {amount})"])
        return f"{{ __u64 *count = lookup(&counters, sum & 15); if (count) {add}; }}"

    def fits(self, length: str) -> str:
        test = self.random.choice(["last <= end", "last < end", "end >= last", "!(last > end)"])
        return (
            f"({{ void *last = PACKET_START(ctx) + {length}, *end = PACKET_END(ctx); "
            f"barrier_var(last); {test}; }})"
        )

    def count_long_frames(self, depth: int) -> str:
        length = self.random.choice([60, 128, 200, 1000])
        return f"if ({self.fits(str(length))}) {self.count_bytes(depth)}"

    def length_check(self, _depth: int) -> str:
        claimed = self.fits("14 + ((p[0] << 8 | p[1]) & 0x7ff)")
        far = self.random.choice([120, 200, 1000])
        return self.random.choice(
            [
                f"if ((p = BYTES(16, 2)) && {claimed}) sum++; else {self.otherwise()}",
                f"if ((p = BYTES(0, {far}))) sum += p[{self.random.randrange(40)}];",
            ]
        )

    def parse_in_call(self, _depth: int) -> str:
        """Mixes in an IPv4 port, by a function that has no context."""
        name = f"parse{self.random.getrandbits(32)}"
        count = self.random.choice(["", "", "__u64 *n = lookup(&counters, 3); if (n) ++*n;"])
        self.functions.append(
            f"\nstatic __noinline int {name}(__u8 *p, __u8 *end, __u8 **ports)\n{{\n{count}\n"
            "if (p + 34 > end || p[12] != 8 || p[13] != 0 || p[23] != 6 && p[23] != 17) return 0;\n"
            "p += 14 + (p[14] & 15) * 4;\nif (p + 4 > end) return 0;\n*ports = p;\nreturn 1;\n}\n"
        )
        return f"{{ __u8 *at; if ({name}(PACKET_START(ctx), PACKET_END(ctx), &at)) sum += at[3]; }}"

    def extension_headers(self, _depth: int) -> str:
        """Mixes in an IPv6 port."""
        pragma = self.random.choice(["unroll", "nounroll"])
        return (
            "if ((p = BYTES(0, 54)) && p[12] == 0x86 && p[13] == 0xdd) { "
            "__u8 next = p[20]; p += 54; "
            f'_Pragma("{pragma}") for (int i = 0; i < 3; i++) {{ '
            "if (next != 0 && next != 43 && next != 60 || (void *)p + 2 > PACKET_END(ctx)) break; "
            "next = p[0]; p += 8 + 8 * p[1]; } "
            "if ((next == 6 || next == 17) && (void *)p + 4 <= PACKET_END(ctx)) sum += p[3]; }"
        )

    def remember(self, _depth: int) -> str:
        return (
            "{ __u32 key = sum & 0xfff, value = sum, *known = lookup(&seen, key); "
            "if (known) sum += *known + 1; "
            "else bpf_map_update_elem(&seen, &key, &value, BPF_ANY); }"
        )

    def report(self, _depth: int) -> str:
        return "{ __u32 event = sum; bpf_ringbuf_output(&events, &event, 4, 0); }"

    def call(self, depth: int) -> str:
        if depth >= DEEPEST:
            return self.read(depth)
        name = f"part{self.random.getrandbits(32)}"
        self.function(f"{self.random.choice(['static', ''])} __noinline int {name}", depth + 1)
        return self.random.choice([f"sum += {name}(ctx);", f"if (sum & 1) return {name}(ctx);"])

    def tail_call(self, depth: int) -> str:
        if not self.may_tail_call:
            return self.read(depth)
        return f"bpf_tail_call(ctx, &stages, {self.random.choice(['0', '1', 'sum & 3'])});"

    def dynptr(self, _depth: int) -> str:
        at = self.offset()
        uses = [
            f"sum += !bpf_dynptr_read(&word, 2, &packet, {at}, 0); sum += word;",
            f"sum += !bpf_dynptr_write(&packet, {at}, &word, 2, 0);",
            f"if ((p = bpf_dynptr_slice(&packet, {at}, 0, 2))) sum += p[1];",
            f"if ((p = bpf_dynptr_slice(&packet, {at}, &word, 2))) sum += p[1];",
        ]
        return (
            "{ struct bpf_dynptr packet; __u16 word = sum; "
            f"if (!bpf_dynptr_from_xdp(ctx, 0, &packet)) {{ {self.random.choice(uses)} }} }}"
        )
