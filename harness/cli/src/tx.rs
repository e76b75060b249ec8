//! The options of `tx`.

use anyhow::Result;

use super::shared::{self, DeviceArgs, MeasuringArgs};
use super::values::named;
use hookbench_measure::plan::{self, Plan, TxOptions};
use hookbench_record::model::{Checksum, Mode, Switch, Unit};

/// The transmit path, with the checks that AF_XDP copy mode makes on each frame.
const PROFILED: &[&str] = &[
    "validate_xmit_skb",
    "netif_skb_features",
    "validate_xmit_xfrm",
    "__dev_direct_xmit",
    "__dev_queue_xmit",
];

#[derive(Debug, Clone, clap::Args)]
pub struct TxArgs {
    /// The ways of sending to compare [default: all that this machine has]
    #[arg(long, value_delimiter = ',', value_parser = named::<Mode>())]
    pub modes: Vec<Mode>,
    /// The Ethernet frame without FCS; above 4032 it is multi-buffer; a list is a sweep [default: 64]
    #[arg(long, value_delimiter = ',', value_name = "BYTES")]
    pub size: Vec<usize>,
    /// The link's MTU; a list is a sweep [default: 1500, or what the size needs]
    #[arg(long, value_delimiter = ',', value_name = "BYTES")]
    pub mtu: Vec<usize>,
    /// Frames handed to the kernel at a time; a list is a sweep [default: 256, or 1 with --rate]
    #[arg(long, value_delimiter = ',', value_name = "FRAMES")]
    pub batch: Vec<usize>,
    /// Send exactly this many frames in each mode, in place of sending for a time
    #[arg(
        long,
        conflicts_with_all = ["duration", "rounds", "traffic_cmd"],
        value_parser = clap::value_parser!(u64).range(1..=10_000_000_000)
    )]
    pub count: Option<u64>,
    /// Threads that compete for one queue; a list is a sweep [default: 1]
    #[arg(long, value_delimiter = ',')]
    pub threads: Vec<usize>,
    /// The sending device's scatter-gather; a list is a sweep
    #[arg(long, value_delimiter = ',', value_parser = named::<Switch>())]
    pub scatter_gather: Vec<Switch>,
    /// Checksum requests of the AF_XDP modes; a list is a sweep
    #[arg(long, value_delimiter = ',', value_parser = named::<Checksum>())]
    pub checksum: Vec<Checksum>,
    /// Bind with XDP_USE_NEED_WAKEUP; a list is a sweep
    #[arg(
        long,
        value_delimiter = ',',
        num_args = 0..=1,
        default_missing_value = "on",
        value_parser = named::<Switch>()
    )]
    pub need_wakeup: Vec<Switch>,
    /// Turn on preferred busy polling; a list is a sweep
    #[arg(
        long,
        value_delimiter = ',',
        num_args = 0..=1,
        default_missing_value = "on",
        value_parser = named::<Switch>()
    )]
    pub busy_poll: Vec<Switch>,
    /// Also measure this shell command as a sender, on the device named by $HOOKBENCH_DEV
    #[arg(long, value_name = "COMMAND", conflicts_with = "rate")]
    pub traffic_cmd: Option<String>,
    #[command(flatten)]
    pub device: DeviceArgs,
    #[command(flatten)]
    pub measuring: MeasuringArgs,
}

impl TxArgs {
    pub fn plan(&self, unit: Unit) -> Result<Plan> {
        plan::plan_tx(&TxOptions {
            modes: self.modes.clone(),
            sizes: self.size.clone(),
            batches: self.batch.clone(),
            count: self.count,
            threads: self.threads.clone(),
            scatter_gather: self.scatter_gather.clone(),
            checksum: self.checksum.clone(),
            need_wakeup: self.need_wakeup.clone(),
            busy_poll: self.busy_poll.clone(),
            traffic_command: self.traffic_cmd.clone(),
            unit,
            shared: shared::options(&self.measuring, &self.device, &self.mtu, PROFILED)?,
        })
    }
}
