//! AF_XDP senders.

mod receiver;

pub use receiver::{LARGEST_RECEIVED, Receiver};

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use libbpf_rs::btf::BtfKind;
use nix::errno::Errno;

use super::datagram::{Source, Stamps};
use super::flows::Heads;
use super::sources::without_checksum;
use crate::sys;
use crate::sys::xsk::{CHUNK_BYTES, Descriptor, Ring, Socket, Umem};
use crate::testbed::Device;
use hookbench_base::signals;
use hookbench_record::model::{Checksum, Mode, Switch, TxCase};
use hookbench_record::packets::{self, PAYLOAD_AT, UDP_CHECKSUM_AT, UDP_HEADER_AT};
use hookbench_rewrite::btf::Btf;

const XDP_MAX_TX_SKB_BUDGET: i32 = 9;
const XDP_GENERIC_XMIT_BATCH: i32 = 10;
const RING_ENTRIES: u32 = 2048;
const STAMPED_FRAMES: usize = 1024;
/// `struct xsk_tx_metadata`, which lies just before a frame.
const METADATA_BYTES: usize = 24;
/// The kernel wants room for it ahead of every descriptor, not only a frame's first.
const HEADROOM: usize = 64;
const PIECE_BYTES: usize = CHUNK_BYTES - HEADROOM;
/// A UMEM must have a fill and a completion ring, even where one goes unused.
const UNUSED_RING_ENTRIES: u32 = 64;
/// The kernel's own budget for one system call, which is also the least that it takes.
const DEFAULT_BUDGET: u32 = 32;
/// The size that the series behind `XDP_GENERIC_XMIT_BATCH` advises.
const XMIT_BATCH: u32 = 32;
const SEND_BUFFER_BYTES: i32 = 8 << 20;
const BUSY_POLL_MICROSECONDS: u32 = 20;

#[derive(Debug, Clone, Copy, Default)]
pub struct Options {
    pub zero_copy: bool,
    pub budget: Option<u32>,
    pub xmit_batch: Option<u32>,
    pub need_wakeup: bool,
    pub busy_poll: Option<u32>,
    pub request_checksum: bool,
    pub stamped: bool,
    pub queue: u32,
}

impl Options {
    /// What a mode asks for, when it sends `batch` frames at a time.
    pub fn for_mode(mode: Mode, batch: usize) -> Self {
        Self {
            zero_copy: mode == Mode::XskZerocopy,
            budget: (mode == Mode::XskBudget).then_some(batch as u32),
            xmit_batch: (mode == Mode::XskBatch).then_some(XMIT_BATCH),
            ..Self::default()
        }
    }

    pub fn for_tx(mode: Mode, case: &TxCase) -> Self {
        Self {
            need_wakeup: case.need_wakeup == Some(Switch::On),
            busy_poll: (case.busy_poll == Some(Switch::On)).then_some(case.batch as u32),
            request_checksum: case
                .checksum
                .is_some_and(|checksum| checksum != Checksum::None),
            ..Self::for_mode(mode, case.batch)
        }
    }
}

/// What the sockets on one queue share.
struct Pool {
    umem: Umem,
    completions: Mutex<Ring<u64>>,
    _fill: Ring<u64>,
    /// Both count descriptors, of which a multi-buffer frame has several.
    submitted: AtomicU64,
    completed: AtomicU64,
}

struct Sender {
    socket: Socket,
    ring: Ring<Descriptor>,
    pool: Arc<Pool>,
    /// One frame's descriptors, as they are for the first slot.
    pieces: Vec<Descriptor>,
    /// Unstamped frames are all one copy in the UMEM, which then stays in the cache.
    slots: usize,
    next_slot: usize,
    options: Options,
    /// Where the frames differ in more than their stamps.
    heads: Option<Heads>,
}

pub fn sender(
    device: &Device,
    frame: &[u8],
    options: &Options,
    heads: Option<Heads>,
) -> Result<Box<dyn Source>> {
    let sender = open(device, frame, options, 1)?
        .pop()
        .context("no socket was opened")?;
    Ok(Box::new(Sender { heads, ..sender }))
}

/// A plain sender on the first queue, and its socket's cookie.
pub fn trial_sender(device: &Device, frame: &[u8]) -> Result<(Box<dyn Source>, u64)> {
    let sender = open(device, frame, &Options::default(), 1)?.remove(0);
    let cookie = sys::net::cookie(&sender.socket)?;
    Ok((Box::new(sender), cookie))
}

/// `threads` senders of `frame`, all on one queue.
pub fn senders(
    device: &Device,
    frame: &[u8],
    options: &Options,
    threads: usize,
) -> Result<Vec<Box<dyn Source>>> {
    let senders = open(device, frame, options, threads)?;
    Ok(senders
        .into_iter()
        .map(|sender| Box::new(sender) as _)
        .collect())
}

fn open(device: &Device, frame: &[u8], options: &Options, threads: usize) -> Result<Vec<Sender>> {
    let pieces = pieces(frame.len(), options.request_checksum);
    let slots = if options.stamped {
        STAMPED_FRAMES / pieces.len()
    } else {
        1
    };
    let first = device.netns.enter(Socket::new)?;
    let metadata_bytes = if options.request_checksum {
        METADATA_BYTES as u32
    } else {
        0
    };
    let sent_chunks = slots * pieces.len();
    let receiving_chunks = if options.zero_copy {
        receive_buffers(device)
    } else {
        0
    };
    let umem = first
        .register_umem(sent_chunks + receiving_chunks as usize, metadata_bytes)
        .with_context(|| match metadata_bytes {
            0 => "registering the UMEM, which needs CAP_IPC_LOCK or room under the memlock limit",
            _ => "registering a UMEM with TX metadata, which needs Linux 6.11",
        })?;
    let bytes = prepared(frame, options);
    for slot in 0..slots {
        umem.write(slot * pieces.len() * CHUNK_BYTES, &bytes);
    }
    let completions = Mutex::new(first.completion_ring(2 * RING_ENTRIES)?);
    let mut _fill = first.fill_ring(receiving_chunks.max(UNUSED_RING_ENTRIES))?;
    _fill.produce(
        (0..receiving_chunks as usize).map(|chunk| ((sent_chunks + chunk) * CHUNK_BYTES) as u64),
    );
    let pool = Arc::new(Pool {
        umem,
        completions,
        _fill,
        submitted: 0.into(),
        completed: 0.into(),
    });

    let mut flags = if options.zero_copy {
        libc::XDP_ZEROCOPY
    } else {
        libc::XDP_COPY
    };
    if options.need_wakeup {
        flags |= libc::XDP_USE_NEED_WAKEUP;
    }
    if pieces.len() > 1 {
        flags |= libc::XDP_USE_SG;
    }
    let mut senders = Vec::<Sender>::new();
    let mut first = Some(first);
    for _ in 0..threads {
        let socket = match first.take() {
            Some(socket) => socket,
            None => device.netns.enter(Socket::new)?,
        };
        let ring = socket.tx_ring(RING_ENTRIES)?;
        bind(
            &socket,
            (device, options.queue),
            flags,
            senders.first().map(|first| &first.socket),
        )?;
        ensure!(
            socket.is_zero_copy()? == options.zero_copy,
            "the kernel bound the socket in the other copy mode"
        );
        tune(&socket, options)?;
        senders.push(Sender {
            socket,
            ring,
            pool: pool.clone(),
            pieces: pieces.clone(),
            slots,
            next_slot: 0,
            options: *options,
            heads: None,
        });
    }
    Ok(senders)
}

/// In zero-copy mode the queue receives into the UMEM too. A driver that can't fill its ring from
/// there keeps trying, and takes a whole CPU.
fn receive_buffers(device: &Device) -> u32 {
    const USUAL_RING: u32 = 1024;
    let ring = device
        .ethtool()
        .rings()
        .map_or(USUAL_RING, |(receiving, _)| receiving);
    (ring + UNUSED_RING_ENTRIES).next_power_of_two()
}

fn pieces(length: usize, has_metadata: bool) -> Vec<Descriptor> {
    let piece = |(chunk, from): (usize, usize)| {
        let continued = if from + PIECE_BYTES < length {
            libc::XDP_PKT_CONTD
        } else {
            0
        };
        let metadata = if chunk == 0 && has_metadata {
            libc::XDP_TX_METADATA
        } else {
            0
        };
        let addr = chunk * CHUNK_BYTES + HEADROOM;
        let len = PIECE_BYTES.min(length - from);
        Descriptor {
            addr: addr as u64,
            len: len as u32,
            options: continued | metadata,
        }
    };
    (0..length)
        .step_by(PIECE_BYTES)
        .enumerate()
        .map(piece)
        .collect()
}

/// A slot's chunks: in each the headroom, with any metadata at its end, and a piece of the frame.
fn prepared(frame: &[u8], options: &Options) -> Vec<u8> {
    let mut headroom = [0; HEADROOM];
    let mut frame = if options.stamped {
        without_checksum(frame)
    } else {
        frame.to_vec()
    };
    if options.request_checksum {
        let metadata = &mut headroom[HEADROOM - METADATA_BYTES..];
        metadata[..8].copy_from_slice(&u64::from(libc::XDP_TXMD_FLAGS_CHECKSUM).to_ne_bytes());
        metadata[8..10].copy_from_slice(&(UDP_HEADER_AT as u16).to_ne_bytes());
        metadata[10..12].copy_from_slice(&((UDP_CHECKSUM_AT - UDP_HEADER_AT) as u16).to_ne_bytes());
        let partial = packets::pseudo_header_sum(&frame);
        frame[UDP_CHECKSUM_AT..PAYLOAD_AT].copy_from_slice(&partial);
    }
    frame
        .chunks(PIECE_BYTES)
        .flat_map(|piece| [&headroom, piece].concat())
        .collect()
}

/// A queue stays busy for a moment after its last socket has closed.
fn bind(
    socket: &Socket,
    (device, queue): (&Device, u32),
    flags: u16,
    sharing: Option<&Socket>,
) -> Result<()> {
    let bound = signals::wait_for(Duration::from_secs(5), || {
        match socket.bind(device.ifindex, queue, flags, sharing) {
            Ok(()) => Ok(Some(())),
            Err(error) => match sys::errno(&error) {
                Some(libc::EBUSY) => Ok(None),
                Some(libc::EOPNOTSUPP) if flags & libc::XDP_ZEROCOPY != 0 => {
                    bail!(
                        "the {} driver has no zero-copy AF_XDP",
                        device.ethtool().driver()?
                    )
                }
                Some(libc::EINVAL) if flags & libc::XDP_ZEROCOPY != 0 => {
                    bail!(
                        "the {} driver refuses zero-copy AF_XDP on queue {queue} of this device, at this MTU",
                        device.ethtool().driver()?
                    )
                }
                Some(libc::EINVAL) if flags & libc::XDP_USE_SG != 0 => {
                    bail!(
                        "a frame above {} bytes needs multi-buffer AF_XDP (Linux 6.6)",
                        PIECE_BYTES
                    )
                }
                _ => Err(error),
            },
        }
    })?;
    bound.with_context(|| {
        format!(
            "another AF_XDP socket holds queue {queue} of {}",
            device.name
        )
    })
}

fn tune(socket: &Socket, options: &Options) -> Result<()> {
    // A driver holds frames against the send buffer until it has sent them.
    let _ = sys::set_option(
        socket,
        libc::SOL_SOCKET,
        libc::SO_SNDBUFFORCE,
        &SEND_BUFFER_BYTES,
    );
    if let Some(budget) = options.budget {
        let set = socket.set(
            XDP_MAX_TX_SKB_BUDGET,
            budget.clamp(DEFAULT_BUDGET, RING_ENTRIES),
        );
        set.context("this kernel lacks XDP_MAX_TX_SKB_BUDGET (Linux 6.17)")?;
    }
    if let Some(batch) = options.xmit_batch {
        ensure!(
            has_xmit_batch(),
            "this kernel lacks the unmerged XDP_GENERIC_XMIT_BATCH"
        );
        socket
            .set(XDP_GENERIC_XMIT_BATCH, batch)
            .context("XDP_GENERIC_XMIT_BATCH")?;
    }
    if let Some(budget) = options.busy_poll {
        for (name, value) in [
            (libc::SO_PREFER_BUSY_POLL, 1),
            (libc::SO_BUSY_POLL, BUSY_POLL_MICROSECONDS),
            (libc::SO_BUSY_POLL_BUDGET, budget),
        ] {
            sys::set_option(socket, libc::SOL_SOCKET, name, &value)
                .context("turning on busy polling")?;
        }
    }
    Ok(())
}

/// The option's number may go to something else upstream, so its state is looked for in BTF.
fn has_xmit_batch() -> bool {
    static FOUND: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        let has = |btf: &Btf, name| btf.member_offset(BtfKind::Struct, name, "generic_xmit_batch");
        Btf::kernel().is_ok_and(|btf| has(&btf, "xdp_sock").or(has(&btf, "xsk_batch")).is_some())
    });
    *FOUND
}

impl Sender {
    /// Kicks for as long as that empties the ring, and collects completions.
    fn flush(&mut self) -> Result<()> {
        loop {
            let before = self.ring.queued();
            let is_awake = self.options.need_wakeup
                && self.options.busy_poll.is_none()
                && !self.ring.needs_wakeup();
            match if is_awake { Ok(()) } else { self.socket.kick() } {
                // EAGAIN is the budget running out. EBUSY is a dropped frame, which the counts show.
                Ok(()) | Err(Errno::EAGAIN | Errno::EBUSY | Errno::ENOBUFS | Errno::EINTR) => {}
                Err(error) => return Err(error).context("sending with AF_XDP"),
            }
            if self.ring.queued() == 0 || self.ring.queued() == before {
                break;
            }
        }
        if let Ok(mut completions) = self.pool.completions.try_lock() {
            self.pool
                .completed
                .fetch_add(completions.consume(drop).into(), Relaxed);
        }
        Ok(())
    }

    fn in_flight(&self) -> usize {
        self.pool
            .submitted
            .load(Relaxed)
            .saturating_sub(self.pool.completed.load(Relaxed)) as usize
    }
}

impl Source for Sender {
    fn send(&mut self, count: usize, stamps: Option<Stamps>) -> Result<usize> {
        let per_frame = self.pieces.len();
        let mut count = count.min(self.ring.room() as usize / per_frame);
        let first = self.next_slot;
        let slots = self.slots;
        let address = |frame: usize| (first + frame) % slots * per_frame * CHUNK_BYTES;
        if let Some(stamps) = stamps {
            count = count.min(slots.saturating_sub(self.in_flight().div_ceil(per_frame)));
            for frame in 0..count {
                let start = address(frame) + HEADROOM;
                match &mut self.heads {
                    Some(heads) => self.pool.umem.write(start, heads.next(stamps.of(frame))),
                    None => self.pool.umem.write(start + PAYLOAD_AT, &stamps.of(frame)),
                }
            }
        }
        self.pool
            .submitted
            .fetch_add((count * per_frame) as u64, Relaxed);
        if let ([only], 1) = (&self.pieces[..], slots) {
            self.ring.produce(std::iter::repeat_n(*only, count));
        } else {
            let moved = |frame| {
                self.pieces.iter().map(move |p| Descriptor {
                    addr: p.addr + address(frame) as u64,
                    ..*p
                })
            };
            self.ring.produce((0..count).flat_map(moved));
        }
        self.next_slot = (first + count) % slots;
        self.flush()?;
        Ok(count)
    }

    fn seek(&mut self, frame: u64) -> Result<()> {
        self.heads.iter_mut().for_each(|heads| heads.seek(frame));
        Ok(())
    }

    fn finish(&mut self) -> Result<Option<u64>> {
        let mut last_progress = (Instant::now(), self.pool.completed.load(Relaxed));
        while self.in_flight() > 0 && last_progress.0.elapsed() < Duration::from_secs(1) {
            self.flush()?;
            std::thread::yield_now();
            let completed = self.pool.completed.load(Relaxed);
            if completed != last_progress.1 {
                last_progress = (Instant::now(), completed);
            }
        }
        Ok(Some(
            self.pool.completed.load(Relaxed) / self.pieces.len() as u64,
        ))
    }
}
