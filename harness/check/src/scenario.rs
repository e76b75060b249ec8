//! The receive scenarios: the skb layouts and device settings with which a packet can reach a hook.

use strum::EnumMessage;

use crate::assumption::Assumption;
use hookbench_record::model::named_values;

/// IPv6's minimum, for [`Scenario::SmallMtu`].
pub const SMALL_MTU: u32 = 1280;

named_values! {
    /// They are tested in this order. Those in which the hooks often differ come last.
    #[derive(Default)]
    pub enum Scenario {
        #[default]
        #[strum(message = "linear", detailed_message = "in a linear skb")]
        Linear,
        #[strum(message = "cloned", detailed_message = "in a cloned skb")]
        Cloned,
        #[strum(message = "headers in frags", detailed_message = "with headers in a fragment")]
        HeadersInFragments,
        #[strum(message = "payload in frags", detailed_message = "with the payload in a fragment")]
        PayloadInFragments,
        #[strum(message = "a filter behind", detailed_message = "with another filter behind")]
        FilterBehind,
        #[strum(message = "out at MTU 1280")]
        #[strum(detailed_message = "with a small MTU on the second link")]
        SmallMtu,
        #[strum(message = "after pauses")]
        #[strum(detailed_message = "when a packet is repeated at shrinking intervals")]
        AfterPauses,
        #[strum(message = "merged by GRO", detailed_message = "with GRO on")]
        Merged,
        #[strum(message = "no Ethernet header")]
        #[strum(detailed_message = "on a link with no Ethernet header")]
        NoEthernet,
        #[strum(message = "VLAN tag in frame", detailed_message = "with a VLAN tag in the frame")]
        Tagged,
        #[strum(message = "VLAN tag stripped")]
        #[strum(detailed_message = "with a VLAN tag that the NIC has stripped")]
        TagStripped,
        #[strum(message = "CHECKSUM_COMPLETE", detailed_message = "with a checksum from the NIC")]
        HardwareChecksum,
    }
}

impl Scenario {
    /// The name of its row in the report.
    pub fn label(self) -> &'static str {
        self.get_message().unwrap_or_default()
    }

    /// Completes "they differ ...".
    pub fn phrase(self) -> &'static str {
        self.get_detailed_message().unwrap_or_default()
    }

    /// It can't occur if any one of these holds.
    pub fn ruled_out_by(self) -> &'static [Assumption] {
        use Assumption::*;
        match self {
            Self::Linear | Self::AfterPauses => &[],
            Self::Cloned => &[NoClones],
            Self::HeadersInFragments | Self::PayloadInFragments => &[LinearSkbs],
            Self::FilterBehind => &[NoFilterBehind],
            Self::SmallMtu => &[WithinMtu],
            Self::Merged => &[GroOff],
            Self::NoEthernet => &[Ethernet],
            Self::Tagged => &[NoVlanTags, TagsStripped],
            Self::TagStripped => &[NoVlanTags, TagsInFrame],
            Self::HardwareChecksum => &[NoChecksumComplete],
        }
    }
}
