//! What an export must know of its device, and can't find out at tc.

use serde::{Deserialize, Serialize};

/// The default is for a device of which nothing is known.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceTraits {
    pub address: Option<[u8; 6]>,
    /// Whether such a tag is out of the frame before generic XDP would run.
    pub strips_8021q: bool,
    pub strips_8021ad: bool,
    /// Whether its GSO skbs are all made by its own GRO, which generic XDP bypasses.
    pub gso_is_from_gro: Option<bool>,
}
