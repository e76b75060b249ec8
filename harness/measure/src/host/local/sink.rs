//! The receiving end of `tx`: it counts what arrives, and looks closely at one frame.

use std::net::{IpAddr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hookbench_programs::layout::{Arrivals, SinkSettings};
use libbpf_rs::{MapCore, MapFlags};
use nix::sys::socket::{MsgFlags, recv};

use crate::host::CapturedFrame;
use crate::probe::per_cpu::PerCpu;
use hookbench_base::signals;
use hookbench_net::program::Linked;
use hookbench_net::sys;
use hookbench_net::sys::bpf::FIRST_KEY;
use hookbench_net::testbed::hooks::Direction;
use hookbench_net::testbed::{Device, UndoStack};
use hookbench_net::traffic::sources::VNET_HEADER_BYTES;
use hookbench_net::traffic::{Flow, Place, datagram};
use hookbench_record::packets::{self, Addresses, PAYLOAD_AT, UDP_DESTINATION_PORT_AT};
use hookbench_record::{Delivery, Round};

/// To the program, this source means every frame.
const ANY_SOURCE: [u8; 4] = [0; 4];
/// No packet comes from the broadcast address.
const NO_SOURCE: [u8; 4] = [255; 4];
const CAPTURE_PATIENCE: Duration = Duration::from_millis(300);
/// Other traffic may keep the capture's socket full, so each look at it is bounded.
const FRAMES_PER_LOOK: usize = 1000;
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
    /// Two hosts' clocks differ, so a stamp from one means nothing on the other.
    shares_senders_clock: bool,
    /// Holds the port, so that no one else's traffic is counted or dropped.
    socket: Option<UdpSocket>,
    application: Option<Flow>,
    capture: Option<OwnedFd>,
    /// What `take_arrivals` has reported so far.
    taken: Arrivals,
}

impl Sink {
    pub fn new(
        device: Device,
        cpu: usize,
        shares_senders_clock: bool,
        changes: &mut UndoStack,
    ) -> Result<Self> {
        let (linked, arrivals) = PerCpu::link(hookbench_programs::SINK, "arrivals")?;
        let program = linked.load_unchanged("sink", libbpf_sys::BPF_PROG_TYPE_SCHED_CLS)?;
        let sink = Self {
            device,
            count: Arc::new(ArrivalCount(arrivals)),
            linked,
            cpu,
            shares_senders_clock,
            socket: None,
            application: None,
            capture: None,
            taken: Arrivals::default(),
        };
        sink.configure(SinkSettings {
            source: NO_SOURCE,
            port: 0,
            lets_through: 1,
        })?;
        sink.device.ensure_clsact(changes)?;
        sink.device
            .add_filter(Direction::Ingress, &program, changes)?;
        Ok(sink)
    }

    pub fn listen(
        &mut self,
        mut addresses: Addresses,
        application: Option<Duration>,
    ) -> Result<Addresses> {
        self.application = None;
        self.socket = None;
        let place = Place {
            device: &self.device,
            cpu: self.cpu,
        };
        let socket = place.udp_socket(&mut addresses.receiver)?;
        if let Some(lifetime) = application {
            let flow = self.application.insert(Flow::new(lifetime));
            datagram::serve(flow, socket.try_clone()?, None, false, self.cpu, None)?;
        }
        let source = match addresses.sender.ip {
            _ if self.device.netns.is_private => ANY_SOURCE,
            IpAddr::V4(ip) => ip.octets(),
            IpAddr::V6(_) => anyhow::bail!("`tx` sends IPv4 only"),
        };
        self.configure(SinkSettings {
            source,
            port: addresses.receiver.port,
            lets_through: application.is_some().into(),
        })?;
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
        let port = self
            .socket
            .as_ref()
            .context("nothing is listening")?
            .local_addr()?
            .port();
        signals::wait_for(CAPTURE_PATIENCE, || Ok(next_test_frame(&capture, port)))
    }

    fn configure(&self, settings: SinkSettings) -> Result<()> {
        let map = &self.linked.map("settings")?.handle;
        Ok(map.update(&FIRST_KEY, bytemuck::bytes_of(&settings), MapFlags::ANY)?)
    }
}

fn next_test_frame(capture: &OwnedFd, port: u16) -> Option<CapturedFrame> {
    let mut buffer = vec![0; CAPTURE_BUFFER_BYTES];
    for _ in 0..FRAMES_PER_LOOK {
        let length = recv(capture.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT).ok()?;
        let Some((header, frame)) = buffer[..length].split_first_chunk_mut() else {
            continue;
        };
        if frame.len() >= PAYLOAD_AT && packets::be16(frame, UDP_DESTINATION_PORT_AT) == port {
            let checksum_was_open = finish_checksum(header, frame);
            return Some(CapturedFrame {
                bytes: frame.to_vec(),
                checksum_was_open,
            });
        }
    }
    None
}

/// veth offers to compute checksums and never does. Where the `virtio_net_hdr` shows that one
/// is still to be computed, does just what a NIC would, so that the request itself is checked.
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
