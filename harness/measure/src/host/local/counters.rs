//! Counters at the two ends of a window, and what was delivered between them.

use anyhow::{Context, Result};
use libbpf_rs::{MapCore, MapFlags, MapHandle};

use crate::probe::busy::BusyTime;
use crate::probe::counter::Counter;
use hookbench_net::sys;
use hookbench_net::testbed::Device;
use hookbench_record::model::Side;
use hookbench_record::{Delivery, Events};

/// A read that takes longer was interrupted, and no one knows when in that time it counted.
const PROMPT_NS: u64 = 100_000;
/// On a slow machine no read is prompt, so the limit doubles with every second try.
const MOST_TRIES: u32 = 12;

/// What a window's length is measured by.
#[derive(Clone, Copy)]
pub enum WindowClock {
    Wall,
    /// It stands still while this thread runs. On the only CPU, reading the counters would
    /// otherwise count as the packets' cost.
    WithoutThisThread,
}

impl WindowClock {
    /// How far it is behind the wall's.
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
pub struct Count {
    at: u64,
    packets: u64,
    bytes: u64,
}

impl Count {
    pub fn of_device(device: &Device, clock: WindowClock) -> Result<Self> {
        // It is read ahead, so that the read which is timed stays short.
        Self::read_after(
            clock,
            || device.uncounted_bytes(),
            |uncounted| {
                let counters = device.counters()?;
                Ok([counters.packets, counters.bytes + uncounted])
            },
        )
    }

    /// From the map in which a program's frame counts what reaches it.
    pub fn of_program(map: &MapHandle, clock: WindowClock) -> Result<Self> {
        Self::read(clock, || {
            let value = map
                .lookup(&sys::bpf::FIRST_KEY, MapFlags::ANY)?
                .context("no counters")?;
            Ok(bytemuck::pod_read_unaligned(&value))
        })
    }

    pub fn of_counter(counter: &Counter, side: Side, clock: WindowClock) -> Result<Self> {
        Self::read(clock, || Ok(counter.total(side)))
    }

    /// `read` gives packets and bytes.
    fn read(clock: WindowClock, read: impl Fn() -> Result<[u64; 2]>) -> Result<Self> {
        Self::read_after(clock, || Ok(()), |()| read())
    }

    /// What `ahead` has read is out of date too, if it was interrupted.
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
            let longest = after
                .saturating_sub(before)
                .max(before.saturating_sub(began));
            let was_prompt = longest < PROMPT_NS << (tries / 2);
            if was_prompt || tries == MOST_TRIES {
                return Ok(Self {
                    at: before.midpoint(after),
                    packets,
                    bytes,
                });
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

/// Each is there only on the host that has that device.
#[derive(Default)]
pub struct Reading {
    pub received: Option<Count>,
    pub far_end: Option<Count>,
    pub returned: Option<Count>,
    /// On an existing device, the test flow's packets on the sender's side.
    pub flows_replies: Option<u64>,
    pub carrier_changes: u32,
    pub busy: Option<BusyTime>,
    pub events: Option<Events>,
}

impl Reading {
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

    /// True where they aren't counted.
    pub fn has_replies_of_the_flow_since(&self, start: &Self) -> bool {
        self.flows_replies.is_none() || self.flows_replies > start.flows_replies
    }
}
