//! Makes a program log an execution trace: its basic blocks, and the values that it branches on.

use std::collections::BTreeMap;

use itertools::Itertools;
use libbpf_sys as k;

use super::code::Edit;
use super::dataflow::{Dataflow, RegValue};
pub use super::helpers::helper_name;
use super::op::{self, Bits, Op, Opcode, R0, R2, R3, R4, R5, Reg};
use super::scratch::Scratch;
use super::{Bytecode, Function, LineInfo, Position, Refusal};

/// The log is an array of these in one map value. The first holds a count, and the rest are a ring.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct TraceEntry {
    pub site: u64,
    /// Operands, an argument, a result or the bytes of a key.
    pub values: [u64; 7],
}

/// In place of a descriptor: a map that the program has got from a map of maps.
pub const INNER_MAP: i32 = -1;
pub const ENTRIES: usize = 1 << 14;
const VALUES_AT: i16 = (size_of::<TraceEntry>() + std::mem::offset_of!(TraceEntry, values)) as i16;
const MAX_KEY_BYTES: usize = size_of::<TraceEntry>() - size_of::<u64>();

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TraceDetail {
    /// Basic blocks, and calls of the helpers that [`helper_name`] knows.
    Path,
    /// Also the operands of comparisons, and the keys that are passed to maps.
    Operands,
}

/// A point in the program that logs an entry.
#[derive(Debug, Clone, PartialEq)]
pub enum TraceSite {
    Block {
        lines: Vec<LineInfo>,
        ends_in_branch: bool,
    },
    /// Of the entry's first value with `constant`, or else with its second value.
    Comparison {
        constant: Option<i32>,
        is_32_bit: bool,
    },
    Lookup {
        map: i32,
        key_bytes: usize,
    },
    /// Or a deletion.
    Update {
        map: i32,
        key_bytes: usize,
    },
    /// An access to a map that isn't known here, or to all of a map's entries.
    UnknownKey,
    /// Its entry holds the second argument. The result is logged by the `Return` that follows.
    Call {
        helper: u32,
        line: Option<LineInfo>,
    },
    Return,
}

pub struct Tracer {
    /// The array map that holds the log.
    pub fd: i32,
    pub detail: TraceDetail,
    /// The key size, by map descriptor.
    pub key_bytes: BTreeMap<i32, usize>,
    pub sites: Vec<TraceSite>,
}

impl Tracer {
    pub fn instrument(&mut self, code: &Bytecode) -> Result<Bytecode, Refusal> {
        let flow = Dataflow::of(code)?;
        let mut scratch = Scratch::new(code, &flow);
        let functions = code.functions.iter().enumerate();
        let mut blocks =
            Vec::from_iter(functions.map(|(index, of)| blocks_of(index, of, &scratch)));
        let out = code.edit(|function, at, op| {
            let (mut before, mut after, position) = (Vec::new(), Vec::new(), (function, at));
            if let Some(block) = blocks[function].remove(&at) {
                before = self.log_before(position, block, &[], &mut scratch)?;
            }
            if self.detail == TraceDetail::Operands {
                if let Some((site, operands)) = comparison(op) {
                    before.extend(self.log_before(position, site, &operands, &mut scratch)?);
                }
                if let Some(site) = self.map_access(op, flow.regs(function, at)) {
                    before.extend(self.log_key(site));
                }
            }
            if let Some(helper) = op.helper().filter(|&id| helper_name(id).is_some()) {
                let site = TraceSite::Call {
                    helper,
                    line: op.line,
                };
                before.extend(self.log_before(position, site, &[R2], &mut scratch)?);
                after = self.log(TraceSite::Return, [R3, R4], &[R0]);
            }
            Ok(Edit::Around(before, after))
        })?;
        Ok(scratch.finish(out))
    }

    fn map_access(&self, op: &Op, regs: &[RegValue; 11]) -> Option<TraceSite> {
        let is_lookup = match op.helper()? {
            k::BPF_FUNC_map_lookup_elem | k::BPF_FUNC_map_lookup_percpu_elem => true,
            k::BPF_FUNC_map_update_elem | k::BPF_FUNC_map_delete_elem => false,
            k::BPF_FUNC_for_each_map_elem => return Some(TraceSite::UnknownKey),
            _ => return None,
        };
        let map = match regs[1] {
            RegValue::Map(map) => map,
            _ if is_lookup && self.key_bytes.contains_key(&INNER_MAP) => INNER_MAP,
            _ => return Some(TraceSite::UnknownKey),
        };
        let key_bytes = MAX_KEY_BYTES.min(*self.key_bytes.get(&map).unwrap_or(&0));
        Some(match is_lookup {
            true => TraceSite::Lookup { map, key_bytes },
            false => TraceSite::Update { map, key_bytes },
        })
    }

    /// These helpers take at most four arguments, so r0 and r5 are free. A key need not be aligned.
    fn log_key(&mut self, site: TraceSite) -> Vec<Op> {
        let key_bytes = match site {
            TraceSite::Lookup { key_bytes, .. } | TraceSite::Update { key_bytes, .. } => key_bytes,
            _ => 0,
        };
        let mut ops = self.log(site, [R0, R5], &[]);
        for at in 0..key_bytes as i16 {
            ops.push(op::load(k::BPF_B, R5, R2, at));
            ops.push(op::store(k::BPF_B, R0, VALUES_AT + at, R5));
        }
        ops
    }

    fn log_before(
        &mut self,
        position: Position,
        site: TraceSite,
        values: &[Reg],
        scratch: &mut Scratch,
    ) -> Result<Vec<Op>, Refusal> {
        scratch.with_two(position, values, "tracing", |regs| {
            self.log(site, regs, values)
        })
    }

    /// Leaves `pointer` one entry before the one that it wrote. It is branch-free, so it adds no
    /// paths for the verifier to walk.
    fn log(&mut self, site: TraceSite, [pointer, number]: [Reg; 2], values: &[Reg]) -> Vec<Op> {
        let mut ops = vec![
            op::map_value_pointer(pointer, self.fd, 0),
            op::load(k::BPF_DW, number, pointer, 0),
            op::alu_imm(k::BPF_ADD, number, 1),
            op::store(k::BPF_DW, pointer, 0, number),
            op::alu_imm(k::BPF_ADD, number, -1),
            op::alu_imm(k::BPF_AND, number, ENTRIES as i32 - 1),
            op::alu_imm(k::BPF_LSH, number, size_of::<TraceEntry>().ilog2() as i32),
            op::alu(k::BPF_ADD, pointer, number),
            op::set(number, self.sites.len() as i32),
            op::store(k::BPF_DW, pointer, size_of::<TraceEntry>() as i16, number),
        ];
        for (at, &reg) in (VALUES_AT..).step_by(size_of::<u64>()).zip(values) {
            ops.push(op::store(k::BPF_DW, pointer, at, reg));
        }
        self.sites.push(site);
        ops
    }
}

/// Its site, and the registers that it compares.
fn comparison(op: &Op) -> Option<(TraceSite, Vec<Reg>)> {
    let Opcode::Branch(_, bits) = op.opcode else {
        return None;
    };
    let site = TraceSite::Comparison {
        constant: (!op.reads_source()).then_some(op.imm),
        is_32_bit: bits == Bits::B32,
    };
    Some((site, op.operands().collect()))
}

/// The basic blocks, by the index of the op before which each is logged.
fn blocks_of(index: usize, function: &Function, scratch: &Scratch) -> BTreeMap<usize, TraceSite> {
    let leaders = function.leaders();
    let ends = leaders.iter().skip(1).copied().chain([function.ops.len()]);
    let block = |(&start, end): (&usize, usize)| {
        let ops = &function.ops[start..end];
        let lines = ops
            .iter()
            .filter_map(|op| op.line)
            .filter(|line| line.number().is_some());
        TraceSite::Block {
            lines: lines.dedup().collect(),
            ends_in_branch: ops.last().is_some_and(Op::is_comparison),
        }
    };
    let places = scratch.places_in_blocks(index, &leaders).into_iter();
    places.zip(leaders.iter().zip(ends).map(block)).collect()
}
