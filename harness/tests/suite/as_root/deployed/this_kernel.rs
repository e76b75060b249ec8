//! What doesn't depend on the kernel's release.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use aya::programs::tc::TcAttachOptions;
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType};
use libbpf_rs::{ObjectBuilder, ProgramInput};
use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};

use super::host::*;
use crate::printed::{commands, commands_after, unwrapped};
use crate::support::provided;

const NEIGHBOURS: &str =
    "bpftool prog loadall neighbours.o /sys/fs/bpf/theirs pinmaps /sys/fs/bpf/theirs/maps";

#[test]
fn a_passed_packet_goes_on_to_the_filters_behind_and_the_export_is_first() {
    let host = Host::new();
    host.sh(NEIGHBOURS);
    for (qdisc, preference) in [("clsact", ""), ("clsact", "pref 1"), ("ingress", "pref 1")] {
        for (theirs, ours, expected) in [
            ("drop_all", "pass_all", [false, false]),
            ("accept_all", "block_port", [false, true]),
        ] {
            host.sh(&format!(
                "tc qdisc add dev $DEV {qdisc}; \
                 tc filter add dev $DEV ingress {preference} bpf da pinned /sys/fs/bpf/theirs/{theirs}"
            ));
            let before = host.sh("tc filter show dev $DEV ingress");
            let printed = host.deploy(&format!("deployed.o:{ours}"));
            assert_eq!(
                host.lets_through(100),
                expected,
                "{qdisc} {preference} {ours}"
            );
            host.undo_with("", &printed).ok();
            assert_eq!(host.sh("tc filter show dev $DEV ingress"), before);
            host.sh(&format!("tc qdisc del dev $DEV {qdisc}"));
        }
    }
}

#[test]
fn at_tcx_it_is_first_or_not_attached_and_no_other_program_is_detached() {
    let host = Host::new();
    let old = tcx_prelude().unwrap();
    let new = format!("PATH='{}':$PATH", provided("bpftool/prepending").display());
    host.sh(&format!(
        "{old}; {NEIGHBOURS}; bpftool net attach tcx_ingress pinned /sys/fs/bpf/theirs/accept_all dev $DEV"
    ));
    let printed = host.export("deployed.o:block_port --hook tcx");
    host.attach_with(&old, &printed)
        .expect(256 - libc::EINVAL, &["prepend"]);
    let undo = commands_after("To undo", &printed);
    host.paste_regardless(&format!("{old}\n{undo}"))
        .expect(0, &["It is not attached"]);
    host.attach_with(&new, &printed).ok();
    assert_eq!(host.lets_through(100), [false, true]);
    host.undo_with(&new, &printed).expect(1, &["or not last"]);
    assert!(
        host.sh(&format!("{new}; bpftool net show dev $DEV"))
            .contains("accept_all")
    );
}

#[test]
fn a_map_that_ip_has_pinned_is_taken_over_and_the_suggested_check_runs_the_stage() {
    let host = Host::new();
    host.attach_original(FIREWALL);
    host.detach_original();
    host.sh(
        "bpftool map update pinned /sys/fs/bpf/xdp/globals/is_closed key 0 0 0 0 value 1 0 0 0",
    );
    let printed = host.deploy(FIREWALL);
    assert_eq!(host.lets_through(100), [false; 2]);
    let check = commands_after("To compare it", &printed);
    let closed = format!("sudo() {{ \"$@\" --map 'is_closed[0]=1'; }}\n{check}");
    host.paste(&closed).expect(0, &["result: agree", "drop 20"]);
}

#[test]
fn a_slot_that_only_the_user_can_fill_stops_the_commands_short_of_attaching() {
    let host = Host::new();
    let printed = host.export("chains.o:count_down");
    assert!(unwrapped(&printed).contains("Left to do: the source doesn't say what goes in next"));
    let attach = commands_after("To attach it", &printed);
    for slot in ["", "INDEX=0 STAGE=/sys/fs/bpf/none"] {
        assert_ne!(
            host.paste_regardless(&format!("{slot}\n{attach}")).code,
            Some(0)
        );
        assert_eq!(host.sh("tc filter show dev $DEV ingress"), "");
    }
}

/// What is pinned, apart from what bpffs and `ip` make for themselves.
fn pins(host: &Host) -> String {
    host.sh("cd /sys/fs/bpf; find . -type f ! -name '*.debug' | sort")
}

#[test]
fn undoing_one_device_or_one_version_leaves_the_other_at_work() {
    let host = Host::new();
    let deploy = |arguments: &str| {
        let printed = host.export(&format!("chains.o:through_subprogram {arguments}"));
        let slot = format!("INDEX=1 STAGE={}/to_port", folder_in(&printed));
        let attach = format!("{slot}\n{}", commands_after("To attach it", &printed));
        host.paste(&attach).ok();
        (attach, commands_after("To undo", &printed))
    };
    let (attach, undo) = deploy("");
    host.paste_regardless(&format!("DEV=out\n{attach}")).ok();
    for device in ["out", "''"] {
        host.paste_regardless(&format!("DEV={device}\n{undo}"))
            .expect(1, &["It is still attached."]);
        assert_eq!(host.lets_through(100), [false; 2]);
    }

    let (_, undo_newer) = deploy("--pull");
    host.paste(&undo).ok();
    assert_eq!(host.lets_through(100), [false; 2]);
    host.paste(&undo_newer).ok();
    assert_eq!(host.lets_through(100), [true; 2]);
}

#[test]
fn the_undo_leaves_no_pin_that_would_mislead_a_later_load() {
    let host = Host::new();
    for (program, slot) in [(FIREWALL, ""), ("chains.o:count_down", "count_down")] {
        host.attach_original(program);
        host.detach_original();
        let before = pins(&host);
        let printed = host.export(program);
        let slot = format!("INDEX=0 STAGE={}/{slot}", folder_in(&printed));
        host.attach_with(&slot, &printed).ok();
        host.undo_with("", &printed).ok();
        assert_eq!(pins(&host), before, "{program}");
    }
    // Which of two maps is meant, only the user knows.
    host.sh(
        "bpftool map create /sys/fs/bpf/is_closed type array key 4 value 4 entries 1 name other",
    );
    host.attach_with("", &host.export(FIREWALL))
        .expect(255, &["File exists"]);
}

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

fn in_namespace<T: Send>(name: &str, work: impl FnOnce() -> T + Send) -> T {
    let netns = std::fs::File::open(format!("/run/netns/{name}")).unwrap();
    let enter = || {
        nix::sched::setns(netns, nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
}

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

#[test]
fn tcp_gets_through_a_vxlan_encapsulator_on_a_device_that_had_gro_on() {
    let host = Host::new();
    host.sh(TUNNEL);
    // A tail loss probe may be sent on a busy machine. A tunnel that loses merged skbs costs hundreds.
    let printed = host.assert_both("deployed.o:vxlan", true, || retransmissions(&host) < 20);
    host.undo_with("", &printed).ok();
    host.paste(&commands_after("GRO on again", &printed)).ok();
    assert!(
        host.sh("ethtool -k wire")
            .contains("generic-receive-offload: on")
    );
}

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

#[test]
fn an_skb_that_the_sender_merged_grows_and_keeps_its_protocol() {
    let host = Host::new();
    host.sh(NEIGHBOURS);
    host.sh("ip address add 10.7.0.1/24 dev sender");
    host.sh("ip neighbour add 10.7.0.2 lladdr 02:00:00:00:00:02 dev sender");
    let socket = UdpSocket::bind("10.7.0.1:0").unwrap();
    setsockopt(&socket, UdpGsoSegment, &1000).unwrap();
    for function in ["wrap_twice", "wrap_like_ipv6"] {
        host.deploy(&format!("deployed.o:{function}"));
        // This counts what the export has passed as IPv4.
        host.sh("tc filter add dev $DEV ingress pref 2 protocol ip bpf da pinned /sys/fs/bpf/theirs/count_and_drop");
        socket.send_to(&[0; 3000], "10.7.0.2:9").unwrap();
        let counted = host.sh("bpftool map lookup pinned /sys/fs/bpf/theirs/maps/seen key 0 0 0 0");
        assert!(counted.contains("\"value\": 1"), "{function}: {counted}");
        host.sh("tc qdisc del dev $DEV clsact; bpftool map update pinned /sys/fs/bpf/theirs/maps/seen key 0 0 0 0 value 0 0 0 0");
    }
}

#[test]
fn what_the_caveats_say_of_redirects_is_so() {
    let host = Host::new();
    host.sh(NEIGHBOURS);
    let frame = udp_frame(OPEN, 2000);
    let observe = || host.seen_at("far", &frame).is_some();
    let assert_differs = |caveat: &str| {
        host.attach_original("deployed.o:forward");
        assert!(!observe(), "{caveat}");
        host.detach_original();
        let printed = host.deploy("deployed.o:forward");
        assert!(
            observe() && unwrapped(&printed).contains(caveat),
            "{caveat}"
        );
        host.undo_with("", &printed).ok();
    };
    host.sh("ip link set out mtu 1500");
    assert_differs("over the target's MTU");
    host.sh("ip link set out mtu 9000; ip link set far xdpgeneric pinned /sys/fs/bpf/theirs/drop_at_xdp");
    assert_differs("skips a generic XDP program on the peer");
}

#[test]
fn a_devmap_takes_a_device_and_as_is_said_no_program() {
    use libbpf_rs::{MapCore, MapFlags, MapHandle, Program};
    use std::os::fd::AsRawFd;

    let host = Host::new();
    host.sh(NEIGHBOURS);
    host.sh("bpftool prog loadall chains.o /sys/fs/bpf/original");
    let program = Program::fd_from_pinned_path("/sys/fs/bpf/theirs/in_devmap").unwrap();
    let point_at_second_link = |program_fd: i32| {
        let ports = MapHandle::from_pinned_path("/sys/fs/bpf/ports").unwrap();
        let entry = [12, program_fd].map(i32::to_ne_bytes).concat();
        ports.update(&[0; 4], &entry, MapFlags::ANY)
    };
    point_at_second_link(program.as_raw_fd()).unwrap();
    let printed = host.deploy("chains.o:to_port");
    assert!(unwrapped(&printed).contains("takes no entry that has a program"));
    point_at_second_link(program.as_raw_fd()).unwrap_err();
    point_at_second_link(0).unwrap();
    assert!(host.seen_at("far", &udp_frame(OPEN, 100)).is_some());
}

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
        host.attach_with("", &printed).ok();
        assert_eq!(host.lets_through(100), [false; 2], "{file}");
        host.undo_with("", &printed).ok();
        let check = commands(&printed).pop().unwrap();
        host.paste(&format!("sudo() {{ \"$@\"; }}\n{check}"))
            .expect(0, &["result: agree"]);
        assert!(!host.scratch.path("x").exists(), "{file}");
    }
}
