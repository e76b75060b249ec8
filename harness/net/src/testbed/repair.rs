//! Undoes what a killed run has left in a device's journal.

use std::sync::Arc;

use anyhow::{Result, bail};

use super::journal::{self, Journal};
use super::{Device, DeviceChange, Netns};

impl Device {
    /// Locks an existing device for one run. Returns what was done about a killed run's changes.
    pub fn claim(&mut self) -> Result<Option<String>> {
        let Some(journal) = Journal::lock(&self.netns, self.ifindex)? else {
            bail!("another hookbench is measuring or changing {}", self.name);
        };
        let repaired = self.repair(&journal)?;
        self.journal = Some(Arc::new(journal));
        Ok(repaired)
    }

    /// The MTU that it will have once [`Self::claim`] has undone a killed run's changes.
    pub fn mtu_after_repair(&self) -> Result<u32> {
        // If the journal can't be opened or read, `claim` reports why.
        let journal = Journal::lock(&self.netns, self.ifindex).ok().flatten();
        let entries = journal.iter().flat_map(Journal::left_over).flatten();
        let undo = |mtu, (ifindex, change)| match change {
            DeviceChange::Mtu { was, set } if ifindex == self.ifindex && mtu == set => was,
            _ => mtu,
        };
        Ok(entries.rev().fold(self.mtu()?, undo))
    }

    /// Undoes a change to this device or another in its namespace, and describes what was done.
    pub fn undo_on(&self, ifindex: u32, change: &DeviceChange) -> Result<Option<String>> {
        if ifindex == self.ifindex {
            return self.undo(change);
        }
        let Some(relative) = Self::unless_gone(&self.netns, ifindex)? else {
            return Ok(None);
        };
        let step = relative.undo(change)?;
        Ok(step.map(|step| format!("on {}, {step}", relative.name)))
    }

    /// Describes what was undone and what was left alone. `None` if the journal was empty.
    fn repair(&self, journal: &Journal) -> Result<Option<String>> {
        let entries = journal.left_over()?;
        let mut steps = Vec::new();
        for (ifindex, change) in entries.iter().rev() {
            steps.extend(self.undo_on(*ifindex, change)?);
        }
        journal.clear()?;
        if steps.is_empty() {
            steps.push("nothing was still changed".into());
        }
        Ok((!entries.is_empty()).then(|| steps.join("; ")))
    }
}

/// The devices of this namespace that a killed run left changed. With `repair`, restores them, and
/// appends to each name what was done.
pub fn left_changed(repair: bool) -> Result<Vec<String>> {
    let netns = Netns::current()?;
    let mut names = Vec::new();
    for ifindex in journal::kept_in(&netns)? {
        let Some(journal) = Journal::lock(&netns, ifindex)? else {
            continue;
        };
        let Some(device) = Device::unless_gone(&netns, ifindex)? else {
            journal.clear()?;
            continue;
        };
        if repair {
            let steps = device.repair(&journal)?;
            names.extend(steps.map(|steps| format!("{} ({steps})", device.name)));
        } else if !journal.left_over()?.is_empty() {
            names.push(device.name);
        }
    }
    Ok(names)
}
