//! Which differences are known beforehand, and so are conditions and no failures.

use serde::{Deserialize, Serialize};

use super::circumstances::Circumstances;
use super::outcome::Aspect;
use crate::model::Handover;
use crate::program::export::{Departure, Export};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Excuse {
    GroIsOff,
    MergedRecords,
    MergedReads,
    Tag,
    StrippedTag,
    NoEthernet,
    CutShort,
    Mtu,
    OverMtu,
    ResizeLimits,
    Regrown,
    LoadBytes,
    Readdressed,
    WrittenForTc,
}

impl Excuse {
    /// What must hold for it not to show.
    pub fn as_condition(self) -> &'static str {
        match self {
            Self::GroIsOff | Self::MergedRecords | Self::MergedReads => "GRO off",
            Self::Tag => "no VLAN tag in the frame",
            Self::StrippedTag => "no VLAN tag that the NIC has stripped",
            Self::NoEthernet => "an Ethernet link",
            Self::CutShort => "linear skbs",
            Self::WrittenForTc => "plain linear skbs, and no filter behind",
            Self::Mtu | Self::OverMtu => "packets within the second link's MTU",
            Self::ResizeLimits => "resizing within both hooks' limits",
            Self::Regrown => "no use of bytes that were removed",
            Self::LoadBytes => "no use of a failed load's buffer",
            Self::Readdressed => "frames that come for this host's address",
        }
    }

    pub fn in_words(self) -> &'static str {
        match self {
            Self::GroIsOff => "The commands that `export` prints turn GRO off",
            Self::MergedRecords => "At tc, a merged skb is counted or reported once",
            Self::MergedReads => "At tc, the program sees only the first of the merged packets",
            Self::Tag => {
                "The kernel takes the tag out between XDP and tc, so code that looks for it in the frame finds none there"
            }
            Self::StrippedTag => "The form at tc sees such a tag, and XDP doesn't",
            Self::NoEthernet => "XDP and tc take different bytes for the link header there",
            Self::CutShort => "With --force, the export pulls less than the program reads",
            Self::Mtu => "At tc, bpf_fib_lookup judges the skb's own length",
            Self::OverMtu => {
                "Generic XDP drops a frame that is too long for its target, and tc hands it to the driver"
            }
            Self::ResizeLimits => "The two hooks have different limits for resizing",
            Self::Regrown => {
                "At tc, bytes that were removed don't come back when the head grows again"
            }
            Self::LoadBytes => "At tc, a load that fails zeroes its buffer",
            Self::Readdressed => "A tc program isn't told its device's address",
            Self::WrittenForTc => {
                "The program was written for tc, where that can change what it does"
            }
        }
    }
}

/// What the form at tc is.
pub enum Rules {
    /// As `export` writes it, and taken to be attached by the commands that it prints.
    Export(Export),
    /// It gets the export's caveats, but nothing says that GRO is off for it. `None` if there is
    /// no export to go by.
    Port(Option<Export>),
    Original,
}

impl Rules {
    fn allow(&self, departure: Departure) -> bool {
        match self {
            Self::Export(export) | Self::Port(Some(export)) => export.has(departure),
            Self::Port(None) | Self::Original => departure != Departure::CutShort,
        }
    }

    pub fn is_export(&self) -> bool {
        matches!(self, Self::Export(_))
    }

    pub fn turn_gro_off(&self) -> bool {
        matches!(self, Self::Export(export) if export.survey.broken_by_merging().is_some())
    }

    /// For every difference of this aspect, whatever the packet.
    pub fn excuse_all(&self, handover: Handover, aspect: Aspect) -> Option<Excuse> {
        let is_a_record = matches!(aspect, Aspect::Maps | Aspect::Events);
        let is_a_mark = matches!(aspect, Aspect::Marks | Aspect::Addressee);
        match handover {
            Handover::Linear
            | Handover::TagStripped
            | Handover::SmallMtu
            | Handover::AfterPauses => None,
            Handover::Tagged => self.allow(Departure::Tag).then_some(Excuse::Tag),
            // There XDP takes an IP header for an Ethernet one, and a port may well know better.
            Handover::NoEthernet => (self.allow(Departure::NoEthernet)
                || !self.is_export() && !is_a_mark)
                .then_some(Excuse::NoEthernet),
            _ if matches!(self, Self::Original) => Some(Excuse::WrittenForTc),
            Handover::Merged if self.turn_gro_off() => Some(Excuse::GroIsOff),
            Handover::Merged
                if is_a_record && (!self.is_export() || self.allow(Departure::MergedRecords)) =>
            {
                Some(Excuse::MergedRecords)
            }
            Handover::Merged if self.is_export() => self
                .allow(Departure::MergedReads)
                .then_some(Excuse::MergedReads),
            Handover::HeadersInFragments | Handover::PayloadInFragments => {
                self.allow(Departure::CutShort).then_some(Excuse::CutShort)
            }
            _ => None,
        }
    }

    pub fn excuse(&self, case: &Circumstances) -> Option<Excuse> {
        if let Some(excuse) = self.excuse_all(case.trial.handover, case.aspect) {
            return Some(excuse);
        }
        let is_export = self.is_export();
        let is_past_a_limit = case.is_past_a_limit(is_export);
        [
            (is_past_a_limit, Departure::HeadLimits, Excuse::ResizeLimits),
            (is_past_a_limit, Departure::TailLimits, Excuse::ResizeLimits),
            (case.is_too_long_for_a_route(), Departure::Mtu, Excuse::Mtu),
            (case.is_sent_over_mtu(), Departure::OverMtu, Excuse::OverMtu),
            (
                case.is_readdressed(),
                Departure::Readdressed,
                Excuse::Readdressed,
            ),
            (
                is_export && case.regrows(),
                Departure::Regrown,
                Excuse::Regrown,
            ),
            (
                is_export && case.has_failed_load(),
                Departure::LoadBytes,
                Excuse::LoadBytes,
            ),
        ]
        .into_iter()
        .find(|&(applies, departure, _)| applies && self.allow(departure))
        .map(|(.., excuse)| excuse)
    }
}
