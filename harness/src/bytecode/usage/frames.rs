//! Finds the ops that a common kind of frame can get to, by the protocol numbers in the program's
//! comparisons. A number that means something else there can mislead it.

use libbpf_sys as k;

use crate::bytecode::Code;
use crate::bytecode::op::{Op, Target};

pub const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const ARP: u16 = 0x0806;
const VLAN_TYPES: [u16; 2] = [0x8100, 0x88a8];
const TCP: i32 = 6;
const UDP: i32 = 17;
/// With ICMPv6, and IPv6's routing, fragment and destination headers.
const PROTOCOLS: [i32; 6] = [TCP, UDP, 58, 43, 44, 60];

/// An untagged frame with no options, of a kind that GRO merges.
pub struct Frame {
    ether_type: u16,
    protocol: i32,
    pub payload_at: i64,
}

pub const MERGEABLE: [Frame; 4] = [
    Frame::new(IPV4, UDP, 14 + 20 + 8),
    Frame::new(IPV4, TCP, 14 + 20 + 20),
    Frame::new(IPV6, UDP, 14 + 40 + 8),
    Frame::new(IPV6, TCP, 14 + 40 + 20),
];

impl Frame {
    const fn new(ether_type: u16, protocol: i32, payload_at: i64) -> Self {
        Self {
            ether_type,
            protocol,
            payload_at,
        }
    }

    /// For each function and op.
    pub fn reaches(&self, code: &Code) -> Vec<Vec<bool>> {
        let mut all: Vec<_> = code
            .functions
            .iter()
            .map(|f| vec![false; f.ops.len()])
            .collect();
        let mut pending = vec![0];
        while let Some(index) = pending.pop() {
            if all[index][0] {
                continue;
            }
            let function = &code.functions[index];
            all[index] = function.reachable(0, |jump, is_taken| self.may_go(jump, is_taken));
            for (op, &is_reached) in function.ops.iter().zip(&all[index]) {
                if let (Target::Function(callee), true) = (op.target, is_reached) {
                    pending.push(callee);
                }
            }
        }
        all
    }

    fn may_go(&self, jump: &Op, is_taken: bool) -> bool {
        let says_equal = match jump.operation() {
            _ if jump.reads_source() => return true,
            k::BPF_JEQ => is_taken,
            k::BPF_JNE => !is_taken,
            _ => return true,
        };
        match type_named_by(jump) {
            Some(ether_type) => says_equal == (ether_type == self.ether_type),
            None if PROTOCOLS.contains(&jump.imm) => says_equal == (jump.imm == self.protocol),
            None => true,
        }
    }
}

fn type_named_by(jump: &Op) -> Option<u16> {
    let mut types = [IPV4, IPV6, ARP].into_iter().chain(VLAN_TYPES);
    types.find(|&ether_type| !jump.reads_source() && names_type(jump, ether_type))
}

/// Whether the first of these ops loads a number that is next tested for being an EtherType.
pub fn loads_ether_type(ops: &[Op]) -> bool {
    const NEARBY: usize = 16;
    let load = &ops[0];
    let is_its_test = |op: &&Op| op.is_conditional_jump() && op.dst == load.dst;
    let test = || ops.iter().take(NEARBY).find(is_its_test);
    load.class() == k::BPF_LDX && load.width() == 2 && test().and_then(type_named_by).is_some()
}

/// In either byte order.
fn names_type(jump: &Op, ether_type: u16) -> bool {
    [ether_type, ether_type.swap_bytes()]
        .map(i32::from)
        .contains(&jump.imm)
}

pub fn compares_with_vlan_type(jump: &Op) -> bool {
    type_named_by(jump).is_some_and(|ether_type| VLAN_TYPES.contains(&ether_type))
}
