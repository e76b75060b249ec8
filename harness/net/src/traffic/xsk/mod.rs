//! AF_XDP senders.

mod receiver;

pub use receiver::{MAX_RECEIVED_FRAME, XskReceiver};

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use libbpf_rs::btf::BtfKind;
use libc::{SOL_SOCKET, XDP_COPY, XDP_PKT_CONTD, XDP_TX_METADATA, XDP_USE_SG, XDP_ZEROCOPY};
use nix::errno::Errno;

use super::flows::FlowHeaders;
use super::sources::{FrameSource, Stamps, template};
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
/// Room for the metadata, which `xp_aligned_validate_desc` requires ahead of every descriptor, and not
/// only a frame's first.
const HEADROOM: usize = 64;
const PIECE_BYTES: usize = CHUNK_BYTES - HEADROOM;
/// A UMEM must have a fill and a completion ring, even where one goes unused.
const UNUSED_RING_ENTRIES: u32 = 64;
/// The kernel's default budget for one system call, which is also the minimum that it accepts.
const DEFAULT_BUDGET: u32 = 32;
/// The batch size that the `XDP_GENERIC_XMIT_BATCH` patch series recommends.
const XMIT_BATCH: u32 = 32;
const SEND_BUFFER_BYTES: i32 = 8 << 20;
const BUSY_POLL_MICROSECONDS: u32 = 20;

#[derive(Debug, Clone, Copy, Default)]
pub struct XskOptions {
    pub zero_copy: bool,
    pub budget: Option<u32>,
    pub xmit_batch: Option<u32>,
    pub need_wakeup: bool,
    pub busy_poll: Option<u32>,
    pub request_checksum: bool,
    pub stamped: bool,
    pub queue: u32,
}

impl XskOptions {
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
            request_checksum: !matches!(case.checksum, None | Some(Checksum::None)),
            ..Self::for_mode(mode, case.batch)
        }
    }
}

/// What the sockets on one queue share: the user-space side of the kernel's `xsk_buff_pool`.
struct BufferPool {
    umem: Umem,
    completions: Mutex<Ring<u64>>,
    _fill: Ring<u64>,
    /// Both count descriptors, of which a multi-buffer frame has several.
    submitted: AtomicU64,
    completed: AtomicU64,
}

pub struct XskSender {
    pub socket: Socket,
    ring: Ring<Descriptor>,
    pool: Arc<BufferPool>,
    /// One frame's descriptors, as they are for the first slot.
    pieces: Vec<Descriptor>,
    /// The copies of the frame in the UMEM. Frames without timestamps all share one, which stays
    /// cached.
    slots: usize,
    next_slot: usize,
    options: XskOptions,
    /// Only if the frames differ in more than their timestamps.
    headers: Option<FlowHeaders>,
}

pub fn sender(
    device: &Device,
    frame: &[u8],
    options: &XskOptions,
    headers: Option<FlowHeaders>,
) -> Result<Box<dyn FrameSource>> {
    let sender = senders(device, frame, options, 1)?.remove(0);
    Ok(Box::new(XskSender { headers, ..sender }))
}

/// `count` senders of `frame`, all on one queue.
pub fn senders(
    device: &Device,
    frame: &[u8],
    options: &XskOptions,
    count: usize,
) -> Result<Vec<XskSender>> {
    let pieces = pieces(frame.len(), options.request_checksum);
    let slots = if options.stamped {
        STAMPED_FRAMES / pieces.len()
    } else {
        1
    };
    let first = device.netns.enter(Socket::new)?;
    let metadata_bytes = METADATA_BYTES as u32 * u32::from(options.request_checksum);
    let tx_chunks = slots * pieces.len();
    let (rx_chunks, mut flags) = match options.zero_copy {
        true => (receive_buffers(device), XDP_ZEROCOPY),
        false => (0, XDP_COPY),
    };
    let chunks = tx_chunks + rx_chunks as usize;
    let umem = first.register_umem(chunks, metadata_bytes);
    let umem = umem.context(match metadata_bytes {
        0 => "registering the UMEM, which needs CAP_IPC_LOCK or room under the memlock limit",
        _ => "registering a UMEM with TX metadata, which needs Linux 6.11",
    })?;
    let bytes = prepared(frame, options);
    for slot in 0..slots {
        umem.write(slot * pieces.len() * CHUNK_BYTES, &bytes);
    }
    let completions = Mutex::new(first.completion_ring(2 * RING_ENTRIES)?);
    let mut _fill = first.fill_ring(rx_chunks.max(UNUSED_RING_ENTRIES))?;
    _fill.produce((tx_chunks..chunks).map(|chunk| (chunk * CHUNK_BYTES) as u64));
    let pool = Arc::new(BufferPool {
        umem,
        completions,
        _fill,
        submitted: 0.into(),
        completed: 0.into(),
    });

    if options.need_wakeup {
        flags |= libc::XDP_USE_NEED_WAKEUP;
    }
    if pieces.len() > 1 {
        flags |= XDP_USE_SG;
    }
    let mut senders = Vec::<XskSender>::new();
    let mut first = Some(first);
    for _ in 0..count {
        let open = || device.netns.enter(Socket::new);
        let socket = first.take().map_or_else(open, Ok)?;
        let ring = socket.tx_ring(RING_ENTRIES)?;
        let sharing = senders.first().map(|first| &first.socket);
        bind(&socket, (device, options.queue), flags, sharing)?;
        ensure!(
            socket.is_zero_copy()? == options.zero_copy,
            "the kernel bound the socket in the other copy mode"
        );
        tune(&socket, options)?;
        senders.push(XskSender {
            socket,
            ring,
            pool: pool.clone(),
            pieces: pieces.clone(),
            slots,
            next_slot: 0,
            options: *options,
            headers: None,
        });
    }
    Ok(senders)
}

/// In zero-copy mode the queue receives into the UMEM too. A driver that can't fill its ring from
/// there keeps trying, and takes a whole CPU.
fn receive_buffers(device: &Device) -> u32 {
    const USUAL_RING: u32 = 1024;
    let rings = device.ethtool().rings();
    (rings.map_or(USUAL_RING, |(rx, _)| rx) + UNUSED_RING_ENTRIES).next_power_of_two()
}

/// The descriptors of a frame in the first slot.
fn pieces(length: usize, has_metadata: bool) -> Vec<Descriptor> {
    let count = length.div_ceil(PIECE_BYTES);
    let piece = |chunk: usize| Descriptor {
        addr: (chunk * CHUNK_BYTES + HEADROOM) as u64,
        len: PIECE_BYTES.min(length - chunk * PIECE_BYTES) as u32,
        options: if chunk + 1 < count { XDP_PKT_CONTD } else { 0 },
    };
    let mut pieces: Vec<Descriptor> = (0..count).map(piece).collect();
    if has_metadata {
        pieces[0].options |= XDP_TX_METADATA;
    }
    pieces
}

/// The bytes of one slot. Each chunk has the headroom, with any metadata at its end, and then a piece
/// of the frame.
fn prepared(frame: &[u8], options: &XskOptions) -> Vec<u8> {
    let mut headroom = [0; HEADROOM];
    let mut frame = template(frame, options.stamped);
    if options.request_checksum {
        let metadata = &mut headroom[HEADROOM - METADATA_BYTES..];
        metadata[..8].copy_from_slice(&u64::from(libc::XDP_TXMD_FLAGS_CHECKSUM).to_ne_bytes());
        metadata[8..10].copy_from_slice(&(UDP_HEADER_AT as u16).to_ne_bytes());
        metadata[10..12].copy_from_slice(&((UDP_CHECKSUM_AT - UDP_HEADER_AT) as u16).to_ne_bytes());
        let partial = packets::partial_checksum(&frame);
        frame[UDP_CHECKSUM_AT..PAYLOAD_AT].copy_from_slice(&partial);
    }
    let chunk = |piece: &[u8]| [&headroom, piece].concat();
    frame.chunks(PIECE_BYTES).flat_map(chunk).collect()
}

/// Retries on EBUSY, since a queue's last pool is released from a workqueue after its socket has
/// closed.
fn bind(
    socket: &Socket,
    (device, queue): (&Device, u32),
    flags: u16,
    sharing: Option<&Socket>,
) -> Result<()> {
    let is_zero_copy = flags & XDP_ZEROCOPY != 0;
    let driver = || device.ethtool().driver();
    let bound = signals::wait_for(Duration::from_secs(5), || {
        let Err(error) = socket.bind(device.ifindex, queue, flags, sharing) else {
            return Ok(Some(()));
        };
        match sys::errno(&error) {
            Some(libc::EBUSY) => Ok(None),
            Some(libc::EOPNOTSUPP) if is_zero_copy => {
                bail!("the {} driver has no zero-copy AF_XDP", driver()?)
            }
            Some(libc::EINVAL) if is_zero_copy => bail!(
                "the {} driver refuses zero-copy AF_XDP on queue {queue} of this device, at this MTU",
                driver()?
            ),
            Some(libc::EINVAL) if flags & XDP_USE_SG != 0 => {
                bail!("a frame above {PIECE_BYTES} bytes needs multi-buffer AF_XDP (Linux 6.6)")
            }
            _ => Err(error),
        }
    })?;
    let name = &device.name;
    bound.with_context(|| format!("another AF_XDP socket holds queue {queue} of {name}"))
}

fn tune(socket: &Socket, options: &XskOptions) -> Result<()> {
    // Frames are charged to the send buffer until the driver has sent them.
    let _ = sys::set_option(socket, SOL_SOCKET, libc::SO_SNDBUFFORCE, &SEND_BUFFER_BYTES);
    if let Some(budget) = options.budget {
        let budget = budget.clamp(DEFAULT_BUDGET, RING_ENTRIES);
        let set = socket.set(XDP_MAX_TX_SKB_BUDGET, budget);
        set.context("this kernel lacks XDP_MAX_TX_SKB_BUDGET (Linux 6.17)")?;
    }
    if let Some(batch) = options.xmit_batch {
        ensure!(
            has_xmit_batch(),
            "this kernel lacks the unmerged XDP_GENERIC_XMIT_BATCH"
        );
        let set = socket.set(XDP_GENERIC_XMIT_BATCH, batch);
        set.context("XDP_GENERIC_XMIT_BATCH")?;
    }
    if let Some(budget) = options.busy_poll {
        for (name, value) in [
            (libc::SO_PREFER_BUSY_POLL, 1),
            (libc::SO_BUSY_POLL, BUSY_POLL_MICROSECONDS),
            (libc::SO_BUSY_POLL_BUDGET, budget),
        ] {
            sys::set_option(socket, SOL_SOCKET, name, &value).context("turning on busy polling")?;
        }
    }
    Ok(())
}

/// Upstream may give the option's number to something else, so this looks for the patch's struct member
/// in BTF.
fn has_xmit_batch() -> bool {
    static FOUND: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        let has = |btf: &Btf, name| btf.member_offset(BtfKind::Struct, name, "generic_xmit_batch");
        Btf::kernel().is_ok_and(|btf| has(&btf, "xdp_sock").or(has(&btf, "xsk_batch")).is_some())
    });
    *FOUND
}

impl XskSender {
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
            let count = completions.consume(drop);
            self.pool.completed.fetch_add(count.into(), Relaxed);
        }
        Ok(())
    }

    fn in_flight(&self) -> usize {
        let submitted = self.pool.submitted.load(Relaxed);
        submitted.saturating_sub(self.pool.completed.load(Relaxed)) as usize
    }
}

impl FrameSource for XskSender {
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
                match &mut self.headers {
                    Some(headers) => self.pool.umem.write(start, headers.next(stamps.of(frame))),
                    None => self.pool.umem.write(start + PAYLOAD_AT, &stamps.of(frame)),
                }
            }
        }
        let descriptors = (count * per_frame) as u64;
        self.pool.submitted.fetch_add(descriptors, Relaxed);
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
        self.headers.iter_mut().for_each(|next| next.seek(frame));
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
        let descriptors = self.pool.completed.load(Relaxed);
        Ok(Some(descriptors / self.pieces.len() as u64))
    }
}
