//! Builds kernels, and boots them under QEMU to measure inside. Neither needs root.
//!
//! [`build::build`] is `hookbench kernel`. It parses each `--patch` into [`build::series::KernelPatch`]es,
//! applies them to a cached copy of the source, runs kbuild, and appends their titles to the bzImage.
//!
//! [`vm`] is `hookbench vm`. [`vm::VmOptions`] says which kernels to boot and how, and a [`vm::GuestJob`]
//! which hookbench command to run in each. The initramfs has this executable as `/init`, so the guest
//! starts in [`vm::guest::init`]. That runs the command, and sends a [`vm::guest::GuestReply`] over the
//! second serial port. [`vm::measure`] joins the replies of all boots into one record.

pub mod build;
mod bzimage;
pub mod vm;
