//! One network device, in any namespace: finding it, and reading and setting its link attributes.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{InfoData, InfoKind, LinkInfo};
use netlink_packet_route::link::{LinkAttribute, LinkExtentMask, LinkFlags, LinkMessage};

use super::Netns;
use super::journal::Journal;
use super::netlink::{Netlink, attribute, link_message};
use crate::sys::{self, ethtool::Ethtool};
use hookbench_base::files;

#[derive(Clone)]
pub struct Device {
    pub netns: Arc<Netns>,
    pub name: String,
    pub ifindex: u32,
    /// Set once an existing device has been claimed. Devices that we create need none.
    pub(super) journal: Option<Arc<Journal>>,
    /// For the far port of a loopback cable: the namespace of its macvlan.
    pub(super) sockets_in: Option<Arc<Netns>>,
    /// For a veth that we created: its other end.
    pub(super) peer: Option<Box<Device>>,
}

impl Device {
    pub fn find(netns: &Arc<Netns>, name: &str) -> Result<Self> {
        let is_valid = (1..libc::IFNAMSIZ).contains(&name.len());
        ensure!(is_valid, "there is no device named {name}");
        let request = link_message(0, [LinkAttribute::IfName(name.into())]);
        Self::query(netns, request).with_context(|| format!("finding the device {name}"))
    }

    /// `None` if no device has that ifindex any more.
    pub fn unless_gone(netns: &Arc<Netns>, ifindex: u32) -> Result<Option<Self>> {
        match Self::query(netns, link_message(ifindex, [])) {
            Err(error) if sys::errno(&error) == Some(libc::ENODEV) => Ok(None),
            device => device.map(Some),
        }
    }

    fn query(netns: &Arc<Netns>, request: LinkMessage) -> Result<Self> {
        let link = get_link(netns, request)?;
        let name = attribute!(link.attributes, LinkAttribute::IfName(name) => name.clone());
        Ok(Self {
            netns: netns.clone(),
            name: name.unwrap_or_default(),
            ifindex: link.header.index,
            journal: None,
            sockets_in: None,
            peer: None,
        })
    }

    /// The namespace of the sockets whose traffic goes through this device.
    pub fn socket_netns(&self) -> &Netns {
        self.sockets_in.as_ref().unwrap_or(&self.netns)
    }

    pub(super) fn netlink(&self) -> &Netlink {
        &self.netns.netlink
    }

    pub fn ethtool(&self) -> Ethtool<'_> {
        Ethtool {
            socket: self.netns.any_socket(),
            device: &self.name,
        }
    }

    /// `None` for the loopback device, which reports no driver.
    pub fn driver(&self) -> Option<String> {
        self.ethtool().driver().ok()
    }

    pub(super) fn link(&self) -> Result<LinkMessage> {
        get_link(&self.netns, link_message(self.ifindex, []))
            .with_context(|| format!("reading the device {}", self.name))
    }

    pub fn mtu(&self) -> Result<u32> {
        attribute!(self.link()?.attributes, LinkAttribute::Mtu(mtu) => *mtu)
            .context("the device has no MTU")
    }

    /// `None` if it has no Ethernet address.
    pub fn mac(&self) -> Result<Option<[u8; 6]>> {
        let link = self.link()?;
        let address = attribute!(link.attributes, LinkAttribute::Address(bytes) => &bytes[..]);
        Ok(address.and_then(|bytes| bytes.try_into().ok()))
    }

    pub(super) fn set_mac(&self, mac: [u8; 6]) -> Result<()> {
        self.set(LinkAttribute::Address(mac.into()))
    }

    pub(super) fn set_mtu(&self, mtu: u32) -> Result<()> {
        let attributes = self.link()?.attributes;
        let min = attribute!(attributes, LinkAttribute::MinMtu(mtu) => *mtu).unwrap_or(0);
        // A device with no limit reports 0.
        let max = attribute!(attributes, LinkAttribute::MaxMtu(mtu @ 1..) => *mtu);
        let max = max.unwrap_or(u32::MAX);
        ensure!(
            (min..=max).contains(&mtu),
            "an MTU of {mtu} is impossible: {} takes {min} to {max}",
            self.name
        );
        self.set(LinkAttribute::Mtu(mtu))
    }

    pub(super) fn set(&self, attribute: LinkAttribute) -> Result<()> {
        self.set_link(link_message(self.ifindex, [attribute]))
    }

    pub(super) fn set_flag(&self, flag: LinkFlags, is_on: bool) -> Result<()> {
        let mut message = link_message(self.ifindex, []);
        message.header.change_mask = flag;
        message.header.flags.set(flag, is_on);
        self.set_link(message)
    }

    fn set_link(&self, message: LinkMessage) -> Result<()> {
        let set = self.netlink().change(Message::SetLink(message));
        set.with_context(|| format!("setting up {}", self.name))
    }

    /// The inode of its sysfs directory, which survives a rename or a move to another namespace,
    /// and is never reused.
    pub fn identity(&self) -> Result<u64> {
        let folder = self.sysfs_file("");
        let folder = folder.with_context(|| format!("sysfs doesn't show {}", self.name))?;
        Ok(folder.metadata()?.ino())
    }

    /// A path in the device's sysfs directory, if it exists.
    pub(super) fn sysfs_file(&self, name: &str) -> Option<PathBuf> {
        let folder = self.netns.sysfs()?.join("class/net").join(&self.name);
        Some(folder.join(name)).filter(|path| path.exists())
    }

    /// The entries of a subdirectory there.
    pub(super) fn sysfs_names(&self, folder: &str) -> Vec<String> {
        let folder = self.sysfs_file(folder);
        let paths = folder.iter().flat_map(|folder| files::dir_entries(folder));
        paths.map(|path| files::name_of(&path)).collect()
    }
}

impl Netns {
    /// `ip link add`: `link` has the name and the generic attributes, and `data` those of its kind.
    pub(super) fn add_link(
        &self,
        mut link: LinkMessage,
        kind: InfoKind,
        data: InfoData,
    ) -> Result<()> {
        let info = vec![LinkInfo::Kind(kind), LinkInfo::Data(data)];
        link.attributes.push(LinkAttribute::LinkInfo(info));
        self.netlink.create(Message::NewLink(link))
    }
}

fn get_link(netns: &Netns, mut request: LinkMessage) -> Result<LinkMessage> {
    // Otherwise the kernel sums each of IPv6's counters over all possible CPUs.
    let skip_stats = LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]);
    request.attributes.push(skip_stats);
    match netns.netlink.get(Message::GetLink(request))? {
        Some(Message::NewLink(link)) => Ok(link),
        _ => bail!("rtnetlink returned no link"),
    }
}
