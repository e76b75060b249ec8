//! Keeps the flow of `run` on the same queues for all the arms of a round.
//!
//! A flow that has to be started again keeps its ports, which is enough for RSS. Where the queue follows
//! a hash that each socket draws, as on veth, the flow is started until it draws the right one.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::driver::{Pass, Tools};
use crate::host::RunRequest;
use crate::probe::queues::Queues;

const LOOK: Duration = Duration::from_millis(2);
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct QueuesOfRound {
    /// The round and the case.
    of: (Option<usize>, usize),
    queues: Queues,
}

impl QueuesOfRound {
    /// `restart` returns once the new flow is under way.
    pub fn return_to(
        &mut self,
        tools: &mut Tools,
        pass: Pass,
        restart: impl Fn(&mut Tools) -> Result<()>,
    ) -> Result<()> {
        let of = (pass.round, pass.trial.case);
        if pass.round.is_none() {
            return Ok(());
        } else if of != self.of {
            *self = Self {
                of,
                ..Self::default()
            };
        }
        let start = tools.timer.now();
        // After a restart, a flow that isn't seen may merely be slow to start.
        let mut must_be_seen = [false; 2];
        loop {
            let found = find(tools)?;
            let differs = |side: usize| {
                self.queues[side]
                    .zip(found[side])
                    .is_some_and(|(a, b)| a != b)
            };
            let has_moved = [0, 1].map(differs);
            if has_moved.contains(&true) {
                must_be_seen = found.map(|queue| queue.is_some());
                restart(tools)?;
            } else if (0..2).all(|side| found[side].is_some() || !must_be_seen[side]) {
                self.queues = [0, 1].map(|side| self.queues[side].or(found[side]));
                return Ok(());
            }
            ensure!(
                tools.timer.since(start) < PATIENCE,
                "under {}, the flow doesn't come back to the queue that it had under the other arms: \
                 give the device one queue, with `ethtool -L`",
                pass.trial.arm
            );
        }
    }
}

fn find(tools: &mut Tools) -> Result<Queues> {
    let mut all = Queues::default();
    for host in tools.hosts.all() {
        let own: Queues = host.ask(RunRequest::FindQueues(LOOK))?;
        all = [0, 1].map(|side| all[side].or(own[side]));
    }
    Ok(all)
}
