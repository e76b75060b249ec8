//! A machine that takes part in a measurement: this one, or a peer that is reached over ssh.

pub mod local;
mod messages;

pub use messages::*;

use anyhow::{Result, anyhow};

/// A host holds at most one set-up, and takes it down when it is dropped.
pub trait Host {
    fn call(&mut self, request: Request) -> Result<Reply>;
}

impl dyn Host + '_ {
    /// Makes a request whose reply holds a `T`.
    pub fn ask<T: TryFrom<Reply>>(&mut self, request: impl Into<Request>) -> Result<T> {
        let reply = self.call(request.into())?;
        T::try_from(reply).map_err(|_| anyhow!("a host's reply doesn't fit the request"))
    }

    /// Makes a request whose reply holds nothing.
    pub fn tell(&mut self, request: impl Into<Request>) -> Result<()> {
        self.ask(request)
    }
}
