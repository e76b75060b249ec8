//! Changes between a set-up's two private links, of which one carries traffic at a time.

use std::mem::swap;

use anyhow::Result;

use super::private_link::private_testbed;
use super::{LinkState, RunSetUp};
use crate::host::LinkRole;
use crate::host::local::link::LinkEnds;

/// The link that isn't in use. Its flow is paused.
pub struct IdleLink {
    state: LinkState,
    ends: LinkEnds,
}

impl RunSetUp {
    /// Builds the second link when it is first asked for.
    pub(super) fn use_link(&mut self, role: LinkRole) -> Result<()> {
        if role == self.role {
            return Ok(());
        }
        if let Some(flow) = &mut self.state.flow {
            flow.pause()?;
        }
        self.attachments.undo_all()?;
        let idle = match &mut self.idle {
            Some(idle) => idle,
            none => none.insert(IdleLink {
                state: LinkState::default(),
                ends: LinkEnds::private(private_testbed(&self.work)?, self.link.cpus),
            }),
        };
        swap(&mut self.state, &mut idle.state);
        swap(&mut self.link, &mut idle.ends);
        self.role = role;
        self.probe.watch(self.state.scope)?;
        // What is left of the other flow's work would count as this one's cost.
        if let Some(paused) = &idle.state.flow {
            paused.await_rest();
        }
        self.state
            .flow
            .as_mut()
            .map_or(Ok(()), |flow| flow.resume())
    }

    /// Ends the flow on the TCX link, if there is one, and turns to the shared link. The TCX link keeps
    /// its devices from one set-up to the next, since removing its TCX links would wait for RCU.
    pub(super) fn end_flows(&mut self) -> Result<()> {
        if self.idle.is_some() {
            self.use_link(LinkRole::Tcx)?;
            self.detach()?;
            self.state.flow = None;
            self.use_link(LinkRole::Shared)?;
        }
        self.detach()?;
        self.state = LinkState::default();
        Ok(())
    }
}
