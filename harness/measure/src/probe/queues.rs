//! Traces which of a device's queues some traffic takes.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use hookbench_programs::layout::{QueueTaken, Transmission};
use libbpf_rs::{MapCore, MapFlags};

use super::tracepoint::RawTracepoint;
use super::{maps, scope};
use hookbench_base::signals;
use hookbench_net::machine::{self, Cpus};
use hookbench_net::program::Linked;
use hookbench_net::sys;
use hookbench_net::testbed::{Device, Testbed};
use hookbench_record::model::{PacketFilter, Side};

/// A first datagram may have to wait for ARP.
const TRANSMIT_TIMEOUT: Duration = Duration::from_secs(3);

/// The `queue_mapping` of a flow's packets: each side's receive queue, and then each side's transmit
/// queue. `None` where no packet was seen.
pub type Queues = [Option<u32>; 4];

pub const RECEIVE_QUEUES: [usize; 2] = [0, 1];

pub struct FlowQueueTracer {
    linked: Linked,
    received: RawTracepoint,
    transmitted: RawTracepoint,
}

impl FlowQueueTracer {
    pub fn new() -> Result<Self> {
        let linked = Linked::built_in(hookbench_programs::QUEUES, &[])?;
        Ok(Self {
            received: RawTracepoint::load(&linked, "count_received", c"netif_receive_skb")?,
            transmitted: RawTracepoint::load(&linked, "count_transmitted", c"net_dev_queue")?,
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
            let has_xps = |lower: &Device| lower.has_xps_for(cpus.of(*side));
            !device.hardware().iter().any(has_xps)
        });
        let mut transmitted = scope::of(&ends, filter)?;
        // `net_dev_queue` fires for a stacked device too, so watch only its lower devices. Outgoing
        // frames don't carry its MAC address as their destination.
        for watched in &mut transmitted.watched {
            if watched.lowers[0] != 0 {
                (watched.ifindex, watched.mac) = Default::default();
            }
        }
        maps::write(&self.linked, "scopes", 0, &received)?;
        maps::write(&self.linked, "scopes", 1, &transmitted)
    }

    /// Watches the packets for this long.
    pub fn find(&self, duration: Duration) -> Result<Queues> {
        let attached = [self.received.attach()?, self.transmitted.attach()?];
        signals::sleep(duration)?;
        drop(attached);
        let map = &self.linked.map("counts")?.handle;
        let mut busiest = [(0, None); 4];
        for key in Vec::from_iter(map.keys()) {
            let count = map.lookup(&key, MapFlags::ANY)?;
            let count: u64 = bytemuck::pod_read_unaligned(&count.context("a count is gone")?);
            let taken: QueueTaken = bytemuck::pod_read_unaligned(&key);
            let best = &mut busiest[(2 * taken.direction + taken.side) as usize];
            if count >= best.0 {
                *best = (count, Some(taken.queue_mapping));
            }
            map.delete(&key)?;
        }
        Ok(busiest.map(|(_, queue)| queue))
    }
}

/// Finds the transmit queue of one socket's frame. It slows every packet that the machine sends, until
/// it is dropped.
pub struct TxQueueTracer {
    linked: Linked,
    _attached: OwnedFd,
}

impl TxQueueTracer {
    pub fn start() -> Result<Self> {
        machine::require_btf()?;
        let linked = Linked::built_in(hookbench_programs::QUEUES, &[])?;
        let _attached =
            RawTracepoint::load(&linked, "follow_socket", c"net_dev_queue")?.attach()?;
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
        let question = Transmission {
            socket_cookie,
            queue_plus_one: 0,
        };
        maps::write(&self.linked, "transmission", 0, &question)?;
        {
            let _there = sys::Affinity::of_thread([cpu])?;
            send().context("sending a trial frame")?;
        }
        let queue = signals::wait_for(TRANSMIT_TIMEOUT, || {
            let answer: Transmission = maps::read(&self.linked, "transmission", 0)?;
            Ok(answer.queue_plus_one.checked_sub(1))
        })?;
        Ok(queue.context("a trial frame didn't reach a device")? as u32)
    }
}
