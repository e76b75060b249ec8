//! Opens and closes a measuring window on a set-up for `run`.

use anyhow::Result;

use super::{RunSetUp, has_only_one_cpu};
use crate::host::Window;
use crate::host::local::counters::{Count, Reading, WindowClock};
use crate::host::local::link::LinkEnds;
use crate::plan::RunWork;
use hookbench_net::testbed::Device;
use hookbench_record::model::Side;
use hookbench_record::{Round, Sample};

impl RunSetUp {
    pub(super) fn open_window(&mut self) -> Result<()> {
        if let Some(sender) = awaiting_replies(&self.link, &self.work) {
            self.replies.open_window(sender, self.attached)?;
        }
        self.window_start = self.read_counters()?;
        let shared = &self.flow()?.shared;
        shared.rtt.clear();
        shared.oneway.clear();
        if self.is_marked() {
            self.probe.open_window()?;
        }
        if self.is_metered()
            && let Some(attached) = self.attached
            && let Some((_, form)) = attached.hook.attachment()
        {
            let first = self.programs.next_stretch(&self.work, attached, form);
            let frames = self.work.metered_frames();
            self.flow()?.shared.meter.allow(first, frames);
        }
        Ok(())
    }

    pub(super) fn close_window(&mut self) -> Result<Window> {
        let mut round = Round::default();
        if self.is_metered() {
            self.flow()?.shared.meter.await_rest()?;
        }
        if self.is_marked() {
            let [mut receiver, mut sender] = self.probe.close_window(self.work.per_cpu)?;
            if self.work.baseline.is_none() {
                receiver.own = None;
                sender.own = None;
            }
            round.receiver = unless_empty(receiver);
            round.sender = unless_empty(sender);
        }
        if !self.is_marked() {
            round.rtt = self.flow()?.shared.rtt.take().map(Box::new);
            // Two hosts' clocks differ, so a stamp from one means nothing on the other.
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
            let have_arrived = self.replies.close_window(sender, self.attached, packets)?;
            replies_arrived =
                Some(have_arrived && end.has_replies_of_the_flow_since(&self.window_start));
        }
        Ok(Window {
            round,
            has_lost_carrier,
            replies_arrived,
        })
    }

    fn read_counters(&self) -> Result<Reading> {
        let testbed = &self.link.testbed;
        let clock = if self.busy_watch.is_some() && has_only_one_cpu() {
            WindowClock::WithoutThisThread
        } else {
            WindowClock::Wall
        };
        let mut reading = Reading {
            carrier_changes: self.link.carrier_changes()?,
            ..Reading::default()
        };
        if let Some(counter) = &self.counter {
            if testbed.receiver.is_some() {
                reading.received = Some(Count::of_counter(counter, Side::Receiver, clock)?);
            }
            // In a marked pass, the sender's own sample shows whether the flow's replies came.
            if !self.is_marked() {
                let [packets, _] = counter.total(Side::Sender);
                reading.flows_replies = Some(packets);
            }
        } else if self.has_program()
            && let Some(map) = &self.programs.arrivals
        {
            reading.received = Some(Count::of_program(map, clock)?);
        } else if let Some(device) = &testbed.receiver {
            reading.received = Some(Count::of_device(device, clock)?);
        }
        if let Some(deployed) = self.deployed() {
            reading.events = deployed.events()?;
        }
        if let Some(watch) = &self.busy_watch {
            reading.busy = Some(watch.read().without(clock.lag()));
        }
        if let Some(device) = testbed.far_ends.first() {
            reading.far_end = Some(Count::of_device(device, clock)?);
        }
        if !self.work.common.traffic.is_two_way() {
            let sender = testbed.sender.as_ref().filter(|_| self.link.is_private());
            reading.returned = sender
                .map(|device| Count::of_device(device, clock))
                .transpose()?;
        }
        Ok(reading)
    }
}

/// The sender's device, if this host has it and the traffic is two-way.
fn awaiting_replies<'a>(link: &'a LinkEnds, work: &RunWork) -> Option<&'a Device> {
    link.testbed
        .origin()
        .filter(|_| work.common.traffic.is_two_way())
}

fn unless_empty(sample: Sample) -> Option<Box<Sample>> {
    let is_empty = sample.counts.seen == 0 && sample.counts.lost == 0;
    if is_empty { None } else { Some(sample.into()) }
}
