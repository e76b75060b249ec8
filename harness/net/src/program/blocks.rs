//! The counters of a program that counts the runs of its basic blocks.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use anyhow::{Context, Result};
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};

use crate::sys::bpf::{self, FIRST_KEY};
use hookbench_record::Coverage;

/// A 32-bit word for each block, in the one value of an array.
pub struct BlockCounters(MapHandle);

impl BlockCounters {
    pub(super) fn new(blocks: usize) -> Result<Self> {
        bpf::one_entry_map(MapType::Array, blocks * size_of::<u32>()).map(Self)
    }

    pub(super) fn fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }

    /// How often each block has run since the counts were last taken.
    pub fn take(&self) -> Result<Vec<u32>> {
        let bytes = self.0.lookup(&FIRST_KEY, MapFlags::ANY)?;
        let bytes = bytes.context("the block counters are gone")?;
        bpf::clear(&self.0)?;
        Ok(bytemuck::pod_collect_to_vec(&bytes))
    }

    pub fn take_coverage(&self) -> Result<Coverage> {
        let runs = self.take()?;
        Ok(Coverage {
            reached: runs.iter().filter(|&&count| count > 0).count(),
            blocks: runs.len(),
        })
    }
}
