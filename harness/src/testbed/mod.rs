//! Namespaces, links, offloads and hooks.

mod cable;
mod carrier;
mod changes;
mod device;
mod existing;
pub mod hooks;
pub mod journal;
mod mtu;
mod netlink;
mod netns;
mod offloads;
mod relatives;
mod topology;

pub use carrier::CARRIER_PATIENCE;
pub use changes::UndoStack;
pub use device::Device;
pub use netns::Netns;

pub use topology::{RECEIVER_IFINDEX, REDIRECT_IFINDEX, Testbed, park};
