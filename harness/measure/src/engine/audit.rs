//! The passes of `run` that time nothing, and show what the program and the kernel did.

use std::time::Duration;

use anyhow::Result;

use super::driver::Tools;
use crate::host::{Audited, Request, RunRequest};
use crate::plan::Schedule;
use hookbench_record::model::{TapPath, TapPathSeen};
use hookbench_record::{Calls, Coverage};

/// With fewer frames than this, an audit is taken again for twice as long.
const ENOUGH_FRAMES: u64 = 100;
/// Past TCP's first retransmission, which the arm before may have caused.
const LONGEST_AUDIT: Duration = Duration::from_millis(300);

/// Of the arm that is attached for an audit. `None` if no traffic reached it.
pub fn count_outcomes(tools: &mut Tools, schedule: &Schedule) -> Result<Option<Audited>> {
    let mut length = schedule.audit;
    loop {
        tools.hosts.local().tell(RunRequest::OpenAudit)?;
        tools.timer.sleep(length)?;
        let audited: Audited = tools.hosts.local().ask(RunRequest::CloseAudit)?;
        let offered = audited.outcome.offered;
        if offered >= ENOUGH_FRAMES || length >= LONGEST_AUDIT {
            return Ok((offered > 0).then_some(audited));
        }
        length *= 2;
    }
}

/// Of the program that is attached to count its blocks. `None` if no traffic reached it.
pub fn count_blocks(tools: &mut Tools, schedule: &Schedule) -> Result<Option<Coverage>> {
    tools.timer.sleep(schedule.pass)?;
    let coverage: Coverage = tools.hosts.local().ask(RunRequest::ReadCoverage)?;
    Ok((coverage.reached > 0).then_some(coverage))
}

/// Of the program that is attached to count its calls. `None` if no traffic reached it.
///
/// While it has found nothing, it gets all of the traffic's `distinct_packets`, within a limit.
pub fn count_calls(
    tools: &mut Tools,
    schedule: &Schedule,
    distinct_packets: u64,
) -> Result<Option<Calls>> {
    const LONGEST: Duration = Duration::from_secs(3);
    tools.hosts.local().tell(RunRequest::ClearCalls)?;
    let start = tools.timer.now();
    loop {
        tools.timer.sleep(schedule.pass)?;
        let calls: Calls = tools.hosts.local().ask(RunRequest::ReadCalls)?;
        let spent = tools.timer.since(start);
        let lacks_work = calls.found_nothing() || calls.found_no_route();
        let is_enough = if lacks_work && calls.runs < distinct_packets {
            spent >= LONGEST
        } else {
            calls.runs >= ENOUGH_FRAMES || spent >= LONGEST_AUDIT
        };
        if is_enough {
            tools.time_aside += spent;
            return Ok((calls.runs > 0).then_some(calls));
        }
    }
}

/// Each of the driver's paths calls an allocator that the other doesn't, and neither allocator
/// can be inlined. So sampled stacks show which path the frames take.
pub fn observe_tap_path(tools: &mut Tools, schedule: &Schedule) -> Result<TapPathSeen> {
    const TRIES: usize = 20;
    const WINDOWS_PER_TRY: u32 = 4;
    let request = Request::FindFunctions(schedule.pass * WINDOWS_PER_TRY);
    for _ in 0..TRIES {
        let seen: Vec<String> = match tools.hosts.local().ask(request.clone()) {
            Ok(functions) => functions,
            Err(error) => {
                tools.timer.check_for_signal()?;
                return Ok(TapPathSeen::NotObserved {
                    reason: format!("{error:#}"),
                });
            }
        };
        let took_fast = seen.iter().any(|name| name == "skb_page_frag_refill");
        let took_slow = seen.iter().any(|name| name == "sock_alloc_send_pskb");
        match (took_fast, took_slow) {
            (true, false) => return Ok(TapPathSeen::One(TapPath::Fast)),
            (false, true) => return Ok(TapPathSeen::One(TapPath::Slow)),
            (true, true) => return Ok(TapPathSeen::Both),
            (false, false) => {}
        }
    }
    Ok(TapPathSeen::NotObserved {
        reason: "no sample fell in either allocator".into(),
    })
}
