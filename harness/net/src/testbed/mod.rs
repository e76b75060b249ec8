//! Namespaces, links, offloads and hooks.

mod cable;
mod carrier;
mod change;
mod checking;
mod counters;
mod device;
mod elsewhere;
mod existing;
mod first;
pub mod hooks;
mod journal;
mod mtu;
mod netlink;
mod netns;
mod offloads;
mod queues;
mod relatives;
mod repair;
mod router;
mod senders;
mod snmp;
mod tags;
mod topology;
mod undo;

pub use carrier::CARRIER_PATIENCE;
pub use change::Change;
pub use checking::CheckBed;
pub use device::Device;
pub use first::Placement;
pub use journal::folder as journal_folder;
pub use netns::Netns;
pub use repair::left_changed;
pub use undo::UndoStack;

pub use topology::{REDIRECT_IFINDEX, Testbed, park};
