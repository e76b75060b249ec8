//! Labels instructions for the profiler, by way of line info, which the kernel keeps up to date
//! through the verifier's patching and the JIT.
//!
//! A loaded program has no use for column numbers, so the column holds a [`InsnLabel`] instead.

use std::collections::BTreeMap;

use libbpf_sys as k;

use super::{Encoded, LineInfo};

const HELPER_BITS: u32 = 8;
const HELPER_MASK: u32 = (1 << HELPER_BITS) - 1;
const COLUMN_MASK: u32 = (1 << LineInfo::COLUMN_BITS) - 1;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum InsnOrigin {
    /// Also all code in an object without line info, where ours can't be told from the program's.
    Program = 0,
    Rewrite = 1,
    Counter = 2,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct InsnLabel {
    pub author: InsnOrigin,
    /// The id of the helper that the instruction calls.
    pub helper: Option<u32>,
}

impl InsnLabel {
    pub fn from_column(column: u32) -> Self {
        let author = match column >> HELPER_BITS {
            1 => InsnOrigin::Rewrite,
            2 => InsnOrigin::Counter,
            _ => InsnOrigin::Program,
        };
        let helper = Some(column & HELPER_MASK).filter(|&id| id != 0);
        Self { author, helper }
    }
}

/// The line info to load, by instruction offset. Each helper call gets a record of its own.
pub fn marked_lines(encoded: &Encoded) -> BTreeMap<usize, LineInfo> {
    let has_lines = encoded.lines.values().any(|line| line.number().is_some());
    let mut marked = BTreeMap::new();
    let (mut line, mut previous) = (LineInfo::default(), None);
    for (at, insn) in encoded.insns.iter().enumerate() {
        line = encoded.lines.get(&at).copied().unwrap_or(line);
        let author = match line {
            LineInfo::OF_COUNTER => InsnOrigin::Counter,
            _ if has_lines && line == LineInfo::default() => InsnOrigin::Rewrite,
            _ => InsnOrigin::Program,
        };
        let calls_helper = u32::from(insn.code) == k::BPF_JMP | k::BPF_CALL && insn.regs == 0;
        let helper = Some(insn.imm as u32).filter(|&id| calls_helper && id <= HELPER_MASK);
        let column = (author as u32) << HELPER_BITS | helper.unwrap_or(0);
        let own = LineInfo {
            line_col: line.line_col & !COLUMN_MASK | column,
            ..line
        };
        // `check_btf_line` requires a record at the start of every function.
        if previous.replace(own) != Some(own) || encoded.functions.contains_key(&at) {
            marked.insert(at, own);
        }
    }
    marked
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bytecode::op::{self, Op, R0};
    use crate::bytecode::{Bytecode, Function};

    fn marks(ops: Vec<Op>) -> Vec<(usize, Option<u32>, InsnOrigin, Option<u32>)> {
        let functions = vec![Function::new(ops)];
        let lines = marked_lines(&Bytecode { functions }.encode().unwrap());
        let read = |(at, line): (usize, LineInfo)| {
            let InsnLabel { author, helper } = InsnLabel::from_column(line.line_col & COLUMN_MASK);
            (at, line.number(), author, helper)
        };
        lines.into_iter().map(read).collect()
    }

    #[test]
    fn a_helper_call_and_our_own_code_are_told_apart_from_the_lines() {
        let on = |line, op| Op {
            line: Some(line),
            ..op
        };
        let seventh = LineInfo {
            file: 1,
            text: 2,
            line_col: 7 << LineInfo::COLUMN_BITS | 300,
        };
        let ops = vec![
            on(LineInfo::OF_COUNTER, op::set(R0, 0)),
            on(seventh, op::set_wide(R0, 1, 2)),
            on(seventh, op::call_helper(5)),
            on(seventh, op::set(R0, 0)),
            op::exit(),
        ];
        assert_eq!(
            marks(ops),
            [
                (0, None, InsnOrigin::Counter, None),
                (1, Some(7), InsnOrigin::Program, None),
                (3, Some(7), InsnOrigin::Program, Some(5)),
                (4, Some(7), InsnOrigin::Program, None),
                (5, None, InsnOrigin::Rewrite, None),
            ]
        );
    }

    #[test]
    fn without_lines_nothing_is_put_down_to_the_rewrite() {
        let ops = vec![op::set(R0, 0), op::exit()];
        assert_eq!(marks(ops), [(0, None, InsnOrigin::Program, None)]);
    }
}
