//! The in-kernel instrument: the start marker, measuring windows and their tallies.

pub mod audit;
pub mod busy;
pub mod clock;
pub mod counter;
pub mod distance;
pub mod gauge;
mod others;
pub mod per_cpu;
pub mod profile;
pub mod queues;
pub mod scope;
mod tallies;

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use hookbench_programs::layout::{Control, Scope};
use libbpf_rs::{MapCore, MapFlags};

use hookbench_net::program::Linked;
use hookbench_net::sys::bpf::{FIRST_KEY, Program};
use hookbench_record::Sample;
use hookbench_record::model::Family;
use hookbench_rewrite::bytecode::frame::Wrapping;
use hookbench_rewrite::bytecode::to_tc::{self, Chain};
use hookbench_rewrite::bytecode::{Function, Symbols};
use hookbench_rewrite::export;
use tallies::Tallies;

/// Time for every CPU to see that a window has closed, with no barrier on the packets' path.
const DRAIN: Duration = Duration::from_micros(200);

/// The window number that tells the probe that none is open.
const NO_WINDOW: u32 = 0;

pub struct Probe {
    linked: Linked,
    marker: Program,
    attached: Option<OwnedFd>,
    xdp_prologue: Function,
    tc_prologue: Function,
    epilogue: Function,
    control: Control,
    windows: u32,
    tallies: Tallies,
}

impl Probe {
    /// Only a probe that is made for a filter can apply one to headers that lie in fragments.
    /// `is_pinned` says that the packets arrive on the CPUs of our own threads.
    pub fn new(has_filter: bool, is_pinned: bool) -> Result<Self> {
        let (linked, tallies) = Tallies::link(is_pinned)?;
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
            tallies,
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
        self.tallies.take(per_cpu)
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
