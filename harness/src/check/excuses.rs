//! Which differences are known beforehand, and so are conditions and no failures.

use libbpf_sys as k;
use serde::{Deserialize, Serialize};

use super::outcome::Aspect;
use super::trial::Trial;
use super::way::{Call, Parting};
use crate::model::Handover;
use crate::program::export::{Departure, Export};

/// `bpf_skb_adjust_room` leaves an Ethernet and an IP header.
const SHORTEST_AT_TC: i64 = 34;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Excuse {
    GroIsOff,
    MergedRecords,
    MergedReads,
    Tag,
    NoEthernet,
    CutShort,
    Mtu,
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
            Self::NoEthernet => "an Ethernet link",
            Self::CutShort | Self::WrittenForTc => "plain linear skbs",
            Self::Mtu => "packets within the second link's MTU",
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
            Self::Tag => "The kernel takes the tag out between XDP and tc",
            Self::NoEthernet => "XDP and tc take different bytes for the link header there",
            Self::CutShort => "With --force, the export pulls less than the program reads",
            Self::Mtu => "At tc, the kernel judges the MTU by the skb",
            Self::ResizeLimits => "The two hooks have different limits for resizing",
            Self::Regrown => {
                "At tc, bytes that were removed don't come back when the head grows again"
            }
            Self::LoadBytes => "At tc, a load that fails zeroes its buffer",
            Self::Readdressed => "A tc program isn't told its device's address",
            Self::WrittenForTc => "The program was written for tc, and XDP never meets such an skb",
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

    pub fn turn_gro_off(&self) -> bool {
        matches!(self, Self::Export(export) if export.survey.broken_by_merging().is_some())
    }

    /// For every difference of this aspect, whatever the packet.
    pub fn excuse_all(&self, handover: Handover, aspect: Aspect) -> Option<Excuse> {
        let is_export = matches!(self, Self::Export(_));
        let is_a_record = matches!(aspect, Aspect::Maps | Aspect::Events);
        match handover {
            Handover::Linear => None,
            Handover::Tagged => self.allow(Departure::Tag).then_some(Excuse::Tag),
            _ if matches!(self, Self::Original) => Some(Excuse::WrittenForTc),
            Handover::Merged if self.turn_gro_off() => Some(Excuse::GroIsOff),
            Handover::Merged
                if is_a_record && (!is_export || self.allow(Departure::MergedRecords)) =>
            {
                Some(Excuse::MergedRecords)
            }
            Handover::Merged if is_export => self
                .allow(Departure::MergedReads)
                .then_some(Excuse::MergedReads),
            Handover::NoEthernet => self
                .allow(Departure::NoEthernet)
                .then_some(Excuse::NoEthernet),
            Handover::HeadersInFragments | Handover::PayloadInFragments => {
                self.allow(Departure::CutShort).then_some(Excuse::CutShort)
            }
            _ => None,
        }
    }

    /// `calls` are those that the form at XDP made.
    pub fn excuse(
        &self,
        trial: &Trial,
        aspect: Aspect,
        parting: &Parting,
        calls: &[Call],
    ) -> Option<Excuse> {
        if let Some(excuse) = self.excuse_all(trial.handover, aspect) {
            return Some(excuse);
        }
        let is_export = matches!(self, Self::Export(_));
        let done = || calls.iter().filter(|call| !call.has_failed());
        let lengths =
            done()
                .filter_map(Call::growth)
                .scan(trial.frames[0].len() as i64, |length, growth| {
                    *length += i64::from(growth);
                    Some(*length)
                });
        let is_past_a_limit = match parting {
            Parting::NoRoom(_) => true,
            Parting::FailedAtTc(..) => lengths.min().is_some_and(|least| least < SHORTEST_AT_TC),
            _ => false,
        };
        let mut of_head = done().filter(|call| call.helper == k::BPF_FUNC_xdp_adjust_head);
        let regrows =
            of_head.any(|call| call.argument > 0) && of_head.any(|call| call.argument < 0);
        let mut loads = calls
            .iter()
            .filter(|call| call.helper == k::BPF_FUNC_xdp_load_bytes);
        let is_about_mtu =
            matches!(parting, Parting::Results(..)) && trial.handover == Handover::SmallMtu;
        [
            (is_past_a_limit, Departure::HeadLimits, Excuse::ResizeLimits),
            (is_past_a_limit, Departure::TailLimits, Excuse::ResizeLimits),
            (is_about_mtu, Departure::Mtu, Excuse::Mtu),
            (
                aspect == Aspect::Addressee,
                Departure::Readdressed,
                Excuse::Readdressed,
            ),
            (is_export && regrows, Departure::Regrown, Excuse::Regrown),
            (
                is_export && loads.any(Call::has_failed),
                Departure::LoadBytes,
                Excuse::LoadBytes,
            ),
        ]
        .into_iter()
        .find(|&(applies, departure, _)| applies && self.allow(departure))
        .map(|(.., excuse)| excuse)
    }
}
