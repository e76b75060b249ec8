//! Finds out whether a program's work depends on more than the headers.
//!
//! cls_bpf shows a program only the linear part of an skb, often the headers alone. One that
//! reads on then looks cheap because it does less, and its verdicts needn't give that away.

use anyhow::Result;

use super::presets::Presets;
use super::{Instance, Selection, Variant};
use crate::model::{Family, Form, Transport};
use crate::packets::Addresses;
use crate::testbed::Netns;

const FULL_FRAME: usize = 1514;

/// Compares the basic blocks that run on a whole frame and on its headers alone.
pub fn reads_past_headers(selection: &Selection, presets: &Presets, netns: &Netns) -> Result<bool> {
    // A tc program was written for what tc shows it, and load_bytes reaches non-linear data.
    if selection.written_for == Family::Tc
        || selection.object.calls(libbpf_sys::BPF_FUNC_xdp_load_bytes)
    {
        return Ok(false);
    }
    let (instance, counters) = Instance::counting_blocks(selection, Form::Xdp, presets, netns)?;
    let program = instance.load(Variant::default())?;
    let blocks_run = |frame: &[u8]| {
        netns.enter(|| program.test_run(frame))?;
        counters.take()
    };
    for transport in [Transport::Tcp, Transport::Udp] {
        let frame = Addresses::PRIVATE.frame(transport, FULL_FRAME);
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
