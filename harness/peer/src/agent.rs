//! hookbench as it runs on the peer: it answers requests on stdin, and cleans up when they stop.

use std::time::Duration;

use anyhow::{Context, Result};

use super::lines::{self, LineReader};
use hookbench_base::{files, terminal};
use hookbench_measure::host::local::Local;
use hookbench_measure::host::{Host, Reply, Request};
use hookbench_net::machine::{self, Capability};

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The agent's first line, ahead of its version.
pub(super) const READY: &str = "hookbench agent ";
/// A link that goes down closes nothing, so this long a silence counts as a dropped connection.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

/// A reply, or an error as text.
pub(super) type WireReply = Result<Reply, String>;

/// Tells one build from another.
pub fn identity(executable: &[u8]) -> String {
    format!("{VERSION}-{:016x}", files::fingerprint(executable))
}

pub fn serve() -> Result<()> {
    terminal::print(&format!("{READY}{VERSION}\n"))?;
    let requests = LineReader::new(std::io::stdin());
    let mut host = Local::default();
    let mut max_pause = Duration::ZERO;
    while let Some(line) = requests.next(IDLE_TIMEOUT + max_pause)? {
        let request: Request = serde_json::from_str(&line)?;
        if let Request::ExpectPause(pause) = request {
            max_pause = pause;
        }
        let answer: WireReply = answer(&mut host, request).map_err(|error| format!("{error:#}"));
        terminal::print(&lines::encode(&answer)?)?;
    }
    Ok(())
}

fn answer(host: &mut Local, request: Request) -> Result<Reply> {
    if let Request::Hello { .. } = request {
        machine::require_capabilities(&Capability::TO_MEASURE)
            .context("log in as root, or as a user who may sudo without a password")?;
        machine::require_btf()?;
    }
    host.call(request)
}
