//! The receiving end of `tx`. A tc program counts what arrives, and a packet socket captures one frame
//! for inspection.

use std::net::{IpAddr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hookbench_programs::layout::{Arrivals, SinkSettings};
use nix::sys::socket::{MsgFlags, recv};

use super::link::LinkEnds;
use crate::host::CapturedFrame;
use crate::probe::maps::{self, PerCpu};
use hookbench_base::signals;
use hookbench_net::program::Linked;
use hookbench_net::sys;
use hookbench_net::testbed::Device;
use hookbench_net::testbed::hooks::Direction;
use hookbench_net::traffic::socket::udp_socket;
use hookbench_net::traffic::sources::VNET_HEADER_BYTES;
use hookbench_net::traffic::{Flow, datagram};
use hookbench_record::packets::{self, Addresses, PAYLOAD_AT, UDP_DESTINATION_PORT_AT};
use hookbench_record::{Delivery, Round};

/// To the program, this source means every frame.
const ANY_SOURCE: [u8; 4] = [0; 4];
/// No packet comes from the broadcast address.
const NO_SOURCE: [u8; 4] = [255; 4];
const CAPTURE_TIMEOUT: Duration = Duration::from_millis(300);
/// Other traffic may keep the capture socket full, so each poll reads at most this many frames.
const FRAMES_PER_POLL: usize = 1000;
const CAPTURE_BUFFER_BYTES: usize = 128 << 10;

/// What the program has counted so far.
pub struct ArrivalCount(PerCpu<Arrivals>);

impl ArrivalCount {
    pub fn read(&self) -> Arrivals {
        let mut all = Arrivals::default();
        for of_cpu in self.0.all() {
            all.packets += of_cpu.packets;
            all.bytes += of_cpu.bytes;
            all.nonlinear += of_cpu.nonlinear;
        }
        all
    }
}

pub struct Sink {
    device: Device,
    linked: Linked,
    pub count: Arc<ArrivalCount>,
    cpu: usize,
    /// One-way times are valid only if the sender is on this host.
    shares_senders_clock: bool,
    /// Holds the port, so that no one else's traffic is counted or dropped.
    socket: Option<UdpSocket>,
    application: Option<Flow>,
    capture: Option<OwnedFd>,
    /// What `take_arrivals` has reported so far.
    taken: Arrivals,
}

impl Sink {
    pub fn new(device: Device, link: &mut LinkEnds) -> Result<Self> {
        let (linked, arrivals) = PerCpu::link(hookbench_programs::SINK, "arrivals")?;
        let program = linked.load_unchanged("sink", libbpf_sys::BPF_PROG_TYPE_SCHED_CLS)?;
        let sink = Self {
            device,
            count: Arc::new(ArrivalCount(arrivals)),
            linked,
            cpu: link.cpus.receiver,
            shares_senders_clock: link.has_both_ends(),
            socket: None,
            application: None,
            capture: None,
            taken: Arrivals::default(),
        };
        sink.configure(NO_SOURCE, 0, true)?;
        let (device, changes) = (&sink.device, &mut link.changes);
        device.ensure_clsact(changes)?;
        device.add_filter(Direction::Ingress, &program, changes)?;
        Ok(sink)
    }

    pub fn listen(
        &mut self,
        mut addresses: Addresses,
        application: Option<Duration>,
    ) -> Result<Addresses> {
        self.application = None;
        self.socket = None;
        let socket = udp_socket(&self.device, &mut addresses.receiver)?;
        if let Some(lifetime) = application {
            let flow = self.application.insert(Flow::new(lifetime));
            datagram::receive(flow, socket.try_clone()?, None, false, self.cpu, None)?;
        }
        let source = match addresses.sender.ip {
            _ if self.device.netns.is_private => ANY_SOURCE,
            IpAddr::V4(ip) => ip.octets(),
            IpAddr::V6(_) => anyhow::bail!("`tx` sends IPv4 only"),
        };
        self.configure(source, addresses.receiver.port, application.is_some())?;
        self.socket = Some(socket);
        Ok(addresses)
    }

    pub fn take_arrivals(&mut self) -> Round {
        let now = self.count.read();
        let delivery = Delivery {
            packets: now.packets - self.taken.packets,
            bytes: now.bytes - self.taken.bytes,
            nonlinear: Some(now.nonlinear - self.taken.nonlinear),
            ..Delivery::default()
        };
        self.taken = now;
        let mut round = Round {
            delivery: Some(delivery.into()),
            ..Round::default()
        };
        if self.shares_senders_clock
            && let Some(application) = &self.application
        {
            round.oneway = application.shared.oneway.take().map(Box::new);
        }
        round
    }

    pub fn start_capture(&mut self) -> Result<()> {
        let open = || sys::net::packet_socket(self.device.ifindex, libc::ETH_P_ALL as u16);
        let socket = self.device.netns.enter(open)?;
        sys::set_option(&socket, libc::SOL_PACKET, libc::PACKET_VNET_HDR, &1i32)?;
        self.capture = Some(socket);
        Ok(())
    }

    pub fn end_capture(&mut self) -> Result<Option<CapturedFrame>> {
        let capture = self.capture.take().context("no capture was started")?;
        let socket = self.socket.as_ref().context("nothing is listening")?;
        let port = socket.local_addr()?.port();
        signals::wait_for(CAPTURE_TIMEOUT, || Ok(next_test_frame(&capture, port)))
    }

    fn configure(&self, source: [u8; 4], port: u16, lets_through: bool) -> Result<()> {
        let settings = SinkSettings {
            source,
            port,
            lets_through: lets_through.into(),
        };
        maps::write(&self.linked, "settings", 0, &settings)
    }
}

fn next_test_frame(capture: &OwnedFd, port: u16) -> Option<CapturedFrame> {
    let mut buffer = vec![0; CAPTURE_BUFFER_BYTES];
    for _ in 0..FRAMES_PER_POLL {
        let length = recv(capture.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT).ok()?;
        let Some((header, frame)) = buffer[..length].split_first_chunk_mut() else {
            continue;
        };
        if frame.len() >= PAYLOAD_AT && packets::be16(frame, UDP_DESTINATION_PORT_AT) == port {
            let had_partial_checksum = finish_checksum(header, frame);
            return Some(CapturedFrame {
                bytes: frame.to_vec(),
                had_partial_checksum,
            });
        }
    }
    None
}

/// veth advertises checksum offload but never computes one. If the `virtio_net_hdr` says that one is
/// outstanding, this computes it as a NIC would, which tests the sender's `csum_start` and
/// `csum_offset`.
fn finish_checksum(header: &[u8; VNET_HEADER_BYTES], frame: &mut [u8]) -> bool {
    const NEEDS_CSUM: u8 = 1;
    const CSUM_START_AT: usize = 6;
    const CSUM_OFFSET_AT: usize = 8;
    if header[0] & NEEDS_CSUM == 0 {
        return false;
    }
    let field = |at: usize| usize::from(u16::from_ne_bytes([header[at], header[at + 1]]));
    let start = field(CSUM_START_AT);
    let checksum_at = start + field(CSUM_OFFSET_AT);
    if checksum_at + 2 <= frame.len() {
        let checksum = match !packets::sum(&frame[start..]) {
            // In UDP, zero would mean that there is no checksum.
            0 => 0xffff,
            checksum => checksum,
        };
        frame[checksum_at..][..2].copy_from_slice(&checksum.to_be_bytes());
    }
    true
}
