//! Built-in TCP stream and request/response traffic.

use std::io::{Read, Write};
use std::net::{SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};

use super::flow::{PATIENCE, Shared, attempt};
use super::{Flow, Place, Spec, cold};
use crate::model::RunCase;
use crate::packets::{ANY_PORT, ETHERNET_BYTES};
use crate::sys;

const STREAM_WRITE_BYTES: usize = 64 << 10;
const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
/// Ethernet, IPv4 and TCP, without options.
const PLAIN_HEADER_BYTES: usize = 54;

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
    flow.spawn(place.cpu, move |shared| {
        while shared.is_running() {
            let Some((stream, _)) = attempt(listener.accept(), "accepting")? else {
                continue;
            };
            prepare(&stream, echo)?;
            // The sender notices a broken connection and reports it.
            while let Ok(true) = receive(&stream, &mut buffer, shared) {
                if echo && send(&stream, &buffer, shared).is_err() {
                    break;
                }
            }
        }
        Ok(())
    })
}

pub fn drive(flow: &mut Flow, spec: &Spec, place: Place) -> Result<()> {
    let from = spec.addresses.sender;
    let to = spec.addresses.receiver;
    let new = || {
        Ok(socket::socket(
            AddressFamily::Inet,
            SockType::Stream,
            SockFlag::SOCK_CLOEXEC,
            None,
        )?)
    };
    let stream = TcpStream::from(place.device.socket_netns().enter(new)?);
    if let Some(bytes) = segment_limit(spec)? {
        socket::setsockopt(&stream, sockopt::TcpMaxSeg, &bytes)
            .context("limiting the segment size")?;
    }
    limit_buffers(&stream, spec)?;
    stream.set_write_timeout(Some(CONNECT_PATIENCE))?;
    let address = |ip, port| SockaddrIn::from(SocketAddrV4::new(ip, port));
    socket::bind(stream.as_raw_fd(), &address(from.ip, ANY_PORT))
        .context("binding a TCP socket")?;
    socket::connect(stream.as_raw_fd(), &address(to.ip, to.port))
        .context("connecting to the receiver")?;
    let echo = spec.case.traffic.is_request_response();
    let mut buffer = buffer(spec)?;
    prepare(&stream, echo)?;
    let mut cold_payload = spec.case.is_cold().then(cold::Cursor::new).transpose()?;
    flow.spawn(place.cpu, move |shared| {
        while shared.is_running() {
            let sent_at = sys::now_ns();
            match &mut cold_payload {
                Some(cursor) => send_cold(&stream, cursor, buffer.len(), shared)?,
                None => send(&stream, &buffer, shared)?,
            }
            if echo && receive(&stream, &mut buffer, shared)? {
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
    if spec.case.traffic.is_request_response() || size >= spec.case.mtu + ETHERNET_BYTES {
        return Ok(None);
    }
    Ok(Some((size - PLAIN_HEADER_BYTES) as u32))
}

/// The size to ask for each socket buffer, where the case controls its cache state.
///
/// Left to itself, TCP on a fast link grows its buffers to megabytes. The payload then waits so
/// long that it has left the inner caches when it reaches the hook, in some flows and not others.
pub fn buffer_limit(case: &RunCase) -> Option<usize> {
    const USUAL: usize = 64 << 10;
    const FEWEST_SEGMENTS: usize = 4;
    case.cache.map(|_| USUAL.max(FEWEST_SEGMENTS * case.mtu))
}

fn limit_buffers(socket: &impl AsFd, spec: &Spec) -> Result<()> {
    if let Some(bytes) = buffer_limit(&spec.case) {
        socket::setsockopt(socket, sockopt::SndBuf, &bytes).context("setting SO_SNDBUF")?;
        socket::setsockopt(socket, sockopt::RcvBuf, &bytes).context("setting SO_RCVBUF")?;
    }
    Ok(())
}

fn buffer(spec: &Spec) -> Result<Vec<u8>> {
    const FILLER: u8 = 0x5a;
    let is_stream = !spec.case.traffic.is_request_response();
    let bytes = if is_stream {
        STREAM_WRITE_BYTES
    } else {
        spec.payload_bytes()?
    };
    Ok(vec![FILLER; bytes])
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
    cursor: &mut cold::Cursor,
    mut left: usize,
    shared: &Shared,
) -> Result<()> {
    while left > 0 && shared.is_running() {
        left -= cursor.send(stream, left)?;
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
