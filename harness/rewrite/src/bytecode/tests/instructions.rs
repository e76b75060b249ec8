//! Every instruction that clang 19 emits with `-mcpu=v4`, and programs that apply each to the context,
//! the packet and the stack. `hookbench-net` also runs them in the kernel.

use libbpf_sys as k;

use super::op::{self, FP, Op, Opcode, R0, R1, R2, R3, R6, R7, R8, R9, sk_buff, xdp_md};
use super::{Bytecode, Family, Function};

/// A frame of this length has room for the operands and the results.
pub const FRAME_BYTES: usize = 64;
/// The 64-bit words in that frame: two operands, and then r0, r2, r3 and the stack slot afterwards.
pub const OPERANDS_AT: i16 = 16;
pub const RESULTS_AT: i16 = 32;
const SLOT: i16 = -16;

/// The destination or base is r2 and the source is r3, but a load is from r2 into r3. Calls and exits are
/// left out.
pub fn all() -> Vec<Op> {
    use k::*;
    let mut all = vec![op::set_wide(R2, -2, -3)];
    let mut add = |code, src, off, imm| all.push(Op::new(code, R2, src, off, imm));
    for (class, jump) in [(BPF_ALU, BPF_JMP32), (BPF_ALU64, BPF_JMP)] {
        let older = [
            BPF_ADD, BPF_SUB, BPF_MUL, BPF_DIV, BPF_MOD, BPF_AND, BPF_OR, BPF_XOR, BPF_LSH,
            BPF_RSH, BPF_ARSH, BPF_MOV,
        ];
        let signed = [(BPF_DIV, 1), (BPF_MOD, 1)];
        for (operation, off) in older.map(|one| (one, 0)).into_iter().chain(signed) {
            let is_shift = [BPF_LSH, BPF_RSH, BPF_ARSH].contains(&operation);
            add(class | operation | BPF_X, R3, off, 0);
            add(class | operation, 0, off, if is_shift { 7 } else { -7 });
        }
        add(class | BPF_NEG, 0, 0, 0);
        for from in [8, 16] {
            add(class | BPF_MOV | BPF_X, R3, from, 0);
        }
        let tests = [
            BPF_JEQ, BPF_JNE, BPF_JSET, BPF_JGT, BPF_JGE, BPF_JLT, BPF_JLE, BPF_JSGT, BPF_JSGE,
            BPF_JSLT, BPF_JSLE,
        ];
        for test in tests {
            add(jump | test | BPF_X, R3, 0, 0);
            add(jump | test, 0, 0, -7);
        }
        add(jump | BPF_JA, 0, 0, 0);
    }
    add(BPF_JMP | BPF_JCOND, 0, 0, 0);
    add(BPF_ALU64 | BPF_MOV | BPF_X, R3, 32, 0);
    add(BPF_ALU64 | BPF_MOV | BPF_X, R3, 1, 1);
    for bits in [16, 32, 64] {
        for order in [BPF_ALU | BPF_TO_LE, BPF_ALU | BPF_TO_BE, BPF_ALU64] {
            add(order | BPF_END, 0, 0, bits);
        }
    }
    for size in [BPF_W, BPF_DW] {
        let plain = [BPF_ADD, BPF_AND, BPF_OR, BPF_XOR];
        let fetching = plain.map(|one| one | BPF_FETCH);
        for operation in [&plain[..], &fetching, &[BPF_XCHG, BPF_CMPXCHG]].concat() {
            add(BPF_STX | BPF_ATOMIC | size, R3, 0, operation as i32);
        }
    }
    for size in [BPF_B, BPF_H, BPF_W, BPF_DW] {
        all.extend([op::load(size, R3, R2, 0), op::store(size, R2, 0, R3)]);
        all.push(Op::new(BPF_ST | BPF_MEM | size, R2, 0, 0, -7));
        if size != BPF_DW {
            all.push(Op::new(BPF_LDX | BPF_MEMSX | size, R3, R2, 0, 0));
            all.push(Op::new(BPF_LD | BPF_ABS | size, 0, 0, 0, 20));
            all.push(Op::new(BPF_LD | BPF_IND | size, 0, R3, 0, 20));
        }
    }
    for op in &mut all {
        if matches!(op.opcode, Opcode::Jump | Opcode::LongJump | Opcode::MayGoto) {
            op.dst = 0;
        }
    }
    all
}

/// What is in r2.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Subject {
    /// The first operand.
    Number,
    /// A pointer to it.
    Packet,
    Stack,
    /// The context. A load or store is at this offset.
    Context(i16),
}

pub fn is_an_access(op: &Op) -> bool {
    use Opcode::*;
    matches!(
        op.opcode,
        Load | LoadSigned | Store | StoreImmediate | Atomic(_)
    )
}

pub fn subjects(op: &Op, written_for: Family) -> Vec<Subject> {
    use sk_buff::{DATA, IFINDEX, LEN, PROTOCOL};
    let fields = match written_for {
        _ if !is_an_access(op) => &[0][..],
        Family::Xdp => &[
            xdp_md::DATA,
            xdp_md::INGRESS_IFINDEX,
            xdp_md::RX_QUEUE_INDEX,
        ],
        Family::Tc => &[DATA, IFINDEX, LEN, PROTOCOL],
    };
    let others = [Subject::Number, Subject::Packet, Subject::Stack];
    (fields.iter().map(|&at| Subject::Context(at)).chain(others)).collect()
}

/// It returns 2. Where `op` is a jump and isn't taken, it clears r0 before it shows that.
pub fn program(mut op: Op, subject: Subject, written_for: Family) -> Bytecode {
    let [data, data_end] = match written_for {
        Family::Xdp => [xdp_md::DATA, xdp_md::DATA_END],
        Family::Tc => [sk_buff::DATA, sk_buff::DATA_END],
    };
    let with_packet = |body| {
        let check = vec![
            op::load(k::BPF_W, R7, R6, data),
            op::load(k::BPF_W, R8, R6, data_end),
            op::mov(R9, R7),
            op::alu_imm(k::BPF_ADD, R9, FRAME_BYTES as i32),
            op::jump_if_reg(k::BPF_JGT, R9, R8, 0),
        ];
        op::guarded(check, body)
    };
    let mut ops = vec![
        op::load(k::BPF_DW, R2, R7, OPERANDS_AT),
        op::load(k::BPF_DW, R3, R7, OPERANDS_AT + 8),
        op::store(k::BPF_DW, FP, SLOT, R2),
        op::mov(R0, R2),
    ];
    let pointer = |base, offset: i16| {
        [
            op::mov(R2, base),
            op::alu_imm(k::BPF_ADD, R2, offset.into()),
        ]
    };
    match subject {
        Subject::Number => {}
        Subject::Packet => ops.extend(pointer(R7, OPERANDS_AT)),
        Subject::Stack => ops.extend(pointer(FP, SLOT)),
        Subject::Context(offset) => {
            ops.push(op::mov(R2, R6));
            op.off += offset;
        }
    }
    // An address differs from one run to the next, so it isn't shown.
    let mut shown = vec![R0, R2, R3];
    match op.opcode {
        Opcode::Branch(..) | Opcode::MayGoto => ops.extend([op.to(ops.len() + 2), op::set(R0, 0)]),
        Opcode::Jump | Opcode::LongJump => ops.push(op.to(ops.len() + 1)),
        Opcode::LoadLegacy { .. } => ops.extend([op, op::set(R2, 0), op::set(R3, 0)]),
        _ => ops.push(op),
    }
    if subject != Subject::Number {
        shown.retain(|&reg| reg != R2 && (reg != R0 || is_an_access(&op)));
    }
    if subject == Subject::Context(data) && is_an_access(&op) {
        shown.retain(|&reg| reg != R3);
    }
    let at = |reg| RESULTS_AT + 8 * (reg as i16 - 1).max(0);
    let mut show = Vec::from_iter(
        shown
            .iter()
            .map(|&reg| op::store(k::BPF_DW, R7, at(reg), reg)),
    );
    show.extend([
        op::load(k::BPF_DW, R1, FP, SLOT),
        op::store(k::BPF_DW, R7, RESULTS_AT + 24, R1),
    ]);
    let body = with_packet(op::concat([ops, with_packet(show)]));
    let ops = op::concat([
        vec![op::mov(R6, R1)],
        body,
        vec![op::set(R0, 2), op::exit()],
    ]);
    Bytecode {
        functions: vec![Function::new(ops)],
    }
}
