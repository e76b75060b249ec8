//! Follows a device's links into other network namespaces.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::{LinkAttribute, LinkMessage};
use rtnetlink::packet_route::nsid::{NsidAttribute, NsidMessage};

use super::device::attribute;
use super::{Device, Netns};
use hookbench_base::files::within;

impl Device {
    /// A veth's peer, or what a VLAN device or a macvlan sits on. `None` if that is out of reach, as
    /// the host's namespace is from inside a container.
    pub(super) fn linked(&self) -> Result<Option<Self>> {
        let ifindex = attribute!(self.link()?.attributes, LinkAttribute::Link(ifindex) => *ifindex);
        match (self.linked_netns()?, ifindex) {
            (Some(netns), Some(ifindex)) => Self::unless_gone(&netns, ifindex),
            _ => Ok(None),
        }
    }

    /// That of [`Self::linked`], or the one in which a tunnel sends.
    pub(super) fn linked_netns(&self) -> Result<Option<Arc<Netns>>> {
        let nsid = attribute!(self.link()?.attributes, LinkAttribute::LinkNetNsId(id) => *id);
        Ok(nsid.map_or(Some(self.netns.clone()), |id| self.netns.known_as(id)))
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        (self.netns.inode, self.ifindex) == (other.netns.inode, other.ifindex)
    }

    /// All such devices of its namespace, and of every other within reach.
    pub(super) fn anywhere(&self, is_wanted: impl Fn(&LinkMessage) -> bool) -> Result<Vec<Self>> {
        let is_another = |file: &File| inode(file) != Some(self.netns.inode.into());
        let others = namespaces().filter(is_another);
        let mut found = Vec::new();
        // One may go meanwhile.
        for netns in others
            .flat_map(|file| Netns::of_file(&file))
            .chain([self.netns.clone()])
        {
            for link in netns.links(None)?.iter().filter(|link| is_wanted(link)) {
                found.extend(Self::unless_gone(&netns, link.header.index)?);
            }
        }
        Ok(found)
    }
}

impl Netns {
    /// Its own, or those of the namespace that has this id here. That one needn't be within reach.
    pub(super) fn links(&self, nsid: Option<i32>) -> Result<Vec<LinkMessage>> {
        let mut request = LinkMessage::default();
        let target = nsid.map(LinkAttribute::IfNetnsId);
        request.attributes.extend(target);
        let answers = self.netlink.dump(Message::GetLink(request))?.into_iter();
        let links = answers.filter_map(|answer| match answer {
            Message::NewLink(link) => Some(link),
            _ => None,
        });
        Ok(links.collect())
    }

    fn known_as(&self, id: i32) -> Option<Arc<Self>> {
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

/// Each that has a name or a thread, once.
fn namespaces() -> impl Iterator<Item = File> {
    let threads = within("/proc".as_ref()).flat_map(|process| within(&process.join("task")));
    let paths = within("/run/netns".as_ref()).chain(threads.map(|thread| thread.join("ns/net")));
    paths.flat_map(File::open).unique_by(inode)
}

fn inode(file: &File) -> Option<u64> {
    file.metadata().map(|about| about.ino()).ok()
}
