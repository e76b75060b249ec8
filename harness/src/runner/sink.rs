//! The receiving end of `tx`: it counts what arrives, and looks closely at one frame.

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use hookbench_programs::layout::{Arrivals, SinkSettings};
use libbpf_rs::{MapCore, MapFlags};
use nix::sys::socket::{MsgFlags, recv};

use super::health::{Warning, Watch};
use super::site::{self, Description, Site};
use crate::machine::Cpus;
use crate::packets::{self, Addresses, UDP_CHECKSUM_AT};
use crate::peer::rpc::remote_trait;
use crate::program::Linked;
use crate::record::{Delivery, Histogram, Side};
use crate::signals;
use crate::sys::{self, bpf::Program};
use crate::testbed::hooks::Direction;
use crate::testbed::{Device, Held, Testbed};
use crate::traffic::sources::{PAYLOAD_AT, VNET_HEADER_BYTES};
use crate::traffic::{Flow, Place, datagram};

remote_trait! {
    pub trait Sink {
        fn describe_sink() -> Description;
        /// Starts counting, and returns the addresses with the receiver's port filled in.
        /// With a lifetime, an application receives the frames and times them.
        fn listen(addresses: Addresses, application: Option<Duration>) -> Addresses;
        /// What has arrived since the last call.
        fn take_arrivals() -> (Delivery, Option<Histogram>);
        fn start_capture() -> ();
        /// The first test frame since `start_capture`, and whether its checksum was left open.
        fn end_capture() -> Option<(Vec<u8>, bool)>;
        fn finish_sink() -> Vec<String>;
    }
}

pub struct Counter {
    held: Held,
    device: Device,
    linked: Linked,
    _program: Program,
    cpus: Cpus,
    addresses: Addresses,
    /// Holds the port, so that no one else's traffic is counted or dropped.
    socket: Option<std::net::UdpSocket>,
    application: Option<Flow>,
    capture: Option<OwnedFd>,
    counted: Delivery,
    watch: Watch,
    warnings: Vec<Warning>,
}

impl Counter {
    pub fn on_site(site: &Site) -> Result<Self> {
        let mut held = Held::default();
        let (device, warnings) = site.claim(&mut held)?;
        Ok(Self { warnings, ..Self::new(device, Cpus::choose(&[])?, held)? })
    }

    pub fn new(device: Device, cpus: Cpus, mut held: Held) -> Result<Self> {
        let linked = Linked::built_in(hookbench_programs::SINK, &[])?;
        let _program = linked.load_unchanged("sink", libbpf_sys::BPF_PROG_TYPE_SCHED_CLS)?;
        // Until `listen`, it matches an address that no packet has, and drops nothing.
        configure(&linked, SinkSettings { source: [255; 4], port: 0, lets_through: 1 })?;
        device.ensure_clsact(&mut held)?;
        device.add_filter(Direction::Ingress, &_program, &mut held)?;
        let (watch, addresses) = (Watch::start(Some(&device))?, Addresses::PRIVATE);
        let (socket, application, capture, counted, warnings) = Default::default();
        Ok(Self {
            held,
            device,
            linked,
            _program,
            cpus,
            addresses,
            socket,
            application,
            capture,
            counted,
            watch,
            warnings,
        })
    }
}

fn configure(linked: &Linked, settings: SinkSettings) -> Result<()> {
    Ok(linked.map("settings")?.handle.update(
        &[0; 4],
        bytemuck::bytes_of(&settings),
        MapFlags::ANY,
    )?)
}

impl Sink for Counter {
    fn describe_sink(&mut self) -> Result<Description> {
        site::describe(&Testbed::of(Side::Receiver, self.device.clone()), self.cpus, &self.warnings)
    }

    fn listen(
        &mut self,
        mut addresses: Addresses,
        application: Option<Duration>,
    ) -> Result<Addresses> {
        let socket = Place { device: &self.device, cpu: self.cpus.receiver }
            .udp_socket(&mut addresses.receiver)?;
        if let Some(lifetime) = application {
            datagram::serve(
                self.application.insert(Flow::new(lifetime)),
                socket.try_clone()?,
                None,
                false,
                self.cpus.receiver,
            )?;
        }
        let source =
            if self.device.netns.is_private { [0; 4] } else { addresses.sender.ip.octets() };
        configure(
            &self.linked,
            SinkSettings {
                source,
                port: addresses.receiver.port,
                lets_through: application.is_some().into(),
            },
        )?;
        (self.socket, self.addresses) = (Some(socket), addresses);
        Ok(addresses)
    }

    fn take_arrivals(&mut self) -> Result<(Delivery, Option<Histogram>)> {
        let per_cpu = self
            .linked
            .map("arrivals")?
            .handle
            .lookup_percpu(&[0; 4], MapFlags::ANY)?
            .context("no counters")?;
        let per_cpu: Vec<Arrivals> =
            per_cpu.iter().map(|bytes| bytemuck::pod_read_unaligned(bytes)).collect();
        let sum = |field: fn(&Arrivals) -> u64| per_cpu.iter().map(field).sum::<u64>();
        let now = Delivery {
            packets: sum(|a| a.packets),
            bytes: sum(|a| a.bytes),
            nonlinear: Some(sum(|a| a.nonlinear)),
            ..Delivery::default()
        };
        let before = std::mem::replace(&mut self.counted, now.clone());
        let nonlinear = now.nonlinear.map(|count| count - before.nonlinear.unwrap_or(0));
        let oneway = self
            .application
            .as_ref()
            .filter(|_| self.device.netns.is_private)
            .and_then(|flow| flow.shared.oneway.take());
        Ok((
            Delivery {
                packets: now.packets - before.packets,
                bytes: now.bytes - before.bytes,
                nonlinear,
                ..now
            },
            oneway,
        ))
    }

    fn start_capture(&mut self) -> Result<()> {
        let socket = self
            .device
            .netns
            .enter(|| sys::net::packet_socket(self.device.ifindex, libc::ETH_P_ALL as u16))?;
        sys::set_option(&socket, libc::SOL_PACKET, libc::PACKET_VNET_HDR, &1i32)?;
        self.capture = Some(socket);
        Ok(())
    }

    fn end_capture(&mut self) -> Result<Option<(Vec<u8>, bool)>> {
        let socket = self.capture.take().context("no capture was started")?;
        let (mut buffer, port) = (vec![0; 1 << 17], self.addresses.receiver.port.to_be_bytes());
        signals::wait_for(Duration::from_millis(300), || {
            for _ in 0..1000 {
                let Ok(length) = recv(socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT)
                else {
                    break;
                };
                let Some((header, frame)) =
                    buffer[..length].split_first_chunk_mut::<VNET_HEADER_BYTES>()
                else {
                    continue;
                };
                if frame.len() >= PAYLOAD_AT && frame[UDP_CHECKSUM_AT - 4..][..2] == port {
                    let was_open = finish_checksum(header, frame);
                    return Ok(Some((frame.to_vec(), was_open)));
                }
            }
            Ok(None)
        })
    }

    fn finish_sink(&mut self) -> Result<Vec<String>> {
        self.held.release()?;
        Ok(self.watch.warnings()?.iter().map(Warning::to_string).collect())
    }
}

/// veth offers to compute checksums and never does. Where the `virtio_net_hdr` shows that one
/// is still to be computed, does just what a NIC would, so that the request itself is checked.
fn finish_checksum(header: &[u8; VNET_HEADER_BYTES], frame: &mut [u8]) -> bool {
    let is_open = header[0] & 1 != 0;
    let [start, offset] =
        [6, 8].map(|at| usize::from(u16::from_ne_bytes([header[at], header[at + 1]])));
    if is_open && start + offset + 2 <= frame.len() {
        let checksum =
            Some(!packets::sum(&frame[start..])).filter(|sum| *sum != 0).unwrap_or(0xffff);
        frame[start + offset..][..2].copy_from_slice(&checksum.to_be_bytes());
    }
    is_open
}
