//! Proves, where it can, that a program gives a merged skb the verdict that it gives each segment.
//!
//! The program is run on each kind of frame that GRO merges. Either all such frames get one verdict,
//! or nothing that may differ between segments decides a jump, is stored, goes to a helper or is
//! returned. It is for a program that changes nothing, and calls only the helpers of [`arguments_of_pure`].

use etherparse::{EtherType, IpNumber};
use libbpf_sys as k;

use super::layout::Byte::{self, Is, Varies};
use super::layout::{Known, Layout};
use crate::bytecode::dataflow::{Detail, Value, Visit, walk_given};
use crate::bytecode::op::{Op, Target};
use crate::bytecode::{Code, Refusal, Symbols};

const SAME: Byte = Byte::SAME;
const ANY: Byte = Byte::ANY;

/// Those that have a `gro_receive`.
const TAGS: [EtherType; 2] = [EtherType::VLAN_TAGGED_FRAME, EtherType::PROVIDER_BRIDGING];
const BRIDGED_ETHERNET: EtherType = EtherType(0x6558);
const PPPOE_SESSION: EtherType = EtherType(0x8864);
const TUNNELS: [IpNumber; 3] = [IpNumber::IPV4, IpNumber::IPV6, IpNumber::GRE];
const EXTENSION_HEADERS: [IpNumber; 3] = [
    IpNumber::IPV6_HEADER_HOP_BY_HOP,
    IpNumber::IPV6_ROUTE_HEADER,
    IpNumber::IPV6_DESTINATION_OPTIONS,
];
/// Each tag doubles the frames to try. A parser that follows more isn't proved.
const MOST_TAGS: usize = 4;

/// A segment has a byte of payload, behind at least UDP's header.
const LEAST_BEHIND_IP: usize = 8 + 1;
const LEAST_BEHIND_ETHERNET: usize = 20 + LEAST_BEHIND_IP;
/// FIN, PSH and CWR, which `tcp_gro_receive` doesn't compare.
const VARYING_TCP_FLAGS: u8 = 0x89;

/// How many arguments a helper takes, if it changes nothing and its result follows from those. The
/// segments might all have come at one instant, so that includes the clocks.
pub(super) fn arguments_of_pure(helper: u32) -> Option<usize> {
    Some(match helper {
        k::BPF_FUNC_get_smp_processor_id
        | k::BPF_FUNC_ktime_get_ns
        | k::BPF_FUNC_ktime_get_coarse_ns
        | k::BPF_FUNC_ktime_get_boot_ns
        | k::BPF_FUNC_ktime_get_tai_ns
        | k::BPF_FUNC_jiffies64 => 0,
        k::BPF_FUNC_xdp_get_buff_len => 1,
        k::BPF_FUNC_map_lookup_elem | k::BPF_FUNC_map_peek_elem => 2,
        k::BPF_FUNC_tail_call => 3,
        k::BPF_FUNC_xdp_load_bytes | k::BPF_FUNC_loop => 4,
        _ => return None,
    })
}

/// The op at which the proof fails, if it does.
pub(super) fn first_unproved(code: &Code, symbols: &Symbols) -> Result<Option<Op>, Refusal> {
    Proof { code, symbols }.behind(&Layout::addresses(), 0)
}

struct Proof<'p> {
    code: &'p Code,
    symbols: &'p Symbols,
}

impl Proof<'_> {
    /// For every frame in which an EtherType follows `start`. A header is filled in only if the proof
    /// fails without it.
    fn behind(&self, start: &Layout, tags: usize) -> Result<Option<Op>, Refusal> {
        let others = [BRIDGED_ETHERNET, PPPOE_SESSION];
        let types = [EtherType::IPV4, EtherType::IPV6].into_iter();
        for ether_type in types.chain(TAGS).chain(others) {
            let typed = start.and_type(ether_type.0);
            let mut unproved = self.unproved(&typed, LEAST_BEHIND_ETHERNET)?;
            if unproved.is_some() && TAGS.contains(&ether_type) && tags < MOST_TAGS {
                unproved = self.behind(&typed.and(&[SAME; 2]), tags + 1)?;
            } else if unproved.is_some() && [EtherType::IPV4, EtherType::IPV6].contains(&ether_type)
            {
                unproved = self.in_ip(&typed, ether_type)?;
            }
            if unproved.is_some() {
                return Ok(unproved);
            }
        }
        Ok(None)
    }

    fn in_ip(&self, start: &Layout, version: EtherType) -> Result<Option<Op>, Refusal> {
        let extensions = EXTENSION_HEADERS.into_iter();
        let extensions = extensions.filter(|_| version == EtherType::IPV6);
        let protocols = [IpNumber::TCP, IpNumber::UDP].into_iter();
        for protocol in protocols.chain(TUNNELS).chain(extensions) {
            let ip = start.and(&ip_header(version, protocol));
            let unproved = match protocol {
                IpNumber::TCP => self.unproved(&ip.and(&tcp_header()), 1),
                IpNumber::UDP => self.unproved(&ip.and(&[[SAME; 4], [ANY; 4]].concat()), 1),
                _ => self.unproved(&ip, 8 + LEAST_BEHIND_IP),
            }?;
            if unproved.is_some() {
                return Ok(unproved);
            }
        }
        Ok(None)
    }

    /// Each segment has at least `more` bytes behind these.
    fn unproved(&self, headers: &Layout, more: usize) -> Result<Option<Op>, Refusal> {
        let layout = Layout {
            shortest: headers.bytes.len() + more,
            ..headers.clone()
        };
        let (mut first, mut verdict) = (None, Known::Unset);
        walk_given(self.code, &layout, |visit| {
            if first.is_none() && !self.is_same_for_all(&visit, &layout) {
                first = Some(*visit.op);
            }
            if visit.op.is_exit() && visit.function == 0 {
                verdict = verdict.join(visit.regs[0].detail);
            } else if visit.op.helper() == Some(k::BPF_FUNC_tail_call) {
                verdict = Known::UNKNOWN;
            }
        })?;
        Ok(first.filter(|_| !matches!(verdict, Known::Number(_))))
    }

    fn is_same_for_all(&self, visit: &Visit<Known>, layout: &Layout) -> bool {
        let (op, regs) = (visit.op, visit.regs);
        let held = |reg: u8| regs[usize::from(reg)].detail;
        if op.is_conditional_jump() {
            let sides = [held(op.dst), Known::operand(op, regs)];
            let is_null_test = matches!(sides, [Known::Packet(_), Known::Number(0)]);
            sides.iter().all(|side| side.is_plain())
                || is_null_test
                || Known::is_taken(op, regs, layout).is_some()
        } else if op.class() == k::BPF_STX && op.is_store() {
            // The verifier lets a pointer be spilled and filled only whole, and the walk follows that.
            let is_spill = op.width() == 8 && op.offset().is_some() && op.atomic().is_none();
            held(op.src).is_plain()
                || is_spill && matches!(held(op.src), Known::Packet(_) | Known::End)
        } else if let Some(helper) = op.helper() {
            self.gets_same_answer(helper, visit, layout)
        } else {
            !op.is_exit() || self.is_subprogram(visit.function) || held(0).is_plain()
        }
    }

    /// The walk follows its result. The entry's is a verdict, and a callback's decides whether it runs again.
    fn is_subprogram(&self, function: usize) -> bool {
        let takes_address = |op: &Op| op.is_wide() && op.target == Target::Function(function);
        function != 0 && !self.code.ops().any(takes_address)
    }

    fn gets_same_answer(&self, helper: u32, visit: &Visit<Known>, layout: &Layout) -> bool {
        let arguments = visit.regs.map(|cell| cell.detail);
        match (helper, visit.regs[1].value, arguments[2], arguments[4]) {
            (k::BPF_FUNC_xdp_get_buff_len, ..) => false,
            (k::BPF_FUNC_xdp_load_bytes, _, start, length) => {
                matches!((start, length), (Known::Number(start), Known::Number(length))
                    if layout.is_same_in_all(start as i64, length))
            }
            (k::BPF_FUNC_map_lookup_elem, Value::Map { fd }, Known::Packet(Some(start)), _) => {
                let key_bytes = self.symbols.key_bytes.get(&fd);
                key_bytes.is_some_and(|&bytes| layout.is_same_in_all(start, bytes.into()))
            }
            _ => arguments_of_pure(helper)
                .is_some_and(|count| arguments[1..=count].iter().all(|known| known.is_plain())),
        }
    }
}

/// As `inet_gro_receive` and `ipv6_gro_receive` require it: all but the length, the id and the
/// checksum are equal, and IPv4 has no options and is no fragment.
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
