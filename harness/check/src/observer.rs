//! Our side of check.bpf.c: it tells the filters how a packet is handed over, and reads what they saw.

use std::mem::offset_of;
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result};
use hookbench_programs::layout::{Handing, Sighting};

use super::frames;
use super::outcome::{Marks, Outcome, Output, Place, Verdict};
use super::trial::Trial;
use crate::handover::Handover;
use hookbench_net::program::Linked;
use hookbench_net::program::events::Buffer;
use hookbench_net::sys::bpf::{self, FIRST_KEY, Program};
use hookbench_net::testbed::CheckBed;
use hookbench_record::model::Family;
use hookbench_rewrite::bytecode::Function;
use hookbench_rewrite::bytecode::frame::Wrapping;
use hookbench_rewrite::bytecode::op::xdp;
use hookbench_rewrite::bytecode::steady::StandIns;

/// `enum place`.
#[derive(strum::FromRepr)]
#[repr(u32)]
enum Seen {
    Arrival,
    Verdict,
    Stack,
    StackAsSegments,
    Sender,
    SecondLink,
    Mismarked,
}

/// Each has the name of its function in check.bpf.c.
pub struct Filters {
    pub hand_over: Program,
    pub behind_program: Program,
    pub after_segmenting: Program,
    pub at_sender: Program,
    pub at_far_end: Program,
    pub at_egress: Program,
}

pub struct Observer {
    pub filters: Filters,
    pub tell_arrival: Function,
    do_nothing: Function,
    clear_headroom: Function,
    xdp_after: Function,
    tc_after: Function,
    buffer: Buffer,
    sightings: Receiver<Vec<u8>>,
    linked: Linked,
}

/// What has been seen of one trial on one link.
#[derive(Default)]
pub struct Observation {
    pub outcome: Outcome,
    /// Each skb as it reached tc.
    pub arrivals: Vec<Sighting>,
    /// For the frames that are still to come out: those of a merged skb that was passed, and of one that was sent on.
    of_passed: Marks,
    of_sent: Marks,
    /// The device that the program's last run redirected to, if it isn't here.
    absent_target: Option<u32>,
}

impl Observer {
    pub fn new() -> Result<Self> {
        let linked = Linked::built_in(hookbench_programs::CHECK, &[])?;
        let filter = |name| linked.load_unchanged(name, libbpf_sys::BPF_PROG_TYPE_SCHED_CLS);
        let (tell, sightings) = mpsc::channel();
        let keep = move |record: &[u8]| drop(tell.send(record.to_vec()));
        let buffer = Buffer::open(&linked.map("sightings")?.handle, 0, keep)?;
        Ok(Self {
            filters: Filters {
                hand_over: filter("hand_over")?,
                behind_program: filter("behind_program")?,
                after_segmenting: filter("after_segmenting")?,
                at_sender: filter("at_sender")?,
                at_far_end: filter("at_far_end")?,
                at_egress: filter("at_egress")?,
            },
            tell_arrival: linked.fragment("tell_arrival")?,
            do_nothing: linked.fragment("do_nothing")?,
            clear_headroom: linked.fragment("clear_headroom")?,
            xdp_after: linked.fragment("xdp_after")?,
            tc_after: linked.fragment("tc_after")?,
            buffer: buffer.context("the sightings aren't a ring buffer")?,
            sightings,
            linked,
        })
    }

    pub fn stand_ins(&self) -> Result<StandIns<'static>> {
        Ok(StandIns {
            fd: self.linked.map("handing")?.fd,
            time_at: offset_of!(Handing, time),
            random_at: offset_of!(Handing, random),
            targets: &CheckBed::TARGETS,
            absent_target_at: offset_of!(Handing, absent_target),
        })
    }

    pub fn wrapping(&self, hook: Family, moves_head: bool) -> Wrapping<'_> {
        let (prologue, epilogue) = match hook {
            Family::Xdp if moves_head => (&self.clear_headroom, &self.xdp_after),
            Family::Xdp => (&self.do_nothing, &self.xdp_after),
            Family::Tc => (&self.do_nothing, &self.tc_after),
        };
        Wrapping { prologue, epilogue }
    }

    /// Before the trial is sent on a link.
    pub fn expect(&self, trial: &Trial, time: u64, needs_tailroom: bool) -> Result<()> {
        self.read_into(&mut Observation::default());
        let handing = Handing {
            time,
            random: trial.hash() as u32,
            absent_target: 0,
            has_stripped_tag: (trial.handover == Handover::TagStripped).into(),
            has_filter_behind: (trial.handover == Handover::FilterBehind).into(),
            needs_tailroom: needs_tailroom.into(),
            unused: 0,
        };
        let map = &self.linked.map("handing")?.handle;
        bpf::update(map, &FIRST_KEY, bytemuck::bytes_of(&handing))
    }

    pub fn read_into(&self, observation: &mut Observation) {
        self.buffer.drain();
        for record in self.sightings.try_iter() {
            let (sighting, frame) = record.split_at(size_of::<Sighting>());
            observation.add(bytemuck::pod_read_unaligned(sighting), frame);
        }
    }
}

impl Observation {
    fn add(&mut self, sighting: Sighting, kept: &[u8]) {
        let (place, marks) = match Seen::from_repr(sighting.place) {
            Some(Seen::Arrival) => return self.arrivals.push(sighting),
            Some(Seen::Verdict) => {
                self.absent_target = Some(sighting.absent_target).filter(|&index| index != 0);
                return self.outcome.verdicts.push(self.verdict(sighting.verdict));
            }
            Some(Seen::Mismarked) => return self.of_sent.protocol = Some(sighting.protocol),
            Some(Seen::Stack) => {
                self.of_passed = Marks {
                    protocol: Some(without_raw_802_3(sighting.protocol)),
                    packet_type: Some(sighting.packet_type as u8),
                    has_ethernet_header: sighting.has_ethernet_header != 0,
                };
                (Place::Stack, self.of_passed)
            }
            Some(Seen::StackAsSegments) => (Place::Stack, self.of_passed),
            Some(Seen::Sender) => (Place::Sender, self.of_sent),
            Some(Seen::SecondLink) => (Place::SecondLink, self.of_sent),
            None => return,
        };
        if kept.is_empty() {
            return;
        }
        let length = sighting.length as usize;
        let mut frame = kept[..length.min(kept.len())].to_vec();
        frame.resize(length, 0);
        if sighting.tag_protocol != 0 {
            frame = frames::with_tag(&frame, sighting.tag_protocol, sighting.tag);
        }
        self.outcome.outputs.push(Output {
            place,
            frame,
            marks,
        });
    }

    fn verdict(&self, action: u32) -> Verdict {
        match action as i32 {
            xdp::PASS => Verdict::Pass,
            xdp::TX => Verdict::SentOn {
                absent_target: None,
            },
            xdp::REDIRECT => Verdict::SentOn {
                absent_target: self.absent_target,
            },
            _ => Verdict::Drop,
        }
    }

    /// A tc program may send a packet on by sending a clone of it, and dropping the packet itself.
    pub fn count_clones_as_sent_on(&mut self) {
        let is_sent = |output: &Output| output.place != Place::Stack;
        let sends = |verdict: &Verdict| matches!(verdict, Verdict::SentOn { .. });
        if self.outcome.outputs.iter().any(is_sent) && !self.outcome.verdicts.iter().any(sends) {
            let sent_on = self.verdict(xdp::REDIRECT as u32);
            let drops = self.outcome.verdicts.iter_mut();
            drops
                .filter(|verdict| **verdict == Verdict::Drop)
                .for_each(|verdict| *verdict = sent_on);
        }
    }
}

/// The kernel tells Novell's raw 802.3 from LLC by two bytes behind the header. Generic XDP doesn't
/// read those again when they change, and popping a tag reads them even if the frame has none.
fn without_raw_802_3(protocol: u16) -> u16 {
    match i32::from(protocol) {
        libc::ETH_P_802_3 => libc::ETH_P_802_2 as u16,
        _ => protocol,
    }
}
