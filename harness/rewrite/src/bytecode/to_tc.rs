//! Rewrites an XDP program to run on an skb. docs/programs.md has the table in prose.

use libbpf_sys as k;

use super::code::Edit;
use super::dataflow::{CONTEXT, Dataflow, Value};
use super::liveness::is_result_read;
use super::op::{self, Op, R0, R1, R2, R3, R4, R5, Target, sk_buff, xdp_md};
use super::usage::first_broadcast;
use super::{Code, Refusal, Shim, Shims, Symbols, adapter, takes_either_context};

/// XDP kfuncs and their skb twins.
pub const KFUNC_TWINS: [(&str, &str); 3] = [
    ("bpf_xdp_ct_lookup", "bpf_skb_ct_lookup"),
    ("bpf_xdp_ct_alloc", "bpf_skb_ct_alloc"),
    ("bpf_dynptr_from_xdp", "bpf_dynptr_from_skb"),
];

/// What holds for an entry and all its stages.
#[derive(Debug, Clone, Copy, Default)]
pub struct Chain {
    /// How many bytes the program is to find linear, which must hold after a resize too.
    pub pulled: u32,
    pub moves_head_both_ways: bool,
}

/// The result still returns XDP's verdicts.
pub fn translate(
    code: &Code,
    symbols: &Symbols,
    shims: &Shims,
    chain: Chain,
) -> Result<Code, Refusal> {
    let flow = Dataflow::of(code)?;
    let mut pass = Pass {
        code,
        symbols,
        chain,
        added: Vec::new(),
    };
    let mut functions = Vec::new();
    for (index, function) in code.functions.iter().enumerate() {
        functions.push(function.edit(|at, op| {
            if calls_tail_caller(code, op) && is_result_read(code, index, at) {
                let call = op::concat([vec![*op], adapter::unmark_result()]);
                return Ok(Edit::Replace(call));
            }
            pass.edit(op, flow.regs(index, at))
        })?);
    }
    if let Some(op) = first_broadcast(code)? {
        return Err(absent(
            &op,
            "bpf_redirect_map with flags that may hold BPF_F_BROADCAST",
        ));
    }
    functions.extend(pass.added.into_iter().map(|shim| shims.get(shim)));
    Ok(Code { functions })
}

fn calls_tail_caller(code: &Code, op: &Op) -> bool {
    let Target::Function(callee) = op.target else {
        return false;
    };
    op.is_call() && code.functions[callee].calls_helper(k::BPF_FUNC_tail_call)
}

struct Pass<'a> {
    code: &'a Code,
    symbols: &'a Symbols,
    chain: Chain,
    /// Those that are called so far.
    added: Vec<Shim>,
}

impl Pass<'_> {
    fn edit(&mut self, op: &Op, regs: &[Value; 11]) -> Result<Edit, Refusal> {
        if let Some(offset) = Dataflow::context_field(regs, op)? {
            return self.field(op, offset).map(Edit::Replace);
        }
        match op.helper() {
            Some(id) => self.helper(op, id, regs),
            None if op.is_kfunc_call() => self.kfunc(op),
            None => Ok(Edit::Keep),
        }
    }

    fn field(&mut self, op: &Op, offset: i64) -> Result<Vec<Op>, Refusal> {
        if op.class() != k::BPF_LDX || op.mode() != k::BPF_MEM || op.width() != 4 {
            return Err(Refusal::at(
                op,
                "it uses xdp_md other than by a 32-bit read",
            ));
        }
        let read = |off| Op { off, ..*op };
        Ok(match offset as i16 {
            xdp_md::DATA => vec![read(sk_buff::DATA)],
            xdp_md::DATA_END => vec![read(sk_buff::DATA_END)],
            xdp_md::DATA_META => vec![read(sk_buff::DATA_META)],
            // skb->ingress_ifindex is 0 in a test run; at ingress the two are equal.
            xdp_md::INGRESS_IFINDEX => vec![read(sk_buff::IFINDEX)],
            xdp_md::RX_QUEUE_INDEX => {
                // The skb holds the queue plus one, or 0 for none.
                let none = op::jump_if(k::BPF_JEQ, op.dst, 0, 3);
                vec![
                    read(sk_buff::QUEUE_MAPPING),
                    none,
                    op::alu_imm(k::BPF_SUB, op.dst, 1),
                ]
            }
            xdp_md::EGRESS_IFINDEX => return Err(absent(op, "egress_ifindex")),
            _ => return Err(absent(op, &format!("the xdp_md field at offset {offset}"))),
        })
    }

    fn helper(&mut self, op: &Op, id: u32, regs: &[Value; 11]) -> Result<Edit, Refusal> {
        Ok(Edit::Replace(match id {
            k::BPF_FUNC_redirect => vec![self.call(Shim::Redirect)],
            k::BPF_FUNC_redirect_map => {
                self.require_devmap(op, regs)?;
                vec![self.call(Shim::RedirectMap)]
            }
            k::BPF_FUNC_xdp_adjust_head => {
                let shim = if self.chain.moves_head_both_ways {
                    Shim::AdjustHeadBothWays
                } else {
                    Shim::AdjustHead
                };
                vec![op::set32(R3, self.chain.pulled), self.call(shim)]
            }
            k::BPF_FUNC_xdp_adjust_tail => vec![self.call(Shim::AdjustTail)],
            k::BPF_FUNC_xdp_load_bytes => within_the_packet(k::BPF_FUNC_skb_load_bytes),
            k::BPF_FUNC_xdp_store_bytes => within_the_packet(k::BPF_FUNC_skb_store_bytes),
            k::BPF_FUNC_fib_lookup => vec![self.call(Shim::FibLookup)],
            k::BPF_FUNC_check_mtu => vec![self.call(Shim::CheckMtu)],
            k::BPF_FUNC_xdp_get_buff_len if regs[1] == CONTEXT => {
                vec![op::load(k::BPF_W, R0, R1, sk_buff::LEN)]
            }
            k::BPF_FUNC_xdp_adjust_meta => return Err(absent(op, "bpf_xdp_adjust_meta")),
            _ => return Ok(Edit::Keep),
        }))
    }

    fn require_devmap(&self, op: &Op, regs: &[Value; 11]) -> Result<(), Refusal> {
        let map_type = match regs[1] {
            Value::Map { fd } => self.symbols.map_types.get(&fd).copied(),
            _ => None,
        };
        let what = match map_type {
            Some(k::BPF_MAP_TYPE_CPUMAP) => "bpf_redirect_map on a cpumap",
            Some(k::BPF_MAP_TYPE_XSKMAP) => "bpf_redirect_map on an xskmap",
            Some(_) => return Ok(()),
            None => {
                return Err(Refusal::at(
                    op,
                    "bpf_redirect_map's map isn't one known map",
                ));
            }
        };
        Err(absent(op, what))
    }

    fn kfunc(&mut self, op: &Op) -> Result<Edit, Refusal> {
        let name = self.symbols.kfunc_name(op).unwrap_or_default();
        if let Some((_, twin)) = KFUNC_TWINS.iter().find(|(xdp, _)| *xdp == name) {
            let &(off, imm) = self
                .symbols
                .kfuncs
                .get(*twin)
                .ok_or_else(|| absent(op, name))?;
            return Ok(Edit::Replace(vec![Op { off, imm, ..*op }]));
        }
        match name {
            // For more bytes than the packet has, the skb's helper returns ENOMEM.
            "bpf_xdp_pull_data" => Ok(Edit::Replace(vec![
                op::call_helper(k::BPF_FUNC_skb_pull_data),
                op::alu_imm(k::BPF_ARSH, R0, 63),
                op::alu_imm(k::BPF_AND, R0, -libc::EINVAL),
            ])),
            "bpf_throw" => Err(Refusal::at(op, "bpf_throw would skip the verdict mapping")),
            _ if takes_either_context(name) => Err(absent(op, name)),
            _ => Ok(Edit::Keep),
        }
    }

    fn call(&mut self, shim: Shim) -> Op {
        let known = self.added.iter().position(|known| *known == shim);
        let index = known.unwrap_or_else(|| {
            self.added.push(shim);
            self.added.len() - 1
        });
        op::call_function(self.code.functions.len() + index)
    }
}

/// Fails as `bpf_xdp_pointer` does, and without the call: the skb's helper would zero the buffer.
fn within_the_packet(helper: u32) -> Vec<Op> {
    const FURTHEST: i32 = 0xffff;
    let (done, too_far, past_the_end) = (14, 11, 13);
    vec![
        op::mov32(R0, R2),
        op::alu(k::BPF_OR, R0, R4),
        op::jump_if(k::BPF_JGT, R0, FURTHEST, too_far),
        op::mov32(R0, R2),
        op::mov32(R5, R4),
        op::alu(k::BPF_ADD, R0, R5),
        op::load(k::BPF_W, R5, R1, sk_buff::LEN),
        op::jump_if_above(R0, R5, past_the_end),
        op::set(R5, 0),
        op::call_helper(helper),
        op::jump(done),
        op::set(R0, -libc::EFAULT),
        op::jump(done),
        op::set(R0, -libc::EINVAL),
    ]
}

fn absent(op: &Op, what: &str) -> Refusal {
    Refusal::at(op, format!("tc has no counterpart to {what}"))
}
