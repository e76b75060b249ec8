//! Counters at the two ends of a window, and what was delivered between them.

use anyhow::{Context, Result};
use libbpf_rs::{MapCore, MapFlags, MapHandle};

use crate::probe::busy::BusyTime;
use crate::probe::counter::FrameCounter;
use hookbench_net::sys;
use hookbench_net::testbed::Device;
use hookbench_record::model::Side;
use hookbench_record::{Delivery, Events};

/// A slower read was interrupted, so its timestamp can't be trusted.
const MAX_READ_NS: u64 = 100_000;
/// On a slow machine every read exceeds the limit, so that doubles with every second try.
const MAX_TRIES: u32 = 12;

/// What a window's length is measured by.
#[derive(Clone, Copy)]
pub enum WindowClock {
    Wall,
    /// Wall time less this thread's CPU time. With only one CPU, reading the counters would otherwise
    /// count as the packets' cost.
    WithoutThisThread,
}

impl WindowClock {
    /// How far this clock is behind wall time, in ns.
    pub fn lag(self) -> u64 {
        match self {
            Self::Wall => 0,
            Self::WithoutThisThread => sys::thread_time_ns(),
        }
    }

    fn now(self) -> u64 {
        let lag = self.lag();
        sys::now_ns() - lag
    }
}

#[derive(Clone, Copy)]
pub struct PacketCount {
    at: u64,
    packets: u64,
    bytes: u64,
}

impl PacketCount {
    pub fn of_device(device: &Device, clock: WindowClock) -> Result<Self> {
        let read = |uncounted| {
            let counters = device.counters()?;
            Ok([counters.packets, counters.bytes + uncounted])
        };
        // The byte correction is read first, so that the timed read stays short.
        Self::read_after(clock, || device.uncounted_bytes(), read)
    }

    /// From the map in which the code spliced ahead of a program counts its packets.
    pub fn of_program(map: &MapHandle, clock: WindowClock) -> Result<Self> {
        Self::read(clock, || {
            let value = map.lookup(&sys::bpf::FIRST_KEY, MapFlags::ANY)?;
            Ok(bytemuck::pod_read_unaligned(&value.context("no counters")?))
        })
    }

    pub fn of_counter(counter: &FrameCounter, side: Side, clock: WindowClock) -> Result<Self> {
        Self::read(clock, || Ok(counter.total(side)))
    }

    /// `read` gives packets and bytes.
    fn read(clock: WindowClock, read: impl Fn() -> Result<[u64; 2]>) -> Result<Self> {
        Self::read_after(clock, || Ok(()), |()| read())
    }

    /// Calls `ahead` and then `read`, and repeats both if either was interrupted.
    fn read_after<T>(
        clock: WindowClock,
        ahead: impl Fn() -> Result<T>,
        read: impl Fn(T) -> Result<[u64; 2]>,
    ) -> Result<Self> {
        let mut tries = 0;
        loop {
            let began = clock.now();
            let earlier = ahead()?;
            let before = clock.now();
            let [packets, bytes] = read(earlier)?;
            let after = clock.now();
            tries += 1;
            let slowest = u64::max(after.saturating_sub(before), before.saturating_sub(began));
            let was_quick = slowest < MAX_READ_NS << (tries / 2);
            if was_quick || tries == MAX_TRIES {
                let at = before.midpoint(after);
                return Ok(Self { at, packets, bytes });
            }
        }
    }

    fn since(self, start: Self) -> Delivery {
        Delivery {
            elapsed: self.at - start.at,
            packets: self.packets.saturating_sub(start.packets),
            bytes: self.bytes.saturating_sub(start.bytes),
            ..Delivery::default()
        }
    }
}

/// All counters at one end of a window. A device's count is present only on the host that has the
/// device.
#[derive(Default)]
pub struct Snapshot {
    pub received: Option<PacketCount>,
    pub far_end: Option<PacketCount>,
    pub returned: Option<PacketCount>,
    /// On an existing device, the test flow's packets on the sender's side.
    pub flows_replies: Option<u64>,
    pub carrier_changes: u32,
    pub busy: Option<BusyTime>,
    pub events: Option<Events>,
}

impl Snapshot {
    pub fn delivery_since(&self, start: &Self) -> Option<Delivery> {
        let mut delivery = self.received?.since(start.received?);
        if let (Some(now), Some(then)) = (self.far_end, start.far_end) {
            delivery.far_end = Some(now.since(then).into());
        }
        if let (Some(now), Some(then)) = (self.returned, start.returned)
            && now.packets > then.packets
        {
            delivery.returned = Some(now.since(then).into());
        }
        if let (Some(now), Some(then)) = (self.busy, start.busy) {
            delivery.busy = Some((now.cpus_busy_since(then) * delivery.elapsed as f64) as u64);
        }
        Some(delivery)
    }

    pub fn events_since(&self, start: &Self) -> Option<Events> {
        let (now, then) = (self.events?, start.events?);
        Some(Events {
            read: now.read - then.read,
            lost: now.lost - then.lost,
        })
    }

    /// Also true if replies aren't counted.
    pub fn has_replies_of_the_flow_since(&self, start: &Self) -> bool {
        self.flows_replies.is_none() || self.flows_replies > start.flows_replies
    }
}
