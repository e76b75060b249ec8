//! Payloads that no cache holds. `sendfile` from a large file in memory puts its pages in the
//! skb without reading them, so the hook is the first to touch the bytes, as it is after DMA.

use std::fs::File;
use std::io::Write;
use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::sync::OnceLock;

use anyhow::{Context, Result};

use super::datagram::{Source, Stamps};
use super::flow::attempt;
use crate::{machine, sys};

const SMALLEST_POOL: u64 = 256 << 20;
const LARGEST_POOL: u64 = 2 << 30;
/// A pool of this many times the largest cache has pushed a page out before it comes round again.
const POOL_PER_CACHE: u64 = 4;
/// `sendfile` moves 16 pages at a time, and a datagram must go in one move wherever it starts.
pub const LARGEST_DATAGRAM: usize = 15 * 4096;

pub struct Pool {
    pub file: File,
    pub bytes: u64,
}

/// Filling it takes a while, so one serves the whole process.
pub fn pool() -> Result<&'static Pool> {
    static POOL: OnceLock<Pool> = OnceLock::new();
    if let Some(pool) = POOL.get() {
        return Ok(pool);
    }
    let wanted = POOL_PER_CACHE * machine::largest_cache_bytes().unwrap_or(0);
    let mut pool = Pool {
        file: sys::memory_file()?,
        bytes: 0,
    };
    // Every page is written, since a hole would be read as one shared page of zeros.
    let chunk = vec![0x5a; 1 << 20];
    while pool.bytes < wanted.clamp(SMALLEST_POOL, LARGEST_POOL) {
        pool.file
            .write_all(&chunk)
            .context("filling the pool of cold payloads")?;
        pool.bytes += chunk.len() as u64;
    }
    Ok(POOL.get_or_init(|| pool))
}

/// Goes through the pool, round and round.
pub struct Cursor {
    pool: &'static Pool,
    offset: u64,
}

impl Cursor {
    pub fn new() -> Result<Self> {
        Ok(Self {
            pool: pool()?,
            offset: 0,
        })
    }

    /// Sends up to `length` of the next bytes. Returns how many went.
    pub fn send(&mut self, socket: impl AsFd, length: usize) -> Result<usize> {
        if self.offset + length as u64 > self.pool.bytes {
            self.offset = 0;
        }
        let mut offset = self.offset as i64;
        let sent = nix::sys::sendfile::sendfile(socket, &self.pool.file, Some(&mut offset), length);
        self.offset = offset as u64;
        Ok(attempt(sent, "sendfile")?.unwrap_or(0))
    }
}

/// UDP datagrams from the pool, one system call each, and without time stamps.
pub struct Datagrams {
    socket: UdpSocket,
    cursor: Cursor,
    payload_bytes: usize,
}

impl Datagrams {
    pub fn new(socket: UdpSocket, payload_bytes: usize) -> Result<Self> {
        Ok(Self {
            socket,
            cursor: Cursor::new()?,
            payload_bytes,
        })
    }
}

impl Source for Datagrams {
    fn send(&mut self, count: usize, _: Option<Stamps>) -> Result<usize> {
        for sent in 0..count {
            if self.cursor.send(&self.socket, self.payload_bytes)? == 0 {
                return Ok(sent);
            }
        }
        Ok(count)
    }
}
