//! The plan of `run`.

use std::ops::RangeInclusive;

use anyhow::Result;

use super::sweep::Sweep;
use super::{Job, LOOPBACK_MTU, Plan, RunWork, SharedOptions, Work, ensure_within, gated};
use hookbench_base::error::{ensure_usage, usage};
use hookbench_net::program::Presets;
use hookbench_record::Warning;
use hookbench_record::file::MOST_BYTES_OF_ROUNDS;
use hookbench_record::model::{
    Arm, Cache, Family, Generator, Hook, Ip, Label, Link, MAX_ARMS, Method, Offloads, PacketFilter,
    Receiver, RunCase, Side, TapPath, Traffic, Transport, Unit, WakeUps,
};
use hookbench_record::packets::ETHERNET_BYTES;
use hookbench_rewrite::Selection;

const LARGEST_FRAME: usize = LOOPBACK_MTU + ETHERNET_BYTES;

const DEFAULT_BATCH: usize = 32;
const BATCHES: RangeInclusive<usize> = 1..=1024;

/// An empty list means that the option wasn't given.
#[derive(Debug, Clone)]
pub struct RunOptions {
    pub hooks: Vec<Hook>,
    pub programs: Vec<Selection>,
    pub tc_version: Option<Selection>,
    pub baseline: Option<Selection>,
    pub flows: Vec<u32>,
    pub ips: Vec<Ip>,
    pub vlans: Vec<u16>,
    pub presets: Presets,
    pub traffic: Vec<Traffic>,
    pub traffic_command: Option<String>,
    /// `None` takes netperf wherever it can be had and can make the traffic.
    pub generator: Option<Generator>,
    pub has_netperf: bool,
    pub sizes: Vec<usize>,
    pub offloads: Vec<Offloads>,
    pub batches: Vec<usize>,
    pub receiver: Receiver,
    pub link: Link,
    pub forwards: bool,
    pub tap_paths: Vec<TapPath>,
    pub nolinear: Option<Method>,
    pub per_cpu: bool,
    pub keeps_frames: bool,
    pub dumps_maps: bool,
    pub filter: Option<PacketFilter>,
    pub caches: Vec<Cache>,
    /// What the clock will count.
    pub unit: Unit,
    pub has_two_cpus: bool,
    /// Whether `sendfile` to a UDP socket reads the payload, for its checksum.
    pub reads_spliced_datagrams: bool,
    pub shared: SharedOptions,
}

/// One combination of the swept options, before the defaults that depend on it are filled in.
#[derive(Clone)]
pub(super) struct Choice {
    /// An index into the programs.
    program: usize,
    pub traffic: Traffic,
    offloads: Option<Offloads>,
    pub mtu: usize,
    pub size: Option<usize>,
    batch: Option<usize>,
    tap_path: Option<TapPath>,
    pub cache: Option<Cache>,
    flows: Option<u32>,
    pub ip: Option<Ip>,
    pub vlan: Option<u16>,
}

pub fn plan_run(options: &RunOptions) -> Result<Plan> {
    options.validate()?;
    let mut choices = options.choices()?;
    let left_out = options.leave_out_impossible(&mut choices)?;
    // Each entry is a program and the cases that can share one set-up with it.
    let mut groups: Vec<(usize, Vec<RunCase>)> = Vec::new();
    for choice in &choices {
        let case = options.case(choice)?;
        options.validate_shape(&case)?;
        match groups.last_mut() {
            Some((program, cases))
                if *program == choice.program && cases[0].common() == case.common() =>
            {
                cases.push(case)
            }
            _ => groups.push((choice.program, vec![case])),
        }
    }
    let jobs = groups
        .into_iter()
        .map(|(program, cases)| options.job(program, cases))
        .collect();
    let arms_were_named = !options.hooks.is_empty();
    let mut hooks = if arms_were_named {
        options.hooks.clone()
    } else {
        options.default_hooks()
    };
    // A prelinearized arm has no profile, so the copy's is set against that of no hook.
    let is_only_the_copy = hooks
        .iter()
        .all(|hook| matches!(hook, Hook::Xdpgeneric | Hook::XdpgenericNolinear));
    if options.shared.profile.is_some()
        && is_only_the_copy
        && hooks.contains(&Hook::XdpgenericNolinear)
    {
        hooks.insert(0, Hook::None);
    }
    let is_tc_left_out = !arms_were_named && !hooks.contains(&Hook::ClsBpf);
    let plan = Plan {
        only_loaded: (options.baseline.is_some() && is_tc_left_out)
            .then(|| Label::of(Hook::ClsBpf)),
        jobs,
        arms: options.labels(hooks),
        arms_were_named,
        effort: options.shared.effort,
        profile: options.shared.profile.clone(),
        left_out,
        room: MOST_BYTES_OF_ROUNDS,
    };
    plan.require_feasible(options.unit)?;
    Ok(plan)
}

impl RunOptions {
    fn validate(&self) -> Result<()> {
        ensure_usage!(
            self.hooks.len() <= MAX_ARMS,
            "--hooks names over {MAX_ARMS} arms"
        );
        ensure_usage!(
            self.baseline.is_none()
                || self.hooks.is_empty()
                || self.hooks.iter().any(|hook| hook.can_be_timed()),
            "--baseline compares the program's own time, which none of these --hooks has"
        );
        self.validate_link()?;
        for &size in &self.sizes {
            ensure_within("--size", size, 1..=LARGEST_FRAME, "")?;
        }
        for &batch in &self.batches {
            ensure_within("--batch", batch, BATCHES, "")?;
        }
        Ok(())
    }

    fn job(&self, program: usize, cases: Vec<RunCase>) -> Job {
        let common = cases[0].common();
        let mtu = common.mtu;
        let mut presets = self.presets.clone();
        let is_metered = self.is_metered(&common.traffic);
        presets.has_fixed_seeds = is_metered;
        let work = RunWork {
            baseline: self.baseline.clone(),
            is_metered,
            wants_only_marked_passes: self.shared.effort.wants_only_marked_passes(),
            capture_frames: None,
            cases,
            common,
            program: self.programs[program].clone(),
            tc_version: self.tc_version.clone(),
            presets,
            nolinear: self.nolinear,
            filter: self.filter.unwrap_or_default(),
            per_cpu: self.per_cpu,
            keeps_frames: self.keeps_frames,
            dumps_maps: self.dumps_maps,
            capture_survey: None,
        };
        self.shared.job(Work::Run(work.into()), Side::Receiver, mtu)
    }

    /// Traffic that can't be cold is left out of a sweep, so long as it has another state there
    /// and some other traffic is cold. Returns what to say about it.
    fn leave_out_impossible(&self, choices: &mut Vec<Choice>) -> Result<Vec<Warning>> {
        let is_cold = |choice: &Choice| choice.cache == Some(Cache::Cold);
        let mut reasons = Vec::new();
        choices.retain(|choice| match self.why_not_cold(&choice.traffic) {
            Some(why) if is_cold(choice) => {
                reasons.push(format!("{} can't have --cache cold: {why}", choice.traffic));
                false
            }
            _ => true,
        });
        reasons.dedup();
        let has_both_kinds = choices.iter().any(is_cold) && !choices.iter().all(is_cold);
        match reasons.first() {
            Some(reason) if !has_both_kinds => Err(usage(reason)),
            _ => Ok(reasons
                .into_iter()
                .map(|reason| Warning::LeftOut { reason })
                .collect()),
        }
    }

    /// With a baseline, each arm that has a program is followed by its twin.
    fn labels(&self, hooks: Vec<Hook>) -> Vec<Label> {
        let mut labels = Vec::new();
        for label in Label::all(hooks.into_iter().map(Arm::from)) {
            let has_twin =
                self.baseline.is_some() && label.arm.family().is_some() && !label.is_null_control();
            let twin = has_twin.then(|| label.for_baseline());
            labels.push(label);
            labels.extend(twin);
        }
        labels
    }

    /// Instructions repeat exactly, if the packets do. TCP's and a NIC's never would.
    fn is_metered(&self, traffic: &Traffic) -> bool {
        self.baseline.is_some()
            && self.unit == Unit::Instructions
            && self.link.is_private()
            && self.shared.rate.is_none()
            && self.generator != Some(Generator::Netperf)
            && !traffic.is_two_way()
    }

    fn default_hooks(&self) -> Vec<Hook> {
        // The question is then about the program, and each further arm takes rounds from it.
        if let Some(baseline) = &self.baseline {
            let is_gated_by_time = self.shared.effort.limit.is_some() && self.unit == Unit::Ns;
            let only = is_gated_by_time.then(|| gated::sufficient_hook(&self.programs, baseline));
            return only
                .flatten()
                .map_or(vec![Hook::Xdpgeneric, Hook::ClsBpf], |hook| vec![hook]);
        }
        let mut hooks = self.link.default_hooks().to_vec();
        // It may reset the link, which matters to no one on a test cable.
        if self
            .shared
            .device
            .as_ref()
            .is_some_and(|device| device.loop_device.is_some())
        {
            hooks.push(Hook::Xdpdrv);
        }
        hooks
    }

    fn default_traffic(&self) -> Traffic {
        match (&self.traffic_command, &self.shared.device) {
            (Some(command), _) => Traffic::Command(command.clone()),
            (None, Some(device)) if !device.has_far_end() => Traffic::Ambient,
            // A program under test may well drop or bounce, which would stall TCP.
            _ if self.baseline.is_some() || !self.flows.is_empty() => Traffic::UdpStream,
            _ => self.link.default_traffic(),
        }
    }

    fn choices(&self) -> Result<Vec<Choice>> {
        let programs: Vec<usize> = (0..self.programs.len()).collect();
        let mut tap_paths = self.tap_paths.clone();
        if self.link == Link::Tap && tap_paths.is_empty() {
            tap_paths = vec![TapPath::Fast, TapPath::Slow];
        }
        let mut sweep = Sweep::starting_from(Choice {
            program: 0,
            traffic: self.default_traffic(),
            offloads: self.link.default_offloads(),
            mtu: self.default_mtu(),
            size: None,
            batch: None,
            tap_path: None,
            cache: None,
            flows: None,
            ip: None,
            vlan: None,
        });
        sweep.over(&programs, |choice, program| choice.program = program)?;
        sweep.over(&self.traffic, |choice, traffic| choice.traffic = traffic)?;
        sweep.over(&self.flows, |choice, flows| choice.flows = Some(flows))?;
        sweep.over(&self.ips, |choice, ip| choice.ip = Some(ip))?;
        sweep.over(&self.vlans, |choice, vlan| choice.vlan = Some(vlan))?;
        sweep.over(&self.offloads, |choice, offloads| {
            choice.offloads = Some(offloads)
        })?;
        sweep.over(&self.shared.mtus, |choice, mtu| choice.mtu = mtu)?;
        // These come last, so that the cases that can share a set-up are neighbours.
        sweep.over(&tap_paths, |choice, path| choice.tap_path = Some(path))?;
        sweep.over(&self.cache_states()?, |choice, cache| {
            choice.cache = Some(cache)
        })?;
        sweep.over(&self.sizes, |choice, size| choice.size = Some(size))?;
        sweep.over(&self.batches, |choice, batch| choice.batch = Some(batch))?;

        Ok(sweep.combinations())
    }

    fn case(&self, choice: &Choice) -> Result<RunCase> {
        let generator = self.generator(choice)?;
        let batch = self.batch(choice);
        self.validate_mtu(choice.mtu)?;
        Ok(RunCase {
            link: self.link,
            forwards: self.forwards,
            mtu: choice.mtu,
            offloads: choice.offloads,
            tap_path: choice.tap_path,
            traffic: choice.traffic.clone(),
            generator,
            size: self.size(choice)?,
            batch,
            is_batch_named: choice.batch.is_some(),
            rate: self.shared.rate,
            receiver: self.receiver,
            wake_ups: self.wake_ups(choice),
            cache: choice.cache,
            flows: choice.flows,
            ip: choice.ip,
            vlan: choice.vlan,
        })
    }

    /// A sender of datagrams never blocks, so the scheduler decides how many of them the receiver
    /// finds at a time. That number changes with the arm, and its wake-ups would count as the hook's cost.
    /// Under AF_XDP that has been seen only in a guest, whose windows are too short to even it out.
    /// Where no whole cost is measured, the wake-ups would only take time from the packets.
    fn wake_ups(&self, choice: &Choice) -> WakeUps {
        let traffic = &choice.traffic;
        let is_stream = matches!(traffic, Traffic::UdpStream | Traffic::Xsk);
        let shares_a_cpu = choice.cache.is_some_and(Cache::uses_one_cpu);
        match self.unit {
            Unit::Instructions if is_stream => WakeUps::ForEachDatagram,
            Unit::Ns
                if is_stream && shares_a_cpu && self.shared.effort.wants_only_marked_passes() =>
            {
                WakeUps::Seldom
            }
            Unit::Ns if *traffic == Traffic::UdpStream && shares_a_cpu => WakeUps::ForEachDatagram,
            _ => WakeUps::AsScheduled,
        }
    }

    fn generator(&self, choice: &Choice) -> Result<Option<Generator>> {
        const SHAPING: &str = "--rate, --batch and --receiver xsk";
        let traffic = &choice.traffic;
        let on_tap = self.link == Link::Tap;
        ensure_usage!(
            !on_tap || traffic.is_capture() || *traffic == Traffic::UdpStream,
            "a tap takes udp-stream or pcap:FILE, not {traffic}"
        );
        let is_shaped =
            self.shared.rate.is_some() || choice.batch.is_some() || self.receiver == Receiver::Xsk;
        let can_be_shaped = traffic.is_ours() && traffic.transport() == Transport::Udp;
        ensure_usage!(
            !is_shaped || can_be_shaped,
            "{SHAPING} are for UDP and AF_XDP traffic, not {traffic}"
        );
        ensure_usage!(
            !traffic.is_capture() || self.receiver == Receiver::Socket,
            "a capture has no receiver"
        );
        if !traffic.is_generated() {
            return Ok(None);
        }
        if traffic.is_xsk() {
            return Ok(Some(Generator::Builtin));
        }
        let needs_sendfile = choice.cache == Some(Cache::Cold) && *traffic != Traffic::TcpStream;
        let netperf_can = !is_shaped && !on_tap && !needs_sendfile && choice.flows.is_none();
        // Its sendfile test takes its segment size from a route, and lo has none of ours.
        let lacks_route =
            self.link == Link::Lo && choice.cache == Some(Cache::Cold) && !self.sizes.is_empty();
        ensure_usage!(
            !lacks_route || self.generator != Some(Generator::Netperf),
            "on lo, --cache cold with a --size needs --generator builtin"
        );
        let netperf_can = netperf_can && !lacks_route;
        let generator = match self.generator {
            Some(named) => named,
            None if self.has_netperf && netperf_can && !self.is_metered(traffic) => {
                Generator::Netperf
            }
            None => Generator::Builtin,
        };
        ensure_usage!(
            generator == Generator::Builtin || netperf_can,
            "{SHAPING}, --flows and a tap need --generator builtin"
        );
        Ok(Some(generator))
    }

    fn batch(&self, choice: &Choice) -> usize {
        let sends_singly = self.shared.rate.is_some() || choice.traffic.is_request_response();
        let default = if sends_singly { 1 } else { DEFAULT_BATCH };
        choice.batch.unwrap_or(default)
    }
}

impl RunOptions {
    /// As `hookbench run` has them with no arguments, on a machine with netperf.
    pub fn defaults() -> Self {
        Self {
            hooks: Vec::new(),
            programs: vec![Selection::open("pass", Family::Xdp).expect("it is built in")],
            tc_version: None,
            baseline: None,
            flows: Vec::new(),
            ips: Vec::new(),
            vlans: Vec::new(),
            presets: Presets::default(),
            traffic: Vec::new(),
            traffic_command: None,
            generator: None,
            has_netperf: true,
            sizes: Vec::new(),
            offloads: Vec::new(),
            batches: Vec::new(),
            receiver: Receiver::Socket,
            link: Link::Veth,
            forwards: false,
            tap_paths: Vec::new(),
            nolinear: None,
            per_cpu: false,
            keeps_frames: false,
            dumps_maps: false,
            filter: None,
            caches: Vec::new(),
            unit: Unit::Ns,
            has_two_cpus: true,
            reads_spliced_datagrams: false,
            shared: SharedOptions::default(),
        }
    }
}
