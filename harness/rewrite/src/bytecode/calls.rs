//! Makes a program count the calls that show whether it has work to do, and those that fail.

use std::collections::BTreeSet;

use libbpf_sys as k;
use strum::EnumCount;

use super::adapter::Margins;
use super::code::Edit;
use super::dataflow::{Dataflow, Value};
use super::op::{self, Op, R0, R2, R3};
use super::{Code, Function, Refusal, Symbols};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, EnumCount)]
pub enum Call {
    /// Of the program itself.
    Run,
    /// Of a key, a socket or a connection. One in an array never fails, so it doesn't count.
    Lookup,
    RouteLookup,
    Insertion,
    /// Into a ring buffer or a perf buffer.
    Event,
    Redirect,
    Print,
}

/// The counters are one array value: these two for each kind of call, and then for the lookups and
/// insertions in each map, in the order of [`Symbols::map_types`].
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Count {
    pub succeeded: u64,
    pub failed: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Counted {
    Everything,
    /// For a program that is timed. It costs an event that gets through a move and a jump.
    LostEvents,
}

/// The result by which a call fails.
#[derive(Clone, Copy)]
enum Failure {
    Null,
    NotZero,
    NotCounted,
}

pub fn is_counted_helper(helper: u32) -> bool {
    of_helper(helper).is_some()
}

fn of_helper(helper: u32) -> Option<(Call, Failure)> {
    Some(match helper {
        k::BPF_FUNC_map_lookup_elem
        | k::BPF_FUNC_map_lookup_percpu_elem
        | k::BPF_FUNC_sk_lookup_tcp
        | k::BPF_FUNC_sk_lookup_udp
        | k::BPF_FUNC_skc_lookup_tcp => (Call::Lookup, Failure::Null),
        k::BPF_FUNC_fib_lookup => (Call::RouteLookup, Failure::NotZero),
        k::BPF_FUNC_map_update_elem => (Call::Insertion, Failure::NotZero),
        k::BPF_FUNC_ringbuf_reserve => (Call::Event, Failure::Null),
        k::BPF_FUNC_ringbuf_output
        | k::BPF_FUNC_ringbuf_reserve_dynptr
        | k::BPF_FUNC_perf_event_output => (Call::Event, Failure::NotZero),
        k::BPF_FUNC_redirect
        | k::BPF_FUNC_redirect_map
        | k::BPF_FUNC_redirect_neigh
        | k::BPF_FUNC_redirect_peer => (Call::Redirect, Failure::NotCounted),
        k::BPF_FUNC_trace_printk | k::BPF_FUNC_trace_vprintk => (Call::Print, Failure::NotCounted),
        _ => return None,
    })
}

pub const LOOKUP_KFUNCS: [&str; 3] = [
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

pub struct Counter<'a> {
    /// That of the array which holds the counters.
    pub fd: i32,
    pub counted: Counted,
    pub symbols: &'a Symbols,
    /// The kinds of call that have been given a counter.
    pub present: BTreeSet<Call>,
}

impl Counter<'_> {
    /// What the rewrite has put around the entry doesn't count.
    pub fn instrument(&mut self, code: &Code, margins: Margins) -> Result<Code, Refusal> {
        let flow = match self.counted {
            Counted::Everything => Some(Dataflow::of(code)?),
            Counted::LostEvents => None,
        };
        let mut functions = Vec::new();
        for (index, function) in code.functions.iter().enumerate() {
            let margins = if index == 0 {
                margins
            } else {
                Margins::default()
            };
            let own = margins.before..function.ops.len() - margins.after;
            functions.push(function.edit(|at, op| {
                let first_argument = flow.as_ref().map(|flow| flow.regs(index, at)[1]);
                let call = self
                    .classify(op, first_argument)
                    .filter(|_| own.contains(&at));
                Ok(call.map_or(Edit::Keep, |(call, failure)| {
                    self.present.insert(call);
                    let of_map = self
                        .place_of(first_argument)
                        .filter(|_| matches!(call, Call::Lookup | Call::Insertion));
                    let slots = [call as usize]
                        .into_iter()
                        .chain(of_map.map(|place| Call::COUNT + place));
                    let counting = slots.map(|slot| self.after(slot, failure));
                    Edit::Replace(op::concat([vec![*op]].into_iter().chain(counting)))
                }))
            })?);
        }
        Ok(Code { functions })
    }

    /// For the entry function, before which only r1 holds anything.
    pub fn count_runs(&self, entry: &mut Function) {
        let ops = std::mem::take(&mut entry.ops);
        entry.ops = op::concat([self.add_one(Call::Run as usize, SUCCEEDED), ops]);
    }

    fn classify(&self, op: &Op, first_argument: Option<Value>) -> Option<(Call, Failure)> {
        let (call, failure) = match self.symbols.kfunc_name(op) {
            Some(name) => LOOKUP_KFUNCS
                .contains(&name)
                .then_some((Call::Lookup, Failure::Null))?,
            None => of_helper(op.helper()?)?,
        };
        let map_type = match first_argument {
            Some(Value::Map { fd }) => self.symbols.map_types.get(&fd),
            _ => None,
        };
        let is_counted = match call {
            Call::Event => true,
            _ if self.counted == Counted::LostEvents => false,
            Call::Lookup | Call::Insertion => map_type.is_none_or(|kind| KEYED_MAPS.contains(kind)),
            _ => true,
        };
        is_counted.then_some((call, failure))
    }

    fn place_of(&self, map: Option<Value>) -> Option<usize> {
        let mut maps = self.symbols.map_types.keys();
        maps.position(|&fd| map == Some(Value::Map { fd }))
    }

    /// A call leaves r1 to r5 free.
    fn after(&self, slot: usize, failure: Failure) -> Vec<Op> {
        let [unless_failed, unless_succeeded] = match failure {
            Failure::Null => [k::BPF_JNE, k::BPF_JEQ],
            Failure::NotZero => [k::BPF_JEQ, k::BPF_JNE],
            Failure::NotCounted => return self.add_one(slot, SUCCEEDED),
        };
        // Linux 6.1 forgets that a pointer was tested, and would walk the program's own test for
        // null with the reference held. The pointer's low half is only a number to it.
        let count = |skip, field| {
            let adding = self.add_one(slot, field);
            let test = vec![
                op::mov32(R3, R0),
                op::jump_if(skip, R3, 0, 2 + adding.len()),
            ];
            op::concat([test, adding])
        };
        let successes =
            (self.counted == Counted::Everything).then(|| count(unless_succeeded, SUCCEEDED));
        op::concat([count(unless_failed, FAILED)].into_iter().chain(successes))
    }

    fn add_one(&self, slot: usize, field: usize) -> Vec<Op> {
        let offset = slot * size_of::<Count>() + field;
        vec![
            op::map_value_pointer(R2, self.fd, offset as i32),
            op::set(R3, 1),
            op::atomic_add(R2, R3),
        ]
    }
}

const SUCCEEDED: usize = std::mem::offset_of!(Count, succeeded);
const FAILED: usize = std::mem::offset_of!(Count, failed);
