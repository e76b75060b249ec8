//! Built-in TCP stream and request/response traffic.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};

use super::flow::{PATIENCE, Shared, attempt};
use super::{Flow, Place, Spec, cold, flows, policy};
use crate::sys;
use hookbench_record::model::{Common, Side};
use hookbench_record::packets::{ANY_PORT, Address};

const STREAM_WRITE_BYTES: usize = 64 << 10;
const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
/// Without options.
const PLAIN_HEADER_BYTES: usize = 20;
/// With its header. TCP_MAXSEG goes no higher.
pub const LONGEST_LIMITED_SEGMENT: usize = 32767 + PLAIN_HEADER_BYTES;
/// With several connections, each sends this many full segments in its turn.
pub const SEGMENTS_PER_TURN: usize = 4;

pub fn serve(flow: &mut Flow, spec: &mut Spec, place: Place) -> Result<()> {
    let own = &mut spec.addresses.receiver;
    let listener = place
        .device
        .socket_netns()
        .enter(|| TcpListener::bind((own.ip, own.port)).context("listening"))?;
    own.port = listener.local_addr()?.port();
    socket::setsockopt(
        &listener,
        sockopt::ReceiveTimeout,
        &TimeVal::milliseconds(PATIENCE.as_millis() as i64),
    )?;
    limit_buffers(&listener, spec)?;
    let echo = spec.case.traffic.is_request_response();
    let mut buffer = buffer(spec)?;
    let flows = connections(spec)?;
    let no_delay = has_no_delay(spec);
    socket::listen(&listener, socket::Backlog::MAXCONN)?;
    let policy = policy::of(&spec.case.common(), Side::Receiver);
    flow.spawn(place.cpu, move |shared| {
        policy.map(sys::schedule_this_thread).transpose()?;
        let mut streams = Vec::new();
        while shared.is_running() && streams.len() < flows {
            if let Some((stream, _)) = attempt(listener.accept(), "accepting")? {
                prepare(&stream, no_delay)?;
                streams.push(stream);
            }
        }
        // They are served in the order in which they were made, as the sender uses them.
        for stream in streams.iter().cycle() {
            // The sender notices a broken connection and reports it.
            if !receive(stream, &mut buffer, shared).unwrap_or(false)
                || (echo && send(stream, &buffer, shared).is_err())
            {
                break;
            }
        }
        Ok(())
    })
}

/// Also makes room for their descriptors.
fn connections(spec: &Spec) -> Result<usize> {
    let flows = spec.case.flows.unwrap_or(1);
    if flows > 1 {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)
            .context("raising the limit on open files")?;
    }
    Ok(flows as usize)
}

fn connect(spec: &Spec, from: Address) -> Result<TcpStream> {
    let to = spec.addresses.receiver;
    let family = if to.ip.is_ipv6() {
        AddressFamily::Inet6
    } else {
        AddressFamily::Inet
    };
    let stream = TcpStream::from(
        socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)
            .context("making a TCP socket")?,
    );
    if let Some(bytes) = segment_limit(spec)? {
        socket::setsockopt(&stream, sockopt::TcpMaxSeg, &bytes)
            .context("limiting the segment size")?;
    }
    limit_buffers(&stream, spec)?;
    stream.set_write_timeout(Some(CONNECT_PATIENCE))?;
    // A flow's address is ours by a route alone, and its port may be in use from an earlier start.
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

pub fn drive(flow: &mut Flow, spec: &Spec, place: Place) -> Result<()> {
    let mut usual = spec.addresses.sender;
    if !spec.keeps_its_ports {
        usual.port = ANY_PORT;
    }
    let sources = (0..connections(spec)? as u32).map(|number| flows::source(number, usual));
    let streams: Vec<TcpStream> = place
        .device
        .socket_netns()
        .enter(|| sources.map(|from| connect(spec, from)).collect())?;
    let echo = spec.case.traffic.is_request_response();
    let mut buffer = buffer(spec)?;
    let cold_payload = spec
        .case
        .is_cold()
        .then(|| cold::pool(place.cpu))
        .transpose()?;
    let policy = policy::of(&spec.case.common(), Side::Sender);
    flow.spawn(place.cpu, move |shared| {
        policy.map(sys::schedule_this_thread).transpose()?;
        for stream in streams.iter().cycle().take_while(|_| shared.is_running()) {
            let sent_at = sys::now_ns();
            match cold_payload {
                Some(pool) => send_cold(stream, pool, buffer.len(), shared)?,
                None => send(stream, &buffer, shared)?,
            }
            if echo && receive(stream, &mut buffer, shared)? {
                shared.rtt.record_since(sent_at);
            }
        }
        Ok(())
    })
}

/// The TCP_MAXSEG that gives frames of the wanted size, where the MTU alone doesn't.
/// The limit counts TCP's options as payload.
pub fn segment_limit(spec: &Spec) -> Result<Option<u32>> {
    let size = spec.frame_bytes()?;
    if spec.case.traffic.is_request_response() || size >= spec.case.full_frame() {
        return Ok(None);
    }
    Ok(Some(
        (size - spec.case.framing().transport_at() - PLAIN_HEADER_BYTES) as u32,
    ))
}

/// What a stream writes at a time: `usual`, or whole segments where that holds so few that a short
/// last one would be much of the traffic.
pub fn write_bytes(spec: &Spec, usual: usize) -> Result<usize> {
    const ENOUGH_SEGMENTS: usize = 8;
    let segment = spec.payload_bytes()?;
    Ok(if usual >= ENOUGH_SEGMENTS * segment {
        usual
    } else {
        usual.next_multiple_of(segment)
    })
}

/// The size to ask for each socket buffer, where the case controls its cache state.
///
/// Left to itself, TCP on a fast link grows its buffers to megabytes. The payload then waits so
/// long that it has left the inner caches when it reaches the hook, in some flows and not others.
pub fn buffer_limit(common: &Common) -> Option<usize> {
    const USUAL: usize = 64 << 10;
    const FEWEST_SEGMENTS: usize = 4;
    let bytes = USUAL.max(FEWEST_SEGMENTS * common.mtu);
    common.link.is_private().then_some(bytes)
}

fn limit_buffers(socket: &impl AsFd, spec: &Spec) -> Result<()> {
    if let Some(bytes) = buffer_limit(&spec.case.common()) {
        socket::setsockopt(socket, sockopt::SndBuf, &bytes).context("setting SO_SNDBUF")?;
        socket::setsockopt(socket, sockopt::RcvBuf, &bytes).context("setting SO_RCVBUF")?;
    }
    Ok(())
}

fn buffer(spec: &Spec) -> Result<Vec<u8>> {
    const FILLER: u8 = 0x5a;
    let bytes = if spec.case.traffic.is_request_response() {
        spec.payload_bytes()?
    } else if spec.case.flows.is_some() {
        SEGMENTS_PER_TURN * spec.payload_bytes()?
    } else {
        write_bytes(spec, STREAM_WRITE_BYTES)?
    };
    Ok(vec![FILLER; bytes])
}

/// Where the ends take turns, neither may hold back the last of its bytes.
fn has_no_delay(spec: &Spec) -> bool {
    spec.case.traffic.is_request_response() || spec.case.flows.is_some()
}

fn prepare(stream: &TcpStream, no_delay: bool) -> Result<()> {
    stream.set_nodelay(no_delay)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream.set_write_timeout(Some(PATIENCE))?)
}

fn send(mut stream: &TcpStream, mut bytes: &[u8], shared: &Shared) -> Result<()> {
    while !bytes.is_empty() && shared.is_running() {
        bytes = &bytes[attempt(stream.write(bytes), "sending over TCP")?.unwrap_or(0)..];
    }
    Ok(())
}

fn send_cold(
    stream: &TcpStream,
    pool: &cold::Pool,
    mut left: usize,
    shared: &Shared,
) -> Result<()> {
    while left > 0 && shared.is_running() {
        left -= pool.send(stream, left)?;
    }
    Ok(())
}

/// Fills the buffer. Returns false if told to stop first.
fn receive(mut stream: &TcpStream, buffer: &mut [u8], shared: &Shared) -> Result<bool> {
    let mut filled = 0;
    while filled < buffer.len() && shared.is_running() {
        let read = attempt(stream.read(&mut buffer[filled..]), "receiving over TCP")?;
        ensure!(read != Some(0), "the other end closed the TCP connection");
        filled += read.unwrap_or(0);
    }
    Ok(filled == buffer.len())
}
