//! One instruction, and constructors for those that the passes emit (RFC 9669).

use libbpf_sys as k;

pub type Reg = u8;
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

/// A source position: offsets into the BTF strings, and the packed line and column.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Line {
    pub file: u32,
    pub text: u32,
    pub line_col: u32,
}

impl Line {
    pub const COLUMN_BITS: u32 = 10;
    /// That of our code which counts packets.
    pub const OF_COUNTER: Self = Self {
        file: 0,
        text: 0,
        line_col: 1,
    };

    /// Code that the compiler has merged from several lines has none, and nor has the rewrite's.
    pub fn number(self) -> Option<u32> {
        Some(self.line_col >> Self::COLUMN_BITS).filter(|&number| number > 0)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Target {
    #[default]
    None,
    /// An index into the same list of ops. In a snippet, its length means "after it".
    Op(usize),
    Function(usize),
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Op {
    pub code: u8,
    pub dst: Reg,
    pub src: Reg,
    pub off: i16,
    pub imm: i32,
    /// The second half of a 64-bit immediate.
    pub imm_high: i32,
    pub target: Target,
    pub line: Option<Line>,
    /// In code that hasn't been relocated: which of its reader's relocations are on this op.
    pub relocation: Option<u32>,
}

impl Op {
    fn new(code: u32, dst: Reg, src: Reg, off: i16, imm: i32) -> Self {
        Self {
            code: code as u8,
            dst,
            src,
            off,
            imm,
            ..Self::default()
        }
    }

    pub fn class(&self) -> u32 {
        u32::from(self.code & 0x07)
    }

    /// The operation of an arithmetic or jump instruction.
    pub fn operation(&self) -> u32 {
        u32::from(self.code & 0xf0)
    }

    /// The mode of a load or store.
    pub fn mode(&self) -> u32 {
        u32::from(self.code & 0xe0)
    }

    /// The width of a load or store, in bytes.
    pub fn width(&self) -> i16 {
        match u32::from(self.code & 0x18) {
            k::BPF_B => 1,
            k::BPF_H => 2,
            k::BPF_W => 4,
            _ => 8,
        }
    }

    /// The register through which a load or store goes.
    pub fn base(&self) -> Option<Reg> {
        match self.class() {
            k::BPF_LDX => Some(self.src),
            _ if self.is_load_acquire() => Some(self.src),
            k::BPF_ST | k::BPF_STX => Some(self.dst),
            _ => None,
        }
    }

    pub fn is_store(&self) -> bool {
        matches!(self.class(), k::BPF_ST | k::BPF_STX) && !self.is_load_acquire()
    }

    /// It is encoded among the atomic stores.
    pub fn is_load_acquire(&self) -> bool {
        self.atomic() == Some(k::BPF_LOAD_ACQ)
    }

    pub fn atomic(&self) -> Option<u32> {
        (self.class() == k::BPF_STX && self.mode() == k::BPF_ATOMIC).then_some(self.imm as u32)
    }

    pub fn is_arithmetic(&self) -> bool {
        matches!(self.class(), k::BPF_ALU | k::BPF_ALU64)
    }

    /// A move of all 64 bits from one register to another.
    pub fn is_copy(&self) -> bool {
        u32::from(self.code) == k::BPF_ALU64 | k::BPF_MOV | k::BPF_X && self.off == 0
    }

    /// A byte swap has the same bit set, and no second operand.
    pub fn reads_source(&self) -> bool {
        self.has_register_source() && !(self.is_arithmetic() && self.operation() == k::BPF_END)
    }

    /// An ALU op's or a jump's. The loader may put anything in place of a relocated one.
    pub fn immediate(&self) -> Option<i32> {
        self.relocation.is_none().then_some(self.imm)
    }

    /// A load's or a store's. With a relocated one, the loader may change the width too.
    pub fn offset(&self) -> Option<i16> {
        self.relocation.is_none().then_some(self.off)
    }

    /// The number that a wide load gives, unless that is an address or is relocated.
    pub fn wide_constant(&self) -> Option<i64> {
        let low = self
            .immediate()
            .filter(|_| self.is_wide() && self.src == 0)?;
        Some(i64::from(self.imm_high) << 32 | i64::from(low as u32))
    }

    pub fn has_register_source(&self) -> bool {
        u32::from(self.code) & k::BPF_X != 0
    }

    pub fn is_wide(&self) -> bool {
        u32::from(self.code) == k::BPF_LD | k::BPF_IMM | k::BPF_DW
    }

    pub fn is_exit(&self) -> bool {
        u32::from(self.code) == k::BPF_JMP | k::BPF_EXIT
    }

    pub fn is_call(&self) -> bool {
        u32::from(self.code) == k::BPF_JMP | k::BPF_CALL
    }

    pub fn is_jump(&self) -> bool {
        matches!(self.class(), k::BPF_JMP | k::BPF_JMP32) && !self.is_call() && !self.is_exit()
    }

    pub fn falls_through(&self) -> bool {
        !(self.is_exit() || self.is_jump() && self.operation() == k::BPF_JA)
    }

    /// Its offset is in the immediate.
    pub fn is_long_jump(&self) -> bool {
        self.class() == k::BPF_JMP32 && self.operation() == k::BPF_JA
    }

    pub fn is_conditional_jump(&self) -> bool {
        self.is_jump() && self.falls_through()
    }

    pub fn helper(&self) -> Option<u32> {
        (self.is_call() && self.src == 0).then_some(self.imm as u32)
    }

    pub fn is_kfunc_call(&self) -> bool {
        self.is_call() && u32::from(self.src) == k::BPF_PSEUDO_KFUNC_CALL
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
pub fn set32(dst: Reg, imm: u32) -> Op {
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

/// To the 64 bits at `base`.
pub fn atomic_add(base: Reg, src: Reg) -> Op {
    Op::new(
        k::BPF_STX | k::BPF_ATOMIC | k::BPF_DW,
        base,
        src,
        0,
        k::BPF_ADD as i32,
    )
}

pub fn map_pointer(dst: Reg, fd: i32) -> Op {
    Op::new(
        k::BPF_LD | k::BPF_IMM | k::BPF_DW,
        dst,
        k::BPF_PSEUDO_MAP_FD as Reg,
        0,
        fd,
    )
}

/// A pointer into the only value of an array map.
pub fn map_value_pointer(dst: Reg, fd: i32, offset: i32) -> Op {
    Op {
        src: k::BPF_PSEUDO_MAP_VALUE as Reg,
        imm_high: offset,
        ..map_pointer(dst, fd)
    }
}

pub fn jump(to: usize) -> Op {
    Op {
        target: Target::Op(to),
        ..Op::new(k::BPF_JMP | k::BPF_JA, 0, 0, 0, 0)
    }
}

/// Compares the low 32 bits, which is all that the kernel reads of a verdict.
pub fn jump_if(test: u32, reg: Reg, imm: i32, to: usize) -> Op {
    Op {
        target: Target::Op(to),
        ..Op::new(k::BPF_JMP32 | test, reg, 0, 0, imm)
    }
}

pub fn jump_unless_null(pointer: Reg, to: usize) -> Op {
    Op {
        target: Target::Op(to),
        ..Op::new(k::BPF_JMP | k::BPF_JNE, pointer, 0, 0, 0)
    }
}

/// Compares all 64 bits of two registers.
fn jump_by_registers(test: u32, reg: Reg, other: Reg, to: usize) -> Op {
    Op {
        target: Target::Op(to),
        ..Op::new(k::BPF_JMP | test | k::BPF_X, reg, other, 0, 0)
    }
}

pub fn jump_if_above(reg: Reg, other: Reg, to: usize) -> Op {
    jump_by_registers(k::BPF_JGT, reg, other, to)
}

pub fn jump_if_at_least(reg: Reg, other: Reg, to: usize) -> Op {
    jump_by_registers(k::BPF_JGE, reg, other, to)
}

/// Runs `body` only if the low 32 bits of `reg` are `imm`.
pub fn when(reg: Reg, imm: i32, body: Vec<Op>) -> Vec<Op> {
    concat([vec![jump_if(k::BPF_JNE, reg, imm, 1 + body.len())], body])
}

pub fn call_helper(id: u32) -> Op {
    Op::new(k::BPF_JMP | k::BPF_CALL, 0, 0, 0, id as i32)
}

pub fn call_function(index: usize) -> Op {
    Op {
        src: k::BPF_PSEUDO_CALL as Reg,
        target: Target::Function(index),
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
    table
        .iter()
        .flat_map(row)
        .chain([set(dst, default)])
        .collect()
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
    ops.extend(snippet.into_iter().map(|op| match op.target {
        Target::Op(to) => Op {
            target: Target::Op(base + to),
            ..op
        },
        _ => op,
    }));
}
