//! Built-in TCP stream and request/response traffic.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use memmap2::MmapMut;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};

use super::flow::FlowState;
use super::socket::{IO_TIMEOUT, try_io};
use super::{Flow, FlowSpec, cold, flows, policy};
use crate::sys;
use crate::testbed::Device;
use hookbench_record::model::{JobSettings, Side};
use hookbench_record::packets::{ANY_PORT, Address};

/// Of each application's buffer. With netperf's own alignment of 8, `_copy_to_iter` takes six times as
/// long on an AMD Zen 3, but not after generic XDP's copy. That hides two thirds of its extra cost.
pub(super) const BUFFER_ALIGNMENT: usize = 4096;
const STREAM_WRITE_BYTES: usize = 64 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A TCP header without options.
const PLAIN_HEADER_BYTES: usize = 20;
/// The longest segment, with its header, that `TCP_MAXSEG` can ask for.
pub const MAX_LIMITED_SEGMENT: usize = 32767 + PLAIN_HEADER_BYTES;
/// With several connections, each sends this many full segments before the next one does.
pub const SEGMENTS_PER_BURST: usize = 4;

pub(super) fn receive(
    flow: &mut Flow,
    spec: &mut FlowSpec,
    device: &Device,
    cpu: usize,
) -> Result<()> {
    let own = &mut spec.addresses.receiver;
    let bind = || TcpListener::bind((own.ip, own.port)).context("listening");
    let listener = device.socket_netns().enter(bind)?;
    own.port = listener.local_addr()?.port();
    let timeout = TimeVal::milliseconds(IO_TIMEOUT.as_millis() as i64);
    socket::setsockopt(&listener, sockopt::ReceiveTimeout, &timeout)?;
    limit_buffers(&listener, spec)?;
    let echo = spec.case.traffic.is_request_response();
    let mut buffer = buffer(spec)?;
    let flows = connections(spec)?;
    let no_delay = has_no_delay(spec);
    socket::listen(&listener, socket::Backlog::MAXCONN)?;
    let policy = policy::of(&spec.case.common(), Side::Receiver);
    flow.spawn(cpu, policy, move |shared| {
        let mut streams = Vec::new();
        while shared.is_running() && streams.len() < flows {
            if let Some((stream, _)) = try_io(listener.accept(), "accepting")? {
                prepare(&stream, no_delay)?;
                streams.push(stream);
            }
        }
        // They are served in the order in which they were made, as the sender uses them.
        for stream in streams.iter().cycle() {
            // The sender notices a broken connection and reports it.
            if !read_all(stream, &mut buffer, shared).unwrap_or(false)
                || (echo && write_all(stream, &buffer, shared).is_err())
            {
                break;
            }
        }
        Ok(())
    })
}

/// The number of connections. Also raises `RLIMIT_NOFILE` for them.
fn connections(spec: &FlowSpec) -> Result<usize> {
    let flows = spec.case.flows.unwrap_or(1);
    if flows > 1 {
        let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)
            .context("raising the limit on open files")?;
    }
    Ok(flows as usize)
}

fn connect(spec: &FlowSpec, from: Address) -> Result<TcpStream> {
    let to = spec.addresses.receiver;
    let family = match to.ip {
        IpAddr::V4(_) => AddressFamily::Inet,
        IpAddr::V6(_) => AddressFamily::Inet6,
    };
    let fd = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None);
    let stream = TcpStream::from(fd.context("making a TCP socket")?);
    if let Some(bytes) = segment_limit(spec)? {
        socket::setsockopt(&stream, sockopt::TcpMaxSeg, &bytes)
            .context("limiting the segment size")?;
    }
    limit_buffers(&stream, spec)?;
    stream.set_write_timeout(Some(CONNECT_TIMEOUT))?;
    // A flow's source address is local only by a route, and its port may be in use from an earlier
    // start.
    socket::setsockopt(&stream, sockopt::IpFreebind, &true)?;
    socket::setsockopt(&stream, sockopt::ReuseAddr, &true)?;
    if spec.case.flows.is_some() || spec.keeps_its_ports {
        sys::net::reset_on_close(&stream)?;
    }
    let address = |of: Address| SockaddrStorage::from(SocketAddr::new(of.ip, of.port));
    socket::bind(stream.as_raw_fd(), &address(from)).context("binding a TCP socket")?;
    socket::connect(stream.as_raw_fd(), &address(to)).context("connecting to the receiver")?;
    prepare(&stream, has_no_delay(spec))?;
    Ok(stream)
}

pub(super) fn send(flow: &mut Flow, spec: &FlowSpec, device: &Device, cpu: usize) -> Result<()> {
    let mut usual = spec.addresses.sender;
    if !spec.keeps_its_ports {
        usual.port = ANY_PORT;
    }
    let sources = (0..connections(spec)? as u32).map(|number| flows::source(number, usual));
    let connect_all = || sources.map(|from| connect(spec, from)).collect();
    let streams: Vec<TcpStream> = device.socket_netns().enter(connect_all)?;
    let echo = spec.case.traffic.is_request_response();
    let mut buffer = buffer(spec)?;
    let is_cold = spec.case.is_cold();
    let cold_payloads = is_cold.then(|| cold::payloads(cpu)).transpose()?;
    let policy = policy::of(&spec.case.common(), Side::Sender);
    flow.spawn(cpu, policy, move |shared| {
        for stream in streams.iter().cycle().take_while(|_| shared.is_running()) {
            shared.wait_while_paused();
            let sent_at = sys::now_ns();
            if let Some(payloads) = cold_payloads {
                let mut left = buffer.len();
                while left > 0 && shared.is_running() {
                    left -= payloads.send(stream, left)?;
                }
            } else {
                write_all(stream, &buffer, shared)?;
            }
            if echo && read_all(stream, &mut buffer, shared)? {
                shared.rtt.record_since(sent_at);
            }
        }
        Ok(())
    })
}

/// The TCP_MAXSEG that gives frames of the wanted size, where the MTU alone doesn't.
/// The limit counts TCP's options as payload.
pub(super) fn segment_limit(spec: &FlowSpec) -> Result<Option<u32>> {
    let size = spec.frame_bytes()?;
    if spec.case.traffic.is_request_response() || size >= spec.case.full_frame() {
        return Ok(None);
    }
    let headers = spec.case.framing().transport_at() + PLAIN_HEADER_BYTES;
    Ok(Some((size - headers) as u32))
}

/// The size of a stream's writes. `usual` is rounded up to whole segments if it holds so few that the
/// short last one would be much of the traffic.
pub(super) fn write_bytes(spec: &FlowSpec, usual: usize) -> Result<usize> {
    const ENOUGH_SEGMENTS: usize = 8;
    let segment = spec.payload_bytes()?;
    Ok(if usual >= ENOUGH_SEGMENTS * segment {
        usual
    } else {
        usual.next_multiple_of(segment)
    })
}

/// `SO_SNDBUF` and `SO_RCVBUF` on a private link, where the case controls its cache state.
///
/// Left to itself, TCP on a fast link grows its buffers to megabytes. The payload then waits so
/// long that it has left the inner caches when it reaches the hook, in some flows and not others.
pub fn buffer_limit(common: &JobSettings) -> Option<usize> {
    const USUAL: usize = 64 << 10;
    const MIN_SEGMENTS: usize = 4;
    let bytes = USUAL.max(MIN_SEGMENTS * common.mtu);
    common.link.is_private().then_some(bytes)
}

fn limit_buffers(socket: &impl AsFd, spec: &FlowSpec) -> Result<()> {
    if let Some(bytes) = buffer_limit(&spec.case.common()) {
        socket::setsockopt(socket, sockopt::SndBuf, &bytes).context("setting SO_SNDBUF")?;
        socket::setsockopt(socket, sockopt::RcvBuf, &bytes).context("setting SO_RCVBUF")?;
    }
    Ok(())
}

/// A mapping has [`BUFFER_ALIGNMENT`].
fn buffer(spec: &FlowSpec) -> Result<MmapMut> {
    const FILLER: u8 = 0x5a;
    let bytes = if spec.case.traffic.is_request_response() {
        spec.payload_bytes()?
    } else if spec.case.flows.is_some() {
        SEGMENTS_PER_BURST * spec.payload_bytes()?
    } else {
        write_bytes(spec, STREAM_WRITE_BYTES)?
    };
    let mut buffer = MmapMut::map_anon(bytes).context("mapping a buffer")?;
    buffer.fill(FILLER);
    Ok(buffer)
}

/// Nagle's algorithm would hold back the last bytes, which the other end is waiting for.
fn has_no_delay(spec: &FlowSpec) -> bool {
    spec.case.traffic.is_request_response() || spec.case.flows.is_some()
}

fn prepare(stream: &TcpStream, no_delay: bool) -> Result<()> {
    stream.set_nodelay(no_delay)?;
    stream.set_read_timeout(Some(IO_TIMEOUT))?;
    Ok(stream.set_write_timeout(Some(IO_TIMEOUT))?)
}

fn write_all(mut stream: &TcpStream, mut bytes: &[u8], shared: &FlowState) -> Result<()> {
    while !bytes.is_empty() && shared.is_running() {
        bytes = &bytes[try_io(stream.write(bytes), "sending over TCP")?.unwrap_or(0)..];
    }
    Ok(())
}

/// Fills the buffer. Returns false if told to stop first.
fn read_all(mut stream: &TcpStream, buffer: &mut [u8], shared: &FlowState) -> Result<bool> {
    let mut filled = 0;
    while filled < buffer.len() && shared.is_running() {
        let read = try_io(stream.read(&mut buffer[filled..]), "receiving over TCP")?;
        ensure!(read != Some(0), "the other end closed the TCP connection");
        filled += read.unwrap_or(0);
    }
    Ok(filled == buffer.len())
}
