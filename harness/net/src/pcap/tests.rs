use std::io::Cursor;

use super::*;

const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;

type Options<'a> = &'a [(u16, &'a [u8])];

fn frame(mark: u8) -> Vec<u8> {
    vec![mark; 61]
}

fn padded(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn block(kind: u32, words: &[u32], data: &[u8], options: Options) -> Vec<u8> {
    let mut body = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    body.extend(padded(data));
    for &(code, value) in options {
        body.extend([code, value.len() as u16].map(u16::to_le_bytes).concat());
        body.extend(padded(value));
    }
    let length = (body.len() as u32 + 12).to_le_bytes();
    [&kind.to_le_bytes()[..], &length, &body, &length].concat()
}

fn interface(linktype: usize, options: Options) -> Vec<u8> {
    block(1, &[linktype as u32, 0], &[], options)
}

fn cut_packet(interface: u32, bytes: &[u8], captured: usize, options: Options) -> Vec<u8> {
    let words = [interface, 0, 0, captured as u32, bytes.len() as u32];
    block(6, &words, &bytes[..captured], options)
}

fn packet(interface: u32, bytes: &[u8], options: Options) -> Vec<u8> {
    cut_packet(interface, bytes, bytes.len(), options)
}

fn flagged(bytes: &[u8], flags: u32) -> Vec<u8> {
    packet(0, bytes, &[(1, b"odd"), (2, &flags.to_le_bytes())])
}

fn section(blocks: &[Vec<u8>]) -> Vec<u8> {
    let header = block(0x0a0d_0d0a, &[0x1a2b_3c4d, 1, !0, !0], &[], &[]);
    [header, blocks.concat()].concat()
}

fn frames_of(capture: &mut Capture) -> Result<Vec<Vec<u8>>> {
    let frames = std::iter::from_fn(|| capture.next_frame().transpose());
    let frames = frames.collect::<Result<_>>()?;
    capture.tally.require_frames("it".as_ref())?;
    Ok(frames)
}

/// The frames and the summary, which must be the same in a second reading.
fn read(bytes: &[u8]) -> Result<(Vec<Vec<u8>>, String)> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, bytes)?;
    let mut capture = Capture::open(file.path(), 1500)?;
    let (frames, tally) = (frames_of(&mut capture)?, capture.tally.clone());
    capture.rewind()?;
    assert_eq!(
        (&frames_of(&mut capture)?, &capture.tally),
        (&frames, &tally)
    );
    Ok((frames, tally.to_string()))
}

#[test]
fn a_declared_fcs_is_removed_from_both_formats() {
    let files: [&[u8]; 2] = [
        include_bytes!("../../../tests/fixtures/fcs.pcap"),
        include_bytes!("../../../tests/fixtures/fcs.pcapng"),
    ];
    for (frames, summary) in files.map(|file| read(file).unwrap()) {
        assert!(frames.iter().map(Vec::len).eq([242, 1514, 242, 1514]));
        assert!(frames.iter().all(|frame| frame.ends_with(&[0; 4])));
        assert_eq!(summary, "4 of 4 packets used; 4 had their FCS removed");
    }
}

#[test]
fn a_length_in_the_pcap_header_counts_only_with_its_flag() {
    let mut file = write(&[frame(1)]).unwrap();
    let top = if file[0] == 0xa1 { 20 } else { 23 };
    file[top] = 0x20;
    assert_eq!(read(&file).unwrap().0, [frame(1)]);
}

#[test]
fn the_fcs_is_in_bits_or_bytes_and_a_packet_overrides_its_interface() {
    let with_fcs = |bytes| [frame(1), vec![0xfc; bytes]].concat();
    let file = section(&[
        interface(linktype::ETHERNET, &[(13, &[32])]),
        interface(linktype::ETHERNET, &[(2, b"caf\xe9"), (13, &[4])]),
        interface(linktype::ETHERNET, &[]),
        flagged(&with_fcs(4), INBOUND),
        flagged(&with_fcs(2), 2 << 5),
        packet(1, &with_fcs(4), &[]),
        packet(2, &with_fcs(0), &[]),
        block(3, &[65], &with_fcs(4), &[]),
    ]);
    assert_eq!(read(&file).unwrap().0, vec![frame(1); 5]);
}

#[test]
fn a_frame_that_the_snap_length_cut_loses_only_its_fcs() {
    let whole = [frame(1), vec![0xfc; 4]].concat();
    let file = section(&[
        interface(linktype::ETHERNET, &[(13, &[4])]),
        cut_packet(0, &whole, 63, &[]),
        cut_packet(0, &whole, 40, &[]),
    ]);
    let (frames, summary) = read(&file).unwrap();
    assert_eq!(frames, [frame(1), [vec![1; 40], vec![0; 21]].concat()]);
    assert!(summary.contains("; 1 truncated"), "{summary}");
}

#[test]
fn outbound_and_damaged_frames_are_no_input() {
    const CRC_ERROR: u32 = 1 << 24;
    const CHECKSUM_VALID: u32 = 1 << 10;
    let file = section(&[
        interface(linktype::ETHERNET, &[]),
        flagged(&frame(1), OUTBOUND),
        flagged(&frame(2), INBOUND | CHECKSUM_VALID),
        flagged(&frame(3), INBOUND | CRC_ERROR),
        flagged(&frame(4), 0),
    ]);
    let summary = "2 of 4 packets used; 1 skipped as sent by the capturing host; \
        1 skipped for link-layer errors";
    let expected = (vec![frame(2), frame(4)], summary.into());
    assert_eq!(read(&file).unwrap(), expected);
}

#[test]
fn a_cooked_header_gives_the_direction() {
    for (linktype, length, at) in [(linktype::LINUX_SLL, 16, 1), (linktype::LINUX_SLL2, 20, 10)] {
        let cooked = |packet_type: u8| {
            let mut header = vec![0; length];
            header[at] = packet_type;
            packet(0, &[header, vec![packet_type; 20]].concat(), &[])
        };
        let types = [
            libc::PACKET_OUTGOING,
            libc::PACKET_HOST,
            libc::PACKET_OTHERHOST,
        ];
        let file = section(&[interface(linktype, &[]), types.map(cooked).concat()]);
        let (frames, _) = read(&file).unwrap();
        assert!(frames.iter().map(|frame| &frame[14]).eq(&types[1..]));
    }
}

#[test]
fn a_cooked_packet_for_a_group_gets_the_groups_mac() {
    let cooked = |packet_type: u8, to: [u8; 4]| {
        let header = [&[0, packet_type][..], &[0; 12], &[8, 0]].concat();
        packet(0, &[&header[..], &[0x45; 16], &to].concat(), &[])
    };
    let packets = [
        cooked(libc::PACKET_BROADCAST, [10, 0, 0, 255]),
        cooked(libc::PACKET_MULTICAST, [239, 129, 2, 3]),
        cooked(libc::PACKET_HOST, [10, 0, 0, 1]),
    ];
    let file = section(&[interface(linktype::LINUX_SLL, &[]), packets.concat()]);
    let macs = [[0xff; 6], [1, 0, 0x5e, 1, 2, 3], [2, 0, 0, 0, 0, 2]];
    assert!(
        read(&file)
            .unwrap()
            .0
            .iter()
            .map(|frame| &frame[..6])
            .eq(&macs)
    );
}

#[test]
fn a_capture_from_the_sender_is_its_peers_input() {
    let file = section(&[
        interface(linktype::ETHERNET, &[]),
        flagged(&frame(1), OUTBOUND),
        flagged(&frame(2), OUTBOUND),
    ]);
    let summary =
        "2 of 2 packets used; all are outbound, so they are taken as their receiver's input";
    let expected = (vec![frame(1), frame(2)], summary.into());
    assert_eq!(read(&file).unwrap(), expected);
    let mut stream = Capture::new(Box::new(Cursor::new(file)), 1500).unwrap();
    let error = frames_of(&mut stream).unwrap_err().to_string();
    assert!(error.contains("used if it is a file"), "{error}");
}

fn xdpdump(programs: &[&str], packets: &[Vec<u8>]) -> Vec<u8> {
    let named = |name: String| interface(linktype::ETHERNET, &[(2, name.as_bytes())]);
    let both = |program| ["fentry", "fexit"].map(|point| named(format!("{program}()@{point}")));
    let interfaces = Vec::from_iter(programs.iter().flat_map(both));
    section(&[&interfaces, packets].concat())
}

#[test]
fn of_xdpdump_only_the_entry_of_each_devices_first_program_is_used() {
    let packets = Vec::from_iter((0..6).map(|id| packet(id, &frame(id as u8), &[])));
    let file = xdpdump(&["a:xdp_dispatcher", "a:filter", "b:filter"], &packets);
    let summary = "2 of 6 packets used; 3 skipped as captured at an XDP program's exit; \
        1 skipped as captured again at a later XDP program's entry";
    let expected = (vec![frame(0), frame(4)], summary.into());
    assert_eq!(read(&file).unwrap(), expected);
    assert_eq!(read(&file.repeat(2)).unwrap().0.len(), 4);

    let (frames, _) = read(include_bytes!("../../../tests/fixtures/entry-exit.pcapng")).unwrap();
    assert_eq!(frames.len(), 4);
}

#[test]
fn a_capture_of_nothing_but_a_programs_output_is_refused() {
    let passed = [2, 2, 0, 0, 0, 0, 0, 0, 0];
    let by_name = xdpdump(&["a:filter"], &[packet(1, &frame(1), &[])]);
    let by_verdict = section(&[
        interface(linktype::ETHERNET, &[]),
        packet(0, &frame(1), &[(7, &passed)]),
    ]);
    for file in [by_name, by_verdict] {
        let error = read(&file).unwrap_err().to_string();
        assert!(error.ends_with("xdpdump --rx-capture entry"), "{error}");
    }
}

#[test]
fn an_option_that_overruns_its_block_is_damage() {
    let header = u32::from_le_bytes([13, 0, 200, 0]);
    let file = section(&[block(1, &[1, 0, header], &[], &[])]);
    let error = read(&file).unwrap_err().to_string();
    assert!(
        error.ends_with("an option is longer than its block"),
        "{error}"
    );
}

#[test]
fn a_tagged_frame_that_could_reach_only_xdp_is_skipped() {
    let tagged = |length: usize| [&[2; 12][..], &[0x88, 0xa8], &vec![0; length - 14]].concat();
    let summary = "1 of 2 packets used; 1 skipped as ending at their VLAN tag";
    let file = write(&[tagged(19), tagged(20)]).unwrap();
    assert_eq!(read(&file).unwrap(), (vec![tagged(20)], summary.into()));
}
