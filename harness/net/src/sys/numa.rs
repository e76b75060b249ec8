//! On which NUMA node a thread's new memory lies. That holds for what the kernel allocates for it too.

use std::ffi::{c_int, c_ulong};
use std::ptr::null;

use anyhow::{Context, Result};

use super::check;

/// The most that a kernel can be built for.
const MOST_NODES: usize = 1024;
const NODES_PER_WORD: usize = c_ulong::BITS as usize;
/// The kernel takes this for one more than the mask's bits.
const MAX_NODE: usize = MOST_NODES + 1;

type Mask = [c_ulong; MOST_NODES / NODES_PER_WORD];

/// The calling thread's, and that of what it starts, until this is dropped.
#[must_use]
pub struct MemoryPolicy {
    before: (c_int, Mask),
}

impl MemoryPolicy {
    /// Another node gives what this one hasn't free.
    pub fn prefer(node: u32) -> Result<Self> {
        Self::new(libc::MPOL_PREFERRED, node)
    }

    /// The node gives up its page cache, and then processes are killed.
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
    // SAFETY: both are writable, and the mask has as many bits as stated.
    let returned = unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut mode,
            mask.as_mut_ptr(),
            MAX_NODE,
            0usize,
            0usize,
        )
    };
    check("get_mempolicy", returned).map(|_| (mode, mask))
}

fn set(mode: c_int, mask: &Mask) -> Result<()> {
    // SAFETY: the mask has as many bits as stated.
    let returned = unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), MAX_NODE) };
    check("set_mempolicy", returned).map(drop)
}

/// Back to the node of the CPU that asks. Where this fails, no other policy could have been set.
pub(super) fn allocate_locally() {
    // SAFETY: this mode takes no mask.
    unsafe {
        libc::syscall(
            libc::SYS_set_mempolicy,
            libc::MPOL_DEFAULT,
            null::<c_ulong>(),
            0usize,
        )
    };
}
