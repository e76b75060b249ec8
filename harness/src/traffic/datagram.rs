//! The sending and receiving loops of all built-in traffic but TCP.

use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};

use super::flow::{PATIENCE, Shared, attempt};
use super::{Flow, xsk};
use crate::sys;

/// A payload begins with the time at which it was due to be sent.
pub const STAMP_BYTES: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Pace {
    pub batch: usize,
    /// Frames per second, open-loop. Without it, as fast as they go.
    pub rate: Option<f64>,
    pub count: Option<u64>,
    pub stamped: bool,
}

/// The stamps of the frames of one batch.
#[derive(Debug, Clone, Copy)]
pub struct Stamps {
    first: u64,
    step: f64,
}

impl Stamps {
    pub fn of(self, frame: usize) -> [u8; STAMP_BYTES] {
        (self.first + (frame as f64 * self.step) as u64).to_ne_bytes()
    }
}

pub trait Source: Send {
    /// Hands up to `count` frames to the kernel, and returns how many it took.
    fn send(&mut self, count: usize, stamps: Option<Stamps>) -> Result<usize>;

    /// Waits for the frames in flight. Returns the completions, where the kernel reports them.
    fn finish(&mut self) -> Result<Option<u64>> {
        Ok(None)
    }
}

/// A second source, if there is one, serves the timed passes.
pub fn drive(
    flow: &mut Flow,
    mut sources: Vec<Box<dyn Source>>,
    replies: Option<UdpSocket>,
    pace: Pace,
    cpu: usize,
) -> Result<()> {
    if let Some(socket) = &replies {
        socket.set_nonblocking(pace.rate.is_some())?;
    }
    flow.spawn(cpu, move |shared| {
        let started_at = sys::now_ns();
        let submitted = pump(&mut sources, replies.as_ref(), pace, shared)?;
        let completed = sources[0].finish()?;
        let mut totals = shared.totals();
        totals.submitted += submitted;
        totals.completed = totals.completed.max(completed);
        totals.started_at =
            Some(totals.started_at.map_or(started_at, |other| other.min(started_at)));
        totals.ended_at = sys::now_ns();
        Ok(())
    })
}

fn pump(
    sources: &mut [Box<dyn Source>],
    replies: Option<&UdpSocket>,
    pace: Pace,
    shared: &Shared,
) -> Result<u64> {
    let step = pace.rate.map_or(0.0, |rate| 1e9 / rate);
    let (mut sent, mut buffer) = (0, vec![0; 1 << 16]);
    let (mut pass, mut epoch, mut sent_before) = (u32::MAX, 0, 0);
    let mut take_reply = || match replies {
        Some(socket) => attempt(socket.recv(&mut buffer), "receiving a reply").map(|length| {
            length
                .and_then(|length| stamp_in(&buffer[..length]))
                .map(|at| shared.rtt.record_since(at))
        }),
        None => Ok(None),
    };
    // On a busy machine a window can end before this thread has run. It still sends once.
    let mut has_tried = false;
    while (shared.is_running() || !has_tried) && pace.count != Some(sent) {
        // Each pass has a timetable of its own, so that no arm inherits another's backlog.
        if pass != shared.pass() {
            (pass, epoch, sent_before) = (shared.pass(), sys::now_ns(), sent);
        }
        let count = pace.count.map_or(pace.batch, |count| pace.batch.min((count - sent) as usize));
        // A frame is stamped with when it was due, however late it goes: a stall then shows
        // in every frame that it held up. A batch goes when its last frame is due.
        let due = |frame: u64| epoch + ((frame - sent_before) as f64 * step) as u64;
        let first = if pace.rate.is_some() { due(sent) } else { sys::now_ns() };
        if pace.rate.is_some() {
            while take_reply()?.is_some() {}
            let early =
                Duration::from_nanos(due(sent + count as u64 - 1).saturating_sub(sys::now_ns()));
            if !early.is_zero() {
                wait_a_little(early, replies)?;
                continue;
            }
        }
        let source = &mut sources[pass as usize % 2 % sources.len()];
        let taken = source.send(count, pace.stamped.then_some(Stamps { first, step }))?;
        (sent, has_tried) = (sent + taken as u64, true);
        if taken == 0 {
            std::thread::yield_now();
        } else if pace.rate.is_none() && replies.is_some() {
            (0..taken).try_for_each(|_| take_reply().map(drop))?;
        }
    }
    Ok(sent)
}

/// A sleep overshoots by tens of microseconds, so the last stretch is spent spinning.
fn wait_a_little(early: Duration, replies: Option<&UdpSocket>) -> Result<()> {
    match early.checked_sub(Duration::from_millis(2)) {
        Some(spare) => {
            let mut fds: Vec<_> =
                replies.iter().map(|s| PollFd::new(s.as_fd(), PollFlags::POLLIN)).collect();
            attempt(poll(&mut fds, spare.min(PATIENCE).as_millis() as u8), "poll").map(drop)
        }
        None => {
            std::thread::yield_now();
            Ok(())
        }
    }
}

fn stamp_in(payload: &[u8]) -> Option<u64> {
    payload.first_chunk().map(|stamp| u64::from_ne_bytes(*stamp))
}

/// Receives on `socket` and, behind an XDP arm, on `xsk`. It echoes, or notes one-way times.
pub fn serve(
    flow: &mut Flow,
    socket: UdpSocket,
    mut xsk: Option<xsk::Receiver>,
    echo: bool,
    cpu: usize,
) -> Result<()> {
    socket.set_nonblocking(xsk.is_some())?;
    flow.spawn(cpu, move |shared| {
        let handle = |payload: &[u8], from| match echo {
            // A reply that can't be sent is a lost one, which the sender copes with.
            true => drop(socket.send_to(payload, from)),
            false => stamp_in(payload).into_iter().for_each(|at| shared.oneway.record_since(at)),
        };
        let mut buffer = vec![0; 1 << 16];
        while shared.is_running() {
            if let Some(xsk) = &mut xsk {
                let mut fds =
                    [xsk.as_fd(), socket.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
                attempt(poll(&mut fds, PATIENCE.as_millis() as u8), "poll")?;
                let socket_is_idle = fds[1].any() != Some(true);
                xsk.receive(&mut buffer, handle);
                if socket_is_idle {
                    continue;
                }
            }
            if let Some((length, from)) = attempt(socket.recv_from(&mut buffer), "receiving")? {
                handle(&buffer[..length], from);
            }
        }
        Ok(())
    })
}
