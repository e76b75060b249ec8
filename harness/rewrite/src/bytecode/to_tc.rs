//! Translates an XDP program's context accesses, helper calls and kfunc calls for an skb.
//! docs/programs.md lists the translations.

use libbpf_sys as k;

use super::code::Edit;
use super::dataflow::{CONTEXT, Dataflow, RegValue, context_field, require_unextended};
use super::helpers::{self, AtTc, SKB_KFUNCS};
use super::liveness::is_result_read;
use super::op::{self, BranchTarget, Op, Opcode, R0, R1, R3, sk_buff, xdp_md};
use super::pull::{Patches, Segments};
use super::usage::first_broadcast;
use super::{Bytecode, Function, ObjectSymbols, Refusal, Shims, adapter, intern};

/// Settings that an entry shares with all its stages.
#[derive(Debug, Clone, Copy, Default)]
pub struct ChainOptions {
    /// How many bytes must be linear after a resize.
    pub pulled: u32,
    pub moves_head_both_ways: bool,
    pub segments: Segments,
}

/// A program with more calls to replace by snippets than this gets one function for each helper.
const MAX_INLINED: usize = 16;

/// The result still returns XDP verdicts.
pub fn translate(
    code: &Bytecode,
    symbols: &ObjectSymbols,
    shims: &Shims,
    chain: ChainOptions,
) -> Result<Bytecode, Refusal> {
    translate_patched(code, symbols, shims, chain, &Patches::default())
}

pub fn translate_patched(
    code: &Bytecode,
    symbols: &ObjectSymbols,
    shims: &Shims,
    chain: ChainOptions,
    patches: &Patches,
) -> Result<Bytecode, Refusal> {
    let flow = Dataflow::of(code)?;
    let is_inlined = |id| matches!(helpers::describe(id).0, AtTc::Inline(_));
    let may_inline = code
        .ops()
        .filter_map(Op::helper)
        .filter(|&id| is_inlined(id))
        .count()
        <= MAX_INLINED;
    let mut added = Vec::new();
    let mut call =
        |function| op::call_function(code.functions.len() + intern(&mut added, function));
    let mut out = patches.apply_with(code, |function, at, op| {
        let regs = flow.regs(function, at);
        if let Some(offset) = context_field(regs, op)? {
            return field(op, offset);
        }
        if let Opcode::LoadLegacy { .. } = op.opcode {
            return Err(op.refuse("it uses LD_ABS or LD_IND, which XDP doesn't have"));
        }
        if let Some(id) = op.helper() {
            let edit = helper(op, id, regs, symbols, chain, |name| {
                call(shims[name].clone())
            })?;
            if may_inline || !is_inlined(id) {
                return Ok(edit);
            }
            let body = op::concat([edit.applied_to(op), vec![op::exit()]]);
            return Ok(Edit::Replace(vec![call(Function::new(body))]));
        }
        match op.target {
            BranchTarget::Function(callee)
                if op.is_call()
                    && code.functions[callee].calls_helper(k::BPF_FUNC_tail_call)
                    && is_result_read(code, function, at) =>
            {
                Ok(Edit::Around(Vec::new(), adapter::unmark_result()))
            }
            _ => kfunc(op, symbols),
        }
    })?;
    if let Some(op) = first_broadcast(code)? {
        let what = "bpf_redirect_map with flags that may hold BPF_F_BROADCAST";
        return Err(absent(&op, what));
    }
    out.functions.extend(added);
    Ok(out)
}

fn field(op: &Op, offset: i16) -> Result<Edit, Refusal> {
    if !op.is_load() || op.width() != 4 {
        return Err(op.refuse("it uses xdp_md other than by a 32-bit read"));
    }
    if [xdp_md::DATA, xdp_md::DATA_END, xdp_md::DATA_META].contains(&offset) {
        require_unextended(op)?;
    }
    let read = |off| Op { off, ..*op };
    Ok(Edit::Replace(match offset {
        xdp_md::DATA => vec![read(sk_buff::DATA)],
        xdp_md::DATA_END => vec![read(sk_buff::DATA_END)],
        xdp_md::DATA_META => vec![read(sk_buff::DATA_META)],
        // skb->ingress_ifindex is 0 under BPF_PROG_TEST_RUN. At ingress the two are equal.
        xdp_md::INGRESS_IFINDEX => vec![read(sk_buff::IFINDEX)],
        // skb_record_rx_queue stores the queue plus one, and 0 means none.
        xdp_md::RX_QUEUE_INDEX => vec![
            read(sk_buff::QUEUE_MAPPING),
            op::jump_if(k::BPF_JEQ, op.dst, 0, 3),
            op::alu_imm(k::BPF_SUB, op.dst, 1),
        ],
        xdp_md::EGRESS_IFINDEX => return Err(absent(op, "egress_ifindex")),
        _ => return Err(absent(op, &format!("the xdp_md field at offset {offset}"))),
    }))
}

/// Applies the helper's row in [`helpers::describe`], and the cases that depend on its arguments.
fn helper(
    op: &Op,
    id: u32,
    regs: &[RegValue; 11],
    symbols: &ObjectSymbols,
    chain: ChainOptions,
    mut call: impl FnMut(&'static str) -> Op,
) -> Result<Edit, Refusal> {
    if id == k::BPF_FUNC_redirect_map {
        match regs[1].map_fd().and_then(|fd| symbols.map_types.get(&fd)) {
            Some(&k::BPF_MAP_TYPE_CPUMAP) => Err(absent(op, "bpf_redirect_map on a cpumap")),
            Some(&k::BPF_MAP_TYPE_XSKMAP) => Err(absent(op, "bpf_redirect_map on an xskmap")),
            Some(_) => Ok(()),
            None => Err(op.refuse("bpf_redirect_map's map isn't one known map")),
        }?;
    }
    Ok(Edit::Replace(match (id, helpers::describe(id).0) {
        (k::BPF_FUNC_xdp_get_buff_len, _) if regs[1] != CONTEXT => return Ok(Edit::Keep),
        (k::BPF_FUNC_xdp_adjust_head, _) if chain.moves_head_both_ways => {
            vec![op::set32(R3, chain.pulled), call("adjust_head_both_ways")]
        }
        (k::BPF_FUNC_xdp_adjust_head, AtTc::Shim(name)) => {
            vec![op::set32(R3, chain.pulled), call(name)]
        }
        (_, AtTc::Shim(name)) => vec![call(name)],
        (_, AtTc::Inline(ops)) => ops(),
        (_, AtTc::Length) => vec![op::load(k::BPF_W, R0, R1, chain.segments.length_at())],
        (_, AtTc::Refused(name)) => return Err(absent(op, name)),
        (_, AtTc::Unchanged) => return Ok(Edit::Keep),
    }))
}

fn kfunc(op: &Op, symbols: &ObjectSymbols) -> Result<Edit, Refusal> {
    let name = symbols.kfunc_name(op).unwrap_or_default();
    if let Some((_, skb)) = SKB_KFUNCS.iter().find(|(xdp, _)| *xdp == name) {
        let &(off, imm) = symbols.kfuncs.get(*skb).ok_or_else(|| absent(op, name))?;
        return Ok(Edit::Replace(vec![Op { off, imm, ..*op }]));
    }
    match name {
        // Asked for more bytes than the packet has, the skb helper returns ENOMEM, not EINVAL.
        "bpf_xdp_pull_data" => Ok(Edit::Replace(vec![
            op::call_helper(k::BPF_FUNC_skb_pull_data),
            op::alu_imm(k::BPF_ARSH, R0, 63),
            op::alu_imm(k::BPF_AND, R0, -libc::EINVAL),
        ])),
        "bpf_throw" => Err(op.refuse("bpf_throw would skip the verdict mapping")),
        _ if helpers::is_xdp_kfunc(name) => Err(absent(op, name)),
        _ => Ok(Edit::Keep),
    }
}

fn absent(op: &Op, what: &str) -> Refusal {
    op.refuse(format!("tc has no counterpart to {what}"))
}
