//! Which frames of a capture are replayed for what purpose. Its traffic may change from one part to the
//! next.

use super::RunWork;

/// Seeking in a long capture reads it from the start, so no replay starts at a later frame than this.
const MAX_START: u64 = 200_000;
const MIN_SAMPLE_FRAMES: u64 = 2_000;
const MAX_SAMPLE_FRAMES: u64 = 20_000;
/// How long the sample of a paced capture may take, in seconds.
const MAX_SAMPLE_SECONDS: f64 = 0.3;
const RANGES: u64 = 10;

impl RunWork {
    /// Each set-up starts its replay at a random frame below this index. It is 0 for other traffic.
    pub fn starts_before(&self) -> u64 {
        self.capture_frames.unwrap_or(0).min(MAX_START)
    }

    /// The frames that every arm's audit gets, as ranges of a first frame and a count: the whole
    /// capture, or ranges that are spread over it. Empty for other traffic.
    pub fn capture_sample(&self) -> Vec<(u64, u64)> {
        let Some(all) = self.capture_frames else {
            return Vec::new();
        };
        let rate = self.common.rate;
        let in_time = rate.map_or(u64::MAX, |rate| (rate * MAX_SAMPLE_SECONDS) as u64);
        let max = in_time.clamp(RANGES, MAX_SAMPLE_FRAMES);
        if all <= max {
            let frames = all * (MIN_SAMPLE_FRAMES.min(max) / all).max(1);
            return vec![(0, frames)];
        }
        let range = |index| (index * self.starts_before() / RANGES, max / RANGES);
        (0..RANGES).map(range).collect()
    }
}
