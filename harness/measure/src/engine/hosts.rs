//! The one or two hosts of a measurement, and a set-up that spans them.

use anyhow::{Context, Result, ensure};

use crate::host::{Description, Host, Machine, Request, Review};
use crate::plan::{DeviceEnd, Job};
use hookbench_record::model::{Facts, Side, Unit};
use hookbench_record::packets::Addresses;
use hookbench_record::{Clock, Warning};

struct Member {
    host: Box<dyn Host>,
    machine: Machine,
}

impl Member {
    fn greet(
        mut host: Box<dyn Host>,
        unit: Unit,
        cpus: Vec<usize>,
        device: Option<DeviceEnd>,
    ) -> Result<Self> {
        let machine = host.ask(Request::Hello { unit, cpus, device })?;
        Ok(Self { host, machine })
    }
}

pub struct Hosts {
    local: Member,
    peer: Option<Member>,
}

/// What the hosts have built for one block.
pub struct SetUp {
    pub facts: Facts,
    pub warnings: Vec<Warning>,
    /// A port that is left open is filled in when its socket is bound.
    pub addresses: Addresses,
    /// This host's part, and then the peer's.
    pub parts: Vec<Description>,
}

impl Hosts {
    pub fn new(
        local: Box<dyn Host>,
        unit: Unit,
        cpus: Vec<usize>,
        device: Option<DeviceEnd>,
    ) -> Result<Self> {
        Ok(Self {
            local: Member::greet(local, unit, cpus, device)?,
            peer: None,
        })
    }

    /// `own_end` is this host's.
    pub fn add_peer(&mut self, peer: Box<dyn Host>, own_end: &DeviceEnd) -> Result<()> {
        let end = self.local.machine.address.map(|own| own_end.other_end(own));
        self.peer = Some(Member::greet(peer, Unit::Ns, Vec::new(), end)?);
        Ok(())
    }

    pub fn peer_lacks_netperf(&self) -> bool {
        self.peer
            .as_ref()
            .is_some_and(|peer| !peer.machine.has_netperf)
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

    /// This host, and then the peer.
    pub(super) fn all(&mut self) -> impl Iterator<Item = &mut Box<dyn Host>> {
        let members = [&mut self.local].into_iter().chain(&mut self.peer);
        members.map(|member| &mut member.host)
    }

    pub(super) fn tell_all(&mut self, request: impl Into<Request>) -> Result<()> {
        let request = request.into();
        for host in self.all() {
            host.tell(request.clone())?;
        }
        Ok(())
    }

    pub(super) fn set_up(&mut self, job: &Job) -> Result<SetUp> {
        let mut own_job = job.clone();
        if let (Some(end), Some(peer)) = (&mut own_job.device, &self.peer) {
            end.ssh_server = peer.machine.ssh_server;
        }
        let here: Description = self.local().ask(Request::SetUp(own_job.into()))?;
        let mut set_up = SetUp {
            facts: here.facts.clone(),
            warnings: here.warnings.clone(),
            addresses: here.addresses.unwrap_or(Addresses::PRIVATE),
            parts: vec![here],
        };
        if let (Some(end), Some(peer)) = (&job.device, &mut self.peer) {
            join_peer(&mut set_up, peer, job, end)?;
        }
        Ok(set_up)
    }

    pub(super) fn tear_down(&mut self) -> Result<Review> {
        let mut review: Review = self.local().ask(Request::TearDown)?;
        if let Some(peer) = &mut self.peer {
            let Review { warnings, facts } = peer.host.ask(Request::TearDown)?;
            add_peers(&mut review.facts, &mut review.warnings, &facts, &warnings);
        }
        Ok(review)
    }
}

/// Adds what the peer says of itself, as being about the peer.
fn add_peers(
    all_facts: &mut Facts,
    all_warnings: &mut Vec<Warning>,
    facts: &Facts,
    warnings: &[Warning],
) {
    for (name, fact) in facts.iter() {
        all_facts.set(name.of("peer"), fact);
    }
    all_warnings.extend(warnings.iter().map(|warning| Warning::OnPeer {
        warning: warning.clone().into(),
    }));
}

/// Has the peer build its end of the link, and adds that to `set_up`.
fn join_peer(set_up: &mut SetUp, peer: &mut Member, job: &Job, own_end: &DeviceEnd) -> Result<()> {
    let here = &set_up.parts[0];
    let own = here
        .address
        .context("--dev has no IPv4 address for the peer to reach")?;
    let peers_job = Job {
        work: job.work.clone(),
        device: Some(own_end.other_end(own.ip)),
    };
    let there: Description = peer.host.ask(Request::SetUp(peers_job.into()))?;
    ensure!(
        there.mtu == here.mtu,
        "the two devices' MTUs differ ({} here, {} on the peer): give --mtu",
        here.mtu,
        there.mtu
    );
    let theirs = there
        .address
        .context("the peer's device has no IPv4 address")?;
    set_up.addresses = match own_end.side {
        Side::Receiver => Addresses {
            sender: theirs,
            receiver: own,
            vlan: None,
        },
        Side::Sender => Addresses {
            sender: own,
            receiver: theirs,
            vlan: None,
        },
    };
    let SetUp {
        facts, warnings, ..
    } = set_up;
    add_peers(facts, warnings, &peer.machine.facts, &peer.machine.warnings);
    add_peers(facts, warnings, &there.facts, &there.warnings);
    set_up.parts.push(there);
    Ok(())
}
