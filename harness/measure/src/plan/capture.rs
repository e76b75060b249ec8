//! Which frames of a capture are replayed where. Its traffic may change from one part to the next.

use super::RunWork;

/// A long capture is read from its start to reach a frame, so no stretch begins later than this.
const FURTHEST_START: u64 = 200_000;
const FEWEST_IN_SAMPLE: u64 = 2_000;
const MOST_IN_SAMPLE: u64 = 20_000;
/// Of paced traffic, in seconds.
const LONGEST_SAMPLE: f64 = 0.3;
const STRETCHES: u64 = 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Stretch {
    pub first: u64,
    pub frames: u64,
}

impl RunWork {
    /// Any frame before this may be the first that a set-up sends. It is 0 for other traffic.
    pub fn starts_before(&self) -> u64 {
        self.capture_frames.unwrap_or(0).min(FURTHEST_START)
    }

    /// The frames that every arm's audit gets: all of the capture, or stretches that are spread over
    /// it. Empty for other traffic.
    pub fn capture_sample(&self) -> Vec<Stretch> {
        let Some(all) = self.capture_frames else {
            return Vec::new();
        };
        let in_time = self
            .common
            .rate
            .map_or(u64::MAX, |rate| (rate * LONGEST_SAMPLE) as u64);
        let most = in_time.clamp(STRETCHES, MOST_IN_SAMPLE);
        if all <= most {
            let frames = all * (FEWEST_IN_SAMPLE.min(most) / all).max(1);
            return vec![Stretch { first: 0, frames }];
        }
        let stretch = |index| Stretch {
            first: index * self.starts_before() / STRETCHES,
            frames: most / STRETCHES,
        };
        (0..STRETCHES).map(stretch).collect()
    }
}
