//! Finds where the context may reach something that reads the kernel's struct behind it. The verifier
//! checks such a read against neither hook's type.

use libbpf_sys as k;

use super::{Act, Usage};
use crate::bytecode::dataflow::{Registers, Value, walk};
use crate::bytecode::op::Op;
use crate::bytecode::{Code, Refusal, Symbols, takes_either_context};

const MOST_ARGUMENTS: usize = 5;

/// The argument that is the address, if this call reads kernel memory at any that it is given.
pub(super) fn address_read_by(op: &Op, symbols: &Symbols) -> Option<usize> {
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

pub(super) fn survey(
    programs: &[&Code],
    symbols: &Symbols,
    usage: &mut Usage,
) -> Result<(), Refusal> {
    let mut ops = programs.iter().flat_map(|code| code.ops());
    let reads_any_address = ops.any(|op| address_read_by(op, symbols).is_some());
    for code in programs {
        let (mut spills, mut stack_reads) = (Vec::new(), Vec::new());
        walk::<()>(code, |visit| {
            let (op, regs) = (visit.op, visit.regs);
            if is_handed_over(op, regs, symbols) || reads_any_address && loses_track(op, regs) {
                usage.note(Act::ReadsKernelContext, op);
            }
            let value = |reg: u8| regs[usize::from(reg)].value;
            if let Value::Stack { frame, offset, .. } = value(op.dst)
                && stores_context(op, regs)
            {
                spills.push((frame, offset + i64::from(op.off)));
            }
            let address = address_read_by(op, symbols).map(|reg| regs[reg].value);
            if let Some(Value::Stack {
                frame,
                offset,
                exact,
            }) = address
            {
                let end = match regs[2].value {
                    Value::Constant(length) if exact => offset.saturating_add(length),
                    _ => 0,
                };
                stack_reads.push((frame, offset - 7..end, *op));
            }
        })?;
        // What is read from a spill in this way is a mere number.
        for (frame, bytes, op) in &stack_reads {
            if spills
                .iter()
                .any(|(own, at)| own == frame && bytes.contains(at))
            {
                usage.note(Act::ReadsKernelContext, op);
            }
        }
    }
    Ok(())
}

fn stores_context(op: &Op, regs: &Registers<()>) -> bool {
    op.class() == k::BPF_STX && op.is_store() && regs[usize::from(op.src)].value.may_be_context()
}

fn is_handed_over(op: &Op, regs: &Registers<()>, symbols: &Symbols) -> bool {
    if let Some(address) = address_read_by(op, symbols) {
        return regs[address].value.may_be_context();
    }
    let name = symbols.kfunc_name(op).unwrap_or_default();
    let count = symbols.kfunc_arguments.get(name).copied();
    let arguments = &regs[1..=count.unwrap_or(MOST_ARGUMENTS).min(MOST_ARGUMENTS)];
    op.is_kfunc_call()
        && !takes_either_context(name)
        && arguments.iter().any(|cell| cell.value.may_be_context())
}

/// Whether the context becomes a number here, or goes where the walk doesn't follow it.
fn loses_track(op: &Op, regs: &Registers<()>) -> bool {
    let [own, source] = [op.dst, op.src].map(|reg| regs[usize::from(reg)].value);
    if op.is_arithmetic() {
        let uses_it = op.operation() != k::BPF_MOV && own.may_be_context()
            || op.reads_source() && source.may_be_context();
        uses_it && !Value::arithmetic(op, own, source).may_be_context()
    } else {
        let is_spill = matches!(own, Value::Stack { exact: true, .. }) && op.width() == 8;
        stores_context(op, regs) && !is_spill
    }
}
