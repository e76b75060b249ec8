//! The protocol's framing: one line of JSON each way, so that no name is ever parsed by a shell.

use std::io::{BufRead, BufReader, Read};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde::Serialize;

use hookbench_base::signals;

/// A peer that talks without being asked is held up after this many lines.
const QUEUED_LINES: usize = 16;

pub fn encode(message: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(message)? + "\n")
}

/// Lines from a stream, each within a deadline.
pub struct LineReader(mpsc::Receiver<String>);

impl LineReader {
    pub fn new(stream: impl Read + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::sync_channel(QUEUED_LINES);
        std::thread::spawn(move || {
            for line in BufReader::new(stream).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line).into_owned();
                if sender.send(line).is_err() {
                    break;
                }
            }
        });
        Self(receiver)
    }

    /// `None` once the stream has closed.
    pub fn next(&self, timeout: Duration) -> Result<Option<String>> {
        let start = Instant::now();
        while start.elapsed() < timeout {
            match self.0.recv_timeout(signals::CHECK_INTERVAL) {
                Ok(line) => return Ok(Some(line)),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => signals::check()?,
            }
        }
        bail!("the connection was silent for {} s", timeout.as_secs())
    }
}
