//! The schedule of a run with `--fail-above`, which is a group-sequential test.

use std::time::Duration;

use hookbench_net::program::export;
use hookbench_record::model::{Family, Hook};
use hookbench_rewrite::Selection;

/// The times of the test's looks (interim analyses), in seconds for each case. The first is late enough
/// to catch a program that is slow only at times. Each further look widens every interval, so there are
/// few, and they get further apart as the intervals shrink more slowly.
pub const LOOKS: [f64; 4] = [5.0, 13.0, 28.0, 60.0];
/// The longest that the test takes for each case.
pub const MAX_GATE_DURATION: Duration = Duration::from_secs(LOOKS[LOOKS.len() - 1] as u64);
/// A guest that only times packets runs about this many times slower than an instruction a nanosecond.
pub(super) const EMULATION_SLOWDOWN: u32 = 5;
/// An audit of this length has enough frames to show a change in what becomes of one in a thousand.
pub(super) const MIN_AUDIT: Duration = Duration::from_millis(100);
/// A set-up biases the ratio of two versions by about 2%, and only more set-ups average that out. In a
/// block of about this length, interrupts add as much noise to a mean.
const MIN_BLOCK: Duration = Duration::from_millis(300);
/// A block lasts at least this many times its set-up, so that half of the time is left for measuring.
const BLOCK_OVER_SET_UP: u32 = 2;

/// `set_up` is the time from the block's beginning to the end of its first round.
pub(super) fn block_length(set_up: Duration) -> Duration {
    MIN_BLOCK.max(set_up * BLOCK_OVER_SET_UP)
}

/// The one hook at which to time these versions, if the other could show nothing more. A second hook
/// would more than double the time to an answer, as it halves the packets and doubles the figures.
pub(super) fn sufficient_hook(programs: &[Selection], baseline: &Selection) -> Option<Hook> {
    let family = baseline.written_for;
    if programs.iter().any(|program| program.written_for != family) {
        return None;
    }
    if family == Family::Tc {
        return Some(Hook::ClsBpf);
    }
    let older = export::by_default(baseline)?;
    let is_alike = |program| {
        export::by_default(program)
            .is_some_and(|own| own.survey.has_same_overhead_as(&older.survey))
    };
    programs.iter().all(is_alike).then_some(Hook::Xdpgeneric)
}
