//! One loaded form of the program under `check`, and how two of them can differ.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::bytecode::frame::CLS_BPF_AS_XDP;
use crate::bytecode::op::xdp;
use crate::model::Family;
use crate::packets::VLAN_TAG_BYTES;
use crate::program::hex;
use crate::program::{Instance, Variant, maps};
use crate::sys::bpf::Program;

/// Where a frame has its EtherType.
const TYPE: std::ops::Range<usize> = 12..14;
const SENT_ON: &str = "tx or redirect";

#[derive(Debug, Clone, PartialEq)]
pub struct Outcome {
    /// As far as both hooks can express it.
    pub verdict: &'static str,
    /// Empty for a dropped packet, whose bytes no one sees.
    pub frame: Vec<u8>,
    /// In a test run: the program passed it with a new outer VLAN tag, which the kernel next moves
    /// out of the frame. A tc program must do that itself, and the test run doesn't show where the tag went.
    pub has_new_tag: bool,
}

impl Outcome {
    pub fn is_sent_on(&self) -> bool {
        self.verdict == SENT_ON
    }
}

fn is_tagged(frame: &[u8]) -> bool {
    matches!(frame.get(TYPE), Some([0x81, 0x00] | [0x88, 0xa8]))
}

pub type Maps = BTreeMap<String, maps::Contents>;

pub struct Subject {
    pub instance: Instance,
    program: Program,
    hook: Family,
}

impl Subject {
    pub fn new(instance: Instance, hook: Family) -> Result<Self> {
        Ok(Self {
            program: instance.load(Variant::default())?,
            instance,
            hook,
        })
    }

    pub fn run(&self, frame: &[u8]) -> Result<Outcome> {
        let run = self.program.test_run(frame)?;
        let as_xdp = CLS_BPF_AS_XDP
            .iter()
            .find(|(tc, _)| *tc == run.returned as i32)
            .map_or(xdp::PASS, |(_, xdp)| *xdp);
        Ok(
            match if self.hook == Family::Xdp {
                run.returned as i32
            } else {
                as_xdp
            } {
                xdp::PASS => Outcome {
                    verdict: "pass",
                    has_new_tag: is_tagged(&run.frame)
                        && (run.frame.get(TYPE) != frame.get(TYPE)
                            || run.frame.len() != frame.len()),
                    frame: run.frame,
                },
                xdp::TX | xdp::REDIRECT => Outcome {
                    verdict: SENT_ON,
                    has_new_tag: false,
                    frame: run.frame,
                },
                _ => Outcome {
                    verdict: "drop",
                    has_new_tag: false,
                    frame: Vec::new(),
                },
            },
        )
    }

    pub fn maps(&self) -> Result<Maps> {
        Ok(maps::dump(&self.instance.linked.maps)?.maps)
    }
}

/// The first byte at which `other` differs from `original` while the control agrees with it.
/// A time stamp differs in its low bytes only, so a whole 8-byte word is excused at a time.
fn first_difference(original: &[u8], other: &[u8], control: &[u8]) -> Option<usize> {
    if original.len() != control.len() {
        return None;
    }
    let is_steady = |at: usize| {
        (at & !7..original.len().min((at | 7) + 1)).all(|at| original[at] == control[at])
    };
    let in_common =
        (0..original.len().min(other.len())).find(|&at| original[at] != other[at] && is_steady(at));
    in_common.or((original.len() != other.len()).then(|| original.len().min(other.len())))
}

/// What differs, and that part of the original's outcome and of the other's.
pub type Difference = [String; 3];

pub fn compare_outcomes([original, other, control]: &[Outcome; 3]) -> Option<Difference> {
    if original.verdict != other.verdict {
        let verdicts = ["the verdict", original.verdict, other.verdict].map(String::from);
        return (original.verdict == control.verdict).then_some(verdicts);
    }
    let untagged = original
        .frame
        .get(TYPE.start + VLAN_TAG_BYTES..)
        .map(|rest| [&original.frame[..TYPE.start], rest].concat());
    if original.has_new_tag && untagged.as_ref() == Some(&other.frame) {
        return None;
    }
    let at = first_difference(&original.frame, &other.frame, &control.frame)?;
    let [a, b] = [original, other].map(|Outcome { frame, .. }| {
        format!(
            "{} bytes; from there {}",
            frame.len(),
            hex(&frame[at..frame.len().min(at + 16)])
        )
    });
    Some([format!("the frame's bytes, from offset {at}"), a, b])
}

pub fn compare_maps([original, other, control]: &[Maps; 3]) -> Option<Difference> {
    // A user's own tc version need not have all the same maps.
    original
        .iter()
        .filter(|(name, _)| other.contains_key(*name))
        .find_map(|(name, entries)| {
            let theirs = &other[name];
            if entries == theirs {
                return None;
            }
            let controls = &control[name];
            let is_steady = entries.keys().eq(controls.keys());
            let key = entries.keys().chain(theirs.keys()).find(|key| {
                match [entries, theirs, controls].map(|map| map.get(key)) {
                    [Some(a), Some(b), Some(c)] => first_difference(a, b, c).is_some(),
                    // Where keys are made of time or chance, each run has its own.
                    [a, b, _] => is_steady && a.is_some() != b.is_some(),
                }
            })?;
            let [a, b] = [entries, theirs].map(|map| {
                map.get(key).map_or("absent or zero".into(), |value| {
                    format!("{:.128}", hex(value))
                })
            });
            Some([format!("map {name}, key {}", hex(key)), a, b])
        })
}

#[cfg(test)]
mod tests {
    use super::first_difference;

    #[test]
    fn the_control_excuses_its_own_words_and_no_others() {
        let original = [0; 16];
        let changed = |at: usize| std::array::from_fn::<u8, 16, _>(|index| u8::from(index == at));
        assert_eq!(first_difference(&original, &changed(3), &original), Some(3));
        assert_eq!(first_difference(&original, &changed(3), &changed(0)), None);
        assert_eq!(
            first_difference(&original, &changed(9), &changed(0)),
            Some(9)
        );
        assert_eq!(
            first_difference(&original, &original[..12], &original),
            Some(12)
        );
    }
}
