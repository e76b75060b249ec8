//! Writes pcap and pcapng files of Ethernet frames, with zero time stamps.

use anyhow::Result;
use pcap_file::DataLink;
use pcap_file::pcap::{PcapPacket, PcapWriter};
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;

use hookbench_record::model::Verdict;

/// Some readers reject a file whose interfaces don't all have the same snap length.
const SNAP_LENGTH: u32 = 1 << 18;

/// A frame as it left a program.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct OutputFrame {
    pub verdict: Verdict,
    pub length: usize,
    /// Truncated if the frame is long.
    pub bytes: Vec<u8>,
}

/// A pcap file.
pub fn write(frames: &[Vec<u8>]) -> Result<Vec<u8>> {
    let mut writer = PcapWriter::new(Vec::new())?;
    for frame in frames {
        let packet = PcapPacket::new(Default::default(), frame.len() as u32, frame.as_slice());
        writer.write_packet(&packet?)?;
    }
    Ok(writer.into_inner())
}

/// A pcapng file with an interface for each name, and each frame's verdict as its comment.
pub fn write_by_interface(interfaces: &[(String, Vec<OutputFrame>)]) -> Result<Vec<u8>> {
    let mut writer = PcapNgWriter::new(Vec::new())?;
    for (name, _) in interfaces {
        let mut interface = InterfaceDescriptionBlock::new(DataLink::ETHERNET, SNAP_LENGTH);
        interface.options = vec![InterfaceDescriptionOption::IfName(name.into())];
        writer.write_pcapng_block(interface)?;
    }
    for (interface_id, (_, frames)) in (0..).zip(interfaces) {
        for frame in frames {
            let verdict = CommonOption::Comment(frame.verdict.to_string().into());
            writer.write_pcapng_block(EnhancedPacketBlock {
                interface_id,
                original_len: frame.length as u32,
                data: frame.bytes.as_slice().into(),
                options: vec![EnhancedPacketOption::Common(verdict)],
                ..EnhancedPacketBlock::default()
            })?;
        }
    }
    Ok(writer.into_inner())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pcap::Capture;

    #[test]
    fn frames_of_every_padding_are_read_back_from_both_formats() {
        let frames: Vec<Vec<u8>> = (60..65).map(|length| (0..length).collect()).collect();
        let left = |bytes: &Vec<u8>| OutputFrame {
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
