//! Applies changes to a device so that they can be undone, and undoes them.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use netlink_packet_route::{RouteNetlinkMessage as Message, link::LinkFlags};

use super::Device;
use super::change::{DeviceChange, Direction, Features};
use super::netlink::link_message;
use super::tc::{DEFAULT_HANDLE, FIRST_PRIORITY, LAST_PRIORITY};
use crate::sys;
use hookbench_record::packets::Address;

const KNOB: &str = "xdpgeneric_linearize";

enum Undoable {
    BpfLink { _open: OwnedFd },
    Change(Device, DeviceChange),
    VirtualDevice(Device),
}

/// BPF links and device changes, undone in reverse order by `undo_all` or on drop.
#[derive(Default)]
#[must_use]
pub struct UndoStack(Vec<Undoable>);

impl UndoStack {
    pub fn keep_link(&mut self, link: OwnedFd) {
        self.0.push(Undoable::BpfLink { _open: link });
    }

    /// For a device that we stacked on an existing one. Namespace cleanup would delete it too, but
    /// asynchronously, after we have exited.
    pub(super) fn delete_later(&mut self, device: Device) {
        self.0.push(Undoable::VirtualDevice(device));
    }

    /// Skips the undo, for devices that are about to be destroyed with their namespace.
    pub fn abandon(&mut self) {
        self.0.clear();
    }

    /// The pending changes, each with its device's ifindex.
    pub fn changes(&self) -> impl Iterator<Item = (u32, DeviceChange)> {
        self.0.iter().filter_map(|item| match item {
            Undoable::Change(device, change) => Some((device.ifindex, change.clone())),
            _ => None,
        })
    }

    /// Leaves the changes in force, and takes them out of the journal.
    pub fn keep(mut self) -> Result<()> {
        while let Some(item) = self.0.pop() {
            if let Undoable::Change(device, change) = item {
                device.forget(change)?;
            }
        }
        Ok(())
    }

    /// Continues after an error. A change that can't be undone stays in the journal.
    pub fn undo_all(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        while let Some(item) = self.0.pop() {
            let undone = match item {
                Undoable::BpfLink { .. } => Ok(()),
                Undoable::Change(device, change) => {
                    device.undo(&change).and_then(|_| device.forget(change))
                }
                Undoable::VirtualDevice(device) => device.delete(),
            };
            outcome = outcome.and(undone);
        }
        outcome
    }
}

impl Drop for UndoStack {
    fn drop(&mut self) {
        let _ = self.undo_all();
    }
}

impl Device {
    /// Journals the change before making it, so that a kill between the two loses nothing.
    pub(super) fn apply(
        &self,
        change: DeviceChange,
        make: impl FnOnce() -> Result<()>,
        undo: &mut UndoStack,
    ) -> Result<()> {
        if let Some(journal) = &self.journal {
            journal.push((self.ifindex, change.clone()))?;
        }
        if let Err(error) = make() {
            self.forget(change)?;
            return Err(error);
        }
        undo.0.push(Undoable::Change(self.clone(), change));
        Ok(())
    }

    /// Records a change that is about to happen as a side effect, or that may happen only in part.
    pub(super) fn record(&self, change: DeviceChange, undo: &mut UndoStack) -> Result<()> {
        self.apply(change, || Ok(()), undo)
    }

    fn forget(&self, change: DeviceChange) -> Result<()> {
        let journal = self.journal.as_ref();
        journal.map_or(Ok(()), |journal| journal.pop(&(self.ifindex, change)))
    }

    /// Undoes what is still as we left it, and describes what it did or left alone, if anything.
    /// Idempotent, and safe if the change was never made.
    pub(super) fn undo(&self, change: &DeviceChange) -> Result<Option<String>> {
        match self.try_undo(change) {
            Err(_) if self.is_gone() => Ok(None),
            undone => undone.with_context(|| format!("restoring {}", self.name)),
        }
    }

    fn try_undo(&self, change: &DeviceChange) -> Result<Option<String>> {
        let (was_needed, step) = match *change {
            DeviceChange::Clsact => (self.remove_clsact()?, "removed our clsact qdisc"),
            DeviceChange::Filter(direction) => {
                let removed = self.remove_filter(direction, LAST_PRIORITY, DEFAULT_HANDLE)?;
                (removed, "removed our filter")
            }
            DeviceChange::FirstFilter { handle } => {
                let removed = self.remove_filter(Direction::Ingress, FIRST_PRIORITY, handle)?;
                (removed, "removed our filter")
            }
            DeviceChange::Address { own, peer } => {
                (self.disconnect(own, peer)?, "removed our address")
            }
            DeviceChange::Up => {
                let was_up = self.is_up()?;
                self.set_flag(LinkFlags::Up, false)?;
                (was_up, "set it down again")
            }
            DeviceChange::Knob { ref was } => {
                (self.reset_knob(was)?, "put the linearization knob back")
            }
            DeviceChange::Features { ref were } => return self.restore_features(were),
            DeviceChange::SenderFeatures { ref were } => {
                let sender = self.sender()?.context("its peer is out of reach")?;
                let step = format!("turned segmentation offload on again on {}", sender.name);
                return Ok(sender.restore_features(were)?.and(Some(step)));
            }
            DeviceChange::Mtu { was, set } => {
                return restore("MTU", self.mtu()?, was, set, || self.set_mtu(was));
            }
            DeviceChange::Ipv6Mtu { was, set } => {
                let write = || Ok(std::fs::write(self.ipv6_mtu_file(), was.to_string())?);
                return restore("IPv6 MTU", self.ipv6_mtu().unwrap_or(was), was, set, write);
            }
        };
        Ok(was_needed.then(|| step.into()))
    }

    fn is_gone(&self) -> bool {
        matches!(Self::unless_gone(&self.netns, self.ifindex), Ok(None))
    }

    fn delete(&self) -> Result<()> {
        let request = Message::DelLink(link_message(self.ifindex, []));
        match self.netlink().change(request) {
            Err(_) if self.is_gone() => Ok(()),
            deleted => deleted.with_context(|| format!("deleting {}", self.name)),
        }
    }

    /// Removes a cable's test address and neighbour entry. Returns whether either was still there.
    fn disconnect(&self, own: Address, peer: Address) -> Result<bool> {
        let delete = |request| match self.netlink().change(request) {
            Ok(()) => Ok(true),
            Err(error) => match sys::errno(&error) {
                Some(libc::ENOENT | libc::EADDRNOTAVAIL) => Ok(false),
                _ => Err(error),
            },
        };
        let neighbour = Message::DelNeighbour(self.neighbour_message(peer));
        let address = Message::DelAddress(self.address_message(own.ip, (peer.ip, 32)));
        Ok(delete(neighbour)? | delete(address)?)
    }

    fn restore_features(&self, were: &Features) -> Result<Option<String>> {
        let wanted = |name: &str| were.get(name).copied();
        let changed = self.requested_otherwise(wanted)?;
        self.ethtool().request_features(wanted)?;
        let step = |(name, &is_on)| format!("{name} {}", if is_on { "off" } else { "on" });
        let steps = changed.iter().map(step).join(", ");
        Ok((!steps.is_empty()).then(|| format!("turned {steps} again")))
    }

    /// Returns whether it had another value.
    fn reset_knob(&self, was: &str) -> Result<bool> {
        let Some(path) = self.sysfs_file(KNOB) else {
            return Ok(false);
        };
        let differs = std::fs::read_to_string(&path)? != was;
        std::fs::write(path, was)?;
        Ok(differs)
    }

    pub fn has_knob(&self) -> bool {
        self.sysfs_file(KNOB).is_some()
    }

    pub fn set_knob(&self, linearize: bool, undo: &mut UndoStack) -> Result<()> {
        let path = self
            .sysfs_file(KNOB)
            .with_context(|| format!("this kernel has no {KNOB} file"))?;
        let was = std::fs::read_to_string(&path)?;
        let wanted = u8::from(linearize).to_string();
        if was.trim() != wanted {
            let write = || Ok(std::fs::write(&path, &wanted)?);
            self.apply(DeviceChange::Knob { was }, write, undo)?;
        }
        ensure!(
            std::fs::read_to_string(&path)?.trim() == wanted,
            "{KNOB} didn't take the value {wanted}"
        );
        Ok(())
    }
}

/// Restores a value, unless someone else has changed it since we `set` it.
fn restore(
    what: &str,
    now: u32,
    was: u32,
    set: u32,
    write: impl FnOnce() -> Result<()>,
) -> Result<Option<String>> {
    if now == was {
        return Ok(None);
    }
    if now != set {
        return Ok(Some(format!(
            "left the {what} at {now}, which someone else has set (it was {was})"
        )));
    }
    write()?;
    Ok(Some(format!("set the {what} from {now} back to {was}")))
}
