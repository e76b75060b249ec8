//! The options and cases of `run`.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    DeviceOptions, MAX_ARMS, MTUS, Measuring, PacketFilter, ProgramOptions, ensure_within, params,
    sweep,
};
use crate::arm::{Arm, Method, name_of};
use crate::error::{ensure_usage, usage};
use crate::packets::{ETHERNET_BYTES, Transport};
use crate::program::Selection;
use crate::record::Facts;
use crate::testbed::Offloads;
use crate::traffic::datagram::STAMP_BYTES;
use crate::traffic::{Traffic, xsk};

/// TCP_MAXSEG goes no lower than 88.
const SMALLEST_TCP_STREAM: usize = 142;

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Generator {
    /// netperf where it is on PATH and can make the traffic, else the built-in one
    Auto,
    Netperf,
    Builtin,
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Link {
    Veth,
    Tap,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum TapPath {
    /// Let the driver build small frames in pages, where native XDP runs before any skb
    Fast,
    /// Make it allocate an skb first
    Slow,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Receiver {
    /// A UDP socket behind every arm
    Socket,
    /// An AF_XDP socket behind the XDP arms, and a UDP socket behind the others
    Xsk,
}

#[derive(Debug, Clone, clap::Args)]
pub struct RunOptions {
    /// The arms to compare; one named twice is a null control
    /// [default: none,xdpgeneric,xdpgeneric-nolinear,cls_bpf,cls_bpf-pull]
    #[arg(long, value_delimiter = ',', value_name = "ARMS")]
    pub hooks: Vec<Arm>,
    /// pass, drop, parse, payload, tx, redirect, or a compiled object; a list is a sweep
    #[arg(long, default_value = "pass", value_name = "NAME|FILE.o[:FUNCTION]")]
    pub program: Vec<String>,
    /// tcp-stream, tcp-rr, udp-stream, udp-rr, xsk, xsk-rr or pcap:FILE; a list is a sweep
    /// [default: tcp-stream, or udp-stream on a tap]
    #[arg(long, value_name = "KINDS")]
    pub traffic: Vec<String>,
    /// What makes TCP and UDP traffic
    #[arg(long, default_value = "auto")]
    pub generator: Generator,
    /// The link's MTU; a list is a sweep [default: 1500]
    #[arg(long, value_delimiter = ',', value_name = "BYTES")]
    pub mtu: Vec<usize>,
    /// The Ethernet frame without FCS; a list is a sweep
    /// [default: the largest for streams; small for request/response and on a tap]
    #[arg(long, value_delimiter = ',', value_name = "BYTES")]
    pub size: Vec<usize>,
    /// The offload profile; a list is a sweep [default: wire]
    #[arg(long, value_delimiter = ',')]
    pub offloads: Vec<Offloads>,
    /// Frames per send of the built-in UDP and AF_XDP streams; a list is a sweep
    /// [default: 32, or 1 with --rate]
    #[arg(long, value_delimiter = ',', value_name = "FRAMES")]
    pub batch: Vec<usize>,
    /// What receives built-in UDP and AF_XDP traffic
    #[arg(long, default_value = "socket")]
    pub receiver: Receiver,
    /// The private link to make
    #[arg(long, default_value = "veth", conflicts_with = "dev")]
    pub link: Link,
    /// The tap's receive path; a list is a sweep [default: fast,slow]
    #[arg(long, value_delimiter = ',')]
    pub tap_path: Vec<TapPath>,
    /// How xdpgeneric-nolinear avoids the copy [default: the knob where the kernel has it]
    #[arg(long, value_name = "METHOD")]
    pub nolinear: Option<Method>,
    /// Also report each CPU's figures
    #[arg(long)]
    pub per_cpu: bool,
    /// With --dev: run this shell command to make the traffic
    #[arg(long, requires = "dev", conflicts_with_all = ["traffic", "peer"], value_name = "COMMAND")]
    pub traffic_cmd: Option<String>,
    /// With --dev: count only packets that match, such as 'tcp port 5201 host 192.0.2.1'
    #[arg(long, requires = "dev", conflicts_with = "peer", value_name = "EXPRESSION")]
    pub filter: Option<PacketFilter>,
    #[command(flatten)]
    pub device: DeviceOptions,
    #[command(flatten)]
    pub setup: ProgramOptions,
    #[command(flatten)]
    pub measuring: Measuring,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunCase {
    pub program: String,
    pub traffic: Traffic,
    pub netperf: bool,
    pub mtu: usize,
    pub size: usize,
    /// `None` leaves them as they are.
    pub offloads: Option<Offloads>,
    pub batch: usize,
    pub rate: Option<f64>,
    pub receiver: Receiver,
    /// `None` on veth.
    pub tap_path: Option<TapPath>,
}

impl RunOptions {
    pub fn arms(&self) -> Vec<Arm> {
        use Arm::*;
        match self.link {
            _ if !self.hooks.is_empty() => self.hooks.clone(),
            Link::Veth => vec![None, Xdpgeneric, XdpgenericNolinear, ClsBpf, ClsBpfPull],
            Link::Tap => vec![None, Xdpdrv, Xdpgeneric, ClsBpf],
        }
    }

    /// A comma may be part of a file's name, so an existing file wins.
    pub fn programs(&self) -> Vec<String> {
        split_lists(&self.program, |spec| Selection::split(spec).0.exists())
    }

    pub fn traffics(&self) -> Result<Vec<Traffic>> {
        let is_file = |kind: &str| {
            kind.strip_prefix("pcap:").is_some_and(|path| std::path::Path::new(path).exists())
        };
        let parse = |kind: &String| {
            kind.parse().map_err(|problem| usage(format!("--traffic {kind}: {problem}")))
        };
        split_lists(&self.traffic, is_file).iter().map(parse).collect()
    }

    fn default_traffic(&self) -> Result<Traffic> {
        let (on_device, has_peer) = (self.device.dev.is_some(), self.device.peer.is_some());
        let is_generated = self.traffics()?.iter().all(Traffic::is_generated);
        ensure_usage!(
            !on_device || has_peer || self.traffic.is_empty(),
            "--traffic on an existing device needs --peer to send it"
        );
        ensure_usage!(!on_device || is_generated, "a capture is replayed on the private link only");
        ensure_usage!(
            !on_device || self.receiver == Receiver::Socket,
            "--receiver xsk would take a real device's queue from its users"
        );
        Ok(match &self.traffic_cmd {
            Some(command) => Traffic::Command(command.clone()),
            None if on_device && !has_peer => Traffic::Ambient,
            None if self.link == Link::Tap => Traffic::UdpStream,
            None => Traffic::TcpStream,
        })
    }

    /// `device_mtu` is that of `--dev`.
    pub fn cases(&self, has_netperf: bool, device_mtu: Option<usize>) -> Result<Vec<RunCase>> {
        let is_tap = self.link == Link::Tap;
        ensure_usage!(self.hooks.len() <= MAX_ARMS, "--hooks names over {MAX_ARMS} arms");
        ensure_usage!(is_tap || self.tap_path.is_empty(), "--tap-path needs --link tap");
        ensure_usage!(
            !is_tap || self.offloads.is_empty(),
            "--offloads is for veth; on a tap, a --size above the MTU makes GSO frames"
        );
        self.size
            .iter()
            .chain(&self.batch)
            .try_for_each(|&n| ensure_within("a size or batch of", n, 1..=65549, ""))?;
        let mut cases = vec![RunCase {
            program: String::new(),
            traffic: self.default_traffic()?,
            netperf: false,
            mtu: device_mtu.unwrap_or(1500),
            size: 0,
            offloads: (!is_tap && device_mtu.is_none()).then_some(Offloads::Wire),
            batch: 0,
            rate: self.measuring.rate,
            receiver: self.receiver,
            tap_path: None,
        }];
        let both_paths = [TapPath::Fast, TapPath::Slow];
        let paths =
            if is_tap && self.tap_path.is_empty() { &both_paths[..] } else { &self.tap_path };
        sweep(&mut cases, &self.programs(), |case, program| case.program = program)?;
        sweep(&mut cases, &self.traffics()?, |case, traffic| case.traffic = traffic)?;
        sweep(&mut cases, &self.offloads, |case, offloads| case.offloads = Some(offloads))?;
        sweep(&mut cases, &self.mtu, |case, mtu| case.mtu = mtu)?;
        sweep(&mut cases, &self.size, |case, size| case.size = size)?;
        sweep(&mut cases, &self.batch, |case, batch| case.batch = batch)?;
        sweep(&mut cases, paths, |case, path| case.tap_path = Some(path))?;
        for case in &mut cases {
            case.choose_generator(self.generator, has_netperf)?;
            case.settle_size()?;
        }
        Ok(cases)
    }
}

fn split_lists(lists: &[String], is_whole: impl Fn(&str) -> bool) -> Vec<String> {
    let items = lists
        .iter()
        .flat_map(|list| if is_whole(list) { vec![&list[..]] } else { list.split(',').collect() });
    items.map(String::from).collect()
}

impl RunCase {
    fn choose_generator(&mut self, generator: Generator, has_netperf: bool) -> Result<()> {
        let traffic = &self.traffic;
        let is_capture = matches!(traffic, Traffic::Pcap(_));
        let on_tap = self.tap_path.is_some();
        ensure_usage!(
            !on_tap || is_capture || *traffic == Traffic::UdpStream,
            "a tap takes udp-stream or pcap:FILE, not {traffic}"
        );
        let is_shaped = self.rate.is_some() || self.batch > 0 || self.receiver == Receiver::Xsk;
        let shaping = "--rate, --batch and --receiver xsk";
        ensure_usage!(
            !is_shaped
                || is_capture
                || traffic.is_generated() && traffic.transport() == Transport::Udp,
            "{shaping} are for UDP and AF_XDP traffic, not {traffic}"
        );
        ensure_usage!(
            !is_capture || self.receiver == Receiver::Socket,
            "a capture has no receiver"
        );
        let is_netperfs = !traffic.is_xsk() && traffic.is_generated();
        self.netperf = match generator {
            Generator::Netperf if is_netperfs => {
                ensure_usage!(
                    !is_shaped && !on_tap,
                    "{shaping}, and a tap, need --generator builtin"
                );
                true
            }
            Generator::Auto => has_netperf && is_netperfs && !is_shaped && !on_tap,
            _ => false,
        };
        if self.batch == 0 {
            self.batch = if self.rate.is_some() || traffic.is_request_response() { 1 } else { 32 };
        }
        ensure_within("--batch", self.batch, 1..=1024, "")
    }

    fn settle_size(&mut self) -> Result<()> {
        ensure_within("--mtu", self.mtu, MTUS, "")?;
        let (full, headers) = (self.mtu + ETHERNET_BYTES, self.traffic.transport().header_bytes());
        let smallest = match self.traffic {
            _ if !self.traffic.is_generated() => {
                ensure_usage!(self.size == 0, "--size doesn't apply to {} traffic", self.traffic);
                return Ok(());
            }
            Traffic::TcpStream => SMALLEST_TCP_STREAM,
            Traffic::TcpRr => headers + 1,
            _ => headers + STAMP_BYTES,
        };
        let (largest, why) = match self.tap_path {
            _ if self.receiver == Receiver::Xsk && full > xsk::LARGEST_RECEIVED => {
                (xsk::LARGEST_RECEIVED, " for --receiver xsk".into())
            }
            Some(_) => (65535, " on a tap".into()),
            None => (full, format!(" for {} at MTU {}", self.traffic, self.mtu)),
        };
        if self.size == 0 {
            let is_small = self.traffic.is_request_response() || self.tap_path.is_some();
            self.size = if is_small { smallest.max(64) } else { largest };
        }
        ensure_within("--size", self.size, smallest..=largest, &why)
    }

    pub fn params(&self, program: &str, link: &str) -> Facts {
        let is_batched = !self.netperf
            && self.size > 0
            && self.traffic.transport() == Transport::Udp
            && self.tap_path.is_none();
        params([
            ("program", Some(program.into())),
            ("traffic", Some(self.traffic.to_string())),
            (
                "generator",
                (self.size > 0).then(|| if self.netperf { "netperf" } else { "builtin" }.into()),
            ),
            ("link", Some(link.into())),
            ("mtu", Some(self.mtu.to_string())),
            ("size", (self.size > 0).then(|| self.size.to_string())),
            ("offloads", self.offloads.as_ref().map(name_of)),
            ("batch", is_batched.then(|| self.batch.to_string())),
            ("rate", self.rate.map(|rate| rate.to_string())),
            ("receiver", (self.receiver == Receiver::Xsk).then(|| name_of(&self.receiver))),
            ("tap-path", self.tap_path.as_ref().map(name_of)),
        ])
    }
}
