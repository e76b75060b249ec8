use test_tag::tag;

use crate::support::{Scratch, fixture};

/// IPv4 and UDP, with a length that tells it from the others.
fn frame(length: usize) -> Vec<u8> {
    let mut frame = Vec::new();
    let headers = etherparse::PacketBuilder::ethernet2([2; 6], [4; 6])
        .ipv4([192, 0, 2, 1], [192, 0, 2, 2], 9)
        .udp(1, 2);
    headers.write(&mut frame, &vec![7; length - 42]).unwrap();
    frame
}

/// Each packet is its captured bytes and its length on the wire.
fn pcap(magic: u32, link: u32, word: fn(u32) -> [u8; 4], packets: &[(Vec<u8>, usize)]) -> Vec<u8> {
    let version = if word(1)[0] == 1 {
        0x0004_0002
    } else {
        0x0002_0004
    };
    let record = |(bytes, length): &(Vec<u8>, usize)| {
        [
            [1, 2, bytes.len() as u32, *length as u32]
                .map(word)
                .as_flattened(),
            bytes,
        ]
        .concat()
    };
    [magic, version, 0, 0, 65535, link]
        .map(word)
        .into_iter()
        .flatten()
        .chain(packets.iter().flat_map(record))
        .collect()
}

fn pcapng(frames: &[Vec<u8>]) -> Vec<u8> {
    let block = |kind: u32, fields: &[u32], data: &[u8]| {
        let mut body: Vec<u8> = fields
            .iter()
            .flat_map(|field| field.to_le_bytes())
            .chain(data.iter().copied())
            .collect();
        body.resize(body.len().next_multiple_of(4), 0);
        let length = (body.len() as u32 + 12).to_le_bytes();
        [&kind.to_le_bytes()[..], &length, &body, &length].concat()
    };
    let packets = frames
        .iter()
        .map(|frame| block(6, &[0, 0, 0, frame.len() as u32, frame.len() as u32], frame));
    [
        block(0x0a0d_0d0a, &[0x1a2b_3c4d, 1, !0, !0], &[]),
        block(1, &[1, 0], &[]),
    ]
    .into_iter()
    .chain(packets)
    .flatten()
    .collect()
}

fn whole(frames: &[Vec<u8>]) -> Vec<(Vec<u8>, usize)> {
    frames
        .iter()
        .map(|frame| (frame.clone(), frame.len()))
        .collect()
}

#[tag(root)]
#[test]
fn every_kind_of_capture_replays_the_same_frames() {
    let scratch = Scratch::new();
    let frames = [frame(101), frame(101), frame(203)];
    let cooked =
        |header: &[u8]| whole(&frames.clone().map(|frame| [header, &frame[14..]].concat()));
    let micro = 0xa1b2_c3d4;
    let nano = 0xa1b2_3c4d;
    let little = u32::to_le_bytes;
    scratch.write("plain", pcap(micro, 1, little, &whole(&frames)));
    scratch.write(
        "big-endian-nano",
        pcap(nano, 1, u32::to_be_bytes, &whole(&frames)),
    );
    scratch.write("ng", pcapng(&frames));
    scratch.write(
        "any",
        pcap(
            micro,
            113,
            little,
            &cooked(&[&[0; 14][..], &[8, 0]].concat()),
        ),
    );
    scratch.write(
        "any2",
        pcap(
            micro,
            276,
            little,
            &cooked(&[&[8, 0][..], &[0; 18]].concat()),
        ),
    );
    scratch.write(
        "snapped",
        pcap(
            micro,
            1,
            little,
            &frames
                .clone()
                .map(|frame| (frame[..60].to_vec(), frame.len())),
        ),
    );
    scratch.sh("gzip -k ng").ok();
    for name in [
        "plain",
        "big-endian-nano",
        "ng",
        "ng.gz",
        "any",
        "any2",
        "snapped",
    ] {
        let figures = scratch.measure(&format!("run --hooks cls_bpf --traffic pcap:{name}"));
        assert_eq!(
            [
                figures.get("cls_bpf", "length p50"),
                figures.get("cls_bpf", "length max")
            ],
            [101.0, 203.0],
            "{name}"
        );
    }
}

#[tag(root)]
#[test]
fn what_was_done_with_odd_packets_is_said() {
    let scratch = Scratch::new();
    let packets = [
        (frame(100), 100),
        (frame(100), 900),
        (frame(9000), 9000),
        (vec![1; 5], 5),
        (frame(100), 100),
    ];
    let bytes = pcap(0xa1b2_c3d4, 1, u32::to_le_bytes, &packets);
    scratch.write("odd", &bytes[..bytes.len() - 9]);
    let said = [
        "2 of 4 packets used",
        "1 truncated by the capture",
        "1 skipped as oversized",
        "1 skipped as shorter",
        "cut short in mid-packet",
    ];
    scratch.hookbench("check parse --pcap odd").expect(0, &said);
    scratch
        .hookbench("run --hooks cls_bpf --rounds 2 --traffic pcap:odd")
        .expect(0, &said);
    scratch.write("empty", &bytes[..24]);
    scratch
        .hookbench("run --traffic pcap:empty")
        .expect(1, &["no usable frame"]);
    scratch
        .sh("echo some text that is no capture at all > text; hookbench run --traffic pcap:text")
        .expect(1, &["not a pcap or pcapng"]);
}

#[tag(root)]
#[test]
fn a_capture_larger_than_the_cache_is_streamed_to_its_end() {
    let scratch = Scratch::new();
    let mut frames = vec![frame(1400); 13_000];
    frames.extend(vec![frame(1500); 13_000]);
    scratch.write("large", pcapng(&frames));
    let figures = scratch
        .hookbench("run --hooks cls_bpf --traffic pcap:large --rounds 30 --format csv")
        .figures();
    assert_eq!(figures.get("cls_bpf", "length max"), 1500.0);
}

#[tag(root)]
#[test]
fn a_stripped_vlan_tag_is_named_as_the_cause() {
    let scratch = Scratch::new();
    let plain = frame(100);
    scratch.compile("features", "-g");
    scratch.write(
        "vlan",
        pcapng(&[
            [&plain[..12], &[0x81, 0, 0, 5], &plain[12..]].concat(),
            plain,
        ]),
    );
    let run = "run --program features.o:drop_vlan --traffic pcap:vlan --hooks xdpgeneric,cls_bpf";
    let rewritten = scratch.measure(run);
    assert!(rewritten.share("cls_bpf", "verdicts drop") > 0.4);
    assert!(!scratch.hookbench("report result.json").says("ruled out"));
    scratch.compile("twins", "-g");
    scratch
        .hookbench(&format!("{run} --tc-program twins.o:counter_tc --rounds 5"))
        .expect(0, &["cls_bpf is ruled out", "the VLAN tag"]);
}

#[tag(root)]
#[test]
fn tagged_frames_can_be_prelinearized() {
    let capture = fixture("vlan.pcap");
    let figures = Scratch::new().measure(&format!("run --traffic 'pcap:{}'", capture.display()));
    figures.assert_copies();
}

#[tag(root)]
#[test]
fn run_and_check_both_go_by_what_a_capture_declares() {
    let scratch = Scratch::new();
    for (name, summary, longest) in [
        ("fcs.pcap", "4 of 4 packets used; 4 had their FCS", 1514.0),
        ("fcs.pcapng", "4 of 4 packets used; 4 had their FCS", 1514.0),
        ("entry-exit.pcapng", "4 of 8 packets used; 4 skipped", 242.0),
    ] {
        std::fs::copy(fixture(name), scratch.path(name)).unwrap();
        let figures = scratch.measure(&format!("run --hooks cls_bpf --traffic pcap:{name}"));
        assert_eq!(figures.get("cls_bpf", "length max"), longest, "{name}");
        let report = scratch.hookbench("report result.json");
        report.expect(0, &[summary]);
    }
    let check = scratch.hookbench("check pass --pcap fcs.pcap");
    check.expect(0, &["4 of 4 packets used; 4 had their FCS"]);
}

#[tag(root)]
#[test]
fn short_frames_reach_every_arm_or_none() {
    let scratch = Scratch::new();
    let cut = |ether_type: [u8; 2], length: usize| {
        [&[2; 12][..], &ether_type, &vec![0; length - 14]].concat()
    };
    let short = [
        cut([8, 0], 33),
        cut([0x86, 0xdd], 53),
        cut([0x81, 0], 19),
        cut([0x81, 0], 22),
    ];
    scratch.write_capture("short", short.into_iter().chain([frame(100)]));
    let hooks = "xdpgeneric,xdpgeneric-nolinear,cls_bpf";
    let figures = scratch.measure(&format!(
        "run --hooks {hooks} --program drop --traffic pcap:short"
    ));
    for arm in hooks.split(',') {
        let counts = ["offered", "vanished"].map(|of| figures.get(arm, &format!("outcome {of}")));
        assert_eq!(counts, [2000.0, 0.0], "{arm}");
    }
    assert!(!figures.stderr.contains("samples"), "{}", figures.stderr);
}
