//! Attaches programs, and believes only what the kernel then reports.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, bail, ensure};
use libbpf_sys as k;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::{LinkAttribute, LinkXdp, XdpAttached};
use rtnetlink::packet_route::tc::{
    TcAction, TcActionAttribute, TcAttribute, TcBpfFlags, TcFilterBpfOption as Bpf,
    TcFilterFlowerOption, TcFilterMatchAllOption, TcFilterU32Option, TcHandle, TcMessage, TcOption,
};

use super::change::Change;
pub use super::change::Direction;
use super::device::attribute;
use super::{Device, UndoStack};
use crate::sys;
use crate::sys::bpf::Program;
use hookbench_record::model::Point;

/// The last priority, so that ours never runs ahead of someone else's filter.
const PRIORITY: u16 = 0xfffe;
const FILTER_NAME: &str = "hookbench";

pub struct Filter {
    pub priority: u16,
    pub handle: u32,
    pub kind: String,
    pub name: String,
    pub program_id: Option<u32>,
    pub direct_action: bool,
    pub has_vlan_action: bool,
}

impl Filter {
    pub(super) fn is_ours(&self) -> bool {
        self.name == FILTER_NAME
    }
}

const USUAL_MTU: u32 = 1500;

impl Device {
    /// Returns what the kernel says is now attached.
    pub fn attach(
        &self,
        point: Point,
        program: &Program,
        undo: &mut UndoStack,
    ) -> Result<&'static str> {
        self.require_free(point)?;
        let mut link = |attach_type, flags| {
            self.netns
                .enter(|| program.link(self.ifindex, attach_type, flags))
                .map(|link| undo.keep_link(link))
        };
        let (confirmed, description) = match point {
            Point::GenericXdp => {
                link(k::BPF_XDP, k::XDP_FLAGS_SKB_MODE).context("attaching generic XDP")?;
                (
                    self.xdp_program()? == Some((XdpAttached::SocketBuffer, program.id)),
                    "XDP in skb mode",
                )
            }
            Point::NativeXdp => {
                let linked = link(k::BPF_XDP, k::XDP_FLAGS_DRV_MODE);
                let driver = || self.driver().unwrap_or(self.name.clone());
                match linked.as_ref().err().and_then(sys::errno) {
                    Some(libc::EOPNOTSUPP) => bail!(
                        "the {} driver has no native XDP, or none with these settings, such as the MTU of {}",
                        driver(),
                        self.mtu()?
                    ),
                    // Drivers answer with either where a frame doesn't fit their buffer.
                    Some(libc::ERANGE | libc::EINVAL) if self.mtu()? > USUAL_MTU => bail!(
                        "the {} driver refuses native XDP at an MTU of {}: a frame must fit in a page, so try a smaller --mtu",
                        driver(),
                        self.mtu()?
                    ),
                    _ => {}
                }
                linked.context("attaching native XDP")?;
                (
                    self.xdp_program()? == Some((XdpAttached::Driver, program.id)),
                    "XDP in driver mode",
                )
            }
            Point::Tcx => {
                let listed = self.tcx_programs(Direction::Ingress);
                let is_unknown = listed.err().as_ref().and_then(sys::errno) == Some(libc::EINVAL);
                ensure!(
                    !is_unknown,
                    "this kernel has no TCX, which came with Linux 6.6"
                );
                link(k::BPF_TCX_INGRESS, 0).context("attaching TCX")?;
                (
                    self.tcx_programs(Direction::Ingress)?.contains(&program.id),
                    "TCX ingress link",
                )
            }
            Point::ClsBpf => {
                self.add_filter(Direction::Ingress, program, undo)?;
                (true, "direct-action cls_bpf filter on clsact ingress")
            }
        };
        ensure!(
            confirmed,
            "the kernel doesn't report our program as {description} on {}",
            self.name
        );
        Ok(description)
    }

    /// A device has room for one XDP program.
    pub fn require_free(&self, point: Point) -> Result<()> {
        if point.is_xdp()
            && let Some((_, id)) = self.xdp_program()?
        {
            bail!(
                "{} already has someone else's XDP program (id {id}), which hookbench won't replace",
                self.name
            );
        }
        Ok(())
    }

    /// Adding or removing this qdisc stops the device's transmit queues for a moment, and TCP
    /// takes long to get over the loss. So it is added once for a case, not with each filter.
    pub fn ensure_clsact(&self, undo: &mut UndoStack) -> Result<()> {
        if self.ingress_qdisc()?.is_some() {
            return Ok(());
        }
        let add = || {
            self.netns
                .netlink
                .create(Message::NewQueueDiscipline(self.clsact()))
        };
        self.make(Change::Clsact, add, undo)
            .context("adding a clsact qdisc, which needs the sch_ingress module")
    }

    pub fn add_filter(
        &self,
        direction: Direction,
        program: &Program,
        undo: &mut UndoStack,
    ) -> Result<()> {
        let is_usable =
            direction == Direction::Ingress || self.ingress_qdisc()?.as_deref() != Some("ingress");
        ensure!(
            is_usable,
            "{} has an ingress qdisc, which has no egress hook and which hookbench won't replace",
            self.name
        );
        let filter = self.filter_with(direction, PRIORITY, program);
        let add = || self.netns.netlink.create(Message::NewTrafficFilter(filter));
        self.make(Change::Filter(direction), add, undo)
            .map_err(|error| self.explain_filter(error))?;
        let is_ours =
            |f: &Filter| f.kind == "bpf" && f.direct_action && f.program_id == Some(program.id);
        ensure!(
            self.filters(direction)?.iter().any(is_ours),
            "the kernel doesn't report our cls_bpf filter on {}",
            self.name
        );
        Ok(())
    }

    /// For a device of our own. It runs nearer to the stack than any other filter of ours.
    pub fn add_outer_filter(&self, direction: Direction, program: &Program) -> Result<()> {
        let priority = match direction {
            Direction::Egress => PRIORITY - 1,
            Direction::Ingress => PRIORITY + 1,
        };
        self.add_lasting_filter(direction, priority, program)
    }

    /// For a device of our own. It gets an incoming packet before any other filter does.
    pub fn add_first_filter(&self, program: &Program) -> Result<()> {
        self.add_lasting_filter(Direction::Ingress, 1, program)
    }

    /// It goes with the device, as does the qdisc.
    fn add_lasting_filter(
        &self,
        direction: Direction,
        priority: u16,
        program: &Program,
    ) -> Result<()> {
        let mut never_undone = UndoStack::default();
        self.ensure_clsact(&mut never_undone)?;
        never_undone.abandon();
        let filter = self.filter_with(direction, priority, program);
        self.netns
            .netlink
            .create(Message::NewTrafficFilter(filter))
            .map_err(|error| self.explain_filter(error))
    }

    fn explain_filter(&self, error: anyhow::Error) -> anyhow::Error {
        match sys::errno(&error) {
            Some(libc::ENOENT) => error.context("adding a filter, which needs the cls_bpf module"),
            Some(libc::EOPNOTSUPP) => anyhow::anyhow!(
                "{} has a shared filter block, and a filter there would act on the block's other devices too: use the tcx hook",
                self.name
            ),
            _ => error.context(format!("adding a filter on {}", self.name)),
        }
    }

    pub(super) fn filter_with(
        &self,
        direction: Direction,
        priority: u16,
        program: &Program,
    ) -> TcMessage {
        let mut filter = self.own_filter(direction, priority);
        let options = [
            Bpf::ProgFd(program.as_fd().as_raw_fd() as u32),
            Bpf::ProgName(FILTER_NAME.into()),
            Bpf::Flags(TcBpfFlags::DirectAction),
        ];
        filter
            .attributes
            .push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
        filter
    }

    /// Removes our filter, and returns whether it was there.
    pub(super) fn remove_filter(&self, direction: Direction) -> Result<bool> {
        let is_ours = |filter: &Filter| filter.priority == PRIORITY && filter.is_ours();
        let is_there = self.filters(direction)?.iter().any(is_ours);
        if is_there {
            self.netns.netlink.change(Message::DelTrafficFilter(
                self.own_filter(direction, PRIORITY),
            ))?;
        }
        Ok(is_there)
    }

    /// Removes the clsact qdisc, unless someone else has put a filter on it meanwhile.
    /// Returns whether it did.
    pub(super) fn remove_clsact(&self) -> Result<bool> {
        let is_empty = self.filters(Direction::Ingress)?.is_empty()
            && self.filters(Direction::Egress)?.is_empty();
        let can_go = is_empty && self.ingress_qdisc()?.as_deref() == Some("clsact");
        if can_go {
            self.netns
                .netlink
                .change(Message::DelQueueDiscipline(self.clsact()))?;
        }
        Ok(can_go)
    }

    pub fn xdp_program(&self) -> Result<Option<(XdpAttached, u32)>> {
        let link = self.link()?;
        let Some(xdp) = attribute!(link.attributes, LinkAttribute::Xdp(xdp) => xdp) else {
            return Ok(None);
        };
        let mode = attribute!(xdp, LinkXdp::Attached(mode) => *mode)
            .filter(|mode| *mode != XdpAttached::None);
        Ok(mode.map(|mode| {
            (
                mode,
                attribute!(xdp, LinkXdp::ProgId(id) => *id).unwrap_or(0),
            )
        }))
    }

    pub fn tcx_programs(&self, direction: Direction) -> Result<Vec<u32>> {
        let attach_type = match direction {
            Direction::Ingress => k::BPF_TCX_INGRESS,
            Direction::Egress => k::BPF_TCX_EGRESS,
        };
        self.netns
            .enter(|| sys::bpf::tcx_programs(self.ifindex, attach_type))
    }

    /// The kind of the qdisc that holds ingress filters: `clsact` or `ingress`.
    pub fn ingress_qdisc(&self) -> Result<Option<String>> {
        let all = self
            .netns
            .netlink
            .dump(Message::GetQueueDiscipline(TcMessage::default()))?;
        Ok(all.into_iter().find_map(|message| match message {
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

    pub fn filters(&self, direction: Direction) -> Result<Vec<Filter>> {
        let all = self
            .netns
            .netlink
            .dump(Message::GetTrafficFilter(self.filter_message(direction)))?;
        let filter = |message| {
            let Message::NewTrafficFilter(TcMessage {
                header, attributes, ..
            }) = message
            else {
                return None;
            };
            // Each priority is listed once more, with no options, ahead of its filters.
            let options = attribute!(attributes, TcAttribute::Options(options) => options)?;
            let flags = attribute!(options, TcOption::Bpf(Bpf::Flags(flags)) => *flags);
            Some(Filter {
                priority: (header.info >> 16) as u16,
                handle: header.handle.into(),
                kind: attribute!(attributes, TcAttribute::Kind(kind) => kind.clone())?,
                name: attribute!(options, TcOption::Bpf(Bpf::ProgName(name)) => name.clone())
                    .unwrap_or_default(),
                program_id: attribute!(options, TcOption::Bpf(Bpf::ProgId(id)) => *id),
                direct_action: flags.is_some_and(|flags| flags.contains(TcBpfFlags::DirectAction)),
                has_vlan_action: options.iter().flat_map(actions).any(is_vlan),
            })
        };
        Ok(all.into_iter().filter_map(filter).collect())
    }

    fn clsact(&self) -> TcMessage {
        let mut message = TcMessage::with_index(self.ifindex as i32);
        message.header.parent = TcHandle::CLSACT;
        message.header.handle = TcHandle {
            major: 0xffff,
            minor: 0,
        };
        message.attributes.push(TcAttribute::Kind("clsact".into()));
        message
    }

    fn filter_message(&self, direction: Direction) -> TcMessage {
        let mut message = TcMessage::with_index(self.ifindex as i32);
        let minor = if direction == Direction::Ingress {
            TcHandle::MIN_INGRESS
        } else {
            TcHandle::MIN_EGRESS
        };
        message.header.parent = TcHandle {
            major: 0xffff,
            minor,
        };
        message
    }

    pub(super) fn own_filter(&self, direction: Direction, priority: u16) -> TcMessage {
        let mut message = self.filter_message(direction);
        message.header.handle = TcHandle { major: 0, minor: 1 };
        message.header.info =
            u32::from(priority) << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
        message.attributes.push(TcAttribute::Kind("bpf".into()));
        message
    }
}

fn actions(option: &TcOption) -> &[TcAction] {
    match option {
        TcOption::U32(TcFilterU32Option::Action(actions))
        | TcOption::MatchAll(TcFilterMatchAllOption::Action(actions))
        | TcOption::Flower(TcFilterFlowerOption::Actions(actions)) => actions,
        _ => &[],
    }
}

fn is_vlan(action: &TcAction) -> bool {
    let kind = TcActionAttribute::Kind("vlan".into());
    action.attributes.contains(&kind)
}
