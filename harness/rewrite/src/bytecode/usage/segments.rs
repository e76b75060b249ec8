//! The abstract domain for GRO and for the IPv4 shortcut: constant propagation from known header
//! bytes, and taint tracking of the bits that may differ between merged segments.

use libbpf_sys as k;

use crate::bytecode::dataflow::{CONTEXT, Domain, Registers};
use crate::bytecode::op::{Op, xdp_md};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Byte {
    Is(u8),
    /// Unknown. These bits of it may differ between segments.
    Varies(u8),
}

impl Byte {
    pub const SAME: Self = Self::Varies(0);
    pub const ANY: Self = Self::Varies(0xff);
}

/// A frame's first bytes. Any later one may vary.
#[derive(Debug, Clone, Default)]
pub struct Headers {
    pub bytes: Vec<Byte>,
    /// No segment is shorter.
    pub shortest: usize,
}

impl Headers {
    /// The two MAC addresses.
    pub fn addresses() -> Self {
        let bytes = vec![Byte::SAME; hookbench_record::packets::ETHER_TYPE_AT];
        Self { bytes, shortest: 0 }
    }

    pub fn and_type(&self, ether_type: u16) -> Self {
        self.and(&ether_type.to_be_bytes().map(Byte::Is))
    }

    pub fn and(&self, more: &[Byte]) -> Self {
        let bytes = [&self.bytes, more].concat();
        Self { bytes, ..*self }
    }

    pub fn is_same_in_all(&self, start: i64, length: u64) -> bool {
        let is_same = |byte: &Byte| matches!(byte, Byte::Is(_) | Byte::Varies(0));
        self.part(start, length)
            .is_some_and(|part| part.iter().all(is_same))
    }

    fn part(&self, start: i64, length: u64) -> Option<&[Byte]> {
        let from_start = self.bytes.get(usize::try_from(start).ok()?..)?;
        from_start.get(..usize::try_from(length).ok()?)
    }

    fn load(&self, start: i64, width: i16) -> Taint {
        let Some(part) = self.part(start, width as u64) else {
            return Taint::VARYING;
        };
        let (mut value, mut varying) = (Some(0), 0);
        for byte in part.iter().rev() {
            (value, varying) = match *byte {
                Byte::Is(byte) => (value.map(|high| high << 8 | u64::from(byte)), varying << 8),
                Byte::Varies(bits) => (None, varying << 8 | u64::from(bits)),
            };
        }
        value.map_or(Taint::Varies(varying), Taint::Number)
    }
}

/// What a register holds. Anything untracked, such as a narrow stack slot, counts as the same in
/// all segments. So an analysis must check that no varying value is ever stored.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Taint {
    Unset,
    Number(u64),
    /// A number, or a pointer to something other than the packet, in which these bits may vary.
    Varies(u64),
    /// A pointer at this offset from `data`. Without an offset, it may also be any invariant value.
    Packet(Option<i64>),
    /// `data_end`.
    End,
}
use Taint::*;

impl Taint {
    const SAME: Self = Varies(0);
    const VARYING: Self = Varies(u64::MAX);

    /// Whether it is a number, or a pointer to something other than the packet, that doesn't vary.
    pub fn is_invariant(self) -> bool {
        matches!(self, Unset | Number(_) | Varies(0))
    }

    fn varying_bits(self) -> u64 {
        match self {
            Unset | Number(_) => 0,
            Varies(bits) => bits,
            Packet(_) | End => u64::MAX,
        }
    }

    /// The second operand of an ALU op or a jump.
    pub fn operand(op: &Op, regs: &Registers<Self>) -> Self {
        if op.reads_source() {
            return regs[op.src].detail;
        }
        op.immediate()
            .map_or(Self::SAME, |value| Number(i64::from(value) as u64))
    }

    fn loaded(op: &Op, regs: &Registers<Self>, headers: &Headers) -> Self {
        let base = regs[op.base().unwrap_or(op.src)];
        let is_plain_load = op.class() == k::BPF_LDX && op.mode() == k::BPF_MEM;
        let field = op.offset().filter(|_| base.value == CONTEXT);
        match (base.detail, op.offset()) {
            _ if field == Some(xdp_md::DATA) => Packet(Some(0)),
            _ if field == Some(xdp_md::DATA_END) => End,
            _ if matches!(
                field,
                Some(xdp_md::INGRESS_IFINDEX | xdp_md::RX_QUEUE_INDEX)
            ) =>
            {
                Self::SAME
            }
            _ if base.value.may_be_context() => Self::VARYING,
            (Packet(Some(at)), Some(offset)) => {
                match headers.load(at.saturating_add(offset.into()), op.width()) {
                    loaded if is_plain_load => loaded,
                    loaded if loaded.is_invariant() => Self::SAME,
                    _ => Self::VARYING,
                }
            }
            (pointer, _) if pointer.is_invariant() => Self::SAME,
            _ => Self::VARYING,
        }
    }

    fn calculated(op: &Op, own: Self, operand: Self) -> Self {
        let is_wide = op.class() == k::BPF_ALU64;
        let moved = |at: Option<i64>, by: Self, sign: i64| match by {
            Number(by) => Packet(at.and_then(|at| at.checked_add((by as i64).checked_mul(sign)?))),
            // The operands may be the other way round, with `by` as the pointer.
            Varies(0) | Packet(None) => Packet(None),
            _ => Self::VARYING,
        };
        let is_move = op.operation() == k::BPF_MOV;
        let own = if is_move { Number(0) } else { own };
        match (op.operation(), own, operand) {
            _ if op.is_copy() => operand,
            (k::BPF_SUB, Packet(Some(a)), Packet(Some(b))) if is_wide => {
                Number(a.wrapping_sub(b) as u64)
            }
            (k::BPF_ADD, Packet(at), by) | (k::BPF_ADD, by, Packet(at)) if is_wide => {
                moved(at, by, 1)
            }
            (k::BPF_SUB, Packet(at), by) if is_wide => moved(at, by, -1),
            (_, Number(a), Number(b)) => evaluate(op, a, b).map_or(Self::SAME, Number),
            _ => Varies(spread(op, own, operand)),
        }
    }
}

/// `None` for an operation that header parsers don't use.
fn evaluate(op: &Op, a: u64, b: u64) -> Option<u64> {
    if op.operation() == k::BPF_END {
        // In the 32-bit class, only the conversion to big-endian swaps.
        let swaps = op.class() == k::BPF_ALU64 || op.has_register_source();
        let unused = 64_u32.checked_sub(op.imm as u32)?;
        let high = a.checked_shl(unused)?;
        let unswapped = high >> unused;
        return Some(if swaps { high.swap_bytes() } else { unswapped });
    }
    let bits = if op.class() == k::BPF_ALU64 { 64 } else { 32 };
    let cut = |value: u64| value & u64::MAX >> (64 - bits);
    let (a, b) = (cut(a), cut(b));
    // An offset makes a move or a division signed.
    Some(cut(match (op.off == 0).then(|| op.operation())? {
        k::BPF_MOV => b,
        k::BPF_ADD => a.wrapping_add(b),
        k::BPF_SUB => a.wrapping_sub(b),
        k::BPF_MUL => a.wrapping_mul(b),
        k::BPF_AND => a & b,
        k::BPF_OR => a | b,
        k::BPF_XOR => a ^ b,
        k::BPF_LSH => a << (b % bits),
        k::BPF_RSH => a >> (b % bits),
        _ => return None,
    }))
}

/// The bits of an ALU op's result that may vary.
fn spread(op: &Op, own: Taint, operand: Taint) -> u64 {
    let [a, b] = [own, operand].map(Taint::varying_bits);
    let by_bits = match (op.operation(), own, operand) {
        _ if a | b == 0 => Some(0),
        (k::BPF_AND | k::BPF_LSH | k::BPF_RSH, _, Number(fixed)) => evaluate(op, a, fixed),
        (k::BPF_AND, Number(fixed), _) => evaluate(op, fixed, b),
        (k::BPF_MOV | k::BPF_END, ..) => evaluate(op, a, b),
        (k::BPF_AND | k::BPF_OR | k::BPF_XOR, ..) => Some(a | b),
        _ => None,
    };
    by_bits.unwrap_or(u64::MAX)
}

/// Whether a conditional jump is taken with these two numbers.
fn compare(jump: &Op, a: u64, b: u64) -> Option<bool> {
    let unused = if jump.class() == k::BPF_JMP32 { 32 } else { 0 };
    let (a, b) = (a << unused, b << unused);
    let (signed_a, signed_b) = (a as i64, b as i64);
    Some(match jump.operation() {
        k::BPF_JEQ => a == b,
        k::BPF_JNE => a != b,
        k::BPF_JSET => a & b != 0,
        k::BPF_JGT => a > b,
        k::BPF_JGE => a >= b,
        k::BPF_JLT => a < b,
        k::BPF_JLE => a <= b,
        k::BPF_JSGT => signed_a > signed_b,
        k::BPF_JSGE => signed_a >= signed_b,
        k::BPF_JSLT => signed_a < signed_b,
        k::BPF_JSLE => signed_a <= signed_b,
        _ => return None,
    })
}

impl Domain for Taint {
    type Assumptions = Headers;

    const UNSET: Self = Unset;
    const UNKNOWN: Self = Self::SAME;

    fn join(self, other: Self) -> Self {
        match (self, other) {
            (Unset, known) | (known, Unset) => known,
            _ if self == other => self,
            (Packet(_), Packet(_)) => Packet(None),
            (Packet(_), plain) | (plain, Packet(_)) if plain.is_invariant() => Packet(None),
            _ => Varies(self.varying_bits() | other.varying_bits()),
        }
    }

    fn result(op: &Op, regs: &Registers<Self>, headers: &Headers) -> Self {
        if op.base().is_some() {
            Self::loaded(op, regs, headers)
        } else if op.is_arithmetic() {
            let own = regs[op.dst].detail;
            Self::calculated(op, own, Self::operand(op, regs))
        } else {
            op.wide_constant()
                .map_or(Self::SAME, |value| Number(value as u64))
        }
    }

    fn is_taken(jump: &Op, regs: &Registers<Self>, headers: &Headers) -> Option<bool> {
        let sides = [regs[jump.dst].detail, Self::operand(jump, regs)];
        if let [Number(a), Number(b)] = sides {
            return compare(jump, a, b);
        }
        // A pointer within the shortest segment compares the same with its end as with any later
        // end.
        let shortest = headers.shortest as u64;
        let with_end_at = |end: u64| {
            let [a, b] = sides.map(|side| match side {
                Packet(Some(at)) => u64::try_from(at).ok().filter(|&at| at <= shortest),
                End => Some(end),
                _ => None,
            });
            compare(jump, a?, b?).filter(|_| jump.class() == k::BPF_JMP)
        };
        let is_an_order = ![k::BPF_JSET, 0].contains(&jump.operation());
        with_end_at(shortest)
            .filter(|&taken| is_an_order && with_end_at(shortest + 1) == Some(taken))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPERATIONS: [u32; 10] = [
        k::BPF_MOV,
        k::BPF_ADD,
        k::BPF_SUB,
        k::BPF_MUL,
        k::BPF_AND,
        k::BPF_OR,
        k::BPF_XOR,
        k::BPF_LSH,
        k::BPF_RSH,
        k::BPF_END,
    ];

    /// What is known of a register, and its value in each of two segments.
    fn register(rng: &mut fastrand::Rng) -> (Taint, [u64; 2]) {
        let mut bits = || (rng.u64(..256) << rng.u32(..57)) | (rng.u64(..64) * rng.u64(..2));
        let (value, varying, flipped) = (bits(), bits(), bits());
        match rng.u8(..3) {
            0 => (Number(value), [value; 2]),
            1 => (Taint::SAME, [value; 2]),
            _ => (Varies(varying), [value, value ^ varying & !flipped]),
        }
    }

    #[test]
    fn a_result_differs_only_in_the_bits_that_are_said_to_vary() {
        let mut rng = fastrand::Rng::with_seed(33);
        let mut narrow = 0;
        for _ in 0..50_000 {
            let class = [k::BPF_ALU, k::BPF_ALU64][rng.usize(..2)];
            let op = Op {
                code: (class | k::BPF_X | OPERATIONS[rng.usize(..OPERATIONS.len())]) as u8,
                imm: 16 << rng.u8(..3),
                ..Op::default()
            };
            let [(own, a), (operand, b)] = [(); 2].map(|()| register(&mut rng));
            let [first, second] = [0, 1].map(|at| evaluate(&op, a[at], b[at]).unwrap());
            let known = Taint::calculated(&op, own, operand);
            let unforeseen = (first ^ second) & !known.varying_bits();
            assert_eq!(unforeseen, 0, "{op:?} of {own:?} and {operand:?}");
            narrow += u32::from(first != second && known != Taint::VARYING);
        }
        assert!(narrow > 1000, "{narrow}");
    }
}
