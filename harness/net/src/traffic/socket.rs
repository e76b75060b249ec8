//! Opens the traffic's sockets, and tells transient I/O errors from real ones.

use std::net::UdpSocket;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use libc::{EAGAIN, ECONNREFUSED, EHOSTUNREACH, EINTR, ENOBUFS, PACKET_QDISC_BYPASS, SOL_PACKET};

use crate::sys;
use crate::testbed::Device;
use hookbench_record::packets::Address;

/// How long a thread blocks before it checks whether it should stop.
pub(super) const IO_TIMEOUT: Duration = Duration::from_millis(50);

/// Binds to `address`, and fills in its port.
pub fn udp_socket(device: &Device, address: &mut Address) -> Result<UdpSocket> {
    let bind = || UdpSocket::bind((address.ip, address.port)).context("binding a UDP socket");
    let socket = device.socket_netns().enter(bind)?;
    socket.set_read_timeout(Some(IO_TIMEOUT))?;
    address.port = socket.local_addr()?.port();
    Ok(socket)
}

pub fn packet_socket(device: &Device, bypass_qdisc: bool) -> Result<OwnedFd> {
    let open = || sys::net::packet_socket(device.ifindex, 0);
    let socket = device.netns.enter(open)?;
    let bypass = i32::from(bypass_qdisc);
    sys::set_option(&socket, SOL_PACKET, PACKET_QDISC_BYPASS, &bypass)
        .context("PACKET_QDISC_BYPASS")?;
    Ok(socket)
}

/// The result of an I/O call, or `None` after a transient error.
pub(super) fn try_io<T>(
    result: Result<T, impl Into<std::io::Error>>,
    what: &'static str,
) -> Result<Option<T>> {
    match result.map_err(Into::into) {
        Ok(value) => Ok(Some(value)),
        Err(error) => match error.raw_os_error() {
            Some(EAGAIN | EINTR | ENOBUFS | ECONNREFUSED | EHOSTUNREACH) => Ok(None),
            _ => Err(error).context(what),
        },
    }
}
