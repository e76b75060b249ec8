//! The rtnetlink requests behind `tc qdisc` and `tc filter`.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::Result;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::tc::{
    TcActionAttribute, TcAttribute, TcBpfFlags, TcFilterBpfOption as Bpf, TcFilterFlowerOption,
    TcFilterMatchAllOption, TcFilterU32Option, TcHandle, TcMessage, TcOption,
};

use super::Device;
use super::change::Direction;
use super::netlink::attribute;
use crate::sys::bpf::Program;

/// Among the cls_bpf filters of one priority, the newest runs first.
pub const FIRST_PRIORITY: u16 = 1;
/// For the filter being measured, which must never run ahead of someone else's.
pub const LAST_PRIORITY: u16 = 0xfffe;
pub const DEFAULT_HANDLE: u32 = 1;
const FILTER_NAME: &str = "hookbench";
/// `ffff:`, the handle of a clsact or ingress qdisc.
const QDISC_HANDLE: u32 = 0xffff_0000;

pub struct TcFilter {
    pub priority: u16,
    pub kind: String,
    pub program_id: Option<u32>,
    pub direct_action: bool,
    pub(super) has_vlan_action: bool,
    handle: u32,
    is_ours: bool,
}

impl TcFilter {
    fn parse(message: &Message) -> Option<Self> {
        let Message::NewTrafficFilter(filter) = message else {
            return None;
        };
        // A dump lists each priority once without options, ahead of its filters.
        let options = attribute!(filter.attributes, TcAttribute::Options(options) => options)?;
        let flags = attribute!(options, TcOption::Bpf(Bpf::Flags(flags)) => *flags);
        Some(Self {
            priority: (filter.header.info >> 16) as u16,
            kind: attribute!(filter.attributes, TcAttribute::Kind(kind) => kind.clone())?,
            program_id: attribute!(options, TcOption::Bpf(Bpf::ProgId(id)) => *id),
            direct_action: flags.is_some_and(|flags| flags.contains(TcBpfFlags::DirectAction)),
            has_vlan_action: options.iter().any(has_vlan_action),
            handle: filter.header.handle.into(),
            is_ours: options.contains(&TcOption::Bpf(Bpf::ProgName(FILTER_NAME.into()))),
        })
    }
}

impl Device {
    pub fn filters(&self, direction: Direction) -> Result<Vec<TcFilter>> {
        let request = Message::GetTrafficFilter(self.hook_message(direction));
        let replies = self.netlink().dump(request)?;
        Ok(replies.iter().filter_map(TcFilter::parse).collect())
    }

    /// Adds a direct-action cls_bpf filter.
    pub(super) fn create_filter(
        &self,
        direction: Direction,
        priority: u16,
        handle: u32,
        program: &Program,
    ) -> Result<()> {
        let mut filter = self.filter_message(direction, priority, handle);
        let options = vec![
            TcOption::Bpf(Bpf::ProgFd(program.as_fd().as_raw_fd() as u32)),
            TcOption::Bpf(Bpf::ProgName(FILTER_NAME.into())),
            TcOption::Bpf(Bpf::Flags(TcBpfFlags::DirectAction)),
        ];
        filter.attributes.push(TcAttribute::Options(options));
        self.netlink().create(Message::NewTrafficFilter(filter))
    }

    /// Removes that filter if it is there and is ours, and returns whether it did.
    pub(super) fn remove_filter(
        &self,
        direction: Direction,
        priority: u16,
        handle: u32,
    ) -> Result<bool> {
        let mut filters = self.filters(direction)?.into_iter();
        let is_there = filters.any(|f| f.is_ours && (f.priority, f.handle) == (priority, handle));
        if is_there {
            let filter = self.filter_message(direction, priority, handle);
            self.netlink().change(Message::DelTrafficFilter(filter))?;
        }
        Ok(is_there)
    }

    /// The kind of the qdisc that holds ingress filters: `clsact` or `ingress`.
    pub(super) fn ingress_qdisc(&self) -> Result<Option<String>> {
        let request = Message::GetQueueDiscipline(TcMessage::default());
        let replies = self.netlink().dump(request)?;
        Ok(replies.into_iter().find_map(|reply| match reply {
            Message::NewQueueDiscipline(qdisc)
                if qdisc.header.index == self.ifindex as i32
                    && qdisc.header.parent == TcHandle::CLSACT =>
            {
                attribute!(qdisc.attributes, TcAttribute::Kind(kind) => kind.clone())
                    .filter(|kind| kind != "noop")
            }
            _ => None,
        }))
    }

    pub(super) fn create_clsact(&self) -> Result<()> {
        let request = Message::NewQueueDiscipline(self.clsact_message());
        self.netlink().create(request)
    }

    /// Removes the qdisc unless someone has put a filter on it meanwhile. Returns whether it did.
    pub(super) fn remove_clsact(&self) -> Result<bool> {
        let is_unused = self.filters(Direction::Ingress)?.is_empty()
            && self.filters(Direction::Egress)?.is_empty()
            && self.ingress_qdisc()?.as_deref() == Some("clsact");
        if is_unused {
            let request = Message::DelQueueDiscipline(self.clsact_message());
            self.netlink().change(request)?;
        }
        Ok(is_unused)
    }

    fn clsact_message(&self) -> TcMessage {
        let mut message = TcMessage::with_index(self.ifindex as i32);
        message.header.parent = TcHandle::CLSACT;
        message.header.handle = QDISC_HANDLE.into();
        message.attributes.push(TcAttribute::Kind("clsact".into()));
        message
    }

    fn hook_message(&self, direction: Direction) -> TcMessage {
        let minor = match direction {
            Direction::Ingress => TcHandle::MIN_INGRESS,
            Direction::Egress => TcHandle::MIN_EGRESS,
        };
        let mut message = TcMessage::with_index(self.ifindex as i32);
        message.header.parent = (QDISC_HANDLE | u32::from(minor)).into();
        message
    }

    fn filter_message(&self, direction: Direction, priority: u16, handle: u32) -> TcMessage {
        let mut message = self.hook_message(direction);
        message.header.handle = handle.into();
        message.header.info =
            u32::from(priority) << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
        message.attributes.push(TcAttribute::Kind("bpf".into()));
        message
    }
}

fn has_vlan_action(option: &TcOption) -> bool {
    let (TcOption::U32(TcFilterU32Option::Action(actions))
    | TcOption::MatchAll(TcFilterMatchAllOption::Action(actions))
    | TcOption::Flower(TcFilterFlowerOption::Actions(actions))) = option
    else {
        return false;
    };
    let mut attributes = actions.iter().flat_map(|action| &action.attributes);
    attributes.any(|attribute| *attribute == TcActionAttribute::Kind("vlan".into()))
}
