//! How a pass is divided into turns and windows when the SMT probe is read, and how much quiet time a
//! default run waits for.

use std::time::Duration;

use super::Workload;
use hookbench_record::model::PassKind;

/// A sibling thread's load changes within milliseconds, and the probe is read only at a window's ends.
pub(super) const SHORT_WINDOW: Duration = Duration::from_millis(2);
/// For a pass whose figure the start and the end of each window would disturb.
pub(super) const LONG_WINDOW: Duration = Duration::from_millis(12);
/// Before a long window opens, this lets the packets through that the probe has held up.
const PAUSE_AFTER_PROBE: Duration = Duration::from_micros(200);
const WINDOWS_PER_TURN: u32 = 3;

/// A default run waits until each arm's quiet marked windows add up to this.
const QUIET_MARKED_TIME: Duration = Duration::from_millis(40);
/// The table of the linearization cost has the sender's p99, which needs 2,000 ACKs.
const QUIET_TIME_FOR_SENDERS_TAIL: Duration = Duration::from_millis(350);
/// The whole cost varies more from window to window than a median does.
const QUIET_UNMARKED_TIME: Duration = Duration::from_millis(100);
/// The quiet windows must come from this many set-ups, since each set-up has its own bias.
pub(super) const QUIET_SET_UPS: usize = 8;

/// What a job's arms and set-up imply for its windows.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct WindowConstraints {
    pub has_arm_slow_to_detach: bool,
    /// Whether opening and closing windows would show in what the unmarked passes measure.
    pub windows_disturb_unmarked_passes: bool,
    /// Whether the command's only result is one table of the linearization cost.
    pub asks_only_for_the_copy: bool,
}

/// How one kind of pass is divided.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct WindowLayout {
    pub window: Duration,
    /// The time between a reading of the probe and the next window.
    pub pause: Duration,
    /// After this long, another arm has a turn. `None` if the pass is one turn.
    pub turn: Option<Duration>,
    /// A CPU that idles between packets may scale its frequency with the load, so that can't show
    /// throttling.
    pub is_paced: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Windowing {
    short: WindowLayout,
    constraints: WindowConstraints,
}

impl Windowing {
    /// `min_window` is the minimum length of a window of paced traffic, or zero for unpaced traffic.
    pub fn new(work: &Workload, min_window: Duration, constraints: WindowConstraints) -> Self {
        let window = SHORT_WINDOW.max(min_window);
        // A program with many map entries needs time to get them back into the caches. Each turn of
        // `tx` opens new sockets.
        let can_take_short_turns = matches!(work, Workload::Run(run)
            if run.cycle() <= 1 && !run.common.traffic.is_capture());
        Self {
            short: WindowLayout {
                window,
                pause: Duration::ZERO,
                turn: can_take_short_turns.then(|| window * WINDOWS_PER_TURN),
                is_paced: !min_window.is_zero(),
            },
            constraints,
        }
    }

    pub fn layout(&self, kind: PassKind) -> WindowLayout {
        let is_disturbed = self.constraints.windows_disturb_unmarked_passes;
        match kind {
            PassKind::Marked => self.short,
            PassKind::Unmarked | PassKind::Profiled if !is_disturbed => self.short,
            _ => WindowLayout {
                window: LONG_WINDOW,
                pause: PAUSE_AFTER_PROBE,
                turn: None,
                is_paced: self.short.is_paced || kind == PassKind::Latency,
            },
        }
    }

    /// `None` for a latency pass, whose two CPUs may be one core's threads and then are never quiet.
    /// A profiled pass goes with the unmarked one, and needs no wait of its own.
    pub fn quiet_time_wanted(&self, kind: PassKind) -> Option<Duration> {
        let needs_tail = self.constraints.asks_only_for_the_copy;
        match kind {
            PassKind::Marked if needs_tail => Some(QUIET_TIME_FOR_SENDERS_TAIL),
            PassKind::Marked => Some(QUIET_MARKED_TIME),
            PassKind::Unmarked => Some(QUIET_UNMARKED_TIME),
            _ => None,
        }
    }
}
