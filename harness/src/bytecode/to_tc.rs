//! Rewrites an XDP program to run on an skb. docs/programs.md has the table in prose.

use std::collections::BTreeSet;

use libbpf_sys as k;

use super::code::Edit;
use super::dataflow::{CONTEXT, Dataflow, Value};
use super::liveness::is_result_read;
use super::op::{self, Op, R0, R1, R2, R3, R5, Target, sk_buff, tc, xdp, xdp_md};
use super::{Code, Function, Refusal, Shims, Symbols, Translation, adapter};
use crate::model::Caveat;

/// XDP kfuncs and their skb twins.
pub const KFUNC_TWINS: [(&str, &str); 3] = [
    ("bpf_xdp_ct_lookup", "bpf_skb_ct_lookup"),
    ("bpf_xdp_ct_alloc", "bpf_skb_ct_alloc"),
    ("bpf_dynptr_from_xdp", "bpf_dynptr_from_skb"),
];

/// `pulled` is how many bytes the program is to find linear, which must hold after a resize too.
pub fn translate(
    code: &Code,
    symbols: &Symbols,
    shims: &Shims,
    pulled: u32,
) -> Result<Translation, Refusal> {
    let flow = Dataflow::of(code)?;
    let mut pass = Pass {
        code,
        symbols,
        shims,
        pulled,
        added: Vec::new(),
        caveats: [].into(),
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
    functions.extend(pass.added.into_iter().map(Function::detached));
    Ok(Translation {
        code: Code { functions },
        caveats: pass.caveats.into_iter().map(Into::into).collect(),
    })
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
    shims: &'a Shims,
    pulled: u32,
    /// The shims that are called so far.
    added: Vec<&'a Function>,
    caveats: BTreeSet<Caveat>,
}

impl<'a> Pass<'a> {
    fn edit(&mut self, op: &Op, regs: &[Value; 11]) -> Result<Edit, Refusal> {
        if let Some(offset) = Dataflow::context_field(regs, op)? {
            return self.field(op, offset).map(Edit::Replace);
        }
        if op.is_store() && regs[usize::from(op.dst)] == Value::Packet {
            self.caveats.insert(Caveat::Writes);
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
        // A loader that relocated this access would put the XDP offset back.
        let read = |off| Op {
            off,
            relocation: None,
            ..*op
        };
        Ok(match offset as i16 {
            xdp_md::DATA => vec![read(sk_buff::DATA)],
            xdp_md::DATA_END => vec![read(sk_buff::DATA_END)],
            xdp_md::DATA_META => vec![read(sk_buff::DATA_META)],
            // skb->ingress_ifindex is 0 in a test run; at ingress the two are equal.
            xdp_md::INGRESS_IFINDEX => vec![read(sk_buff::IFINDEX)],
            xdp_md::RX_QUEUE_INDEX => {
                self.caveats.insert(Caveat::Queue);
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
        let (caveat, ops) = match id {
            k::BPF_FUNC_redirect => (Caveat::Redirect, redirect()),
            k::BPF_FUNC_redirect_map => {
                self.require_devmap(op, regs)?;
                (Caveat::Devmap, vec![self.call(&self.shims.redirect_map)])
            }
            k::BPF_FUNC_xdp_adjust_head => {
                self.caveats.insert(Caveat::GuessedTunnel);
                let call = self.call(&self.shims.adjust_head);
                (Caveat::AdjustHead, vec![op::set32(R3, self.pulled), call])
            }
            k::BPF_FUNC_xdp_adjust_tail => {
                (Caveat::AdjustTail, vec![self.call(&self.shims.adjust_tail)])
            }
            k::BPF_FUNC_xdp_load_bytes => (
                Caveat::LoadBytes,
                failing_with_einval(k::BPF_FUNC_skb_load_bytes),
            ),
            k::BPF_FUNC_xdp_store_bytes => {
                let call = failing_with_einval(k::BPF_FUNC_skb_store_bytes);
                (Caveat::StoreBytes, [vec![op::set(R5, 0)], call].concat())
            }
            k::BPF_FUNC_fib_lookup | k::BPF_FUNC_check_mtu => (Caveat::Mtu, vec![*op]),
            k::BPF_FUNC_xdp_get_buff_len if regs[1] == CONTEXT => {
                return Ok(Edit::Replace(vec![op::load(
                    k::BPF_W,
                    R0,
                    R1,
                    sk_buff::LEN,
                )]));
            }
            k::BPF_FUNC_xdp_adjust_meta => return Err(absent(op, "bpf_xdp_adjust_meta")),
            _ => return Ok(Edit::Keep),
        };
        self.caveats.insert(caveat);
        Ok(Edit::Replace(ops))
    }

    fn require_devmap(&self, op: &Op, regs: &[Value; 11]) -> Result<(), Refusal> {
        let map_type = match regs[1] {
            Value::Map { fd } => self.symbols.map_types.get(&fd).copied(),
            _ => None,
        };
        let what = match (map_type, regs[3]) {
            (Some(k::BPF_MAP_TYPE_CPUMAP), _) => "bpf_redirect_map on a cpumap",
            (Some(k::BPF_MAP_TYPE_XSKMAP), _) => "bpf_redirect_map on an xskmap",
            (None, _) => {
                return Err(Refusal::at(
                    op,
                    "bpf_redirect_map's map isn't one known map",
                ));
            }
            (_, Value::Constant(flags)) if flags & !3 == 0 => return Ok(()),
            (_, Value::Constant(_)) => "bpf_redirect_map with BPF_F_BROADCAST",
            _ => {
                return Err(Refusal::at(
                    op,
                    "bpf_redirect_map's flags may ask for a broadcast",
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
            self.caveats.insert(Caveat::Kfunc);
            return Ok(Edit::Replace(vec![Op { off, imm, ..*op }]));
        }
        match name {
            "bpf_xdp_pull_data" => Ok(Edit::Replace(vec![op::call_helper(
                k::BPF_FUNC_skb_pull_data,
            )])),
            "bpf_throw" => Err(Refusal::at(op, "bpf_throw would skip the verdict mapping")),
            _ if name.contains("xdp") => Err(absent(op, name)),
            _ => Ok(Edit::Keep),
        }
    }

    fn call(&mut self, shim: &'a Function) -> Op {
        let known = self.added.iter().position(|known| *known == shim);
        let index = known.unwrap_or_else(|| {
            self.added.push(shim);
            self.added.len() - 1
        });
        op::call_function(self.code.functions.len() + index)
    }
}

/// For bytes that the packet doesn't have, the skb's helpers return EFAULT and XDP's EINVAL.
fn failing_with_einval(helper: u32) -> Vec<Op> {
    vec![
        op::call_helper(helper),
        op::alu_imm(k::BPF_ARSH, R0, 63),
        op::alu_imm(k::BPF_AND, R0, -libc::EINVAL),
    ]
}

/// XDP's helper takes no flags and returns XDP verdicts; tc's does neither.
fn redirect() -> Vec<Op> {
    vec![
        op::jump_if(k::BPF_JNE, R2, 0, 5),
        op::call_helper(k::BPF_FUNC_redirect),
        op::jump_if(k::BPF_JNE, R0, tc::REDIRECT, 5),
        op::set(R0, xdp::REDIRECT),
        op::jump(6),
        op::set(R0, xdp::ABORTED),
    ]
}

fn absent(op: &Op, what: &str) -> Refusal {
    Refusal::at(op, format!("tc has no counterpart to {what}"))
}
