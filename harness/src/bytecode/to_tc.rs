//! Rewrites an XDP program to run on an skb. docs/programs.md has the table in prose.

use std::collections::{BTreeMap, BTreeSet};

use libbpf_sys as k;

use super::code::Edit;
use super::dataflow::{CONTEXT, Dataflow, Value};
use super::op::{self, Op, R0, R1, R2, R5, sk_buff, tc, xdp, xdp_md};
use super::{Code, Function, Refusal, Symbols, Translation};
use crate::model::Caveat;

/// XDP kfuncs and their skb twins.
pub const KFUNC_TWINS: [(&str, &str); 3] = [
    ("bpf_xdp_ct_lookup", "bpf_skb_ct_lookup"),
    ("bpf_xdp_ct_alloc", "bpf_skb_ct_alloc"),
    ("bpf_dynptr_from_xdp", "bpf_dynptr_from_skb"),
];

const LOAD_BYTES: &str =
    "bpf_xdp_load_bytes becomes bpf_skb_load_bytes at tc, which fails with EFAULT, not EINVAL";
const STORE_BYTES: &str = "bpf_xdp_store_bytes becomes bpf_skb_store_bytes at tc, which may \
    copy the skb and fails with EFAULT, not EINVAL";
const MTU: &str = "bpf_fib_lookup and bpf_check_mtu judge the MTU by the skb at tc, so their \
    answers can differ";
const KFUNC: &str = "XDP kfuncs are swapped for their skb twins at tc";
const QUEUE: &str = "rx_queue_index is read from queue_mapping at tc";

/// `shims` holds the functions of `shims.bpf.c`, by name.
pub fn translate(
    code: &Code,
    symbols: &Symbols,
    shims: &BTreeMap<String, Function>,
) -> Result<Translation, Refusal> {
    let flow = Dataflow::of(code)?;
    let mut pass = Pass {
        symbols,
        first_shim: code.functions.len(),
        shims: Vec::new(),
        caveats: [].into(),
        edits_packet: false,
    };
    let mut functions = Vec::new();
    for (index, function) in code.functions.iter().enumerate() {
        functions.push(function.edit(|at, op| pass.edit(op, flow.regs(index, at)))?);
    }
    for name in pass.shims {
        let missing = || Refusal::new(format!("the {name} shim is missing from this build"));
        functions.push(shims.get(name).ok_or_else(missing)?.detached());
    }
    Ok(Translation {
        code: Code { functions },
        caveats: pass.caveats,
        needs_reclassifying: pass.edits_packet,
    })
}

struct Pass<'a> {
    symbols: &'a Symbols,
    first_shim: usize,
    shims: Vec<&'static str>,
    caveats: BTreeSet<&'static str>,
    edits_packet: bool,
}

impl Pass<'_> {
    fn edit(&mut self, op: &Op, regs: &[Value; 11]) -> Result<Edit, Refusal> {
        if let Some(offset) = Dataflow::context_field(regs, op)? {
            return self.field(op, offset).map(Edit::Replace);
        }
        let is_store = matches!(op.class(), k::BPF_ST | k::BPF_STX);
        if is_store && regs[usize::from(op.dst)] == Value::Packet {
            self.caveats.insert(Caveat::Writes.into());
        }
        let is_own_memory = matches!(
            regs[usize::from(op.dst)],
            Value::Other | Value::Stack { .. }
        );
        self.edits_packet |= is_store && !is_own_memory;
        self.edits_packet |= matches!(
            op.helper(),
            Some(k::BPF_FUNC_xdp_adjust_head | k::BPF_FUNC_xdp_store_bytes)
        );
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
                self.caveats.insert(QUEUE);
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
            k::BPF_FUNC_redirect => (Caveat::Redirect.into(), redirect()),
            k::BPF_FUNC_redirect_map => {
                self.require_devmap(op, regs)?;
                (Caveat::Devmap.into(), self.shim("redirect_map"))
            }
            k::BPF_FUNC_xdp_adjust_head => {
                self.caveats.insert(Caveat::GuessedTunnel.into());
                (Caveat::AdjustHead.into(), self.shim("adjust_head"))
            }
            k::BPF_FUNC_xdp_adjust_tail => (Caveat::AdjustTail.into(), self.shim("adjust_tail")),
            k::BPF_FUNC_xdp_load_bytes => (
                LOAD_BYTES,
                vec![op::call_helper(k::BPF_FUNC_skb_load_bytes)],
            ),
            k::BPF_FUNC_xdp_store_bytes => (
                STORE_BYTES,
                vec![op::set(R5, 0), op::call_helper(k::BPF_FUNC_skb_store_bytes)],
            ),
            k::BPF_FUNC_fib_lookup | k::BPF_FUNC_check_mtu => (MTU, vec![*op]),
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
            self.caveats.insert(KFUNC);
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

    fn shim(&mut self, name: &'static str) -> Vec<Op> {
        let known = self.shims.iter().position(|shim| *shim == name);
        let index = known.unwrap_or_else(|| {
            self.shims.push(name);
            self.shims.len() - 1
        });
        vec![op::call_function(self.first_shim + index)]
    }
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
