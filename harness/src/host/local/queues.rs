//! Has every mode of `tx` use the same transmit queue of an existing device, and the same receive
//! queue at the far end.
//!
//! AF_XDP is told its queue, and a UDP socket can be opened until the stack picks that. A packet socket's
//! follows from its CPU. So the queue is the one that the first thread's packet socket gets.

use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};

use crate::model::Transport;
use crate::packets::{Addresses, PAYLOAD_AT};
use crate::probe::queues::TransmitQueues;
use crate::sys;
use crate::testbed::Device;
use crate::traffic::sources::packet_socket;

/// The chance that a socket never draws the wanted queue is then under one in a million.
const TRIES_PER_QUEUE: usize = 14;

pub struct ChosenQueue {
    pub number: u32,
    /// With the source port of every mode.
    pub addresses: Addresses,
    /// For each thread, its CPU and its packet socket's queue.
    of_packet_sockets: Vec<(usize, u32)>,
    /// For each thread, or why one can't be had.
    udp_sockets: Result<Vec<UdpSocket>, String>,
    _holds_the_port: UdpSocket,
}

impl ChosenQueue {
    /// `cpus` has one for each thread. It sends some frames of this size.
    pub fn new(
        device: &Device,
        mut addresses: Addresses,
        size: usize,
        cpus: &[usize],
    ) -> Result<Self> {
        let _holds_the_port = device
            .socket_netns()
            .enter(|| Ok(UdpSocket::bind((addresses.sender.ip, 0))?))?;
        // Set before the bind, it would have allowed a port that is someone else's.
        setsockopt(&_holds_the_port, sockopt::ReuseAddr, &true)?;
        let own = _holds_the_port.local_addr()?;
        addresses.sender.port = own.port();
        let frame = addresses.frame(Transport::Udp, size);
        let watch = TransmitQueues::of(device.ifindex)?;
        let queues = device.queue_counts()[1].max(1);

        let mut of_packet_sockets = Vec::new();
        for &cpu in cpus {
            // `packet_pick_tx_queue` passes no tracepoint. Where XPS decides, it picks as the stack does.
            let queue = if device.is_steered_from(cpu) {
                watch.try_sending(packet_socket(device, false)?, &frame, cpu)?
            } else {
                (cpu % queues) as u32
            };
            of_packet_sockets.push((cpu, queue));
        }
        let (_, number) = of_packet_sockets[0];

        let udp_socket = |&cpu: &usize| {
            for _ in 0..TRIES_PER_QUEUE * queues {
                let socket = device
                    .socket_netns()
                    .enter(|| sys::net::shared_udp_socket(own))?;
                socket.connect((addresses.receiver.ip, addresses.receiver.port))?;
                if watch.try_sending(&socket, &frame[PAYLOAD_AT..], cpu)? == number {
                    return Ok(socket);
                }
            }
            anyhow::bail!("{}", other_queue(cpu, number))
        };
        let udp_sockets = cpus.iter().map(udp_socket).collect::<Result<_>>();
        crate::signals::check()?;
        Ok(Self {
            number,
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
        let sockets = self
            .udp_sockets
            .as_ref()
            .map_err(|reason| anyhow::anyhow!("{reason}"))?;
        sockets[thread].try_clone().context("copying a socket")
    }
}

fn other_queue(cpu: usize, queue: u32) -> String {
    format!("from CPU {cpu} the kernel doesn't send it on queue {queue}, which the other modes use")
}
