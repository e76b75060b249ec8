//! Reads a program's ring buffers and perf buffers, as its own daemon would.
//!
//! Without a reader, each event fails at once and wakes no one, which costs far less than in
//! production.

use std::io::{PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use libbpf_rs::{
    MapCore, MapHandle, MapType, PerfBuffer, PerfBufferBuilder, RingBuffer, RingBufferBuilder,
};
use nix::poll::{PollFd, PollFlags, poll};

use crate::program::Linked;

/// The poll timeout, for a program that uses `BPF_RB_NO_WAKEUP`.
const POLL_TIMEOUT_MS: u8 = 20;
/// For each CPU.
const PERF_PAGES: usize = 64;

/// Its thread ends when it is dropped.
pub struct EventReader {
    read: Arc<AtomicU64>,
    /// Closing it wakes the thread.
    stop: Option<PipeWriter>,
    thread: Option<JoinHandle<()>>,
}

/// A ring buffer or a perf buffer.
pub enum Buffer {
    Ring(RingBuffer<'static>),
    Perf(PerfBuffer<'static>),
}

impl EventReader {
    /// It runs on the calling thread's CPUs. `None` if there is nothing to read.
    pub fn start(linked: &Linked) -> Result<Option<Self>> {
        let read = Arc::new(AtomicU64::new(0));
        let mut buffers = Vec::new();
        for map in &linked.maps {
            let read = read.clone();
            let opened = Buffer::open(&map.handle, PERF_PAGES, move |_| {
                read.fetch_add(1, Relaxed);
            });
            buffers.extend(opened.with_context(|| format!("map {}", map.name))?);
        }
        if buffers.is_empty() {
            return Ok(None);
        }
        let (stopped, stop) = std::io::pipe()?;
        let builder = std::thread::Builder::new().name("events".into());
        let thread = builder.spawn(move || read_until(&stopped, &buffers))?;
        Ok(Some(Self {
            read,
            stop: Some(stop),
            thread: Some(thread),
        }))
    }

    /// How many events it has read so far.
    pub fn count(&self) -> u64 {
        self.read.load(Relaxed)
    }
}

impl Drop for EventReader {
    fn drop(&mut self) {
        self.stop = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// A buffer that can't be read fills up, and the program then counts its events as lost.
fn read_until(stopped: &PipeReader, buffers: &[Buffer]) {
    loop {
        let files = std::iter::once(stopped.as_fd()).chain(buffers.iter().map(Buffer::as_fd));
        let mut files: Vec<PollFd> = files.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        if poll(&mut files, POLL_TIMEOUT_MS).is_ok() && files[0].any() == Some(true) {
            return;
        }
        buffers.iter().for_each(Buffer::drain);
    }
}

impl Buffer {
    /// `None` for a map of another kind.
    pub fn open(
        map: &MapHandle,
        perf_pages: usize,
        on_event: impl Fn(&[u8]) + 'static,
    ) -> Result<Option<Self>> {
        Ok(Some(match map.map_type() {
            MapType::RingBuf => {
                let mut builder = RingBufferBuilder::new();
                builder.add(map, move |event| {
                    on_event(event);
                    0
                })?;
                Self::Ring(builder.build()?)
            }
            MapType::PerfEventArray => {
                let builder = PerfBufferBuilder::new(map).pages(perf_pages);
                let builder = builder.sample_cb(move |_, event: &[u8]| on_event(event));
                Self::Perf(builder.build()?)
            }
            _ => return Ok(None),
        }))
    }

    fn as_fd(&self) -> BorrowedFd<'_> {
        let fd = match self {
            Self::Ring(ring) => ring.epoll_fd(),
            Self::Perf(perf) => perf.epoll_fd(),
        };
        // SAFETY: the buffer keeps its epoll descriptor open for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(fd) }
    }

    pub fn drain(&self) {
        let _ = match self {
            Self::Ring(ring) => ring.consume(),
            // Only polling clears a perf buffer's readiness.
            Self::Perf(perf) => perf.poll(Duration::ZERO).and_then(|()| perf.consume()),
        };
    }
}
