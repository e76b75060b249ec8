//! The options of `vm`.

use std::path::PathBuf;
use std::time::Duration;

use super::values::{duration, named};
use hookbench_lab::vm::{Accel, GuestClock, Nic};

#[derive(clap::Args)]
pub struct VmArgs {
    /// A bzImage, a kernel build tree or an unpacked distribution kernel; the first is the baseline
    #[arg(long, required = true, value_name = "IMAGE")]
    pub kernel: Vec<PathBuf>,
    /// Measure between two emulated ports of this NIC, instead of on veth; a list is a sweep
    #[arg(long, value_delimiter = ',', value_name = "MODEL", value_parser = named::<Nic>())]
    pub nic: Vec<Nic>,
    /// What the figures count [default: time under KVM, else instructions]
    #[arg(long, value_parser = named::<GuestClock>())]
    pub clock: Option<GuestClock>,
    /// How QEMU runs the guest
    #[arg(long, default_value = "auto", value_parser = named::<Accel>())]
    pub accel: Accel,
    /// Boots of each kernel [default: 3 when comparing, else 1]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=100))]
    pub boots: Option<u8>,
    /// Give up on a boot after this long [default: 60s to start, then 2m a case, or 2m without progress in `check`]
    #[arg(long, value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Also load this module in the guest
    #[arg(long, value_name = "NAME")]
    pub module: Vec<String>,
    /// Add to the guest's kernel command line
    #[arg(long, value_name = "PARAMETERS")]
    pub append: Option<String>,
    /// `run`, `tx` or `check`, and its options
    #[arg(last = true, required = true)]
    pub command: Vec<String>,
}
