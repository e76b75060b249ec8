//! This host's part of a set-up for `tx`: the sending end, the counting end, or both.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::interrupts::Interrupts;
use super::link::{Harm, LinkEnds};
use super::lockstep::Lockstep;
use super::sender::Sender;
use super::sink::Sink;
use crate::host::{Description, Reply, TxRequest};
use crate::plan::{DeviceEnd, TxWork};
use crate::probe::busy::BusyWatch;
use hookbench_net::machine::{self, Load, MadeWay, Placement, Platform};
use hookbench_net::testbed::{Device, Testbed};
use hookbench_record::Warning;
use hookbench_record::model::{Arm, Mode, Offloads, Scale, Side};

/// Fields drop in order, so the link's settings are restored last.
pub struct TxSetUp {
    sender: Option<Sender>,
    sink: Option<Sink>,
    pub(super) link: LinkEnds,
    work: TxWork,
    /// Only across an emulated cable, with an unpaced sender.
    busy_watch: Option<Arc<BusyWatch>>,
    sending_cpus: Vec<usize>,
    /// Those, and the receiving application's.
    pub(super) pinned_cpus: BTreeSet<usize>,
    /// Only where this host sends on an existing device.
    interrupts: Option<Interrupts>,
    load_before: Load,
    /// Our own work would take time from the sender.
    _made_way: MadeWay,
}

impl TxSetUp {
    pub fn new(work: TxWork, device: Option<DeviceEnd>, placement: &Placement) -> Result<Self> {
        let cpus = placement.cpus;
        let has = |side| {
            device
                .as_ref()
                .is_none_or(|end| end.own_sides().any(|own| own == side))
        };
        let sending_cpus = placement.for_threads(if has(Side::Sender) {
            work.case.threads
        } else {
            0
        });
        let mut pinned_cpus = sending_cpus.clone();
        // Only paced frames go on to an application.
        pinned_cpus
            .extend((has(Side::Receiver) && work.case.rate.is_some()).then_some(cpus.receiver));
        let _made_way = placement.make_way(&pinned_cpus, &[])?;
        let link = match device {
            Some(end) => LinkEnds::borrow(end, None, cpus)?,
            None => LinkEnds::private(private_testbed(&work)?, cpus)?,
        };
        let is_emulated_cable =
            !link.is_private() && link.has_both_ends() && machine::platform() == Platform::Emulated;
        let mut busy_watch = None;
        if is_emulated_cable && work.case.rate.is_none() {
            busy_watch = Some(Arc::new(BusyWatch::start(cpus.distinct(), true)?));
        }
        let mut set_up = Self {
            busy_watch,
            sending_cpus,
            pinned_cpus: pinned_cpus.into_iter().collect(),
            interrupts: link
                .testbed
                .sender
                .as_ref()
                .filter(|_| !link.is_private())
                .map(Interrupts::of),
            load_before: placement.load.clone(),
            _made_way,
            sender: None,
            sink: None,
            link,
            work,
        };
        set_up.build_ends()?;
        Ok(set_up)
    }

    /// `None` where they aren't known.
    pub fn busy_cpus(&self) -> Option<Vec<usize>> {
        self.link
            .is_private()
            .then(|| self.pinned_cpus.iter().copied().collect())
    }

    /// On a borrowed device there is nothing to renew.
    pub fn renew(&mut self) -> Result<()> {
        if self.link.is_private() {
            self.link.renew(|| private_testbed(&self.work))?;
            self.build_ends()?;
        }
        Ok(())
    }

    fn build_ends(&mut self) -> Result<()> {
        let cpus = self.link.cpus;
        if let Some(device) = self.link.testbed.sender.clone() {
            self.sender = Some(Sender::new(
                device,
                self.work.clone(),
                self.sending_cpus.clone(),
                &mut self.link,
            )?);
        }
        if let Some(device) = self.link.testbed.receiver.clone() {
            self.sink = Some(Sink::new(
                device,
                cpus.receiver,
                self.link.has_both_ends(),
                &mut self.link.changes,
            )?);
        }
        Ok(())
    }

    pub fn answer(&mut self, request: TxRequest) -> Result<Reply> {
        Ok(match request {
            TxRequest::Listen {
                addresses,
                application,
            } => self.sink()?.listen(addresses, application)?.into(),
            TxRequest::ChooseQueues(addresses) => self.sender()?.choose_queue(addresses)?.into(),
            TxRequest::TakeArrivals => self.sink()?.take_arrivals().into(),
            TxRequest::StartCapture => self.sink()?.start_capture()?.into(),
            TxRequest::EndCapture => self.sink()?.end_capture()?.into(),
            TxRequest::Prepare(arm) => self.prepare(&arm)?.into(),
            TxRequest::SendOne { mode, addresses } => {
                self.sender()?.send_one(mode, addresses)?.into()
            }
            TxRequest::StartSending(sending) => {
                let lockstep = self.lockstep()?;
                self.note_interrupts(true);
                self.sender()?.start(&sending, lockstep)?.into()
            }
            TxRequest::IsSending => self.sender()?.is_sending()?.into(),
            TxRequest::StopSending => {
                let totals = self.sender()?.stop()?;
                self.note_interrupts(false);
                totals.into()
            }
        })
    }

    fn note_interrupts(&mut self, is_sending: bool) {
        if let Some(interrupts) = &mut self.interrupts {
            interrupts.note(is_sending);
        }
    }

    fn lockstep(&self) -> Result<Option<Arc<Lockstep>>> {
        match (&self.sink, &self.busy_watch) {
            (Some(sink), Some(watch)) => Lockstep::new(sink.count.clone(), watch.clone()).map(Some),
            _ => Ok(None),
        }
    }

    fn prepare(&mut self, arm: &Arm) -> Result<bool> {
        let is_zero_copy = *arm == Mode::XskZerocopy.into();
        if is_zero_copy {
            self.link.permit(
                "zero-copy",
                Harm::Other("takes a receive queue from the host"),
            )?;
        }
        self.sender()?.require_queue(arm)?;
        self.sender()?.prepare(is_zero_copy)
    }

    pub fn describe(&self) -> Result<Description> {
        let mut description = self.link.describe(Side::Sender)?;
        let driver = self.link.testbed.sender.as_ref().and_then(Device::driver);
        if driver.is_some_and(|driver| driver == "virtio_net") {
            description.caveats.push("virtio-net's AF_XDP copy mode puts the UMEM's pages in the skb, and copies nothing".into());
        }
        Ok(description)
    }

    /// The senders', and those that have served them so far.
    pub fn working_cpus(&mut self) -> BTreeSet<usize> {
        let mut cpus = self
            .interrupts
            .as_mut()
            .map(Interrupts::serving_cpus)
            .unwrap_or_default();
        cpus.extend(&self.sending_cpus);
        cpus
    }

    /// One thread of ours that never waits is busy for all of the time that its packets take.
    pub fn profile_scale(&self) -> Scale {
        let case = &self.work.case;
        let never_waits = case.rate.is_none() && self.work.command.is_none();
        if self.busy_watch.is_some() || (self.link.is_private() && case.threads == 1 && never_waits)
        {
            Scale::WholeCost
        } else {
            Scale::BusyTime
        }
    }

    pub fn tear_down(mut self, working_cpus: &BTreeSet<usize>) -> Result<Vec<Warning>> {
        self.sender = None;
        self.link.release(working_cpus, &self.load_before)
    }

    fn sender(&mut self) -> Result<&mut Sender> {
        self.sender
            .as_mut()
            .context("this host doesn't have the sending end")
    }

    fn sink(&mut self) -> Result<&mut Sink> {
        self.sink
            .as_mut()
            .context("this host doesn't have the receiving end")
    }
}

fn private_testbed(work: &TxWork) -> Result<Testbed> {
    Testbed::veth(work.case.mtu as u32, Offloads::Wire, false)
}
