//! The scheduling policy of two ends that share a CPU.
//!
//! Left to the scheduler, a receiver preempts the sender at points that change from one pass to the
//! next, and the whole cost changes with them.

use crate::sys::{self, Policy};
use hookbench_record::model::{JobSettings, Side, WakeUps};

/// `None` leaves that end to the scheduler.
pub fn of(common: &JobSettings, side: Side) -> Option<Policy> {
    if common.traffic.is_tcp_stream() {
        // Each end then runs until it blocks.
        return (common.uses_one_cpu && common.link.is_private()).then_some(Policy::Batch);
    }
    match (common.wake_ups, side) {
        (WakeUps::ForEachDatagram, Side::Receiver) if sys::is_allowed(Policy::RealTime) => {
            Some(Policy::RealTime)
        }
        // One wake-up per time slice is just as equal for every arm, and needs no privilege.
        (WakeUps::ForEachDatagram | WakeUps::Seldom, Side::Receiver) => Some(Policy::Batch),
        _ => None,
    }
}
