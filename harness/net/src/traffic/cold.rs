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

use super::datagram::{Source, Stamps};
use super::flow::attempt;
use crate::machine::{self, Topology};
use crate::sys;
use crate::testbed::Device;
use hookbench_base::files;
use hookbench_rewrite::btf::Btf;

const SMALLEST_POOL: u64 = 256 << 20;
const LARGEST_POOL: u64 = 2 << 30;
/// Half of a pool of this many times the largest cache pushes a page out before it is sent again.
const POOL_PER_CACHE: u64 = 4;
/// What a node must have beyond the pool, so that the kernel kills no one to fill it.
const SPARE_BYTES: u64 = 64 << 20;
/// `sendfile` moves 16 pages at a time, and a datagram must go in one move wherever it starts.
pub const LARGEST_DATAGRAM: usize = 15 * 4096;

/// A flow may last only a few milliseconds. So each goes on where the last one stopped: if all
/// began at one place, they would find its bytes in the cache.
pub struct Pool {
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

/// For a sender on this CPU.
pub fn pool_bytes(cpu: usize) -> u64 {
    let cache = Topology::of_this_machine()
        .cpu(cpu)
        .map(|cpu| cpu.largest_cache_bytes());
    (POOL_PER_CACHE * cache.unwrap_or(0)).clamp(SMALLEST_POOL, LARGEST_POOL)
}

/// Filling it takes a while, so one serves the whole process, whose sender stays on one CPU.
pub fn pool(cpu: usize) -> Result<&'static Pool> {
    static POOL: OnceLock<Pool> = OnceLock::new();
    if let Some(pool) = POOL.get() {
        return Ok(pool);
    }
    let wanted = pool_bytes(cpu);
    // A node that is merely preferred passes the request on while it is full of page cache.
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
    let mut pool = Pool {
        file: files::memory_file()?,
        bytes: 0,
        next_byte: 0.into(),
        netperf_stopped_at: 0.into(),
    };
    // Every page is written, since a hole would be read as one shared page of zeros.
    let chunk = vec![0x5a; 1 << 20];
    while pool.bytes < wanted {
        pool.file
            .write_all(&chunk)
            .context("filling the pool of cold payloads")?;
        pool.bytes += chunk.len() as u64;
    }
    Ok(POOL.get_or_init(|| pool))
}

impl Pool {
    /// Sends up to `length` of the next bytes, round and round. Returns how many went.
    pub fn send(&self, socket: impl AsFd, length: usize) -> Result<usize> {
        let next = self.next_byte.load(Relaxed);
        let fits = next + length as u64 <= self.bytes;
        let mut offset = if fits { next as i64 } else { 0 };
        let sent = nix::sys::sendfile::sendfile(socket, &self.file, Some(&mut offset), length);
        self.next_byte.store(offset as u64, Relaxed);
        Ok(attempt(sent, "sendfile")?.unwrap_or(0))
    }

    /// How much of the pool's start the next netperf gets. After one write, it sends that from the
    /// end backwards, so it goes on where the last one stopped. With less than half of the pool,
    /// a long flow would come round too soon.
    pub fn ring_bytes(&self) -> u64 {
        match self.netperf_stopped_at.load(Relaxed) {
            stop if stop >= self.bytes / 2 => stop,
            _ => self.bytes,
        }
    }
}

/// Notes how far a netperf got in the pool, by the payload that reached the receiver's device.
pub struct Bookmark {
    pool: &'static Pool,
    receiver: Device,
    header_bytes: u64,
    payload_before: u64,
}

impl Bookmark {
    pub fn new(pool: &'static Pool, receiver: &Device, header_bytes: usize) -> Result<Self> {
        let header_bytes = header_bytes as u64;
        Ok(Self {
            pool,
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
            let ring = self.pool.ring_bytes();
            let stop = ring - sent % ring;
            self.pool.netperf_stopped_at.store(stop, Relaxed);
        }
    }
}

fn received_payload(device: &Device, header_bytes: u64) -> Result<u64> {
    let counters = device.counters()?;
    let bytes = counters.bytes + device.uncounted_bytes()?;
    Ok(bytes.saturating_sub(counters.packets * header_bytes))
}

/// UDP datagrams from the pool, one system call each, and without time stamps.
pub struct Datagrams {
    socket: UdpSocket,
    pool: &'static Pool,
    payload_bytes: usize,
}

impl Datagrams {
    pub fn new(socket: UdpSocket, pool: &'static Pool, payload_bytes: usize) -> Self {
        Self {
            socket,
            pool,
            payload_bytes,
        }
    }
}

impl Source for Datagrams {
    fn send(&mut self, count: usize, _: Option<Stamps>) -> Result<usize> {
        for sent in 0..count {
            if self.pool.send(&self.socket, self.payload_bytes)? == 0 {
                return Ok(sent);
            }
        }
        Ok(count)
    }
}
