//! The in-kernel instrument: the start marker, measuring windows and their tallies.

pub mod clock;
pub mod profile;

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use hookbench_programs::layout::{Control, Filter, Tally, Watched};
use libbpf_rs::{MapCore, MapFlags};

use crate::bytecode::frame::{Hook, Timing};
use crate::bytecode::{Function, Symbols, to_tc};
use crate::program::Linked;
use crate::record::{Counts, Sample, Side};
use crate::signals;
use crate::sys::bpf::Program;
use crate::testbed::Device;

/// Time for every CPU to see that a window has closed, with no barrier on the packets' path.
const DRAIN: Duration = Duration::from_micros(200);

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
    pub fn new() -> Result<Self> {
        let cpus = libbpf_rs::num_possible_cpus()? as u32;
        let linked = Linked::built_in(hookbench_programs::PROBE, &[("tallies".into(), cpus * 2)])?;
        let at_tc = to_tc::translate(&linked.code("prologue")?, &Symbols::default(), &[].into());
        Ok(Self {
            marker: linked.load_unchanged("marker", libbpf_sys::BPF_PROG_TYPE_RAW_TRACEPOINT)?,
            attached: None,
            xdp_prologue: linked.fragment("prologue")?,
            tc_prologue: at_tc
                .map_err(|refusal| linked.explain(&refusal))?
                .code
                .functions
                .remove(0),
            epilogue: linked.fragment("epilogue")?,
            control: Control::default(),
            windows: 0,
            cpus,
            linked,
        })
    }

    pub fn timing(&self, hook: Hook) -> Timing<'_> {
        let prologue = if hook == Hook::Xdp { &self.xdp_prologue } else { &self.tc_prologue };
        Timing { prologue, epilogue: &self.epilogue }
    }

    pub fn watch(&mut self, devices: &[(Side, &Device)], filter: Filter) -> Result<()> {
        self.control = Control { filter, ..Control::default() };
        for (side, device) in devices {
            self.control.watched[*side as usize] =
                Watched { ifindex: device.ifindex, netns_inode: device.netns.inode };
        }
        self.set_window(0)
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
        self.set_window(0)?;
        std::thread::sleep(DRAIN);
        let tallies = &self.linked.map("tallies")?.handle;
        let (mut samples, mut tally) = (<[Sample; 2]>::default(), Tally::zeroed());
        for index in 0..self.cpus * 2 {
            let key = index.to_ne_bytes();
            let whole = signals::wait_for(Duration::from_secs(5), || {
                tallies.lookup_into(&key, bytemuck::bytes_of_mut(&mut tally), MapFlags::ANY)?;
                Ok((tally.being_written == 0).then_some(()))
            });
            whole?.context("a CPU has stalled in mid-sample")?;
            if tally.seen + tally.lost == 0 {
                continue;
            }
            tallies.update(&key, bytemuck::bytes_of(&Tally::zeroed()), MapFlags::ANY)?;
            let (sample, side) = (sample_of(&tally), &mut samples[index as usize % 2]);
            side.add(&sample);
            side.per_cpu.extend(per_cpu.then_some((index / 2, sample)));
        }
        Ok(samples)
    }

    fn set_window(&mut self, window: u32) -> Result<()> {
        self.control.window = window;
        Ok(self.linked.map("control")?.handle.update(
            &[0; 4],
            bytemuck::bytes_of(&self.control),
            MapFlags::ANY,
        )?)
    }
}

fn sample_of(tally: &Tally) -> Sample {
    let Tally { seen, lost, copied, cloned, nonlinear, short_headroom, .. } = *tally;
    let Tally { partly_visible, vlan_tagged, wire_packets, headroom, verdicts, .. } = *tally;
    let [aborted, drop, pass, tx, redirect] = verdicts;
    let counts = Counts {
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
    let [entry, total, length] = [&tally.entry, &tally.total, &tally.length].map(Into::into);
    Sample { counts, entry, total, length, ..Sample::default() }
}
