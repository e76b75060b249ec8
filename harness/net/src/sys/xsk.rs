//! AF_XDP sockets and their rings. No crate offers multi-buffer and TX metadata together.

use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};
pub use libc::xdp_desc as Descriptor;

use super::{Mapping, get_option, net, set_option};

pub const CHUNK_BYTES: usize = 4096;

pub type Umem = Mapping;

/// `struct xdp_ring_offset`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct RingOffsets {
    producer: u64,
    consumer: u64,
    desc: u64,
    flags: u64,
}

/// One of a socket's four rings. We are its producer or its consumer, never both.
pub struct Ring<T> {
    mapping: Mapping,
    offsets: RingOffsets,
    size: u32,
    entries: PhantomData<T>,
}

// These run for each frame, in other codegen units, and their time is in the figures.
impl<T: Copy> Ring<T> {
    #[inline]
    fn word(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the kernel aligns these words, and both sides access them atomically.
        unsafe { AtomicU32::from_ptr(self.mapping.at(offset as usize, 4).cast()) }
    }

    #[inline]
    fn entry(&self, index: u32) -> *mut T {
        let offset =
            self.offsets.desc as usize + (index & (self.size - 1)) as usize * size_of::<T>();
        self.mapping.at(offset, size_of::<T>()).cast()
    }

    /// Entries that are produced and not yet consumed.
    #[inline]
    pub fn queued(&self) -> u32 {
        let produced = self.word(self.offsets.producer).load(Ordering::Acquire);
        produced.wrapping_sub(self.word(self.offsets.consumer).load(Ordering::Acquire))
    }

    #[inline]
    pub fn room(&self) -> u32 {
        self.size - self.queued()
    }

    pub fn needs_wakeup(&self) -> bool {
        self.word(self.offsets.flags).load(Ordering::Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }

    /// Publishes as many of `entries` as there is room for.
    #[inline]
    pub fn produce(&mut self, entries: impl Iterator<Item = T>) {
        let mut index = self.word(self.offsets.producer).load(Ordering::Relaxed);
        for entry in entries.take(self.room() as usize) {
            // SAFETY: the slot is in bounds, and ours until the producer index passes it.
            unsafe { self.entry(index).write(entry) };
            index = index.wrapping_add(1);
        }
        self.word(self.offsets.producer)
            .store(index, Ordering::Release);
    }

    /// Hands every queued entry to `each`, and returns how many there were.
    #[inline]
    pub fn consume(&mut self, mut each: impl FnMut(T)) -> u32 {
        let first = self.word(self.offsets.consumer).load(Ordering::Relaxed);
        let count = self.queued();
        for index in 0..count {
            // SAFETY: the slot is in bounds, and ours until the consumer index passes it.
            each(unsafe { self.entry(first.wrapping_add(index)).read() });
        }
        self.word(self.offsets.consumer)
            .store(first.wrapping_add(count), Ordering::Release);
        count
    }
}

pub struct Socket(OwnedFd);

impl Socket {
    /// A socket in the calling thread's namespace.
    pub fn new() -> Result<Self> {
        net::raw_socket("socket(AF_XDP)", libc::AF_XDP).map(Self)
    }

    pub fn set(&self, option: i32, value: u32) -> Result<()> {
        set_option(self, libc::SOL_XDP, option, &value)
    }

    pub fn is_zero_copy(&self) -> Result<bool> {
        let options: u32 = get_option(self, libc::SOL_XDP, libc::XDP_OPTIONS)?;
        Ok(options & libc::XDP_OPTIONS_ZEROCOPY != 0)
    }

    pub fn register_umem(&self, chunks: usize, tx_metadata_bytes: u32) -> Result<Umem> {
        let bytes = chunks * CHUNK_BYTES;
        const XDP_UMEM_TX_METADATA_LEN: u32 = 1 << 2;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let mapping = Mapping::new(bytes, flags, -1, 0)?;
        let registration = libc::xdp_umem_reg {
            addr: mapping.at(0, bytes) as u64,
            len: bytes as u64,
            chunk_size: CHUNK_BYTES as u32,
            headroom: 0,
            flags: XDP_UMEM_TX_METADATA_LEN * u32::from(tx_metadata_bytes > 0),
            tx_metadata_len: tx_metadata_bytes,
        };
        set_option(self, libc::SOL_XDP, libc::XDP_UMEM_REG, &registration)
            .context("XDP_UMEM_REG")?;
        Ok(mapping)
    }

    fn ring<T>(&self, option: i32, size: u32) -> Result<Ring<T>> {
        self.set(option, size).context("making an AF_XDP ring")?;
        self.mapped_ring(option, size)
    }

    fn mapped_ring<T>(&self, option: i32, size: u32) -> Result<Ring<T>> {
        let [rx, tx, fill, completion]: [RingOffsets; 4] =
            get_option(self, libc::SOL_XDP, libc::XDP_MMAP_OFFSETS)?;
        let (offsets, page) = match option {
            libc::XDP_RX_RING => (rx, libc::XDP_PGOFF_RX_RING),
            libc::XDP_TX_RING => (tx, libc::XDP_PGOFF_TX_RING),
            libc::XDP_UMEM_FILL_RING => (fill, libc::XDP_UMEM_PGOFF_FILL_RING as i64),
            _ => (completion, libc::XDP_UMEM_PGOFF_COMPLETION_RING as i64),
        };
        let bytes = offsets.desc as usize + size as usize * size_of::<T>();
        let mapping = Mapping::new(bytes, libc::MAP_SHARED, self.0.as_raw_fd(), page)?;
        Ok(Ring {
            mapping,
            offsets,
            size,
            entries: PhantomData,
        })
    }

    pub fn rx_ring(&self, size: u32) -> Result<Ring<Descriptor>> {
        self.ring(libc::XDP_RX_RING, size)
    }

    pub fn tx_ring(&self, size: u32) -> Result<Ring<Descriptor>> {
        self.ring(libc::XDP_TX_RING, size)
    }

    pub fn fill_ring(&self, size: u32) -> Result<Ring<u64>> {
        self.ring(libc::XDP_UMEM_FILL_RING, size)
    }

    pub fn completion_ring(&self, size: u32) -> Result<Ring<u64>> {
        self.ring(libc::XDP_UMEM_COMPLETION_RING, size)
    }

    /// With `sharing`, the flags and the UMEM are that socket's.
    pub fn bind(&self, ifindex: u32, queue: u32, flags: u16, sharing: Option<&Self>) -> Result<()> {
        let address = libc::sockaddr_xdp {
            sxdp_family: libc::AF_XDP as u16,
            sxdp_flags: sharing.map_or(flags, |_| libc::XDP_SHARED_UMEM),
            sxdp_ifindex: ifindex,
            sxdp_queue_id: queue,
            sxdp_shared_umem_fd: sharing.map_or(0, |owner| owner.0.as_raw_fd() as u32),
        };
        net::bind("bind(AF_XDP)", &self.0, &address)
    }

    /// Asks the kernel to send from the TX ring.
    pub fn kick(&self) -> nix::Result<()> {
        use nix::sys::socket::{MsgFlags, send};
        send(self.0.as_raw_fd(), &[], MsgFlags::MSG_DONTWAIT).map(drop)
    }
}

/// A socket with a second mapping of its RX ring, by which any thread can count what arrives.
pub struct CountingSocket {
    pub socket: Socket,
    ring: Ring<Descriptor>,
}

impl CountingSocket {
    /// Older kernels map a ring only before the socket is bound.
    pub fn new(socket: Socket, rx_ring_size: u32) -> Result<Self> {
        let ring = socket.mapped_ring(libc::XDP_RX_RING, rx_ring_size)?;
        Ok(Self { socket, ring })
    }

    /// Like UDP's share of `InDelivers`, it includes the frames for which the socket had no room.
    pub fn arrivals(&self) -> Result<u64> {
        let [_, _, _, ring_was_full, fill_ring_was_empty, _]: [u64; 6] =
            get_option(&self.socket, libc::SOL_XDP, libc::XDP_STATISTICS)?;
        let queued = self.ring.word(self.ring.offsets.producer);
        Ok(u64::from(queued.load(Ordering::Acquire)) + ring_was_full + fill_ring_was_empty)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
