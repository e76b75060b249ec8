//! Taps, packet sockets and batched sends.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result};

use super::{check_errno, new_fd};

pub(super) fn ifreq(device: &str) -> libc::ifreq {
    // SAFETY: all zeros is a valid ifreq.
    let mut ifreq: libc::ifreq = unsafe { std::mem::zeroed() };
    let name = &mut ifreq.ifr_name[..libc::IFNAMSIZ - 1];
    for (to, from) in name.iter_mut().zip(device.bytes()) {
        *to = from as libc::c_char;
    }
    ifreq
}

/// Makes a tap in the calling thread's namespace, which lasts while the file is open. With
/// `vnet_header`, each frame is written behind a `virtio_net_hdr`.
pub fn open_tap(name: &str, ifindex: u32, vnet_header: bool) -> Result<std::fs::File> {
    let vnet = if vnet_header { libc::IFF_VNET_HDR } else { 0 };
    open_tun_or_tap(name, ifindex, libc::IFF_TAP | vnet)
}

/// The same for a device that takes IP packets, with no Ethernet header.
pub fn open_tun(name: &str, ifindex: u32) -> Result<std::fs::File> {
    open_tun_or_tap(name, ifindex, libc::IFF_TUN)
}

fn open_tun_or_tap(name: &str, ifindex: u32, flags: i32) -> Result<std::fs::File> {
    use std::os::unix::fs::OpenOptionsExt;
    let mut open = std::fs::OpenOptions::new();
    open.read(true).write(true).custom_flags(libc::O_NONBLOCK);
    let file = open.open("/dev/net/tun").context("opening /dev/net/tun")?;
    let fd = file.as_raw_fd();
    let mut request = ifreq(name);
    request.ifr_ifru.ifru_flags = (flags | libc::IFF_NO_PI) as i16;
    // SAFETY: each argument points to a live value of the type that its request takes.
    unsafe {
        let returned = libc::ioctl(fd, libc::TUNSETIFINDEX, &ifindex);
        check_errno("TUNSETIFINDEX", returned)?;
        check_errno("TUNSETIFF", libc::ioctl(fd, libc::TUNSETIFF, &mut request))?;
    }
    Ok(file)
}

/// With any send buffer limit, `tun_can_build_skb` fails, and the driver allocates skbs the slow
/// way.
pub fn limit_tap_buffer(tap: &std::fs::File, is_limited: bool) -> Result<()> {
    let bytes = i32::MAX - i32::from(is_limited);
    // SAFETY: the argument points to a live value of the type that the request takes.
    let returned = unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETSNDBUF, &bytes) };
    check_errno("TUNSETSNDBUF", returned).map(drop)
}

/// An AF_PACKET socket on a device of the calling thread's namespace. With `protocol` 0 it
/// receives nothing, and so doesn't act as a sniffer.
pub fn packet_socket(ifindex: u32, protocol: u16) -> Result<OwnedFd> {
    let socket = raw_socket("socket(AF_PACKET)", libc::AF_PACKET)?;
    // SAFETY: all zeros is a valid sockaddr_ll.
    let mut address: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
    address.sll_family = libc::AF_PACKET as u16;
    address.sll_protocol = protocol.to_be();
    address.sll_ifindex = ifindex as i32;
    bind("bind(AF_PACKET)", &socket, &address)?;
    Ok(socket)
}

pub(super) fn raw_socket(call: &'static str, family: i32) -> Result<OwnedFd> {
    // SAFETY: the call takes no pointers.
    let fd = unsafe { libc::socket(family, libc::SOCK_RAW | libc::SOCK_CLOEXEC, 0) };
    new_fd(call, fd)
}

/// `address` is a `sockaddr_*` struct that nix can't construct.
pub(super) fn bind<A>(call: &'static str, socket: &OwnedFd, address: &A) -> Result<()> {
    let (address, size) = ((&raw const *address).cast(), size_of::<A>() as u32);
    // SAFETY: `address` is readable for `size` bytes.
    let returned = unsafe { libc::bind(socket.as_raw_fd(), address, size) };
    check_errno(call, returned).map(drop)
}

/// A UDP socket with `SO_REUSEADDR`, so that several can bind the same address and port.
pub fn shared_udp_socket(address: SocketAddr) -> Result<UdpSocket> {
    use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrStorage, bind, socket};
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::Inet,
        SocketAddr::V6(_) => AddressFamily::Inet6,
    };
    let socket = socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    super::set_option(&socket, libc::SOL_SOCKET, libc::SO_REUSEADDR, &1i32)?;
    bind(socket.as_raw_fd(), &SockaddrStorage::from(address)).context("binding a UDP socket")?;
    Ok(socket.into())
}

/// `SO_COOKIE`, which `bpf_get_socket_cookie` returns.
pub fn cookie(socket: impl AsFd) -> Result<u64> {
    super::get_option(socket, libc::SOL_SOCKET, libc::SO_COOKIE)
}

/// Makes `close` send a RST at once, discarding unsent data.
pub fn reset_on_close(socket: impl AsFd) -> Result<()> {
    let at_once = libc::linger {
        l_onoff: 1,
        l_linger: 0,
    };
    super::set_option(socket, libc::SOL_SOCKET, libc::SO_LINGER, &at_once)
}

/// A copy of each descriptor that a child of ours has open.
pub fn files_of_child(process: u32) -> Result<Vec<OwnedFd>> {
    // SAFETY: the call takes no pointers.
    let handle = unsafe { libc::syscall(libc::SYS_pidfd_open, process, 0) };
    let handle = new_fd("pidfd_open", handle)?;
    let copy = |entry: std::fs::DirEntry| {
        let number: i32 = entry.file_name().to_str()?.parse().ok()?;
        // SAFETY: the call takes no pointers.
        let copy = unsafe { libc::syscall(libc::SYS_pidfd_getfd, handle.as_raw_fd(), number, 0) };
        new_fd("pidfd_getfd", copy).ok()
    };
    let entries = std::fs::read_dir(format!("/proc/{process}/fd"))?;
    Ok(entries.flatten().filter_map(copy).collect())
}

/// Sends each buffer as a message on a connected socket, without blocking. Returns how many went.
pub fn send_batch(socket: impl AsFd, buffers: &[Vec<u8>]) -> nix::Result<usize> {
    let slices = Vec::from_iter(buffers.iter().map(|buffer| io::IoSlice::new(buffer)));
    let message = |slice: &io::IoSlice| {
        // SAFETY: all zeros is a valid mmsghdr.
        let mut message: libc::mmsghdr = unsafe { std::mem::zeroed() };
        message.msg_hdr.msg_iov = (&raw const *slice).cast_mut().cast();
        message.msg_hdr.msg_iovlen = 1;
        message
    };
    let mut messages: Vec<libc::mmsghdr> = slices.iter().map(message).collect();
    let fd = socket.as_fd().as_raw_fd();
    let count = messages.len() as u32;
    // SAFETY: an IoSlice is an iovec, and every slice outlives the call.
    let sent = unsafe { libc::sendmmsg(fd, messages.as_mut_ptr(), count, libc::MSG_DONTWAIT) };
    nix::Error::result(sent).map(|sent| sent as usize)
}
