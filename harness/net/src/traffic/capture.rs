//! Replays a capture, over and over, as fast as it goes or at `--rate`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};

use super::socket::try_io;
use super::sources::{FrameSource, Stamps};
use crate::pcap::Capture;

/// A capture up to this size is replayed from memory. A larger one is read again each time.
const CACHE_BYTES: usize = 16 << 20;

pub struct Replay {
    /// A packet socket or a tap: either takes one frame per write.
    output: File,
    /// The MAC address of the router, if there is one. It forwards only frames that are addressed to
    /// it.
    router: Option<[u8; 6]>,
    frames: Vec<Vec<u8>>,
    next: usize,
    /// What remains of a capture that doesn't fit in `frames`.
    rest: Option<Capture>,
}

impl Replay {
    pub fn new(path: &Path, mtu: usize, output: File, router: Option<[u8; 6]>) -> Result<Self> {
        let mut capture = Capture::open(path, mtu)?;
        let (frames, is_whole) = read_some(&mut capture, CACHE_BYTES)?;
        capture.tally.require_frames(path)?;
        Ok(Self {
            output,
            router,
            frames,
            next: 0,
            rest: (!is_whole).then_some(capture),
        })
    }

    fn refill(&mut self) -> Result<()> {
        self.next = 0;
        let Some(capture) = &mut self.rest else {
            return Ok(());
        };
        // A little at a time, so that no window is spent reading.
        self.frames = read_some(capture, 64 << 10)?.0;
        if self.frames.is_empty() {
            capture.rewind()?;
            self.frames = vec![capture.next_frame()?.context("the capture has changed")?];
        }
        Ok(())
    }
}

/// Reads frames until they fill `bytes`. Also returns whether the capture ended first.
fn read_some(capture: &mut Capture, bytes: usize) -> Result<(Vec<Vec<u8>>, bool)> {
    let mut frames = Vec::new();
    let mut held = 0;
    while held < bytes {
        let Some(frame) = capture.next_frame()? else {
            return Ok((frames, true));
        };
        held += frame.len() + size_of::<Vec<u8>>();
        frames.push(frame);
    }
    Ok((frames, false))
}

impl FrameSource for Replay {
    fn seek(&mut self, frame: u64) -> Result<()> {
        let Some(capture) = &mut self.rest else {
            self.next = (frame % self.frames.len() as u64) as usize;
            return Ok(());
        };
        capture.rewind()?;
        for _ in 0..frame {
            if capture.next_frame()?.is_none() {
                capture.rewind()?;
                capture.next_frame()?;
            }
        }
        self.refill()
    }

    fn send(&mut self, count: usize, _: Option<Stamps>) -> Result<usize> {
        for _ in 0..count {
            if self.next == self.frames.len() {
                self.refill()?;
            }
            let frame = &mut self.frames[self.next];
            let is_unicast = frame[0] & 1 == 0;
            if let Some(mac) = self.router.filter(|_| is_unicast) {
                frame[..mac.len()].copy_from_slice(&mac);
            }
            // A frame that the link refuses is skipped, since the rate counts arrivals.
            try_io(self.output.write(frame), "replaying a frame")?;
            self.next += 1;
        }
        Ok(count)
    }
}
