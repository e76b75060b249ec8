//! What to boot, and what to run in it.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::nic::Nic;
use hookbench_base::error::ensure_usage;
use hookbench_net::machine::has_cpu_flag;
use hookbench_record::model::{Unit, named_values};

named_values! {
    pub enum GuestClock {
        /// Nanoseconds, under KVM
        Time,
        /// Instructions, counted by the emulator: repeatable, but blind to caches
        Instructions,
    }
}

named_values! {
    pub enum Accel {
        /// KVM if the CPU has vmx or svm, unless instructions are counted
        Auto,
        Kvm,
        Tcg,
    }
}

pub struct VmOptions {
    /// The first is the baseline.
    pub kernels: Vec<PathBuf>,
    /// Empty for veth.
    pub nics: Vec<Nic>,
    pub clock: Option<GuestClock>,
    pub accel: Accel,
    /// Per kernel and NIC.
    pub boots: Option<usize>,
    /// Per boot.
    pub timeout: Option<Duration>,
    pub modules: Vec<String>,
    /// More kernel parameters.
    pub append: String,
}

/// The hookbench command that a guest runs, and what it needs from the host.
#[derive(Default)]
pub struct GuestJob {
    pub arguments: Vec<String>,
    pub files: Vec<PathBuf>,
    pub executables: Vec<PathBuf>,
    pub needs_cold_pool: bool,
    /// The default timeout grows with `cases` and `duration`.
    pub cases: usize,
    pub duration: Option<Duration>,
    /// The estimated size of one boot's result.
    pub expected_bytes: u64,
}

impl VmOptions {
    /// Each NIC model gets its own boots. `None` stands for veth.
    pub(super) fn links(&self) -> Vec<Option<Nic>> {
        let nics = self.nics.iter().copied().unique().map(Some);
        nics.pad_using(1, |_| None).collect()
    }

    /// Time is measured under KVM and instructions under TCG, never the other way round.
    pub fn unit(&self) -> Result<Unit> {
        let wants_time = self.clock == Some(GuestClock::Time);
        let wants_instructions = self.clock == Some(GuestClock::Instructions);
        let needs_kvm = wants_time || self.accel == Accel::Kvm;
        let refusal = "emulated times mean nothing, so --clock time needs KVM";
        if wants_instructions || self.accel == Accel::Tcg || !self.nics.is_empty() {
            let conflict = if !self.nics.is_empty() {
                "an emulated NIC's times mean nothing, so --nic counts instructions, without KVM"
            } else if wants_instructions {
                "--clock instructions needs the emulator, not --accel kvm"
            } else {
                &format!("{refusal}: use --clock instructions")
            };
            ensure_usage!(!needs_kvm, "{conflict}");
            return Ok(Unit::Instructions);
        }
        let open_kvm = || {
            let is_supported = has_cpu_flag("vmx") || has_cpu_flag("svm");
            ensure!(
                is_supported || self.accel == Accel::Kvm,
                "{refusal}, and this CPU shows neither vmx nor svm: use --clock instructions"
            );
            let device = File::options().read(true).write(true).open("/dev/kvm");
            device.context("can't open /dev/kvm")
        };
        match open_kvm() {
            Ok(_) => Ok(Unit::Ns),
            Err(error) if needs_kvm => Err(error),
            Err(_) => Ok(Unit::Instructions),
        }
    }
}
