//! The kinds of frame that GRO merges, and what their segments have in common.

use etherparse::{EtherType, IpNumber};

/// A segment has at least a UDP header and one byte of payload.
pub const MIN_AFTER_IP: usize = 8 + 1;
const IPV4_BYTES: usize = 20;
pub const MIN_AFTER_ETHERNET: usize = IPV4_BYTES + MIN_AFTER_IP;
/// FIN, PSH and CWR, which `tcp_gro_receive` doesn't compare.
const VARYING_TCP_FLAGS: u8 = 0x89;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Byte {
    Is(u8),
    OneOf([IpNumber; 3]),
    /// Unknown. These bits of it may differ between segments.
    Varies(u8),
    /// It gives the size of the header with this index in [`Headers::sized`].
    Size(u8),
    /// The first of two that hold a segment's own length, which is at least this.
    Length(u8),
}
use Byte::*;

pub const SAME: Byte = Varies(0);
const ANY: Byte = Varies(0xff);

/// A header whose size is the same in all segments, but isn't known.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SizedHeader {
    /// Where it ends if it, and each before it, is as short as can be.
    end: usize,
    /// It has between 0 and `most` more units of this many bytes.
    pub unit: u16,
    pub most: u8,
    /// Its size byte is `times * units + plus`, with these other bits.
    pub times: u16,
    pub plus: u16,
    pub other_bits: u8,
}

/// An offset from `data`, as it would be if every header were as short as can be.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Offset {
    pub bytes: i64,
    /// The real one also has the extra units of this many of [`Headers::sized`].
    pub sizes: u8,
}

/// A frame's first bytes. Any later one may vary.
#[derive(Debug, Clone, Default)]
pub struct Headers {
    bytes: Vec<Byte>,
    pub sized: Vec<SizedHeader>,
    /// No segment is shorter.
    pub shortest: usize,
}

impl Headers {
    /// The two MAC addresses.
    pub fn addresses() -> Self {
        Self::default().and(&[SAME; hookbench_record::packets::ETHER_TYPE_AT])
    }

    pub fn and(&self, more: &[Byte]) -> Self {
        let mut longer = self.clone();
        longer.bytes.extend(more);
        longer
    }

    pub fn followed_by_at_least(mut self, bytes: usize) -> Self {
        self.shortest = self.bytes.len() + bytes;
        self
    }

    pub fn and_type(&self, ether_type: EtherType) -> Self {
        self.and(&ether_type.0.to_be_bytes().map(Is))
    }

    /// `inet_gro_receive` requires all fields but the length, the id and the checksum to match. It
    /// merges no fragment, and no packet with options.
    pub fn and_ipv4(&self, protocol: Byte) -> Self {
        let fixed = [
            [Is(0x45), SAME, Length(MIN_AFTER_ETHERNET as u8), ANY],
            [ANY, ANY, SAME, Is(0)],
            [SAME, protocol, ANY, ANY],
        ];
        self.and(fixed.as_flattened()).and(&[SAME; 8])
    }

    pub fn and_ipv6(&self, next: Byte) -> Self {
        let length = Length(MIN_AFTER_IP as u8);
        self.and(&[SAME; 4])
            .and(&[length, ANY, next, SAME])
            .and(&[SAME; 32])
    }

    /// `ipv6_gro_receive` compares the whole of an extension header.
    pub fn and_extension(&self, next: Byte) -> Self {
        let mut longer = self
            .and(&[next, Size(self.sized.len() as u8)])
            .and(&[SAME; 6]);
        longer.sized.push(SizedHeader {
            end: longer.bytes.len(),
            unit: 8,
            most: u8::MAX,
            times: 1,
            plus: 0,
            other_bits: 0,
        });
        longer
    }

    pub fn and_tcp(&self) -> Self {
        let (ports, sequence, acknowledged) = ([SAME; 4], [ANY; 4], [SAME; 4]);
        let data_offset = Size(self.sized.len() as u8);
        let flags_and_window = [data_offset, Varies(VARYING_TCP_FLAGS), SAME, SAME];
        let mut longer =
            self.and(&[ports, sequence, acknowledged, flags_and_window, [ANY; 4]].concat());
        longer.sized.push(SizedHeader {
            end: longer.bytes.len(),
            unit: 4,
            most: 10,
            times: 0x10,
            plus: 0x50,
            other_bits: 0x0f,
        });
        longer
    }

    pub fn and_udp(&self) -> Self {
        self.and(&[SAME; 4])
            .and(&[Length(MIN_AFTER_IP as u8), ANY, ANY, ANY])
    }

    /// `None` unless those bytes are known whatever the headers' sizes are.
    pub fn part(&self, start: Offset, length: u64) -> Option<&[Byte]> {
        let (at, sizes) = (usize::try_from(start.bytes).ok()?, usize::from(start.sizes));
        let first = sizes.checked_sub(1).map_or(0, |last| self.sized[last].end);
        let end = self
            .sized
            .get(sizes)
            .map_or(self.bytes.len(), |next| next.end);
        let from_start = self.bytes[first..end].get(at.checked_sub(first)?..)?;
        from_start.get(..usize::try_from(length).ok()?)
    }

    pub fn is_same_in_all(&self, start: Offset, length: u64) -> bool {
        let part = self.part(start, length);
        part.is_some_and(|part| part.iter().all(|byte| byte.varying_bits() == 0))
    }
}

impl Byte {
    pub fn varying_bits(self) -> u8 {
        match self {
            Is(_) | OneOf(_) | Size(_) => 0,
            Varies(bits) => bits,
            Length(_) => u8::MAX,
        }
    }
}
