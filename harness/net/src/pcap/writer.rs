//! Writes little-endian pcap and pcapng files of Ethernet frames, with zero time stamps.

use anyhow::Result;

use super::reader::{self, linktype};
use hookbench_record::model::Verdict;

/// Some readers reject a file whose interfaces don't all have the same snap length.
const SNAP_LENGTH: u32 = 1 << 18;
const ETHERNET: u32 = linktype::ETHERNET as u32;

/// A frame as it left a program.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct LeftFrame {
    pub verdict: Verdict,
    pub length: usize,
    /// Truncated if the frame is long.
    pub bytes: Vec<u8>,
}

/// A pcap file.
pub fn write(frames: &[Vec<u8>]) -> Result<Vec<u8>> {
    const VERSION: u32 = 2 | 4 << 16;
    let mut file = words(&[reader::PCAP_MAGICS[0], VERSION, 0, 0, SNAP_LENGTH, ETHERNET]);
    for frame in frames {
        let length = frame.len().try_into()?;
        file.extend(words(&[0, 0, length, length]).iter().chain(frame));
    }
    Ok(file)
}

/// A pcapng file with an interface for each name, and each frame's verdict as its comment.
pub fn write_by_interface(interfaces: &[(String, Vec<LeftFrame>)]) -> Result<Vec<u8>> {
    const OPT_COMMENT: u32 = 1;
    const IF_NAME: u32 = 2;
    // Version 1.0, and a section of unknown length.
    let header = words(&[reader::BYTE_ORDER_MARK, 1, u32::MAX, u32::MAX]);
    let mut file = block(reader::SECTION, &[&header]);
    for (name, _) in interfaces {
        let header = words(&[ETHERNET, SNAP_LENGTH]);
        file.extend(block(reader::INTERFACE, &[&header, &option(IF_NAME, name)]));
    }
    for (id, (_, frames)) in (0..).zip(interfaces) {
        for frame in frames {
            let captured = frame.bytes.len().try_into()?;
            let header = words(&[id, 0, 0, captured, frame.length.try_into()?]);
            let comment = option(OPT_COMMENT, &frame.verdict.to_string());
            let body = [&header[..], &padded(&frame.bytes), &comment];
            file.extend(block(reader::ENHANCED_PACKET, &body));
        }
    }
    Ok(file)
}

fn block(kind: u32, body: &[&[u8]]) -> Vec<u8> {
    let body = body.concat();
    let length = (reader::MIN_BLOCK + body.len()) as u32;
    [words(&[kind, length]), body, words(&[length])].concat()
}

/// One option, followed by `opt_endofopt`.
fn option(code: u32, text: &str) -> Vec<u8> {
    let header = words(&[code | (text.len() as u32) << 16]);
    [header, padded(text.as_bytes()), words(&[0])].concat()
}

fn padded(bytes: &[u8]) -> Vec<u8> {
    [bytes, &[0; 3][..bytes.len().wrapping_neg() % 4]].concat()
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pcap::Capture;

    #[test]
    fn frames_of_every_padding_are_read_back_from_both_formats() {
        let frames: Vec<Vec<u8>> = (60..65).map(|length| (0..length).collect()).collect();
        let left = |bytes: &Vec<u8>| LeftFrame {
            verdict: Verdict::Pass,
            length: bytes.len(),
            bytes: bytes.clone(),
        };
        let interfaces = [("xdp", &frames[..2]), ("cls_bpf", &frames[2..])]
            .map(|(name, frames)| (name.into(), frames.iter().map(left).collect()));
        for file in [write(&frames), write_by_interface(&interfaces)] {
            let input = Box::new(std::io::Cursor::new(file.unwrap()));
            let mut capture = Capture::new(input, 1500).unwrap();
            let read = Vec::from_iter(std::iter::from_fn(|| capture.next_frame().unwrap()));
            assert_eq!(read, frames);
            assert_eq!(capture.tally.to_string(), "5 of 5 packets used");
        }
    }
}
