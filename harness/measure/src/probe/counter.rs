//! Counts the frames that arrive at an existing device, whatever its driver's counters say.

use std::collections::BTreeSet;

use anyhow::Result;
use hookbench_programs::layout::{CounterSettings, FrameCount, Scope};

use super::maps::{self, PerCpu};
use super::tracepoint::RawTracepoint;
use hookbench_net::program::Linked;
use hookbench_record::model::{Family, Point, Side};
use hookbench_rewrite::bytecode::Function;

pub const TRACEPOINT_PROGRAM: &str = "at_tracepoint";
/// A CPU that gets a smaller share of the frames doesn't count as a receiving CPU.
const MIN_SHARE_OF_FRAMES: f64 = 0.01;

pub struct FrameCounter {
    linked: Linked,
    /// By side.
    counts: PerCpu<[FrameCount; 2]>,
    tracer: RawTracepoint,
    at_xdp: Function,
    at_tc: Function,
    settings: CounterSettings,
}

impl FrameCounter {
    pub fn new() -> Result<Self> {
        let (linked, counts) = PerCpu::link(hookbench_programs::COUNTER, "frame_counts")?;
        Ok(Self {
            counts,
            tracer: RawTracepoint::load(&linked, TRACEPOINT_PROGRAM, c"netif_receive_skb")?,
            at_xdp: linked.fragment("at_xdp")?,
            at_tc: linked.fragment("at_tc")?,
            settings: CounterSettings::default(),
            linked,
        })
    }

    /// The code that counts a frame ahead of a program.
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
        self.tracer.set_attached(true)
    }

    pub fn stop(&mut self) -> Result<()> {
        self.tracer.set_attached(false)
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
                if sides[side as usize].packets as f64 > MIN_SHARE_OF_FRAMES * all as f64 {
                    cpus.insert(cpu);
                }
            }
        }
        cpus
    }

    fn write_settings(&self) -> Result<()> {
        maps::write(&self.linked, "counter_settings", 0, &self.settings)
    }
}
