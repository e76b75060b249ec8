//! How a pass is cut into turns and windows where the gauge is read, and how many quiet windows a
//! default run waits for.

use std::time::Duration;

use super::Work;
use hookbench_record::model::{PassKind, Traffic};

/// A sibling comes and goes within milliseconds, and the gauge is read only at a window's ends.
pub(super) const SHORT_WINDOW: Duration = Duration::from_millis(2);
/// For a pass whose figure the start and the end of each window would disturb.
pub(super) const LONG_WINDOW: Duration = Duration::from_millis(12);
/// For the packets that the gauge has held up to get through, before a long window opens.
const PAUSE_AFTER_GAUGE: Duration = Duration::from_micros(200);
const WINDOWS_PER_TURN: u32 = 3;

/// A default run waits for quiet windows of this length in all, from each arm's passes.
const QUIET_MARKED_TIME: Duration = Duration::from_millis(40);
/// The table of the copy's cost has the sender's p99, which needs 2,000 ACKs.
const QUIET_TIME_FOR_SENDERS_TAIL: Duration = Duration::from_millis(350);
/// The whole cost varies more from window to window than a median does.
const QUIET_UNMARKED_TIME: Duration = Duration::from_millis(100);
/// They must come from this many set-ups, as each has luck of its own.
pub(super) const QUIET_SET_UPS: usize = 8;

/// What a job's arms and set-up mean for its windows.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Circumstances {
    pub has_arm_slow_to_leave: bool,
    /// Whether opening and closing windows would show in what the unmarked passes measure.
    pub unmarked_passes_feel_windows: bool,
    /// Whether the whole command is there for one table of the copy's cost.
    pub asks_only_for_the_copy: bool,
}

/// How one kind of pass is cut up.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cut {
    pub window: Duration,
    /// Between a reading of the gauge and the next window.
    pub pause: Duration,
    /// After this long, another arm has a turn. `None` if the pass is one turn.
    pub turn: Option<Duration>,
    /// A CPU that idles between packets may follow its load, so its frequency says nothing of the host.
    pub is_paced: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Gauged {
    short: Cut,
    circumstances: Circumstances,
}

impl Gauged {
    /// `shortest` is the least that a window of paced traffic may last, or zero without a pace.
    pub fn new(work: &Work, shortest: Duration, circumstances: Circumstances) -> Self {
        let window = SHORT_WINDOW.max(shortest);
        // A program with many entries needs time to get them back into the caches. Each turn of
        // `tx` opens sockets of its own.
        let can_take_short_turns = matches!(work, Work::Run(run)
            if run.cycle() <= 1 && !matches!(run.common.traffic, Traffic::Pcap(_)));
        Self {
            short: Cut {
                window,
                pause: Duration::ZERO,
                turn: can_take_short_turns.then(|| window * WINDOWS_PER_TURN),
                is_paced: !shortest.is_zero(),
            },
            circumstances,
        }
    }

    pub fn cut(&self, kind: PassKind) -> Cut {
        match kind {
            PassKind::Marked => self.short,
            PassKind::Unmarked | PassKind::Profiled
                if !self.circumstances.unmarked_passes_feel_windows =>
            {
                self.short
            }
            _ => Cut {
                window: LONG_WINDOW,
                pause: PAUSE_AFTER_GAUGE,
                turn: None,
                is_paced: self.short.is_paced || kind == PassKind::Latency,
            },
        }
    }

    /// `None` for a latency pass, whose two CPUs may be one core's threads and then are never quiet.
    /// A profiled pass goes with the unmarked one, and needs no wait of its own.
    pub fn quiet_time_wanted(&self, kind: PassKind) -> Option<Duration> {
        match kind {
            PassKind::Marked if self.circumstances.asks_only_for_the_copy => {
                Some(QUIET_TIME_FOR_SENDERS_TAIL)
            }
            PassKind::Marked => Some(QUIET_MARKED_TIME),
            PassKind::Unmarked => Some(QUIET_UNMARKED_TIME),
            _ => None,
        }
    }
}
