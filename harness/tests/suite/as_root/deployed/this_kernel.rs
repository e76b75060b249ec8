//! The tests that don't depend on the kernel's version, and so run in no guest.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use aya::programs::tc::TcAttachOptions;
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType};
use libbpf_rs::{ObjectBuilder, ProgramInput};
use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};
use test_tag::tag;

use super::host::*;
use crate::printed::commands;

#[tag(root, serial)]
#[test]
fn aya_loads_and_attaches_an_export() {
    let host = Host::new();
    let attach = |function: &str| {
        let mut loader = aya::EbpfLoader::new();
        let loader = loader.default_map_pin_directory("/sys/fs/bpf");
        let mut object = loader.load_file(host.scratch.path("tc.o")).unwrap();
        for (_, program) in object.programs_mut() {
            <&mut SchedClassifier>::try_from(program)
                .unwrap()
                .load()
                .unwrap();
        }
        let entry: &mut SchedClassifier = object.program_mut(function).unwrap().try_into().unwrap();
        let first = TcAttachOptions::TcxOrder(LinkOrder::first());
        entry
            .attach_with_options("wire", TcAttachType::Ingress, first)
            .unwrap();
        object
    };
    host.export("deployed.o:unwrap_and_block_port --hook tcx");
    let attached = attach("unwrap_and_block_port");
    let through = [BLOCKED, OPEN].map(|port| {
        let frame = wrapped(&udp_frame(port, NON_LINEAR), LOCAL_EXPERIMENTAL, &[1; 100]);
        host.delivered(&frame, port).is_some()
    });
    assert_eq!(through, [false, true]);
    drop(attached);

    host.export(&format!("{FIREWALL} --hook tcx"));
    let mut object = attach(FIREWALL.split_once(':').unwrap().1);
    let stage = object.program("second_stage").unwrap().fd().unwrap();
    let stage = stage.try_clone().unwrap();
    let stages = object.map_mut("stages").unwrap();
    let mut stages = aya::maps::ProgramArray::try_from(stages).unwrap();
    stages.set(0, &stage, 0).unwrap();
    assert_eq!(host.lets_through(100), [true; 2]);
    host.sh("bpftool map update pinned /sys/fs/bpf/is_closed key 0 0 0 0 value 1 0 0 0");
    assert_eq!(host.lets_through(100), [false; 2]);
}

#[tag(root, serial)]
#[test]
fn tc_still_loads_an_export_by_its_section() {
    let host = Host::new();
    host.export("deployed.o:block_port");
    host.sh("tc qdisc add dev $DEV clsact; tc filter add dev $DEV ingress bpf da object-file tc.o section tc");
    assert_eq!(host.lets_through(NON_LINEAR), [false, true]);
}

/// The sender and the far end each get a namespace, and a link of their own for the way back.
const TUNNEL: &str = "mount -t tmpfs none /run
    ip netns add client; ip netns add server
    ip link set sender netns client; ip link set far netns server
    ip link add back netns client type veth peer name back netns server
    ip link set wire mtu 1500; ethtool -K wire gro on
    ip -n client link set sender mtu 1500 up; ip netns exec client ethtool -K sender tso off
    ip -n client address add 10.7.0.1/24 dev sender
    ip -n client neighbour add 10.7.0.2 lladdr 02:00:00:00:00:02 dev sender
    ip -n client link set back address 02:00:00:00:00:05 up
    ip -n server link set far up; ip -n server address add 10.9.0.2/24 dev far
    ip -n server link add tunnel address 02:00:00:00:00:02 up type vxlan id 42 dstport 4789 local 10.9.0.2
    ip -n server address add 10.7.0.2/32 dev tunnel
    ip -n server link set back up; ip -n server route add 10.7.0.1 dev back
    ip -n server neighbour add 10.7.0.1 lladdr 02:00:00:00:00:05 dev back
    ethtool -K out tso off gso off; ip link set out mtu 1600; ip -n server link set far mtu 1600";

/// Sends a megabyte, and returns how many segments the client had to send again.
fn retransmissions(host: &Host) -> u64 {
    const DEADLINE: Duration = Duration::from_secs(10);
    let count = || {
        let line = host.sh("ip netns exec client nstat -asz TcpRetransSegs");
        line.split_whitespace()
            .nth(2)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    let before = count();
    let listener = in_namespace("server", || TcpListener::bind("10.7.0.2:0").unwrap());
    let address = listener.local_addr().unwrap();
    let mut client =
        in_namespace("client", || TcpStream::connect_timeout(&address, DEADLINE)).unwrap();
    let (mut server, _) = listener.accept().unwrap();
    server.set_read_timeout(Some(DEADLINE)).unwrap();
    for turn in 0..64 {
        let (sent, mut received) = ([turn; 16_384], [0; 16_384]);
        client.write_all(&sent).unwrap();
        server.read_exact(&mut received).unwrap();
        assert_eq!(sent, received);
    }
    count() - before
}

#[tag(root, serial)]
#[test]
fn tcp_gets_through_a_vxlan_encapsulator_on_a_device_that_had_gro_on() {
    let host = Host::new();
    host.sh(TUNNEL);
    // A tail loss probe may be sent on a busy machine. A tunnel that loses merged skbs costs hundreds.
    host.assert_both("deployed.o:vxlan", true, || retransmissions(&host) < 20);
    assert!(
        host.sh("ethtool -k wire")
            .contains("generic-receive-offload: on")
    );
}

#[tag(root, serial)]
#[test]
fn a_hardware_checksum_is_still_right_after_decapsulation() {
    let host = Host::new();
    host.export("deployed.o:unwrap_ipip");
    let frame = wrapped(&udp_frame(OPEN, 100), 0x0800, &outer_ipv4(4, 86));
    // The kernel then fails the run if skb->csum isn't the sum of what is left.
    let input = ProgramInput {
        data_in: Some(&frame),
        flags: libbpf_sys::BPF_F_TEST_SKB_CHECKSUM_COMPLETE,
        ..ProgramInput::default()
    };
    let object = ObjectBuilder::default().open_file(host.scratch.path("tc.o"));
    let object = object.unwrap().load().unwrap();
    let output = object.progs_mut().next().unwrap().test_run(input).unwrap();
    assert_eq!(output.return_value as i32, -1);
}

#[tag(root, serial)]
#[test]
fn an_skb_that_the_sender_merged_grows_and_keeps_its_protocol() {
    let host = Host::new();
    host.load_neighbours();
    host.sh("ip address add 10.7.0.1/24 dev sender");
    host.sh("ip neighbour add 10.7.0.2 lladdr 02:00:00:00:00:02 dev sender");
    let socket = UdpSocket::bind("10.7.0.1:0").unwrap();
    setsockopt(&socket, UdpGsoSegment, &1000).unwrap();
    for function in ["wrap_twice", "wrap_like_ipv6"] {
        host.deploy(&format!("deployed.o:{function}"));
        // As it is under --force, or in `run`.
        host.sh("ethtool -K sender tx-udp-segmentation on");
        // This counts what the export has passed as IPv4.
        host.sh("tc filter add dev $DEV ingress pref 2 protocol ip bpf da pinned /sys/fs/bpf/theirs/count_and_drop");
        socket.send_to(&[0; 3000], "10.7.0.2:9").unwrap();
        let counted = host.sh("bpftool map lookup pinned /sys/fs/bpf/theirs/maps/seen key 0 0 0 0");
        assert!(counted.contains("\"value\": 1"), "{function}: {counted}");
        host.detach();
        host.sh("tc qdisc del dev $DEV clsact; bpftool map update pinned /sys/fs/bpf/theirs/maps/seen key 0 0 0 0 value 0 0 0 0");
    }
}

#[tag(root, serial)]
#[test]
fn a_name_is_never_run_when_the_commands_are_pasted() {
    let host = Host::new();
    let trap = format!("{}';touch x;'", "a".repeat(61));
    let source = format!(
        "__attribute__((section(\"xdp\"))) int named(void *ctx) __asm__(\"{trap}\");\n\
         int named(void *ctx) {{ return 1; }}"
    );
    host.scratch.write("named.c", source);
    host.scratch.compile_file("named.c".as_ref(), "", "named.o");
    for file in [&format!("{trap}.o"), "{a,b}.o", "café.o", "-n.o"] {
        std::fs::copy(
            host.scratch.path("named.o"),
            host.scratch.path(&format!("in {file}")),
        )
        .unwrap();
        host.scratch.write("name", file);
        let printed = host.sh("hookbench export \"in $(cat name)\" --output=\"$(cat name)\"");
        let paste = |command: &str| {
            host.scratch
                .write("pasted", format!("sudo() {{ \"$@\"; }}\n{command}"));
            host.sh("export DEV; bash pasted")
        };
        let [attach, detach, check] = commands(&printed)[..] else {
            panic!("{printed}");
        };
        paste(attach);
        assert_eq!(host.lets_through(100), NONE, "{file}");
        paste(detach);
        assert_eq!(host.lets_through(100), ALL, "{file}");
        assert!(paste(check).contains("agree"));
        assert!(!host.scratch.path("x").exists(), "{file}");
    }
}
