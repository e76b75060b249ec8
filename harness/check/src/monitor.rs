//! The user-space side of check.bpf.c: gives its filters each test case's parameters, and reads
//! their events.

use std::mem::offset_of;
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result};
use hookbench_programs::layout::{CaseParams, SkbEvent};

use crate::case::{self, TestCase};
use crate::effects::{Action, Effects, ExitPoint, SentFrame, SkbMeta};
use crate::frames;
use crate::scenario::Scenario;
use hookbench_net::program::events::Buffer;
use hookbench_net::program::{Instance, Linked};
use hookbench_net::sys::bpf::{self, FIRST_KEY, Program};
use hookbench_record::model::Family;
use hookbench_record::packets;
use hookbench_rewrite::bytecode::deterministic::HelperStubs;
use hookbench_rewrite::bytecode::frame::{Instrumentation, Wrapping};
use hookbench_rewrite::bytecode::op::xdp;

/// `enum event_kind` in check.bpf.c.
#[derive(strum::FromRepr)]
#[repr(u32)]
enum EventKind {
    Arrival,
    Verdict,
    Stack,
    StackAsSegments,
    Sender,
    SecondLink,
    WrongProtocol,
}

pub struct Filters {
    pub before_sending: Program,
    pub behind_program: Program,
    pub after_segmenting: Program,
    pub at_sender: Program,
    pub at_far_end: Program,
    pub at_egress: Program,
}

pub struct Monitor {
    pub filters: Filters,
    buffer: Buffer,
    events: Receiver<Vec<u8>>,
    linked: Linked,
}

/// The events of one test case on one link.
#[derive(Default)]
pub struct CaseLog {
    pub effects: Effects,
    /// Each skb as it reached tc.
    pub arrivals: Vec<SkbEvent>,
    /// Of the skb that was last passed. Its segments, if it was merged, are still to come.
    passed: SkbMeta,
    /// Of the skb that was last transmitted, whose frame the far end is still to report.
    transmitted: SkbMeta,
    /// The ifindex of the last redirect, if no such device exists here.
    absent_target: Option<u32>,
}

impl Monitor {
    pub fn new() -> Result<Self> {
        let linked = Linked::built_in(hookbench_programs::CHECK, &[])?;
        let filter = |name| linked.load_unchanged(name, libbpf_sys::BPF_PROG_TYPE_SCHED_CLS);
        let (sender, events) = mpsc::channel();
        let on_event = move |event: &[u8]| drop(sender.send(event.to_vec()));
        let buffer = Buffer::open(&linked.map("skb_events")?.handle, 0, on_event)?;
        Ok(Self {
            filters: Filters {
                before_sending: filter("before_sending")?,
                behind_program: filter("behind_program")?,
                after_segmenting: filter("after_segmenting")?,
                at_sender: filter("at_sender")?,
                at_far_end: filter("at_far_end")?,
                at_egress: filter("at_egress")?,
            },
            buffer: buffer.context("the monitor's event map isn't a ring buffer")?,
            events,
            linked,
        })
    }

    /// What replaces a program's clock, random numbers and redirect targets.
    pub fn stubs<'t>(&self, targets: &'t [u32]) -> Result<HelperStubs<'t>> {
        Ok(HelperStubs {
            fd: self.linked.map("case_params")?.fd,
            time_at: offset_of!(CaseParams, time),
            random_at: offset_of!(CaseParams, random),
            targets,
            absent_target_at: offset_of!(CaseParams, absent_target),
        })
    }

    /// Loads the program with code around it that reports each verdict, and at tc each skb's layout.
    pub fn load_instrumented(&self, instance: &Instance, hook: Family) -> Result<Program> {
        let moves_head = instance.calls_helper(libbpf_sys::BPF_FUNC_xdp_adjust_head);
        let (prologue, epilogue) = match hook {
            Family::Xdp if moves_head => ("clear_headroom", "xdp_after"),
            Family::Xdp => ("do_nothing", "xdp_after"),
            Family::Tc => ("do_nothing", "tc_after"),
        };
        let on_arrival = self.linked.fragment("report_arrival")?;
        instance.load(Instrumentation {
            counter: (hook == Family::Tc).then_some(&on_arrival),
            timing: Some(Wrapping {
                prologue: &self.linked.fragment(prologue)?,
                epilogue: &self.linked.fragment(epilogue)?,
            }),
            ..Instrumentation::default()
        })
    }

    /// Call it before each send. It discards stale events.
    pub fn begin(&self, case: &TestCase, time: u64, needs_tailroom: bool) -> Result<()> {
        self.read_into(&mut CaseLog::default());
        let parameters = CaseParams {
            time,
            random: case::hash(&case.frames[0]) as u32,
            absent_target: 0,
            has_stripped_tag: (case.scenario == Scenario::TagStripped).into(),
            has_filter_behind: (case.scenario == Scenario::FilterBehind).into(),
            needs_tailroom: needs_tailroom.into(),
            unused: 0,
        };
        let map = &self.linked.map("case_params")?.handle;
        bpf::update(map, &FIRST_KEY, bytemuck::bytes_of(&parameters))
    }

    pub fn read_into(&self, log: &mut CaseLog) {
        self.buffer.drain();
        for record in self.events.try_iter() {
            let (event, frame) = record.split_at(size_of::<SkbEvent>());
            log.add(bytemuck::pod_read_unaligned(event), frame);
        }
    }
}

impl CaseLog {
    fn add(&mut self, event: SkbEvent, captured: &[u8]) {
        let (exit, meta) = match EventKind::from_repr(event.kind) {
            Some(EventKind::Arrival) => return self.arrivals.push(event),
            Some(EventKind::Verdict) => {
                self.absent_target = Some(event.absent_target).filter(|&ifindex| ifindex != 0);
                return self.effects.verdicts.push(match event.verdict as i32 {
                    xdp::PASS => Action::Pass,
                    xdp::TX => Action::Transmit(None),
                    xdp::REDIRECT => Action::Transmit(self.absent_target),
                    _ => Action::Drop,
                });
            }
            Some(EventKind::WrongProtocol) => {
                return self.transmitted.protocol = Some(event.protocol);
            }
            Some(EventKind::Stack) => {
                self.passed = SkbMeta {
                    protocol: Some(raw_802_3_as_llc(event.protocol)),
                    pkt_type: event.packet_type as u8,
                    has_ethernet_header: event.has_ethernet_header != 0,
                };
                (ExitPoint::Stack, self.passed)
            }
            Some(EventKind::StackAsSegments) => (ExitPoint::Stack, self.passed),
            Some(EventKind::Sender) => (ExitPoint::Sender, self.transmitted),
            Some(EventKind::SecondLink) => (ExitPoint::SecondLink, self.transmitted),
            None => return,
        };
        if captured.is_empty() {
            return;
        }
        let length = event.length as usize;
        let mut frame = captured[..length.min(captured.len())].to_vec();
        frame.resize(length, 0);
        if event.tag_protocol != 0 {
            frame = packets::with_vlan_tag(&frame, event.tag_protocol, event.tag);
        }
        self.effects.outputs.push(SentFrame { exit, frame, meta });
    }

    /// Removes the differences that aren't differences in the programs' behaviour.
    pub fn into_effects(mut self, hook: Family, scenario: Scenario) -> Effects {
        let (verdicts, outputs) = (&mut self.effects.verdicts, &mut self.effects.outputs);
        // A tc program may transmit with bpf_clone_redirect(), and then drop the skb itself.
        let is_transmit = |action: &Action| matches!(action, Action::Transmit(_));
        let has_transmitted = outputs.iter().any(|output| output.exit != ExitPoint::Stack);
        if hook == Family::Tc && has_transmitted && !verdicts.iter().any(is_transmit) {
            let drops = verdicts.iter_mut().filter(|one| **one == Action::Drop);
            drops.for_each(|action| *action = Action::Transmit(self.absent_target));
        }
        // Our filters see a runt only if its tag was stripped already. No protocol accepts one.
        outputs.retain(|output| !frames::is_a_runt(&output.frame));
        // Generic XDP always puts the network header after the Ethernet header. Our filter can't
        // always see that: on Linux 6.12, bpf_xdp_adjust_tail() leaves the skb's tail 14 bytes too far.
        if hook == Family::Xdp && scenario != Scenario::NoEthernet {
            let passed = outputs
                .iter_mut()
                .filter(|one| one.exit == ExitPoint::Stack);
            passed.for_each(|output| output.meta.has_ethernet_header = true);
        }
        // A passed packet that skips the next filter reaches the stack, which may answer or forward it.
        if scenario == Scenario::FilterBehind && *verdicts == [Action::Pass] {
            outputs.retain(|output| output.exit == ExitPoint::Stack);
        }
        self.effects
    }
}

/// eth_type_trans() tells Novell's raw 802.3 from LLC by the two bytes after the header. Generic XDP
/// doesn't read them again when they change, and popping a VLAN tag reads them even if there are none.
fn raw_802_3_as_llc(protocol: u16) -> u16 {
    match i32::from(protocol) {
        libc::ETH_P_802_3 => libc::ETH_P_802_2 as u16,
        _ => protocol,
    }
}
