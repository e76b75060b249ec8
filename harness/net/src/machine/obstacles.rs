//! Diagnoses conditions that make a system call fail with a misleading error.

use std::fmt;

use anyhow::{Result, ensure};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};

use super::kernel::kernel_version;

const OLDEST_TESTED: (u32, u32) = (6, 1);

/// Only a hint: distributions backport features, so nothing is refused because of the version.
#[derive(Debug)]
pub struct OldKernel(u32, u32);

impl OldKernel {
    pub fn running() -> Option<Self> {
        let (major, minor) = kernel_version().filter(|version| *version < OLDEST_TESTED)?;
        Some(Self(major, minor))
    }
}

impl fmt::Display for OldKernel {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (Self(major, minor), (tested_major, tested_minor)) = (self, OLDEST_TESTED);
        write!(
            out,
            "Linux {major}.{minor} may be too old, as hookbench is tested from \
             {tested_major}.{tested_minor} on"
        )
    }
}

/// Probes the verifier, because securityfs is often not mounted. Needs the same privileges as
/// measuring.
pub fn require_no_lockdown() -> Result<()> {
    let tracer = libbpf_rs::ProgramType::RawTracepoint;
    let has = |helper| tracer.is_helper_supported(helper).unwrap_or(true);
    // Only lockdown removes the second helper and leaves the first. Both came with Linux 5.5.
    ensure!(
        !has(libbpf_sys::BPF_FUNC_probe_read_user) || has(libbpf_sys::BPF_FUNC_probe_read_kernel),
        "the kernel is locked down for confidentiality, so BPF programs may not read its memory. \
         Boot it with at most lockdown=integrity, or measure in a guest with `hookbench vm`"
    );
    Ok(())
}

/// For an error in loading or attaching one of hookbench's own programs.
pub fn with_likely_cause(error: anyhow::Error) -> anyhow::Error {
    if is_out_of_files(&error) || error.is::<OldKernel>() {
        return error;
    }
    match (require_no_lockdown(), OldKernel::running()) {
        (Err(lockdown), _) => lockdown,
        (Ok(()), Some(kernel)) => error.context(kernel),
        (Ok(()), None) => error,
    }
}

/// Matches the message, since libbpf, a peer and a guest pass on no errno.
pub fn is_out_of_files(error: &anyhow::Error) -> bool {
    let text = format!("{error:#}");
    text.contains(Errno::EMFILE.desc()) || text.contains("-EMFILE")
}

pub fn advice_on_open_files() -> String {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or_default();
    let enough = (4 * limit).max(4096);
    format!(
        "Raise the limit on open files, which is {limit} here. sudo may reset it, so do that \
         inside: sudo prlimit --nofile={enough} hookbench ..."
    )
}
