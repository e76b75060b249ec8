//! The instruments. `TimingProbe` is the main one: the marker, the code that is spliced around a
//! program, and their histograms.

pub(crate) mod audit;
pub(crate) mod busy;
pub(crate) mod clock;
pub(crate) mod counter;
pub(crate) mod distance;
pub(crate) mod maps;
pub mod profile;
pub(crate) mod queues;
pub(crate) mod scope;
pub(crate) mod smt;
pub mod stolen;
mod tallies;
mod tracepoint;

use std::time::{Duration, Instant};

use anyhow::Result;
use hookbench_programs::layout::{Control, Scope};

use hookbench_net::program::Linked;
use hookbench_record::Sample;
use hookbench_record::model::Family;
use hookbench_rewrite::bytecode::frame::Wrapping;
use hookbench_rewrite::bytecode::to_tc::{self, ChainOptions};
use hookbench_rewrite::bytecode::{Function, ObjectSymbols};
use hookbench_rewrite::export;
use tallies::Tallies;
use tracepoint::RawTracepoint;

/// Time for every CPU to see that a window has closed, with no barrier on the packets' path. A store
/// takes well under a microsecond to reach the other cores.
const DRAIN: Duration = Duration::from_micros(10);

/// The window number that tells the probe that none is open.
const NO_WINDOW: u32 = 0;

pub(crate) struct TimingProbe {
    linked: Linked,
    /// It slows every packet on the machine, so rates are measured with it detached.
    pub marker: RawTracepoint,
    xdp_prologue: Function,
    tc_prologue: Function,
    epilogue: Function,
    export_epilogue: Function,
    control: Control,
    windows: u32,
    tallies: Tallies,
}

impl TimingProbe {
    /// `has_filter` selects prologues that can match headers which lie in fragments. `is_pinned` says
    /// that the packets arrive on the CPUs of our own threads.
    pub fn new(has_filter: bool, is_pinned: bool) -> Result<Self> {
        let (linked, tallies) = Tallies::link(is_pinned)?;
        let (xdp_prologue, tc_prologue) = if has_filter {
            let at_xdp = linked.fragment("filtering_xdp_prologue")?;
            (at_xdp, linked.fragment("filtering_tc_prologue")?)
        } else {
            let (code, shims) = (linked.code("prologue")?, export::shims()?);
            let at_tc = to_tc::translate(
                &code,
                &ObjectSymbols::default(),
                &shims,
                ChainOptions::default(),
            );
            let mut at_tc = at_tc.map_err(|refusal| linked.explain(&refusal))?;
            (linked.fragment("prologue")?, at_tc.functions.remove(0))
        };
        Ok(Self {
            marker: load_marker(&linked)?,
            xdp_prologue,
            tc_prologue,
            epilogue: linked.fragment("epilogue")?,
            export_epilogue: linked.fragment("export_epilogue")?,
            control: Control::default(),
            windows: 0,
            tallies,
            linked,
        })
    }

    /// Loads the marker again, so that its code lies elsewhere.
    pub fn renew(&mut self) -> Result<()> {
        self.marker = load_marker(&self.linked)?;
        Ok(())
    }

    pub fn timing(&self, family: Family, is_an_export: bool) -> Wrapping<'_> {
        let prologue = match family {
            Family::Xdp => &self.xdp_prologue,
            Family::Tc => &self.tc_prologue,
        };
        Wrapping {
            prologue,
            epilogue: if is_an_export {
                &self.export_epilogue
            } else {
                &self.epilogue
            },
        }
    }

    pub fn watch(&mut self, scope: Scope) -> Result<()> {
        self.control.scope = scope;
        self.set_window(NO_WINDOW)
    }

    pub fn open_window(&mut self) -> Result<()> {
        self.windows += 1;
        self.set_window(self.windows)
    }

    /// Returns the receiver's and the sender's samples, and clears the tallies.
    pub fn close_window(&mut self, per_cpu: bool) -> Result<[Sample; 2]> {
        self.set_window(NO_WINDOW)?;
        let closed = Instant::now();
        while closed.elapsed() < DRAIN {
            std::hint::spin_loop();
        }
        self.tallies.take(per_cpu)
    }

    fn set_window(&mut self, window: u32) -> Result<()> {
        self.control.window = window;
        maps::write(&self.linked, "control", 0, &self.control)
    }
}

fn load_marker(linked: &Linked) -> Result<RawTracepoint> {
    RawTracepoint::load(linked, "marker", c"netif_receive_skb")
}
