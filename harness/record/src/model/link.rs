//! The kinds of link that traffic crosses, and their settings.

use super::{Hook, Traffic, named_values};

named_values! {
    pub enum Link {
        Veth,
        Tap,
        Lo,
        // An existing device. `--dev` chooses it, and `--link` doesn't offer it.
        Dev,
    }
}

impl Link {
    /// Those that hookbench makes, in namespaces of its own.
    pub const PRIVATE: [Self; 3] = [Self::Veth, Self::Tap, Self::Lo];

    pub fn is_private(self) -> bool {
        Self::PRIVATE.contains(&self)
    }

    pub fn default_hooks(self) -> &'static [Hook] {
        match self {
            Self::Veth | Self::Lo | Self::Dev => &[
                Hook::None,
                Hook::Xdpgeneric,
                Hook::XdpgenericNolinear,
                Hook::ClsBpf,
                Hook::Tcx,
            ],
            Self::Tap => &[
                Hook::None,
                Hook::Xdpdrv,
                Hook::Xdpgeneric,
                Hook::ClsBpf,
                Hook::Tcx,
            ],
        }
    }

    pub fn default_traffic(self) -> Traffic {
        match self {
            Self::Veth | Self::Lo | Self::Dev => Traffic::TcpStream,
            Self::Tap => Traffic::UdpStream,
        }
    }

    /// `None` leaves the device's offloads as they are.
    pub fn default_offloads(self) -> Option<Offloads> {
        match self {
            Self::Veth => Some(Offloads::Wire),
            Self::Lo => Some(Offloads::Tso),
            Self::Tap | Self::Dev => None,
        }
    }

    /// Whether the receiving device's counters see every frame. A tap's miss some of what its
    /// native XDP drops, so there the program counts, and its byte counts aren't comparable.
    pub fn has_reliable_counters(self) -> bool {
        self != Self::Tap
    }
}

named_values! {
    pub enum Offloads {
        /// TSO, GSO and GRO off: every arm sees the same MTU-sized skbs
        Wire,
        /// MTU-sized frames merged by GRO, as from a physical NIC
        Gro,
        /// Unsegmented skbs, as veth gives containers
        Tso,
    }
}

named_values! {
    pub enum TapPath {
        /// Let the driver build small frames in pages, where native XDP runs before any skb
        Fast,
        /// Make it allocate an skb first
        Slow,
    }
}
