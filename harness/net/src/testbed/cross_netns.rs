//! Follows a device's links into other network namespaces.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::LinkMessage;
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};

use super::netlink::{iflink, link_nsid};
use super::{Device, Netns};
use hookbench_base::files::dir_entries;

impl Device {
    /// A veth's peer, or the lower device of a VLAN or macvlan. `None` if its namespace is
    /// inaccessible, as the host's is from inside a container.
    pub(super) fn linked(&self) -> Result<Option<Self>> {
        match (self.linked_netns()?, iflink(&self.link()?)) {
            (Some(netns), Some(ifindex)) => Self::unless_gone(&netns, ifindex),
            _ => Ok(None),
        }
    }

    /// The namespace of [`Self::linked`], or the one in which a tunnel transmits.
    pub(super) fn linked_netns(&self) -> Result<Option<Arc<Netns>>> {
        let nsid = link_nsid(&self.link()?);
        Ok(nsid.map_or(Some(self.netns.clone()), |id| self.netns.by_nsid(id)))
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        (self.netns.inode, self.ifindex) == (other.netns.inode, other.ifindex)
    }

    /// The matching devices of this device's namespace, and of every other that is accessible.
    pub(super) fn find_in_all_netns(
        &self,
        is_wanted: impl Fn(&LinkMessage) -> bool,
    ) -> Result<Vec<Self>> {
        let is_another = |file: &File| inode(file) != Some(self.netns.inode.into());
        let others = namespaces().filter(is_another);
        // A namespace may disappear meanwhile.
        let others = others.flat_map(|file| Netns::of_file(&file));
        let mut found = Vec::new();
        for netns in others.chain([self.netns.clone()]) {
            for link in netns.netlink.links(None)?.into_iter().filter(&is_wanted) {
                found.extend(Self::unless_gone(&netns, link.header.index)?);
            }
        }
        Ok(found)
    }
}

impl Netns {
    fn by_nsid(&self, id: i32) -> Option<Arc<Self>> {
        let has_id = |file: &File| {
            let mut request = NsidMessage::default();
            let fd = file.as_raw_fd() as u32;
            request.attributes.push(NsidAttribute::Fd(fd));
            matches!(self.netlink.get(Message::GetNsId(request)),
                Ok(Some(Message::NewNsId(found))) if found.attributes.contains(&NsidAttribute::Id(id)))
        };
        Self::of_file(&namespaces().find(has_id)?).ok()
    }
}

/// Every namespace that is named in /run/netns or has a thread, without duplicates.
fn namespaces() -> impl Iterator<Item = File> {
    let threads =
        dir_entries("/proc".as_ref()).flat_map(|process| dir_entries(&process.join("task")));
    let paths =
        dir_entries("/run/netns".as_ref()).chain(threads.map(|thread| thread.join("ns/net")));
    paths.flat_map(File::open).unique_by(inode)
}

fn inode(file: &File) -> Option<u64> {
    file.metadata().map(|about| about.ino()).ok()
}
