//! This host's ends of a set-up's link: a private link, or existing devices that are restored
//! afterwards.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::health;
use crate::host::SetUpInfo;
use crate::plan::{DeviceEnd, Locator};
use hookbench_net::machine::{self, CpuLoad, Cpus, Ticks, Topology};
use hookbench_net::testbed::{Device, Netns, Testbed, UndoStack};
use hookbench_record::Warning;
use hookbench_record::model::{Fact, Offloads, Side};
use hookbench_record::packets::Addresses;

/// How an action could cut the host off from its network.
#[derive(Clone, Copy)]
pub enum Harm<'a> {
    ResetsLink,
    /// A verb phrase, which follows the action's name in the error.
    Other(&'a str),
}

pub struct LinkEnds {
    /// The changes that last as long as the set-up: an MTU, offloads, a qdisc.
    pub changes: UndoStack,
    pub testbed: Testbed,
    /// `None` for a private link.
    pub borrowed: Option<DeviceEnd>,
    pub cpus: Cpus,
    /// Only on a cable.
    addresses: Option<Addresses>,
    /// What was wrong with a borrowed device when we took it.
    found: Vec<Warning>,
    others_ahead: Vec<String>,
    /// /proc/stat at the start.
    ticks: Ticks,
    /// An existing receiving device's drops at the start.
    drops: Option<u64>,
}

impl LinkEnds {
    pub fn private(testbed: Testbed, cpus: Cpus) -> Self {
        Self {
            changes: UndoStack::default(),
            ticks: Ticks::read(),
            drops: None,
            testbed,
            borrowed: None,
            cpus,
            addresses: None,
            found: Vec::new(),
            others_ahead: Vec::new(),
        }
    }

    /// Locks an existing device, or the two of a cable, undoes what a killed run left there, and
    /// makes the changes that were asked for.
    pub fn borrow(end: DeviceEnd, offloads: Option<Offloads>, cpus: Cpus) -> Result<Self> {
        let mut ports = find_ports(&end)?;
        let mut link = Self::private(Testbed::default(), cpus);
        for port in &mut ports {
            let repaired = port.claim()?.map(|steps| Warning::Repaired { steps });
            link.found.extend(repaired);
        }
        let new_mtu = |port: &Device| {
            let asked = end.new_mtu.map(|mtu| mtu as u32);
            asked.filter(|&mtu| port.mtu().ok() != Some(mtu))
        };
        // Check every change before making any. Undoing one because the next is refused would reset the
        // link twice.
        for port in &ports {
            if new_mtu(port).is_some() && port.may_reset() {
                permit(&end, port, "--mtu", Harm::ResetsLink)?;
            }
            if let Some(offloads) = offloads
                && port.is_reset_by_offloads(offloads)?
            {
                permit(&end, port, "--offloads", Harm::ResetsLink)?;
            }
        }
        for port in &ports {
            if end.loop_device.is_some() {
                port.bring_up(&mut link.changes)?;
            }
            port.require_usable()?;
            if let Some(mtu) = new_mtu(port) {
                port.change_mtu(mtu, &mut link.changes)?;
            }
            if let Some(offloads) = offloads {
                port.change_offloads(offloads, &mut link.changes)?;
            }
            link.others_ahead.extend(port.programs_ahead()?);
        }
        for port in &ports {
            port.await_carrier()?;
        }
        if !link.others_ahead.is_empty() {
            let others = link.others_ahead.clone();
            link.found.push(Warning::OthersAhead { others });
        }

        let near = ports.remove(0);
        link.testbed = match ports.pop() {
            Some(far) => {
                let (near_mtu, far_mtu) = (near.mtu()?, far.mtu()?);
                ensure!(
                    near_mtu == far_mtu,
                    "the two ports' MTUs differ ({near_mtu} and {far_mtu}): give --mtu"
                );
                let (testbed, addresses) = Testbed::cable(end.side, near, far, &mut link.changes)?;
                link.addresses = Some(addresses);
                testbed
            }
            None => Testbed::of(end.side, near),
        };
        link.ticks = Ticks::read();
        if let Some(receiver) = &link.testbed.receiver {
            link.drops = Some(receiver.counters()?.dropped);
        }
        link.borrowed = Some(end);
        Ok(link)
    }

    /// Replaces a private link with a new one. A borrowed device stays as it is.
    pub fn renew(&mut self, build: impl FnOnce() -> Result<Testbed>) -> Result<()> {
        if self.is_private() {
            self.changes.abandon();
            self.testbed = build()?;
        }
        Ok(())
    }

    pub fn is_private(&self) -> bool {
        self.borrowed.is_none()
    }

    pub fn has_several_queues(&self) -> bool {
        !self.is_private() && self.testbed.ends().any(|(_, end)| end.has_several_queues())
    }

    /// If so, timestamps from the two ends are on one clock.
    pub fn has_both_ends(&self) -> bool {
        self.is_private() || self.addresses.is_some()
    }

    /// Refuses an action that could cut the host off, unless `--force` was given.
    pub fn permit(&self, what: &str, harm: Harm) -> Result<()> {
        if let Some(end) = &self.borrowed {
            for (_, device) in self.testbed.ends() {
                permit(end, device, what, harm)?;
            }
        }
        Ok(())
    }

    pub fn ends_without_carrier(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for (_, device) in self.testbed.ends() {
            ensure!(device.is_up()?, "{} went down", device.name);
            if !device.has_carrier()? {
                names.push(device.name.clone());
            }
        }
        Ok(names)
    }

    /// Goes up whenever an end of an existing link loses or gains its carrier.
    pub fn carrier_changes(&self) -> Result<u32> {
        let mut changes = 0u32;
        if !self.is_private() {
            for (_, device) in self.testbed.ends() {
                changes = changes.wrapping_add(device.carrier_changes()?);
            }
        }
        Ok(changes)
    }

    /// Describes the device of `--dev`, or on a private link the end on the `preferred` side.
    pub fn describe(&self, preferred: Side) -> Result<SetUpInfo> {
        let side = self.borrowed.as_ref().map_or(preferred, |end| end.side);
        let device = self.testbed.end(side).context("the link has no device")?;
        let mut facts = device.facts()?;
        facts.set(Fact::Pinning, self.pinning(side));
        facts.set_if_some(Fact::CpuPair, self.cpu_pair().map(String::from));
        let mut warnings = self.found.clone();
        warnings.extend(health::of_device(device));
        if !self.is_private()
            && let Some(far) = self.testbed.end(side.other())
        {
            for (name, fact) in far.facts()?.iter() {
                facts.set(name.of("loop"), fact);
            }
            facts.set("loop", "a cable between two ports of this host; the far one's sockets are behind a macvlan");
            warnings.extend(health::of_device(far));
        }
        Ok(SetUpInfo {
            facts,
            warnings,
            address: self.borrowed.as_ref().and_then(|_| device.address().ok()),
            addresses: self.addresses,
            others_ahead: self.others_ahead.clone(),
            mtu: device.mtu()? as usize,
            has_several_queues: self.has_several_queues(),
            has_knob: device.has_knob(),
            is_veth: self.testbed.ends().all(|(_, end)| end.is_veth()),
            ..SetUpInfo::default()
        })
    }

    fn pinning(&self, side: Side) -> String {
        let Cpus { sender, receiver } = self.cpus;
        if !self.has_both_ends() {
            format!("{side} on CPU {}", self.cpus.of(side))
        } else if sender == receiver {
            format!("sender and receiver on CPU {sender}")
        } else {
            format!("sender on CPU {sender}, receiver on CPU {receiver}")
        }
    }

    /// What is unusual about the two ends' CPUs as a pair.
    fn cpu_pair(&self) -> Option<&'static str> {
        let cpus = self.pinned_cpus().into_iter();
        let (one, other) = cpus
            .filter_map(|cpu| Topology::of_this_machine().cpu(cpu))
            .collect_tuple()?;
        if one.core == other.core {
            return Some("threads of one core");
        }
        (one.node != other.node).then_some("on two NUMA nodes")
    }

    /// The CPUs of this host's own traffic threads.
    pub fn pinned_cpus(&self) -> BTreeSet<usize> {
        let ends = self.testbed.ends();
        ends.map(|(side, _)| self.cpus.of(side)).collect()
    }

    /// Undoes the changes, and returns warnings about the whole measurement. `cpus` handled the
    /// packets, and `load` is their load from before it.
    pub fn release(&mut self, cpus: &BTreeSet<usize>, load: &CpuLoad) -> Result<Vec<Warning>> {
        let steal = health::of_steal(cpus, &Ticks::read().since(&self.ticks));
        let watched = self.testbed.receiver.as_ref().zip(self.drops);
        let counters = watched.map(|(device, before)| (device.counters(), before));
        self.changes.undo_all()?;
        let mut warnings = Vec::from_iter(steal);
        if let Some((counters, before)) = counters {
            let count = counters?.dropped.saturating_sub(before);
            warnings.extend((count > 0).then_some(Warning::Drops { count }));
        }
        warnings.extend(health::of_cpus(cpus, load));
        let ends = self.testbed.ends();
        warnings.extend(ends.filter_map(|(_, device)| health::of_placement(device, cpus)));
        // Undoing may have reset the link. A port that we brought up is down again.
        let ends: Vec<&Device> = self.testbed.ends().map(|(_, device)| device).collect();
        if ends.iter().all(|device| device.is_up().unwrap_or(false)) {
            for device in ends {
                if device.await_carrier().is_err() {
                    hookbench_base::signals::check()?;
                    warnings.push(Warning::NoCarrier);
                }
            }
        }
        Ok(warnings)
    }
}

pub fn find_device(end: &DeviceEnd) -> Result<Device> {
    let netns = Netns::current()?;
    match &end.device {
        Locator::Named(name) => Device::find(&netns, name),
        Locator::Toward(address) => Device::toward(&netns, *address),
    }
}

/// The device of `--dev`, and then that of `--loop`.
fn find_ports(end: &DeviceEnd) -> Result<Vec<Device>> {
    let mut ports = vec![find_device(end)?];
    if let Some(name) = &end.loop_device {
        let far = Device::find(&ports[0].netns, name)?;
        ports[0].require_different_port(&far)?;
        ports.push(far);
    }
    Ok(ports)
}

fn permit(end: &DeviceEnd, device: &Device, what: &str, harm: Harm) -> Result<()> {
    if end.force {
        return Ok(());
    }
    let client = machine::ssh_session().map(|session| session.client);
    let ssh_hosts: Vec<IpAddr> = client.into_iter().chain(end.ssh_server).collect();
    let (how, reaches_lowers) = match harm {
        Harm::ResetsLink => ("may reset the link", true),
        Harm::Other(how) => (how, false),
    };
    if let Some(lifeline) = device.lifeline(&ssh_hosts, reaches_lowers)? {
        let name = &device.name;
        bail!("{what} {how}, and {name} carries {lifeline}: use another device, or --force");
    }
    Ok(())
}
