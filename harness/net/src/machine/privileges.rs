//! The capabilities and kernel features that measuring needs.

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::text::field;
use hookbench_base::files::read_setting;
use hookbench_rewrite::btf::KERNEL_BTF;

/// Each has its number in `linux/capability.h`.
#[derive(Debug, Clone, Copy, PartialEq, strum::Display)]
#[strum(prefix = "CAP_", serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Capability {
    NetAdmin = 12,
    NetRaw = 13,
    SysAdmin = 21,
    Perfmon = 38,
    Bpf = 39,
}

impl Capability {
    pub const TO_MEASURE: [Self; 3] = [Self::Bpf, Self::Perfmon, Self::NetAdmin];
    /// Creating a namespace also needs CAP_SYS_ADMIN.
    pub const FOR_PRIVATE_LINK: [Self; 4] =
        [Self::Bpf, Self::Perfmon, Self::NetAdmin, Self::SysAdmin];

    /// So does opening another program's maps by id.
    pub const TO_ATTACH: [Self; 4] = Self::FOR_PRIVATE_LINK;

    fn is_granted_by(self, effective: u64) -> bool {
        let has = |capability: Self| effective & (1 << capability as u32) != 0;
        // These two were split off CAP_SYS_ADMIN, which still implies them.
        has(self) || (matches!(self, Self::Bpf | Self::Perfmon) && has(Self::SysAdmin))
    }
}

/// The error names the missing ones.
pub fn require_capabilities(needed: &[Capability]) -> Result<()> {
    let status = read_setting("/proc/self/status").unwrap_or_default();
    let digits = field(&status, "CapEff").unwrap_or_default();
    let effective = u64::from_str_radix(digits, 16).unwrap_or(0);
    let is_missing = |capability: &&Capability| !capability.is_granted_by(effective);
    let missing = needed.iter().filter(is_missing).join(", ");
    ensure!(
        missing.is_empty(),
        "missing privileges ({missing}): run it as root, for example with sudo"
    );
    Ok(())
}

pub fn require_btf() -> Result<()> {
    ensure!(
        std::fs::metadata(KERNEL_BTF).is_ok_and(|file| file.len() > 0),
        "this kernel has no BTF at {KERNEL_BTF}: use one built with CONFIG_DEBUG_INFO_BTF=y"
    );
    Ok(())
}
