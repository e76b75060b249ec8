//! A thread's NUMA memory policy, which also governs what the kernel allocates on its behalf.

use std::ffi::{c_int, c_ulong};

use anyhow::{Context, Result};

use super::check_errno;

/// The largest `MAX_NUMNODES` that a kernel can have.
const MAX_NODES: usize = 1024;
const NODES_PER_WORD: usize = c_ulong::BITS as usize;
/// The `maxnode` argument, which the kernel takes as one more than the mask's bits.
const MAXNODE_ARG: usize = MAX_NODES + 1;

type Mask = [c_ulong; MAX_NODES / NODES_PER_WORD];

/// Applies to the calling thread and to the threads that it starts, until dropped.
#[must_use]
pub struct MemoryPolicy {
    before: (c_int, Mask),
}

impl MemoryPolicy {
    /// Falls back to another node when this one has no free memory.
    pub fn prefer(node: u32) -> Result<Self> {
        Self::new(libc::MPOL_PREFERRED, node)
    }

    /// Never falls back: the kernel reclaims the node's page cache, and then invokes the OOM
    /// killer.
    pub fn bind(node: u32) -> Result<Self> {
        Self::new(libc::MPOL_BIND, node)
    }

    fn new(mode: c_int, node: u32) -> Result<Self> {
        let mut mask = Mask::default();
        mask[node as usize / NODES_PER_WORD] = 1 << (node as usize % NODES_PER_WORD);
        let changed = get().and_then(|before| set(mode, &mask).map(|()| Self { before }));
        changed.with_context(|| {
            format!(
                "keeping memory on NUMA node {node}, which a container's seccomp profile must allow"
            )
        })
    }
}

impl Drop for MemoryPolicy {
    fn drop(&mut self) {
        let (mode, mask) = &self.before;
        let _ = set(*mode, mask);
    }
}

fn get() -> Result<(c_int, Mask)> {
    let (mut mode, mut mask) = (0, Mask::default());
    let (call, out) = (libc::SYS_get_mempolicy, mask.as_mut_ptr());
    // SAFETY: both are writable, and the mask has as many bits as stated.
    let returned = unsafe { libc::syscall(call, &raw mut mode, out, MAXNODE_ARG, 0usize, 0usize) };
    check_errno("get_mempolicy", returned).map(|_| (mode, mask))
}

fn set(mode: c_int, mask: &Mask) -> Result<()> {
    // SAFETY: the mask has as many bits as stated.
    let returned =
        unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), MAXNODE_ARG) };
    check_errno("set_mempolicy", returned).map(drop)
}

/// Restores local allocation. If this fails, no other policy could have been set either.
pub(super) fn allocate_locally() {
    // SAFETY: this mode takes no mask.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_DEFAULT, 0usize, 0usize) };
}
