//! Keeps the flow of `run` on the same queues for all the arms of a round.
//!
//! A restarted flow keeps its ports, which is enough for RSS. Where the queue follows each socket's random
//! `sk_txhash`, as on veth or without XPS, the flow is restarted until it gets the right queue. Where an arm
//! changes how RSS maps the ports, as native XDP does on virtio-net, each restart also takes new ports.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::RunDriver;
use crate::engine::driver::{JobEnv, Turn};
use crate::host::RunRequest;
use crate::probe::queues::{Queues, RECEIVE_QUEUES};

const TRACE_TIME: Duration = Duration::from_millis(2);
const TIMEOUT: Duration = Duration::from_secs(30);
const UNKNOWN: Queues = [None; 4];

impl RunDriver<'_> {
    pub(super) fn has_one_flow_and_several_queues(&self) -> bool {
        self.work.is_one_flow() && self.parts.iter().any(|part| part.has_several_queues)
    }

    /// Restarts the flow until it is on the round's queues. Returns whether it had left them.
    pub(super) fn return_to_queues(&mut self, env: &mut JobEnv, turn: Turn) -> Result<bool> {
        let can_move = self.has_one_flow_and_several_queues();
        let Some(attached) = self.attached.filter(|_| can_move) else {
            return Ok(false);
        };
        let now = (turn.round, turn.case);
        let is_new_round = std::mem::replace(&mut self.queues.round_and_case, now) != now;
        if turn.round.is_none() || !self.queues.may_have_moved {
            return Ok(false);
        }
        let wanted = if is_new_round {
            UNKNOWN
        } else {
            self.queues.wanted
        };
        let start = env.timer.now();
        // After a restart, a flow that isn't seen may merely be slow to start.
        let mut must_be_seen = UNKNOWN;
        let mut new_ports = false;
        loop {
            let by_host = env.hosts.ask_all(RunRequest::FindQueues(TRACE_TIME))?;
            let found = by_host.into_iter().fold(UNKNOWN, either);
            let has_moved = |at: usize| wanted[at].zip(found[at]).is_some_and(|(a, b)| a != b);
            if (0..found.len()).any(has_moved) {
                new_ports |= must_be_seen != UNKNOWN && RECEIVE_QUEUES.into_iter().any(has_moved);
                must_be_seen = found;
                // The arm stays attached, so that the link isn't reset again.
                self.start_flow(env, turn.case, turn.schedule, new_ports)?;
                self.attach(env, attached)?;
                self.await_traffic(env, turn.case)?;
            } else if either(found, must_be_seen) == found {
                self.queues.wanted = either(wanted, found);
                self.queues.may_have_moved = false;
                return Ok(must_be_seen != UNKNOWN);
            }
            ensure!(
                env.timer.since(start) < TIMEOUT,
                "under {}, the flow doesn't come back to the queue that it had under the other arms: \
                 give the device one queue, with `ethtool -L`",
                turn.config.arm
            );
        }
    }
}

fn either(first: Queues, second: Queues) -> Queues {
    std::array::from_fn(|index| first[index].or(second[index]))
}
