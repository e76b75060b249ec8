//! The changes that we make to a device, as the journal records them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use hookbench_record::packets::Address;

/// The previous state of each netdev feature that was changed, by its ethtool name.
pub type Features = BTreeMap<String, bool>;

/// A change that would outlive this process.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum DeviceChange {
    Clsact,
    Filter(Direction),
    FirstFilter { handle: u32 },
    Knob { was: String },
    Mtu { was: u32, set: u32 },
    Ipv6Mtu { was: u32, set: u32 },
    Features { were: Features },
    // Those of a veth's peer, or of the loopback device.
    SenderFeatures { were: Features },
    Up,
    Address { own: Address, peer: Address },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Direction {
    Ingress,
    Egress,
}
