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
    /// Whether the acknowledgement has come or, for a dump, `NLMSG_DONE`.
    is_complete: bool,
}

impl Response {
    /// Adds a datagram's replies to the request with that sequence number.
    fn read(&mut self, mut datagram: &[u8], sequence: u32) -> Result<()> {
        while !datagram.is_empty() {
            let length = NetlinkBuffer::new_checked(&datagram)?.length() as usize;
            // A dump may list an unrelated object with an attribute that the parser rejects.
            if let Ok(reply) = NetlinkMessage::deserialize(&datagram[..length])
                && reply.header.sequence_number == sequence
            {
                self.is_interrupted |= reply.header.flags & NLM_F_DUMP_INTR != 0;
                match reply.payload {
                    NetlinkPayload::InnerMessage(message) => self.messages.push(message),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io().into());
                    }
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code).into());
                    }
                    _ => self.is_complete = true,
                }
            }
            let next = length.next_multiple_of(4);
            datagram = datagram.get(next..).unwrap_or_default();
        }
        Ok(())
    }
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
        let mut request = encode(message, NLM_F_DUMP);
        for _ in 0..MAX_DUMP_ATTEMPTS {
            let replies = self.exchange(&mut request)?;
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

    fn request(&self, message: Message, flags: u16) -> Result<Response> {
        self.exchange(&mut encode(message, flags))
    }

    /// Gives a request the next sequence number, sends it and collects its replies.
    fn exchange(&self, request: &mut [u8]) -> Result<Response> {
        let (sequence, buffer) = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        *sequence = sequence.wrapping_add(1);
        NetlinkBuffer::new(&mut *request).set_sequence_number(*sequence);
        let fd = self.socket.as_raw_fd();
        socket::send(fd, request, MsgFlags::empty()).context("sending to rtnetlink")?;

        let mut response = Response::default();
        while !response.is_complete {
            let (length, _) =
                socket::recvfrom::<NetlinkAddr>(fd, buffer).context("rtnetlink didn't answer")?;
            response.read(&buffer[..length], *sequence)?;
        }
        Ok(response)
    }
}

fn encode(message: Message, flags: u16) -> Vec<u8> {
    let mut request = NetlinkMessage::from(message);
    request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    bytes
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

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(sequence: u32, kind: i32, flags: u16, body: &[u8]) -> Vec<u8> {
        let length = 16 + body.len() as u32;
        let kind_and_flags = [(kind as u16).to_ne_bytes(), flags.to_ne_bytes()].concat();
        let (length, sequence) = (length.to_ne_bytes(), sequence.to_ne_bytes());
        [&length[..], &kind_and_flags, &sequence, &[0; 4], body].concat()
    }

    fn link(sequence: u32, flags: u16) -> Vec<u8> {
        reply(sequence, libc::RTM_NEWLINK.into(), flags, &[0; 16])
    }

    fn done(sequence: u32, flags: u16, code: i32) -> Vec<u8> {
        reply(sequence, libc::NLMSG_DONE, flags, &code.to_ne_bytes())
    }

    fn response_to_7(replies: &[Vec<u8>]) -> Result<Response> {
        let mut response = Response::default();
        response.read(&replies.concat(), 7).map(|()| response)
    }

    #[test]
    fn a_dump_ends_with_its_own_done_and_holds_only_its_own_replies() {
        let begun = response_to_7(&[link(6, 0), done(6, 0, 0), link(7, 0)]).unwrap();
        assert_eq!((begun.messages.len(), begun.is_complete), (1, false));
        let whole = response_to_7(&[link(7, 0), link(7, 0), done(7, 0, 0)]).unwrap();
        assert_eq!((whole.messages.len(), whole.is_complete), (2, true));
        assert!(!whole.is_interrupted);
    }

    #[test]
    fn a_dump_that_failed_or_was_interrupted_is_not_taken_for_whole() {
        let failed = response_to_7(&[link(7, 0), done(7, 0, -libc::EMSGSIZE)]);
        let error = failed.err().unwrap().downcast::<io::Error>().unwrap();
        assert_eq!(error.raw_os_error(), Some(libc::EMSGSIZE));
        for (in_link, in_done) in [(NLM_F_DUMP_INTR, 0), (0, NLM_F_DUMP_INTR)] {
            let response = response_to_7(&[link(7, in_link), link(7, 0), done(7, in_done, 0)]);
            assert!(response.unwrap().is_interrupted);
        }
    }
}
