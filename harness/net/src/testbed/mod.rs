//! Network namespaces, devices, and the changes that a run makes to them.
//!
//! A [`Testbed`] is the set of devices that a run uses. A [`Device`] is one interface in a
//! [`Netns`], and its methods are spread over the files here by subject.
//!
//! A private testbed lives in anonymous namespaces, which the kernel destroys when we exit. Each
//! [`DeviceChange`] to an existing device goes on an [`UndoStack`], and before that into the device's
//! journal, so that it can be undone even after SIGKILL.

mod addresses;
mod cable;
mod carrier;
mod change;
mod checking;
mod counters;
mod cross_netns;
mod device;
mod existing;
mod gso;
pub mod hooks;
mod journal;
mod mtu;
mod netlink;
mod netns;
mod offloads;
mod parking;
mod queues;
mod repair;
mod router;
mod stacking;
mod tc;
mod topology;
mod undo;
mod vlan;

pub use carrier::CARRIER_TIMEOUT;
pub use change::DeviceChange;
pub use checking::CheckBed;
pub(crate) use counters::LOOPBACK_IFINDEX;
pub use device::Device;
pub use hooks::TcAttachment;
pub use journal::folder as journal_folder;
pub use netlink_packet_route::link::XdpAttached;
pub use netns::Netns;
pub use parking::Parking;
pub use repair::left_changed;
pub use topology::{RECEIVER_IFINDEX, Testbed, redirect_ifindex};
pub use undo::UndoStack;
