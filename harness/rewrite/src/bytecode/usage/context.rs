//! Finds where a program may read the `xdp_buff` behind its context. At tc that is an `sk_buff`,
//! and the verifier doesn't check such a read against either type.

use libbpf_sys as k;

use super::summary::PacketUsage;
use crate::bytecode::dataflow::{RegValue, Registers, walk};
use crate::bytecode::helpers::is_xdp_kfunc;
use crate::bytecode::op::Op;
use crate::bytecode::{Bytecode, ObjectSymbols, Refusal};
use hookbench_record::model::Act;

/// The register that holds the address, if this call reads arbitrary kernel memory.
pub(super) fn address_read_by(op: &Op, symbols: &ObjectSymbols) -> Option<usize> {
    match op.helper() {
        Some(
            k::BPF_FUNC_probe_read
            | k::BPF_FUNC_probe_read_str
            | k::BPF_FUNC_probe_read_kernel
            | k::BPF_FUNC_probe_read_kernel_str
            | k::BPF_FUNC_snprintf_btf,
        ) => Some(3),
        _ => (symbols.kfunc_name(op) == Some("bpf_rdonly_cast")).then_some(1),
    }
}

pub(super) fn analyse(
    all: &[&Bytecode],
    symbols: &ObjectSymbols,
    usage: &mut PacketUsage,
) -> Result<(), Refusal> {
    let mut ops = all.iter().flat_map(|code| code.ops());
    let reads_any_address = ops.any(|op| address_read_by(op, symbols).is_some());
    for code in all {
        let (mut spills, mut stack_reads) = (Vec::new(), Vec::new());
        walk::<()>(code, |visit| {
            let (op, regs) = (visit.op, visit.regs);
            if passes_context(op, regs, symbols) || reads_any_address && loses_track(op, regs) {
                usage.note(Act::ReadsKernelContext, op);
            }
            if let RegValue::Stack(to) = regs[op.dst].value
                && stores_context(op, regs)
            {
                spills.push((to.frame, to.offset + i64::from(op.off)));
            }
            let address = address_read_by(op, symbols).map(|reg| regs[reg].value);
            if let Some(RegValue::Stack(from)) = address {
                let end = match regs[2].value {
                    RegValue::Constant(size) if from.is_exact => from.offset.saturating_add(size),
                    _ => 0,
                };
                stack_reads.push((from.frame, from.offset - 7..end, *op));
            }
        })?;
        // Probe-reading a spilled context yields a scalar, which is no longer tracked.
        for (frame, bytes, op) in &stack_reads {
            if spills
                .iter()
                .any(|(f, at)| f == frame && bytes.contains(at))
            {
                usage.note(Act::ReadsKernelContext, op);
            }
        }
    }
    Ok(())
}

fn stores_context(op: &Op, regs: &Registers<()>) -> bool {
    op.stored().is_some() && regs[op.src].value.may_be_context()
}

fn passes_context(op: &Op, regs: &Registers<()>, symbols: &ObjectSymbols) -> bool {
    if let Some(address) = address_read_by(op, symbols) {
        return regs[address].value.may_be_context();
    }
    let name = symbols.kfunc_name(op).unwrap_or_default();
    op.is_kfunc_call()
        && !is_xdp_kfunc(name)
        && (symbols.arguments(op)).any(|reg| regs[reg].value.may_be_context())
}

/// Whether the context becomes a scalar here, or is stored where it isn't tracked.
fn loses_track(op: &Op, regs: &Registers<()>) -> bool {
    let [own, source] = [op.dst, op.src].map(|reg| regs[reg].value);
    if op.alu().is_some() {
        let uses_it = op.operands().any(|reg| regs[reg].value.may_be_context());
        uses_it && !RegValue::arithmetic(op, own, source).may_be_context()
    } else {
        stores_context(op, regs) && !(own.is_exact_stack() && op.stores_whole_register())
    }
}
