//! A host in namespaces of its own, with a link to receive on and another to redirect to.
//!
//! ```text
//! sender -- wire (10.9.0.2)      out (ifindex 12) -- far
//! ```

use std::net::UdpSocket;
use std::os::fd::{AsRawFd, OwnedFd};

use etherparse::PacketBuilder;
use nix::sched::{self, CloneFlags, CpuSet};
use nix::sys::socket::{self, LinkAddr, MsgFlags, SockaddrLike};
use nix::unistd::Pid;

use super::PREPARED;
use crate::support::{Outcome, Scratch, private_mounts};

pub const FIREWALL: &str = "stages.o:first_stage_of_a_firewall_with_a_long_name";
pub const SENDER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const OWN_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
pub const NONE: [bool; 2] = [false; 2];
pub const ALL: [bool; 2] = [true; 2];
pub const ONLY_OPEN: [bool; 2] = [false, true];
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
        sched::unshare(CloneFlags::CLONE_NEWNET).unwrap();
        private_mounts();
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

    /// Writes `tc.o`, and returns what was printed.
    #[track_caller]
    pub fn export(&self, arguments: &str) -> String {
        let export = format!("export {arguments} --output tc.o");
        self.scratch.hookbench(&export).ok()
    }

    pub fn attach(&self, options: &str) -> Outcome {
        let attach = format!("attach tc.o --dev {} {options}", self.device);
        self.scratch.hookbench(&attach)
    }

    #[track_caller]
    pub fn detach(&self) {
        self.sh("hookbench detach tc.o --dev $DEV");
    }

    /// Exports and attaches it.
    #[track_caller]
    pub fn deploy(&self, arguments: &str) {
        self.export(arguments);
        self.attach("").ok();
    }

    /// Those of the export that is attached.
    pub fn globals<const N: usize>(&self, names: [&str; N]) -> [u64; N] {
        self.globals_in("/sys/fs/bpf/hookbench/*/maps/_bss", names)
    }

    pub fn globals_in<const N: usize>(&self, pin: &str, names: [&str; N]) -> [u64; N] {
        let dump = self.sh(&format!("bpftool map dump pinned {pin}"));
        names.map(|name| {
            let rest = dump.split_once(&format!("\"{name}\": ")).unwrap().1;
            rest.split_whitespace().next().unwrap().parse().unwrap()
        })
    }

    /// All that `attach` may change.
    pub fn state(&self) -> String {
        self.sh(
            "tc qdisc show dev $DEV; tc filter show dev $DEV ingress; ethtool -k $DEV; ip -d link show $DEV; \
             ls -iR /sys/fs/bpf",
        ) + &format!("{:?}", tcx_programs(self.device))
    }

    /// Loads other people's programs, and pins them in `/sys/fs/bpf/theirs`.
    pub fn load_neighbours(&self) {
        self.sh(
            "bpftool prog loadall neighbours.o /sys/fs/bpf/theirs pinmaps /sys/fs/bpf/theirs/maps",
        );
    }

    /// xdp-filter then drops UDP to this port.
    pub fn load_xdp_filter(&self, port: u16) {
        self.sh(&format!(
            "export LIBXDP_OBJECT_PATH=$PWD; filter='{}/xdp-filter'; \
             $filter load --mode skb --features udp $DEV; $filter port {port}",
            PREPARED.display()
        ));
    }

    /// From now on, what gets past the program comes out at `far` as it would on a wire.
    pub fn forward_what_passes(&self) {
        self.load_neighbours();
        self.sh(
            "ethtool -K out tso off gso off; tc qdisc add dev $DEV clsact; \
             tc filter add dev $DEV ingress pref 9 bpf da pinned /sys/fs/bpf/theirs/forward_all",
        );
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

    /// Requires `observe` to give `expected` under the original, and then under the export.
    #[track_caller]
    pub fn assert_both<T: PartialEq + std::fmt::Debug>(
        &self,
        program: &str,
        expected: T,
        observe: impl Fn() -> T,
    ) {
        self.attach_original(program);
        assert_eq!(observe(), expected, "{program} under generic XDP");
        self.detach_original();
        self.deploy(program);
        assert_eq!(observe(), expected, "the export of {program}");
        self.detach();
    }

    pub fn send(&self, frame: &[u8]) {
        self.send_all([frame]);
    }

    pub fn send_all(&self, frames: impl IntoIterator<Item = impl AsRef<[u8]>>) {
        send_from("sender", frames);
    }

    /// Moves `sender` to the namespace `client`, and returns a socket of 10.9.0.1 there.
    pub fn move_sender_away(&self) -> UdpSocket {
        self.sh(
            "mount -t tmpfs none /run; ip netns add client; ip link set sender netns client; \
             ip netns exec client sh -c 'echo 1 > /proc/sys/net/ipv6/conf/sender/disable_ipv6'; \
             ip -n client link set sender up; ip -n client address add 10.9.0.1/24 dev sender; \
             ip -n client neighbour add 10.9.0.2 lladdr 02:00:00:00:00:02 dev sender",
        );
        in_namespace("client", || UdpSocket::bind("10.9.0.1:0").unwrap())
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

/// Closing a socket waits for RCU, which is longer than GRO waits for the next frame.
pub fn send_from(device: &str, frames: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    let socket = packet_socket(device, LOCAL_EXPERIMENTAL);
    for frame in frames {
        socket::send(socket.as_raw_fd(), frame.as_ref(), MsgFlags::empty()).unwrap();
    }
}

/// `None` before Linux 6.6.
pub fn tcx_programs(device: &str) -> Option<Vec<u32>> {
    let mut ids = vec![0; 64];
    let mut options = libbpf_sys::bpf_prog_query_opts {
        sz: size_of::<libbpf_sys::bpf_prog_query_opts>() as _,
        prog_ids: ids.as_mut_ptr(),
        ..Default::default()
    };
    options.__bindgen_anon_1.count = ids.len() as u32;
    let ifindex = nix::net::if_::if_nametoindex(device).unwrap() as i32;
    // SAFETY: `ids` has room for `count` entries, and both members of the union are u32.
    unsafe {
        let returned =
            libbpf_sys::bpf_prog_query_opts(ifindex, libbpf_sys::BPF_TCX_INGRESS, &mut options);
        ids.truncate(options.__bindgen_anon_1.count as usize);
        (returned == 0).then_some(ids)
    }
}

/// Dynptrs for packets and `bpf_cast_to_kern_ctx` came before TCX did.
pub fn is_newer_than_6_1() -> bool {
    tcx_programs("lo").is_some()
}

/// The frames that arrive at this device meanwhile, each with its VLAN tags as on a wire.
pub fn arriving_at(device: &str, send: impl FnOnce()) -> Vec<Vec<u8>> {
    let socket = packet_socket(device, libc::ETH_P_ALL as u16);
    for option in [libc::PACKET_AUXDATA, libc::PACKET_IGNORE_OUTGOING] {
        // SAFETY: the value is an int.
        let set = unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::SOL_PACKET,
                option,
                (&1 as *const i32).cast(),
                4,
            )
        };
        assert_eq!(set, 0);
    }
    send();
    let receive = || {
        let (mut frame, mut about) = (vec![0; 1 << 16], nix::cmsg_space!(libc::tpacket_auxdata));
        let mut parts = [std::io::IoSliceMut::new(&mut frame)];
        let message = socket::recvmsg::<()>(
            socket.as_raw_fd(),
            &mut parts,
            Some(&mut about),
            MsgFlags::empty(),
        )
        .ok()?;
        let Some(socket::ControlMessageOwned::Unknown(about)) = message.cmsgs().unwrap().next()
        else {
            panic!("there is no auxdata");
        };
        // SAFETY: the kernel has written a whole tpacket_auxdata.
        let about = unsafe {
            about
                .data_bytes
                .as_ptr()
                .cast::<libc::tpacket_auxdata>()
                .read_unaligned()
        };
        frame.truncate(about.tp_len as usize);
        let is_tagged = about.tp_status & libc::TP_STATUS_VLAN_VALID != 0;
        Some(if is_tagged {
            tagged(&frame, about.tp_vlan_tpid, about.tp_vlan_tci)
        } else {
            frame
        })
    };
    std::iter::from_fn(receive).collect()
}

/// With a new outer tag.
pub fn tagged(frame: &[u8], protocol: u16, tag: u16) -> Vec<u8> {
    [
        &frame[..12],
        &protocol.to_be_bytes(),
        &tag.to_be_bytes(),
        &frame[12..],
    ]
    .concat()
}

/// Named `tun`, with the index 20.
pub fn open_tun() -> std::fs::File {
    use std::os::unix::fs::OpenOptionsExt;
    let mut options = std::fs::File::options();
    let tun = options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")
        .unwrap();
    // SAFETY: an ifreq of zeros is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..3].copy_from_slice(&b"tun".map(|letter| letter as _));
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as i16;
    // SAFETY: the index and the request are live and whole.
    unsafe {
        assert_eq!(libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFINDEX, &20), 0);
        assert_eq!(libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &request), 0);
    }
    tun
}

pub fn in_namespace<T: Send>(name: &str, work: impl FnOnce() -> T + Send) -> T {
    let netns = std::fs::File::open(format!("/run/netns/{name}")).unwrap();
    let enter = || {
        sched::setns(netns, CloneFlags::CLONE_NEWNET).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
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
