//! The instruction set that the passes know: RFC 9669, `may_goto` and `addr_space_cast`. That is all
//! that clang 19 emits with `-mcpu=v4`. Any other instruction is refused here.
//!
//! Instructions that share an opcode byte, such as `mov` and `movsx`, are distinct variants, so that no
//! pass can take one for the other.

use libbpf_sys as k;

use super::insn::Insn;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Opcode {
    Alu(Alu, Bits),
    /// `ld_imm64`, which takes two instruction slots.
    LoadWide,
    Load,
    LoadSigned,
    /// `LD_ABS` and `LD_IND`. They read the skb in r6, clobber what a call does, and return 0 from the
    /// function if the packet is too short.
    LoadLegacy {
        is_indirect: bool,
    },
    Store,
    StoreImmediate,
    Atomic(Atomic),
    Jump,
    /// `gotol`, whose offset is in the immediate.
    LongJump,
    Branch(Test, Bits),
    /// It reads no register, and jumps once the kernel's budget for loops is spent.
    MayGoto,
    Call,
    Exit,
}

/// How much of its registers an instruction uses. A 32-bit result clears the high half.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Bits {
    B32 = 32,
    B64 = 64,
}

/// A number in a variant is how many low bits of the operand count.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Alu {
    Add,
    Sub,
    Mul,
    Div,
    SignedDiv,
    Mod,
    SignedMod,
    And,
    Or,
    Xor,
    Lsh,
    Rsh,
    Arsh,
    Neg,
    Mov,
    MovSigned(u32),
    /// `addr_space_cast`, between an arena's user address and its kernel address.
    Cast,
    /// `bswap`, or a conversion to big-endian.
    Swap(u32),
    /// A conversion to little-endian.
    Truncate(u32),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Atomic {
    Add,
    /// AND, OR or XOR.
    Bitwise,
    /// Any of those, or an exchange, that leaves the old value in the source register.
    Fetch,
    /// It compares with r0, and leaves the old value there.
    CompareExchange,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Test {
    Eq,
    Ne,
    Set,
    Gt,
    Ge,
    Lt,
    Le,
    SignedGt,
    SignedGe,
    SignedLt,
    SignedLe,
}

impl Alu {
    /// Whether the result doesn't depend on what the destination held.
    pub fn is_a_move(self) -> bool {
        matches!(self, Self::Mov | Self::MovSigned(_) | Self::Cast)
    }

    pub fn is_unary(self) -> bool {
        matches!(self, Self::Neg | Self::Swap(_) | Self::Truncate(_))
    }
}

impl Opcode {
    /// The error names the instruction. Reserved fields that select no other instruction are left to
    /// the verifier.
    pub fn of(insn: Insn) -> Result<Self, String> {
        let code = u32::from(insn.code);
        let known = match code & 0x07 {
            k::BPF_ALU => alu(insn, Bits::B32),
            k::BPF_ALU64 => alu(insn, Bits::B64),
            k::BPF_JMP32 => jump(insn, Bits::B32),
            k::BPF_JMP => jump(insn, Bits::B64),
            _ => memory(insn),
        };
        known.ok_or_else(|| name_of_unknown(insn))
    }
}

fn alu(insn: Insn, bits: Bits) -> Option<Opcode> {
    let code = u32::from(insn.code);
    let (has_source, is_64_bit) = (code & k::BPF_X != 0, bits == Bits::B64);
    let alu = match (code & 0xf0, insn.off) {
        (k::BPF_ADD, 0) => Alu::Add,
        (k::BPF_SUB, 0) => Alu::Sub,
        (k::BPF_MUL, 0) => Alu::Mul,
        (k::BPF_DIV, 0) => Alu::Div,
        (k::BPF_DIV, 1) => Alu::SignedDiv,
        (k::BPF_MOD, 0) => Alu::Mod,
        (k::BPF_MOD, 1) => Alu::SignedMod,
        (k::BPF_AND, 0) => Alu::And,
        (k::BPF_OR, 0) => Alu::Or,
        (k::BPF_XOR, 0) => Alu::Xor,
        (k::BPF_LSH, 0) => Alu::Lsh,
        (k::BPF_RSH, 0) => Alu::Rsh,
        (k::BPF_ARSH, 0) => Alu::Arsh,
        (k::BPF_NEG, 0) if !has_source => Alu::Neg,
        (k::BPF_MOV, 0) => Alu::Mov,
        (k::BPF_MOV, 1) if has_source && is_64_bit => Alu::Cast,
        (k::BPF_MOV, from @ (8 | 16 | 32)) if has_source && from < bits as i16 => {
            Alu::MovSigned(from as u32)
        }
        // Here the class and the source bit give the byte order, and any form can have 64 bits.
        (k::BPF_END, 0) if matches!(insn.imm, 16 | 32 | 64) => {
            let alu = match (is_64_bit, has_source) {
                (false, false) => Alu::Truncate(insn.imm as u32),
                (false, true) | (true, false) => Alu::Swap(insn.imm as u32),
                (true, true) => return None,
            };
            return Some(Opcode::Alu(alu, Bits::B64));
        }
        _ => return None,
    };
    Some(Opcode::Alu(alu, bits))
}

fn jump(insn: Insn, bits: Bits) -> Option<Opcode> {
    let (code, pseudo) = (u32::from(insn.code), u32::from(insn.regs >> 4));
    let test = match code & 0xf0 {
        k::BPF_JEQ => Test::Eq,
        k::BPF_JNE => Test::Ne,
        k::BPF_JSET => Test::Set,
        k::BPF_JGT => Test::Gt,
        k::BPF_JGE => Test::Ge,
        k::BPF_JLT => Test::Lt,
        k::BPF_JLE => Test::Le,
        k::BPF_JSGT => Test::SignedGt,
        k::BPF_JSGE => Test::SignedGe,
        k::BPF_JSLT => Test::SignedLt,
        k::BPF_JSLE => Test::SignedLe,
        _ => {
            return match (code & 0xf8, bits, pseudo) {
                (k::BPF_JA, Bits::B64, 0) => Some(Opcode::Jump),
                (k::BPF_JA, Bits::B32, 0) => Some(Opcode::LongJump),
                (k::BPF_JCOND, Bits::B64, k::BPF_MAY_GOTO) => Some(Opcode::MayGoto),
                (k::BPF_CALL, Bits::B64, ..=k::BPF_PSEUDO_KFUNC_CALL) => Some(Opcode::Call),
                (k::BPF_EXIT, Bits::B64, 0) => Some(Opcode::Exit),
                _ => None,
            };
        }
    };
    Some(Opcode::Branch(test, bits))
}

fn memory(insn: Insn) -> Option<Opcode> {
    let (code, pseudo) = (u32::from(insn.code), u32::from(insn.regs >> 4));
    let (size, is_64_bit) = (code & 0x18, code & 0x18 == k::BPF_DW);
    Some(match (code & 0x07, code & 0xe0) {
        (k::BPF_LD, k::BPF_IMM) if is_64_bit && pseudo <= k::BPF_PSEUDO_MAP_IDX_VALUE => {
            Opcode::LoadWide
        }
        (k::BPF_LD, mode @ (k::BPF_ABS | k::BPF_IND)) if !is_64_bit => Opcode::LoadLegacy {
            is_indirect: mode == k::BPF_IND,
        },
        (k::BPF_LDX, k::BPF_MEM) => Opcode::Load,
        (k::BPF_LDX, k::BPF_MEMSX) if !is_64_bit => Opcode::LoadSigned,
        (k::BPF_ST, k::BPF_MEM) => Opcode::StoreImmediate,
        (k::BPF_STX, k::BPF_MEM) => Opcode::Store,
        (k::BPF_STX, k::BPF_ATOMIC) if is_64_bit || size == k::BPF_W => {
            Opcode::Atomic(atomic(insn.imm as u32)?)
        }
        _ => return None,
    })
}

fn atomic(operation: u32) -> Option<Atomic> {
    Some(match operation {
        k::BPF_ADD => Atomic::Add,
        k::BPF_AND | k::BPF_OR | k::BPF_XOR => Atomic::Bitwise,
        k::BPF_XCHG => Atomic::Fetch,
        k::BPF_CMPXCHG => Atomic::CompareExchange,
        _ if operation & k::BPF_FETCH != 0 => {
            atomic(operation ^ k::BPF_FETCH).and(Some(Atomic::Fetch))?
        }
        _ => return None,
    })
}

fn name_of_unknown(insn: Insn) -> String {
    let Insn { regs, off, imm, .. } = insn;
    let (code, src) = (u32::from(insn.code), regs >> 4);
    let is_atomic = code & !0x18 == k::BPF_STX | k::BPF_ATOMIC;
    match imm as u32 {
        k::BPF_LOAD_ACQ if is_atomic => "a load-acquire".into(),
        k::BPF_STORE_REL if is_atomic => "a store-release".into(),
        _ if code == k::BPF_JMP | k::BPF_JA | k::BPF_X => "an indirect jump (gotox)".into(),
        _ if code == k::BPF_JMP | k::BPF_CALL | k::BPF_X => "an indirect call (callx)".into(),
        _ => format!("opcode {code:#04x} with src_reg {src}, offset {off} and imm {imm}"),
    }
}
