//! This host's ends of a set-up's link: made for the purpose, or borrowed and put back.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};

use super::health::{self, Warning, Watch};
use crate::host::Description;
use crate::machine::{self, Cpus};
use crate::model::{Link, Offloads, Side, TapPath};
use crate::plan::{DeviceEnd, Locator, RunWork};
use crate::sys::net::TapOptions;
use crate::testbed::{Device, Netns, Testbed, UndoStack};

pub struct LinkEnds {
    /// What lasts as long as the set-up: an MTU, offloads, a qdisc.
    pub changes: UndoStack,
    pub testbed: Testbed,
    /// `None` for a private link.
    pub borrowed: Option<DeviceEnd>,
    pub cpus: Cpus,
    /// What was wrong with a borrowed device when we took it.
    found: Vec<Warning>,
    watch: Watch,
}

impl LinkEnds {
    pub fn private(testbed: Testbed, cpus: Cpus) -> Result<Self> {
        Ok(Self {
            changes: UndoStack::default(),
            watch: Watch::start(None)?,
            testbed,
            borrowed: None,
            cpus,
            found: Vec::new(),
        })
    }

    /// Locks an existing device, undoes what a killed run left on it, and arranges to restore it.
    pub fn borrow(end: DeviceEnd, cpus: Cpus) -> Result<Self> {
        let netns = Netns::current()?;
        let mut device = match &end.device {
            Locator::Named(name) => Device::find(&netns, name)?,
            Locator::Toward(address) => Device::toward(&netns, *address)?,
        };
        let mut found = Vec::new();
        if device.claim()? > 0 {
            found.push(Warning::Repaired);
        }
        device.require_usable()?;
        let mut changes = UndoStack::default();
        device.guard_features(&mut changes)?;
        if let Some(mtu) = end.new_mtu {
            device.change_mtu(mtu as u32, &mut changes)?;
        }
        let others = device.others_ahead()?;
        if !others.is_empty() {
            found.push(Warning::Shadowed(others));
        }
        let testbed = Testbed::of(end.side, device);
        let watch = Watch::start(testbed.receiver.as_ref())?;
        Ok(Self {
            changes,
            testbed,
            borrowed: Some(end),
            cpus,
            found,
            watch,
        })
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

    /// Refuses something that could cut the host off. `harm` says how it might.
    pub fn permit(&self, what: &str, harm: &str) -> Result<()> {
        let Some(end) = &self.borrowed else {
            return Ok(());
        };
        if end.force {
            return Ok(());
        }
        let mut ssh_hosts: Vec<IpAddr> = Vec::new();
        ssh_hosts.extend(machine::ssh_session().map(|session| session.client));
        ssh_hosts.extend(end.ssh_server);
        for (_, device) in self.testbed.ends() {
            if let Some(lifeline) = device.lifeline(&ssh_hosts)? {
                let name = &device.name;
                bail!(
                    "{what} {harm}, and {name} carries {lifeline}: use another device, or --force"
                );
            }
        }
        Ok(())
    }

    /// Describes the end on the `preferred` side, or else the one that this host has.
    pub fn describe(&self, preferred: Side) -> Result<Description> {
        let side = self.borrowed.as_ref().map_or(preferred, |end| end.side);
        let device = self
            .testbed
            .end(side)
            .context("the testbed has no device")?;
        let mut facts = device.facts()?;
        facts.note("pinning", self.pinning(side));
        let mut warnings = self.found.clone();
        warnings.extend(health::of_device(device, self.cpus));
        let address = if self.is_private() {
            None
        } else {
            device.address().ok()
        };
        Ok(Description {
            facts,
            warnings: health::to_text(&warnings),
            address,
            mtu: device.mtu()? as usize,
            has_knob: device.has_knob(),
            is_veth: device.is_veth(),
            has_spare_cpu: false,
        })
    }

    fn pinning(&self, side: Side) -> String {
        let Cpus { sender, receiver } = self.cpus;
        match side {
            _ if self.is_private() && sender == receiver => {
                format!("sender and receiver on CPU {sender}")
            }
            _ if self.is_private() => format!("sender on CPU {sender}, receiver on CPU {receiver}"),
            Side::Receiver => format!("receiver on CPU {receiver}"),
            Side::Sender => format!("sender on CPU {sender}"),
        }
    }

    /// Undoes the changes, and returns the warnings about the time since the start.
    pub fn release(&mut self) -> Result<Vec<Warning>> {
        self.changes.undo_all()?;
        self.watch.warnings()
    }
}

pub fn private_testbed(work: &RunWork) -> Result<Testbed> {
    let case = work.any_case();
    let mtu = case.mtu as u32;
    let mut testbed = match case.link {
        Link::Veth => {
            let offloads = case.offloads.unwrap_or(Offloads::Wire);
            Testbed::veth(mtu, offloads, case.traffic.is_xsk())?
        }
        Link::Tap => {
            let options = TapOptions {
                limit_sndbuf: case.tap_path == Some(TapPath::Slow),
                vnet_header: case.sends_gso(),
            };
            Testbed::tap(mtu, options)?
        }
        Link::Dev => anyhow::bail!("the job names no device"),
    };
    let is_merging = case.offloads == Some(Offloads::Gro);
    if is_merging && case.traffic.is_capture() {
        testbed.let_gro_wait()?;
    }
    if work.may_redirect() {
        // What GRO merged leaves as the frames that it came as, so that all arms count alike.
        testbed.add_redirect_link(if is_merging {
            Offloads::Wire
        } else {
            Offloads::Tso
        })?;
    }
    Ok(testbed)
}
