//! Counts the frames that arrive at an existing device, whatever its driver's counters say.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use hookbench_programs::layout::{CounterSettings, FrameCount, Scope};
use libbpf_rs::{MapCore, MapFlags};

use super::per_cpu::PerCpu;
use hookbench_net::program::Linked;
use hookbench_net::sys::bpf::{FIRST_KEY, Program};
use hookbench_record::model::{Family, Point, Side};
use hookbench_rewrite::bytecode::Function;

pub const TRACEPOINT_PROGRAM: &str = "at_tracepoint";
/// A CPU with less of the frames than this got strays, and is no receiving CPU.
const LEAST_SHARE_OF_FRAMES: f64 = 0.01;

pub struct Counter {
    linked: Linked,
    /// By side.
    counts: PerCpu<[FrameCount; 2]>,
    at_tracepoint: Program,
    attached: Option<OwnedFd>,
    at_xdp: Function,
    at_tc: Function,
    settings: CounterSettings,
}

impl Counter {
    pub fn new() -> Result<Self> {
        let (linked, counts) = PerCpu::link(hookbench_programs::COUNTER, "frame_counts")?;
        Ok(Self {
            counts,
            at_tracepoint: linked
                .load_unchanged(TRACEPOINT_PROGRAM, libbpf_sys::BPF_PROG_TYPE_RAW_TRACEPOINT)?,
            attached: None,
            at_xdp: linked.fragment("at_xdp")?,
            at_tc: linked.fragment("at_tc")?,
            settings: CounterSettings::default(),
            linked,
        })
    }

    /// What counts in front of a program.
    pub fn prologue(&self, family: Family) -> &Function {
        match family {
            Family::Xdp => &self.at_xdp,
            Family::Tc => &self.at_tc,
        }
    }

    pub fn watch(&mut self, scope: Scope) -> Result<()> {
        self.settings.scope = scope;
        self.write_settings()
    }

    /// `point` is where a program with the [`Self::prologue`] is attached, if one is.
    pub fn start(&mut self, point: Option<Point>) -> Result<()> {
        self.settings.has_program = point.is_some().into();
        self.settings.is_native = (point == Some(Point::NativeXdp)).into();
        self.write_settings()?;
        if self.attached.is_none() {
            let attached = self
                .at_tracepoint
                .attach_raw_tracepoint(c"netif_receive_skb");
            self.attached =
                Some(attached.context("attaching to the netif_receive_skb tracepoint")?);
        }
        Ok(())
    }

    pub fn stop(&mut self) {
        self.attached = None;
    }

    /// Packets and bytes so far.
    pub fn total(&self, side: Side) -> [u64; 2] {
        let counts = self.counts.all().map(|sides| sides[side as usize]);
        counts.fold([0, 0], |[packets, bytes], count| {
            [packets + count.packets, bytes + count.bytes]
        })
    }

    /// The CPUs on which either side's frames have arrived.
    pub fn receiving_cpus(&self) -> BTreeSet<usize> {
        let mut cpus = BTreeSet::new();
        for side in Side::BOTH {
            let [all, _] = self.total(side);
            for (cpu, sides) in self.counts.all().enumerate() {
                if sides[side as usize].packets as f64 > LEAST_SHARE_OF_FRAMES * all as f64 {
                    cpus.insert(cpu);
                }
            }
        }
        cpus
    }

    fn write_settings(&self) -> Result<()> {
        let map = &self.linked.map("counter_settings")?.handle;
        Ok(map.update(
            &FIRST_KEY,
            bytemuck::bytes_of(&self.settings),
            MapFlags::ANY,
        )?)
    }
}
