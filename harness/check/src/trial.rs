//! A packet, and what is sent to hand it over in each way.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;

use super::frames;
use crate::handover::Handover;
use hookbench_record::packets::ETHERNET_BYTES;

/// As powers of two, in ns: from 66 us to 18 minutes. Each pause is half the one before, so what is left
/// in the maps shows to within that factor after how long a program takes its state for expired.
const PAUSES: RangeInclusive<u32> = 16..=40;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin {
    Stock,
    Capture,
    Search,
}

#[derive(Debug, Clone)]
pub struct Packet {
    pub name: String,
    pub frame: Vec<u8>,
    pub origin: Origin,
    /// Whether it did something in a program that no earlier packet had.
    pub is_novel: bool,
}

impl Packet {
    /// Whether it is varied, and handed over in every way. Most of a capture's are only sent as they are.
    pub fn is_a_specimen(&self) -> bool {
        self.is_novel || self.origin == Origin::Stock
    }
}

/// What goes to each form before their outcomes are compared.
#[derive(Debug, Clone)]
pub struct Trial {
    pub handover: Handover,
    /// Several only where GRO is to merge them.
    pub frames: Vec<Vec<u8>>,
    /// `None` if all are.
    pub linear_bytes: Option<usize>,
    /// The ns that pass on the programs' clock beforehand. `None` leaves that to the bench.
    pub pause: Option<u64>,
}

impl Trial {
    /// The frame as it is, in a linear skb.
    pub fn plain(frame: &[u8]) -> Self {
        let is_tagged = frames::is_tagged(frame);
        Self {
            handover: if is_tagged {
                Handover::Tagged
            } else {
                Handover::Linear
            },
            frames: vec![frame.into()],
            linear_bytes: None,
            pause: None,
        }
    }

    /// None if the frame can't be handed over in that way.
    pub fn all_of(handover: Handover, frame: &[u8]) -> Vec<Self> {
        let of = |frames| Self {
            handover,
            frames,
            linear_bytes: None,
            pause: None,
        };
        let split_at = |bytes: usize| {
            (bytes < frame.len()).then(|| Self {
                linear_bytes: Some(bytes),
                ..of(vec![frame.into()])
            })
        };
        let payload_at = frames::payload_at(frame);
        match handover {
            Handover::Tagged => {
                let tagged = Some(frames::tagged(frame)).filter(|frame| !frames::is_a_runt(frame));
                Vec::from_iter(tagged.map(|frame| of(vec![frame])))
            }
            _ if frames::is_tagged(frame) => Vec::new(),
            Handover::HeadersInFragments => {
                let within =
                    fastrand::Rng::with_seed(hash_of(frame)).choice(ETHERNET_BYTES + 1..payload_at);
                [ETHERNET_BYTES]
                    .into_iter()
                    .chain(within)
                    .filter_map(split_at)
                    .collect()
            }
            Handover::PayloadInFragments => {
                Vec::from_iter(split_at(payload_at).filter(|_| payload_at > ETHERNET_BYTES))
            }
            Handover::AfterPauses => {
                let after = |power: u32| Self {
                    pause: Some(1_u64 << power),
                    ..of(vec![frame.into()])
                };
                PAUSES.rev().map(after).collect()
            }
            Handover::Merged => Vec::from_iter(frames::train_of(frame).map(of)),
            Handover::NoEthernet => {
                // For a program that expects no Ethernet header, the search has put IP's first.
                let as_it_is = matches!(frame[0] >> 4, 4 | 6).then_some(frame);
                let packets = frames::without_ethernet(frame).into_iter().chain(as_it_is);
                packets.map(|packet| of(vec![packet.into()])).collect()
            }
            _ => vec![of(vec![frame.into()])],
        }
    }

    /// The least to which its packet can be cut, with its headers whole and handed over in the same way.
    pub fn shortest(&self) -> usize {
        let frame = &self.frames[0];
        let least_in_fragment = self.linear_bytes.map_or(0, |bytes| bytes + 1);
        match self.handover {
            Handover::Merged => frames::payload_at(frame) + 1,
            Handover::NoEthernet => {
                frames::payload_at(&frames::with_ethernet(frame)) - ETHERNET_BYTES
            }
            _ => frames::payload_at(frame),
        }
        .max(least_in_fragment)
        .max(ETHERNET_BYTES)
    }

    pub fn cut_to(&self, length: usize) -> Self {
        let frame = &self.frames[0];
        let frames = match self.handover {
            Handover::Merged => {
                frames::train_of(&frames::resized(frame, length)).unwrap_or(self.frames.clone())
            }
            Handover::NoEthernet => {
                let whole = frames::resized(&frames::with_ethernet(frame), ETHERNET_BYTES + length);
                vec![whole[ETHERNET_BYTES..].into()]
            }
            _ => vec![frames::resized(frame, length)],
        };
        Self { frames, ..*self }
    }

    /// The same for the same bytes, in every run.
    pub fn hash(&self) -> u64 {
        hash_of(&self.frames[0])
    }
}

fn hash_of(frame: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    frame.hash(&mut hasher);
    hasher.finish()
}
