//! The changes that we make to a device, as the journal writes them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use hookbench_record::packets::Address;

/// A change that the death of this process would not undo.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Clsact,
    Filter(Direction),
    FirstFilter {
        handle: u32,
    },
    Knob {
        was: String,
    },
    /// An earlier release's journal lacks `set`.
    Mtu {
        was: u32,
        set: Option<u32>,
    },
    Ipv6Mtu {
        was: u32,
        set: u32,
    },
    /// Only those that were changed.
    Features {
        were: BTreeMap<String, bool>,
    },
    /// Those of a veth's peer, or of the loopback.
    SenderFeatures {
        were: BTreeMap<String, bool>,
    },
    Up,
    Address {
        own: Address,
        peer: Address,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Direction {
    Ingress,
    Egress,
}
