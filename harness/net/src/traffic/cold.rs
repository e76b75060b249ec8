//! Payloads that no cache holds. `sendfile` from a large file in memory puts its pages in the
//! skb without reading them, so the hook is the first to touch the bytes, as it is after DMA.

use std::fs::File;
use std::io::Write;
use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use libbpf_rs::btf::BtfKind;

use super::socket::try_io;
use super::sources::{FrameSource, Stamps};
use crate::machine::{self, Topology};
use crate::sys;
use crate::testbed::Device;
use hookbench_base::files;
use hookbench_rewrite::btf::Btf;

const MIN_FILE_BYTES: u64 = 256 << 20;
const MAX_FILE_BYTES: u64 = 2 << 30;
/// The file's size over that of the largest cache. Half of it is enough to evict a page before that is
/// sent again.
const FILE_TO_CACHE_RATIO: u64 = 4;
/// The free memory that the NUMA node must keep, so that filling the file doesn't wake the OOM killer.
const SPARE_BYTES: u64 = 64 << 20;
/// `sendfile` splices 16 pages at a time, and a datagram must fit in one splice at any offset.
pub const MAX_DATAGRAM: usize = 15 * 4096;

/// The file that cold payloads come from. A flow may last only a few milliseconds, so each continues
/// where the last one stopped. If all began at the same offset, its bytes would be cached.
pub(super) struct PayloadFile {
    pub file: File,
    bytes: u64,
    next_byte: AtomicU64,
    netperf_stopped_at: AtomicU64,
}

/// Whether `sendfile` to a UDP socket reads the payload, as `ip_append_page` does for its checksum.
pub fn kernel_reads_datagrams() -> bool {
    let has = |btf: &Btf, name| btf.find(BtfKind::Func, name).is_some();
    !Btf::kernel()
        .is_ok_and(|btf| has(&btf, "skb_splice_from_iter") && !has(&btf, "ip_append_page"))
}

/// The size of the payload file for a sender on this CPU.
pub fn payload_file_bytes(cpu: usize) -> u64 {
    let cpu = Topology::of_this_machine().cpu(cpu);
    let cache = cpu.map_or(0, |cpu| cpu.largest_cache_bytes());
    (FILE_TO_CACHE_RATIO * cache).clamp(MIN_FILE_BYTES, MAX_FILE_BYTES)
}

/// Filling the file takes a while, so the process has only one. Its sender stays on one CPU.
pub(super) fn payloads(cpu: usize) -> Result<&'static PayloadFile> {
    static PAYLOADS: OnceLock<PayloadFile> = OnceLock::new();
    if let Some(payloads) = PAYLOADS.get() {
        return Ok(payloads);
    }
    let wanted = payload_file_bytes(cpu);
    // `MPOL_PREFERRED` would fall back to another node while this one is full of page cache.
    let mut _bound = None;
    if let Some(node) = machine::memory_node_of(cpu) {
        let available = machine::available_bytes(node).unwrap_or(u64::MAX);
        ensure!(
            available >= wanted + SPARE_BYTES,
            "cold payloads need {} MiB on NUMA node {node}, beside CPU {cpu}, and it has {} MiB available: \
             free some there, or choose another node's CPU with --cpus",
            (wanted + SPARE_BYTES) >> 20,
            available >> 20
        );
        _bound = Some(sys::MemoryPolicy::bind(node)?);
    }
    // Every page is written, since a hole would be read as one shared page of zeros.
    let chunk = vec![0x5a; 1 << 20];
    let bytes = wanted.next_multiple_of(chunk.len() as u64);
    let mut file = files::memory_file()?;
    for _ in (0..bytes).step_by(chunk.len()) {
        file.write_all(&chunk).context("writing cold payloads")?;
    }
    Ok(PAYLOADS.get_or_init(|| PayloadFile {
        file,
        bytes,
        next_byte: 0.into(),
        netperf_stopped_at: 0.into(),
    }))
}

impl PayloadFile {
    /// Sends up to `length` of the next bytes, wrapping round at the end. Returns how many went.
    pub fn send(&self, socket: impl AsFd, length: usize) -> Result<usize> {
        let next = self.next_byte.load(Relaxed);
        let fits = next + length as u64 <= self.bytes;
        let mut offset = if fits { next as i64 } else { 0 };
        let sent = nix::sys::sendfile::sendfile(socket, &self.file, Some(&mut offset), length);
        self.next_byte.store(offset as u64, Relaxed);
        Ok(try_io(sent, "sendfile")?.unwrap_or(0))
    }

    /// How many bytes from the file's start the next netperf gets as its send ring. After one write
    /// netperf walks that ring backwards from the end, so it continues where the last one stopped. With
    /// less than half of the file, a long flow would wrap round too soon.
    pub fn ring_bytes(&self) -> u64 {
        match self.netperf_stopped_at.load(Relaxed) {
            stop if stop >= self.bytes / 2 => stop,
            _ => self.bytes,
        }
    }
}

/// When dropped, records how far netperf got in the file, from the payload that the receiver's device
/// counted.
pub(super) struct Bookmark {
    payloads: &'static PayloadFile,
    receiver: Device,
    header_bytes: u64,
    payload_before: u64,
}

impl Bookmark {
    pub fn new(cpu: usize, receiver: &Device, header_bytes: u64) -> Result<Self> {
        Ok(Self {
            payloads: payloads(cpu)?,
            receiver: receiver.clone(),
            header_bytes,
            payload_before: received_payload(receiver, header_bytes)?,
        })
    }
}

impl Drop for Bookmark {
    fn drop(&mut self) {
        if let Ok(payload) = received_payload(&self.receiver, self.header_bytes) {
            let sent = payload.saturating_sub(self.payload_before);
            let ring = self.payloads.ring_bytes();
            let stop = ring - sent % ring;
            self.payloads.netperf_stopped_at.store(stop, Relaxed);
        }
    }
}

fn received_payload(device: &Device, header_bytes: u64) -> Result<u64> {
    let counters = device.counters()?;
    let bytes = counters.bytes + device.uncounted_bytes()?;
    Ok(bytes.saturating_sub(counters.packets * header_bytes))
}

/// Cold UDP datagrams: one system call each, and no timestamps.
pub(super) struct Datagrams {
    pub socket: UdpSocket,
    pub payloads: &'static PayloadFile,
    pub payload_bytes: usize,
}

impl FrameSource for Datagrams {
    fn send(&mut self, count: usize, _: Option<Stamps>) -> Result<usize> {
        for sent in 0..count {
            if self.payloads.send(&self.socket, self.payload_bytes)? == 0 {
                return Ok(sent);
            }
        }
        Ok(count)
    }
}
