//! What a host needs to know to build a set-up.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use hookbench_net::program::{MANY_ENTRIES, ProgramConfig};
use hookbench_net::traffic::{flows, tcp};
use hookbench_record::model::{
    Arm, ArmName, Fact, Facts, Family, Hook, JobSettings, Link, Method, PacketFilter, Params,
    RunCase, Side, TxCase, Unit,
};
use hookbench_rewrite::Selection;

/// The cases that run on one set-up, and so share their rounds.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Job {
    pub work: Workload,
    /// `None` for a private link, whose two ends are both on this host.
    pub device: Option<DeviceEnd>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Workload {
    Run(Box<RunWork>),
    Tx(TxWork),
}

impl Workload {
    pub fn case_count(&self) -> usize {
        match self {
            Self::Run(work) => work.cases.len(),
            Self::Tx(_) => 1,
        }
    }

    /// How many passes an arm takes in each round, at most.
    pub fn max_passes(&self, arm: &Arm) -> usize {
        let (Self::Run(work), Some(hook)) = (self, arm.hook()) else {
            return 1;
        };
        if work.has_only_marked_pass(hook) {
            return 1;
        }
        let common = &work.common;
        let has_latency_pass = common.uses_one_cpu && common.has_application_latency;
        1 + usize::from(hook.can_be_timed()) + usize::from(has_latency_pass)
    }

    /// Whether an arm can be put in force, and be up to speed, within a fraction of a millisecond. A
    /// program with many map entries needs longer to get them back into the caches.
    pub fn can_take_short_turns(&self) -> bool {
        match self {
            Self::Run(work) => {
                let JobSettings { link, traffic, .. } = &work.common;
                link.is_private() && traffic.is_ours() && !traffic.is_capture() && work.cycle() <= 1
            }
            Self::Tx(work) => work.keeps_sockets() && work.command.is_none(),
        }
    }

    /// The settings of each case.
    pub fn params(&self) -> Vec<Params> {
        match self {
            Self::Run(work) => work.cases.iter().map(|case| work.params(case)).collect(),
            Self::Tx(work) => vec![work.case.params()],
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunWork {
    /// At least one.
    pub cases: Vec<RunCase>,
    pub common: JobSettings,
    pub program: Selection,
    pub tc_program: Option<Selection>,
    /// The older version of `program`.
    pub baseline: Option<Selection>,
    /// Whether the sender has a quota: each marked pass then gets the same range of frames in every
    /// arm.
    pub has_quota: bool,
    /// Whether the tc arms are default ones, and so are left out where the export couldn't be deployed.
    pub may_skip_tc: bool,
    pub wants_only_marked_passes: bool,
    pub config: ProgramConfig,
    /// `None` takes the best method that the hosts have.
    pub nolinear: Option<Method>,
    pub filter: PacketFilter,
    pub per_cpu: bool,
    /// Whether an audit keeps some of the frames that leave the program.
    pub keeps_frames: bool,
    /// Whether each arm has maps of its own, which are read after the last round.
    pub dumps_maps: bool,
    /// What a survey of the capture found, if the traffic is one.
    pub capture_survey: Option<String>,
    pub capture_frames: Option<u64>,
}

/// Which of a job's programs an arm runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Version {
    /// `--program`, rewritten if it was written for the other family of hooks.
    Main,
    /// `--tc-program`
    TcProgram,
    /// `--baseline`
    Baseline,
}

impl RunWork {
    pub fn has_only_marked_pass(&self, hook: Hook) -> bool {
        self.wants_only_marked_passes && hook.can_be_timed()
    }

    pub fn version_for(&self, label: &ArmName) -> Version {
        if label.is_baseline() {
            Version::Baseline
        } else if label.arm.family() == Some(Family::Tc) && self.tc_program.is_some() {
            Version::TcProgram
        } else {
            Version::Main
        }
    }

    pub fn selection(&self, version: Version) -> &Selection {
        let own = match version {
            Version::Main => None,
            Version::TcProgram => self.tc_program.as_ref(),
            Version::Baseline => self.baseline.as_ref(),
        };
        own.unwrap_or(&self.program)
    }

    /// How many packets it takes to see every flow. New maps get that many before they are measured. A
    /// capture's frames count as flows only where two versions are compared.
    pub fn cycle(&self) -> u64 {
        let common = &self.common;
        let compared_frames = self.capture_frames.filter(|_| self.baseline.is_some());
        match (common.flows, compared_frames) {
            (Some(flows), _) if common.traffic.is_tcp_stream() => {
                u64::from(flows) * tcp::SEGMENTS_PER_BURST as u64
            }
            (Some(flows), _) => flows.into(),
            (None, Some(frames)) => frames.min(flows::MAX_FLOWS.into()),
            (None, None) => 1,
        }
    }

    /// The number of packets after which the traffic repeats. Traffic that we don't send never does.
    pub fn distinct_packets(&self) -> u64 {
        if self.common.traffic.is_ours() {
            self.capture_frames.unwrap_or_else(|| self.cycle())
        } else {
            u64::MAX
        }
    }

    /// The frames of a pass with a quota: whole cycles, unless even one would take too long.
    pub fn quota_frames(&self) -> u64 {
        const MIN: u64 = 2_000;
        const MAX: u64 = 20_000;
        MIN.next_multiple_of(self.cycle()).min(MAX)
    }

    /// Whether filling its maps, or showing them every flow, takes long.
    pub fn is_slow_to_set_up(&self) -> bool {
        self.config.entries.max(self.cycle() as usize) > MANY_ENTRIES
    }

    /// Whether all arms and set-ups use one copy of each large live map. Its layout in memory then
    /// favours no arm. Different programs mustn't see each other's writes, nor must arms that are dumped.
    pub fn shares_large_maps(&self) -> bool {
        self.baseline.is_none() && self.tc_program.is_none() && !self.dumps_maps
    }

    /// An existing link may carry other traffic than ours: our own SSH session, for one.
    pub fn counts_only_its_flow(&self) -> bool {
        let common = &self.common;
        !common.link.is_private() && common.traffic.is_ours()
    }

    pub fn is_one_flow(&self) -> bool {
        self.common.traffic.is_ours() && self.cases.iter().all(|case| case.flows.is_none())
    }

    pub fn has_filter(&self) -> bool {
        self.counts_only_its_flow() || self.filter != PacketFilter::default()
    }

    pub fn may_redirect(&self) -> bool {
        let versions = [Version::Main, Version::TcProgram, Version::Baseline];
        let may_redirect = |version| self.selection(version).object.may_redirect();
        versions.into_iter().any(may_redirect)
    }

    /// What is known about its cases before they run.
    pub fn facts(&self) -> Facts {
        let mut facts = Facts::default();
        facts.set_if_some(Fact::EgressProgram, self.program.sign_of_egress());
        facts.set_if_some(Fact::MapsFrom, self.config.live.as_ref());
        facts.set_if_some("capture", self.capture_survey.as_ref());
        let common = &self.common;
        if common.flows.is_some() && common.traffic.is_udp_stream() && common.link != Link::Tap {
            facts.set("UDP sender", "AF_PACKET, as a socket has one source");
        }
        if common.framing.vlan.is_some() {
            let how = "tagged by a tc filter, and untagged by one behind every arm";
            facts.set("VLAN", how);
        }
        if self.has_quota {
            facts.set("packets", format!("{} a pass, the same in the same order for each version; hash maps have one seed", self.quota_frames()));
        }
        facts
    }

    fn params(&self, case: &RunCase) -> Params {
        Params {
            program: Some(self.program.label()),
            baseline: self.baseline.as_ref().map(|older| older.label()),
            tc_program: self.tc_program.as_ref().map(|own| own.label()),
            ..case.params()
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TxWork {
    pub case: TxCase,
    /// The shell command behind the arm `command`.
    pub command: Option<String>,
    /// With `--count`: the frames that each arm sends in each round.
    pub frames_by_round: Option<Vec<u64>>,
    /// What the clock will count.
    pub unit: Unit,
}

impl TxWork {
    /// Whether each mode has a link of its own, on which its sockets stay open. Opening and closing
    /// them waits for RCU. The instruction clock would count the work of taking those links apart.
    pub fn keeps_sockets(&self) -> bool {
        self.case.link.is_private() && self.frames_by_round.is_none() && self.unit == Unit::Ns
    }
}

/// This host's end of an existing link.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeviceEnd {
    pub device: Locator,
    pub side: Side,
    /// Only if the user gave `--mtu`.
    pub new_mtu: Option<usize>,
    pub force: bool,
    /// The other port of the cable, where this host has that too.
    pub loop_device: Option<String>,
    /// The other end's name, where the user gave it.
    pub peer_device: Option<String>,
    /// The address by which we reach the peer's sshd.
    pub ssh_server: Option<IpAddr>,
}

impl DeviceEnd {
    /// The sides whose devices are on this host.
    pub fn own_sides(&self) -> impl Iterator<Item = Side> + use<> {
        let far = self.loop_device.is_some().then_some(self.side.other());
        [self.side].into_iter().chain(far)
    }

    /// The peer's end of the same link, given this end's address.
    pub fn other_end(&self, own_address: IpAddr) -> Self {
        let device = match &self.peer_device {
            Some(name) => Locator::Named(name.clone()),
            None => Locator::Toward(own_address),
        };
        Self {
            device,
            side: self.side.other(),
            loop_device: None,
            peer_device: None,
            ssh_server: None,
            ..*self
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Locator {
    Named(String),
    /// The device through which this address is reached.
    Toward(IpAddr),
}
