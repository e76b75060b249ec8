//! The in-kernel instrument: the start marker, measuring windows and their tallies.

pub mod audit;
pub mod busy;
pub mod clock;
pub mod counter;
pub mod distance;
pub mod events;
pub mod gauge;
mod others;
pub mod profile;
pub mod scope;

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use hookbench_programs::layout::{Control, Scope, Tally};
use libbpf_rs::{MapCore, MapFlags};

use crate::bytecode::frame::Wrapping;
use crate::bytecode::to_tc::Chain;
use crate::bytecode::{Function, Symbols, to_tc};
use crate::model::{Family, Side, Verdict};
use crate::program::Linked;
use crate::program::export;
use crate::record::{Counts, Sample};
use crate::signals;
use crate::sys::bpf::{FIRST_KEY, Program};

/// Time for every CPU to see that a window has closed, with no barrier on the packets' path.
const DRAIN: Duration = Duration::from_micros(200);

/// A hypervisor may stop a CPU in mid-sample, but not for longer than this.
const LONGEST_SAMPLE: Duration = Duration::from_secs(5);
/// The window number that tells the probe that none is open.
const NO_WINDOW: u32 = 0;
/// Each CPU has a tally for each side.
const SIDES: u32 = Side::BOTH.len() as u32;

pub struct Probe {
    linked: Linked,
    marker: Program,
    attached: Option<OwnedFd>,
    xdp_prologue: Function,
    tc_prologue: Function,
    epilogue: Function,
    control: Control,
    windows: u32,
    cpus: u32,
}

impl Probe {
    /// Only a probe that is made for a filter can apply one to headers that lie in fragments.
    pub fn new(has_filter: bool) -> Result<Self> {
        let cpus = libbpf_rs::num_possible_cpus()? as u32;
        let linked = Linked::built_in(
            hookbench_programs::PROBE,
            &[("tallies".into(), cpus * SIDES)],
        )?;
        let (xdp_prologue, tc_prologue) = if has_filter {
            (
                linked.fragment("filtering_xdp_prologue")?,
                linked.fragment("filtering_tc_prologue")?,
            )
        } else {
            let at_tc = to_tc::translate(
                &linked.code("prologue")?,
                &Symbols::default(),
                &export::shims()?,
                Chain::default(),
            );
            let mut at_tc = at_tc.map_err(|refusal| linked.explain(&refusal))?;
            (linked.fragment("prologue")?, at_tc.functions.remove(0))
        };
        Ok(Self {
            marker: linked.load_unchanged("marker", libbpf_sys::BPF_PROG_TYPE_RAW_TRACEPOINT)?,
            attached: None,
            xdp_prologue,
            tc_prologue,
            epilogue: linked.fragment("epilogue")?,
            control: Control::default(),
            windows: 0,
            cpus,
            linked,
        })
    }

    pub fn timing(&self, family: Family) -> Wrapping<'_> {
        let prologue = match family {
            Family::Xdp => &self.xdp_prologue,
            Family::Tc => &self.tc_prologue,
        };
        Wrapping {
            prologue,
            epilogue: &self.epilogue,
        }
    }

    pub fn watch(&mut self, scope: Scope) -> Result<()> {
        self.control.scope = scope;
        self.set_window(NO_WINDOW)
    }

    /// The marker costs every packet on the machine, so rates are measured without it.
    pub fn set_marker(&mut self, on: bool) -> Result<()> {
        if !on {
            self.attached = None;
        } else if self.attached.is_none() {
            let attached = self.marker.attach_raw_tracepoint(c"netif_receive_skb");
            self.attached =
                Some(attached.context("attaching to the netif_receive_skb tracepoint")?);
        }
        Ok(())
    }

    pub fn open_window(&mut self) -> Result<()> {
        self.windows += 1;
        self.set_window(self.windows)
    }

    /// Returns the receiver's and the sender's samples, and clears the tallies.
    pub fn close_window(&mut self, per_cpu: bool) -> Result<[Sample; 2]> {
        self.set_window(NO_WINDOW)?;
        std::thread::sleep(DRAIN);
        let tallies = &self.linked.map("tallies")?.handle;
        let mut samples = <[Sample; 2]>::default();
        let mut tally = Tally::zeroed();
        for index in 0..self.cpus * SIDES {
            let key = index.to_ne_bytes();
            let whole = signals::wait_for(LONGEST_SAMPLE, || {
                tallies.lookup_into(&key, bytemuck::bytes_of_mut(&mut tally), MapFlags::ANY)?;
                Ok((tally.being_written == 0).then_some(()))
            });
            whole?.context("a CPU has stalled in mid-sample")?;
            if tally.seen + tally.lost + tally.unmatched == 0 {
                continue;
            }
            tallies.update(&key, bytemuck::bytes_of(&Tally::zeroed()), MapFlags::ANY)?;
            let mut sample = sample_of(&tally);
            let of_side = &mut samples[(index % SIDES) as usize];
            of_side.add(&sample);
            if per_cpu {
                sample.totals.clear();
                sample.own = None;
                of_side.per_cpu.insert(index / SIDES, sample);
            }
        }
        for sample in &mut samples {
            if sample.totals.len() == 1 {
                sample.totals.clear();
            }
        }
        Ok(samples)
    }

    fn set_window(&mut self, window: u32) -> Result<()> {
        self.control.window = window;
        Ok(self.linked.map("control")?.handle.update(
            &FIRST_KEY,
            bytemuck::bytes_of(&self.control),
            MapFlags::ANY,
        )?)
    }
}

fn sample_of(tally: &Tally) -> Sample {
    let Tally {
        seen,
        lost,
        copied,
        cloned,
        nonlinear,
        short_headroom,
        ..
    } = *tally;
    let Tally {
        partly_visible,
        vlan_tagged,
        wire_packets,
        headroom,
        verdicts,
        ..
    } = *tally;
    let [aborted, drop, pass, tx, redirect] = verdicts;
    let counts = Counts {
        arrived: seen + lost + tally.unmatched,
        seen,
        lost,
        copied,
        cloned,
        nonlinear,
        short_headroom,
        partly_visible,
        vlan_tagged,
        wire_packets,
        headroom,
        pass,
        drop,
        tx,
        redirect,
        aborted,
    };
    let mut sample = Sample {
        counts,
        entry: (&tally.entry).into(),
        own: Some((&tally.own).into()),
        length: (&tally.length).into(),
        ..Sample::default()
    };
    for (code, verdict) in Verdict::BY_XDP_CODE.into_iter().enumerate() {
        if verdicts[code] > 0 {
            let total = (&tally.totals[code]).into();
            sample.total.add(&total);
            sample.totals.insert(verdict, total);
        }
    }
    sample
}
