//! Tries to prove that a program finds in a merged skb what it would find in each segment.
//!
//! The program is interpreted on each kind of frame that GRO merges. Either all such frames get one
//! verdict and have no other effect, or no value that varies between segments is branched on, stored,
//! passed to a helper or returned.

use std::collections::BTreeSet;

use etherparse::{EtherType, IpNumber};
use libbpf_sys as k;

use super::headers::{Byte, Headers, MIN_AFTER_ETHERNET, MIN_AFTER_IP, Offset, SAME};
use super::taint::{Merged, Taint};
use crate::bytecode::dataflow::{Domain, InsnVisit, walk_assuming};
use crate::bytecode::effects::has_side_effect;
use crate::bytecode::op::{Alu, Op, Opcode};
use crate::bytecode::{Bytecode, ObjectSymbols, Position, Refusal};
use hookbench_record::model::Act;

/// Besides IP, TCP and UDP, these protocols have a `gro_receive` callback.
const TAGS: [EtherType; 2] = [EtherType::VLAN_TAGGED_FRAME, EtherType::PROVIDER_BRIDGING];
const BRIDGED_ETHERNET: EtherType = EtherType(0x6558);
const PPPOE_SESSION: EtherType = EtherType(0x8864);
const TUNNEL: Byte = Byte::OneOf([IpNumber::IPV4, IpNumber::IPV6, IpNumber::GRE]);
const EXTENSION_HEADER: Byte = Byte::OneOf([
    IpNumber::IPV6_HEADER_HOP_BY_HOP,
    IpNumber::IPV6_ROUTE_HEADER,
    IpNumber::IPV6_DESTINATION_OPTIONS,
]);
const TCP: Byte = Byte::Is(IpNumber::TCP.0);
const UDP: Byte = Byte::Is(IpNumber::UDP.0);
/// The proof fails for a parser that follows more. Each tag doubles the number of frames to try.
const MAX_TAGS: usize = 4;
const MAX_EXTENSION_HEADERS: usize = 12;

/// Why the proof fails, if it does, and at which op.
type Unproved = Result<Option<(Act, Op)>, Refusal>;

pub struct Proof<'p> {
    pub code: &'p Bytecode,
    pub symbols: &'p ObjectSymbols,
    /// If the program is to run once for each segment: the ops that can then be given its length.
    pub length_uses: Option<&'p BTreeSet<Position>>,
    pub undecided: Undecided,
}

/// The branches that may go either way.
#[derive(Default)]
pub struct Undecided {
    pub in_any_frame: BTreeSet<Position>,
    /// In a kind of frame that may get more than one verdict.
    pub before_a_choice: BTreeSet<Position>,
}

/// Whether the next header can be specified, should a kind of frame be too vague.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Vague,
    Final,
}

impl Proof<'_> {
    pub fn first_unproved(&mut self) -> Unproved {
        self.after_addresses(&Headers::addresses(), 0)
    }

    /// Tries each EtherType after `start`. The next header is specified only if the proof fails
    /// without it.
    fn after_addresses(&mut self, start: &Headers, tags: usize) -> Unproved {
        let others = [BRIDGED_ETHERNET, PPPOE_SESSION];
        let types = [EtherType::IPV4, EtherType::IPV6].into_iter();
        for ether_type in types.chain(TAGS).chain(others) {
            let typed = start.and_type(ether_type);
            let is_tag = TAGS.contains(&ether_type) && tags < MAX_TAGS;
            let is_ip = [EtherType::IPV4, EtherType::IPV6].contains(&ether_type);
            let kind = if is_tag || is_ip {
                Kind::Vague
            } else {
                Kind::Final
            };
            let unproved = match (
                self.unproved(typed.clone(), MIN_AFTER_ETHERNET, kind)?,
                ether_type,
            ) {
                (Some(_), EtherType::IPV4) => self.after_ip(&|next| typed.and_ipv4(next), None)?,
                (Some(_), EtherType::IPV6) => {
                    self.after_ip(&|next| typed.and_ipv6(next), Some(0))?
                }
                (Some(_), _) if is_tag => self.after_addresses(&typed.and(&[SAME; 2]), tags + 1)?,
                (Some((_, op)), _) if TAGS.contains(&ether_type) => {
                    Some((Act::FollowsManyTags, op))
                }
                (unproved, _) => unproved,
            };
            if unproved.is_some() {
                return Ok(unproved);
            }
        }
        Ok(None)
    }

    /// `ip` gives the headers that announce a protocol. IPv6's have had some `extensions`.
    fn after_ip(&mut self, ip: &dyn Fn(Byte) -> Headers, extensions: Option<usize>) -> Unproved {
        let kinds = [
            (ip(TCP).and_tcp(), 1),
            (ip(UDP).and_udp(), 1),
            (ip(TUNNEL), MIN_AFTER_ETHERNET),
        ];
        for (headers, more) in kinds {
            if let Some(unproved) = self.unproved(headers, more, Kind::Final)? {
                return Ok(Some(unproved));
            }
        }
        let Some(count) = extensions else {
            return Ok(None);
        };
        let extended = ip(EXTENSION_HEADER);
        let kind = if count < MAX_EXTENSION_HEADERS {
            Kind::Vague
        } else {
            Kind::Final
        };
        match self.unproved(extended.clone(), 8 + MIN_AFTER_IP, kind)? {
            Some(_) if kind == Kind::Vague => {
                self.after_ip(&|next| extended.and_extension(next), Some(count + 1))
            }
            unproved => Ok(unproved),
        }
    }

    /// Tries one kind of frame, whose segments have at least `more` bytes after `headers`.
    fn unproved(&mut self, headers: Headers, more: usize, kind: Kind) -> Unproved {
        let merged = Merged {
            headers: headers.followed_by_at_least(more),
            has_lengths: self.length_uses.is_some(),
        };
        let (mut first, mut verdict, mut undecided) = (None, Taint::Unset, Vec::new());
        let (mut has_effects, mut on_length, mut varying_load) = (false, None, None);
        walk_assuming(self.code, &merged, |visit| {
            let op = visit.op;
            let is_decided =
                op.is_comparison() && Taint::is_taken(op, visit.regs, &merged).is_some();
            if op.is_comparison() && !is_decided {
                undecided.push(visit.position());
                if op
                    .operands()
                    .any(|reg| visit.regs[reg].detail == Taint::End)
                {
                    on_length = Some((Act::VerdictVaries, self.code.located(visit.position())));
                }
            }
            if first.is_none() && !is_decided && !self.is_same_for_all(&visit, &merged.headers) {
                let is_of_length = op
                    .operands()
                    .any(|reg| visit.regs[reg].detail == Taint::End);
                first = Some(match varying_load.filter(|_| !is_of_length) {
                    _ if op.helper() == Some(k::BPF_FUNC_xdp_load_bytes) => {
                        (Act::LoadsFromSegment, self.code.located(visit.position()))
                    }
                    Some(load) => (Act::DependsOnSegment, self.code.located(load)),
                    None if self.length_uses.is_none() && op.is_jump() => {
                        (Act::VerdictVaries, self.code.located(visit.position()))
                    }
                    None => (Act::DependsOnSegment, self.code.located(visit.position())),
                });
            }
            let reads_packet = op
                .base()
                .is_some_and(|base| matches!(visit.regs[base].detail, Taint::Packet(_)));
            if first.is_none()
                && reads_packet
                && !Taint::result(op, visit.regs, &merged).is_invariant()
            {
                varying_load = Some(visit.position());
            }
            if op.is_exit() && visit.function == 0 {
                verdict = verdict.join(visit.regs[0].detail);
            } else if (op.is_store() || op.is_call())
                && has_side_effect(op, &visit.regs.map(|cell| cell.value), self.symbols)
            {
                has_effects = true;
            }
            if op.helper() == Some(k::BPF_FUNC_tail_call) {
                verdict = Taint::UNKNOWN;
            }
        })?;
        let is_choice = !matches!(verdict, Taint::Number(_));
        let unproved = first.filter(|_| is_choice || has_effects);
        let unproved = unproved.or(on_length.filter(|_| is_choice && kind == Kind::Vague));
        if unproved.is_none() {
            self.undecided.in_any_frame.extend(&undecided);
            self.undecided
                .before_a_choice
                .extend(undecided.iter().filter(|_| is_choice));
        }
        Ok(unproved)
    }

    fn is_same_for_all(&self, visit: &InsnVisit<Taint>, headers: &Headers) -> bool {
        let (op, regs) = (visit.op, visit.regs);
        let held = |reg: usize| regs[reg].detail;
        let gets_length = || {
            self.length_uses
                .is_some_and(|uses| uses.contains(&visit.position()))
        };
        match op.opcode {
            Opcode::Branch(..) => match [held(op.dst), Taint::operand(op, regs)] {
                [Taint::Packet(_), Taint::Number(0)] => true,
                [Taint::Packet(_), Taint::End] | [Taint::End, Taint::Packet(_)] => gets_length(),
                sides => sides.iter().all(|side| side.is_invariant()),
            },
            Opcode::Store | Opcode::StoreImmediate | Opcode::Atomic(_) => {
                // The verifier allows only full-width spills of a pointer, and those are tracked.
                let is_spill = op.stores_whole_register() && regs[op.dst].value.is_exact_stack();
                is_spill && matches!(held(op.src), Taint::Packet(_) | Taint::End)
                    || op.operands().all(|reg| held(reg).is_invariant())
            }
            Opcode::Call => op
                .helper()
                .is_none_or(|helper| self.gets_same_arguments(helper, visit, headers)),
            Opcode::Alu(alu, _) => {
                let takes_length =
                    alu == Alu::Sub && op.operands().any(|reg| held(reg) == Taint::End);
                !takes_length || self.length_uses.is_none() || gets_length()
            }
            Opcode::Exit => self.is_subprogram(visit.function) || held(0).is_invariant(),
            Opcode::LoadLegacy { .. } => false,
            Opcode::Load | Opcode::LoadSigned | Opcode::LoadWide => true,
            Opcode::Jump | Opcode::LongJump | Opcode::MayGoto => true,
        }
    }

    /// A subprogram's result is tracked into its caller. The entry's is a verdict, and a callback's
    /// decides whether it runs again, so those two must not vary.
    fn is_subprogram(&self, function: usize) -> bool {
        function != 0 && !self.code.is_callback(function)
    }

    fn gets_same_arguments(
        &self,
        helper: u32,
        visit: &InsnVisit<Taint>,
        headers: &Headers,
    ) -> bool {
        let arguments = visit.regs.map(|cell| cell.detail);
        let takes_key = matches!(
            helper,
            k::BPF_FUNC_map_lookup_elem | k::BPF_FUNC_map_update_elem | k::BPF_FUNC_map_delete_elem
        );
        let is_same = |reg: usize| match arguments[reg] {
            Taint::Packet(Some(key)) if takes_key && reg == 2 => {
                let map = visit.regs[1].value.map_fd();
                let key_bytes = map.and_then(|fd| self.symbols.key_bytes.get(&fd));
                key_bytes.is_some_and(|&bytes| headers.is_same_in_all(key, bytes.into()))
            }
            argument => argument.is_invariant(),
        };
        match (helper, arguments[2], arguments[4]) {
            (k::BPF_FUNC_xdp_load_bytes, Taint::Number(start), Taint::Number(length)) => {
                let start = Offset {
                    bytes: start as i64,
                    sizes: 0,
                };
                headers.is_same_in_all(start, length) && is_same(3)
            }
            (k::BPF_FUNC_xdp_load_bytes, ..) => false,
            _ => self.symbols.arguments(visit.op).all(is_same),
        }
    }
}
