//! The options of `run`, and the files that they name.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;

use super::artifacts::ArtifactArgs;
use super::program_config::ProgramConfigArgs;
use super::shared::{self, DeviceArgs, MeasuringArgs};
use super::values::{named, one_of, percentage};
use hookbench_base::error::{ensure_usage, usage};
use hookbench_base::files;
use hookbench_measure::plan::{self, Plan, RunOptions, Workload};
use hookbench_net::pcap::{Capture, CaptureStats};
use hookbench_net::traffic::{cold, netperf};
use hookbench_record::Warning;
use hookbench_record::model::{
    Cache, Family, Generator, Hook, Ip, Link, Method, Offloads, PacketFilter, Receiver, TapPath,
    Traffic, Unit,
};
use hookbench_rewrite::Selection;

/// The share of a capture's bytes that may be too long for the MTU without a warning.
const NOTABLY_SKIPPED: f64 = 0.01;

/// The receive path: the hooks, and the ways in which they copy.
const PROFILED: &[&str] = &[
    "__netif_receive_skb_core",
    "do_xdp_generic",
    "skb_pp_cow_data",
    "pskb_expand_head",
    "__pskb_pull_tail",
    "cls_bpf_classify",
];

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum GeneratorArg {
    /// netperf where it is on PATH and can make the traffic, else the built-in one
    Auto,
    Netperf,
    Builtin,
}

#[derive(Debug, Clone, clap::Args)]
pub struct RunArgs {
    /// The arms to compare; one named twice is a null control
    ///
    /// [default: none,xdpgeneric,xdpgeneric-nolinear,cls_bpf, tcx where the kernel has it, and
    /// xdpdrv with --loop]
    #[arg(long, value_delimiter = ',', value_name = "ARMS", value_parser = named::<Hook>())]
    pub hooks: Vec<Hook>,
    /// FILE.o[:FUNCTION], or one of pass, drop, parse, payload, tx and redirect; a list is a sweep
    #[arg(long, default_value = "pass", value_name = "PROGRAM")]
    pub program: Vec<String>,
    /// An older version of --program, to run in the same rounds as ARM@baseline
    ///
    /// [then --hooks is xdpgeneric,cls_bpf by default; --fail-above leaves out one that could show nothing more]
    #[arg(long, conflicts_with = "tc_program", value_name = "PROGRAM")]
    pub baseline: Option<String>,
    /// With --baseline: fail unless it is at most this much slower
    ///
    /// Exit with 0 if the program's own time is shown to be at most this much
    /// longer, such as 2%; with 3 if it is shown to be more, or packets fare differently; and
    /// otherwise with 4 [then --duration is until it can tell, from 5s to 60s for each case]
    #[arg(long, requires = "baseline", value_parser = percentage, value_name = "PERCENT")]
    pub fail_above: Option<f64>,
    #[arg(long, value_name = "KINDS", help = traffic_help())]
    pub traffic: Vec<String>,
    /// The number of flows; a list is a sweep
    ///
    /// Each is from an address and port of its own: up to a million, or 1000 for TCP
    #[arg(long, value_delimiter = ',', value_name = "N")]
    pub flows: Vec<u32>,
    /// The version of IP; a list is a sweep [default: 4]
    #[arg(long, hide_short_help = true, value_delimiter = ',', value_name = "VERSION", value_parser = named::<Ip>())]
    pub ip: Vec<Ip>,
    /// Tag every frame with this VLAN, or with none for 0; a list is a sweep
    #[arg(long, hide_short_help = true, value_delimiter = ',', value_name = "ID", value_parser = clap::value_parser!(u16).range(..=4094))]
    pub vlan: Vec<u16>,
    /// What makes TCP and UDP traffic
    #[arg(long, hide_short_help = true, default_value = "auto")]
    pub generator: GeneratorArg,
    /// The link's MTU; a list is a sweep [default: 1500, or 65536 on lo]
    #[arg(
        long,
        hide_short_help = true,
        value_delimiter = ',',
        value_name = "BYTES"
    )]
    pub mtu: Vec<usize>,
    /// The Ethernet frame without FCS; a list is a sweep
    ///
    /// [default: the largest for streams; small for request/response and on a tap]
    #[arg(long, value_delimiter = ',', value_name = "BYTES")]
    pub size: Vec<usize>,
    /// The offload profile; a list is a sweep [default: wire, or tso on lo]
    #[arg(long, value_delimiter = ',', value_parser = named::<Offloads>())]
    pub offloads: Vec<Offloads>,
    /// Where the payload is when the hook meets it; a list is a sweep [default: hot]
    #[arg(long, value_delimiter = ',', value_name = "STATE", value_parser = named::<Cache>())]
    pub cache: Vec<Cache>,
    /// Frames per send of the built-in UDP and AF_XDP streams; a list is a sweep
    /// [default: 32, or 1 with --rate]
    #[arg(
        long,
        hide_short_help = true,
        value_delimiter = ',',
        value_name = "FRAMES"
    )]
    pub batch: Vec<usize>,
    /// What receives built-in UDP and AF_XDP traffic
    #[arg(long, hide_short_help = true, default_value = "socket", value_parser = named::<Receiver>())]
    pub receiver: Receiver,
    /// The private link to make
    #[arg(
        long, hide_short_help = true,
        default_value = "veth",
        conflicts_with = "dev",
        value_parser = one_of(&Link::PRIVATE)
    )]
    pub link: Link,
    /// Make the receiver a router, and address the traffic beyond its second link
    #[arg(long, conflicts_with = "dev")]
    pub forward: bool,
    /// The tap's receive path; a list is a sweep [default: fast,slow]
    #[arg(long, hide_short_help = true, value_delimiter = ',', value_parser = named::<TapPath>())]
    pub tap_path: Vec<TapPath>,
    /// How xdpgeneric-nolinear avoids the copy [default: the knob where the kernel has it]
    #[arg(long, hide_short_help = true, value_name = "METHOD", value_parser = named::<Method>())]
    pub nolinear: Option<Method>,
    /// Also report each CPU's figures
    #[arg(long, hide_short_help = true)]
    pub per_cpu: bool,
    /// With --dev: run this shell command to make the traffic
    #[arg(long, hide_short_help = true, requires = "dev", conflicts_with_all = ["traffic", "peer", "loop_dev"], value_name = "COMMAND")]
    pub traffic_cmd: Option<String>,
    /// With --dev: count only packets that match, such as 'tcp port 5201 host 192.0.2.1'
    #[arg(
        long, hide_short_help = true,
        requires = "dev",
        conflicts_with_all = ["peer", "loop_dev"],
        value_name = "EXPRESSION"
    )]
    pub filter: Option<PacketFilter>,
    #[command(flatten)]
    pub device: DeviceArgs,
    #[command(flatten)]
    pub config: ProgramConfigArgs,
    #[command(flatten)]
    pub measuring: MeasuringArgs,
    #[command(flatten)]
    pub artifacts: ArtifactArgs,
}

fn traffic_help() -> String {
    let default = "tcp-stream, or udp-stream on a tap and with --flows or --baseline";
    format!(
        "{}; a list is a sweep [default: {default}]",
        Traffic::choices()
    )
}

impl RunArgs {
    /// Reads every file that the options name, so that a bad one fails before anything is set up.
    pub fn read(&self, unit: Unit) -> Result<RunOptions> {
        let mut shared = shared::options(&self.measuring, &self.device, &self.mtu, PROFILED)?;
        shared.effort.limit = self.fail_above;
        let traffic = self.traffic_kinds()?;
        let tc_program = self.config.tc_program()?;
        let mut programs = Vec::new();
        for spec in self.program_specs() {
            programs.push(self.config.open(&spec, Family::Xdp)?);
        }
        let baseline = self
            .baseline
            .as_ref()
            .map(|spec| self.config.open(spec, programs[0].written_for));
        let baseline = baseline.transpose()?;
        let all = itertools::chain!(&baseline, &programs, &tc_program);
        let config = self.config.read(&all.collect_vec())?;
        let shared_maps = config
            .live
            .iter()
            .flat_map(|live| live.shared_maps())
            .count();
        ensure_usage!(
            self.device.peer.is_none() || shared_maps == 0,
            "a Bloom filter can't be copied to the peer: give its values with --map 'MAP[]=VALUE'"
        );
        Ok(RunOptions {
            baseline,
            flows: self.flows.clone(),
            ips: self.ip.clone(),
            vlans: self.vlan.clone(),
            hooks: self.hooks.clone(),
            programs,
            tc_program,
            config,
            traffic,
            traffic_command: self.traffic_cmd.clone(),
            generator: match self.generator {
                GeneratorArg::Auto => None,
                GeneratorArg::Netperf => Some(Generator::Netperf),
                GeneratorArg::Builtin => Some(Generator::Builtin),
            },
            has_netperf: netperf::is_installed().is_ok(),
            sizes: self.size.clone(),
            offloads: self.offloads.clone(),
            batches: self.batch.clone(),
            receiver: self.receiver,
            link: if shared.device.is_some() {
                Link::Dev
            } else {
                self.link
            },
            forwards: self.forward,
            tap_paths: self.tap_path.clone(),
            nolinear: self.nolinear,
            per_cpu: self.per_cpu,
            keeps_frames: self.artifacts.capture.is_some(),
            dumps_maps: self.artifacts.dump_maps.is_some(),
            filter: self.filter,
            caches: self.cache.clone(),
            unit,
            has_two_cpus: self.measuring.has_two_cpus()?,
            reads_spliced_datagrams: self.cache.contains(&Cache::Cold)
                && cold::kernel_reads_datagrams(),
            shared,
        })
    }

    /// The files that `read` and the traffic open.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let mut files = self.config.files();
        for spec in self.program_specs().iter().chain(&self.baseline) {
            files.push(Selection::split(spec).0.into());
        }
        for traffic in self.traffic_kinds()? {
            if let Traffic::Pcap(path) = traffic {
                files.push(path);
            }
        }
        files.retain(|path| path.is_file());
        Ok(files)
    }

    fn program_specs(&self) -> Vec<String> {
        split_lists(&self.program, |spec| Selection::split(spec).0.exists())
    }

    fn traffic_kinds(&self) -> Result<Vec<Traffic>> {
        let names_a_file = |kind: &str| {
            kind.strip_prefix("pcap:")
                .is_some_and(|path| Path::new(path).exists())
        };
        let parse = |kind: &String| {
            let refuse = |problem| usage(format!("--traffic {kind}: {problem}"));
            kind.parse().map_err(refuse)
        };
        split_lists(&self.traffic, names_a_file)
            .iter()
            .map(parse)
            .collect()
    }
}

/// The distinct items of some comma lists. A comma may be part of a file's name, so a list that
/// names a file is one item.
fn split_lists(lists: &[String], names_a_file: impl Fn(&str) -> bool) -> Vec<String> {
    let items = lists.iter().flat_map(|list| match names_a_file(list) {
        true => vec![list.as_str()],
        false => list.split(',').collect(),
    });
    items.unique().map(String::from).collect()
}

/// Also reads each capture through, so that a damaged one fails before anything is set up.
pub fn plan(options: &RunOptions) -> Result<Plan> {
    let mut plan = plan::plan_run(options)?;
    let mut surveys: HashMap<(PathBuf, usize), CaptureStats> = HashMap::new();
    for job in &mut plan.jobs {
        let Workload::Run(work) = &mut job.work else {
            continue;
        };
        let common = &work.common;
        let Traffic::Pcap(path) = &common.traffic else {
            continue;
        };
        let key = (path.clone(), common.mtu);
        if !surveys.contains_key(&key) {
            surveys.insert(key.clone(), survey(path, common.mtu)?);
        }
        let share = surveys[&key].share_of_bytes_oversized();
        if share > NOTABLY_SKIPPED {
            plan.left_out.push(Warning::CaptureSkipped {
                capture: files::name_of(path),
                share,
                mtu: common.mtu,
                needed_mtu: surveys[&key].needed_mtu,
            });
        }
        work.capture_survey = Some(surveys[&key].to_string());
        work.capture_frames = Some(surveys[&key].used);
    }
    Ok(plan)
}

fn survey(capture: &Path, mtu: usize) -> Result<CaptureStats> {
    ensure_usage!(
        capture.is_file() || capture.is_dir() || !capture.exists(),
        "{} is a pipe or a device, and a capture is read again for each set-up: save it as a file",
        capture.display()
    );
    Capture::survey(capture, mtu)
}
