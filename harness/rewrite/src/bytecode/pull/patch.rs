//! Generates the code that a [`Plan`] calls for.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use libbpf_sys as k;

use super::callers::Access;
use super::plan::Plan;
use super::slow_paths::{SlowPath, SlowPaths};
use super::uses::{Comparison, Use};
use super::variables::{Variable, Variables};
use crate::bytecode::code::Edit;
use crate::bytecode::op::{self, Bits, Op, Opcode, R1, Reg, sk_buff};
use crate::bytecode::{Bytecode, Position, Refusal};

#[derive(Default)]
struct Patch {
    before: Vec<Op>,
    instead: Option<Vec<Op>>,
    after: Vec<Op>,
}

/// The changes to one program. Their code is for tc already.
#[derive(Default)]
pub struct Patches {
    at: BTreeMap<Position, Patch>,
    /// By function: the code for its start, and the slow paths that go after its end.
    ends: BTreeMap<usize, [Vec<Op>; 2]>,
}

impl Patches {
    /// `length_at` is the offset in the context from which to take the packet's length.
    pub fn new(code: &Bytecode, plan: &Plan, length_at: i16) -> Result<Self, Refusal> {
        let function_of = |(function, _): Position| function;
        let restarting = plan
            .functions
            .with_callers(plan.restarts().map(function_of));
        let patched = plan
            .uses
            .keys()
            .chain(&plan.undone)
            .copied()
            .map(function_of);
        let with_variables = plan
            .functions
            .with_lenders(patched.chain(restarting.clone()));
        let all = variables_for(plan, &restarting);
        let mut patches = Self::default();
        for &index in &with_variables {
            let too_deep = |_| Refusal::new("it has too deep a stack");
            let variables = Variables {
                all: &all,
                access: plan.functions.access[index].expect("only such functions are patched"),
                stack_bytes: u8::try_from(plan.flow.stack_bytes(index) / 8)
                    .map(|slots| 8 * i16::from(slots))
                    .map_err(too_deep)?,
                length_at,
            };
            let mut function = FunctionPatcher {
                code,
                plan,
                index,
                variables,
                slow_paths: SlowPaths::new(code, plan, index, variables),
            };
            for (at, op) in code.functions[index].ops.iter().enumerate() {
                let mut patch = function.patch(at)?;
                if let Some(callee) = op.callee().filter(|to| with_variables.contains(to)) {
                    function.patch_call(callee, restarting.contains(&callee), &mut patch);
                }
                if plan.moves.contains(&(index, at)) {
                    patch.after.extend(function.variables.refresh());
                }
                if patch.instead.is_some() || patch.before.len() + patch.after.len() > 0 {
                    patches.at.insert((index, at), patch);
                }
            }
            let prologue = function.variables.prologue(function.scratch(0, &[0], &[])?);
            patches
                .ends
                .insert(index, [prologue, function.slow_paths.ops]);
        }
        Ok(patches)
    }

    /// How many ops follow a function's own. The only exit among them is the one that starts over.
    pub(super) fn slow_path_ops(&self, function: usize) -> usize {
        self.ends
            .get(&function)
            .map_or(0, |[_, slow_paths]| slow_paths.len())
    }

    /// Applies them together with `edit`, which is given only the ops of `code`.
    pub(in crate::bytecode) fn apply_with(
        &self,
        code: &Bytecode,
        mut edit: impl FnMut(usize, usize, &Op) -> Result<Edit, Refusal>,
    ) -> Result<Bytecode, Refusal> {
        let mut extended = code.clone();
        for (&index, [_, slow_paths]) in &self.ends {
            let resolved = slow_paths.iter().copied().map(Op::resolved);
            extended.functions[index].ops.extend(resolved);
        }
        let mut out = extended.edit(|function, at, op| {
            if at >= code.functions[function].ops.len() {
                return Ok(Edit::Keep);
            }
            let own = edit(function, at, op)?;
            let Some(patch) = self.at.get(&(function, at)) else {
                return Ok(own);
            };
            let middle = patch.instead.clone().unwrap_or_else(|| own.applied_to(op));
            let all = [patch.before.clone(), middle, patch.after.clone()];
            Ok(Edit::Replace(op::concat(all)))
        })?;
        for (&index, [prologue, _]) in &self.ends {
            out.functions[index].prepend(prologue.clone());
        }
        Ok(out)
    }
}

fn variables_for(plan: &Plan, restarting: &BTreeSet<usize>) -> BTreeSet<Variable> {
    use Variable::*;
    let mut all = BTreeSet::from_iter(plan.uses.values().map(|found| match found {
        Use::Length { is_stale: true, .. } => MissingAtStart,
        Use::Length { .. } => Missing,
        _ => End,
    }));
    let is_static =
        |&index: &usize| matches!(plan.functions.access[index], Some(Access::Passed(_)));
    all.extend((!restarting.is_empty() || !plan.moves.is_empty()).then_some(Context));
    all.extend((!plan.early_pulls.is_empty()).then_some(Linear));
    all.extend(restarting.iter().any(is_static).then_some(IsUnwinding));
    all.extend((0..plan.undone.len()).flat_map(|index| [Address(index), Correction(index)]));
    all
}

struct FunctionPatcher<'p> {
    code: &'p Bytecode,
    plan: &'p Plan,
    index: usize,
    variables: Variables<'p>,
    slow_paths: SlowPaths<'p>,
}

impl FunctionPatcher<'_> {
    fn op(&self, at: usize) -> &Op {
        self.code.op((self.index, at))
    }

    /// Registers for the patch of the op `at`, which are dead before each of `dead_at`.
    fn scratch<const N: usize>(
        &self,
        at: usize,
        dead_at: &[usize],
        except: &[Reg],
    ) -> Result<[Reg; N], Refusal> {
        let positions = Vec::from_iter(dead_at.iter().map(|&at| (self.index, at)));
        let dead = self.plan.live.dead_at(&positions);
        let free = dead.filter(|reg| !except.contains(reg)).next_array();
        free.ok_or_else(|| {
            self.op(at)
                .refuse("it leaves no register free; keep fewer values in use there")
        })
    }

    fn patch(&mut self, at: usize) -> Result<Patch, Refusal> {
        let (position, op) = ((self.index, at), *self.op(at));
        let mut patch = Patch::default();
        if let Some(pull) = self.plan.early_pulls.get(&position) {
            let [scratch] = self.scratch(at, &[at], &[])?;
            let too_few = op::jump_if(k::BPF_JLT, scratch, pull.bytes as i32, 0);
            patch.before = self.variables.read(Variable::Linear, scratch);
            patch.before.push(
                self.slow_paths
                    .jump(too_few, SlowPath::WantBytes(pull.bytes)),
            );
        }
        if let Some(index) = self.plan.undone.iter().position(|&of| of == position) {
            patch.before = self.note_increment(at, index)?;
        }
        match self.plan.uses.get(&position).copied() {
            Some(Use::BoundsCheck(comparison)) => {
                patch.instead = Some(self.bounds_check(at, comparison)?);
            }
            Some(Use::LengthCheck(comparison, unread)) => {
                patch.instead = Some(self.length_check(at, comparison, unread)?);
            }
            Some(Use::Length {
                is_subtracted,
                is_stale,
            }) => {
                let [scratch] = self.scratch(at, &[at + 1], &[op.dst])?;
                let missing = if is_stale {
                    Variable::MissingAtStart
                } else {
                    Variable::Missing
                };
                let operation = if is_subtracted {
                    k::BPF_SUB
                } else {
                    k::BPF_ADD
                };
                let class = match op.opcode {
                    Opcode::Alu(_, Bits::B32) => k::BPF_ALU,
                    _ => k::BPF_ALU64,
                };
                patch.after = self.variables.read(missing, scratch);
                patch
                    .after
                    .push(Op::new(class | operation | k::BPF_X, op.dst, scratch, 0, 0));
            }
            Some(Use::Other) | None => {}
        }
        Ok(patch)
    }

    fn patch_call(&mut self, callee: usize, may_unwind: bool, patch: &mut Patch) {
        let test = match self.plan.functions.access[callee] {
            Some(Access::Passed(argument)) => {
                patch.before.extend(self.variables.pass_in(argument));
                self.variables.read(Variable::IsUnwinding, R1)
            }
            _ => {
                let wanted = op::load(k::BPF_W, R1, R1, sk_buff::WANTED);
                [self.variables.read(Variable::Context, R1), vec![wanted]].concat()
            }
        };
        if may_unwind {
            patch.after = test;
            patch.after.push(
                self.slow_paths
                    .jump(op::jump_unless_null(R1, 0), SlowPath::Unwind),
            );
        }
    }

    /// The comparison at `at`, made with the packet's real end.
    fn with_real_end(&self, at: usize, comparison: Comparison, scratch: Reg) -> (Vec<Op>, Op) {
        let mut jump = self.op(at).kept();
        match jump.dst == comparison.end {
            true => jump.dst = scratch,
            false => jump.src = scratch,
        }
        (self.variables.read(Variable::End, scratch), jump)
    }

    /// Where the check fails, the program starts over unless the packet really is too short.
    fn bounds_check(&mut self, at: usize, comparison: Comparison) -> Result<Vec<Op>, Refusal> {
        let op = *self.op(at);
        let failure = op.jump_target().filter(|_| !comparison.passes_if_taken);
        let [scratch] = self.scratch(at, &[failure.unwrap_or(at + 1)], &[comparison.pointer])?;
        let (read, again) = self.with_real_end(at, comparison, scratch);
        let exactly = SlowPath::WantUpTo(comparison.pointer, comparison.is_strict);
        let want = comparison.scanned.map_or(exactly, SlowPath::WantBytes);
        Ok(if comparison.passes_if_taken {
            [
                vec![op.kept()],
                read,
                vec![self.slow_paths.jump(again, want)],
            ]
            .concat()
        } else {
            let slow = [read, vec![again, self.slow_paths.jump(op::jump(0), want)]].concat();
            vec![op.out_to(self.slow_paths.append(slow))]
        })
    }

    fn length_check(
        &mut self,
        at: usize,
        comparison: Comparison,
        unread: Option<i32>,
    ) -> Result<Vec<Op>, Refusal> {
        let Comparison { pointer, end, .. } = comparison;
        let target = self.op(at).jump_target().expect("a comparison is a jump");
        let [scratch] = self.scratch(at, &[target, at + 1], &[pointer, end])?;
        let (mut ops, jump) = self.with_real_end(at, comparison, scratch);
        let Some(unread) = unread else {
            ops.push(jump);
            return Ok(ops);
        };
        let too_few = op::jump_if_reg(k::BPF_JGT, scratch, end, 0);
        let exactly = SlowPath::WantUpTo(scratch, false);
        let check = vec![
            op::mov(scratch, pointer),
            op::alu_imm(k::BPF_ADD, scratch, -unread),
            self.slow_paths.jump(
                too_few,
                comparison.scanned.map_or(exactly, SlowPath::WantBytes),
            ),
        ];
        if comparison.passes_if_taken {
            let passed = [check, vec![op::jump(0).out_to(target)]].concat();
            ops.push(jump.out_to(self.slow_paths.append(passed)));
        } else {
            ops.extend([jump].into_iter().chain(check));
        }
        Ok(ops)
    }

    /// Precedes the store at `at`.
    fn note_increment(&self, at: usize, index: usize) -> Result<Vec<Op>, Refusal> {
        let store = *self.op(at);
        let [correction, scratch] = self.scratch(at, &[at], &[])?;
        let before = match store.opcode == Opcode::Store {
            false => op::set(correction, 0),
            true => op::load(store.size(), correction, store.dst, store.off),
        };
        Ok(op::concat([
            vec![before, op::alu(k::BPF_SUB, correction, store.src)],
            self.variables
                .write(Variable::Correction(index), correction, scratch),
            self.variables
                .write(Variable::Address(index), store.dst, scratch),
        ]))
    }
}
