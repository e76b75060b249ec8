//! A blocking face on rtnetlink, tied to the namespace in which it was opened.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REQUEST};
use rtnetlink::packet_core::{NLM_F_REPLACE, NetlinkMessage, NetlinkPayload};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use tokio::runtime::Runtime;

const DEADLINE: Duration = Duration::from_secs(20);

pub struct Netlink {
    runtime: Runtime,
    handle: rtnetlink::Handle,
}

impl Netlink {
    pub fn open() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let entered = runtime.enter();
        let (connection, handle, _) = rtnetlink::new_connection().context("opening rtnetlink")?;
        runtime.spawn(connection);
        drop(entered);
        Ok(Self { runtime, handle })
    }

    /// Makes something that must not exist yet.
    pub fn create(&self, message: Message) -> Result<()> {
        self.request(message, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL)
            .map(drop)
    }

    /// Makes something, in place of any that is like it.
    pub fn replace(&self, message: Message) -> Result<()> {
        self.request(message, NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE)
            .map(drop)
    }

    pub fn change(&self, message: Message) -> Result<()> {
        self.request(message, NLM_F_ACK).map(drop)
    }

    pub fn get(&self, message: Message) -> Result<Option<Message>> {
        Ok(self.request(message, 0)?.pop())
    }

    pub fn dump(&self, message: Message) -> Result<Vec<Message>> {
        self.request(message, NLM_F_DUMP)
    }

    fn request(&self, message: Message, flags: u16) -> Result<Vec<Message>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | flags;
        let replies = self.handle.clone().request(request)?.collect::<Vec<_>>();
        let replies = self
            .runtime
            .block_on(async { tokio::time::timeout(DEADLINE, replies).await });
        let mut messages = Vec::new();
        for reply in replies.context("rtnetlink didn't answer")? {
            match reply.payload {
                NetlinkPayload::InnerMessage(message) => messages.push(message),
                NetlinkPayload::Error(error) if error.code.is_some() => {
                    return Err(error.to_io().into());
                }
                _ => {}
            }
        }
        Ok(messages)
    }
}
