//! The values of `--assume`: facts about a deployment that rule some differences out.

use hookbench_record::model::{HookDifference, named_values};

named_values! {
    pub enum Assumption {
        /// GRO is off on the device
        GroOff,
        /// No frame has a VLAN tag
        NoVlanTags,
        /// The device strips every VLAN tag
        TagsStripped,
        /// The device strips no VLAN tag
        TagsInFrame,
        /// Every skb is linear
        LinearSkbs,
        /// No skb is cloned
        NoClones,
        /// No other filter follows the program
        NoFilterBehind,
        /// The device has Ethernet headers
        Ethernet,
        /// No packet is over the MTU of the device that it is sent to
        WithinMtu,
        /// The device gives no CHECKSUM_COMPLETE
        NoChecksumComplete,
        /// Every frame that the program readdresses came for the device
        OwnAddress,
        /// Every resize is within both hooks' limits
        ResizesFit,
    }
}

impl Assumption {
    /// The differences between the hooks that have no effect if it holds.
    pub fn differences(self) -> &'static [HookDifference] {
        match self {
            Self::GroOff => &[HookDifference::Gro],
            Self::NoVlanTags | Self::TagsStripped | Self::TagsInFrame => {
                &[HookDifference::VlanTags]
            }
            Self::LinearSkbs => &[HookDifference::Fragments],
            Self::NoClones => &[HookDifference::Clones],
            Self::NoFilterBehind => &[HookDifference::FilterBehind],
            Self::Ethernet => &[HookDifference::NoEthernet],
            Self::WithinMtu => &[HookDifference::MtuHelpers],
            Self::NoChecksumComplete => &[HookDifference::Checksum],
            Self::OwnAddress => &[HookDifference::Readdressing],
            Self::ResizesFit => &[HookDifference::Room, HookDifference::ResizeLimits],
        }
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    #[test]
    fn the_manual_has_each_name() {
        let page = include_str!("../../../docs/check.md");
        for name in super::Assumption::VARIANTS {
            assert!(page.contains(&format!("`{name}`")), "{name}");
        }
    }
}
