//! Counters at the two ends of a window, and what was delivered between them.

use anyhow::Result;

use crate::record::Delivery;
use crate::sys;

/// A read that takes longer was interrupted, and no one knows when in that time it counted.
const PROMPT_NS: u64 = 100_000;

#[derive(Clone, Copy)]
pub struct Count {
    at: u64,
    packets: u64,
    bytes: u64,
}

impl Count {
    /// `read` gives packets and bytes.
    pub fn read(read: impl Fn() -> Result<[u64; 2]>) -> Result<Self> {
        let mut tries = 0;
        loop {
            let (before, [packets, bytes], after) = (sys::now_ns(), read()?, sys::now_ns());
            tries += 1;
            if after - before < PROMPT_NS << (tries / 2) || tries == 12 {
                return Ok(Self { at: before.midpoint(after), packets, bytes });
            }
        }
    }

    fn since(self, start: Self) -> Delivery {
        let (packets, bytes) =
            (self.packets.saturating_sub(start.packets), self.bytes.saturating_sub(start.bytes));
        Delivery { elapsed: self.at - start.at, packets, bytes, ..Delivery::default() }
    }
}

/// Each is there only on the host that has that device.
#[derive(Default)]
pub struct Reading {
    pub received: Option<Count>,
    pub far_end: Option<Count>,
    pub replies: Option<u64>,
}

impl Reading {
    pub fn delivery_since(&self, start: &Self) -> Option<Delivery> {
        let far_end = self.far_end.zip(start.far_end).map(|(end, start)| end.since(start).into());
        Some(Delivery { far_end, ..self.received?.since(start.received?) })
    }
}
