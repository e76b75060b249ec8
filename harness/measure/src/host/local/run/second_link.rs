//! Changes between a set-up's two private links, of which one carries traffic at a time.

use std::mem::{replace, swap};

use anyhow::Result;

use super::private_link::private_testbed;
use super::{LinkState, RunSetUp};
use crate::host::LinkRole;
use crate::host::local::link::LinkEnds;
use hookbench_record::model::PassKind;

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
        // An audited program would count a late retransmission in the next arm's audit.
        if self.pass() == Some(PassKind::Audit) {
            self.clear_tcx_links()?;
        }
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

    /// Leaves them without effect.
    pub(super) fn clear_tcx_links(&mut self) -> Result<()> {
        for link in self.state.tcx_links.iter().flatten() {
            link.update(self.programs.no_op()?)?;
        }
        Ok(())
    }

    /// Ends both flows, and leaves only the shared link.
    pub(super) fn end_flows(&mut self) -> Result<()> {
        self.detach()?;
        self.state = LinkState::default();
        if let Some(idle) = self.idle.take()
            && replace(&mut self.role, LinkRole::Shared) == LinkRole::Tcx
        {
            self.link = idle.ends;
        }
        Ok(())
    }
}
