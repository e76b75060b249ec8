//! Reads the per-CPU histograms and counts (`struct tally`) after a window.

use std::mem::offset_of;
use std::time::Duration;

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use hookbench_programs::layout::{self, Tally, TallyCounts};
use libbpf_rs::{MapCore, MapFlags, MapHandle};

use hookbench_base::signals;
use hookbench_net::machine::Topology;
use hookbench_net::program::Linked;
use hookbench_net::sys::Mapping;
use hookbench_record::model::{Side, Verdict};
use hookbench_record::{Counts, Histogram, Sample};

/// A hypervisor may stop a CPU in mid-sample, but not for longer than this.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(5);
/// Our traffic on a private link is pinned to two CPUs. The rest are for packets that the kernel moves.
const CPUS_OF_PINNED_TRAFFIC: usize = 8;

pub struct Tallies {
    all: Mapping,
    free: MapHandle,
}

impl Tallies {
    /// Links the probe's object. Packets that aren't `pinned` may arrive on any CPU.
    pub fn link(are_pinned: bool) -> Result<(Linked, Self)> {
        let online = Topology::of_this_machine().cpus().len();
        let cpus = if are_pinned {
            CPUS_OF_PINNED_TRAFFIC.min(online)
        } else {
            online
        };
        // One spare tally: as long as it is still free, every CPU that needed one got one.
        let count = cpus * Side::BOTH.len() + 1;
        let sizes = ["tallies", "free_tallies"].map(|map| (map.into(), count as u32));
        let linked = Linked::built_in(hookbench_programs::PROBE, &sizes)?;
        let free = MapHandle::try_from(&linked.map("free_tallies")?.handle)?;
        for number in 0..count as u32 {
            free.update(&[], &number.to_ne_bytes(), MapFlags::ANY)?;
        }
        let all = Mapping::of(&linked.map("tallies")?.handle, count * size_of::<Tally>())?;
        Ok((linked, Self { all, free }))
    }

    /// Returns the receiver's and the sender's samples, and clears the tallies. The window is closed.
    pub fn take(&self, per_cpu: bool) -> Result<[Sample; 2]> {
        let next_free = self.free.lookup(&[], MapFlags::ANY)?;
        let next_free =
            next_free.context("packets have arrived on more CPUs than there are tallies for")?;
        let mut samples = <[Sample; 2]>::default();
        for number in 0..bytemuck::pod_read_unaligned::<u32>(&next_free) as usize {
            let Some((tally, mut sample)) = self.take_one(number * size_of::<Tally>())? else {
                continue;
            };
            let of_side = &mut samples[tally.side as usize];
            of_side.add(&sample);
            if per_cpu {
                sample.totals.clear();
                sample.own = None;
                of_side.per_cpu.insert(tally.cpu, sample);
            }
        }
        for sample in &mut samples {
            if sample.totals.len() == 1 {
                sample.totals.clear();
            }
        }
        Ok(samples)
    }

    /// `None` if its CPU has seen nothing, which takes only one cache line to find out.
    fn take_one(&self, address: usize) -> Result<Option<(TallyCounts, Sample)>> {
        let counts_at = address + offset_of!(Tally, counts);
        let word = |offset: usize| self.all.load::<u64>(counts_at + offset);
        let is_whole = || Ok((word(offset_of!(TallyCounts, being_written)) == 0).then_some(()));
        signals::wait_for(SAMPLE_TIMEOUT, is_whole)?.context("a CPU has stalled in mid-sample")?;
        let arrivals = [
            offset_of!(TallyCounts, seen),
            offset_of!(TallyCounts, lost),
            offset_of!(TallyCounts, unmatched),
        ];
        if arrivals.into_iter().all(|offset| word(offset) == 0) {
            return Ok(None);
        }
        let mut counts = TallyCounts::zeroed();
        self.all
            .read(counts_at, bytemuck::bytes_of_mut(&mut counts));
        let cleared = TallyCounts {
            cpu: counts.cpu,
            side: counts.side,
            ..TallyCounts::zeroed()
        };
        self.all.write(counts_at, bytemuck::bytes_of(&cleared));
        let sample = sample_of(&counts, |offset| self.take_histogram(address + offset));
        Ok(Some((counts, sample)))
    }

    /// Touches only the buckets that may be in use. All of them would take a tenth of a window.
    fn take_histogram(&self, address: usize) -> Histogram {
        let [sum_at, max_at, buckets_at] = [
            offset_of!(layout::Histogram, sum),
            offset_of!(layout::Histogram, max),
            offset_of!(layout::Histogram, buckets),
        ]
        .map(|offset| address + offset);
        let (sum, max) = (self.all.load(sum_at), self.all.load(max_at));
        let mut buckets = vec![0u32; Histogram::buckets_up_to(max)];
        self.all
            .read(buckets_at, bytemuck::cast_slice_mut(&mut buckets));
        let used = buckets_at - address + size_of_val(&buckets[..]);
        self.all.write(address, &vec![0; used]);
        Histogram::from_dense(sum, max, &buckets)
    }
}

/// `take` is given the offset of a histogram in the tally.
fn sample_of(tally: &TallyCounts, take: impl Fn(usize) -> Histogram) -> Sample {
    let [aborted, drop, pass, tx, redirect] = tally.verdicts;
    let counts = Counts {
        arrived: Some(tally.seen + tally.lost + tally.unmatched),
        seen: tally.seen,
        lost: tally.lost,
        copied: tally.copied,
        cloned: tally.cloned,
        nonlinear: tally.nonlinear,
        short_headroom: tally.short_headroom,
        partly_visible: tally.partly_visible,
        vlan_tagged: tally.vlan_tagged,
        wire_packets: tally.wire_packets,
        headroom: tally.headroom,
        pass,
        drop,
        tx,
        redirect,
        aborted,
    };
    let mut sample = Sample {
        counts,
        entry: take(offset_of!(Tally, entry)),
        own: Some(take(offset_of!(Tally, own))),
        length: take(offset_of!(Tally, length)),
        ..Sample::default()
    };
    for (code, verdict) in Verdict::BY_XDP_CODE.into_iter().enumerate() {
        if tally.verdicts[code] > 0 {
            let total = take(offset_of!(Tally, totals) + code * size_of::<layout::Histogram>());
            sample.total.add(&total);
            sample.totals.insert(verdict, total);
        }
    }
    sample
}
