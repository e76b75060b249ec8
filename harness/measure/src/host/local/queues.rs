//! Has every mode of `tx` use the same transmit queue of an existing device, and the same receive
//! queue at the far end.
//!
//! AF_XDP is told its queue, and a UDP socket can be opened until the stack picks that. A packet socket's
//! follows from its CPU. So the queue is the one that the first thread's packet socket gets.

use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};

use crate::probe::queues::TransmitQueues;
use hookbench_net::sys;
use hookbench_net::testbed::Device;
use hookbench_net::traffic::datagram::Source;
use hookbench_net::traffic::sources::packet_socket;
use hookbench_net::traffic::{Place, xsk};
use hookbench_record::model::Transport;
use hookbench_record::packets::{ANY_PORT, Address, Addresses, PAYLOAD_AT};

/// The chance that a socket never draws the wanted queue is then under one in a million.
const TRIES_PER_QUEUE: usize = 14;
/// Its `ndo_select_queue` goes by the flow's hash alone.
const XEN_NETFRONT: &str = "vif";

pub struct ChosenQueue {
    /// Of the device at the bottom.
    number: u32,
    pub for_af_xdp: u32,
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
        let watch = TransmitQueues::start()?;
        let hardware = device.hardware();
        let queues = hardware
            .iter()
            .map(|device| device.queue_counts()[1])
            .sum::<usize>()
            .max(1);
        let is_stacked = device.is_stacked()?;
        let of_packet_socket = |cpu: usize, frame: &[u8]| {
            // `packet_pick_tx_queue` passes no tracepoint, but the way to a lower device does. Where XPS
            // or a hash of the frame decides, it picks as the stack does.
            let picks_as_the_stack =
                device.is_steered_from(cpu) || device.driver().as_deref() == Some(XEN_NETFRONT);
            if is_stacked || picks_as_the_stack {
                watch.try_sending(packet_socket(device, is_stacked)?, frame, cpu)
            } else {
                Ok((cpu % queues) as u32)
            }
        };

        // Below a stacked device AF_XDP can't be told its queue. Another port moves the packet socket there.
        let mut tries = 0..TRIES_PER_QUEUE * queues;
        let (_holds_the_port, frame, number) = loop {
            let socket = hold_a_port(
                Place {
                    device,
                    cpu: cpus[0],
                },
                &mut addresses.sender,
            )?;
            let frame = addresses.frame(Transport::Udp, size);
            let number = of_packet_socket(cpus[0], &frame)?;
            // If it can't be opened, its modes are refused later for that reason.
            let af_xdp = is_stacked
                .then(|| xsk::trial_sender(device, &frame).ok())
                .flatten();
            let follow = |(mut sender, cookie): (Box<dyn Source>, u64)| {
                watch.follow(cookie, cpus[0], || sender.send(1, None))
            };
            if af_xdp
                .map(follow)
                .transpose()?
                .is_none_or(|queue| queue == number)
            {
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
        let sockets = self
            .udp_sockets
            .as_ref()
            .map_err(|reason| anyhow::anyhow!("{reason}"))?;
        sockets[thread].try_clone().context("copying a socket")
    }
}

/// Notes it in `own`.
fn hold_a_port(place: Place, own: &mut Address) -> Result<UdpSocket> {
    own.port = ANY_PORT;
    let socket = place.udp_socket(own)?;
    // Set before the bind, it would have allowed a port that is someone else's.
    setsockopt(&socket, sockopt::ReuseAddr, &true)?;
    Ok(socket)
}

fn other_queue(cpu: usize, queue: u32) -> String {
    format!("from CPU {cpu} the kernel doesn't send it on queue {queue}, which the other modes use")
}
