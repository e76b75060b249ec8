//! This host's part of a set-up for `tx`: the sending end, the counting end, or both.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::interrupts::Interrupts;
use super::link::{Harm, LinkEnds};
use super::lockstep::Lockstep;
use super::sender::{self, TxSender};
use super::sink::Sink;
use crate::host::{Reply, SetUpInfo, TxRequest};
use crate::plan::{DeviceEnd, TxWork};
use crate::probe::busy::BusyWatch;
use hookbench_net::machine::{self, CpuLoad, HousekeepingGuard, Placement, Platform};
use hookbench_net::testbed::{Device, Testbed};
use hookbench_record::Warning;
use hookbench_record::model::{Arm, Mode, Offloads, Scale, Side};

/// Fields drop in order, so the link's settings are restored last.
pub struct TxSetUp {
    sender: Option<TxSender>,
    sink: Option<Sink>,
    pub(super) link: LinkEnds,
    work: TxWork,
    /// Only across an emulated cable, with an unpaced sender.
    busy_watch: Option<Arc<BusyWatch>>,
    sending_cpus: Vec<usize>,
    /// The sending CPUs, and that of the receiving application.
    pub(super) pinned_cpus: BTreeSet<usize>,
    /// Only where this host sends on an existing device.
    interrupts: Option<Interrupts>,
    /// Keeps hookbench's other threads off the sender's CPUs.
    _housekeeping: HousekeepingGuard,
}

impl TxSetUp {
    pub fn new(work: TxWork, device: Option<DeviceEnd>, placement: &Placement) -> Result<Self> {
        let cpus = placement.cpus;
        let has = |side| device.iter().all(|end| end.own_sides().contains(&side));
        let threads = has(Side::Sender).then_some(work.case.threads);
        let sending_cpus = placement.for_threads(threads.unwrap_or(0));
        let mut pinned_cpus = sending_cpus.clone();
        // Only paced frames go on to an application.
        if has(Side::Receiver) && work.case.rate.is_some() {
            pinned_cpus.push(cpus.receiver);
        }
        let _housekeeping = placement.confine_other_threads(&pinned_cpus, &[])?;
        let link = match device {
            Some(end) => LinkEnds::borrow(end, None, cpus)?,
            None => LinkEnds::private(private_testbed(&work)?, cpus),
        };
        let is_emulated_cable =
            !link.is_private() && link.has_both_ends() && machine::platform() == Platform::Emulated;
        let mut busy_watch = None;
        if is_emulated_cable && work.case.rate.is_none() {
            busy_watch = Some(Arc::new(BusyWatch::start(cpus.distinct(), true)?));
        }
        let existing_sender = link.testbed.sender.as_ref().filter(|_| !link.is_private());
        let mut set_up = Self {
            busy_watch,
            sending_cpus,
            pinned_cpus: pinned_cpus.into_iter().collect(),
            interrupts: existing_sender.map(Interrupts::of),
            _housekeeping,
            sender: None,
            sink: None,
            link,
            work,
        };
        set_up.build_ends()?;
        Ok(set_up)
    }

    /// `None` on an existing device, whose interrupts may go to any CPU.
    pub fn busy_cpus(&self) -> Option<Vec<usize>> {
        let cpus = self.pinned_cpus.iter().copied();
        self.link.is_private().then(|| cpus.collect())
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
        if let Some(device) = self.link.testbed.sender.clone() {
            sender::set_features(&device, &self.work.case, &mut self.link)?;
            self.sender = Some(TxSender::new(&device, &self.work, &self.sending_cpus));
        }
        if let Some(device) = self.link.testbed.receiver.clone() {
            self.sink = Some(Sink::new(device, &mut self.link)?);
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
                let lockstep = self.lockstep().map(Arc::new);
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

    fn lockstep(&self) -> Option<Lockstep> {
        let arrivals = self.sink.as_ref()?.count.clone();
        Some(Lockstep::new(arrivals, self.busy_watch.clone()?))
    }

    fn prepare(&mut self, arm: &Arm) -> Result<bool> {
        if *arm == Mode::XskZerocopy.into() {
            let harm = Harm::Other("takes a receive queue from the host");
            self.link.permit("zero-copy", harm)?;
        }
        self.sender()?.prepare(arm)
    }

    pub fn describe(&self) -> Result<SetUpInfo> {
        let mut description = self.link.describe(Side::Sender)?;
        let driver = self.link.testbed.sender.as_ref().and_then(Device::driver);
        if driver.is_some_and(|driver| driver == "virtio_net") {
            description.caveats.push("virtio-net's AF_XDP copy mode puts the UMEM's pages in the skb, and copies nothing".into());
        }
        Ok(description)
    }

    /// The senders' CPUs, and those that have handled their interrupts so far.
    pub fn working_cpus(&mut self) -> BTreeSet<usize> {
        let interrupts = self.interrupts.iter_mut();
        let serving = interrupts.flat_map(Interrupts::serving_cpus);
        serving.chain(self.sending_cpus.iter().copied()).collect()
    }

    /// For one unpaced thread of ours, the elapsed time per packet is the whole cost.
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

    pub fn tear_down(mut self, cpus: &BTreeSet<usize>, load: &CpuLoad) -> Result<Vec<Warning>> {
        self.sender = None;
        self.link.release(cpus, load)
    }

    fn sender(&mut self) -> Result<&mut TxSender> {
        self.sender.as_mut().context("this host has no sending end")
    }

    fn sink(&mut self) -> Result<&mut Sink> {
        self.sink.as_mut().context("this host has no receiving end")
    }
}

fn private_testbed(work: &TxWork) -> Result<Testbed> {
    Testbed::veth(work.case.mtu as u32, Offloads::Wire, false)
}
