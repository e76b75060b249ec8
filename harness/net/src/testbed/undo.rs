//! Makes each change to a device so that it can be undone, and undoes it.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;

use super::Device;
use super::change::Change;
use crate::sys;

const KNOB: &str = "xdpgeneric_linearize";

enum Item {
    Link {
        _open: OwnedFd,
    },
    Change(Device, Change),
    /// One that we made on top of someone else's.
    Device(Device),
}

/// Links and changes, undone in reverse order by `undo_all` or on drop.
#[derive(Default)]
#[must_use]
pub struct UndoStack(Vec<Item>);

impl UndoStack {
    pub fn keep_link(&mut self, link: OwnedFd) {
        self.0.push(Item::Link { _open: link });
    }

    /// Its namespace would take it along, but only some time after we have ended.
    pub(super) fn delete_later(&mut self, device: Device) {
        self.0.push(Item::Device(device));
    }

    /// For changes to devices that are about to go, with their namespace.
    pub fn abandon(&mut self) {
        self.0.clear();
    }

    /// Each with its device's index.
    pub fn changes(&self) -> impl Iterator<Item = (u32, Change)> {
        self.0.iter().filter_map(|item| match item {
            Item::Change(device, change) => Some((device.ifindex, change.clone())),
            _ => None,
        })
    }

    /// Leaves the changes in force, and takes them out of the journal.
    pub fn keep(mut self) -> Result<()> {
        while let Some(item) = self.0.pop() {
            if let Item::Change(device, change) = item {
                device.forget(&change)?;
            }
        }
        Ok(())
    }

    /// Undoes all that it can. What it can't stays in the journal.
    pub fn undo_all(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        while let Some(item) = self.0.pop() {
            let undone = match item {
                Item::Link { .. } => Ok(()),
                Item::Change(device, change) => {
                    device.undo(&change).and_then(|_| device.forget(&change))
                }
                Item::Device(device) => device.delete(),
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
    /// The journal hears of a change first, so that no kill can come between the two.
    pub(super) fn make(
        &self,
        change: Change,
        apply: impl FnOnce() -> Result<()>,
        undo: &mut UndoStack,
    ) -> Result<()> {
        if let Some(journal) = &self.journal {
            journal.push(self.ifindex, &change)?;
        }
        if let Err(error) = apply() {
            self.forget(&change)?;
            return Err(error);
        }
        undo.0.push(Item::Change(self.clone(), change));
        Ok(())
    }

    /// For a change that the kernel is about to make, as a consequence of one of ours.
    pub(super) fn expect(&self, change: Change, undo: &mut UndoStack) -> Result<()> {
        self.make(change, || Ok(()), undo)
    }

    fn forget(&self, change: &Change) -> Result<()> {
        if let Some(journal) = &self.journal {
            journal.pop(self.ifindex, change)?;
        }
        Ok(())
    }

    /// Undoes what is still as we left it, and says what it did or left alone, if anything.
    /// Safe to repeat, and safe if the change was never made.
    pub(super) fn undo(&self, change: &Change) -> Result<Option<String>> {
        let undone = self.try_to_undo(change);
        if undone.is_err() && self.is_gone() {
            return Ok(None);
        }
        undone.with_context(|| format!("restoring {}", self.name))
    }

    fn try_to_undo(&self, change: &Change) -> Result<Option<String>> {
        let said_if = |was_done: bool, what: &str| was_done.then(|| what.to_string());
        Ok(match change {
            Change::Clsact => said_if(self.remove_clsact()?, "removed our clsact qdisc"),
            Change::Filter(direction) => {
                said_if(self.remove_filter(*direction)?, "removed our filter")
            }
            &Change::FirstFilter { handle } => {
                said_if(self.remove_first_filter(handle)?, "removed our filter")
            }
            Change::Address { own, peer } => said_if(
                self.remove_test_address(*own, *peer)?,
                "removed our address",
            ),
            Change::Up => said_if(self.set_down()?, "set it down again"),
            Change::Knob { was } => {
                said_if(self.restore_knob(was)?, "put the linearization knob back")
            }
            Change::Features { were } => self.restore_features(were)?,
            Change::SenderFeatures { were } => self.restore_sender(were)?,
            &Change::Mtu { was, set } => {
                let write = || self.set(|link| link.mtu(was));
                restore("MTU", self.mtu()?, was, set, write)?
            }
            &Change::Ipv6Mtu { was, set } => {
                let write = || Ok(std::fs::write(self.ipv6_mtu_file(), was.to_string())?);
                restore(
                    "IPv6 MTU",
                    self.ipv6_mtu().unwrap_or(was),
                    was,
                    Some(set),
                    write,
                )?
            }
        })
    }

    fn is_gone(&self) -> bool {
        self.link()
            .is_err_and(|error| sys::errno(&error) == Some(libc::ENODEV))
    }

    fn delete(&self) -> Result<()> {
        let request = rtnetlink::LinkUnspec::new_with_index(self.ifindex).build();
        match self.netns.netlink.change(Message::DelLink(request)) {
            Err(_) if self.is_gone() => Ok(()),
            deleted => deleted.with_context(|| format!("deleting {}", self.name)),
        }
    }

    /// Returns whether it was up.
    fn set_down(&self) -> Result<bool> {
        let was_up = self.is_up()?;
        self.set(|link| link.down())?;
        Ok(was_up)
    }

    /// Returns whether it had another value.
    fn restore_knob(&self, was: &str) -> Result<bool> {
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
            self.make(
                Change::Knob { was },
                || Ok(std::fs::write(&path, &wanted)?),
                undo,
            )?;
        }
        ensure!(
            std::fs::read_to_string(&path)?.trim() == wanted,
            "{KNOB} didn't take the value {wanted}"
        );
        Ok(())
    }
}

/// Puts back a number that is still as we `set` it.
fn restore(
    what: &str,
    now: u32,
    was: u32,
    set: Option<u32>,
    write: impl FnOnce() -> Result<()>,
) -> Result<Option<String>> {
    if now == was {
        return Ok(None);
    }
    if set.is_some_and(|set| set != now) {
        return Ok(Some(format!(
            "left the {what} at {now}, which someone else has set (it was {was})"
        )));
    }
    write()?;
    Ok(Some(format!("set the {what} from {now} back to {was}")))
}
