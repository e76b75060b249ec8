//! Tries to prove that a program gives a GRO skb the verdict that it would give each segment.
//!
//! The program is interpreted on each kind of frame that GRO merges. Either all such frames get one
//! verdict, or no value that differs between segments is branched on, stored, passed to a helper or
//! returned. The proof applies only to a program that writes nothing and calls only pure helpers.

use etherparse::{EtherType, IpNumber};
use libbpf_sys as k;

use super::segments::Byte::{self, Is, Varies};
use super::segments::{Headers, Taint};
use crate::bytecode::dataflow::{Domain, InsnVisit, RegValue, walk_assuming};
use crate::bytecode::helpers::pure_argument_count;
use crate::bytecode::op::{BranchTarget, Op};
use crate::bytecode::{Bytecode, ObjectSymbols, Refusal};

const SAME: Byte = Byte::SAME;
const ANY: Byte = Byte::ANY;

/// Besides IP, TCP and UDP, these protocols have a `gro_receive` callback.
const TAGS: [EtherType; 2] = [EtherType::VLAN_TAGGED_FRAME, EtherType::PROVIDER_BRIDGING];
const BRIDGED_ETHERNET: EtherType = EtherType(0x6558);
const PPPOE_SESSION: EtherType = EtherType(0x8864);
const TUNNELS: [IpNumber; 3] = [IpNumber::IPV4, IpNumber::IPV6, IpNumber::GRE];
const EXTENSION_HEADERS: [IpNumber; 3] = [
    IpNumber::IPV6_HEADER_HOP_BY_HOP,
    IpNumber::IPV6_ROUTE_HEADER,
    IpNumber::IPV6_DESTINATION_OPTIONS,
];
/// Each VLAN tag doubles the number of frames to try. The proof fails for a parser that follows
/// more.
const MAX_TAGS: usize = 4;

/// A segment has at least a UDP header and one byte of payload.
const MIN_AFTER_IP: usize = 8 + 1;
const MIN_AFTER_ETHERNET: usize = 20 + MIN_AFTER_IP;
/// FIN, PSH and CWR, which `tcp_gro_receive` doesn't compare.
const VARYING_TCP_FLAGS: u8 = 0x89;

/// The op at which the proof fails, if it does.
pub(super) fn first_unproved(
    code: &Bytecode,
    symbols: &ObjectSymbols,
) -> Result<Option<Op>, Refusal> {
    Proof { code, symbols }.after_addresses(&Headers::addresses(), 0)
}

struct Proof<'p> {
    code: &'p Bytecode,
    symbols: &'p ObjectSymbols,
}

impl Proof<'_> {
    /// Tries each EtherType after `start`. The next header is specified only if the proof fails
    /// without it.
    fn after_addresses(&self, start: &Headers, tags: usize) -> Result<Option<Op>, Refusal> {
        let others = [BRIDGED_ETHERNET, PPPOE_SESSION];
        let types = [EtherType::IPV4, EtherType::IPV6].into_iter();
        for ether_type in types.chain(TAGS).chain(others) {
            let typed = start.and_type(ether_type.0);
            let unproved = match (self.unproved(&typed, MIN_AFTER_ETHERNET)?, ether_type) {
                (Some(_), EtherType::IPV4 | EtherType::IPV6) => self.in_ip(&typed, ether_type)?,
                (Some(_), _) if TAGS.contains(&ether_type) && tags < MAX_TAGS => {
                    self.after_addresses(&typed.and(&[SAME; 2]), tags + 1)?
                }
                (unproved, _) => unproved,
            };
            if unproved.is_some() {
                return Ok(unproved);
            }
        }
        Ok(None)
    }

    fn in_ip(&self, start: &Headers, version: EtherType) -> Result<Option<Op>, Refusal> {
        let extensions = EXTENSION_HEADERS.into_iter();
        let extensions = extensions.filter(|_| version == EtherType::IPV6);
        let protocols = [IpNumber::TCP, IpNumber::UDP].into_iter();
        for protocol in protocols.chain(TUNNELS).chain(extensions) {
            let ip = start.and(&ip_header(version, protocol));
            let unproved = match protocol {
                IpNumber::TCP => self.unproved(&ip.and(&tcp_header()), 1),
                IpNumber::UDP => self.unproved(&ip.and(&[[SAME; 4], [ANY; 4]].concat()), 1),
                _ => self.unproved(&ip, 8 + MIN_AFTER_IP),
            }?;
            if unproved.is_some() {
                return Ok(unproved);
            }
        }
        Ok(None)
    }

    /// Tries one kind of frame, whose segments have at least `more` bytes after `headers`.
    fn unproved(&self, headers: &Headers, more: usize) -> Result<Option<Op>, Refusal> {
        let headers = Headers {
            shortest: headers.bytes.len() + more,
            ..headers.clone()
        };
        let (mut first, mut verdict) = (None, Taint::Unset);
        walk_assuming(self.code, &headers, |visit| {
            if first.is_none() && !self.is_same_for_all(&visit, &headers) {
                first = Some(*visit.op);
            }
            if visit.op.is_exit() && visit.function == 0 {
                verdict = verdict.join(visit.regs[0].detail);
            } else if visit.op.helper() == Some(k::BPF_FUNC_tail_call) {
                verdict = Taint::UNKNOWN;
            }
        })?;
        Ok(first.filter(|_| !matches!(verdict, Taint::Number(_))))
    }

    fn is_same_for_all(&self, visit: &InsnVisit<Taint>, headers: &Headers) -> bool {
        let (op, regs) = (visit.op, visit.regs);
        let held = |reg: usize| regs[reg].detail;
        if op.is_conditional_jump() {
            let sides = [held(op.dst), Taint::operand(op, regs)];
            let is_null_test = matches!(sides, [Taint::Packet(_), Taint::Number(0)]);
            sides.iter().all(|side| side.is_invariant())
                || is_null_test
                || Taint::is_taken(op, regs, headers).is_some()
        } else if op.stored().is_some() {
            // The verifier allows only full-width spills of a pointer, and those are tracked.
            let is_spill = op.width() == 8 && op.offset().is_some() && op.atomic().is_none();
            held(op.src).is_invariant()
                || is_spill && matches!(held(op.src), Taint::Packet(_) | Taint::End)
        } else if let Some(helper) = op.helper() {
            self.gets_same_answer(helper, visit, headers)
        } else {
            !op.is_exit() || self.is_subprogram(visit.function) || held(0).is_invariant()
        }
    }

    /// A subprogram's result is tracked into its caller. The entry's is a verdict, and a callback's
    /// decides whether it runs again, so those two must not vary.
    fn is_subprogram(&self, function: usize) -> bool {
        let takes_address = |op: &Op| op.is_wide() && op.target == BranchTarget::Function(function);
        function != 0 && !self.code.ops().any(takes_address)
    }

    fn gets_same_answer(&self, helper: u32, visit: &InsnVisit<Taint>, headers: &Headers) -> bool {
        let arguments = visit.regs.map(|cell| cell.detail);
        match (helper, visit.regs[1].value, arguments[2], arguments[4]) {
            (k::BPF_FUNC_xdp_load_bytes, _, Taint::Number(start), Taint::Number(length)) => {
                headers.is_same_in_all(start as i64, length)
            }
            (k::BPF_FUNC_map_lookup_elem, RegValue::Map(fd), Taint::Packet(Some(start)), _) => {
                let key_bytes = self.symbols.key_bytes.get(&fd);
                key_bytes.is_some_and(|&bytes| headers.is_same_in_all(start, bytes.into()))
            }
            (k::BPF_FUNC_xdp_load_bytes | k::BPF_FUNC_xdp_get_buff_len, ..) => false,
            _ => pure_argument_count(helper)
                .is_some_and(|count| (1..=count).all(|reg| arguments[reg].is_invariant())),
        }
    }
}

/// `inet_gro_receive` and `ipv6_gro_receive` require all fields but the length, the id and the
/// checksum to match. IPv4 must have no options and not be a fragment.
fn ip_header(version: EtherType, protocol: IpNumber) -> Vec<Byte> {
    let protocol = Is(protocol.0);
    if version == EtherType::IPV4 {
        let fixed = [
            [Is(0x45), SAME, ANY, ANY],
            [ANY, ANY, SAME, Is(0)],
            [SAME, protocol, ANY, ANY],
        ];
        [fixed.as_flattened(), &[SAME; 8]].concat()
    } else {
        [&[SAME; 4][..], &[ANY, ANY, protocol, SAME], &[SAME; 32]].concat()
    }
}

fn tcp_header() -> Vec<Byte> {
    let (ports, sequence, acknowledged) = ([SAME; 4], [ANY; 4], [SAME; 4]);
    let flags_and_window = [SAME, Varies(VARYING_TCP_FLAGS), SAME, SAME];
    [ports, sequence, acknowledged, flags_and_window, [ANY; 4]].concat()
}
