//! The ways in which `check` hands a packet to a program.

use hookbench_record::model::named_values;

named_values! {
    /// In the order in which they are tried. Those in which the hooks often differ come last.
    #[derive(PartialOrd, Ord)]
    pub enum Handover {
        Linear,
        Cloned,
        HeadersInFragments,
        PayloadInFragments,
        FilterBehind,
        SmallMtu,
        AfterPauses,
        Merged,
        NoEthernet,
        Tagged,
        TagStripped,
        HardwareChecksum,
    }
}

impl Handover {
    /// As in "they differ ...".
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Linear => "in a linear skb",
            Self::Cloned => "in a cloned skb",
            Self::HeadersInFragments => "with headers in a fragment",
            Self::PayloadInFragments => "with the payload in a fragment",
            Self::FilterBehind => "with another filter behind",
            Self::TagStripped => "with a VLAN tag that the NIC has stripped",
            Self::SmallMtu => "with a small MTU on the second link",
            Self::AfterPauses => "when a packet comes again and again, ever sooner",
            Self::Merged => "with GRO on",
            Self::NoEthernet => "on a link with no Ethernet header",
            Self::Tagged => "with a VLAN tag in the frame",
            Self::HardwareChecksum => "with a checksum from the NIC",
        }
    }
}
