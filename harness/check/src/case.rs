//! Turns a packet into the test cases of each scenario.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::RangeInclusive;

use crate::frames;
use crate::scenario::Scenario;
use hookbench_record::packets::ETHERNET_BYTES;

/// log2 of the pauses in ns, from 66 us to 18 minutes. Each pause is half the one before, so the maps
/// show a program's expiry timeout to within a factor of two.
const PAUSE_EXPONENTS: RangeInclusive<u32> = 16..=40;

pub struct CorpusPacket {
    pub name: String,
    pub frame: Vec<u8>,
    /// Whether it added coverage.
    pub is_novel: bool,
    /// Whether it gets variants and is sent in every scenario. That holds for built-in and novel
    /// packets. The rest of a capture is sent only as it is.
    pub is_representative: bool,
}

/// What is sent to each form before their effects are compared.
#[derive(Clone, Default)]
pub struct TestCase {
    /// The index in the corpus of the packet that it was made from. The search leaves it 0.
    pub packet: usize,
    pub scenario: Scenario,
    /// More than one only if GRO is to merge them.
    pub frames: Vec<Vec<u8>>,
    /// `skb_headlen()`, or `None` for a linear skb.
    pub linear_bytes: Option<usize>,
    /// How many ns the programs' clock advances first. With `None`, the executor chooses.
    pub pause: Option<u64>,
}

impl TestCase {
    /// The frame as it is, in a linear skb.
    pub fn plain(frame: &[u8]) -> Self {
        let mut case = Self::default();
        case.frames.push(frame.into());
        if frames::is_tagged(frame) {
            case.scenario = Scenario::Tagged;
        }
        case
    }

    /// Empty if the frame can't arrive in this scenario.
    pub fn all_for(scenario: Scenario, packet: usize, frame: &[u8]) -> Vec<Self> {
        let with = |frames| Self {
            packet,
            scenario,
            frames,
            ..Self::default()
        };
        let split_at = |bytes: usize| {
            (bytes < frame.len()).then(|| Self {
                linear_bytes: Some(bytes),
                ..with(vec![frame.into()])
            })
        };
        let payload_at = frames::payload_at(frame);
        match scenario {
            Scenario::Tagged => {
                let tagged = Some(frames::tagged(frame)).filter(|frame| !frames::is_a_runt(frame));
                Vec::from_iter(tagged.map(|frame| with(vec![frame])))
            }
            _ if frames::is_tagged(frame) => Vec::new(),
            Scenario::HeadersInFragments => {
                let splits = ETHERNET_BYTES..payload_at.max(ETHERNET_BYTES + 1);
                splits.filter_map(split_at).collect()
            }
            Scenario::PayloadInFragments => {
                let within_payload =
                    fastrand::Rng::with_seed(hash(frame)).choice(payload_at + 1..frame.len());
                let splits = [payload_at].into_iter().filter(|&at| at > ETHERNET_BYTES);
                splits.chain(within_payload).filter_map(split_at).collect()
            }
            Scenario::AfterPauses => {
                let after = |exponent: u32| Self {
                    pause: Some(1_u64 << exponent),
                    ..with(vec![frame.into()])
                };
                PAUSE_EXPONENTS.rev().map(after).collect()
            }
            Scenario::Merged => Vec::from_iter(frames::gro_segments(frame).map(with)),
            Scenario::NoEthernet => {
                // If the program expects IP at offset 0, the search has made frames that start so.
                let raw_ip = matches!(frame[0] >> 4, 4 | 6).then_some(frame);
                let packets = frames::without_ethernet(frame).into_iter().chain(raw_ip);
                packets.map(|packet| with(vec![packet.into()])).collect()
            }
            _ => vec![with(vec![frame.into()])],
        }
    }

    /// The shortest length that keeps the frame's headers whole and still fits the scenario.
    pub fn min_length(&self) -> usize {
        let frame = &self.frames[0];
        let for_headers = match self.scenario {
            Scenario::Merged => frames::payload_at(frame) + 1,
            Scenario::NoEthernet => {
                frames::payload_at(&frames::with_ethernet(frame)) - ETHERNET_BYTES
            }
            _ => frames::payload_at(frame),
        };
        let for_a_fragment = self.linear_bytes.map_or(0, |bytes| bytes + 1);
        for_headers.max(for_a_fragment).max(ETHERNET_BYTES)
    }

    pub fn truncated(&self, length: usize) -> Self {
        let frame = &self.frames[0];
        let frames = match self.scenario {
            Scenario::Merged => {
                frames::gro_segments(&frames::resized(frame, length)).unwrap_or(self.frames.clone())
            }
            Scenario::NoEthernet => {
                let whole = frames::resized(&frames::with_ethernet(frame), ETHERNET_BYTES + length);
                vec![whole[ETHERNET_BYTES..].into()]
            }
            _ => vec![frames::resized(frame, length)],
        };
        Self { frames, ..*self }
    }
}

/// Unkeyed, so it is the same in every run.
pub fn hash(frame: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(frame)
}
