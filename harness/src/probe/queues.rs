//! Sees which of a device's queues some traffic takes.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use hookbench_programs::layout::{QueueTaken, Transmission};
use libbpf_rs::{MapCore, MapFlags};

use super::scope;
use crate::model::{PacketFilter, Side};
use crate::program::Linked;
use crate::sys::bpf::{FIRST_KEY, Program};
use crate::testbed::{Device, Testbed};
use crate::{machine, signals, sys};

/// A first datagram may have to wait for ARP.
const TRANSMIT_PATIENCE: Duration = Duration::from_secs(3);

/// Numbers that stand for the queues which a flow takes: where each side receives it, and then where each
/// transmits it. `None` where none of its packets was seen.
pub type Queues = [Option<u32>; 4];

pub struct FlowsQueues {
    linked: Linked,
    programs: [Program; 2],
}

impl FlowsQueues {
    pub fn new() -> Result<Self> {
        let linked = Linked::built_in(hookbench_programs::QUEUES, &[])?;
        let load = |name| linked.load_unchanged(name, libbpf_sys::BPF_PROG_TYPE_RAW_TRACEPOINT);
        Ok(Self {
            programs: [load("count_received")?, load("count_transmitted")?],
            linked,
        })
    }

    pub fn watch(&self, testbed: &Testbed, filter: PacketFilter) -> Result<()> {
        let receiving: Vec<(Side, &Device)> = testbed.ends().collect();
        // A veth's transmit queue is its peer's receive queue, which from Linux 7.3 the skb doesn't show.
        // On a NIC, the replies' transmit queue isn't worth the many more restarts.
        let mut transmitting = receiving.clone();
        transmitting.retain(|(side, device)| *side == Side::Sender || device.is_veth());
        let map = &self.linked.map("scopes")?.handle;
        for (direction, devices) in (0u32..).zip([receiving, transmitting]) {
            let scope = scope::of(&devices, filter)?;
            map.update(
                &direction.to_ne_bytes(),
                bytemuck::bytes_of(&scope),
                MapFlags::ANY,
            )?;
        }
        Ok(())
    }

    /// Watches the packets for this long.
    pub fn find(&self, duration: Duration) -> Result<Queues> {
        let [received, transmitted] = &self.programs;
        let attached = [
            received.attach_raw_tracepoint(c"netif_receive_skb")?,
            transmitted.attach_raw_tracepoint(c"net_dev_queue")?,
        ];
        signals::sleep(duration)?;
        drop(attached);
        let map = &self.linked.map("counts")?.handle;
        let mut counts: Vec<(QueueTaken, u64)> = Vec::new();
        for key in Vec::from_iter(map.keys()) {
            let count = map
                .lookup(&key, MapFlags::ANY)?
                .context("a count is gone")?;
            counts.push((
                bytemuck::pod_read_unaligned(&key),
                bytemuck::pod_read_unaligned(&count),
            ));
            map.delete(&key)?;
        }
        Ok(std::array::from_fn(|place| {
            let there = counts
                .iter()
                .filter(|(taken, _)| (2 * taken.direction + taken.side) as usize == place);
            there
                .max_by_key(|(_, count)| count)
                .map(|(taken, _)| taken.queue_mapping)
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
            linked.load_unchanged("follow_socket", libbpf_sys::BPF_PROG_TYPE_RAW_TRACEPOINT)?;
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
