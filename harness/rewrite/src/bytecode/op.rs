//! One instruction, and constructors for those that the passes emit (RFC 9669).

use bytemuck::{Pod, Zeroable};
use libbpf_sys as k;

pub type Reg = usize;
pub const R0: Reg = 0;
pub const R1: Reg = 1;
pub const R2: Reg = 2;
pub const R3: Reg = 3;
pub const R4: Reg = 4;
pub const R5: Reg = 5;
pub const R6: Reg = 6;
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
    pub const DATA: i16 = 76;
    pub const DATA_END: i16 = 80;
    pub const DATA_META: i16 = 140;
}

/// `struct bpf_insn` on a little-endian machine.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Pod, Zeroable)]
pub struct Insn {
    pub code: u8,
    pub regs: u8,
    pub off: i16,
    pub imm: i32,
}

/// `struct bpf_line_info` without the instruction offset. `file` and `text` are BTF string offsets.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Line {
    pub file: u32,
    pub text: u32,
    pub line_col: u32,
}

impl Line {
    pub const COLUMN_BITS: u32 = 10;
    /// The line info of our packet-counting code.
    pub const OF_COUNTER: Self = Self {
        file: 0,
        text: 0,
        line_col: 1,
    };

    /// `None` for the rewrite's code, and for code that the compiler merged from several lines.
    pub fn number(self) -> Option<u32> {
        Some(self.line_col >> Self::COLUMN_BITS).filter(|&number| number > 0)
    }
}

/// Why a program can't be rewritten, and where in its source.
#[derive(Debug, Clone, PartialEq)]
pub struct Refusal {
    pub reason: String,
    pub line: Option<Line>,
}

impl Refusal {
    pub(super) fn new(reason: impl Into<String>) -> Self {
        Op::default().refuse(reason)
    }
}

/// What a loader has yet to do to an instruction.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Relocation {
    /// The map or variable whose address it loads, and the instruction as it is in the file.
    Symbol(object::SymbolIndex, Insn),
    /// `bpf_core_relo`: the type id, the access string and the kind.
    Core([u32; 3]),
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum BranchTarget {
    #[default]
    None,
    /// An index into the same list of ops. In a snippet, its length means "after it".
    Op(usize),
    Function(usize),
}

/// A decoded instruction. An `ld_imm64` is one op.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Op {
    pub code: u8,
    pub dst: Reg,
    pub src: Reg,
    pub off: i16,
    pub imm: i32,
    /// The second half of a 64-bit immediate.
    pub imm_high: i32,
    pub target: BranchTarget,
    pub line: Option<Line>,
    pub relocation: Option<Relocation>,
}

impl Op {
    pub(super) fn new(code: u32, dst: Reg, src: Reg, off: i16, imm: i32) -> Self {
        Self {
            code: code as u8,
            dst,
            src,
            off,
            imm,
            ..Self::default()
        }
    }

    /// Makes it jump to this index.
    pub(super) fn to(self, index: usize) -> Self {
        let target = BranchTarget::Op(index);
        Self { target, ..self }
    }

    pub(super) fn jump_target(&self) -> Option<usize> {
        match self.target {
            BranchTarget::Op(to) => Some(to),
            _ => None,
        }
    }

    pub(super) fn with_line(self, line: Option<Line>) -> Self {
        Self { line, ..self }
    }

    pub(super) fn refuse(&self, reason: impl Into<String>) -> Refusal {
        let (reason, line) = (reason.into(), self.line);
        Refusal { reason, line }
    }

    /// The `BPF_PSEUDO_*` kind of a call or an `ld_imm64`.
    pub(crate) fn pseudo(&self) -> u32 {
        self.src as u32
    }

    pub(super) fn class(&self) -> u32 {
        u32::from(self.code & 0x07)
    }

    /// The operation of an arithmetic or jump instruction.
    pub(super) fn operation(&self) -> u32 {
        u32::from(self.code & 0xf0)
    }

    /// The mode of a load or store.
    pub(super) fn mode(&self) -> u32 {
        u32::from(self.code & 0xe0)
    }

    /// The width of a load or store, in bytes.
    pub(super) fn width(&self) -> i16 {
        match u32::from(self.code & 0x18) {
            k::BPF_B => 1,
            k::BPF_H => 2,
            k::BPF_W => 4,
            _ => 8,
        }
    }

    /// The base register of a load or store.
    pub(super) fn base(&self) -> Option<Reg> {
        match self.class() {
            k::BPF_LDX => Some(self.src),
            _ if self.is_load_acquire() => Some(self.src),
            k::BPF_ST | k::BPF_STX => Some(self.dst),
            _ => None,
        }
    }

    pub(super) fn is_store(&self) -> bool {
        matches!(self.class(), k::BPF_ST | k::BPF_STX) && !self.is_load_acquire()
    }

    /// The register that it writes to memory, if it does.
    pub(super) fn stored(&self) -> Option<Reg> {
        (self.class() == k::BPF_STX && self.is_store()).then_some(self.src)
    }

    /// A load-acquire is encoded as an atomic store.
    pub(super) fn is_load_acquire(&self) -> bool {
        self.atomic() == Some(k::BPF_LOAD_ACQ)
    }

    pub(super) fn atomic(&self) -> Option<u32> {
        (self.class() == k::BPF_STX && self.mode() == k::BPF_ATOMIC).then_some(self.imm as u32)
    }

    pub(super) fn is_arithmetic(&self) -> bool {
        matches!(self.class(), k::BPF_ALU | k::BPF_ALU64)
    }

    /// A move of all 64 bits from one register to another.
    pub(super) fn is_copy(&self) -> bool {
        u32::from(self.code) == k::BPF_ALU64 | k::BPF_MOV | k::BPF_X && self.off == 0
    }

    /// A byte swap also has `BPF_X` set, but has no second operand.
    pub(super) fn reads_source(&self) -> bool {
        self.has_register_source() && !(self.is_arithmetic() && self.operation() == k::BPF_END)
    }

    /// The immediate of an ALU op or a jump. `None` if a loader may change it.
    pub(super) fn immediate(&self) -> Option<i32> {
        self.relocation.is_none().then_some(self.imm)
    }

    /// The offset of a load or store. `None` if a loader may change it, and so the width too.
    pub(super) fn offset(&self) -> Option<i16> {
        self.relocation.is_none().then_some(self.off)
    }

    /// The value of an `ld_imm64`, unless that is an address or is relocated.
    pub(super) fn wide_constant(&self) -> Option<i64> {
        let low = i64::from(self.immediate()? as u32);
        (self.is_wide() && self.src == 0).then_some(i64::from(self.imm_high) << 32 | low)
    }

    pub(super) fn has_register_source(&self) -> bool {
        u32::from(self.code) & k::BPF_X != 0
    }

    /// `ld_imm64`, which takes two instruction slots.
    pub(crate) fn is_wide(&self) -> bool {
        u32::from(self.code) == k::BPF_LD | k::BPF_IMM | k::BPF_DW
    }

    pub(super) fn is_exit(&self) -> bool {
        u32::from(self.code) == k::BPF_JMP | k::BPF_EXIT
    }

    pub(crate) fn is_call(&self) -> bool {
        u32::from(self.code) == k::BPF_JMP | k::BPF_CALL
    }

    pub(super) fn is_jump(&self) -> bool {
        matches!(self.class(), k::BPF_JMP | k::BPF_JMP32) && !self.is_call() && !self.is_exit()
    }

    pub(super) fn falls_through(&self) -> bool {
        !(self.is_exit() || self.is_jump() && self.operation() == k::BPF_JA)
    }

    /// `gotol`, whose offset is in the immediate.
    pub(super) fn is_long_jump(&self) -> bool {
        self.class() == k::BPF_JMP32 && self.operation() == k::BPF_JA
    }

    pub(super) fn is_conditional_jump(&self) -> bool {
        self.is_jump() && self.falls_through()
    }

    pub fn helper(&self) -> Option<u32> {
        (self.is_call() && self.src == 0).then_some(self.imm as u32)
    }

    pub fn is_kfunc_call(&self) -> bool {
        self.is_call() && self.pseudo() == k::BPF_PSEUDO_KFUNC_CALL
    }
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
