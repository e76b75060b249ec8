//! Everything that we do to a device, each with its undoing.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Device;
use super::hooks::Direction;
use crate::sys;

const KNOB: &str = "xdpgeneric_linearize";

/// A change that the death of this process would not undo.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Clsact,
    Filter(Direction),
    Knob { was: String },
    Mtu { was: u32 },
    Features { were: BTreeMap<String, bool> },
}

enum Item {
    Link { _open: OwnedFd },
    Change(Device, Change),
}

/// Links and changes, undone in reverse order by `undo_all` or on drop.
#[derive(Default)]
#[must_use]
pub struct UndoStack(Vec<Item>);

impl UndoStack {
    pub(super) fn keep_link(&mut self, link: OwnedFd) {
        self.0.push(Item::Link { _open: link });
    }

    /// For changes to devices that are about to go, with their namespace.
    pub fn abandon(&mut self) {
        self.0.clear();
    }

    /// Undoes all that it can. What it can't stays in the journal.
    pub fn undo_all(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        while let Some(item) = self.0.pop() {
            if let Item::Change(device, change) = item {
                outcome = outcome.and(device.undo(&change).and_then(|()| device.forget(&change)));
            }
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
            journal.push(&change)?;
        }
        if let Err(error) = apply() {
            self.forget(&change)?;
            return Err(error);
        }
        undo.0.push(Item::Change(self.clone(), change));
        Ok(())
    }

    fn forget(&self, change: &Change) -> Result<()> {
        if let Some(journal) = &self.journal {
            journal.pop(change)?;
        }
        Ok(())
    }

    /// Safe to repeat, and safe if the change was never made.
    pub(super) fn undo(&self, change: &Change) -> Result<()> {
        let undone = match change {
            Change::Clsact => self.remove_clsact(),
            Change::Filter(direction) => self.remove_filter(*direction),
            Change::Knob { was } => match self.sysfs_file(KNOB) {
                Some(path) => std::fs::write(path, was).map_err(Into::into),
                None => Ok(()),
            },
            Change::Mtu { was } => self.set(|link| link.mtu(*was)),
            Change::Features { were } => self
                .ethtool()
                .request_features(|name| were.get(name).copied()),
        };
        let is_gone = || {
            self.link()
                .is_err_and(|error| sys::errno(&error) == Some(libc::ENODEV))
        };
        if undone.is_err() && is_gone() {
            return Ok(());
        }
        undone.with_context(|| format!("restoring {}", self.name))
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

    pub fn change_mtu(&self, mtu: u32, undo: &mut UndoStack) -> Result<()> {
        let was = self.mtu()?;
        if was == mtu {
            Ok(())
        } else {
            self.make(Change::Mtu { was }, || self.set(|link| link.mtu(mtu)), undo)
        }
    }

    /// Arranges for the offloads to be put back. Attaching generic XDP turns LRO off for good.
    pub fn guard_features(&self, undo: &mut UndoStack) -> Result<()> {
        let features = self
            .ethtool()
            .features()?
            .into_iter()
            .filter(|(_, feature)| feature.changeable);
        let were = features
            .map(|(name, feature)| (name, feature.requested))
            .collect();
        self.make(Change::Features { were }, || Ok(()), undo)
    }
}
