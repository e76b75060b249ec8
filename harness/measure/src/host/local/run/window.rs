//! Opens and closes a measuring window on a set-up for `run`.

use anyhow::Result;

use super::{RunSetUp, has_only_one_cpu};
use crate::host::Window;
use crate::host::local::counters::{PacketCount, Snapshot, WindowClock};
use crate::host::local::link::LinkEnds;
use crate::host::local::programs::InstanceKey;
use crate::plan::RunWork;
use hookbench_net::testbed::Device;
use hookbench_record::model::Side;
use hookbench_record::{Round, Sample};

impl RunSetUp {
    pub(super) fn open_window(&mut self) -> Result<()> {
        if let Some(sender) = awaiting_replies(&self.link, &self.work) {
            self.state.replies.open_window(sender, self.attached)?;
        }
        self.window_start = self.read_counters()?;
        let shared = &self.flow()?.shared;
        shared.rtt.clear();
        shared.oneway.clear();
        if self.is_marked() {
            self.probe.open_window()?;
        }
        if self.has_quota()
            && let Some(attached) = self.attached
            && let Some(key) = InstanceKey::of(&self.work, attached)
        {
            let frames = self.work.quota_frames();
            let first = self.programs.next_frames(key, frames);
            self.flow()?.shared.quota.allow(first, frames);
        }
        Ok(())
    }

    pub(super) fn close_window(&mut self) -> Result<Window> {
        let mut round = Round::default();
        if self.has_quota() {
            self.flow()?.shared.quota.await_pause()?;
        }
        if self.is_marked() {
            let [mut receiver, mut sender] = self.probe.close_window(self.work.per_cpu)?;
            if self.work.baseline.is_none() {
                receiver.own = None;
                sender.own = None;
            }
            round.receiver = unless_empty(receiver);
            round.sender = unless_empty(sender);
        } else {
            round.rtt = self.flow()?.shared.rtt.take().map(Box::new);
            // One-way times are valid only if both ends are on one clock.
            if self.link.has_both_ends() {
                round.oneway = self.flow()?.shared.oneway.take().map(Box::new);
            }
        }
        let end = self.read_counters()?;
        self.flow()?.check()?;
        round.events = end.events_since(&self.window_start);
        if !self.is_marked() {
            round.delivery = end.delivery_since(&self.window_start).map(Box::new);
        }
        let mut has_lost_carrier = end.carrier_changes != self.window_start.carrier_changes;
        if !self.link.is_private() {
            has_lost_carrier |= !self.link.ends_without_carrier()?.is_empty();
        }
        let mut replies_arrived = None;
        if let Some(sender) = awaiting_replies(&self.link, &self.work) {
            // A paced sender goes on without replies.
            let waits = self.work.is_one_flow() && self.work.common.rate.is_none();
            let packets = if waits { round.packets() } else { 0 };
            let have_arrived = self
                .state
                .replies
                .close_window(sender, self.attached, packets)?;
            replies_arrived =
                Some(have_arrived && end.has_replies_of_the_flow_since(&self.window_start));
        }
        Ok(Window {
            round,
            has_lost_carrier,
            replies_arrived,
        })
    }

    fn read_counters(&self) -> Result<Snapshot> {
        let testbed = &self.link.testbed;
        let clock = if self.busy_watch.is_some() && has_only_one_cpu() {
            WindowClock::WithoutThisThread
        } else {
            WindowClock::Wall
        };
        let mut now = Snapshot {
            carrier_changes: self.link.carrier_changes()?,
            ..Snapshot::default()
        };
        if let Some(counter) = &self.counter {
            if testbed.receiver.is_some() {
                now.received = Some(PacketCount::of_counter(counter, Side::Receiver, clock)?);
            }
            // In a marked pass, the sender's own sample shows whether the flow's replies came.
            if !self.is_marked() {
                let [packets, _] = counter.total(Side::Sender);
                now.flows_replies = Some(packets);
            }
        } else if self.is_marked() {
            // The marker counts the packets.
        } else if self.has_program()
            && let Some(map) = &self.programs.arrivals
        {
            now.received = Some(PacketCount::of_program(map, clock)?);
        } else if let Some(device) = &testbed.receiver {
            now.received = Some(PacketCount::of_device(device, clock)?);
        }
        if let Some(deployed) = self.deployed() {
            now.events = deployed.events()?;
        }
        if let Some(watch) = &self.busy_watch {
            now.busy = Some(watch.read().without(clock.lag()));
        }
        if let Some(device) = testbed.far_ends.first() {
            now.far_end = Some(PacketCount::of_device(device, clock)?);
        }
        let counts_bounces = self.link.is_private() && !self.work.common.traffic.is_two_way();
        if counts_bounces && let Some(device) = &testbed.sender {
            now.returned = Some(PacketCount::of_device(device, clock)?);
        }
        Ok(now)
    }
}

/// The sender's device, if this host has it and the traffic is two-way.
fn awaiting_replies<'a>(link: &'a LinkEnds, work: &RunWork) -> Option<&'a Device> {
    let sender = link.testbed.origin();
    sender.filter(|_| work.common.traffic.is_two_way())
}

fn unless_empty(sample: Sample) -> Option<Box<Sample>> {
    let is_empty = sample.counts.seen == 0 && sample.counts.lost == 0;
    if is_empty { None } else { Some(sample.into()) }
}
