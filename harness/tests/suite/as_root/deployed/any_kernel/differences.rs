//! For each way in which the hooks differ, the frames on a link under the original and under its export.

use std::io::Read;

use test_tag::tag;

use super::super::host::*;

const DOT1Q: u16 = 0x8100;
const DOT1AD: u16 = 0x88a8;

fn program(function: &str) -> String {
    format!("differences.o:{function}")
}

/// Requires each frame to come out at `device` as the one beside it, or not at all.
#[track_caller]
fn assert_fates(host: &Host, function: &str, device: &str, fates: &[(&Vec<u8>, Option<&Vec<u8>>)]) {
    let expected = fates.iter().map(|(_, out)| Vec::from_iter(out.cloned()));
    host.assert_both(&program(function), expected.collect::<Vec<_>>(), || {
        let fate = |(frame, _): &(&Vec<u8>, _)| arriving_at(device, || host.send(frame));
        fates.iter().map(fate).collect()
    });
}

#[tag(root, serial)]
#[test]
fn a_vlan_filter_judges_the_outer_tag_and_what_it_passes_keeps_its_tags() {
    let host = Host::new();
    host.forward_what_passes();
    let plain = udp_frame(OPEN, 100);
    let [blocked, open] = [100, 0xf065].map(|tag| tagged(&plain, DOT1Q, tag));
    let blocked_outside = tagged(&open, DOT1Q, 100);
    let blocked_inside = tagged(&blocked, DOT1Q, 200);
    let of_provider = tagged(&blocked, DOT1AD, 100);
    let long = tagged(&udp_frame(OPEN, NON_LINEAR), DOT1Q, 100);
    let fates = [
        (&plain, Some(&plain)),
        (&blocked, None),
        (&open, Some(&open)),
        (&blocked_outside, None),
        (&blocked_inside, Some(&blocked_inside)),
        (&of_provider, Some(&of_provider)),
        (&long, None),
    ];
    assert_fates(&host, "drop_vlan_100", "far", &fates);

    // With a third-party loader, which tells the object nothing about the device.
    host.sh("tc filter add dev $DEV ingress pref 1 bpf da object-file tc.o section tc");
    assert!(arriving_at("far", || host.send(&blocked)).is_empty());
}

#[tag(root, serial)]
#[test]
fn a_frame_whose_tag_is_popped_is_delivered() {
    let host = Host::new();
    let frame = tagged(&udp_frame(OPEN, 43), DOT1Q, 100);
    host.assert_both(&program("pop_vlan"), Some(vec![0]), || {
        host.delivered(&frame, OPEN)
    });
}

#[tag(root, serial)]
#[test]
fn edited_tags_are_passed_on_as_the_program_left_them() {
    let host = Host::new();
    host.forward_what_passes();
    let plain = udp_frame(OPEN, 100);
    let one = tagged(&plain, DOT1Q, 100);
    let two = tagged(&one, DOT1Q, 7);
    for (function, from, to) in [
        ("pop_vlan", [&one, &two], [plain.clone(), one.clone()]),
        (
            "renumber_vlan",
            [&one, &two],
            [&plain, &one].map(|inner| tagged(inner, DOT1Q, 200)),
        ),
        (
            "retype_vlan",
            [&one, &two],
            [tagged(&plain, DOT1AD, 100), tagged(&one, DOT1AD, 7)],
        ),
        (
            "push_vlan",
            [&plain, &two],
            [&plain, &two].map(|inner| tagged(inner, DOT1Q, 300)),
        ),
    ] {
        let fates = [(from[0], Some(&to[0])), (from[1], Some(&to[1]))];
        assert_fates(&host, function, "far", &fates);
    }
}

#[tag(root, serial)]
#[test]
fn a_tagged_frame_is_bounced_only_if_the_original_bounces_it_and_with_its_tags() {
    let host = Host::new();
    // The stack would answer what is passed.
    host.sh("ip address flush dev wire");
    let plain = udp_frame(OPEN, 100);
    let one = tagged(&plain, DOT1Q, 100);
    assert_fates(
        &host,
        "bounce_ipv4",
        "sender",
        &[(&plain, Some(&plain)), (&one, None)],
    );
    assert_fates(
        &host,
        "bounce_tagged",
        "sender",
        &[(&plain, None), (&one, Some(&one))],
    );
    let pushed = [&plain, &one].map(|inner| tagged(inner, DOT1Q, 300));
    let fates = [(&plain, Some(&pushed[0])), (&one, Some(&pushed[1]))];
    assert_fates(&host, "push_vlan_and_bounce", "sender", &fates);
}

fn in_ipip(payload_bytes: usize) -> Vec<u8> {
    let inner = udp_frame(OPEN, 42 + payload_bytes);
    wrapped(&inner, 0x0800, &outer_ipv4(4, inner.len() - 14))
}

#[tag(root, serial)]
#[test]
fn bytes_that_are_removed_from_the_head_come_back() {
    let host = Host::new();
    let frames = [0, 5, 100, NON_LINEAR].map(in_ipip);
    let intact: Vec<_> = frames.iter().map(|frame| (frame, Some(frame))).collect();
    assert_fates(&host, "forth_and_back", "sender", &intact);
    host.assert_both(
        &program("unwrap_in_two_steps"),
        [0, 5, 100, NON_LINEAR].map(Some),
        || {
            frames
                .each_ref()
                .map(|frame| Some(host.delivered(frame, OPEN)?.len()))
        },
    );
    let long = udp_frame(OPEN, NON_LINEAR);
    host.assert_both(
        &program("far_forth_and_back"),
        Some(long[42..].to_vec()),
        || host.delivered(&long, OPEN),
    );
}

/// Such a datagram has a partial checksum, and its transport header offset set.
#[tag(root, serial)]
#[test]
fn a_datagram_from_a_socket_can_be_resized_through_its_headers() {
    let host = Host::new();
    let socket = host.move_sender_away();
    let send = || assert_eq!(socket.send_to(&[7; 50], ("10.9.0.2", OPEN)).unwrap(), 50);
    host.assert_both(&program("far_forth_and_back"), Some(vec![7; 50]), || {
        receive_on(OPEN, send)
    });
    host.assert_both(&program("bounce_twenty_bytes"), vec![(20, 0x45)], || {
        let bounced = in_namespace("client", || arriving_at("sender", send));
        bounced
            .iter()
            .map(|frame| (frame.len(), frame[14]))
            .collect()
    });
}

#[tag(root, serial)]
#[test]
fn a_frame_that_is_readdressed_to_the_device_is_delivered() {
    let host = Host::new();
    let [for_gateway, for_another] = [0x99, 0x77].map(|last| {
        let mut frame = udp_frame(OPEN, 43);
        frame[5] = last;
        frame
    });
    let priority_tagged = tagged(&for_gateway, DOT1Q, 0x2000);
    host.assert_both(&program("take_gateway_mac"), [true, true, false], || {
        [&for_gateway, &priority_tagged, &for_another]
            .map(|frame| host.delivered(frame, OPEN).is_some())
    });
}

#[tag(root, serial)]
#[test]
fn a_relocated_bound_is_not_taken_at_its_word() {
    let host = Host::new();
    host.forward_what_passes();
    let [mut banned, other] = [(); 2].map(|()| udp_frame(OPEN, NON_LINEAR));
    banned[26..30].copy_from_slice(&[198, 18, 0, 1]);
    host.assert_both("relocated.o:drop_sender", [0, 1], || {
        [&banned, &other].map(|frame| arriving_at("far", || host.send(frame)).len())
    });
}

#[tag(root, serial)]
#[test]
fn a_program_that_reads_the_kernels_context_is_refused_with_good_reason() {
    let host = Host::new();
    let by_kfunc = is_newer_than_6_1().then_some("kfuncs.o:drop_long_by_kernel_context");
    for program in ["differences.o:drop_long_by_probe"]
        .into_iter()
        .chain(by_kfunc)
    {
        let export = format!("export {program} -o refused.o");
        host.scratch
            .hookbench(&export)
            .expect(1, &["struct behind its context, at differences.c:"]);
        assert!(!host.scratch.path("refused.o").exists());
        let observe = || [60, 242].map(|bytes| host.lets_through(bytes)[1]);
        host.attach_original(program);
        assert_eq!(observe(), [true, false]);
        host.detach_original();
        host.deploy(&format!("{program} --force"));
        assert_eq!(observe(), [true, true]);
        host.detach();
    }
}

#[tag(root, serial)]
#[test]
fn a_blocklist_is_taken_over_from_wherever_it_is_pinned() {
    let host = Host::new();
    host.export(&program("blocklist"));
    let before = host.state();
    host.attach("")
        .expect(1, &["banned is pinned by name", "--force"]);
    assert_eq!(host.state(), before);
    for (options, expected) in [("--map 'banned[10.9.0.1]=1'", NONE), ("--force", ALL)] {
        host.attach(options).ok();
        assert_eq!(host.lets_through(100), expected);
        host.detach();
        assert_eq!(host.state(), before);
    }

    let pin = "/sys/fs/bpf/tc/globals/banned";
    host.sh(&format!(
        "mkdir -p /sys/fs/bpf/tc/globals; bpftool map create {pin} type hash key 4 value 4 entries 64 name banned; \
         bpftool map update pinned {pin} key 10 9 0 1 value 1 0 0 0"
    ));
    host.attach("").expect(0, &["shared: banned"]);
    assert_eq!(host.lets_through(100), NONE);
    host.sh(&format!("bpftool map delete pinned {pin} key 10 9 0 1"));
    assert_eq!(host.lets_through(100), ALL);
}

#[tag(root, serial)]
#[test]
fn a_program_for_the_dispatcher_is_refused_with_good_reason() {
    let host = Host::new();
    host.scratch
        .hookbench("export differences.o:allow_first -o tc.o")
        .expect(1, &[".xdp_run_config", "at differences.c:"]);
    // Its drop was to mean "ask the next program".
    host.deploy("differences.o:allow_first --force");
    assert_eq!(host.lets_through(100), NONE);
}

#[tag(root, serial)]
#[test]
fn a_load_that_fails_leaves_its_buffer() {
    let host = Host::new();
    host.assert_both(&program("keep_default_of_failed_load"), ALL, || {
        host.lets_through(100)
    });
}

#[tag(root, serial)]
#[test]
fn a_redirected_frame_is_held_to_its_targets_mtu() {
    let host = Host::new();
    host.sh("ip link set out mtu 1500");
    let untagged = [1518, 1519].map(|bytes| udp_frame(OPEN, bytes));
    let with_tags = [1514, 1515].map(|bytes| tagged(&udp_frame(OPEN, bytes), DOT1Q, 100));
    host.assert_both("deployed.o:forward", vec![1, 0, 1, 0], || {
        let frames = untagged.iter().chain(&with_tags);
        frames
            .map(|frame| arriving_at("far", || host.send(frame)).len())
            .collect()
    });
}

#[tag(root, serial)]
#[test]
fn a_tun_gets_every_byte_that_is_redirected_to_it() {
    let host = Host::new();
    let tun = open_tun();
    host.sh("ip link set tun up");
    let frame = udp_frame(OPEN, 100);
    host.assert_both(
        &program("forward_without_ethernet"),
        frame[14..].to_vec(),
        || {
            host.send(&frame);
            let mut packet = vec![0; 200];
            let length = (&tun).read(&mut packet).unwrap();
            packet[..length].to_vec()
        },
    );
}

#[tag(root, serial)]
#[test]
fn a_miss_in_a_devmap_falls_back_as_xdp_does() {
    let host = Host::new();
    let [passed, bounced] = [2, 3].map(|flags| {
        let mut frame = udp_frame(OPEN, 100);
        // The TOS, and the checksum to match.
        (frame[15], frame[25]) = (flags, frame[25] - flags);
        frame
    });
    host.assert_both(&program("forward_or_fall_back"), (true, 1), || {
        let returned = arriving_at("sender", || host.send(&bounced));
        (host.delivered(&passed, OPEN).is_some(), returned.len())
    });

    host.sh(
        "bpftool prog loadall differences.o /sys/fs/bpf/original pinmaps /sys/fs/bpf; \
         bpftool map update pinned /sys/fs/bpf/links key 12 0 0 0 value 10 0 0 0; \
         ip link set wire xdpgeneric pinned /sys/fs/bpf/original/hit_and_miss",
    );
    let forwarded = || arriving_at("far", || host.send(&bounced)).len();
    assert_eq!(forwarded(), 1);
    host.deploy(&program("hit_and_miss"));
    host.detach_original();
    assert_eq!(forwarded(), 1);
}
