//! The state file of a device: the exports on it, and the changes that were made to it for them.
//!
//! The file is next to the device's undo journal, whose lock also protects it. While `attach` runs,
//! its changes are in the journal, so they are undone if it is killed. They move here when it is done.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::pins::PinDir;
use hookbench_base::files::{self, Destination};
use hookbench_net::program::live::Original;
use hookbench_net::testbed::{self, Device, DeviceChange, Netns};

const STATE_DIR: &str = "attached";
/// The kernel releases a link asynchronously after its last pin is removed.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AttachedExport {
    /// The object file's CRC-32.
    pub checksum: u32,
    pub function: String,
    /// The object file's absolute path.
    pub file: String,
    pub program_id: u32,
    /// The name of its [`PinDir`].
    pub pin_dir: String,
    /// The device features that must stay off, by ethtool's names.
    pub needs_off: Vec<String>,
    /// The constants whose values aren't the object's.
    pub changed_constants: Vec<String>,
    /// Whether the sending device must not pass it GSO skbs.
    pub needs_gso_off: bool,
    pub is_complete: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct AttachState {
    #[serde(skip)]
    path: PathBuf,
    // Where the device was last seen.
    netns_cookie: u64,
    ifindex: u32,
    pub exports: Vec<AttachedExport>,
    /// Each with the ifindex of the device that was changed, which may be a lower device.
    pub changes: Vec<(u32, DeviceChange)>,
}

/// Locks the device, reads its state, and rolls back any `attach` that was killed.
pub fn lock(name: &str) -> Result<(Device, AttachState)> {
    let netns = Netns::current()?;
    clean_up_deleted_devices(&netns)?;
    let mut device = Device::find(&netns, name)?;
    device.claim()?;
    let mut state = AttachState::read(path_for(&device)?)?;
    let (cookie, ifindex) = (device.netns.cookie()?, device.ifindex);
    if (state.netns_cookie, state.ifindex) != (cookie, ifindex) {
        // It has moved to another namespace, without its lower devices.
        state.changes.retain(|change| change.0 == state.ifindex);
        state
            .changes
            .iter_mut()
            .for_each(|change| change.0 = ifindex);
        (state.netns_cookie, state.ifindex) = (cookie, ifindex);
    }
    for export in state.exports.clone().iter().filter(|one| !one.is_complete) {
        state.remove(&device, export.program_id)?;
    }
    Ok((device, state))
}

fn path_for(device: &Device) -> Result<PathBuf> {
    let name = device.identity()?.to_string();
    Ok(testbed::journal_folder().join(STATE_DIR).join(name))
}

/// Deleting a device removes its filters, but leaves the pins and the state file.
fn clean_up_deleted_devices(netns: &Arc<Netns>) -> Result<()> {
    let paths = files::dir_entries(&testbed::journal_folder().join(STATE_DIR));
    // Errors are ignored, as another process may be removing or rewriting another device's file.
    for state in paths.flat_map(AttachState::read) {
        let name = state.path.file_name().unwrap_or_default().to_string_lossy();
        if state.netns_cookie != netns.cookie()? || name.parse::<u64>().is_err() {
            continue;
        }
        if let Some(device) = Device::unless_gone(netns, state.ifindex)?
            && path_for(&device)? == state.path
        {
            continue;
        }
        let mut pin_dirs = state.exports.iter().map(|one| PinDir::new(&one.pin_dir));
        if !pin_dirs.clone().any(|dir| dir.has_attached_link()) {
            pin_dirs.try_for_each(|dir| dir.remove())?;
            fs::remove_file(&state.path)?;
        }
    }
    Ok(())
}

impl AttachState {
    /// The original's entry, if it is itself an export on this device.
    pub fn export_that_is(&self, original: &Original) -> Option<&AttachedExport> {
        self.exports.iter().find(|export| match original {
            Original::Loaded(programs, _) => programs[0].id == export.program_id,
            Original::Pins(dir) => *dir == PinDir::new(&export.pin_dir).maps(),
        })
    }

    fn read(path: PathBuf) -> Result<Self> {
        let cant = || format!("can't read {}", path.display());
        let state = if path.exists() {
            serde_json::from_slice(&fs::read(&path).with_context(cant)?).with_context(cant)?
        } else {
            Self::default()
        };
        Ok(Self { path, ..state })
    }

    pub fn save(&self) -> Result<()> {
        if self.exports.is_empty() && self.changes.is_empty() {
            return Ok(files::ignore_not_found(fs::remove_file(&self.path))?);
        }
        fs::create_dir_all(self.path.parent().unwrap_or(&self.path))?;
        // The directory is ours alone, so any file in it may be overwritten.
        let kind = files::FileKind {
            name: "a state file of attach",
            matches: |_| true,
        };
        Destination::new(&self.path, kind)?.write(&serde_json::to_vec(self)?)
    }

    /// Detaches an export, and undoes the changes that no other export needs. Describes each of those.
    pub fn remove(&mut self, device: &Device, program_id: u32) -> Result<Vec<String>> {
        let is_it = |export: &mut AttachedExport| export.program_id == program_id;
        let Some(export) = self.exports.extract_if(.., is_it).next() else {
            return Ok(Vec::new());
        };
        // Remove the filter before the pins, so that it never runs with an empty program array.
        let filter = DeviceChange::FirstFilter { handle: program_id };
        device.undo_on(device.ifindex, &filter)?;
        self.changes.retain(|(_, change)| *change != filter);
        PinDir::new(&export.pin_dir).remove()?;
        let deadline = Instant::now() + RELEASE_TIMEOUT;
        while device.tc_programs()?.contains(&program_id) {
            ensure!(
                Instant::now() < deadline,
                "something else holds the link of {} (program {program_id}) open or pinned. If it was \
                 attached in another mount namespace, detach it there",
                export.function
            );
            std::thread::sleep(Duration::from_millis(10));
        }

        let is_needed_by = |other: &AttachedExport, change: &DeviceChange| match change {
            DeviceChange::Features { were } => {
                were.keys().any(|name| other.needs_off.contains(name))
            }
            DeviceChange::SenderFeatures { .. } => other.needs_gso_off,
            _ => true,
        };
        let (needed, unneeded) = std::mem::take(&mut self.changes)
            .into_iter()
            .partition(|(_, change)| self.exports.iter().any(|one| is_needed_by(one, change)));
        self.changes = needed;
        let mut steps = Vec::new();
        for (ifindex, change) in unneeded.iter().rev() {
            steps.extend(device.undo_on(*ifindex, change)?);
        }
        self.save()?;
        Ok(steps)
    }
}
