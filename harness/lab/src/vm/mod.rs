//! Boots kernels under QEMU in turn, and collects what hookbench measured inside.

mod boots;
mod cpus;
pub mod guest;
mod image;
mod initramfs;
mod nic;
mod options;
pub mod progress;
mod qemu;

pub use boots::{BootResult, boot_each_once, measure};
pub use nic::{NIC_PORTS, Nic};
pub use options::{Accel, GuestClock, GuestJob, VmOptions};
pub use qemu::find_qemu;
