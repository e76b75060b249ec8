//! Memory that is shared with the kernel.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering::Acquire};

use anyhow::Result;

use super::check_errno;

/// Memory that the kernel reads and writes too, so it is never lent out as a reference.
pub struct Mapping {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: a mapping belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: it is reached only through raw copies and atomics.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(super) fn new(bytes: usize, flags: i32, fd: i32, offset: i64) -> Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = flags | libc::MAP_POPULATE;
        // SAFETY: the kernel picks the address, so nothing is overwritten.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, flags, fd, offset) };
        check_errno("mmap", if start == libc::MAP_FAILED { -1 } else { 0 })?;
        Ok(Self {
            start: start.cast(),
            bytes,
        })
    }

    /// The start of a socket's ring, or of an array map's values.
    pub fn of(file: impl AsFd, bytes: usize) -> Result<Self> {
        Self::new(bytes, libc::MAP_SHARED, file.as_fd().as_raw_fd(), 0)
    }

    pub fn write(&self, address: usize, bytes: &[u8]) {
        let to = self.at(address, bytes.len());
        // SAFETY: `at` has checked the bounds.
        unsafe { to.copy_from(bytes.as_ptr(), bytes.len()) }
    }

    pub fn read(&self, address: usize, bytes: &mut [u8]) {
        let from = self.at(address, bytes.len());
        // SAFETY: `at` has checked the bounds.
        unsafe { from.copy_to(bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Reads a struct of 64-bit words that the kernel may be updating, each atomically.
    pub fn load<T: bytemuck::Pod>(&self, address: usize) -> T {
        assert!(address.is_multiple_of(8), "misaligned address");
        let mut value = T::zeroed();
        for (index, bytes) in bytemuck::bytes_of_mut(&mut value).chunks_mut(8).enumerate() {
            // SAFETY: `at` checks the bounds, and the word is aligned.
            let word = unsafe { AtomicU64::from_ptr(self.at(address + 8 * index, 8).cast()) };
            bytes.copy_from_slice(&word.load(Acquire).to_ne_bytes());
        }
        value
    }

    #[inline]
    pub(super) fn at(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset + bytes <= self.bytes, "access beyond a mapping");
        self.start.wrapping_add(offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: we made this mapping and hold the only pointers into it.
        unsafe { libc::munmap(self.start.cast(), self.bytes) };
    }
}
