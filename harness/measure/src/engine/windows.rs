//! Windows of `run` that span the hosts.

use std::time::Duration;

use anyhow::Result;

use super::driver::Tools;
use super::pass::STALL;
use crate::host::{RunRequest, Window};

/// The windows in which we look whether traffic arrives.
pub const GLANCE: Duration = Duration::from_millis(5);

/// What all the hosts saw during `length`.
pub fn take_window(tools: &mut Tools, length: Duration) -> Result<Window> {
    tools.hosts.tell_all(RunRequest::OpenWindow)?;
    tools.timer.sleep(length)?;
    close_window(tools)
}

/// The same with the profiler running.
pub fn take_sampled_window(tools: &mut Tools, length: Duration) -> Result<Window> {
    tools.hosts.tell_all(RunRequest::OpenWindow)?;
    let sampled = tools.sample(length)?;
    let mut window = close_window(tools)?;
    window.round.sampled = Some(sampled.into());
    Ok(window)
}

fn close_window(tools: &mut Tools) -> Result<Window> {
    let mut all = Window::default();
    for host in tools.hosts.all() {
        let own: Window = host.ask(RunRequest::CloseWindow)?;
        all.round.fill_from(own.round);
        all.has_lost_carrier |= own.has_lost_carrier;
        all.replies_arrived = all.replies_arrived.or(own.replies_arrived);
    }
    Ok(all)
}

/// Lets this many packets through the attached program, so that its tables hold what they would
/// in service. If the traffic stalls, the pass will find that.
pub fn show_every_flow(tools: &mut Tools, packets: u64) -> Result<()> {
    let mut arrived = 0;
    let mut last_arrival = tools.timer.now();
    while arrived < packets && tools.timer.since(last_arrival) < STALL {
        let more = take_window(tools, GLANCE)?.round.packets();
        if more > 0 {
            arrived += more;
            last_arrival = tools.timer.now();
        }
    }
    Ok(())
}
