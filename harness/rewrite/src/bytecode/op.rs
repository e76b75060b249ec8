//! An assembler: registers, constants of the BPF ABI, and constructors for ops and snippets.

use libbpf_sys as k;

pub use super::insn::{BranchTarget, Insn, LineInfo, Op, Refusal, Reg, Relocation};
pub use super::opcode::{Alu, Atomic, Bits, Opcode, Test};

pub const R0: Reg = 0;
pub const R1: Reg = 1;
pub const R2: Reg = 2;
pub const R3: Reg = 3;
pub const R4: Reg = 4;
pub const R5: Reg = 5;
pub const R6: Reg = 6;
pub const R7: Reg = 7;
pub const R8: Reg = 8;
pub const R9: Reg = 9;
pub const FP: Reg = 10;

pub const STACK_BYTES: i16 = 512;

/// `enum xdp_action`.
pub mod xdp {
    pub const ABORTED: i32 = 0;
    pub const DROP: i32 = 1;
    pub const PASS: i32 = 2;
    pub const TX: i32 = 3;
    pub const REDIRECT: i32 = 4;
}

/// `TC_ACT_*`.
pub mod tc {
    pub const UNSPEC: i32 = -1;
    pub const OK: i32 = 0;
    pub const SHOT: i32 = 2;
    pub const STOLEN: i32 = 4;
    pub const REDIRECT: i32 = 7;
    pub const TRAP: i32 = 8;
}

/// Field offsets in `struct xdp_md`.
pub mod xdp_md {
    /// One name for each 32-bit word.
    pub const FIELDS: &str =
        "data data_end data_meta ingress_ifindex rx_queue_index egress_ifindex";
    pub const DATA: i16 = 0;
    pub const DATA_END: i16 = 4;
    pub const DATA_META: i16 = 8;
    pub const INGRESS_IFINDEX: i16 = 12;
    pub const RX_QUEUE_INDEX: i16 = 16;
    pub const EGRESS_IFINDEX: i16 = 20;
}

/// Field offsets in `struct __sk_buff`.
pub mod sk_buff {
    pub const LEN: i16 = 0;
    pub const QUEUE_MAPPING: i16 = 12;
    pub const PROTOCOL: i16 = 16;
    pub const VLAN_PROTO: i16 = 28;
    pub const INGRESS_IFINDEX: i16 = 36;
    pub const IFINDEX: i16 = 40;
    const CB: i16 = 48;
    /// `adapter.bpf.c` uses this word of `cb` only for a program that needs GRO off.
    pub const SEGMENT_LENGTH: i16 = CB;
    /// The words that it leaves free while any program runs.
    pub const WANTED: i16 = CB + 4 * 3;
    pub const RUN_MARK: [i16; 2] = [CB + 4 * 2, CB + 4 * 4];
    pub const DATA: i16 = 76;
    pub const DATA_END: i16 = 80;
    pub const DATA_META: i16 = 140;
    pub const GSO_SEGS: i16 = 164;
    pub const GSO_SIZE: i16 = 176;
}

pub fn alu(operation: u32, dst: Reg, src: Reg) -> Op {
    Op::new(k::BPF_ALU64 | operation | k::BPF_X, dst, src, 0, 0)
}

pub fn alu_imm(operation: u32, dst: Reg, imm: i32) -> Op {
    Op::new(k::BPF_ALU64 | operation, dst, 0, 0, imm)
}

pub fn mov(dst: Reg, src: Reg) -> Op {
    alu(k::BPF_MOV, dst, src)
}

/// Copies the low half and clears the high one.
pub fn mov32(dst: Reg, src: Reg) -> Op {
    Op::new(k::BPF_ALU | k::BPF_MOV | k::BPF_X, dst, src, 0, 0)
}

/// Sign-extends the low `bits` of a register.
pub(super) fn sign_extend(reg: Reg, bits: i16) -> Op {
    Op::new(k::BPF_ALU64 | k::BPF_MOV | k::BPF_X, reg, reg, bits, 0)
}

pub fn set(dst: Reg, imm: i32) -> Op {
    alu_imm(k::BPF_MOV, dst, imm)
}

pub fn swap_bytes(reg: Reg) -> Op {
    Op::new(k::BPF_ALU | k::BPF_END | k::BPF_TO_BE, reg, 0, 0, 64)
}

/// Sets the low half and clears the high one.
pub(super) fn set32(dst: Reg, imm: u32) -> Op {
    Op::new(k::BPF_ALU | k::BPF_MOV, dst, 0, 0, imm as i32)
}

/// Sets each half of a register.
pub fn set_wide(dst: Reg, high: i32, low: i32) -> Op {
    Op {
        imm_high: high,
        ..Op::new(k::BPF_LD | k::BPF_IMM | k::BPF_DW, dst, 0, 0, low)
    }
}

pub fn load(size: u32, dst: Reg, base: Reg, off: i16) -> Op {
    Op::new(k::BPF_LDX | k::BPF_MEM | size, dst, base, off, 0)
}

pub fn store(size: u32, base: Reg, off: i16, src: Reg) -> Op {
    Op::new(k::BPF_STX | k::BPF_MEM | size, base, src, off, 0)
}

/// Adds to the 64 bits at `base`.
pub(super) fn atomic_add(base: Reg, src: Reg) -> Op {
    let code = k::BPF_STX | k::BPF_ATOMIC | k::BPF_DW;
    Op::new(code, base, src, 0, k::BPF_ADD as i32)
}

pub(super) fn map_pointer(dst: Reg, fd: i32) -> Op {
    Op {
        src: k::BPF_PSEUDO_MAP_FD as Reg,
        ..set_wide(dst, 0, fd)
    }
}

/// A pointer into the only value of an array map.
pub(super) fn map_value_pointer(dst: Reg, fd: i32, offset: usize) -> Op {
    Op {
        src: k::BPF_PSEUDO_MAP_VALUE as Reg,
        ..set_wide(dst, offset as i32, fd)
    }
}

pub fn jump(to: usize) -> Op {
    Op::new(k::BPF_JMP | k::BPF_JA, 0, 0, 0, 0).to(to)
}

/// Compares the low 32 bits, which is all that the kernel reads of a verdict.
pub fn jump_if(test: u32, reg: Reg, imm: i32, to: usize) -> Op {
    Op::new(k::BPF_JMP32 | test, reg, 0, 0, imm).to(to)
}

/// Compares all 64 bits of two registers.
pub fn jump_if_reg(test: u32, reg: Reg, other: Reg, to: usize) -> Op {
    Op::new(k::BPF_JMP | test | k::BPF_X, reg, other, 0, 0).to(to)
}

pub(super) fn jump_unless_null(pointer: Reg, to: usize) -> Op {
    Op::new(k::BPF_JMP | k::BPF_JNE, pointer, 0, 0, 0).to(to)
}

/// Points the last op of `test`, which is a jump, past `body`.
pub fn guarded(mut test: Vec<Op>, body: Vec<Op>) -> Vec<Op> {
    let last = test.len() - 1;
    test[last].target = BranchTarget::Op(test.len() + body.len());
    concat([test, body])
}

pub fn only_if(is_needed: bool, ops: Vec<Op>) -> Vec<Op> {
    if is_needed { ops } else { Vec::new() }
}

/// Runs `body` only if the low 32 bits of `reg` are `imm`.
pub fn when(reg: Reg, imm: i32, body: Vec<Op>) -> Vec<Op> {
    guarded(vec![jump_if(k::BPF_JNE, reg, imm, 0)], body)
}

pub fn call_helper(id: u32) -> Op {
    Op::new(k::BPF_JMP | k::BPF_CALL, 0, 0, 0, id as i32)
}

pub fn call_function(index: usize) -> Op {
    Op {
        src: k::BPF_PSEUDO_CALL as Reg,
        target: BranchTarget::Function(index),
        ..call_helper(0)
    }
}

pub(super) fn function_pointer(dst: Reg, index: usize) -> Op {
    Op {
        src: k::BPF_PSEUDO_FUNC as Reg,
        target: BranchTarget::Function(index),
        ..set_wide(dst, 0, 0)
    }
}

pub fn exit() -> Op {
    Op::new(k::BPF_JMP | k::BPF_EXIT, 0, 0, 0, 0)
}

/// Sets `dst` to the value that `table` pairs with `src`, or to `default`.
pub fn translate(dst: Reg, src: Reg, table: &[(i32, i32)], default: i32) -> Vec<Op> {
    let end = table.len() * 2 + 1;
    let row = |&(from, to)| [set(dst, to), jump_if(k::BPF_JEQ, src, from, end)];
    Vec::from_iter(table.iter().flat_map(row).chain([set(dst, default)]))
}

/// Joins snippets, keeping each one's jumps inside it.
pub fn concat(snippets: impl IntoIterator<Item = Vec<Op>>) -> Vec<Op> {
    let mut all = Vec::new();
    for snippet in snippets {
        append(&mut all, snippet);
    }
    all
}

pub fn append(ops: &mut Vec<Op>, snippet: Vec<Op>) {
    let base = ops.len();
    let moved = |op: Op| op.jump_target().map_or(op, |to| op.to(base + to));
    ops.extend(snippet.into_iter().map(moved));
}
