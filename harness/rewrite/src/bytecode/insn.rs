//! One instruction (RFC 9669), in the kernel's encoding and decoded.

use bytemuck::{Pod, Zeroable};
use libbpf_sys as k;

use super::opcode::{Alu, Atomic, Bits, Opcode};

pub type Reg = usize;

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
pub struct LineInfo {
    pub file: u32,
    pub text: u32,
    pub line_col: u32,
}

impl LineInfo {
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
    pub line: Option<LineInfo>,
}

impl Refusal {
    pub(super) fn new(reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self { reason, line: None }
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
    /// In the snippet of an edit: an op of the function that is being edited.
    Outside(usize),
    Function(usize),
}

/// A decoded instruction. An `ld_imm64` is one op.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Op {
    pub opcode: Opcode,
    /// The opcode byte, for encoding it again.
    pub(super) code: u8,
    pub dst: Reg,
    pub src: Reg,
    pub off: i16,
    pub imm: i32,
    /// The second half of a 64-bit immediate.
    pub imm_high: i32,
    pub target: BranchTarget,
    pub line: Option<LineInfo>,
    pub relocation: Option<Relocation>,
}

impl Op {
    /// An `ld_imm64` lacks its second half, and a jump its target.
    pub(super) fn decode(insn: Insn, line: Option<LineInfo>) -> Result<Self, Refusal> {
        let refuse = |reason| Refusal { reason, line };
        let unknown = |name| refuse(format!("it uses {name}, which hookbench doesn't know"));
        let opcode = Opcode::of(insn).map_err(unknown)?;
        let [dst, src] = [insn.regs & 0xf, insn.regs >> 4].map(Reg::from);
        if dst.max(src) > super::op::FP {
            return Err(refuse("an instruction names an unknown register".into()));
        }
        Ok(Self {
            opcode,
            code: insn.code,
            dst,
            src,
            off: insn.off,
            imm: insn.imm,
            imm_high: 0,
            target: BranchTarget::None,
            line,
            relocation: None,
        })
    }

    /// One of our own instructions.
    pub fn new(code: u32, dst: Reg, src: Reg, off: i16, imm: i32) -> Self {
        let (code, regs) = (code as u8, (src << 4 | dst) as u8);
        let insn = Insn {
            code,
            regs,
            off,
            imm,
        };
        Self::decode(insn, None).expect("we emit only known instructions")
    }

    /// Makes it jump to this index.
    pub fn to(self, index: usize) -> Self {
        let target = BranchTarget::Op(index);
        Self { target, ..self }
    }

    /// Makes it jump out of its snippet, to this index in the function that is being edited.
    pub(super) fn out_to(self, index: usize) -> Self {
        let target = BranchTarget::Outside(index);
        Self { target, ..self }
    }

    /// Itself, for the snippet that replaces it.
    pub(super) fn kept(self) -> Self {
        self.jump_target().map_or(self, |to| self.out_to(to))
    }

    /// The reverse, once its snippet has become part of that function.
    pub(super) fn resolved(self) -> Self {
        match self.target {
            BranchTarget::Outside(to) => self.to(to),
            _ => self,
        }
    }

    pub(super) fn jump_target(&self) -> Option<usize> {
        match self.target {
            BranchTarget::Op(to) => Some(to),
            _ => None,
        }
    }

    /// Its line info, if that names a line.
    pub(super) fn source_line(&self) -> Option<LineInfo> {
        self.line.filter(|line| line.number().is_some())
    }

    pub(super) fn with_line(self, line: Option<LineInfo>) -> Self {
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

    /// The size modifier of a load or store.
    pub(super) fn size(&self) -> u32 {
        u32::from(self.code & 0x18)
    }

    /// The same, in bytes.
    pub(super) fn width(&self) -> i16 {
        match self.size() {
            k::BPF_B => 1,
            k::BPF_H => 2,
            k::BPF_W => 4,
            _ => 8,
        }
    }

    /// The base register of a load or store.
    pub(super) fn base(&self) -> Option<Reg> {
        use Opcode::*;
        match self.opcode {
            Load | LoadSigned => Some(self.src),
            Store | StoreImmediate | Atomic(_) => Some(self.dst),
            Alu(..) | LoadWide | LoadLegacy { .. } => None,
            Jump | LongJump | Branch(..) | MayGoto | Call | Exit => None,
        }
    }

    pub(super) fn is_load(&self) -> bool {
        matches!(self.opcode, Opcode::Load | Opcode::LoadSigned)
    }

    pub(super) fn is_store(&self) -> bool {
        self.base().is_some() && !self.is_load()
    }

    /// The register that it writes to memory, or combines with what is there.
    pub(super) fn stored(&self) -> Option<Reg> {
        matches!(self.opcode, Opcode::Store | Opcode::Atomic(_)).then_some(self.src)
    }

    /// Whether it stores all of a register, unchanged, at a known offset from its base.
    pub(super) fn stores_whole_register(&self) -> bool {
        self.opcode == Opcode::Store && self.width() == 8 && self.offset().is_some()
    }

    /// The register that receives its result.
    pub(super) fn destination(&self) -> Option<Reg> {
        match self.opcode {
            Opcode::Alu(..) | Opcode::LoadWide | Opcode::Load | Opcode::LoadSigned => {
                Some(self.dst)
            }
            Opcode::Atomic(Atomic::Fetch) => Some(self.src),
            Opcode::Atomic(Atomic::CompareExchange) | Opcode::LoadLegacy { .. } | Opcode::Call => {
                Some(0)
            }
            Opcode::Atomic(Atomic::Add | Atomic::Bitwise)
            | Opcode::Store
            | Opcode::StoreImmediate => None,
            Opcode::Jump
            | Opcode::LongJump
            | Opcode::Branch(..)
            | Opcode::MayGoto
            | Opcode::Exit => None,
        }
    }

    /// Whether it also clobbers r1 to r5.
    pub(super) fn clobbers_arguments(&self) -> bool {
        matches!(self.opcode, Opcode::Call | Opcode::LoadLegacy { .. })
    }

    /// The registers that it reads. A call's arguments and an exit's r0 aren't among them.
    pub(super) fn operands(&self) -> impl Iterator<Item = Reg> + use<> {
        let (dst, src) = (Some(self.dst), Some(self.src));
        let source = src.filter(|_| self.reads_source());
        let all = match self.opcode {
            Opcode::Alu(alu, _) => [dst.filter(|_| !alu.is_a_move()), source, None],
            Opcode::Branch(..) => [dst, source, None],
            Opcode::Load | Opcode::LoadSigned => [src, None, None],
            Opcode::LoadLegacy { is_indirect } => [Some(6), src.filter(|_| is_indirect), None],
            Opcode::StoreImmediate => [dst, None, None],
            Opcode::Atomic(Atomic::CompareExchange) => [dst, src, Some(0)],
            Opcode::Store | Opcode::Atomic(Atomic::Add | Atomic::Bitwise | Atomic::Fetch) => {
                [dst, src, None]
            }
            Opcode::LoadWide | Opcode::Jump | Opcode::LongJump | Opcode::MayGoto => [None; 3],
            Opcode::Call | Opcode::Exit => [None; 3],
        };
        all.into_iter().flatten()
    }

    /// The function that it calls.
    pub(super) fn callee(&self) -> Option<usize> {
        match self.target {
            BranchTarget::Function(callee) if self.is_call() => Some(callee),
            _ => None,
        }
    }

    pub(super) fn alu(&self) -> Option<Alu> {
        let Opcode::Alu(alu, _) = self.opcode else {
            return None;
        };
        Some(alu)
    }

    /// A move of all 64 bits from one register to another.
    pub(super) fn is_copy(&self) -> bool {
        self.opcode == Opcode::Alu(Alu::Mov, Bits::B64) && self.reads_source()
    }

    /// Whether it is an ALU op or a comparison whose second operand is a register.
    pub(super) fn reads_source(&self) -> bool {
        let is_binary = self.is_comparison() || self.alu().is_some_and(|alu| !alu.is_unary());
        is_binary && u32::from(self.code) & k::BPF_X != 0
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

    pub(crate) fn is_wide(&self) -> bool {
        self.opcode == Opcode::LoadWide
    }

    pub(super) fn is_exit(&self) -> bool {
        self.opcode == Opcode::Exit
    }

    pub(crate) fn is_call(&self) -> bool {
        self.opcode == Opcode::Call
    }

    pub(crate) fn is_jump(&self) -> bool {
        use Opcode::*;
        matches!(self.opcode, Jump | LongJump | Branch(..) | MayGoto)
    }

    pub(super) fn falls_through(&self) -> bool {
        !matches!(self.opcode, Opcode::Exit | Opcode::Jump | Opcode::LongJump)
    }

    /// Whether its function may return here, though this is no exit.
    pub(super) fn may_return(&self) -> bool {
        matches!(self.opcode, Opcode::LoadLegacy { .. })
            || self.helper() == Some(k::BPF_FUNC_tail_call)
    }

    pub(super) fn is_long_jump(&self) -> bool {
        self.opcode == Opcode::LongJump
    }

    /// A conditional jump other than `may_goto`.
    pub(super) fn is_comparison(&self) -> bool {
        matches!(self.opcode, Opcode::Branch(..))
    }

    pub fn helper(&self) -> Option<u32> {
        (self.is_call() && self.src == 0).then_some(self.imm as u32)
    }

    pub fn is_kfunc_call(&self) -> bool {
        self.is_call() && self.pseudo() == k::BPF_PSEUDO_KFUNC_CALL
    }
}
