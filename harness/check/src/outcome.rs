//! What one form of a program made of a trial, and how two forms can differ in that.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::frames;
use hookbench_net::program::maps;
use hookbench_rewrite::hex;

/// As far as both hooks can express it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verdict {
    Pass,
    Drop,
    /// With the device that it named, if there is no such device here.
    SentOn {
        absent_target: Option<u32>,
    },
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Drop => "drop",
            Self::SentOn { .. } => "tx or redirect",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Place {
    /// The filter behind the program, on the way to the stack.
    Stack,
    Sender,
    SecondLink,
}

/// What the kernel goes by, beside a frame's bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Marks {
    /// Of a frame that is sent on, only where it isn't the EtherType.
    pub protocol: Option<u16>,
    pub packet_type: Option<u8>,
    pub has_ethernet_header: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Output {
    pub place: Place,
    /// With any VLAN tag that the kernel holds beside it.
    pub frame: Vec<u8>,
    pub marks: Marks,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Outcome {
    /// For each run of the program.
    pub verdicts: Vec<Verdict>,
    pub outputs: Vec<Output>,
    /// Each with its map's name.
    pub events: Vec<(String, Vec<u8>)>,
}

impl Outcome {
    pub fn fate(&self) -> &'static str {
        match (
            self.outputs.first().map(|output| output.place),
            self.verdicts.first(),
        ) {
            (Some(Place::Stack), _) => "passed up",
            (Some(Place::Sender), _) => "returned",
            (Some(Place::SecondLink), _) => "redirected",
            (None, Some(Verdict::Drop)) => "dropped",
            (None, Some(Verdict::Pass)) => "passed, and seen by no filter behind",
            (None, Some(Verdict::SentOn { .. })) => "arrived nowhere",
            (None, None) => "dropped before the program",
        }
    }

    /// Our filters see one only if its tag was out already. No protocol has a use for it.
    pub fn leave_out_runts(&mut self) {
        self.outputs
            .retain(|output| !frames::is_a_runt(&output.frame));
    }

    /// Generic XDP always puts the network header behind the Ethernet header. The filter behind can't
    /// always see that: on Linux 6.12, `bpf_xdp_adjust_tail` leaves the skb's tail 14 bytes too far.
    pub fn assume_ethernet_header(&mut self) {
        for output in self
            .outputs
            .iter_mut()
            .filter(|output| output.place == Place::Stack)
        {
            output.marks.has_ethernet_header = true;
        }
    }

    /// A passed packet that misses the filter behind gets to the stack, which may answer or forward it.
    pub fn leave_out_the_stacks_own(&mut self) {
        if self.verdicts == [Verdict::Pass] {
            self.outputs.retain(|output| output.place == Place::Stack);
        }
    }

    /// A merged skb has one for all its frames.
    fn distinct_verdicts(&self) -> Vec<Verdict> {
        self.verdicts.iter().copied().dedup().collect()
    }

    fn places(&self) -> Vec<Place> {
        self.outputs.iter().map(|output| output.place).collect()
    }

    fn verdicts_in_words(&self) -> String {
        let in_words = |verdict: Verdict| match verdict {
            Verdict::SentOn {
                absent_target: Some(index),
            } => format!("redirect to ifindex {index}"),
            _ => verdict.name().into(),
        };
        match self.verdicts[..] {
            [] => self.fate().into(),
            _ => self
                .distinct_verdicts()
                .into_iter()
                .map(in_words)
                .join(", then "),
        }
    }

    fn fate_in_words(&self) -> String {
        match self.outputs.len() {
            0 | 1 => self.fate().into(),
            frames => format!("{} as {frames} frames", self.fate()),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Aspect {
    Verdict,
    Fate,
    Bytes,
    /// The one form's skb is this host's, and the other's another host's.
    Addressee,
    Marks,
    Events,
    Maps,
}

#[derive(Debug, Clone)]
pub struct Mismatch {
    pub aspect: Aspect,
    pub differs_in: String,
    pub original: String,
    pub other: String,
}

impl Mismatch {
    pub fn new(
        aspect: Aspect,
        differs_in: impl Into<String>,
        [original, other]: [String; 2],
    ) -> Self {
        Self {
            aspect,
            differs_in: differs_in.into(),
            original,
            other,
        }
    }

    /// Of the original, the other form and the control. Nothing counts in which the original
    /// differs from its control.
    pub fn of_outcomes(all @ [original, other, control]: [&Outcome; 3]) -> Option<Self> {
        let both = [original, other];
        if original.distinct_verdicts() != control.distinct_verdicts()
            || original.places() != control.places()
        {
            return None;
        }
        if original.distinct_verdicts() != other.distinct_verdicts() {
            return Some(Self::new(
                Aspect::Verdict,
                "the verdict",
                both.map(Outcome::verdicts_in_words),
            ));
        }
        if original.places() != other.places() {
            return Some(Self::new(
                Aspect::Fate,
                "what becomes of it",
                both.map(Outcome::fate_in_words),
            ));
        }
        let outputs = (0..original.outputs.len()).map(|at| all.map(|outcome| &outcome.outputs[at]));
        // The user may vouch for that one, and it mustn't hide another.
        outputs
            .filter_map(Self::of_outputs)
            .chain(Self::of_events(all))
            .min_by_key(|mismatch| mismatch.aspect == Aspect::Addressee)
    }

    fn of_outputs(all @ [original, other, control]: [&Output; 3]) -> Option<Self> {
        if let Some((at, sides)) = differing_bytes(all.map(|output| &output.frame[..])) {
            return Some(Self::new(
                Aspect::Bytes,
                format!("the frame's bytes, from offset {at}"),
                sides,
            ));
        }
        let both @ [own, theirs] = [original.marks, other.marks];
        if own == theirs || own != control.marks {
            return None;
        }
        Some(if own.protocol != theirs.protocol {
            let in_words = |marks: Marks| {
                marks
                    .protocol
                    .map_or("the frame's EtherType".into(), |protocol| {
                        format!("{protocol:#06x}")
                    })
            };
            Self::new(Aspect::Marks, "skb->protocol", both.map(in_words))
        } else if own.has_ethernet_header != theirs.has_ethernet_header {
            let in_words = |marks: Marks| {
                if marks.has_ethernet_header {
                    "behind the Ethernet header"
                } else {
                    "elsewhere"
                }
                .into()
            };
            Self::new(
                Aspect::Marks,
                "where the skb's network header is",
                both.map(in_words),
            )
        } else {
            let types = both.map(|marks| marks.packet_type.unwrap_or_default());
            let is_addressee = types == [libc::PACKET_HOST, libc::PACKET_OTHERHOST];
            let aspect = if is_addressee {
                Aspect::Addressee
            } else {
                Aspect::Marks
            };
            Self::new(aspect, "skb->pkt_type", types.map(packet_type_in_words))
        })
    }

    fn of_events(all: [&Outcome; 3]) -> Option<Self> {
        let names = all.map(|outcome| {
            outcome
                .events
                .iter()
                .map(|(name, _)| name.as_str())
                .collect_vec()
        });
        let [original, other, control] = &names;
        if original != control {
            return None;
        }
        if original != other {
            let in_words = |names: &Vec<&str>| match names.len() {
                0 => "none".into(),
                count => format!("{count}, in {}", names.iter().unique().join(", ")),
            };
            return Some(Self::new(
                Aspect::Events,
                "the events",
                [original, other].map(in_words),
            ));
        }
        original.iter().enumerate().find_map(|(index, name)| {
            let (at, sides) = differing_bytes(all.map(|outcome| &outcome.events[index].1[..]))?;
            Some(Self::new(
                Aspect::Events,
                format!("an event in {name}, from offset {at}"),
                sides,
            ))
        })
    }

    /// A user's own tc version need not have all the same maps.
    pub fn of_maps([original, other, control]: &[Maps; 3]) -> Option<Self> {
        original.iter().find_map(|(name, entries)| {
            let theirs = other.get(name).filter(|theirs| *theirs != entries)?;
            let controls = &control[name];
            let is_steady = entries.keys().eq(controls.keys());
            let key = entries.keys().chain(theirs.keys()).find(|key| {
                match [entries, theirs, controls].map(|map| map.get(key)) {
                    [Some(a), Some(b), Some(c)] => first_difference(a, b, c).is_some(),
                    // Where keys are made of chance, each run has its own.
                    [a, b, _] => is_steady && a.is_some() != b.is_some(),
                }
            })?;
            let sides = [entries, theirs].map(|map| {
                map.get(key).map_or("absent or zero".into(), |value| {
                    format!("{:.128}", hex(value))
                })
            });
            let place = if name.starts_with(GLOBAL) {
                name.clone()
            } else {
                format!("map {name}, key {}", hex(key))
            };
            Some(Self::new(Aspect::Maps, place, sides))
        })
    }
}

/// Among the maps, a global's name begins with this.
pub const GLOBAL: &str = "global ";

pub type Maps = BTreeMap<String, maps::Contents>;

fn packet_type_in_words(packet_type: u8) -> String {
    match packet_type {
        libc::PACKET_HOST => "PACKET_HOST".into(),
        libc::PACKET_BROADCAST => "PACKET_BROADCAST".into(),
        libc::PACKET_MULTICAST => "PACKET_MULTICAST".into(),
        libc::PACKET_OTHERHOST => "PACKET_OTHERHOST, which the stack drops".into(),
        other => other.to_string(),
    }
}

/// The offset, and what each of the two forms has there.
fn differing_bytes([original, other, control]: [&[u8]; 3]) -> Option<(usize, [String; 2])> {
    const BYTES_SHOWN: usize = 16;
    let at = first_difference(original, other, control)?;
    let in_words = |bytes: &[u8]| match &bytes[at..bytes.len().min(at + BYTES_SHOWN)] {
        [] => format!("{} bytes", bytes.len()),
        shown => format!("{} bytes; from there {}", bytes.len(), hex(shown)),
    };
    Some((at, [original, other].map(in_words)))
}

/// The first byte at which `other` differs from `original` while the control agrees with it.
/// A number that varies may differ in its low bytes only, so a whole 8-byte word is left out at a time.
fn first_difference(original: &[u8], other: &[u8], control: &[u8]) -> Option<usize> {
    if original == other || original.len() != control.len() {
        return None;
    }
    let is_steady = |at: usize| {
        (at & !7..original.len().min((at | 7) + 1)).all(|at| original[at] == control[at])
    };
    let in_common =
        (0..original.len().min(other.len())).find(|&at| original[at] != other[at] && is_steady(at));
    in_common.or((original.len() != other.len()).then(|| original.len().min(other.len())))
}

#[cfg(test)]
mod tests {
    use super::first_difference;

    #[test]
    fn the_control_masks_its_own_words_and_no_others() {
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
