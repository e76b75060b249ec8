//! Puts a program at a device's tc ingress, ahead of all that is there.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use libbpf_sys as k;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::tc::{TcHandle, TcMessage};

use super::change::{Change, Direction};
use super::{Device, UndoStack};
use crate::sys::bpf::Program;

/// Among the cls_bpf filters of one priority, the newest runs first.
const PRIORITY: u16 = 1;

pub enum Placement {
    Filter,
    /// The program is attached while this is open or pinned.
    Link(OwnedFd),
}

impl Device {
    /// Takes the other of cls_bpf and TCX where the preferred one can't be first. A filter has
    /// the program's id for its handle.
    pub fn put_first(
        &self,
        program: &Program,
        prefers_tcx: bool,
        undo: &mut UndoStack,
    ) -> Result<Placement> {
        let link = || {
            let first = || program.link(self.ifindex, k::BPF_TCX_INGRESS, k::BPF_F_BEFORE);
            let link = self.netns.enter(first).context("attaching at TCX")?;
            Ok(Placement::Link(link))
        };
        // Every TCX program runs before every filter. A kernel that can't list them has no TCX.
        let tcx = self.tcx_programs(Direction::Ingress).ok();
        if tcx
            .as_ref()
            .is_some_and(|ids| prefers_tcx || !ids.is_empty())
        {
            return link();
        }
        self.ensure_clsact(undo)?;
        let handle = program.id;
        let filter = self.filter_with(Direction::Ingress, PRIORITY, program);
        let add = || {
            let filter = with_handle(filter, handle);
            self.netns.netlink.create(Message::NewTrafficFilter(filter))
        };
        match self.make(Change::FirstFilter { handle }, add, undo) {
            Ok(()) => Ok(Placement::Filter),
            Err(_) if tcx.is_some() => link(),
            Err(error) => Err(error.context(format!(
                "no filter can be first on {}, and this kernel has no TCX. That is so if another kind of \
                 filter has pref 1, if the filter block is shared, or without the cls_bpf module",
                self.name
            ))),
        }
    }

    /// Returns whether it was there.
    pub(super) fn remove_first_filter(&self, handle: u32) -> Result<bool> {
        let mut filters = self.filters(Direction::Ingress)?.into_iter();
        let is_there = filters.any(|filter| {
            filter.is_ours() && (filter.priority, filter.handle) == (PRIORITY, handle)
        });
        if is_there {
            let filter = with_handle(self.own_filter(Direction::Ingress, PRIORITY), handle);
            self.netns
                .netlink
                .change(Message::DelTrafficFilter(filter))?;
        }
        Ok(is_there)
    }

    /// The ids of all at its ingress, in the order in which they run.
    pub fn tc_programs(&self) -> Result<Vec<u32>> {
        let filters = self.filters(Direction::Ingress)?.into_iter();
        let tcx = self
            .tcx_programs(Direction::Ingress)
            .unwrap_or_default()
            .into_iter();
        Ok(tcx
            .chain(filters.filter_map(|filter| filter.program_id))
            .collect())
    }
}

fn with_handle(mut filter: TcMessage, handle: u32) -> TcMessage {
    filter.header.handle = TcHandle::from(handle);
    filter
}
