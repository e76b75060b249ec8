//! Namespaces, links, offloads and hooks.

mod changes;
mod device;
mod existing;
pub mod hooks;
pub mod journal;
mod netlink;
mod netns;
mod offloads;
mod topology;

pub use changes::UndoStack;
pub use device::Device;
pub use netns::Netns;

pub use topology::{RECEIVER_IFINDEX, REDIRECT_IFINDEX, Testbed, park};
