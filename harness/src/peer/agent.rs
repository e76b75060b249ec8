//! hookbench as it runs on the peer: it answers calls on stdin, and cleans up when they stop.

use std::hash::{DefaultHasher, Hasher};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::rpc::{self, Call, Lines, Reply};
use crate::machine::{self, Capability, Cpus};
use crate::probe;
use crate::record::{Clock, Facts, Unit};
use crate::runner::bench::Bench;
use crate::runner::health;
use crate::runner::sink::{Counter, Sink};
use crate::runner::station::Station;
use crate::traffic::netperf;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const READY: &str = "hookbench agent ";
/// A link that goes down closes nothing, so this long a silence counts as a dropped connection.
pub const SILENCE: Duration = Duration::from_secs(15);

#[derive(Default, Serialize, Deserialize)]
pub struct Hello {
    pub machine: Facts,
    pub clock: Clock,
    pub warnings: Vec<String>,
    pub has_netperf: bool,
    /// The address at which this host was reached.
    pub ssh_server: Option<IpAddr>,
}

/// Tells one build from another.
pub fn identity(executable: &[u8]) -> String {
    let mut hasher = DefaultHasher::new();
    hasher.write(executable);
    format!("{VERSION}-{:016x}", hasher.finish())
}

#[derive(Default)]
enum Role {
    #[default]
    Idle,
    Station(Box<Bench>),
    Sink(Box<Counter>),
}

#[derive(Default)]
struct Agent {
    role: Role,
    /// The longest that the caller may be busy between two calls.
    pause: Duration,
}

pub fn serve() -> Result<()> {
    crate::terminal::print(&format!("{READY}{VERSION}\n"))?;
    let (calls, mut agent) = (Lines::new(std::io::stdin()), Agent::default());
    while let Some(line) = calls.next(SILENCE + agent.pause)? {
        let reply: Reply =
            agent.answer(serde_json::from_str(&line)?).map_err(|error| format!("{error:#}"));
        rpc::send(&mut std::io::stdout(), &reply)?;
    }
    Ok(())
}

impl Agent {
    fn answer(&mut self, call: Call) -> Result<Value> {
        // The last case's device is restored before the next one claims it.
        if call.method.starts_with("open_") {
            self.role = Role::Idle;
        }
        match (call.method.as_str(), &mut self.role) {
            ("hello", _) => return Ok(serde_json::to_value(hello()?)?),
            ("expect_pause", _) => self.pause = serde_json::from_value(call.arguments)?,
            ("open_station", _) => {
                self.role =
                    Role::Station(Bench::new(serde_json::from_value(call.arguments)?)?.into())
            }
            ("open_sink", _) => {
                self.role =
                    Role::Sink(Counter::on_site(&serde_json::from_value(call.arguments)?)?.into())
            }
            (_, Role::Station(station)) => return station.dispatch(call),
            (_, Role::Sink(sink)) => return sink.dispatch(call),
            (method, Role::Idle) => bail!("{method} came before any case"),
        }
        Ok(Value::Null)
    }
}

fn hello() -> Result<Hello> {
    machine::require_capabilities(&[Capability::Bpf, Capability::Perfmon, Capability::NetAdmin])
        .context("log in as root, or as a user who may sudo without a password")?;
    machine::require_btf()?;
    let clock = probe::clock::measure(Unit::Ns)?;
    Ok(Hello {
        machine: machine::facts(),
        warnings: health::of_machine(&clock, Cpus::choose(&[])?)?
            .iter()
            .map(ToString::to_string)
            .collect(),
        clock,
        has_netperf: netperf::is_installed().is_ok(),
        ssh_server: machine::ssh_session().map(|[_, server]| server),
    })
}
