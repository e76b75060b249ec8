//! Makes each sample last a random number of instructions longer.
//!
//! An emulated guest repeats itself exactly. Where one sample falls then decides where the next
//! does, and soon they all fall on the same few instructions of the loop that sends packets.

use std::time::Duration;

use anyhow::{Context, Result};
use libbpf_sys as k;

use hookbench_net::sys::bpf::{LoadOptions, Program};
use hookbench_rewrite::bytecode::op::{self, R0, R1};
use hookbench_rewrite::bytecode::{Bytecode, Function};

/// The longest delay has this many bits, and is longer than a packet takes.
const DELAY_BITS: u32 = 14;
pub const MAX_DELAY: Duration = Duration::from_nanos(1 << DELAY_BITS);

/// A program for the sampler's event. Each bit of a random number skips a run of idle instructions
/// or doesn't, which is far less work for the verifier than a loop.
pub fn load() -> Result<Program> {
    let run = |bit: u32| {
        let length = 1 << bit;
        let skip = op::jump_if(k::BPF_JSET, R0, length as i32, length + 1);
        [vec![skip], vec![op::set(R1, 0); length]].concat()
    };
    let draw = vec![op::call_helper(k::BPF_FUNC_get_prandom_u32)];
    let take_the_sample = vec![op::set(R0, 1), op::exit()];
    let runs = op::concat((0..DELAY_BITS).map(run));
    let functions = vec![Function::new(op::concat([draw, runs, take_the_sample]))];
    let encoded = Bytecode { functions }.encode();
    let encoded = encoded.map_err(|refusal| anyhow::anyhow!(refusal.reason))?;
    let load = LoadOptions {
        program_type: k::BPF_PROG_TYPE_PERF_EVENT,
        name: "jitter",
        license: "Dual MIT/GPL",
        insns: bytemuck::cast_slice(&encoded.insns),
        ..LoadOptions::default()
    };
    Program::load(&load).context("loading hookbench's jitter program")
}
