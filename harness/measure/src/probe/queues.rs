//! Sees which of a device's queues some traffic takes.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use hookbench_programs::layout::{QueueTaken, Transmission};
use libbpf_rs::{MapCore, MapFlags};

use super::scope;
use hookbench_base::signals;
use hookbench_net::machine::{self, Cpus};
use hookbench_net::program::Linked;
use hookbench_net::sys;
use hookbench_net::sys::bpf::{FIRST_KEY, Program};
use hookbench_net::testbed::{Device, Testbed};
use hookbench_record::model::{PacketFilter, Side};

/// A first datagram may have to wait for ARP.
const TRANSMIT_PATIENCE: Duration = Duration::from_secs(3);

/// Numbers that stand for the queues which a flow takes: where each side receives it, and then where each
/// transmits it. `None` where none of its packets was seen.
pub type Queues = [Option<u32>; 4];

pub const RECEIVE_QUEUES: [usize; 2] = [0, 1];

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

    pub fn watch(&self, testbed: &Testbed, cpus: Cpus, filter: PacketFilter) -> Result<()> {
        let mut ends: Vec<(Side, &Device)> = testbed.ends().collect();
        let received = scope::of(&ends, filter)?;
        // A veth's transmit queue is its peer's receive queue, which from Linux 7.3 the skb doesn't show.
        // On a NIC, the replies' transmit queue isn't worth the many more restarts.
        ends.retain(|(side, device)| *side == Side::Sender || device.is_veth());
        // Under XPS it follows the CPU that sends each skb, which no restart changes.
        ends.retain(|(side, device)| {
            !device
                .hardware()
                .iter()
                .any(|device| device.is_steered_from(cpus.of(*side)))
        });
        let mut transmitted = scope::of(&ends, filter)?;
        // This tracepoint fires for a stacked device too, and its frames are addressed to others.
        for watched in transmitted
            .watched
            .iter_mut()
            .filter(|watched| watched.lowers[0] != 0)
        {
            (watched.ifindex, watched.mac) = Default::default();
        }
        let map = &self.linked.map("scopes")?.handle;
        for (direction, scope) in (0u32..).zip([received, transmitted]) {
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
    _attached: OwnedFd,
}

impl TransmitQueues {
    pub fn start() -> Result<Self> {
        machine::require_btf()?;
        let linked = Linked::built_in(hookbench_programs::QUEUES, &[])?;
        let program =
            linked.load_unchanged("follow_socket", libbpf_sys::BPF_PROG_TYPE_RAW_TRACEPOINT)?;
        let _attached = program.attach_raw_tracepoint(c"net_dev_queue")?;
        Ok(Self { linked, _attached })
    }

    pub fn try_sending(&self, socket: impl AsFd, message: &[u8], cpu: usize) -> Result<u32> {
        let send = || Ok(sys::net::send_batch(&socket, &[message.to_vec()])?);
        self.follow(sys::net::cookie(&socket)?, cpu, send)
    }

    /// Calls `send` on this CPU, and returns the queue that the stack picks for its frame on the last device.
    pub fn follow(
        &self,
        socket_cookie: u64,
        cpu: usize,
        send: impl FnOnce() -> Result<usize>,
    ) -> Result<u32> {
        let map = &self.linked.map("transmission")?.handle;
        let question = Transmission {
            socket_cookie,
            queue_plus_one: 0,
        };
        map.update(&FIRST_KEY, bytemuck::bytes_of(&question), MapFlags::ANY)?;
        {
            let _there = sys::Affinity::of_thread([cpu])?;
            send().context("sending a trial frame")?;
        }
        let queue = signals::wait_for(TRANSMIT_PATIENCE, || {
            let answer = map
                .lookup(&FIRST_KEY, MapFlags::ANY)?
                .context("the answer is gone")?;
            let answer: Transmission = bytemuck::pod_read_unaligned(&answer);
            Ok(answer
                .queue_plus_one
                .checked_sub(1)
                .map(|queue| queue as u32))
        })?;
        queue.context("a trial frame didn't reach a device")
    }
}
