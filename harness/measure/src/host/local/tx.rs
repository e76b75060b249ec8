//! This host's part of a set-up for `tx`: the sending end, the counting end, or both.

use std::collections::{BTreeSet, HashMap};
use std::mem::replace;
use std::sync::Arc;
use std::time::Duration;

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
use hookbench_record::packets::Addresses;

/// Fields drop in order, so the link's settings are restored last.
pub struct TxSetUp {
    ends: TxEnds,
    /// The mode whose own link is in use. `None` for the first link.
    mode: Option<Mode>,
    /// The other links, by the same key.
    idle: HashMap<Option<Mode>, TxEnds>,
    /// What each link's receiver listens for, and how long its application lives.
    listening: Option<(Addresses, Option<Duration>)>,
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

/// A link, with what sends and counts on it.
struct TxEnds {
    sender: Option<TxSender>,
    sink: Option<Sink>,
    link: LinkEnds,
}

impl TxEnds {
    fn on(link: LinkEnds, work: &TxWork, sending_cpus: &[usize]) -> Result<Self> {
        let mut ends = Self {
            sender: None,
            sink: None,
            link,
        };
        ends.build(work, sending_cpus).map(|()| ends)
    }

    fn build(&mut self, work: &TxWork, sending_cpus: &[usize]) -> Result<()> {
        if let Some(device) = self.link.testbed.sender.clone() {
            sender::set_features(&device, &work.case, &mut self.link)?;
            self.sender = Some(TxSender::new(&device, work, sending_cpus));
        }
        if let Some(device) = self.link.testbed.receiver.clone() {
            self.sink = Some(Sink::new(device, &mut self.link)?);
        }
        Ok(())
    }
}

impl TxSetUp {
    pub fn new(work: TxWork, device: Option<DeviceEnd>, placement: &Placement) -> Result<Self> {
        let mut cpus = placement.cpus;
        // A veth receives on the sender's CPU, and only paced frames go on to an application.
        let has_application = work.case.rate.is_some();
        if device.is_none() && !has_application {
            cpus.receiver = cpus.sender;
        }
        let has = |side| device.iter().all(|end| end.own_sides().contains(&side));
        let threads = has(Side::Sender).then_some(work.case.threads);
        let sending_cpus = placement.for_threads(threads.unwrap_or(0));
        let mut pinned_cpus = sending_cpus.clone();
        if has(Side::Receiver) && has_application {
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
        Ok(Self {
            busy_watch,
            pinned_cpus: pinned_cpus.into_iter().collect(),
            interrupts: existing_sender.map(Interrupts::of),
            _housekeeping,
            ends: TxEnds::on(link, &work, &sending_cpus)?,
            mode: None,
            idle: HashMap::new(),
            listening: None,
            sending_cpus,
            work,
        })
    }

    pub fn link(&self) -> &LinkEnds {
        &self.ends.link
    }

    /// `None` on an existing device, whose interrupts may go to any CPU.
    pub fn busy_cpus(&self) -> Option<Vec<usize>> {
        let cpus = self.pinned_cpus.iter().copied();
        self.ends.link.is_private().then(|| cpus.collect())
    }

    /// On a borrowed device there is nothing to renew.
    pub fn renew(&mut self) -> Result<()> {
        if self.link().is_private() {
            self.drop_other_links()?;
            self.ends.link.renew(|| private_testbed(&self.work))?;
            self.ends.build(&self.work, &self.sending_cpus)?;
        }
        Ok(())
    }

    /// Turns to a mode's own link, which is built when it is first needed.
    fn use_link_of(&mut self, mode: Option<Mode>) -> Result<()> {
        if mode == self.mode {
            return Ok(());
        }
        let ends = match self.idle.remove(&mode) {
            Some(ends) => ends,
            None => {
                let link = LinkEnds::private(private_testbed(&self.work)?, self.link().cpus);
                let mut ends = TxEnds::on(link, &self.work, &self.sending_cpus)?;
                if let Some((sink, (addresses, application))) =
                    ends.sink.as_mut().zip(self.listening)
                {
                    sink.listen(addresses, application)?;
                }
                ends
            }
        };
        let last = replace(&mut self.mode, mode);
        self.idle.insert(last, replace(&mut self.ends, ends));
        Ok(())
    }

    /// Closing a socket waits for RCU, so all the links go at once.
    fn drop_other_links(&mut self) -> Result<()> {
        self.use_link_of(None)?;
        std::thread::scope(|scope| {
            for sender in self.idle.values_mut().flat_map(|ends| ends.sender.take()) {
                scope.spawn(|| drop(sender));
            }
        });
        self.idle.clear();
        Ok(())
    }

    fn listen(&mut self, addresses: Addresses, application: Option<Duration>) -> Result<Addresses> {
        self.drop_other_links()?;
        let addresses = self.sink()?.listen(addresses, application)?;
        self.listening = Some((addresses, application));
        Ok(addresses)
    }

    pub fn answer(&mut self, request: TxRequest) -> Result<Reply> {
        Ok(match request {
            TxRequest::Listen {
                addresses,
                application,
            } => self.listen(addresses, application)?.into(),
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
        let arrivals = self.ends.sink.as_ref()?.count.clone();
        Some(Lockstep::new(arrivals, self.busy_watch.clone()?))
    }

    fn prepare(&mut self, arm: &Arm) -> Result<bool> {
        if *arm == Mode::XskZerocopy.into() {
            let harm = Harm::Other("takes a receive queue from the host");
            self.ends.link.permit("zero-copy", harm)?;
        }
        self.use_link_of(match arm {
            Arm::Mode(mode) if self.work.keeps_sockets() => Some(*mode),
            _ => None,
        })?;
        self.sender()?.prepare(arm)
    }

    pub fn describe(&self) -> Result<SetUpInfo> {
        let mut description = self.ends.link.describe(Side::Sender)?;
        let driver = self
            .ends
            .link
            .testbed
            .sender
            .as_ref()
            .and_then(Device::driver);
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
        if self.busy_watch.is_some()
            || (self.ends.link.is_private() && case.threads == 1 && never_waits)
        {
            Scale::WholeCost
        } else {
            Scale::BusyTime
        }
    }

    pub fn tear_down(mut self, cpus: &BTreeSet<usize>, load: &CpuLoad) -> Result<Vec<Warning>> {
        self.drop_other_links()?;
        self.ends.sender = None;
        self.ends.link.release(cpus, load)
    }

    fn sender(&mut self) -> Result<&mut TxSender> {
        self.ends
            .sender
            .as_mut()
            .context("this host has no sending end")
    }

    fn sink(&mut self) -> Result<&mut Sink> {
        self.ends
            .sink
            .as_mut()
            .context("this host has no receiving end")
    }
}

fn private_testbed(work: &TxWork) -> Result<Testbed> {
    Testbed::veth(work.case.mtu as u32, Offloads::Wire, false)
}
