//! The one or two hosts of a measurement, and a set-up that spans them.

use anyhow::{Context, Result, ensure};

use crate::host::{Host, Machine, Reply, Request, SetUpInfo, TearDownReport};
use crate::plan::{DeviceEnd, Job};
use hookbench_record::model::{Facts, Side, Unit};
use hookbench_record::packets::Addresses;
use hookbench_record::{Clock, Warning};

struct Member {
    host: Box<dyn Host>,
    machine: Machine,
}

impl Member {
    fn greet(mut host: Box<dyn Host>, hello: Request) -> Result<Self> {
        let machine = host.ask(hello)?;
        Ok(Self { host, machine })
    }
}

pub struct Hosts {
    local: Member,
    peer: Option<Member>,
}

impl Hosts {
    pub fn new(
        local: Box<dyn Host>,
        unit: Unit,
        cpus: Vec<usize>,
        device: Option<DeviceEnd>,
    ) -> Result<Self> {
        let local = Member::greet(local, Request::Hello { unit, cpus, device })?;
        Ok(Self { local, peer: None })
    }

    /// `own_end` is this host's.
    pub fn add_peer(&mut self, peer: Box<dyn Host>, own_end: &DeviceEnd) -> Result<()> {
        let device = self.local.machine.address.map(|own| own_end.other_end(own));
        let (unit, cpus) = (Unit::Ns, Vec::new());
        self.peer = Some(Member::greet(peer, Request::Hello { unit, cpus, device })?);
        Ok(())
    }

    pub fn peer_lacks_netperf(&self) -> bool {
        self.peer.iter().any(|peer| !peer.machine.has_netperf)
    }

    pub(super) fn local_machine(&self) -> &Machine {
        &self.local.machine
    }

    pub(super) fn peer_clock(&self) -> Option<Clock> {
        self.peer.as_ref().map(|peer| peer.machine.clock)
    }

    pub(super) fn local(&mut self) -> &mut dyn Host {
        self.local.host.as_mut()
    }

    /// The host at the other end of the link. On a private link, that is this one.
    pub(super) fn far_end(&mut self) -> &mut dyn Host {
        self.peer.as_mut().unwrap_or(&mut self.local).host.as_mut()
    }

    /// Asks this host, and then the peer.
    pub(super) fn ask_all<T: TryFrom<Reply>>(
        &mut self,
        request: impl Into<Request>,
    ) -> Result<Vec<T>> {
        let request = request.into();
        let members = [&mut self.local].into_iter().chain(&mut self.peer);
        members.map(|of| of.host.ask(request.clone())).collect()
    }

    pub(super) fn tell_all(&mut self, request: impl Into<Request>) -> Result<()> {
        self.ask_all::<()>(request).map(drop)
    }

    /// Returns this host's part of the set-up and then the peer's, and the flow's addresses. The first part
    /// also has the peer's facts and warnings.
    pub(super) fn set_up(&mut self, job: &Job) -> Result<(Vec<SetUpInfo>, Addresses)> {
        let mut own_job = job.clone();
        if let (Some(end), Some(peer)) = (&mut own_job.device, &self.peer) {
            end.ssh_server = peer.machine.ssh_server;
        }
        let mut here: SetUpInfo = self.local().ask(Request::SetUp(own_job.into()))?;
        let (Some(own_end), Some(peer)) = (&job.device, &mut self.peer) else {
            let addresses = here.addresses.unwrap_or(Addresses::PRIVATE);
            return Ok((vec![here], addresses));
        };
        let own = here.address;
        let own = own.context("--dev has no IPv4 address for the peer to reach")?;
        let peers_job = Job {
            work: job.work.clone(),
            device: Some(own_end.other_end(own.ip)),
        };
        let there: SetUpInfo = peer.host.ask(Request::SetUp(peers_job.into()))?;
        ensure!(
            there.mtu == here.mtu,
            "the two devices' MTUs differ ({} here, {} on the peer): give --mtu",
            here.mtu,
            there.mtu
        );
        let theirs = there.address;
        let theirs = theirs.context("the peer's device has no IPv4 address")?;
        let (sender, receiver) = match own_end.side {
            Side::Receiver => (theirs, own),
            Side::Sender => (own, theirs),
        };
        let addresses = Addresses {
            sender,
            receiver,
            vlan: None,
        };
        add_peer_facts(&mut here.facts, &peer.machine.facts);
        add_peer_facts(&mut here.facts, &there.facts);
        let warnings = peer.machine.warnings.iter().chain(&there.warnings);
        here.warnings.extend(warnings.map(on_peer));
        Ok((vec![here, there], addresses))
    }

    pub(super) fn tear_down(&mut self) -> Result<TearDownReport> {
        let mut report: TearDownReport = self.local().ask(Request::TearDown)?;
        if let Some(peer) = &mut self.peer {
            let TearDownReport { warnings, facts } = peer.host.ask(Request::TearDown)?;
            add_peer_facts(&mut report.facts, &facts);
            report.warnings.extend(warnings.iter().map(on_peer));
        }
        Ok(report)
    }
}

/// Adds what the peer says of itself, as being about the peer.
fn add_peer_facts(all: &mut Facts, of_peer: &Facts) {
    for (name, fact) in of_peer.iter() {
        all.set(name.of("peer"), fact);
    }
}

fn on_peer(warning: &Warning) -> Warning {
    let warning = warning.clone().into();
    Warning::OnPeer { warning }
}
