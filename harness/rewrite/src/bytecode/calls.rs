//! Makes a program count the successes and failures of the calls that show whether it is doing real
//! work.

use std::collections::BTreeSet;

use libbpf_sys as k;
use strum::EnumCount;

use super::adapter::AddedOps;
use super::code::Edit;
use super::dataflow::Dataflow;
use super::op::{self, Op, R0, R2, R3};
use super::{Bytecode, Function, ObjectSymbols, Refusal};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, EnumCount)]
pub enum CallKind {
    /// An invocation of the program itself.
    Run,
    /// Of a key, a socket or a connection. Array lookups never miss, so they aren't counted.
    Lookup,
    RouteLookup,
    Insertion,
    /// Output to a ring buffer or a perf buffer.
    Event,
    Redirect,
    Print,
}

/// One map value holds an array of these: one for each kind of call, and then one for each map's
/// lookups and insertions, in the order of [`ObjectSymbols::map_types`].
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub struct CallCount {
    pub succeeded: u64,
    pub failed: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CountedCalls {
    Everything,
    /// For a program that is being timed. A successful event costs only a move and a jump more.
    LostEvents,
}

/// The result that means that a call failed.
#[derive(Clone, Copy)]
pub(crate) enum FailsWith {
    Null,
    NotZero,
    NotCounted,
}

pub(crate) fn classify_helper(helper: u32) -> Option<(CallKind, FailsWith)> {
    Some(match helper {
        k::BPF_FUNC_map_lookup_elem
        | k::BPF_FUNC_map_lookup_percpu_elem
        | k::BPF_FUNC_sk_lookup_tcp
        | k::BPF_FUNC_sk_lookup_udp
        | k::BPF_FUNC_skc_lookup_tcp => (CallKind::Lookup, FailsWith::Null),
        k::BPF_FUNC_fib_lookup => (CallKind::RouteLookup, FailsWith::NotZero),
        k::BPF_FUNC_map_update_elem => (CallKind::Insertion, FailsWith::NotZero),
        k::BPF_FUNC_ringbuf_reserve => (CallKind::Event, FailsWith::Null),
        k::BPF_FUNC_ringbuf_output
        | k::BPF_FUNC_ringbuf_reserve_dynptr
        | k::BPF_FUNC_perf_event_output => (CallKind::Event, FailsWith::NotZero),
        k::BPF_FUNC_redirect
        | k::BPF_FUNC_redirect_map
        | k::BPF_FUNC_redirect_neigh
        | k::BPF_FUNC_redirect_peer => (CallKind::Redirect, FailsWith::NotCounted),
        k::BPF_FUNC_trace_printk | k::BPF_FUNC_trace_vprintk => {
            (CallKind::Print, FailsWith::NotCounted)
        }
        _ => return None,
    })
}

pub(crate) const LOOKUP_KFUNCS: [&str; 3] = [
    "bpf_xdp_ct_lookup",
    "bpf_skb_ct_lookup",
    "bpf_xdp_flow_lookup",
];
const KEYED_MAPS: [u32; 6] = [
    k::BPF_MAP_TYPE_HASH,
    k::BPF_MAP_TYPE_PERCPU_HASH,
    k::BPF_MAP_TYPE_LRU_HASH,
    k::BPF_MAP_TYPE_LRU_PERCPU_HASH,
    k::BPF_MAP_TYPE_LPM_TRIE,
    k::BPF_MAP_TYPE_HASH_OF_MAPS,
];

pub struct CallInstrumenter<'a> {
    /// The array map that holds the counters.
    pub fd: i32,
    pub counted: CountedCalls,
    pub symbols: &'a ObjectSymbols,
    /// The kinds of call that have been given a counter.
    pub present: BTreeSet<CallKind>,
}

impl CallInstrumenter<'_> {
    /// Calls in the adapter's code around the entry aren't counted.
    pub fn instrument(&mut self, code: &Bytecode, margins: AddedOps) -> Result<Bytecode, Refusal> {
        let flow = match self.counted {
            CountedCalls::Everything => Some(Dataflow::of(code)?),
            CountedCalls::LostEvents => None,
        };
        let own = margins.before..code.functions[0].ops.len() - margins.after;
        code.edit(|function, at, op| {
            let map = flow
                .as_ref()
                .and_then(|flow| flow.regs(function, at)[1].map_fd());
            let is_own = function != 0 || own.contains(&at);
            let Some((call, failure)) = self.classify(op, map).filter(|_| is_own) else {
                return Ok(Edit::Keep);
            };
            self.present.insert(call);
            let mut counting = self.after(call as usize, failure);
            if matches!(call, CallKind::Lookup | CallKind::Insertion)
                && let Some(index) = self
                    .symbols
                    .map_types
                    .keys()
                    .position(|&fd| map == Some(fd))
            {
                op::append(&mut counting, self.after(CallKind::COUNT + index, failure));
            }
            Ok(Edit::Around(Vec::new(), counting))
        })
    }

    /// Only for an entry function, where r1 is the only live register.
    pub fn count_runs(&self, entry: &mut Function) {
        entry.prepend(self.add_one(CallKind::Run as usize, SUCCEEDED));
    }

    fn classify(&self, op: &Op, map: Option<i32>) -> Option<(CallKind, FailsWith)> {
        let (call, failure) = match self.symbols.kfunc_name(op) {
            Some(name) if LOOKUP_KFUNCS.contains(&name) => (CallKind::Lookup, FailsWith::Null),
            _ => classify_helper(op.helper()?)?,
        };
        let map_type = map.and_then(|fd| self.symbols.map_types.get(&fd));
        let is_counted = match call {
            CallKind::Event => true,
            _ if self.counted == CountedCalls::LostEvents => false,
            CallKind::Lookup | CallKind::Insertion => {
                map_type.is_none_or(|kind| KEYED_MAPS.contains(kind))
            }
            _ => true,
        };
        is_counted.then_some((call, failure))
    }

    /// The code to follow a call, which has clobbered r1 to r5.
    fn after(&self, slot: usize, failure: FailsWith) -> Vec<Op> {
        let [unless_failed, unless_succeeded] = match failure {
            FailsWith::Null => [k::BPF_JNE, k::BPF_JEQ],
            FailsWith::NotZero => [k::BPF_JEQ, k::BPF_JNE],
            FailsWith::NotCounted => return self.add_one(slot, SUCCEEDED),
        };
        // This tests a copy of the low half, which is a scalar. Linux 6.1 forgets that a pointer
        // was tested, and would walk the program's own null branch with the reference still held.
        let count = |skip, field| {
            let test = vec![op::mov32(R3, R0), op::jump_if(skip, R3, 0, 0)];
            op::guarded(test, self.add_one(slot, field))
        };
        let successes =
            (self.counted == CountedCalls::Everything).then(|| count(unless_succeeded, SUCCEEDED));
        op::concat([count(unless_failed, FAILED)].into_iter().chain(successes))
    }

    fn add_one(&self, slot: usize, field: usize) -> Vec<Op> {
        vec![
            op::map_value_pointer(R2, self.fd, slot * size_of::<CallCount>() + field),
            op::set(R3, 1),
            op::atomic_add(R2, R3),
        ]
    }
}

const SUCCEEDED: usize = std::mem::offset_of!(CallCount, succeeded);
const FAILED: usize = std::mem::offset_of!(CallCount, failed);
