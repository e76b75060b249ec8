//! Calls to the peer: one line of JSON each way, so that no name ever meets a shell.

use std::io::{BufRead, BufReader, Read, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::signals;

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub method: String,
    pub arguments: Value,
}

pub type Reply = Result<Value, String>;

pub fn send(out: &mut impl Write, message: &impl Serialize) -> Result<()> {
    out.write_all((serde_json::to_string(message)? + "\n").as_bytes())?;
    Ok(out.flush()?)
}

/// Lines from a stream, each within a deadline.
pub struct Lines(mpsc::Receiver<String>);

impl Lines {
    pub fn new(stream: impl Read + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::sync_channel(16);
        let lines = BufReader::new(stream).split(b'\n').map_while(Result::ok);
        std::thread::spawn(move || {
            lines
                .map(|line| String::from_utf8_lossy(&line).into_owned())
                .try_for_each(|line| sender.send(line))
        });
        Self(receiver)
    }

    /// `None` once the stream has closed.
    pub fn next(&self, limit: Duration) -> Result<Option<String>> {
        let start = Instant::now();
        while start.elapsed() < limit {
            match self.0.recv_timeout(Duration::from_millis(100)) {
                Ok(line) => return Ok(Some(line)),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => signals::check()?,
            }
        }
        bail!("the connection was silent for {} s", limit.as_secs())
    }
}

/// Declares a trait, makes `&mut Peer` forward its calls, and adds `dispatch` to answer them.
macro_rules! remote_trait {
    (pub trait $name:ident { $($(#[$doc:meta])* fn $method:ident($($argument:ident: $kind:ty),*) -> $returned:ty;)* }) => {
        pub trait $name {
            $($(#[$doc])* fn $method(&mut self, $($argument: $kind),*) -> anyhow::Result<$returned>;)*

            fn dispatch(&mut self, call: $crate::peer::rpc::Call) -> anyhow::Result<serde_json::Value> {
                match call.method.as_str() {
                    $(stringify!($method) => {
                        let ($($argument,)*): ($($kind,)*) = serde_json::from_value(call.arguments)?;
                        Ok(serde_json::to_value(self.$method($($argument),*)?)?)
                    })*
                    other => anyhow::bail!("no such call: {other}"),
                }
            }
        }

        impl $name for &mut $crate::peer::Peer {
            $(fn $method(&mut self, $($argument: $kind),*) -> anyhow::Result<$returned> {
                self.call(stringify!($method), ($($argument,)*))
            })*
        }
    };
}
pub(crate) use remote_trait;
