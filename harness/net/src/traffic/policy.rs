//! How two ends that share a CPU take turns on it.
//!
//! Left to the scheduler, a receiver preempts the sender at points that change from one pass to the
//! next, and the whole cost changes with them.

use crate::sys::{self, Policy};
use hookbench_record::model::{Common, Side, Traffic, WakeUps};

/// `None` leaves that end to the scheduler.
pub fn of(common: &Common, side: Side) -> Option<Policy> {
    if common.traffic == Traffic::TcpStream {
        // Each end then runs until it blocks.
        return (common.uses_one_cpu && common.link.is_private()).then_some(Policy::Batch);
    }
    match (common.wake_ups, side) {
        (WakeUps::ForEachDatagram, Side::Receiver) if sys::is_allowed(Policy::RealTime) => {
            Some(Policy::RealTime)
        }
        // Once in a time slice is as much the same for every arm, and needs no privilege.
        (WakeUps::ForEachDatagram | WakeUps::Seldom, Side::Receiver) => Some(Policy::Batch),
        _ => None,
    }
}
