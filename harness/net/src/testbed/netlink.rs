//! An rtnetlink socket, which stays in the namespace in which it was opened.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_core::{
    NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::AddressMessage;
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage};
use netlink_packet_route::route::RouteMessage;
use nix::sys::socket::{self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockType};

/// Twice the most that `netlink_dump` batches into one datagram.
const BUFFER_BYTES: usize = 1 << 16;
/// A dump is repeated if a concurrent change may have made it miss an entry.
const MAX_DUMP_ATTEMPTS: usize = 100;

/// The first attribute of a message that matches a pattern.
macro_rules! attribute {
    ($attributes:expr, $pattern:pat => $value:expr) => {
        $attributes.iter().find_map(|attribute| match attribute {
            $pattern => Some($value),
            _ => None,
        })
    };
}
pub(super) use attribute;

pub struct Netlink {
    /// Non-blocking, as there is never anything to wait for: the kernel queues its reply during
    /// `send`, and each further part of a dump during the previous `recvfrom`.
    socket: OwnedFd,
    /// The last sequence number and the receive buffer. Locked until a reply is complete.
    state: Mutex<(u32, Vec<u8>)>,
}

#[derive(Default)]
struct Response {
    messages: Vec<Message>,
    /// Whether any had `NLM_F_DUMP_INTR`.
    is_interrupted: bool,
}

impl Netlink {
    pub fn open() -> Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let protocol = socket::SockProtocol::NetlinkRoute;
        let socket = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol);
        Ok(Self {
            socket: socket.context("opening rtnetlink")?,
            state: Mutex::new((0, vec![0; BUFFER_BYTES])),
        })
    }

    /// Fails if the object exists already.
    pub fn create(&self, message: Message) -> Result<()> {
        self.request(message, NLM_F_CREATE | NLM_F_EXCL).map(drop)
    }

    pub fn create_or_replace(&self, message: Message) -> Result<()> {
        let flags = NLM_F_CREATE | NLM_F_REPLACE;
        self.request(message, flags).map(drop)
    }

    pub fn change(&self, message: Message) -> Result<()> {
        self.request(message, 0).map(drop)
    }

    pub fn get(&self, message: Message) -> Result<Option<Message>> {
        Ok(self.request(message, 0)?.messages.pop())
    }

    pub fn dump(&self, message: Message) -> Result<Vec<Message>> {
        for _ in 0..MAX_DUMP_ATTEMPTS {
            let replies = self.request(message.clone(), NLM_F_DUMP)?;
            if !replies.is_interrupted {
                return Ok(replies.messages);
            }
        }
        bail!("the kernel's devices or routes kept changing while they were listed")
    }

    /// With `nsid`, the links of the namespace that has that id here, even one that we can't enter.
    pub fn links(&self, nsid: Option<i32>) -> Result<Vec<LinkMessage>> {
        let request = link_message(0, nsid.map(LinkAttribute::IfNetnsId));
        let replies = self.dump(Message::GetLink(request))?.into_iter();
        let links = replies.filter_map(|reply| match reply {
            Message::NewLink(link) => Some(link),
            _ => None,
        });
        Ok(links.collect())
    }

    pub fn routes(&self) -> Result<Vec<RouteMessage>> {
        let replies = self.dump(Message::GetRoute(RouteMessage::default()))?;
        let routes = replies.into_iter().filter_map(|reply| match reply {
            Message::NewRoute(route) => Some(route),
            _ => None,
        });
        Ok(routes.collect())
    }

    pub fn addresses(&self) -> Result<Vec<AddressMessage>> {
        let replies = self.dump(Message::GetAddress(AddressMessage::default()))?;
        let addresses = replies.into_iter().filter_map(|reply| match reply {
            Message::NewAddress(address) => Some(address),
            _ => None,
        });
        Ok(addresses.collect())
    }

    /// Collects replies up to the acknowledgement or, for a dump, `NLMSG_DONE`.
    fn request(&self, message: Message, flags: u16) -> Result<Response> {
        let (sequence, buffer) = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        *sequence = sequence.wrapping_add(1);
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        request.header.sequence_number = *sequence;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        let fd = self.socket.as_raw_fd();
        socket::send(fd, &bytes, MsgFlags::empty()).context("sending to rtnetlink")?;

        let mut replies = Response::default();
        loop {
            let (length, _) =
                socket::recvfrom::<NetlinkAddr>(fd, buffer).context("rtnetlink didn't answer")?;
            let mut rest = &buffer[..length];
            while !rest.is_empty() {
                let length = NetlinkBuffer::new_checked(&rest)?.length() as usize;
                // A dump may list an unrelated object with an attribute that the parser rejects.
                let reply = NetlinkMessage::deserialize(&rest[..length]).ok();
                let reply = reply.filter(|reply| reply.header.sequence_number == *sequence);
                let mut flags = reply.iter().map(|reply| reply.header.flags);
                replies.is_interrupted |= flags.any(|flags| flags & NLM_F_DUMP_INTR != 0);
                match reply.map(|reply| reply.payload) {
                    Some(NetlinkPayload::InnerMessage(message)) => replies.messages.push(message),
                    Some(NetlinkPayload::Error(error)) if error.code.is_some() => {
                        return Err(error.to_io().into());
                    }
                    Some(NetlinkPayload::Done(done)) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code).into());
                    }
                    Some(_) => return Ok(replies),
                    None => {}
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

/// With ifindex 0, the kernel goes by `IFLA_IFNAME`, or picks an index for a new link.
pub fn link_message(
    ifindex: u32,
    attributes: impl IntoIterator<Item = LinkAttribute>,
) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = ifindex;
    message.attributes.extend(attributes);
    message
}

pub fn link_info(link: &LinkMessage) -> &[LinkInfo] {
    attribute!(link.attributes, LinkAttribute::LinkInfo(info) => &info[..]).unwrap_or_default()
}

pub fn kind(link: &LinkMessage) -> Option<&InfoKind> {
    attribute!(link_info(link), LinkInfo::Kind(kind) => kind)
}

/// `IFLA_LINK`: a veth's peer, or the lower device of a VLAN or macvlan.
pub fn iflink(link: &LinkMessage) -> Option<u32> {
    attribute!(link.attributes, LinkAttribute::Link(ifindex) => *ifindex)
}

/// The namespace of [`iflink`], unless that is the link's own.
pub fn link_nsid(link: &LinkMessage) -> Option<i32> {
    attribute!(link.attributes, LinkAttribute::LinkNetNsId(id) => *id)
}
