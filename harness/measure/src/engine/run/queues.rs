//! Keeps the flow of `run` on the same queues for all the arms of a round.
//!
//! A flow that has to be started again keeps its ports, which is enough for RSS. Where the queue follows
//! a hash that each socket draws, as on veth or without XPS, the flow is started until it draws the right one.
//! Where an arm changes what RSS makes of the ports, as native XDP does on virtio-net, it draws new ports too.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::engine::driver::{Pass, Tools};
use crate::host::RunRequest;
use crate::probe::queues::{Queues, RECEIVE_QUEUES};

const LOOK: Duration = Duration::from_millis(2);
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum PortChoice {
    /// Those of the set-up's first flow.
    Kept,
    New,
}

#[derive(Default)]
pub struct QueuesOfRound {
    /// The round and the case.
    of: Cell<(Option<usize>, usize)>,
    queues: Cell<Queues>,
    may_have_moved: Cell<bool>,
}

impl QueuesOfRound {
    /// Each look waits for RCU, so there is one only after something that can move a flow.
    pub fn invalidate(&self) {
        self.may_have_moved.set(true);
    }

    /// `restart` returns once the new flow is under way. Returns whether that was called.
    pub fn return_to(
        &self,
        tools: &mut Tools,
        pass: Pass,
        restart: impl Fn(&mut Tools, PortChoice) -> Result<()>,
    ) -> Result<bool> {
        let of = (pass.round, pass.trial.case);
        let is_new_round = self.of.replace(of) != of;
        if pass.round.is_none() || !self.may_have_moved.get() {
            return Ok(false);
        }
        let wanted = if is_new_round {
            Queues::default()
        } else {
            self.queues.get()
        };
        let start = tools.timer.now();
        // After a restart, a flow that isn't seen may merely be slow to start.
        let mut must_be_seen = Queues::default();
        let mut ports = PortChoice::Kept;
        loop {
            let found = find(tools)?;
            let has_moved =
                |place: usize| wanted[place].zip(found[place]).is_some_and(|(a, b)| a != b);
            if (0..found.len()).any(has_moved) {
                if must_be_seen != Queues::default() && RECEIVE_QUEUES.into_iter().any(has_moved) {
                    ports = PortChoice::New;
                }
                must_be_seen = found;
                restart(tools, ports)?;
            } else if either(found, must_be_seen) == found {
                self.queues.set(either(wanted, found));
                self.may_have_moved.set(false);
                return Ok(must_be_seen != Queues::default());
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
        all = either(all, host.ask(RunRequest::FindQueues(LOOK))?);
    }
    Ok(all)
}

fn either(first: Queues, second: Queues) -> Queues {
    std::array::from_fn(|place| first[place].or(second[place]))
}
