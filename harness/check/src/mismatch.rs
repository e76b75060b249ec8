//! Finds the first difference between the two forms' effects or maps.
//!
//! Each function takes the original's, the other form's and the control's, in that order, and
//! ignores whatever differs between the original and the control.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::effects::{Effects, SentFrame};
use crate::executor::{ORIGINAL, OTHER};
use crate::map_entry::DifferingEntry;
use crate::program::ProgramUnderTest;
use hookbench_net::program::maps;
use hookbench_rewrite::hex;

/// A program's maps by name. Each global is one too, with [`GLOBAL_PREFIX`] before its name.
pub type MapDump = BTreeMap<String, maps::Contents>;
pub const GLOBAL_PREFIX: &str = "global ";

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Aspect {
    Verdict,
    Fate,
    Bytes,
    /// Only `skb->pkt_type`: `PACKET_HOST` from the original, and `PACKET_OTHERHOST` from the other.
    OtherHost,
    SkbMeta,
    Events,
    Maps,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FormMismatch {
    pub aspect: Aspect,
    pub differs_in: String,
    pub original: String,
    pub other: String,
}

impl FormMismatch {
    pub fn new(aspect: Aspect, differs_in: &str, [original, other]: [String; 2]) -> Self {
        Self {
            aspect,
            differs_in: differs_in.into(),
            original,
            other,
        }
    }

    pub fn in_effects(all @ [original, other, control]: [&Effects; 3]) -> Option<Self> {
        let verdicts = original.distinct_verdicts();
        if verdicts != control.distinct_verdicts() || original.exits() != control.exits() {
            return None;
        }
        if verdicts != other.distinct_verdicts() {
            let sides = [original, other].map(Effects::describe_verdicts);
            return Some(Self::new(Aspect::Verdict, "the verdict", sides));
        }
        if original.exits() != other.exits() {
            let sides = [original, other].map(Effects::describe_fate);
            return Some(Self::new(Aspect::Fate, "what becomes of it", sides));
        }
        let outputs = (0..original.outputs.len()).map(|at| all.map(|effects| &effects.outputs[at]));
        // `--assume own-address` excuses `OtherHost`, which therefore must not hide another mismatch.
        outputs
            .filter_map(Self::in_output)
            .chain(Self::in_events(all))
            .min_by_key(|mismatch| mismatch.aspect == Aspect::OtherHost)
    }

    fn in_output(all: [&SentFrame; 3]) -> Option<Self> {
        let frames = all.map(|output| &output.frame[..]);
        if let Some(mismatch) = Self::in_bytes(Aspect::Bytes, "the frame's bytes", frames) {
            return Some(mismatch);
        }
        let [original, other, control] = all.map(|output| output.meta);
        if original == other || original != control {
            return None;
        }
        let mut fields = original.fields().into_iter().zip(other.fields());
        let ((name, own), (_, theirs)) = fields.find(|(own, theirs)| own != theirs)?;
        let aspect = match (name, original.pkt_type, other.pkt_type) {
            ("skb->pkt_type", libc::PACKET_HOST, libc::PACKET_OTHERHOST) => Aspect::OtherHost,
            _ => Aspect::SkbMeta,
        };
        Some(Self::new(aspect, name, [own, theirs]))
    }

    fn in_events(all: [&Effects; 3]) -> Option<Self> {
        let [original, other, control] =
            all.map(|effects| effects.events.iter().map(|(name, _)| name).collect_vec());
        if original != control {
            return None;
        }
        if original != other {
            let sides = [original, other].map(|names| match names.len() {
                0 => "none".into(),
                count => format!("{count}, in {}", names.iter().unique().join(", ")),
            });
            return Some(Self::new(Aspect::Events, "the events", sides));
        }
        original.iter().enumerate().find_map(|(index, name)| {
            let events = all.map(|effects| &effects.events[index].1[..]);
            Self::in_bytes(Aspect::Events, &format!("an event in {name}"), events)
        })
    }

    fn in_bytes(
        aspect: Aspect,
        what: &str,
        [original, other, control]: [&[u8]; 3],
    ) -> Option<Self> {
        const BYTES_SHOWN: usize = 16;
        let at = first_difference(original, other, control)?;
        let describe = |bytes: &[u8]| match &bytes[at..bytes.len().min(at + BYTES_SHOWN)] {
            [] => format!("{} bytes", bytes.len()),
            shown => format!("{} bytes; from there {}", bytes.len(), hex(shown)),
        };
        let what = format!("{what}, from offset {at}");
        Some(Self::new(aspect, &what, [original, other].map(describe)))
    }

    /// Skips a map that only one form has, as a user's port need not have them all.
    pub fn in_maps(
        [original, other, control]: &[MapDump; 3],
        programs: &[ProgramUnderTest],
    ) -> Option<Self> {
        original.iter().find_map(|(name, own)| {
            let theirs = other.get(name).filter(|theirs| *theirs != own)?;
            // If keys are made from nondeterministic values, each copy has other ones.
            let has_stable_keys = own.keys().eq(control[name].keys());
            let key = own.keys().chain(theirs.keys()).find(|key| {
                match [own, theirs, &control[name]].map(|map| map.get(key)) {
                    [Some(a), Some(b), Some(c)] => first_difference(a, b, c).is_some(),
                    [a, b, _] => has_stable_keys && a.is_some() != b.is_some(),
                }
            })?;
            let is_global = name.starts_with(GLOBAL_PREFIX);
            let layouts = [ORIGINAL, OTHER].map(|form| {
                let layout = programs[form].layout_of(name);
                layout.expect("the dump is of this program")
            });
            let entry = DifferingEntry {
                layouts: layouts.each_ref(),
                key: (!is_global).then_some(key),
                values: [own, theirs].map(|map| map.get(key)),
            };
            let copies = own.get(key).zip(control[name].get(key));
            let (place, sides) = entry
                .describe(|at| copies.is_none_or(|(own, control)| is_stable(own, control, at)));
            let kind = if is_global { "" } else { "map " };
            Some(Self::new(
                Aspect::Maps,
                &format!("{kind}{name}{place}"),
                sides,
            ))
        })
    }
}

/// A nondeterministic number may vary in its low bytes only, so the whole aligned 8-byte word is
/// unstable around each byte in which the control differs.
fn is_stable(original: &[u8], control: &[u8], at: usize) -> bool {
    let word = at & !7..original.len().min((at | 7) + 1);
    original.get(word.clone()) == control.get(word)
}

/// The offset of the first differing byte that is stable.
fn first_difference(original: &[u8], other: &[u8], control: &[u8]) -> Option<usize> {
    if original == other || original.len() != control.len() {
        return None;
    }
    let common = original.len().min(other.len());
    (0..common)
        .find(|&at| original[at] != other[at] && is_stable(original, control, at))
        .or((original.len() != other.len()).then_some(common))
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
