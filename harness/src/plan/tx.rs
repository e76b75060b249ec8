//! The options and cases of `tx`.

use anyhow::Result;

use super::{DeviceOptions, MAX_ARMS, MTUS, Measuring, ensure_within, params, sweep};
use crate::arm::name_of;
use crate::error::ensure_usage;
use crate::packets::{ETHERNET_BYTES, Transport};
use crate::record::Facts;
use crate::traffic::datagram::STAMP_BYTES;
use crate::traffic::xsk;

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Mode {
    /// AF_XDP in copy mode, 32 frames a system call
    XskCopy,
    /// The same with XDP_MAX_TX_SKB_BUDGET raised to the batch size (Linux 6.17)
    XskBudget,
    /// The same with the unmerged XDP_GENERIC_XMIT_BATCH
    XskBatch,
    /// AF_XDP in zero-copy mode, where the driver has it
    XskZerocopy,
    /// A connected UDP socket, with sendmmsg
    Udp,
    /// AF_PACKET with the qdisc bypassed, with sendmmsg
    Packet,
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Switch {
    On,
    Off,
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Checksum {
    /// AF_XDP frames carry a finished checksum
    None,
    /// They ask for one through TX metadata, and the device offers to compute it
    Offload,
    /// They ask for one, and the device's checksum offload is off
    Software,
}

#[derive(Debug, Clone, clap::Args)]
pub struct TxOptions {
    /// The ways of sending to compare [default: all that this machine has]
    #[arg(long, value_delimiter = ',')]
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
    #[arg(long, conflicts_with_all = ["duration", "rounds", "traffic_cmd"], value_parser = clap::value_parser!(u64).range(1..=10_000_000_000))]
    pub count: Option<u64>,
    /// Threads that compete for one queue; a list is a sweep [default: 1]
    #[arg(long, value_delimiter = ',')]
    pub threads: Vec<usize>,
    /// The sending device's scatter-gather; a list is a sweep
    #[arg(long, value_delimiter = ',', alias = "sg")]
    pub scatter_gather: Vec<Switch>,
    /// Checksum requests of the AF_XDP modes; a list is a sweep
    #[arg(long, value_delimiter = ',')]
    pub checksum: Vec<Checksum>,
    /// Bind with XDP_USE_NEED_WAKEUP; a list is a sweep
    #[arg(long, value_delimiter = ',', num_args = 0..=1, default_missing_value = "on")]
    pub need_wakeup: Vec<Switch>,
    /// Turn on preferred busy polling; a list is a sweep
    #[arg(long, value_delimiter = ',', num_args = 0..=1, default_missing_value = "on")]
    pub busy_poll: Vec<Switch>,
    /// Also measure this shell command as a sender, on the device named by $HOOKBENCH_DEV
    #[arg(long, value_name = "COMMAND", conflicts_with = "rate")]
    pub traffic_cmd: Option<String>,
    #[command(flatten)]
    pub device: DeviceOptions,
    #[command(flatten)]
    pub measuring: Measuring,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct TxCase {
    pub size: usize,
    pub mtu: usize,
    pub batch: usize,
    pub threads: usize,
    pub rate: Option<f64>,
    pub scatter_gather: Option<Switch>,
    pub checksum: Option<Checksum>,
    pub need_wakeup: Option<Switch>,
    pub busy_poll: Option<Switch>,
}

impl TxOptions {
    pub fn modes(&self) -> Vec<Mode> {
        if self.modes.is_empty() {
            clap::ValueEnum::value_variants().to_vec()
        } else {
            self.modes.clone()
        }
    }

    /// `device_mtu` is that of `--dev`.
    pub fn cases(&self, device_mtu: Option<usize>) -> Result<Vec<TxCase>> {
        ensure_usage!(self.modes.len() < MAX_ARMS, "--modes names {MAX_ARMS} modes or more");
        self.mtu.iter().try_for_each(|&mtu| ensure_within("--mtu", mtu, MTUS, ""))?;
        ensure_usage!(
            self.device.dev.is_none() || self.device.peer.is_some(),
            "tx --dev needs --peer, to count what arrives"
        );
        let rate = self.measuring.rate;
        let mut cases = vec![TxCase {
            size: 64,
            mtu: device_mtu.unwrap_or(0),
            batch: if rate.is_some() { 1 } else { 256 },
            threads: 1,
            rate,
            ..TxCase::default()
        }];
        sweep(&mut cases, &self.mtu, |case, mtu| case.mtu = mtu)?;
        sweep(&mut cases, &self.size, |case, size| case.size = size)?;
        sweep(&mut cases, &self.batch, |case, batch| case.batch = batch)?;
        sweep(&mut cases, &self.threads, |case, threads| case.threads = threads)?;
        sweep(&mut cases, &self.scatter_gather, |case, on| case.scatter_gather = Some(on))?;
        sweep(&mut cases, &self.checksum, |case, checksum| case.checksum = Some(checksum))?;
        sweep(&mut cases, &self.need_wakeup, |case, on| case.need_wakeup = Some(on))?;
        sweep(&mut cases, &self.busy_poll, |case, on| case.busy_poll = Some(on))?;
        for case in &mut cases {
            if case.mtu == 0 {
                case.mtu = case.size.saturating_sub(ETHERNET_BYTES).clamp(1500, *MTUS.end());
            }
            let sizes = Transport::Udp.header_bytes() + STAMP_BYTES..=case.mtu + ETHERNET_BYTES;
            ensure_within("--size", case.size, sizes, &format!(" at MTU {}", case.mtu))?;
            ensure_within("--batch", case.batch, 1..=2048, "")?;
            ensure_within("--threads", case.threads, 1..=64, "")?;
            ensure_usage!(
                rate.is_none() || case.threads == 1,
                "--rate paces one thread, not {}",
                case.threads
            );
        }
        Ok(cases)
    }
}

impl TxCase {
    pub fn xsk_options(&self, mode: Mode) -> xsk::Options {
        /// The size that the series advises.
        const XMIT_BATCH: u32 = 32;
        xsk::Options {
            zero_copy: mode == Mode::XskZerocopy,
            budget: (mode == Mode::XskBudget).then_some(self.batch as u32),
            xmit_batch: (mode == Mode::XskBatch).then_some(XMIT_BATCH),
            need_wakeup: self.need_wakeup == Some(Switch::On),
            busy_poll: (self.busy_poll == Some(Switch::On)).then_some(self.batch as u32),
            request_checksum: self.checksum.is_some_and(|checksum| checksum != Checksum::None),
            stamped: false,
        }
    }

    pub fn params(&self, link: &str) -> Facts {
        params([
            ("link", Some(link.into())),
            ("size", Some(self.size.to_string())),
            ("mtu", Some(self.mtu.to_string())),
            ("batch", Some(self.batch.to_string())),
            ("threads", Some(self.threads.to_string())),
            ("rate", self.rate.map(|rate| rate.to_string())),
            ("scatter-gather", self.scatter_gather.as_ref().map(name_of)),
            ("checksum", self.checksum.as_ref().map(name_of)),
            ("need-wakeup", self.need_wakeup.as_ref().map(name_of)),
            ("busy-poll", self.busy_poll.as_ref().map(name_of)),
        ])
    }
}
