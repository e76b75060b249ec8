//! Sees which of a device's queues some traffic takes.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use hookbench_programs::layout::{QueueOfSide, Scope, Transmission};
use libbpf_rs::{MapCore, MapFlags};

use crate::model::Side;
use crate::program::Linked;
use crate::sys::bpf::{FIRST_KEY, Program};
use crate::{machine, signals, sys};

/// A first datagram may have to wait for ARP.
const TRANSMIT_PATIENCE: Duration = Duration::from_secs(3);

/// For each side, a number that stands for the queue on which a flow arrives. `None` where none of
/// its packets was seen.
pub type Queues = [Option<u32>; 2];

pub struct ReceiveQueues {
    linked: Linked,
    program: Program,
}

impl ReceiveQueues {
    pub fn new() -> Result<Self> {
        let linked = Linked::built_in(hookbench_programs::QUEUES, &[])?;
        let program =
            linked.load_unchanged("on_receive", libbpf_sys::BPF_PROG_TYPE_RAW_TRACEPOINT)?;
        Ok(Self { linked, program })
    }

    pub fn watch(&self, scope: Scope) -> Result<()> {
        let map = &self.linked.map("scope")?.handle;
        Ok(map.update(&FIRST_KEY, bytemuck::bytes_of(&scope), MapFlags::ANY)?)
    }

    /// Watches the packets for this long.
    pub fn find(&self, duration: Duration) -> Result<Queues> {
        let attached = self.program.attach_raw_tracepoint(c"netif_receive_skb")?;
        signals::sleep(duration)?;
        drop(attached);
        let received = &self.linked.map("received")?.handle;
        let mut counts: Vec<(QueueOfSide, u64)> = Vec::new();
        for key in Vec::from_iter(received.keys()) {
            let count = received
                .lookup(&key, MapFlags::ANY)?
                .context("a count is gone")?;
            counts.push((
                bytemuck::pod_read_unaligned(&key),
                bytemuck::pod_read_unaligned(&count),
            ));
            received.delete(&key)?;
        }
        Ok(Side::BOTH.map(|side| {
            let of_side = counts.iter().filter(|(queue, _)| queue.side == side as u32);
            of_side
                .max_by_key(|(_, count)| count)
                .map(|(queue, _)| queue.queue_mapping)
        }))
    }
}

/// It costs every packet that the machine sends, until it is dropped.
pub struct TransmitQueues {
    linked: Linked,
    ifindex: u32,
    _attached: OwnedFd,
}

impl TransmitQueues {
    pub fn of(ifindex: u32) -> Result<Self> {
        machine::require_btf()?;
        let linked = Linked::built_in(hookbench_programs::QUEUES, &[])?;
        let program =
            linked.load_unchanged("on_transmit", libbpf_sys::BPF_PROG_TYPE_RAW_TRACEPOINT)?;
        let _attached = program.attach_raw_tracepoint(c"net_dev_queue")?;
        Ok(Self {
            linked,
            ifindex,
            _attached,
        })
    }

    /// Sends `message` from this CPU, and returns the queue that the stack picks for it.
    pub fn try_sending(&self, socket: impl AsFd, message: &[u8], cpu: usize) -> Result<u32> {
        let map = &self.linked.map("transmission")?.handle;
        let question = Transmission {
            socket_cookie: sys::get_option(&socket, libc::SOL_SOCKET, libc::SO_COOKIE)?,
            ifindex: self.ifindex,
            queue_plus_one: 0,
        };
        map.update(&FIRST_KEY, bytemuck::bytes_of(&question), MapFlags::ANY)?;
        {
            let _there = sys::Affinity::of_thread([cpu])?;
            sys::net::send_batch(&socket, &[message.to_vec()]).context("sending a trial frame")?;
        }
        let queue = signals::wait_for(TRANSMIT_PATIENCE, || {
            let answer = map
                .lookup(&FIRST_KEY, MapFlags::ANY)?
                .context("the answer is gone")?;
            Ok(bytemuck::pod_read_unaligned::<Transmission>(&answer)
                .queue_plus_one
                .checked_sub(1))
        })?;
        queue.context("a trial frame didn't leave by that device")
    }
}
