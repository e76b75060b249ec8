//! A host in namespaces of its own, with a link to receive on and another to redirect to.
//!
//! ```text
//! sender -- wire (10.9.0.2)      out (ifindex 12) -- far
//! ```

use std::net::UdpSocket;
use std::os::fd::{AsRawFd, OwnedFd};

use etherparse::PacketBuilder;
use nix::mount::{MsFlags, mount};
use nix::sched::{self, CloneFlags, CpuSet};
use nix::sys::socket::{self, LinkAddr, MsgFlags, SockaddrLike};
use nix::unistd::Pid;

use super::PREPARED;
use crate::printed::{commands_after, unwrapped};
use crate::support::{Outcome, Scratch};

pub const FIREWALL: &str = "stages.o:first_stage_of_a_firewall_with_a_long_name";
pub const SENDER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const OWN_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
pub const BLOCKED: u16 = 9999;
pub const OPEN: u16 = 7777;
/// From a page up, AF_PACKET leaves only the Ethernet header linear.
pub const NON_LINEAR: usize = 8000;
pub const LOCAL_EXPERIMENTAL: u16 = 0x88b5;

const DEVICES: &str = "link add wire address 02:00:00:00:00:02 mtu 9000 index 10 type veth peer name sender mtu 9000 index 11
link add out mtu 9100 index 12 type veth peer name far address 02:00:00:00:00:04 mtu 9100 index 13
address add 10.9.0.2/24 dev wire
link set wire up
link set sender up
link set out up
link set far up
";

pub struct Host {
    pub scratch: Scratch,
    /// What `$DEV` is.
    pub device: &'static str,
}

impl Host {
    /// Moves the calling thread, and so the commands that it starts. On one CPU, the kernel is done
    /// with a frame when its send returns.
    pub fn new() -> Self {
        let scratch = Scratch::new();
        let prepared = PREPARED.display();
        sched::unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).unwrap();
        let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
        mount(None::<&str>, "/", None::<&str>, private, None::<&str>).unwrap();
        let mut cpus = CpuSet::new();
        cpus.set(sched::sched_getcpu().unwrap()).unwrap();
        sched::sched_setaffinity(Pid::from_raw(0), &cpus).unwrap();
        scratch.write("devices", DEVICES);
        scratch
            .sh(&format!(
                "set -e; mount -t bpf none /sys/fs/bpf; cp '{prepared}'/*.o .; \
                 echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6; ip -batch devices"
            ))
            .ok();
        Self {
            scratch,
            device: "wire",
        }
    }

    /// In bash, which stops at the first command that fails.
    pub fn paste(&self, commands: &str) -> Outcome {
        self.scratch.write("pasted", commands);
        let script = format!("DEV={} exec bash -e pasted", self.device);
        self.scratch.sh(&script)
    }

    /// Returns what was printed.
    #[track_caller]
    pub fn export(&self, arguments: &str) -> String {
        let export = format!("export {arguments} --output tc.o");
        self.scratch.hookbench(&export).ok()
    }

    /// As at a prompt, which goes on after a command that fails.
    pub fn paste_regardless(&self, commands: &str) -> Outcome {
        self.scratch.write("pasted", commands);
        let script = format!("DEV={} exec bash --norc -i < pasted", self.device);
        self.scratch.sh(&script)
    }

    /// `prelude` sets variables for the commands.
    pub fn attach_with(&self, prelude: &str, printed: &str) -> Outcome {
        self.paste(&format!(
            "{prelude}\n{}",
            commands_after("To attach it", printed)
        ))
    }

    pub fn undo_with(&self, prelude: &str, printed: &str) -> Outcome {
        self.paste(&format!(
            "{prelude}\n{}",
            commands_after("To undo", printed)
        ))
    }

    /// Exports and attaches it, and returns what was printed.
    #[track_caller]
    pub fn deploy(&self, arguments: &str) -> String {
        let printed = self.export(arguments);
        self.attach_with("", &printed).ok();
        printed
    }

    #[track_caller]
    pub fn attach_original(&self, program: &str) {
        let (object, function) = program.split_once(':').unwrap();
        self.sh(&format!(
            "ip link set dev $DEV xdpgeneric object {object} program {function}"
        ));
    }

    #[track_caller]
    pub fn detach_original(&self) {
        self.sh("ip link set dev $DEV xdpgeneric off");
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let script = format!("set -e; DEV={}; {script}", self.device);
        self.scratch.sh(&script).ok()
    }

    /// Requires `observe` to give `expected` under the original, and then under the export, which stays attached.
    #[track_caller]
    pub fn assert_both<T: PartialEq + std::fmt::Debug>(
        &self,
        program: &str,
        expected: T,
        observe: impl Fn() -> T,
    ) -> String {
        self.attach_original(program);
        assert_eq!(observe(), expected, "{program} under generic XDP");
        self.detach_original();
        let printed = self.deploy(program);
        assert_eq!(observe(), expected, "the export of {program}");
        printed
    }

    pub fn send(&self, frame: &[u8]) {
        let socket = packet_socket("sender", LOCAL_EXPERIMENTAL);
        socket::send(socket.as_raw_fd(), frame, MsgFlags::empty()).unwrap();
    }

    /// The payload that a socket on this port gets of the frame.
    pub fn delivered(&self, frame: &[u8], port: u16) -> Option<Vec<u8>> {
        receive_on(port, || self.send(frame))
    }

    /// Whether a datagram gets through to the blocked port, and to the open one.
    pub fn lets_through(&self, frame_bytes: usize) -> [bool; 2] {
        [BLOCKED, OPEN].map(|port| {
            self.delivered(&udp_frame(port, frame_bytes), port)
                .is_some()
        })
    }

    /// The first frame that this device sees, and its `skb->protocol`.
    pub fn seen_at(&self, device: &str, frame: &[u8]) -> Option<(Vec<u8>, u16)> {
        let socket = packet_socket(device, libc::ETH_P_ALL as u16);
        self.send(frame);
        let mut buffer = vec![0; 1 << 16];
        let (length, from) = socket::recvfrom::<LinkAddr>(socket.as_raw_fd(), &mut buffer).ok()?;
        Some((buffer[..length].to_vec(), u16::from_be(from?.protocol())))
    }
}

/// For the commands of `--hook tcx`, unless the kernel is too old for those.
pub fn tcx_prelude() -> Option<String> {
    let release = nix::sys::utsname::uname().unwrap();
    let has_tcx = !release.release().to_string_lossy().starts_with("6.1.");
    has_tcx.then(|| format!("PATH='{}/tcx':$PATH", PREPARED.display()))
}

/// Where the printed commands pin the export's programs.
pub fn folder_in(printed: &str) -> String {
    let words = unwrapped(&printed.replace("\\\n", ""));
    let after_file = words.split_once("loadall tc.o ").unwrap().1;
    after_file.split(' ').next().unwrap().into()
}

pub fn receive_on(port: u16, send: impl FnOnce()) -> Option<Vec<u8>> {
    let socket = UdpSocket::bind(("0.0.0.0", port)).unwrap();
    socket.set_nonblocking(true).unwrap();
    send();
    let mut buffer = vec![0; 1 << 16];
    let length = socket.recv(&mut buffer).ok()?;
    Some(buffer[..length].to_vec())
}

fn packet_socket(device: &str, protocol: u16) -> OwnedFd {
    let (family, kind) = (socket::AddressFamily::Packet, socket::SockType::Raw);
    let socket = socket::socket(family, kind, socket::SockFlag::SOCK_NONBLOCK, None).unwrap();
    let raw = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: protocol.to_be(),
        sll_ifindex: nix::net::if_::if_nametoindex(device).unwrap() as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: `raw` is a whole sockaddr_ll.
    let address = unsafe { LinkAddr::from_raw((&raw const raw).cast(), None) };
    socket::bind(socket.as_raw_fd(), &address.unwrap()).unwrap();
    socket
}

pub fn udp_frame(port: u16, frame_bytes: usize) -> Vec<u8> {
    let payload: Vec<u8> = (0..frame_bytes - 42).map(|index| index as u8).collect();
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(SENDER_MAC, OWN_MAC)
        .ipv4([10, 9, 0, 1], [10, 9, 0, 2], 64)
        .udp(5000, port)
        .write(&mut frame, &payload)
        .unwrap();
    frame
}

/// With another EtherType, and `header` between that and the rest.
pub fn wrapped(frame: &[u8], ether_type: u16, header: &[u8]) -> Vec<u8> {
    [
        &frame[..12],
        &ether_type.to_be_bytes(),
        header,
        &frame[14..],
    ]
    .concat()
}

pub fn outer_ipv4(protocol: u8, payload_bytes: usize) -> Vec<u8> {
    let (from, to) = ([10, 8, 0, 1], [10, 8, 0, 2]);
    let mut header =
        etherparse::Ipv4Header::new(payload_bytes as u16, 64, protocol.into(), from, to).unwrap();
    header.header_checksum = header.calc_header_checksum();
    header.to_bytes().to_vec()
}
