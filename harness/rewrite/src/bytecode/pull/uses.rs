//! Classifies the ops that depend on how much of the packet is linear.

use std::collections::BTreeMap;

use super::provenance::{Ids, Landmarks, Provenance};
use crate::bytecode::dataflow::{Domain, InsnVisit, walk_assuming};
use crate::bytecode::op::{Alu, Bits, Op, Opcode, Reg, Test};
use crate::bytecode::usage::{Extent, Interval, Reaches, WHOLE_PACKET};
use crate::bytecode::{Bytecode, ObjectSymbols, Position, Refusal};

/// A check may cover this many more bytes than are read through it, and still pull them all.
const UNREAD_BYTES: i64 = 64;
/// This many checks of one pointer are an unrolled loop.
const CHECKS_IN_A_SCAN: usize = 16;

/// An unsigned comparison of a packet pointer with `data_end`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Comparison {
    pub pointer: Reg,
    pub end: Reg,
    /// Whether the jump is taken if the packet is long enough.
    pub passes_if_taken: bool,
    /// Whether the packet must also have the byte at the pointer.
    pub is_strict: bool,
    /// If it is one of many in a scan: the bytes that they may need together.
    pub scanned: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Use {
    /// A comparison that allows later accesses.
    BoundsCheck(Comparison),
    /// A comparison that allows none, or only accesses that end this far before its pointer.
    LengthCheck(Comparison, Option<i32>),
    /// Arithmetic that adds `data_end` to its result, or subtracts it.
    Length {
        is_subtracted: bool,
        /// The packet may have moved since `data_end` was loaded, and hadn't before.
        is_stale: bool,
    },
    /// One that can't be rewritten, so its bytes must be linear beforehand.
    Other,
}

impl Use {
    /// How many bytes must be linear at most, of the `reach` that the original op has.
    pub fn needs(self, reach: u32) -> u32 {
        match self {
            Self::BoundsCheck(..) | Self::Other => reach,
            Self::LengthCheck(_, Some(_)) if reach == WHOLE_PACKET => reach,
            Self::LengthCheck(_, Some(unread)) => reach.saturating_sub(unread as u32),
            Self::LengthCheck(_, None) | Self::Length { .. } => 0,
        }
    }
}

#[derive(Default)]
struct Observed {
    /// The two registers of each op that has a reach, over every path and caller.
    operands: BTreeMap<Position, [Provenance; 2]>,
    /// How far past the start of these ids the packet is accessed.
    accessed: BTreeMap<Ids, i64>,
    stale_access: Option<Op>,
}

pub fn classify(
    code: &Bytecode,
    symbols: &ObjectSymbols,
    reaches: &Reaches,
    landmarks: &Landmarks,
) -> Result<BTreeMap<Position, Use>, Refusal> {
    let mut seen = Observed::default();
    walk_assuming::<Provenance>(code, landmarks, |visit| {
        seen.note_accesses(code, symbols, &visit);
        if reaches.contains_key(&visit.position()) {
            let unset = [Provenance::UNSET; 2];
            let known = seen.operands.entry(visit.position()).or_insert(unset);
            for (known, reg) in known.iter_mut().zip([visit.op.dst, visit.op.src]) {
                *known = known.join(visit.regs[reg].detail);
            }
        }
    })?;
    if let Some(op) = seen.stale_access {
        return Err(op.refuse(
            "it uses a packet pointer after a call that may move the packet; load data and data_end again after that call",
        ));
    }

    let mut uses = BTreeMap::new();
    let mut by_ids = BTreeMap::<Ids, Vec<(Position, Comparison)>>::new();
    for (&position, &operands) in &seen.operands {
        let op = code.op(position);
        let Some((comparison, pointer)) = as_comparison(op, operands) else {
            uses.insert(position, as_length(op, operands).unwrap_or(Use::Other));
            continue;
        };
        let fixed = pointer.fixed.unwrap_or(Interval::ANY);
        let unread = seen.furthest_access(pointer.ids);
        let found = match unread.map(|read| fixed.min.saturating_sub(read)) {
            None => Use::LengthCheck(comparison, None),
            Some(unread) if unread > UNREAD_BYTES && unread <= u16::MAX.into() => {
                Use::LengthCheck(comparison, Some(unread as i32))
            }
            Some(_) if landmarks.in_loops.contains(&position) && !pointer.is_chained => {
                let scanned = Some(reaches[&position].bytes());
                Use::BoundsCheck(Comparison {
                    scanned,
                    ..comparison
                })
            }
            Some(_) => {
                let alike = by_ids.entry(pointer.ids).or_default();
                alike.push((position, comparison));
                Use::BoundsCheck(comparison)
            }
        };
        uses.insert(position, found);
    }
    for scan in by_ids.values().filter(|of| of.len() >= CHECKS_IN_A_SCAN) {
        let scanned = scan.iter().map(|(at, _)| reaches[at].bytes()).max();
        uses.extend(
            scan.iter()
                .map(|&(at, of)| (at, Use::BoundsCheck(Comparison { scanned, ..of }))),
        );
    }
    Ok(uses)
}

impl Observed {
    fn note_accesses(
        &mut self,
        code: &Bytecode,
        symbols: &ObjectSymbols,
        visit: &InsnVisit<Provenance>,
    ) {
        let op = visit.op;
        let held = |reg: Reg| visit.regs[reg].detail;
        let mut note = |pointer: Provenance, bytes: Option<i16>| {
            if let Some(fixed) = pointer.fixed {
                let end = bytes.map_or(i64::MAX, |bytes| fixed.max.saturating_add(bytes.into()));
                let furthest = self.accessed.entry(pointer.ids).or_default();
                *furthest = end.max(*furthest);
            }
        };
        let mut used = Vec::new();
        if let Some(base) = op.base() {
            note(
                held(base),
                op.offset().and_then(|at| at.checked_add(op.width())),
            );
            used.push(base);
        } else if op.is_call() && op.callee().is_none_or(|to| code.functions[to].is_global) {
            symbols.arguments(op).for_each(|reg| note(held(reg), None));
            used.extend(symbols.arguments(op));
        } else if op.is_comparison() && op.operands().any(|reg| held(reg).extent.is_end) {
            used.extend(op.operands());
        }
        let is_stale = |&reg: &Reg| held(reg).is_stale && held(reg).extent.is_packet_pointer();
        if used.iter().any(is_stale) {
            self.stale_access.get_or_insert(*op);
        }
    }

    fn furthest_access(&self, ids: Ids) -> Option<i64> {
        let sharing = self.accessed.iter().filter(|(of, _)| *of & ids != 0);
        sharing.map(|(_, end)| *end).max()
    }
}

fn is_only_end(value: Provenance) -> bool {
    value.extent == Extent::END
}

fn as_comparison(op: &Op, [left, right]: [Provenance; 2]) -> Option<(Comparison, Provenance)> {
    let (is_taken_if_less, is_taken_if_equal) = match op.opcode {
        _ if !op.reads_source() => return None,
        Opcode::Branch(Test::Lt, Bits::B64) => (true, false),
        Opcode::Branch(Test::Le, Bits::B64) => (true, true),
        Opcode::Branch(Test::Gt, Bits::B64) => (false, false),
        Opcode::Branch(Test::Ge, Bits::B64) => (false, true),
        _ => return None,
    };
    let (held, pointer, end, passes_if_taken) = match (is_only_end(left), is_only_end(right)) {
        (false, true) => (left, op.dst, op.src, is_taken_if_less),
        (true, false) => (right, op.src, op.dst, !is_taken_if_less),
        _ => return None,
    };
    let comparison = Comparison {
        pointer,
        end,
        passes_if_taken,
        is_strict: passes_if_taken != is_taken_if_equal,
        scanned: None,
    };
    (held.extent.packet.is_some() && !held.extent.is_end).then_some((comparison, held))
}

fn as_length(op: &Op, [own, source]: [Provenance; 2]) -> Option<Use> {
    let is_register_source_an_end = op.reads_source() && source.extent.is_end;
    let (end, is_subtracted) = match op.alu()? {
        Alu::Mov if is_register_source_an_end => (source, false),
        Alu::Sub if !is_register_source_an_end => (own, false),
        Alu::Sub if !own.extent.is_end => (source, true),
        _ => return None,
    };
    let length = Use::Length {
        is_subtracted,
        is_stale: end.is_stale,
    };
    (is_only_end(end) && !(end.is_stale && end.is_after_move)).then_some(length)
}
