//! Finds out whether a program's work depends on more than the headers.
//!
//! cls_bpf shows a program only the linear part of an skb, often the headers alone. One that
//! reads on then looks cheap because it does less, and its verdicts needn't give that away.

use anyhow::{Context, Result};
use libbpf_rs::{MapCore, MapFlags};

use super::setup::Setup;
use super::{Form, Instance, Selection, Variant};
use crate::bytecode::frame::Hook;
use crate::packets::{Addresses, Transport};
use crate::testbed::Netns;

/// Compares the basic blocks that run on a whole frame and on its headers alone.
pub fn reads_past_headers(selection: &Selection, setup: &Setup, netns: &Netns) -> Result<bool> {
    // A tc program was written for what tc shows it, and load_bytes reaches non-linear data.
    if selection.written_for == Hook::Tc
        || selection.object.calls(libbpf_sys::BPF_FUNC_xdp_load_bytes)
    {
        return Ok(false);
    }
    let (instance, counters) = Instance::counting_blocks(selection, Form::Xdp, setup, netns)?;
    let program = instance.load(Variant::default())?;
    let blocks_run = |frame: &[u8]| {
        counters.update(&[0; 4], &vec![0; counters.value_size() as usize], MapFlags::ANY)?;
        netns.enter(|| program.test_run(frame))?;
        counters.lookup(&[0; 4], MapFlags::ANY)?.context("the block counters are gone")
    };
    for transport in [Transport::Tcp, Transport::Udp] {
        let frame = Addresses::PRIVATE.frame(transport, 1514);
        // The first packet of a flow often takes a path of its own.
        blocks_run(&frame)?;
        let whole = blocks_run(&frame)?;
        let headers = blocks_run(&frame[..transport.header_bytes()])?;
        if whole != headers && whole == blocks_run(&frame)? {
            return Ok(true);
        }
    }
    Ok(false)
}
