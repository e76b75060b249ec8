//! Makes a program count how often each of its basic blocks runs.

use libbpf_sys as k;

use super::code::Edit;
use super::dataflow::Dataflow;
use super::op::{self, R8, R9};
use super::scratch::{borrowing, with_saved_registers_set};
use super::{Code, Refusal};

pub fn blocks(code: &Code) -> usize {
    code.functions
        .iter()
        .map(|function| function.leaders().len())
        .sum()
}

/// The counters are 32-bit words in the one value of array map `fd`, from word `first` on.
pub fn instrument(code: &Code, fd: i32, first: usize) -> Result<Code, Refusal> {
    let flow = Dataflow::of(code)?;
    let mut counter = first as i32;
    let mut functions = Vec::new();
    for (index, function) in code.functions.iter().enumerate() {
        let full = || Refusal::new("its stack has no room for the block counters");
        let slots = flow.spare_slots(index).ok_or_else(full)?;
        let leaders = function.leaders();
        let counted = function.edit(|at, _| {
            if !leaders.contains(&at) {
                return Ok(Edit::Keep);
            }
            let count = vec![
                op::map_value_pointer(R9, fd, counter * 4),
                op::load(k::BPF_W, R8, R9, 0),
                op::alu_imm(k::BPF_ADD, R8, 1),
                op::store(k::BPF_W, R9, 0, R8),
            ];
            counter += 1;
            Ok(Edit::Before(borrowing([R8, R9], slots, count)))
        })?;
        functions.push(with_saved_registers_set(counted));
    }
    Ok(Code { functions })
}
