//! Attaches programs to a device's hooks, and confirms each attachment with the kernel.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, bail, ensure};
use libbpf_sys as k;
use netlink_packet_route::link::{LinkAttribute, LinkXdp, XdpAttached};

pub use super::change::Direction;
use super::netlink::attribute;
use super::tc::{DEFAULT_HANDLE, FIRST_PRIORITY, LAST_PRIORITY};
use super::{Device, DeviceChange, UndoStack};
use crate::sys::{self, bpf::Program};
use hookbench_record::model::Point;

pub enum TcAttachment {
    Filter,
    /// A TCX link. The program is attached while this is open or pinned.
    Link(OwnedFd),
}

/// A link at TCX ingress. Making one and closing it each wait for RCU, and changing its program doesn't.
pub struct TcxLink {
    link: OwnedFd,
    device: Device,
}

impl TcxLink {
    pub const DESCRIPTION: &str = "TCX ingress link";

    pub fn new(device: &Device, program: &Program) -> Result<Self> {
        let error = device.tcx_programs(Direction::Ingress).err();
        let has_tcx = error.as_ref().and_then(sys::errno) != Some(libc::EINVAL);
        ensure!(has_tcx, "this kernel has no TCX, which came with Linux 6.6");
        let link = device.bpf_link(program, k::BPF_TCX_INGRESS, 0);
        let link = Self {
            link: link.context("attaching TCX")?,
            device: device.clone(),
        };
        link.confirm(program).map(|()| link)
    }

    pub fn update(&self, program: &Program) -> Result<()> {
        program.take_over(&self.link).context("attaching TCX")?;
        self.confirm(program)
    }

    fn confirm(&self, program: &Program) -> Result<()> {
        let attached = self.device.tcx_programs(Direction::Ingress)?;
        ensure!(
            attached.contains(&program.id),
            "the kernel doesn't report our program at TCX ingress on {}",
            self.device.name
        );
        Ok(())
    }
}

impl Device {
    /// Describes the attachment, as the kernel has confirmed it.
    pub fn attach(
        &self,
        point: Point,
        program: &Program,
        undo: &mut UndoStack,
    ) -> Result<&'static str> {
        if !self.netns.is_private {
            self.require_free(point)?;
        }
        let has_xdp = |mode| anyhow::Ok(self.xdp_program()? == Some((mode, program.id)));
        let (confirmed, description) = match point {
            Point::GenericXdp => {
                let link = self.bpf_link(program, k::BPF_XDP, k::XDP_FLAGS_SKB_MODE);
                undo.keep_link(link.context("attaching generic XDP")?);
                (has_xdp(XdpAttached::SocketBuffer)?, "XDP in skb mode")
            }
            Point::NativeXdp => {
                undo.keep_link(self.link_native_xdp(program)?);
                (has_xdp(XdpAttached::Driver)?, "XDP in driver mode")
            }
            Point::Tcx => {
                undo.keep_link(TcxLink::new(self, program)?.link);
                (true, TcxLink::DESCRIPTION)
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

    fn bpf_link(&self, program: &Program, attach_type: u32, flags: u32) -> Result<OwnedFd> {
        let link = || program.link(self.ifindex, attach_type, flags);
        self.netns.visit(link)
    }

    pub(super) fn link_native_xdp(&self, program: &Program) -> Result<OwnedFd> {
        let link = self.bpf_link(program, k::BPF_XDP, k::XDP_FLAGS_DRV_MODE);
        let Some(errno) = link.as_ref().err().map(sys::errno) else {
            return link;
        };
        let (driver, mtu) = (self.driver().unwrap_or(self.name.clone()), self.mtu()?);
        match errno {
            Some(libc::EOPNOTSUPP) => bail!(
                "the {driver} driver has no native XDP, or none with these settings, such as the MTU of {mtu}"
            ),
            // Drivers return either of these when a frame wouldn't fit their RX buffer.
            Some(libc::ERANGE | libc::EINVAL) if mtu > libc::ETH_DATA_LEN as u32 => bail!(
                "the {driver} driver refuses native XDP at an MTU of {mtu}: a frame must fit in a page, so try a smaller --mtu"
            ),
            _ => link.context("attaching native XDP"),
        }
    }

    /// A device takes only one XDP program.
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

    /// Adding or removing this qdisc briefly stops the device's TX queues, and TCP is slow to
    /// recover from the loss. So it is added once per case, not with each filter.
    pub fn ensure_clsact(&self, undo: &mut UndoStack) -> Result<()> {
        if self.ingress_qdisc()?.is_some() {
            return Ok(());
        }
        self.apply(DeviceChange::Clsact, || self.create_clsact(), undo)
            .context("adding a clsact qdisc, which needs the sch_ingress module")
    }

    /// Adds a filter behind all existing ones.
    pub fn add_filter(
        &self,
        direction: Direction,
        program: &Program,
        undo: &mut UndoStack,
    ) -> Result<()> {
        let name = &self.name;
        ensure!(
            direction == Direction::Ingress || self.ingress_qdisc()?.as_deref() != Some("ingress"),
            "{name} has an ingress qdisc, which has no egress hook and which hookbench won't replace"
        );
        let add = || self.create_filter(direction, LAST_PRIORITY, DEFAULT_HANDLE, program);
        self.apply(DeviceChange::Filter(direction), add, undo)
            .map_err(|error| self.explain_filter(error))?;
        let mut filters = self.filters(direction)?.into_iter();
        ensure!(
            filters.any(|filter| filter.direct_action && filter.program_id == Some(program.id)),
            "the kernel doesn't report our cls_bpf filter on {name}"
        );
        Ok(())
    }

    /// For a private device: a filter that is nearer to the stack than the one being measured.
    pub fn add_outer_filter(&self, direction: Direction, program: &Program) -> Result<()> {
        let priority = match direction {
            Direction::Egress => LAST_PRIORITY - 1,
            Direction::Ingress => LAST_PRIORITY + 1,
        };
        self.add_permanent_filter(direction, priority, program)
    }

    /// For a private device: an ingress filter that runs before any other.
    pub fn add_first_filter(&self, program: &Program) -> Result<()> {
        self.add_permanent_filter(Direction::Ingress, FIRST_PRIORITY, program)
    }

    /// The filter and the qdisc are destroyed with the device.
    fn add_permanent_filter(
        &self,
        direction: Direction,
        priority: u16,
        program: &Program,
    ) -> Result<()> {
        let mut never_undone = UndoStack::default();
        self.ensure_clsact(&mut never_undone)?;
        never_undone.abandon();
        self.create_filter(direction, priority, DEFAULT_HANDLE, program)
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

    /// Attaches at tc ingress, ahead of everything there. Falls back from cls_bpf to TCX or the
    /// reverse if the preferred hook can't be first. A filter's handle is the program's id.
    pub fn attach_first(
        &self,
        program: &Program,
        prefers_tcx: bool,
        undo: &mut UndoStack,
    ) -> Result<TcAttachment> {
        let link = || {
            let link = self.bpf_link(program, k::BPF_TCX_INGRESS, k::BPF_F_BEFORE);
            link.map(TcAttachment::Link).context("attaching at TCX")
        };
        // Every TCX program runs before every filter. The query fails on a kernel without TCX.
        let tcx = self.tcx_programs(Direction::Ingress).ok();
        if tcx.iter().any(|ids| prefers_tcx || !ids.is_empty()) {
            return link();
        }
        self.ensure_clsact(undo)?;
        let handle = program.id;
        let add = || self.create_filter(Direction::Ingress, FIRST_PRIORITY, handle, program);
        match self.apply(DeviceChange::FirstFilter { handle }, add, undo) {
            Ok(()) => Ok(TcAttachment::Filter),
            Err(_) if tcx.is_some() => link(),
            Err(error) => Err(error.context(format!(
                "no filter can be first on {}, and this kernel has no TCX. That is so if another kind of \
                 filter has pref 1, if the filter block is shared, or without the cls_bpf module",
                self.name
            ))),
        }
    }

    /// The attach mode and the program's id.
    pub fn xdp_program(&self) -> Result<Option<(XdpAttached, u32)>> {
        let link = self.link()?;
        let xdp = attribute!(link.attributes, LinkAttribute::Xdp(xdp) => &xdp[..]).unwrap_or(&[]);
        let mode = attribute!(xdp, LinkXdp::Attached(mode) => *mode);
        let id = attribute!(xdp, LinkXdp::ProgId(id) => *id).unwrap_or(0);
        Ok(mode.filter(|mode| *mode != XdpAttached::None).zip(Some(id)))
    }

    /// The devices of every namespace that have an XDP program. Those of this one's come last.
    pub fn all_with_xdp(&self) -> Result<Vec<Self>> {
        self.find_in_all_netns(|link| {
            let xdp =
                attribute!(link.attributes, LinkAttribute::Xdp(xdp) => &xdp[..]).unwrap_or(&[]);
            attribute!(xdp, LinkXdp::ProgId(id) => *id).is_some()
        })
    }

    pub fn tcx_programs(&self, direction: Direction) -> Result<Vec<u32>> {
        let attach_type = match direction {
            Direction::Ingress => k::BPF_TCX_INGRESS,
            Direction::Egress => k::BPF_TCX_EGRESS,
        };
        self.netns
            .visit(|| sys::bpf::tcx_programs(self.ifindex, attach_type))
    }

    /// The ids of the TCX and cls_bpf programs at ingress, in the order in which they run.
    pub fn tc_programs(&self) -> Result<Vec<u32>> {
        let mut ids = self.tcx_programs(Direction::Ingress).unwrap_or_default();
        let filters = self.filters(Direction::Ingress)?;
        ids.extend(filters.iter().filter_map(|filter| filter.program_id));
        Ok(ids)
    }
}
