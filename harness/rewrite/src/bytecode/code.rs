//! A program as functions of ops, and its conversion from and to the kernel's flat form.

use std::collections::{BTreeMap, BTreeSet};

use libbpf_sys as k;

use super::ObjectSymbols;
use super::op::{self, BranchTarget, Insn, LineInfo, Op, Refusal, Relocation};

/// `BPF_COMPLEXITY_LIMIT_INSNS`.
const MAX_INSNS: usize = 1_000_000;

/// What `BPF_PROG_LOAD` takes. Both maps are keyed by instruction offset.
#[derive(Debug, Default, PartialEq)]
pub struct Encoded {
    pub insns: Vec<Insn>,
    /// Each function's BTF type, where it has one.
    pub functions: BTreeMap<usize, Option<u32>>,
    pub lines: BTreeMap<usize, LineInfo>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Function {
    pub btf_type: Option<u32>,
    /// Whether the verifier checks it on its own. Known only for an object that isn't linked.
    pub is_global: bool,
    pub ops: Vec<Op>,
}

/// The index of a function, and that of an op in it.
pub type Position = (usize, usize);

/// The entry function comes first.
#[derive(Debug, Clone, PartialEq)]
pub struct Bytecode {
    pub functions: Vec<Function>,
}

/// A change to one op. Jumps to that op land on the change's first instruction.
pub enum Edit {
    Keep,
    /// Keeps the op, between these two snippets.
    Around(Vec<Op>, Vec<Op>),
    Replace(Vec<Op>),
}

impl Edit {
    /// The snippet that takes the op's place.
    pub(super) fn applied_to(self, op: &Op) -> Vec<Op> {
        match self {
            Self::Keep => vec![op.kept()],
            Self::Around(before, after) => op::concat([before, vec![op.kept()], after]),
            Self::Replace(snippet) => snippet,
        }
    }
}

impl Function {
    pub fn new(ops: Vec<Op>) -> Self {
        Self {
            ops,
            ..Self::default()
        }
    }

    /// Inserts a snippet at the start. Jumps to the old first op skip it.
    pub(super) fn prepend(&mut self, snippet: Vec<Op>) {
        self.ops = op::concat([snippet, std::mem::take(&mut self.ops)]);
    }

    pub fn calls_helper(&self, id: u32) -> bool {
        self.ops.iter().any(|op| op.helper() == Some(id))
    }

    /// The body as a snippet that falls through at its end, with the result in r0.
    pub(super) fn inlined(&self) -> Vec<Op> {
        let last_is_exit = self.ops.last().is_some_and(Op::is_exit);
        let body = &self.ops[..self.ops.len() - usize::from(last_is_exit)];
        let leave = op::jump(body.len());
        let inlined = |op: &Op| op.is_exit().then(|| leave.with_line(op.line));
        body.iter().map(|op| inlined(op).unwrap_or(*op)).collect()
    }

    /// A copy without BTF references, for use in another object.
    pub(crate) fn detached(&self) -> Self {
        Self::new(self.ops.iter().map(|op| op.with_line(None)).collect())
    }

    /// Removes the ops from `start` on. None of them may jump to an earlier one.
    pub(super) fn split_off(&mut self, start: usize) -> Self {
        let moved = |op: Op| op.jump_target().map_or(op, |to| op.to(to - start));
        Self::new(self.ops.drain(start..).map(moved).collect())
    }

    /// The ops that can run straight after this one.
    pub(super) fn successors(&self, at: usize) -> impl Iterator<Item = usize> {
        let next = self.ops[at].falls_through().then_some(at + 1);
        let both = next.into_iter().chain(self.ops[at].jump_target());
        both.filter(|&to| to < self.ops.len())
    }

    /// For each op, whether it can be reached from `start`.
    pub(super) fn reachable(&self, start: usize) -> Vec<bool> {
        let mut is_seen = vec![false; self.ops.len()];
        let mut pending = vec![start];
        while let Some(at) = pending.pop() {
            if !std::mem::replace(&mut is_seen[at], true) {
                pending.extend(self.successors(at));
            }
        }
        is_seen
    }

    /// Each op's offset in instructions, and then that of the function's end.
    pub(crate) fn offsets(&self, start: usize) -> Vec<usize> {
        let ends = self.ops.iter().scan(start, |next, op| {
            *next += 1 + usize::from(op.is_wide());
            Some(*next)
        });
        [start].into_iter().chain(ends).collect()
    }

    /// The first op of each basic block.
    pub(super) fn leaders(&self) -> BTreeSet<usize> {
        let mut leaders = BTreeSet::from([0]);
        for (index, op) in self.ops.iter().enumerate() {
            if let BranchTarget::Op(to) = op.target {
                leaders.extend([to, index + 1]);
            }
        }
        leaders.retain(|&index| index < self.ops.len());
        leaders
    }
}

impl Bytecode {
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.functions.iter().flat_map(|function| &function.ops)
    }

    /// In instructions.
    pub fn size(&self) -> usize {
        self.ops().map(|op| 1 + usize::from(op.is_wide())).sum()
    }

    pub fn calls_helper(&self, id: u32) -> bool {
        self.ops().any(|op| op.helper() == Some(id))
    }

    /// Returns the new function's index.
    pub(super) fn add(&mut self, function: Function) -> usize {
        self.functions.push(function);
        self.functions.len() - 1
    }

    pub(super) fn calls_kfunc(&self, name: &str, symbols: &ObjectSymbols) -> bool {
        self.ops().any(|op| symbols.kfunc_name(op) == Some(name))
    }

    pub(super) fn op(&self, (function, at): Position) -> &Op {
        &self.functions[function].ops[at]
    }

    /// The op, with the last source line up to it. The compiler gives none to code that it has merged.
    pub(super) fn located(&self, (function, at): Position) -> Op {
        let ops = &self.functions[function].ops[..=at];
        ops[at].with_line(ops.iter().rev().find_map(Op::source_line))
    }

    /// Whether its address is taken.
    pub(super) fn is_callback(&self, function: usize) -> bool {
        self.ops()
            .any(|op| op.is_wide() && op.target == BranchTarget::Function(function))
    }

    pub(super) fn positions(&self) -> impl Iterator<Item = Position> {
        self.indexed_ops().map(|(function, at, _)| (function, at))
    }

    /// Yields each op with its function's index and its own.
    pub(crate) fn indexed_ops(&self) -> impl Iterator<Item = (usize, usize, &Op)> {
        let functions = self.functions.iter().enumerate();
        functions.flat_map(|(index, f)| (0..).zip(&f.ops).map(move |(at, op)| (index, at, op)))
    }

    /// Applies `edit` to every op, given its function's index and its own, and fixes up the jumps.
    pub(super) fn edit(
        &self,
        mut edit: impl FnMut(usize, usize, &Op) -> Result<Edit, Refusal>,
    ) -> Result<Self, Refusal> {
        let mut out = self.clone();
        for (index, Function { ops, .. }) in out.functions.iter_mut().enumerate() {
            let mut moved_to = Vec::new();
            for (at, original) in std::mem::take(ops).into_iter().enumerate() {
                moved_to.push(ops.len());
                op::append(ops, edit(index, at, &original)?.applied_to(&original));
                for op in &mut ops[moved_to[at]..] {
                    op.line = original.line;
                }
            }
            for op in ops {
                if let BranchTarget::Outside(to) = op.target {
                    *op = op.to(moved_to[to]);
                }
            }
        }
        Ok(out)
    }

    pub fn uses_map(&self, fd: i32) -> bool {
        self.ops()
            .any(|op| op.is_wide() && op.pseudo() == k::BPF_PSEUDO_MAP_FD && op.imm == fd)
    }

    pub fn decode(encoded: &Encoded) -> Result<Self, Refusal> {
        Self::decode_unlinked(encoded, &BTreeMap::new())
    }

    /// Also attaches these relocations, by instruction offset.
    pub(crate) fn decode_unlinked(
        encoded: &Encoded,
        relocations: &BTreeMap<usize, Relocation>,
    ) -> Result<Self, Refusal> {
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
                op.relocation = relocations.get(&at).copied();
                if refers_to_function(&op) {
                    let to = position(destination(at, &op))?;
                    op.target = BranchTarget::Function(starts.partition_point(|&start| start < to));
                } else if op.is_jump() {
                    let to = position(destination(at, &op))?;
                    if !(start..end).contains(&to) {
                        return Err(op.refuse("a jump leaves its function"));
                    }
                    op.target = BranchTarget::Op(to - start);
                }
                ops.push(op);
            }
            if ops.last().is_none_or(Op::falls_through) {
                return Err(Refusal::new("a function runs off its end"));
            }
            let btf_type = encoded.functions.get(&flat[start].0).copied().flatten();
            functions.push(Function {
                btf_type,
                ..Function::new(ops)
            });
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
                // `check_btf_line` requires a record at the start of every function.
                let line = op.line.unwrap_or_default();
                if previous.replace(line) != Some(line) {
                    out.lines.insert(at, line);
                }
                let distance = |to: usize| to as i32 - at as i32 - 1;
                let Op { code, off, imm, .. } = *op;
                let mut insn = Insn {
                    code,
                    regs: (op.src << 4 | op.dst) as u8,
                    off,
                    imm,
                };
                match op.target {
                    BranchTarget::None => {}
                    BranchTarget::Outside(_) => unreachable!("`edit` resolves it"),
                    BranchTarget::Function(index) => insn.imm = distance(offsets[index][0]),
                    BranchTarget::Op(to) if op.is_long_jump() => insn.imm = distance(own[to]),
                    BranchTarget::Op(to) => {
                        insn.off = i16::try_from(distance(own[to]))
                            .map_err(|_| op.refuse("a jump outgrows its 16-bit offset"))?;
                    }
                }
                out.insns.push(insn);
                if op.is_wide() {
                    out.insns.push(bytemuck::cast([0, op.imm_high]));
                }
            }
        }
        Ok(out)
    }
}

/// Decodes each op with its offset. An op without line info inherits the previous op's.
fn split(encoded: &Encoded) -> Result<Vec<(usize, Op)>, Refusal> {
    if encoded.insns.len() > MAX_INSNS {
        let reason = format!("it has over {MAX_INSNS} instructions");
        return Err(Refusal::new(reason));
    }
    let mut flat = Vec::new();
    let mut line = None;
    let mut insns = encoded.insns.iter().enumerate();
    while let Some((at, insn)) = insns.next() {
        line = encoded.lines.get(&at).copied().or(line);
        let mut op = Op::decode(*insn, line)?;
        if op.is_wide() {
            let cut = || Refusal::new("the last instruction is cut in half");
            op.imm_high = insns.next().ok_or_else(cut)?.1.imm;
        }
        flat.push((at, op));
    }
    Ok(flat)
}

fn refers_to_function(op: &Op) -> bool {
    let src = op.pseudo();
    op.is_call() && src == k::BPF_PSEUDO_CALL || op.is_wide() && src == k::BPF_PSEUDO_FUNC
}

fn destination(at: usize, op: &Op) -> usize {
    let is_in_imm = refers_to_function(op) || op.is_long_jump();
    let distance = if is_in_imm { op.imm } else { op.off.into() };
    (at + 1).wrapping_add_signed(distance as isize)
}
