//! Makes a program write down the way that it takes, and what it decides that way by.

use std::collections::BTreeMap;

use libbpf_sys as k;

use super::code::Edit;
use super::dataflow::{Dataflow, Value};
use super::op::{self, Op, R0, R2, R3, R4, R5, R6, R9, Reg};
use super::scratch::{borrowing, with_saved_registers_set};
use super::{Code, Function, Line, Refusal};

/// The log is one array value of entries. The first holds the count of the others, which go round.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Entry {
    pub site: u64,
    /// Operands, an argument, a result or the bytes of a key.
    pub values: [u64; 7],
}

pub const ENTRIES: usize = 1 << 14;
const VALUES_AT: i16 = (size_of::<Entry>() + std::mem::offset_of!(Entry, values)) as i16;
const LONGEST_KEY: usize = size_of::<Entry>() - size_of::<u64>();
/// `may_goto`, which compares nothing.
const BPF_JCOND: u32 = 0xe0;

/// The helpers whose results can depend on the hook.
const WATCHED: [(u32, &str); 9] = [
    (k::BPF_FUNC_xdp_adjust_head, "bpf_xdp_adjust_head"),
    (k::BPF_FUNC_xdp_adjust_tail, "bpf_xdp_adjust_tail"),
    (k::BPF_FUNC_xdp_load_bytes, "bpf_xdp_load_bytes"),
    (k::BPF_FUNC_skb_adjust_room, "bpf_skb_adjust_room"),
    (k::BPF_FUNC_skb_change_head, "bpf_skb_change_head"),
    (k::BPF_FUNC_skb_change_tail, "bpf_skb_change_tail"),
    (k::BPF_FUNC_skb_pull_data, "bpf_skb_pull_data"),
    (k::BPF_FUNC_fib_lookup, "bpf_fib_lookup"),
    (k::BPF_FUNC_check_mtu, "bpf_check_mtu"),
];

pub fn helper_name(helper: u32) -> Option<&'static str> {
    let mut watched = WATCHED.into_iter();
    watched.find_map(|(id, name)| (id == helper).then_some(name))
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Detail {
    /// Blocks, and the calls of watched helpers.
    Path,
    /// Also what is compared and looked up.
    Operands,
}

/// A place in the program that writes entries.
#[derive(Debug, Clone, PartialEq)]
pub enum Site {
    Block {
        lines: Vec<Line>,
        ends_in_branch: bool,
    },
    /// With a constant, or else between the entry's first two values.
    Comparison {
        constant: Option<i32>,
        is_32_bit: bool,
    },
    Lookup {
        map: i32,
        key_bytes: usize,
    },
    /// Its entry has the second argument, and that of the next site the result.
    Call {
        helper: u32,
        line: Option<Line>,
    },
    Return,
}

pub struct Tracer {
    /// That of the array which holds the log.
    pub fd: i32,
    pub detail: Detail,
    /// By each map's descriptor.
    pub key_bytes: BTreeMap<i32, usize>,
    pub sites: Vec<Site>,
}

impl Tracer {
    pub fn instrument(&mut self, code: &Code) -> Result<Code, Refusal> {
        let flow = Dataflow::of(code)?;
        let mut functions = Vec::new();
        for (index, function) in code.functions.iter().enumerate() {
            let full = || Refusal::new("its stack has no room for the tracing");
            let slots = flow.spare_slots(index).ok_or_else(full)?;
            let mut blocks = blocks_of(function);
            let traced = function.edit(|at, op| {
                let mut before = Vec::new();
                if let Some(block) = blocks.remove(&at) {
                    before = self.log_borrowing(block, &[], slots);
                }
                op::append(
                    &mut before,
                    self.log_operands(op, flow.regs(index, at), slots),
                );
                Ok(match op.helper().filter(|&id| helper_name(id).is_some()) {
                    Some(helper) => {
                        let call = Site::Call {
                            helper,
                            line: op.line,
                        };
                        let argument = self.log_borrowing(call, &[R2], slots);
                        let result = self.log(Site::Return, [R3, R4], &[R0]);
                        Edit::Replace(op::concat([before, argument, vec![*op], result]))
                    }
                    None => Edit::Before(before),
                })
            })?;
            functions.push(with_saved_registers_set(traced));
        }
        Ok(Code { functions })
    }

    fn log_operands(&mut self, op: &Op, regs: &[Value; 11], slots: [i16; 2]) -> Vec<Op> {
        if self.detail != Detail::Operands {
            return Vec::new();
        }
        if op.is_conditional_jump() && op.operation() != BPF_JCOND {
            let constant = (!op.has_register_source()).then_some(op.imm);
            let operands = [op.dst, op.src];
            let site = Site::Comparison {
                constant,
                is_32_bit: op.class() == k::BPF_JMP32,
            };
            return self.log_borrowing(
                site,
                &operands[..2 - usize::from(constant.is_some())],
                slots,
            );
        }
        let (Some(k::BPF_FUNC_map_lookup_elem), Value::Map { fd }) = (op.helper(), regs[1]) else {
            return Vec::new();
        };
        let key_bytes = self
            .key_bytes
            .get(&fd)
            .map_or(0, |&bytes| bytes.min(LONGEST_KEY));
        // The helper takes two arguments, so r3 to r5 are free. A key need not be aligned.
        let mut ops = self.log(Site::Lookup { map: fd, key_bytes }, [R3, R4], &[]);
        for at in 0..key_bytes as i16 {
            ops.extend([
                op::load(k::BPF_B, R5, R2, at),
                op::store(k::BPF_B, R3, VALUES_AT + at, R5),
            ]);
        }
        ops
    }

    fn log_borrowing(&mut self, site: Site, values: &[Reg], slots: [i16; 2]) -> Vec<Op> {
        let free: Vec<Reg> = (R6..=R9).filter(|reg| !values.contains(reg)).collect();
        let regs = [free[0], free[1]];
        borrowing(regs, slots, self.log(site, regs, values))
    }

    /// Leaves `pointer` one entry short of the one that it wrote. It has no jump, so the verifier
    /// has no more paths to walk.
    fn log(&mut self, site: Site, [pointer, number]: [Reg; 2], values: &[Reg]) -> Vec<Op> {
        let mut ops = vec![
            op::map_value_pointer(pointer, self.fd, 0),
            op::load(k::BPF_DW, number, pointer, 0),
            op::alu_imm(k::BPF_ADD, number, 1),
            op::store(k::BPF_DW, pointer, 0, number),
            op::alu_imm(k::BPF_ADD, number, -1),
            op::alu_imm(k::BPF_AND, number, ENTRIES as i32 - 1),
            op::alu_imm(k::BPF_LSH, number, size_of::<Entry>().ilog2() as i32),
            op::alu(k::BPF_ADD, pointer, number),
            op::set(number, self.sites.len() as i32),
            op::store(k::BPF_DW, pointer, size_of::<Entry>() as i16, number),
        ];
        let places = (VALUES_AT..).step_by(size_of::<u64>());
        ops.extend(
            places
                .zip(values)
                .map(|(at, &reg)| op::store(k::BPF_DW, pointer, at, reg)),
        );
        self.sites.push(site);
        ops
    }
}

/// By the op at which each begins.
fn blocks_of(function: &Function) -> BTreeMap<usize, Site> {
    let leaders = function.leaders();
    let ends = leaders.iter().skip(1).copied().chain([function.ops.len()]);
    let block = |(&start, end): (&usize, usize)| {
        let ops = &function.ops[start..end];
        let lines = ops.iter().filter_map(|op| op.line);
        let mut lines: Vec<Line> = lines.filter(|line| line.number().is_some()).collect();
        lines.dedup();
        let ends_in_branch = ops.last().is_some_and(Op::is_conditional_jump);
        (
            start,
            Site::Block {
                lines,
                ends_in_branch,
            },
        )
    };
    leaders.iter().zip(ends).map(block).collect()
}
