//! How a pass is divided into turns and windows.

use std::time::Duration;

use hookbench_record::model::PassKind;

/// A sibling thread's load changes within milliseconds, and the probe is read only at a window's ends.
pub(super) const SHORT_WINDOW: Duration = Duration::from_millis(3);
/// For a pass whose figure the start and the end of each window would disturb.
pub(super) const LONG_WINDOW: Duration = Duration::from_millis(12);
/// Before a long window opens, this lets the packets through that the probe has held up.
const PAUSE_AFTER_PROBE: Duration = Duration::from_micros(200);
/// With more, a busy sibling thread comes and goes between two arms' turns. With fewer, changing arms
/// takes too much of the time.
const WINDOWS_PER_TURN: u32 = 3;

/// How one kind of pass is divided where the SMT probe is read.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct WindowLayout {
    pub window: Duration,
    /// The time between a reading of the probe and the next window.
    pub pause: Duration,
    /// A CPU that idles between packets may scale its frequency with the load, so that can't show
    /// throttling.
    pub is_paced: bool,
    /// KVM counts the waking of an idle CPU as steal time, which then follows the traffic itself.
    pub may_idle: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Windowing {
    /// The minimum length of a window of paced traffic, or zero for unpaced traffic.
    pub min_window: Duration,
    pub has_short_turns: bool,
    /// Whether the receiver has a CPU of its own, and waits there.
    pub has_remote_receiver: bool,
    /// Whether opening and closing windows would show in what the unmarked passes measure.
    pub disturbs_unmarked_passes: bool,
    pub reads_smt_probe: bool,
}

impl Windowing {
    fn short_window(&self, kind: PassKind) -> Option<Duration> {
        let is_short = match kind {
            PassKind::Marked => true,
            PassKind::Unmarked | PassKind::Profiled => !self.disturbs_unmarked_passes,
            _ => false,
        };
        is_short.then(|| SHORT_WINDOW.max(self.min_window))
    }

    /// After this long, another arm has a turn. `None` if the pass is one turn.
    pub fn turn(&self, kind: PassKind) -> Option<Duration> {
        let window = self.short_window(kind).filter(|_| self.has_short_turns)?;
        Some(window * WINDOWS_PER_TURN)
    }

    /// `None` if a turn is one window.
    pub fn layout(&self, kind: PassKind) -> Option<WindowLayout> {
        let (window, pause) = match self.short_window(kind) {
            Some(window) => (window, Duration::ZERO),
            None => (LONG_WINDOW, PAUSE_AFTER_PROBE),
        };
        let is_paced = !self.min_window.is_zero() || kind == PassKind::Latency;
        self.reads_smt_probe.then_some(WindowLayout {
            window,
            pause,
            is_paced,
            may_idle: is_paced || self.has_remote_receiver,
        })
    }
}
