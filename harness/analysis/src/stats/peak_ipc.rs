//! Learns a core's peak IPC and its usual frequency from the SMT probe's readings.
//!
//! With its sibling idle, a thread gets the same IPC every time, so those readings form a sharp peak.
//! With a busy sibling it gets less. A host that is short of power also throttles its cores for some
//! milliseconds, at times to a tenth of their speed, which only the frequency shows.

use std::collections::{BTreeMap, VecDeque};

use statrs::statistics::{Data, Median};

use super::QuietThreshold;
use crate::thresholds::{
    IPC_CUTOFF_MADS, MIN_IPC_CUTOFF_GAP, MIN_PEAK_READINGS, MIN_PEAK_SHARE, MIN_SHARE_OF_PEAK_IPC,
};
use hookbench_record::IpcBin;

/// The ratio between neighbouring bins of IPC. A peak is looked for in two neighbouring bins.
const IPC_STEP: f64 = 1.005;
const FREQUENCY_STEP: f64 = 1.02;
/// Below this share of the usual frequency all windows share a bin. It is far below any frequency that
/// counts, even if the usual one falls later in the run.
const LOWEST_FREQUENCY_BIN: f64 = 0.8;
/// About a minute's worth.
const MAX_READINGS_KEPT: usize = 20_000;

/// For each logarithmic bin: the number of readings, and their sum.
type Readings = BTreeMap<i32, (u64, f64)>;

#[derive(Default)]
pub struct PeakIpc {
    /// The highest so far. It never falls.
    peak: f64,
    ipcs: Readings,
    count: u64,
    /// The latest readings near the peak that were taken under load.
    under_load: VecDeque<f64>,
    /// Of the windows near the peak.
    frequencies: Readings,
}

impl PeakIpc {
    /// `peak` is what earlier runs have seen, or 0.
    pub fn at_least(peak: f64) -> Self {
        Self {
            peak,
            ..Self::default()
        }
    }

    /// The peak IPC.
    pub fn peak(&self) -> f64 {
        to_thousandths(self.peak)
    }

    /// The IPC cutoff: the lower end of the peak, or 0 while too few readings are near it.
    pub fn ipc_cutoff(&self) -> f64 {
        let near = self
            .under_load
            .iter()
            .filter(|&&ipc| self.is_near_peak(ipc));
        let near = Data::new(Vec::from_iter(near.copied()));
        if (near.len() as u64) < MIN_PEAK_READINGS {
            return 0.0;
        }
        let median = near.median();
        let mad = Data::new(Vec::from_iter(near.iter().map(|ipc| (ipc - median).abs()))).median();
        to_thousandths(median - (IPC_CUTOFF_MADS * mad).max(MIN_IPC_CUTOFF_GAP * median))
    }

    pub fn quiet_threshold(&self) -> QuietThreshold {
        QuietThreshold::new(self.peak(), self.ipc_cutoff(), self.usual_frequency())
    }

    /// The median, to within a bin. It is 0 before the first window.
    fn usual_frequency(&self) -> f64 {
        let all: u64 = self.frequencies.values().map(|(count, _)| count).sum();
        let mut so_far = 0;
        let middle = self.frequencies.values().find(|(count, _)| {
            so_far += count;
            2 * so_far >= all
        });
        middle.map_or(0.0, |&(count, sum)| (sum / count as f64).round())
    }

    pub fn learn_frequency(&mut self, window: &IpcBin) {
        if !window.is_stolen && self.is_near_peak(window.ipc) {
            record(&mut self.frequencies, window.frequency, FREQUENCY_STEP);
        }
    }

    fn is_near_peak(&self, ipc: f64) -> bool {
        ipc >= MIN_SHARE_OF_PEAK_IPC * self.peak
    }

    /// From a reading that interrupted the traffic. Only those set the cutoff: on some cores they lie
    /// 2% below the readings of an idle CPU.
    pub fn learn_under_load(&mut self, ipc: f64) {
        self.learn(ipc);
        if self.is_near_peak(ipc) {
            self.under_load.push_front(ipc);
            self.under_load.truncate(MAX_READINGS_KEPT);
        }
    }

    pub fn learn(&mut self, ipc: f64) {
        let bin = record(&mut self.ipcs, ipc, IPC_STEP);
        self.count += 1;
        let min_count = MIN_PEAK_READINGS.max((MIN_PEAK_SHARE * self.count as f64) as u64);
        for lower in [bin.saturating_sub(1), bin] {
            let pair = self.ipcs.range(lower..=lower.saturating_add(1));
            let (count, sum) = pair.fold((0, 0.0), |all, (_, of)| (all.0 + of.0, all.1 + of.1));
            if count >= min_count {
                self.peak = self.peak.max(sum / count as f64);
            }
        }
    }

    /// Adds `window` to its bin. Each pass has one bin for its stolen windows, and one for the others
    /// that can never be quiet.
    pub fn add_to_bins(&self, bins: &mut Vec<IpcBin>, window: IpcBin) {
        let lowest = LOWEST_FREQUENCY_BIN * self.usual_frequency();
        let key = |bin: &IpcBin| {
            let frequency = bin_of(bin.frequency.max(lowest), FREQUENCY_STEP);
            let indexes = (bin_of(bin.ipc, IPC_STEP), frequency);
            let may_be_quiet = !bin.is_stolen && self.is_near_peak(bin.ipc);
            (bin.pass, bin.is_stolen, may_be_quiet.then_some(indexes))
        };
        let wanted = key(&window);
        match bins.iter_mut().find(|bin| key(bin) == wanted) {
            Some(bin) => bin.add(&window),
            None => bins.push(window),
        }
    }
}

/// Returns the reading's bin.
fn record(readings: &mut Readings, value: f64, step: f64) -> i32 {
    let bin = bin_of(value, step);
    let (count, sum) = readings.entry(bin).or_default();
    *count += 1;
    *sum += value;
    bin
}

fn bin_of(value: f64, step: f64) -> i32 {
    value.log(step).floor() as i32
}

fn to_thousandths(ipc: f64) -> f64 {
    (ipc * 1000.0).round() / 1000.0
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    /// The lowest quiet IPC after readings of which a third are from `alone`, and the others from
    /// anywhere below that. An idle CPU gave `idle`.
    fn learnt_from(alone: Range<f64>, idle: f64) -> f64 {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut peak = PeakIpc::default();
        for _ in 0..1000 {
            peak.learn(idle);
            peak.learn_under_load(alone.start + (alone.end - alone.start) * rng.f64());
            for _ in 0..2 {
                peak.learn_under_load(alone.start * (0.4 + 0.6 * rng.f64()));
            }
        }
        peak.quiet_threshold().min_ipc
    }

    /// The ranges are those of Zen 4, Emerald Rapids and Skylake.
    #[test]
    fn the_cutoff_follows_the_spread_of_each_peak() {
        assert!((11.0..11.4).contains(&learnt_from(11.4..11.8, 11.8)));
        assert!((5.4..5.49).contains(&learnt_from(5.49..5.54, 5.54)));
        assert!((3.78..3.87).contains(&learnt_from(3.87..3.91, 4.0)));
    }

    #[test]
    fn the_peak_is_found_among_shared_readings_and_strays_above_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let truth = 4.0 + 8.0 * rng.f64();
            let quiet_share = 0.02 + 0.9 * rng.f64();
            let mut peak = PeakIpc::default();
            for _ in 0..5000 {
                let share_of_truth = match rng.f64() {
                    ..0.005 => 1.1 + 2.0 * rng.f64(),
                    chance if chance < quiet_share => 0.995 + 0.01 * rng.f64(),
                    chance if chance < 0.6 => 0.58,
                    _ => 0.4 + 0.5 * rng.f64(),
                };
                peak.learn(truth * share_of_truth);
            }
            let found = peak.peak();
            assert!((found / truth - 1.0).abs() < 0.01, "{found} for {truth}");
        }
    }
}
