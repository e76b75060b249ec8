//! The sending and receiving loops of all built-in traffic but TCP.

use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, poll};

use super::flow::FlowState;
use super::socket::{IO_TIMEOUT, try_io};
use super::sources::{FrameSource, Stamps};
use super::{Flow, xsk};
use crate::sys::{self, Policy};

/// Room for the largest UDP datagram.
const BUFFER_BYTES: usize = 64 << 10;
/// How often a paused sender checks its quota.
const PAUSE_POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Pace {
    pub batch: usize,
    /// Frames per second, open-loop. Without it, as fast as they go.
    pub rate: Option<f64>,
    pub count: Option<u64>,
    pub stamped: bool,
}

/// Where one thread's frames come from.
pub struct Sources {
    pub usual: Box<dyn FrameSource>,
    /// Replaces `usual` during marked passes.
    pub marked: Option<Box<dyn FrameSource>>,
}

impl Sources {
    fn for_pass(&mut self, is_marked: bool) -> &mut dyn FrameSource {
        match &mut self.marked {
            Some(source) if is_marked => source.as_mut(),
            _ => self.usual.as_mut(),
        }
    }
}

/// `total` in `parts` shares that differ by at most one.
pub fn even_shares(total: u64, parts: u64) -> Vec<u64> {
    (0..parts)
        .map(|part| total / parts + u64::from(part < total % parts))
        .collect()
}

/// Starts a thread that sends. With `replies`, it also times what comes back on that socket.
pub fn send(
    flow: &mut Flow,
    mut sources: Sources,
    replies: Option<UdpSocket>,
    pace: Pace,
    cpu: usize,
) -> Result<()> {
    if let Some(socket) = &replies {
        socket.set_nonblocking(pace.rate.is_some())?;
    }
    flow.spawn(cpu, None, move |shared| {
        let started_at = sys::now_ns();
        let submitted = send_loop(&mut sources, replies.as_ref(), pace, shared)?;
        let completed = sources.usual.finish()?;
        let mut totals = shared.totals();
        totals.submitted += submitted;
        totals.completed = totals.completed.max(completed);
        totals.started_at = Some(started_at.min(totals.started_at.unwrap_or(started_at)));
        totals.ended_at = Some(sys::now_ns());
        Ok(())
    })
}

/// When each frame of a paced pass is due. It restarts with every pass, so that no arm inherits
/// another's backlog.
struct Timetable {
    pass: u32,
    start: u64,
    first_frame: u64,
    /// Nanoseconds from one frame to the next.
    step: f64,
}

impl Timetable {
    fn starting_now(pass: u32, first_frame: u64, pace: Pace) -> Self {
        let step = pace.rate.map_or(0.0, |rate| 1e9 / rate);
        Self {
            pass,
            start: sys::now_ns(),
            first_frame,
            step,
        }
    }

    fn due(&self, frame: u64) -> u64 {
        self.start + ((frame - self.first_frame) as f64 * self.step) as u64
    }
}

/// Sends until the flow stops or the count is reached. Returns how many frames went.
fn send_loop(
    sources: &mut Sources,
    replies: Option<&UdpSocket>,
    pace: Pace,
    shared: &FlowState,
) -> Result<u64> {
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut sent = 0;
    let mut timetable = Timetable::starting_now(shared.pass(), sent, pace);
    // On a busy machine a window can end before this thread has run. It still sends once.
    let mut has_tried = false;
    while (shared.is_running() || !has_tried) && pace.count != Some(sent) {
        shared.wait_while_paused();
        if timetable.pass != shared.pass() {
            timetable = Timetable::starting_now(shared.pass(), sent, pace);
        }
        let (allowed, seek_to) = shared.quota.ask();
        if allowed == 0 {
            std::thread::sleep(PAUSE_POLL_INTERVAL);
            continue;
        }
        if let Some(frame) = seek_to {
            sources.for_pass(shared.is_marked()).seek(frame)?;
        }
        let left = pace.count.map_or(allowed, |all| allowed.min(all - sent));
        let count = left.min(pace.batch as u64) as usize;
        // A paced frame is stamped with the time it was due, however late it goes. That avoids
        // coordinated omission: a stall shows in every frame that it delays. A batch goes when its last
        // frame is due.
        let first = pace.rate.map_or_else(sys::now_ns, |_| timetable.due(sent));
        if pace.rate.is_some() {
            if let Some(socket) = replies {
                while time_reply(socket, &mut buffer, shared)? {}
            }
            let last_due = timetable.due(sent + count as u64 - 1);
            let early = Duration::from_nanos(last_due.saturating_sub(sys::now_ns()));
            if !early.is_zero() {
                wait_a_little(early, replies)?;
                continue;
            }
        }
        let stamps = pace.stamped.then_some(Stamps {
            first,
            step: timetable.step,
        });
        let taken = sources.for_pass(shared.is_marked()).send(count, stamps)?;
        sent += taken as u64;
        shared.quota.spend(taken as u64);
        has_tried = true;
        if taken == 0 {
            std::thread::yield_now();
        } else if pace.rate.is_none()
            && let Some(socket) = replies
        {
            for _ in 0..taken {
                time_reply(socket, &mut buffer, shared)?;
            }
        }
    }
    Ok(sent)
}

/// Receives one reply, and records its round-trip time. Returns false if none came.
fn time_reply(socket: &UdpSocket, buffer: &mut [u8], shared: &FlowState) -> Result<bool> {
    let Some(length) = try_io(socket.recv(buffer), "receiving a reply")? else {
        return Ok(false);
    };
    if let Some(stamp) = stamp_in(&buffer[..length]) {
        shared.rtt.record_since(stamp);
    }
    Ok(true)
}

/// Waits for part of `early`. A sleep overshoots by tens of microseconds, so the end is spent spinning.
fn wait_a_little(early: Duration, replies: Option<&UdpSocket>) -> Result<()> {
    const SPIN_TIME: Duration = Duration::from_millis(2);
    let Some(spare) = early.checked_sub(SPIN_TIME) else {
        std::thread::yield_now();
        return Ok(());
    };
    let mut fd = replies.map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN));
    let timeout = spare.min(IO_TIMEOUT).as_millis() as u8;
    try_io(poll(fd.as_mut_slice(), timeout), "poll").map(drop)
}

fn stamp_in(payload: &[u8]) -> Option<u64> {
    payload.first_chunk().copied().map(u64::from_ne_bytes)
}

/// Starts a thread that receives on `socket` and, behind an XDP arm, on `xsk`. It echoes each datagram,
/// or records its one-way time.
pub fn receive(
    flow: &mut Flow,
    socket: UdpSocket,
    mut xsk: Option<xsk::XskReceiver>,
    echo: bool,
    cpu: usize,
    policy: Option<Policy>,
) -> Result<()> {
    socket.set_nonblocking(xsk.is_some())?;
    flow.spawn(cpu, policy, move |shared| {
        let handle = |payload: &[u8], from| {
            if echo {
                // A reply that can't be sent is a lost one, which the sender copes with.
                let _ = socket.send_to(payload, from);
            } else if let Some(stamp) = stamp_in(payload) {
                shared.oneway.record_since(stamp);
            }
        };
        let mut buffer = vec![0; BUFFER_BYTES];
        while shared.is_running() {
            if let Some(xsk) = &mut xsk {
                let mut fds =
                    [xsk.as_fd(), socket.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
                try_io(poll(&mut fds, IO_TIMEOUT.as_millis() as u8), "poll")?;
                let socket_is_idle = fds[1].any() != Some(true);
                xsk.receive(&mut buffer, handle);
                if socket_is_idle {
                    continue;
                }
            }
            if let Some((length, from)) = try_io(socket.recv_from(&mut buffer), "receiving")? {
                handle(&buffer[..length], from);
            }
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn shares_add_up_and_are_even() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..200 {
            let total = rng.u64(..100_000);
            let shares = super::even_shares(total, rng.u64(1..65));
            assert_eq!(shares.iter().sum::<u64>(), total);
            assert!(shares[0] - shares[shares.len() - 1] <= 1);
        }
    }
}
