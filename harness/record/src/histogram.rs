//! Sparse log-linear histograms with the buckets of the in-kernel ones.
//!
//! A bucket is one value wide below 256 and at most 1/128 of its value above, up to 2^30.

use hookbench_programs::layout::{self, BUCKETS};
use integer_encoding::VarInt;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// No count or sum in a result is larger: it is over a hundred days in ns. A float holds it exactly.
pub(super) const MAX_COUNT: u64 = 1 << 53;
const BUCKETS_PER_OCTAVE: u16 = 128;
/// A bucket keeps this many of a value's leading bits.
const KEPT_BITS: u32 = 8;
const LARGEST: u64 = (1 << 30) - 1;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "SavedHistogram", into = "SavedHistogram")]
pub struct Histogram {
    pub sum: u64,
    pub max: u64,
    /// The numbers of [`SavedHistogram::buckets`] as varints. A result is mostly buckets, and unpacked they
    /// would take several times the memory of its file.
    packed: Box<[u8]>,
}

/// In a file, each bucket is two numbers: its distance from the one before, and its count.
#[derive(Serialize, Deserialize)]
struct SavedHistogram {
    sum: u64,
    max: u64,
    buckets: Vec<u64>,
}

impl From<Histogram> for SavedHistogram {
    fn from(histogram: Histogram) -> Self {
        Self {
            sum: histogram.sum,
            max: histogram.max,
            buckets: histogram.numbers().collect(),
        }
    }
}

impl TryFrom<SavedHistogram> for Histogram {
    type Error = &'static str;

    fn try_from(
        SavedHistogram {
            sum,
            max,
            buckets: numbers,
        }: SavedHistogram,
    ) -> Result<Self, Self::Error> {
        let (pairs, []) = numbers.as_chunks() else {
            return Err("a histogram has half a bucket");
        };
        let (mut bucket, mut all) = (0u64, 0u64);
        for &[step, count] in pairs {
            bucket = bucket.saturating_add(step);
            let is_repeated = step == 0 && all > 0;
            if bucket >= BUCKETS as u64 || count == 0 || is_repeated {
                return Err("a histogram has an impossible bucket");
            }
            all = all.saturating_add(count);
        }
        if all.max(sum).max(max) > MAX_COUNT {
            return Err("a histogram has an impossible count");
        }
        let packed = pack(&numbers);
        Ok(Self { sum, max, packed })
    }
}

impl From<&layout::Histogram> for Histogram {
    fn from(dense: &layout::Histogram) -> Self {
        let used = &dense.buckets[..Self::buckets_up_to(dense.max)];
        Self::from_dense(dense.sum, dense.max, used)
    }
}

impl FromIterator<u64> for Histogram {
    fn from_iter<T: IntoIterator<Item = u64>>(values: T) -> Self {
        let mut dense = bytemuck::Zeroable::zeroed();
        for value in values {
            Self::record(&mut dense, value);
        }
        Self::from(&dense)
    }
}

fn pack(numbers: &[u64]) -> Box<[u8]> {
    let mut packed = vec![0; numbers.iter().map(|number| number.required_space()).sum()];
    let mut at = 0;
    for number in numbers {
        at += number.encode_var(&mut packed[at..]);
    }
    packed.into()
}

fn bucket_of(value: u64) -> u16 {
    let value = value.min(LARGEST);
    let shift = (u64::BITS - value.leading_zeros()).saturating_sub(KEPT_BITS);
    shift as u16 * BUCKETS_PER_OCTAVE + (value >> shift) as u16
}

impl Histogram {
    /// No bucket is wider than this share of its values.
    pub const PRECISION: f64 = 1.0 / BUCKETS_PER_OCTAVE as f64;

    /// `buckets` are each with its count, ascending, with no count of zero.
    fn new(sum: u64, max: u64, buckets: impl IntoIterator<Item = (u16, u64)>) -> Self {
        let (mut numbers, mut previous) = (Vec::new(), 0);
        for (bucket, count) in buckets {
            numbers.extend([u64::from(bucket - previous), count]);
            previous = bucket;
        }
        let packed = pack(&numbers);
        Self { sum, max, packed }
    }

    /// `counts` are those of the first buckets.
    pub fn from_dense(sum: u64, max: u64, counts: &[u32]) -> Self {
        let buckets = (0..).zip(counts).filter(|(_, count)| **count > 0);
        Self::new(
            sum,
            max,
            buckets.map(|(bucket, &count)| (bucket, count.into())),
        )
    }

    /// How many of the first buckets it takes to hold every value up to `max`.
    pub fn buckets_up_to(max: u64) -> usize {
        usize::from(bucket_of(max)) + 1
    }

    fn numbers(&self) -> impl Iterator<Item = u64> {
        let mut rest = &self.packed[..];
        std::iter::from_fn(move || {
            let (number, length) = u64::decode_var(rest)?;
            rest = &rest[length..];
            Some(number)
        })
    }

    fn buckets(&self) -> impl Iterator<Item = (u16, u64)> {
        self.numbers().tuples().scan(0, |bucket, (step, count)| {
            *bucket += step as u16;
            Some((*bucket, count))
        })
    }

    /// Does in user space what `record` in `probe.bpf.c` does.
    pub fn record(dense: &mut layout::Histogram, value: u64) {
        dense.sum = dense.sum.saturating_add(value);
        dense.max = dense.max.max(value);
        let count = &mut dense.buckets[usize::from(bucket_of(value))];
        *count = count.saturating_add(1);
    }

    pub fn is_empty(&self) -> bool {
        self.packed.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.buckets()
            .fold(0, |all, (_, count)| all.saturating_add(count))
    }

    /// The share of its samples that lie in the same bucket as `value`.
    pub fn share_at(&self, value: u64) -> f64 {
        let wanted = bucket_of(value);
        let found = self.buckets().find(|(bucket, _)| *bucket == wanted);
        found.map_or(0.0, |(_, count)| count as f64 / self.count() as f64)
    }

    pub fn mean(&self) -> f64 {
        self.sum as f64 / self.count() as f64
    }

    /// Most skbs have one length, which the maximum or the mean gives exactly and a bucket doesn't.
    pub fn median_length(&self) -> Option<u64> {
        let median = self.distribution(1.0).quantile(0.5)?;
        let is_in_its_bucket = |exact: &f64| (exact - median).abs() <= median * Self::PRECISION;
        let exact = [self.max as f64, self.mean()]
            .into_iter()
            .find(is_in_its_bucket);
        Some(exact.unwrap_or(median).round() as u64)
    }

    pub fn add(&mut self, other: &Self) {
        *self = Self::pooled([&*self, other]);
    }

    /// All of them as one.
    pub fn pooled<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let (mut sum, mut max, mut buckets) = (0u64, 0, Vec::new());
        for part in parts {
            sum = sum.saturating_add(part.sum);
            max = max.max(part.max);
            buckets.reserve(part.packed.len() / 2);
            buckets.extend(part.buckets());
            // Thousands of rounds have few buckets between them.
            if buckets.len() > 4 * BUCKETS {
                add_up(&mut buckets);
            }
        }
        add_up(&mut buckets);
        Self::new(sum, max, buckets)
    }

    /// Reads the histogram as a continuous distribution, for a clock that ticks every `tick`.
    ///
    /// Each sample is spread evenly over its bucket or its tick, whichever is wider: the usual
    /// interpolation for grouped data. Without it a 10 ns clock could only ever report a
    /// median of 40 or 50.
    pub fn distribution(&self, tick: f64) -> Distribution {
        let mut edges = Vec::with_capacity(self.packed.len());
        for (bucket, count) in self.buckets() {
            let shift = (bucket / BUCKETS_PER_OCTAVE).saturating_sub(1);
            let lowest = f64::from(u32::from(bucket - shift * BUCKETS_PER_OCTAVE) << shift);
            let width = f64::from(1 << shift);
            let middle = lowest + (width - 1.0) / 2.0;
            let spread = width.max(tick);
            let density = count as f64 / spread;
            edges.extend([
                (middle - spread / 2.0, density),
                (middle + spread / 2.0, -density),
            ]);
        }
        edges.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut points = Vec::with_capacity(edges.len());
        let mut below = 0.0;
        let mut density = 0.0f64;
        let mut previous = 0.0;
        for (value, change) in edges {
            below += density.max(0.0) * (value - previous);
            density += change;
            previous = value;
            points.push((value, below));
        }
        Distribution {
            points,
            max: self.max as f64,
        }
    }
}

/// Leaves each bucket once, in order.
fn add_up(buckets: &mut Vec<(u16, u64)>) {
    buckets.sort_by_key(|(bucket, _)| *bucket);
    buckets.dedup_by(|next, kept| {
        let is_same_bucket = next.0 == kept.0;
        if is_same_bucket {
            kept.1 = kept.1.saturating_add(next.1);
        }
        is_same_bucket
    });
}

pub struct Distribution {
    /// Values, each with the number of samples below it. Linear in between.
    points: Vec<(f64, f64)>,
    max: f64,
}

impl Distribution {
    /// `None` where there are no samples.
    pub fn quantile(&self, fraction: f64) -> Option<f64> {
        let &(_, count) = self.points.last()?;
        // Just short of the rank, so that rounding can't carry it across a gap.
        let rank = fraction * count * (1.0 - 1e-9);
        let next = self
            .points
            .partition_point(|(_, below)| *below < rank)
            .max(1);
        let (low, before) = self.points[next - 1];
        let (high, after) = self.points[next];
        let value = low + (high - low) * (rank - before) / (after - before);
        Some(value.clamp(0.0, self.max))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(rng: &mut fastrand::Rng) -> Vec<u64> {
        (0..rng.usize(1..400))
            .map(|_| 10f64.powf(rng.f64() * 9.0) as u64)
            .collect()
    }

    #[test]
    fn quantiles_are_within_one_percent_from_1_ns_to_1_s() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut values = values(&mut rng);
            let distribution = values
                .iter()
                .copied()
                .collect::<Histogram>()
                .distribution(1.0);
            values.sort();
            for fraction in [0.5, 0.9, 0.99, 0.999] {
                let exact =
                    values[(fraction * values.len() as f64 - 1e-9).ceil() as usize - 1] as f64;
                let error = (distribution.quantile(fraction).unwrap() - exact).abs();
                assert!(
                    error <= (exact / 100.0).max(0.5),
                    "{exact} is off by {error}"
                );
            }
        }
    }

    #[test]
    fn adding_and_storing_lose_nothing() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..100 {
            let a = values(&mut rng);
            let b = values(&mut rng);
            let mut sum: Histogram = a.iter().copied().collect();
            sum.add(&b.iter().copied().collect());
            assert_eq!(sum, a.into_iter().chain(b).collect());
            assert_eq!(
                sum,
                serde_json::from_str(&serde_json::to_string(&sum).unwrap()).unwrap()
            );
        }
    }

    #[test]
    fn a_bucket_counts_past_32_bits() {
        let mut all: Histogram = [40, 40, 40, 90].into_iter().collect();
        for _ in 0..33 {
            all.add(&all.clone());
        }
        let all: Histogram = serde_json::from_str(&serde_json::to_string(&all).unwrap()).unwrap();
        assert_eq!(all.count(), 4 << 33);
        assert_eq!(all.share_at(40), 0.75);
        assert_eq!(all.distribution(1.0).quantile(0.6).unwrap().round(), 40.0);
    }

    #[test]
    fn a_coarse_clock_still_gives_the_true_median() {
        let mut rng = fastrand::Rng::with_seed(3);
        let reading = |_| (rng.u64(0..10) + 44) / 10 * 10;
        let median = (0..100_000)
            .map(reading)
            .collect::<Histogram>()
            .distribution(10.0)
            .quantile(0.5)
            .unwrap();
        assert!((median - 44.0).abs() < 1.0, "{median}");
    }

    #[test]
    fn impossible_buckets_are_refused() {
        for buckets in ["[1]", "[3072,1]", "[5,1,0,1]", "[5,0]"] {
            let json = format!(r#"{{"sum":1,"max":1,"buckets":{buckets}}}"#);
            assert!(
                serde_json::from_str::<Histogram>(&json).is_err(),
                "{buckets}"
            );
        }
    }
}
