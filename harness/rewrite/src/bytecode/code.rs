//! A program as functions of ops, to and from the kernel's flat form.

use std::collections::{BTreeMap, BTreeSet};

use bytemuck::{Pod, Zeroable};
use libbpf_sys as k;

use super::Refusal;
use super::op::{self, FP, Line, Op, Target};

/// The verifier's own limit.
const MAX_INSNS: usize = 1_000_000;

/// `struct bpf_insn` on a little-endian machine.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Pod, Zeroable)]
pub struct Insn {
    pub code: u8,
    pub regs: u8,
    pub off: i16,
    pub imm: i32,
}

/// What `BPF_PROG_LOAD` takes. Both maps are keyed by instruction offset.
#[derive(Debug, Default, PartialEq)]
pub struct Encoded {
    pub insns: Vec<Insn>,
    /// Each function's BTF type, where it has one.
    pub functions: BTreeMap<usize, Option<u32>>,
    pub lines: BTreeMap<usize, Line>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Function {
    pub btf_type: Option<u32>,
    pub ops: Vec<Op>,
}

/// The entry function comes first.
#[derive(Debug, Clone, PartialEq)]
pub struct Code {
    pub functions: Vec<Function>,
}

/// A change to one op. Jumps to that op land on the change's first instruction.
pub enum Edit {
    Keep,
    Before(Vec<Op>),
    Replace(Vec<Op>),
}

impl Function {
    pub fn new(ops: Vec<Op>) -> Self {
        Self {
            btf_type: None,
            ops,
        }
    }

    pub fn calls_helper(&self, id: u32) -> bool {
        self.ops.iter().any(|op| op.helper() == Some(id))
    }

    /// Applies `edit` to every op and mends the jumps around the changes.
    pub fn edit(
        &self,
        mut edit: impl FnMut(usize, &Op) -> Result<Edit, Refusal>,
    ) -> Result<Self, Refusal> {
        let mut ops = Vec::new();
        let mut moved_to = Vec::new();
        let mut kept = Vec::new();
        for (index, original) in self.ops.iter().enumerate() {
            moved_to.push(ops.len());
            let (snippet, keep) = match edit(index, original)? {
                Edit::Keep => (Vec::new(), true),
                Edit::Before(snippet) => (snippet, true),
                Edit::Replace(snippet) => (snippet, false),
            };
            let line = original.line;
            op::append(
                &mut ops,
                snippet.into_iter().map(|op| Op { line, ..op }).collect(),
            );
            if keep {
                kept.push(ops.len());
                ops.push(*original);
            }
        }
        for index in kept {
            if let Target::Op(to) = &mut ops[index].target {
                *to = moved_to[*to];
            }
        }
        Ok(Self {
            btf_type: self.btf_type,
            ops,
        })
    }

    /// The body as a snippet that falls off its end with the result in r0.
    pub fn inlined(&self) -> Vec<Op> {
        let last_is_exit = self.ops.last().is_some_and(Op::is_exit);
        let body = &self.ops[..self.ops.len() - usize::from(last_is_exit)];
        let leave = |op: &Op| Op {
            line: op.line,
            ..op::jump(body.len())
        };
        body.iter()
            .map(|op| if op.is_exit() { leave(op) } else { *op })
            .collect()
    }

    /// A copy to put in another object, whose BTF knows nothing of this one's.
    pub fn detached(&self) -> Self {
        Self::new(self.ops.iter().map(|&op| Op { line: None, ..op }).collect())
    }

    /// Takes the ops from `start` on out. No jump may lead from them to an earlier one.
    pub fn split_off(&mut self, start: usize) -> Self {
        let mut ops = self.ops.split_off(start);
        for op in &mut ops {
            if let Target::Op(to) = &mut op.target {
                *to -= start;
            }
        }
        Self::new(ops)
    }

    /// For each op, whether a path leads there from `start`. `may_go` is asked about each way out of
    /// a jump, and told whether that is the taken one.
    pub fn reachable(&self, start: usize, may_go: impl Fn(&Op, bool) -> bool) -> Vec<bool> {
        let mut is_seen = vec![false; self.ops.len()];
        let mut pending = vec![start];
        while let Some(at) = pending.pop() {
            if at >= self.ops.len() || std::mem::replace(&mut is_seen[at], true) {
                continue;
            }
            let op = &self.ops[at];
            if op.falls_through() && (!op.is_jump() || may_go(op, false)) {
                pending.push(at + 1);
            }
            if let Target::Op(target) = op.target
                && may_go(op, true)
            {
                pending.push(target);
            }
        }
        is_seen
    }

    /// Each op's offset in instructions, and then that of the function's end.
    pub(super) fn offsets(&self, start: usize) -> Vec<usize> {
        let ends = self.ops.iter().scan(start, |next, op| {
            *next += 1 + usize::from(op.is_wide());
            Some(*next)
        });
        [start].into_iter().chain(ends).collect()
    }

    /// Where the basic blocks begin.
    pub fn leaders(&self) -> BTreeSet<usize> {
        let mut leaders = BTreeSet::from([0]);
        for (index, op) in self.ops.iter().enumerate() {
            if let Target::Op(to) = op.target {
                leaders.extend([to, index + 1]);
            }
        }
        leaders.retain(|&index| index < self.ops.len());
        leaders
    }
}

impl Code {
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.functions.iter().flat_map(|function| &function.ops)
    }

    pub fn calls_helper(&self, id: u32) -> bool {
        self.functions
            .iter()
            .any(|function| function.calls_helper(id))
    }

    pub fn uses_map(&self, fd: i32) -> bool {
        self.ops()
            .any(|op| op.is_wide() && u32::from(op.src) == k::BPF_PSEUDO_MAP_FD && op.imm == fd)
    }

    pub fn decode(encoded: &Encoded) -> Result<Self, Refusal> {
        let flat = split(encoded)?;
        let mut starts: BTreeSet<usize> = encoded.functions.keys().copied().collect();
        starts.insert(0);
        let calls = flat.iter().filter(|(_, op)| refers_to_function(op));
        starts.extend(calls.map(|(at, op)| destination(*at, op)));
        let position = |at: usize| {
            let found = flat.binary_search_by_key(&at, |(at, _)| *at);
            found.map_err(|_| Refusal::new("a jump or call leads to no instruction"))
        };
        let starts: Vec<usize> = starts.into_iter().map(position).collect::<Result<_, _>>()?;

        let mut functions = Vec::new();
        for (index, &start) in starts.iter().enumerate() {
            let end = starts.get(index + 1).copied().unwrap_or(flat.len());
            let mut ops = Vec::new();
            for &(at, mut op) in &flat[start..end] {
                if refers_to_function(&op) {
                    let to = position(destination(at, &op))?;
                    op.target = Target::Function(starts.partition_point(|&start| start < to));
                } else if op.is_jump() {
                    let to = position(destination(at, &op))?;
                    if !(start..end).contains(&to) {
                        return Err(Refusal::at(&op, "a jump leaves its function"));
                    }
                    op.target = Target::Op(to - start);
                }
                ops.push(op);
            }
            if ops.last().is_none_or(Op::falls_through) {
                return Err(Refusal::new("a function runs off its end"));
            }
            let btf_type = encoded.functions.get(&flat[start].0).copied().flatten();
            functions.push(Function { btf_type, ops });
        }
        Ok(Self { functions })
    }

    pub fn encode(&self) -> Result<Encoded, Refusal> {
        let mut offsets: Vec<Vec<usize>> = Vec::new();
        for function in &self.functions {
            let start = offsets.last().and_then(|before| before.last());
            offsets.push(function.offsets(start.copied().unwrap_or(0)));
        }

        let mut out = Encoded::default();
        for (function, own) in self.functions.iter().zip(&offsets) {
            out.functions.insert(own[0], function.btf_type);
            let mut previous = None;
            for (op, &at) in function.ops.iter().zip(own) {
                // The kernel wants a line at the start of every function.
                let line = op.line.unwrap_or_default();
                if previous.replace(line) != Some(line) {
                    out.lines.insert(at, line);
                }
                let distance = |to: usize| to as i32 - at as i32 - 1;
                let Op { code, off, imm, .. } = *op;
                let mut insn = Insn {
                    code,
                    regs: op.src << 4 | op.dst,
                    off,
                    imm,
                };
                match op.target {
                    Target::None => {}
                    Target::Function(index) => insn.imm = distance(offsets[index][0]),
                    Target::Op(to) if op.is_long_jump() => insn.imm = distance(own[to]),
                    Target::Op(to) => {
                        insn.off = i16::try_from(distance(own[to]))
                            .map_err(|_| Refusal::at(op, "a jump outgrows its 16-bit offset"))?;
                    }
                }
                out.insns.push(insn);
                if op.is_wide() {
                    out.insns.push(Insn {
                        imm: op.imm_high,
                        ..Insn::default()
                    });
                }
            }
        }
        Ok(out)
    }
}

/// Each op with its offset, wide ones joined and source lines carried forward.
fn split(encoded: &Encoded) -> Result<Vec<(usize, Op)>, Refusal> {
    if encoded.insns.len() > MAX_INSNS {
        return Err(Refusal::new(format!(
            "it has over {MAX_INSNS} instructions"
        )));
    }
    let mut flat = Vec::new();
    let mut line = None;
    let mut insns = encoded.insns.iter().enumerate();
    while let Some((
        at,
        &Insn {
            code,
            regs,
            off,
            imm,
        },
    )) = insns.next()
    {
        line = encoded.lines.get(&at).copied().or(line);
        let mut op = Op {
            code,
            dst: regs & 0xf,
            src: regs >> 4,
            off,
            imm,
            line,
            ..Op::default()
        };
        if op.dst > FP || op.src > FP {
            return Err(Refusal::at(&op, "an instruction names an unknown register"));
        }
        if op.is_jump() && !op.falls_through() && op.has_register_source() {
            return Err(Refusal::at(&op, "it uses an indirect jump"));
        }
        if op.is_wide() {
            let cut = || Refusal::new("the last instruction is cut in half");
            op.imm_high = insns.next().ok_or_else(cut)?.1.imm;
        }
        flat.push((at, op));
    }
    Ok(flat)
}

fn refers_to_function(op: &Op) -> bool {
    let src = u32::from(op.src);
    op.is_call() && src == k::BPF_PSEUDO_CALL || op.is_wide() && src == k::BPF_PSEUDO_FUNC
}

fn destination(at: usize, op: &Op) -> usize {
    let in_imm = refers_to_function(op) || op.is_long_jump();
    (at + 1).wrapping_add_signed(if in_imm {
        op.imm as isize
    } else {
        op.off.into()
    })
}
