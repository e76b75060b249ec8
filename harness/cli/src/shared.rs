//! The options that `run` and `tx` share.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::values::{duration, named, rate};
use hookbench_lab::vm::NIC_PORTS;
use hookbench_measure::plan::{DEFAULT_MTU, Effort, ExistingDevice, SharedOptions};
use hookbench_net::machine::{CpuLoad, Placement, PlacementRequest};
use hookbench_net::testbed::{Device, Netns};
use hookbench_peer::Ssh;
use hookbench_record::model::Windows;

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Measuring")]
pub struct MeasuringArgs {
    /// Measuring time of the whole command, such as 10s or 2m
    ///
    /// [default: 5s for each kind of traffic, or 2.4s for each case if that is longer]
    #[arg(long, value_parser = duration)]
    pub duration: Option<Duration>,
    /// Measure exactly this many rounds of each case
    #[arg(long, hide_short_help = true, value_parser = clap::value_parser!(u16).range(2..=10_000))]
    pub rounds: Option<u16>,
    /// Which windows the figures come from
    #[arg(long, hide_short_help = true, default_value = "quiet", value_parser = named::<Windows>())]
    pub windows: Windows,
    /// The sender's and the receiver's CPU. To `run`, two mean --cache remote
    /// [default: an idle isolated CPU, else a fastest one, on the device's node; and its like on another core]
    #[arg(
        long,
        hide_short_help = true,
        value_delimiter = ',',
        value_name = "SENDER,RECEIVER"
    )]
    pub cpus: Vec<usize>,
    /// Send this many frames a second, open-loop, such as 50k (built-in UDP, AF_XDP and captures)
    #[arg(long, hide_short_help = true, value_parser = rate, value_name = "PPS")]
    pub rate: Option<f64>,
    /// Show each function's and source line's cost per packet, and write a flame graph
    #[arg(long)]
    pub profile: bool,
    /// The kernel functions that the profile reports on [default: those of the path that the command measures]
    #[arg(
        long,
        hide_short_help = true,
        value_delimiter = ',',
        requires = "profile",
        value_name = "NAMES"
    )]
    pub functions: Vec<String>,
}

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Real devices")]
pub struct DeviceArgs {
    /// Use this existing device in place of a private link
    #[arg(long, value_name = "IFACE")]
    pub dev: Option<String>,
    /// The port at the other end of a cable from --dev, on this host
    #[arg(
        long = "loop",
        requires = "dev",
        conflicts_with = "peer",
        value_name = "IFACE"
    )]
    pub loop_dev: Option<String>,
    /// The host at the other end of the link, as your ssh knows it
    #[arg(long, requires = "dev", value_name = "SSH-HOST")]
    pub peer: Option<String>,
    /// The peer's device [default: the one that leads to --dev's address]
    #[arg(long, hide_short_help = true, requires = "peer", value_name = "IFACE")]
    pub peer_dev: Option<String>,
    /// A hookbench that is already on the peer [default: the same build on its PATH, or a copy]
    #[arg(long, hide_short_help = true, requires = "peer", value_name = "PATH")]
    pub peer_binary: Option<String>,
    /// A configuration file for ssh, in place of your own
    #[arg(long, hide_short_help = true, requires = "peer", value_name = "FILE")]
    pub ssh_config: Option<PathBuf>,
    /// Drop or rewrite packets, or reset the link, on a device that the host depends on
    #[arg(long, hide_short_help = true, requires = "dev")]
    pub force: bool,
    /// Set by `vm --nic`. It stands for the guest's two ports while the command is checked on the host.
    #[arg(skip)]
    pub has_emulated_cable: bool,
}

impl MeasuringArgs {
    /// Also refuses CPUs that this process may not use.
    pub fn has_two_cpus(&self) -> Result<bool> {
        let wish = PlacementRequest {
            cpus: &self.cpus,
            ..PlacementRequest::default()
        };
        let cpus = Placement::on_this_machine(&wish, CpuLoad::default())?.cpus;
        Ok(cpus.sender != cpus.receiver)
    }
}

impl DeviceArgs {
    pub fn ssh(&self) -> Option<Ssh> {
        Some(Ssh {
            host: self.peer.clone()?,
            config: self.ssh_config.clone(),
            binary: self.peer_binary.clone(),
        })
    }

    fn look_up(&self) -> Result<Option<ExistingDevice>> {
        let (name, mtu, loop_device) = if self.has_emulated_cable {
            let [name, far] = NIC_PORTS.map(String::from);
            (name, DEFAULT_MTU, Some(far))
        } else if let Some(name) = &self.dev {
            let mtu = Device::find(&Netns::current()?, name)?.mtu_after_repair()?;
            (name.clone(), mtu as usize, self.loop_dev.clone())
        } else {
            return Ok(None);
        };
        Ok(Some(ExistingDevice {
            name,
            mtu,
            has_peer: self.peer.is_some(),
            loop_device,
            peer_device: self.peer_dev.clone(),
            force: self.force,
        }))
    }
}

pub fn options(
    measuring: &MeasuringArgs,
    device: &DeviceArgs,
    mtus: &[usize],
    usual_functions: &[&str],
) -> Result<SharedOptions> {
    let mut functions = measuring.functions.clone();
    if functions.is_empty() {
        functions.extend(usual_functions.iter().map(|name| name.to_string()));
    }
    Ok(SharedOptions {
        effort: Effort {
            duration: measuring.duration,
            rounds: measuring.rounds.map(usize::from),
            windows: measuring.windows,
            is_profiled: measuring.profile,
            limit: None,
        },
        cpus: measuring.cpus.clone(),
        rate: measuring.rate,
        profile: measuring.profile.then_some(functions),
        mtus: mtus.to_vec(),
        device: device.look_up()?,
    })
}
