//! The plan of `run`.

use std::ops::RangeInclusive;

use anyhow::Result;

use super::sweep::{Sweep, require_few_cases};
use super::{Job, LOOPBACK_MTU, Plan, RunWork, SharedOptions, Workload, ensure_within, gate};
use hookbench_base::error::ensure_usage;
use hookbench_net::program::ProgramConfig;
use hookbench_record::model::{
    Arm, ArmName, Cache, Family, Generator, Hook, Ip, Link, MAX_ARMS, Method, Offloads,
    PacketFilter, Receiver, RunCase, Side, TapPath, Traffic, Unit, WakeUps,
};
use hookbench_record::packets::ETHERNET_BYTES;
use hookbench_rewrite::Selection;

const MAX_FRAME: usize = LOOPBACK_MTU + ETHERNET_BYTES;

const DEFAULT_BATCH: usize = 32;
const BATCHES: RangeInclusive<usize> = 1..=1024;

/// An empty list means that the option wasn't given.
#[derive(Debug, Clone)]
pub struct RunOptions {
    pub hooks: Vec<Hook>,
    pub programs: Vec<Selection>,
    pub tc_program: Option<Selection>,
    pub baseline: Option<Selection>,
    pub flows: Vec<u32>,
    pub ips: Vec<Ip>,
    pub vlans: Vec<u16>,
    pub config: ProgramConfig,
    pub traffic: Vec<Traffic>,
    pub traffic_command: Option<String>,
    /// `None` takes netperf if it is installed and can make the traffic.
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

pub fn plan_run(options: &RunOptions) -> Result<Plan> {
    options.validate()?;
    let mut cases = options.cases()?;
    let left_out = options.leave_out_impossible(&mut cases)?;
    for case in &mut cases {
        options.complete(case)?;
    }
    let mut jobs = Vec::new();
    for program in &options.programs {
        let groups = cases.chunk_by(|a, b| a.common() == b.common());
        jobs.extend(groups.map(|cases| options.job(program, cases)));
    }
    let arms_were_named = !options.hooks.is_empty();
    let mut hooks = if arms_were_named {
        options.hooks.clone()
    } else {
        options.default_hooks()
    };
    // A prelinearized arm has no profile, so the copy's profile is compared with that of `none`.
    let is_generic = |hook: &Hook| matches!(hook, Hook::Xdpgeneric | Hook::XdpgenericNolinear);
    let is_about_the_copy =
        hooks.iter().all(is_generic) && hooks.contains(&Hook::XdpgenericNolinear);
    if options.shared.profile.is_some() && is_about_the_copy {
        hooks.insert(0, Hook::None);
    }
    let is_tc_left_out = !arms_were_named && !hooks.contains(&Hook::ClsBpf);
    let arms = options.labels(hooks);
    let mut plan = options.shared.plan(jobs, arms, arms_were_named);
    plan.left_out = left_out;
    if options.baseline.is_some() && is_tc_left_out {
        plan.only_loaded = Some(ArmName::of(Hook::ClsBpf));
    }
    plan.require_feasible(options.unit)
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
            ensure_within("--size", size, 1..=MAX_FRAME, "")?;
        }
        for &batch in &self.batches {
            ensure_within("--batch", batch, BATCHES, "")?;
        }
        Ok(())
    }

    fn job(&self, program: &Selection, cases: &[RunCase]) -> Job {
        let common = cases[0].common();
        let mtu = common.mtu;
        let mut config = self.config.clone();
        let has_quota = self.has_quota(&common.traffic);
        config.has_fixed_seeds = has_quota;
        let work = RunWork {
            baseline: self.baseline.clone(),
            has_quota,
            may_skip_tc: self.hooks.is_empty() && self.baseline.is_none(),
            wants_only_marked_passes: self.shared.effort.wants_only_marked_passes(),
            capture_frames: None,
            cases: cases.to_vec(),
            common,
            program: program.clone(),
            tc_program: self.tc_program.clone(),
            config,
            nolinear: self.nolinear,
            filter: self.filter.unwrap_or_default(),
            per_cpu: self.per_cpu,
            keeps_frames: self.keeps_frames,
            dumps_maps: self.dumps_maps,
            capture_survey: None,
        };
        self.shared
            .job(Workload::Run(work.into()), Side::Receiver, mtu)
    }

    /// With `--baseline`, each arm that has a program is followed by the same arm with the baseline.
    fn labels(&self, hooks: Vec<Hook>) -> Vec<ArmName> {
        let mut labels = Vec::new();
        for label in ArmName::all(hooks.into_iter().map(Arm::from)) {
            let has_twin =
                self.baseline.is_some() && label.arm.family().is_some() && !label.is_null_control();
            let twin = has_twin.then(|| label.for_baseline());
            labels.push(label);
            labels.extend(twin);
        }
        labels
    }

    /// Instruction counts repeat exactly if the packets do, which TCP's and a NIC's never would.
    pub(super) fn has_quota(&self, traffic: &Traffic) -> bool {
        self.baseline.is_some()
            && self.unit == Unit::Instructions
            && self.link.is_private()
            && self.shared.rate.is_none()
            && self.generator != Some(Generator::Netperf)
            && !traffic.is_two_way()
    }

    fn default_hooks(&self) -> Vec<Hook> {
        // The question is then about the program, and every further arm would take time from it.
        if let Some(baseline) = &self.baseline {
            let is_gated_by_time = self.shared.effort.limit.is_some() && self.unit == Unit::Ns;
            if is_gated_by_time && let Some(hook) = gate::sufficient_hook(&self.programs, baseline)
            {
                return vec![hook];
            }
            return vec![Hook::Xdpgeneric, Hook::ClsBpf];
        }
        let mut hooks = self.link.default_hooks().to_vec();
        let device = self.shared.device.as_ref();
        // Native XDP may reset the link, which does no harm on a test cable.
        if device.is_some_and(|device| device.loop_device.is_some()) {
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

    /// A NIC has GRO on, so the choice of a hook for a user's program is made with it too. Of our
    /// traffic, GRO merges only a TCP stream.
    fn offloads_to_sweep(&self) -> Vec<Offloads> {
        let is_stream = match &self.traffic[..] {
            [] => self.default_traffic().is_tcp_stream(),
            named => named.iter().all(Traffic::is_tcp_stream),
        };
        let is_open_choice =
            self.hooks.is_empty() && self.baseline.is_none() && self.shared.profile.is_none();
        let is_users = self
            .programs
            .iter()
            .any(|program| program.built_in.is_none());
        match self.offloads.is_empty() && self.link == Link::Veth {
            true if is_stream && is_open_choice && is_users => vec![Offloads::Wire, Offloads::Gro],
            _ => self.offloads.clone(),
        }
    }

    /// Every combination of the swept options, without the defaults that depend on the combination.
    fn cases(&self) -> Result<Vec<RunCase>> {
        let mut tap_paths = self.tap_paths.clone();
        if self.link == Link::Tap && tap_paths.is_empty() {
            tap_paths = vec![TapPath::Fast, TapPath::Slow];
        }
        let mut sweep = Sweep(vec![RunCase {
            link: self.link,
            forwards: self.forwards,
            mtu: self.default_mtu(),
            offloads: self.link.default_offloads(),
            tap_path: None,
            traffic: self.default_traffic(),
            generator: None,
            size: None,
            batch: DEFAULT_BATCH,
            is_batch_named: !self.batches.is_empty(),
            rate: self.shared.rate,
            receiver: self.receiver,
            wake_ups: WakeUps::AsScheduled,
            cache: None,
            flows: None,
            ip: None,
            vlan: None,
        }]);
        sweep.over(&self.traffic, |case, traffic| case.traffic = traffic)?;
        sweep.over(&self.flows, |case, flows| case.flows = Some(flows))?;
        sweep.over(&self.ips, |case, ip| case.ip = Some(ip))?;
        sweep.over(&self.vlans, |case, vlan| case.vlan = Some(vlan))?;
        sweep.over(&self.offloads_to_sweep(), |case, set| {
            case.offloads = Some(set)
        })?;
        sweep.over(&self.shared.mtus, |case, mtu| case.mtu = mtu)?;
        // These come last, so that the cases that can share a set-up are neighbours.
        sweep.over(&tap_paths, |case, path| case.tap_path = Some(path))?;
        let caches = self.cache_states()?;
        sweep.over(&caches, |case, cache| case.cache = Some(cache))?;
        sweep.over(&self.sizes, |case, size| case.size = Some(size))?;
        sweep.over(&self.batches, |case, batch| case.batch = batch)?;
        require_few_cases(sweep.0.len() * self.programs.len())?;
        Ok(sweep.0)
    }

    /// The options of `hookbench run` with no arguments, on a machine with netperf.
    pub fn defaults() -> Self {
        Self {
            hooks: Vec::new(),
            programs: vec![Selection::open("pass", Family::Xdp).expect("it is built in")],
            tc_program: None,
            baseline: None,
            flows: Vec::new(),
            ips: Vec::new(),
            vlans: Vec::new(),
            config: ProgramConfig::default(),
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
