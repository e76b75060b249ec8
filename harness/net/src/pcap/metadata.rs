//! What a capture declares about a packet: its FCS, its direction, its errors and where it was taken.

use std::collections::HashSet;

/// Its place relative to the XDP programs of its device. Only xdpdump captures anywhere but ahead of them.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum CapturePoint {
    #[default]
    Input,
    /// The entry of a program that runs after another, under libxdp's dispatcher.
    LaterEntry,
    Exit,
}

/// An interface's is the default for its packets.
#[derive(Debug, Clone, Copy, Default)]
pub struct Metadata {
    pub linktype: usize,
    pub fcs_bytes: usize,
    pub is_outbound: bool,
    pub has_link_error: bool,
    pub point: CapturePoint,
}

// The codes of pcapng's options. The obsolete packet block's `pack_flags` is the same as `epb_flags`.
const IF_NAME: usize = 2;
const IF_FCSLEN: usize = 13;
pub const EPB_FLAGS: usize = 2;
pub const EPB_VERDICT: usize = 7;

impl Metadata {
    /// From the last word of a pcap header, as libpcap's `LT_` macros take it apart.
    pub fn of_pcap(word: usize) -> Self {
        const FCS_LENGTH_PRESENT: usize = 1 << 26;
        let has_fcs = word & FCS_LENGTH_PRESENT != 0;
        Self {
            linktype: word & 0xffff,
            // It counts 16-bit words.
            fcs_bytes: if has_fcs { 2 * (word >> 28) } else { 0 },
            ..Self::default()
        }
    }

    /// `traced` has the devices whose first program an earlier interface of the section stands for.
    pub fn add_interface_option(
        &mut self,
        code: usize,
        value: &[u8],
        traced: &mut HashSet<String>,
    ) {
        match (code, value) {
            // The draft counts bits, but its example is 4, and there are writers of both.
            (IF_FCSLEN, &[bytes @ ..8]) => self.fcs_bytes = bytes.into(),
            (IF_FCSLEN, &[bits]) => self.fcs_bytes = usize::from(bits) / 8,
            (IF_NAME, name) => self.point = point_of(&String::from_utf8_lossy(name), traced),
            _ => {}
        }
    }

    pub fn add_flags(&mut self, flags: usize) {
        const OUTBOUND: usize = 2;
        self.is_outbound = flags & 3 == OUTBOUND;
        if let bytes @ 1.. = flags >> 5 & 0xf {
            self.fcs_bytes = bytes;
        }
        self.has_link_error = flags >> 16 != 0;
    }

    /// Only a frame that has left an XDP program has its verdict.
    pub fn add_verdict(&mut self, verdict: &[u8]) {
        const LINUX_EBPF_XDP: u8 = 2;
        if verdict.first() == Some(&LINUX_EBPF_XDP) {
            self.point = CapturePoint::Exit;
        }
    }
}

/// xdpdump's `add_interfaces_to_pcapng` declares `DEVICE:FUNCTION()@fentry` and `@fexit` for each program,
/// in the order in which they run, whichever it captures at. Its text output spells those without the f.
fn point_of(interface: &str, traced: &mut HashSet<String>) -> CapturePoint {
    let Some((program, point)) = interface.trim_end_matches('\0').rsplit_once("()@") else {
        return CapturePoint::Input;
    };
    let device = program.rsplit_once(':').map_or("", |(device, _)| device);
    match point {
        "fexit" | "exit" => CapturePoint::Exit,
        "fentry" | "entry" if traced.contains(device) => CapturePoint::LaterEntry,
        "fentry" | "entry" => {
            traced.insert(device.into());
            CapturePoint::Input
        }
        _ => CapturePoint::Input,
    }
}
