//! The code after a function's end, which asks for a pull and returns so that the program can start over.

use std::collections::BTreeMap;

use libbpf_sys as k;

use super::callers::Access;
use super::plan::Plan;
use super::variables::{Variable, Variables};
use crate::bytecode::Bytecode;
use crate::bytecode::op::{self, Op, Opcode, R0, R1, R2, R3, R6, Reg, sk_buff};

/// Code that many of a function's ops may jump to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SlowPath {
    /// Returns, so that the program can start over.
    Unwind,
    /// Asks for as many bytes as r2 says, and unwinds.
    Want,
    WantBytes(u32),
    /// Asks for the bytes before the pointer in r2.
    WantUpToR2,
    /// The same for any register, with or without the byte at the pointer.
    WantUpTo(Reg, bool),
}

pub struct SlowPaths<'s> {
    code: &'s Bytecode,
    plan: &'s Plan,
    /// Of the function.
    index: usize,
    variables: Variables<'s>,
    pub ops: Vec<Op>,
    starts: BTreeMap<SlowPath, usize>,
}

impl<'s> SlowPaths<'s> {
    pub fn new(code: &'s Bytecode, plan: &'s Plan, index: usize, variables: Variables<'s>) -> Self {
        Self {
            code,
            plan,
            index,
            variables,
            ops: Vec::new(),
            starts: BTreeMap::new(),
        }
    }

    /// Takes an increment back in the way that it was made. The code will begin at `start`.
    fn undo(&self, index: usize, start: usize) -> Vec<Op> {
        let store = *self.code.op(self.plan.undone[index]);
        let mut ops = self.variables.read(Variable::Correction(index), R2);
        if store.opcode == Opcode::Store {
            ops.extend([
                op::load(store.size(), R3, R1, store.off),
                op::alu(k::BPF_ADD, R2, R3),
            ]);
        }
        ops.push(Op::new(store.code.into(), R1, R2, store.off, store.imm));
        let address = self.variables.read(Variable::Address(index), R1);
        let skip = Op::new(k::BPF_JMP | k::BPF_JEQ, R1, 0, 0, 0);
        let skip = skip.out_to(start + address.len() + 1 + ops.len());
        [address, vec![skip], ops].concat()
    }

    fn end(&self) -> usize {
        self.code.functions[self.index].ops.len() + self.ops.len()
    }

    /// Returns the index of its first op.
    pub fn append(&mut self, ops: Vec<Op>) -> usize {
        let start = self.end();
        self.ops.extend(ops);
        start
    }

    /// Points a jump at a slow path, which is added if it is the first to go there.
    pub fn jump(&mut self, jump: Op, to: SlowPath) -> Op {
        if !self.starts.contains_key(&to) {
            let ops = self.slow_path(to);
            let start = self.append(ops);
            self.starts.insert(to, start);
        }
        jump.out_to(self.starts[&to])
    }

    fn slow_path(&mut self, path: SlowPath) -> Vec<Op> {
        let context = self.variables.read(Variable::Context, R1);
        let (ops, next) = match path {
            SlowPath::Unwind => return self.unwind(),
            SlowPath::Want => {
                let ask = op::store(k::BPF_W, R1, sk_buff::WANTED, R2);
                ([context, vec![ask]].concat(), SlowPath::Unwind)
            }
            SlowPath::WantBytes(bytes) => (vec![op::set32(R2, bytes)], SlowPath::Want),
            SlowPath::WantUpToR2 => {
                let data = op::load(k::BPF_W, R1, R1, sk_buff::DATA);
                let offset = vec![data, op::alu(k::BPF_SUB, R2, R1)];
                ([context, offset].concat(), SlowPath::Want)
            }
            SlowPath::WantUpTo(pointer, is_strict) => {
                let one_more = op::only_if(is_strict, vec![op::alu_imm(k::BPF_ADD, R2, 1)]);
                (
                    [vec![op::mov(R2, pointer)], one_more].concat(),
                    SlowPath::WantUpToR2,
                )
            }
        };
        [ops, vec![self.jump(op::jump(0), next)]].concat()
    }

    fn unwind(&self) -> Vec<Op> {
        let mut ops = Vec::new();
        if let Access::Passed(_) = self.variables.access {
            ops.push(op::set(R2, 1));
            ops.extend(self.variables.write(Variable::IsUnwinding, R2, R1));
        }
        for index in (0..self.plan.undone.len()).filter(|_| self.index == 0) {
            ops.extend(self.undo(index, self.end() + ops.len()));
        }
        // The driver has the context in r6, and needs it there after its copy of the entry too.
        let context = op::only_if(self.index == 0, self.variables.read(Variable::Context, R6));
        [ops, context, vec![op::set(R0, 0), op::exit()]].concat()
    }
}
