//! Makes every mode of `tx` use the same transmit queue of an existing device, and the same receive
//! queue at the far end.
//!
//! AF_XDP is bound to a queue, and a UDP socket can be reopened until the stack picks that queue for
//! it. A packet socket's queue follows from its CPU. So all modes use the one that the first thread's
//! packet socket gets.

use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};

use crate::probe::queues::TxQueueTracer;
use hookbench_net::sys;
use hookbench_net::testbed::Device;
use hookbench_net::traffic::socket::{packet_socket, udp_socket};
use hookbench_net::traffic::sources::FrameSource;
use hookbench_net::traffic::xsk;
use hookbench_record::model::Transport;
use hookbench_record::packets::{ANY_PORT, Addresses, PAYLOAD_AT};

/// The chance that a socket never draws the wanted queue is then under one in a million.
const TRIES_PER_QUEUE: usize = 14;
/// Its `ndo_select_queue` goes by the flow's hash alone.
const XEN_NETFRONT: &str = "vif";

pub struct ChosenQueue {
    /// The queue's number on the lowest device of the stack.
    number: u32,
    pub for_af_xdp: u32,
    /// With the source port of every mode.
    pub addresses: Addresses,
    /// For each thread, its CPU and its packet socket's queue.
    of_packet_sockets: Vec<(usize, u32)>,
    /// A socket for each thread, or the reason why one can't get that queue.
    udp_sockets: Result<Vec<UdpSocket>, String>,
    _holds_the_port: UdpSocket,
}

impl ChosenQueue {
    /// `cpus` has a CPU for each thread. This sends some trial frames of `size` bytes.
    pub fn new(
        device: &Device,
        mut addresses: Addresses,
        size: usize,
        cpus: &[usize],
    ) -> Result<Self> {
        let watch = TxQueueTracer::start()?;
        let hardware = device.hardware();
        let tx_queues = hardware.iter().map(|lower| lower.queue_counts()[1]);
        let queues = tx_queues.sum::<usize>().max(1);
        let is_stacked = device.is_stacked()?;
        let of_packet_socket = |cpu: usize, frame: &[u8]| {
            // With the qdisc bypassed there is no tracepoint, except on the way to a lower device.
            // Where XPS or the frame's hash decides, `packet_pick_tx_queue` agrees with the stack,
            // which can be traced.
            let picks_as_the_stack =
                device.has_xps_for(cpu) || device.driver().as_deref() == Some(XEN_NETFRONT);
            if is_stacked || picks_as_the_stack {
                watch.try_sending(packet_socket(device, is_stacked)?, frame, cpu)
            } else {
                Ok((cpu % queues) as u32)
            }
        };

        // AF_XDP can't choose its queue below a stacked device, so try source ports until the packet
        // socket gets the same one.
        let mut tries = 0..TRIES_PER_QUEUE * queues;
        let (_holds_the_port, frame, number) = loop {
            addresses.sender.port = ANY_PORT;
            let socket = udp_socket(device, &mut addresses.sender)?;
            // Set before the bind, it would have allowed a port that is someone else's.
            setsockopt(&socket, sockopt::ReuseAddr, &true)?;
            let frame = addresses.frame(Transport::Udp, size);
            let number = of_packet_socket(cpus[0], &frame)?;
            let mut xsk_queue = number;
            // If AF_XDP can't be opened, its modes are refused later for that reason.
            if is_stacked && let Ok(mut xsk) = xsk::senders(device, &frame, &Default::default(), 1)
            {
                let cookie = sys::net::cookie(&xsk[0].socket)?;
                xsk_queue = watch.follow(cookie, cpus[0], || xsk[0].send(1, None))?;
            }
            if xsk_queue == number {
                break (socket, frame, number);
            }
            ensure!(
                tries.next().is_some(),
                "the modes never share a queue below {}: measure on that device",
                device.name
            );
        };
        let own = _holds_the_port.local_addr()?;
        let with_queue = |&cpu: &usize| Ok((cpu, of_packet_socket(cpu, &frame)?));
        let of_packet_sockets = cpus.iter().map(with_queue).collect::<Result<_>>()?;

        let open_on_queue = |&cpu: &usize| {
            for _ in 0..TRIES_PER_QUEUE * queues {
                let open = || sys::net::shared_udp_socket(own);
                let socket = device.socket_netns().enter(open)?;
                socket.connect((addresses.receiver.ip, addresses.receiver.port))?;
                if watch.try_sending(&socket, &frame[PAYLOAD_AT..], cpu)? == number {
                    return Ok(socket);
                }
            }
            anyhow::bail!("{}", other_queue(cpu, number))
        };
        let udp_sockets = cpus.iter().map(open_on_queue).collect::<Result<_>>();
        hookbench_base::signals::check()?;
        Ok(Self {
            number,
            for_af_xdp: if is_stacked { 0 } else { number },
            addresses,
            of_packet_sockets,
            udp_sockets: udp_sockets.map_err(|error| format!("{error:#}")),
            _holds_the_port,
        })
    }

    pub fn require_packet_sockets(&self) -> Result<()> {
        for &(cpu, queue) in &self.of_packet_sockets {
            ensure!(queue == self.number, other_queue(cpu, self.number));
        }
        Ok(())
    }

    pub fn udp_socket(&self, thread: usize) -> Result<UdpSocket> {
        match &self.udp_sockets {
            Ok(sockets) => sockets[thread].try_clone().context("copying a socket"),
            Err(reason) => anyhow::bail!("{reason}"),
        }
    }
}

fn other_queue(cpu: usize, queue: u32) -> String {
    format!("from CPU {cpu} the kernel doesn't send it on queue {queue}, which the other modes use")
}
