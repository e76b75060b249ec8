//! The exports on a device, and the changes that were made to it for them.
//!
//! The file lies beside the device's journal, whose lock guards it too. While `attach` works, its
//! changes are in the journal, so that a kill leaves them to be undone. They move here at its end.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::pins::Folder;
use hookbench_base::files::{self, Destination};
use hookbench_net::testbed::{self, Change, Device, Netns};

const FOLDER: &str = "attached";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Attachment {
    /// Of the object.
    pub checksum: u32,
    pub function: String,
    /// The object's absolute path.
    pub file: String,
    pub program_id: u32,
    /// Its name in bpffs.
    pub folder: String,
    pub needs_off: Vec<String>,
    /// The constants that don't have the object's value.
    pub set_constants: Vec<String>,
    /// Whether its sender must hand it no GSO skb.
    pub needs_segments: bool,
    pub is_complete: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Ledger {
    #[serde(skip)]
    path: PathBuf,
    /// Where the device was last seen: its namespace's cookie, and its index.
    place: (u64, u32),
    pub attachments: Vec<Attachment>,
    /// Each with the index of the device, which may be one below this one.
    pub changes: Vec<(u32, Change)>,
}

impl Ledger {
    pub fn of(device: &Device) -> Result<Self> {
        let mut ledger = Self::read(&Self::path_for(device)?)?;
        let place = (device.netns.cookie()?, device.ifindex);
        if ledger.place != place {
            // It has moved, and left the devices below it behind.
            let (_, before) = std::mem::replace(&mut ledger.place, place);
            ledger.changes.retain(|(ifindex, _)| *ifindex == before);
            for (ifindex, _) in &mut ledger.changes {
                *ifindex = device.ifindex;
            }
        }
        Ok(ledger)
    }

    fn path_for(device: &Device) -> Result<PathBuf> {
        let name = device.identity()?.to_string();
        Ok(testbed::journal_folder().join(FOLDER).join(name))
    }

    fn read(path: &Path) -> Result<Self> {
        let cant = || format!("can't read {}", path.display());
        let ledger = if path.exists() {
            serde_json::from_slice(&fs::read(path).with_context(cant)?).with_context(cant)?
        } else {
            Self::default()
        };
        Ok(Self {
            path: path.into(),
            ..ledger
        })
    }

    pub fn save(&self) -> Result<()> {
        if self.attachments.is_empty() && self.changes.is_empty() {
            return Ok(files::unless_absent(fs::remove_file(&self.path))?);
        }
        fs::create_dir_all(self.path.parent().unwrap_or(&self.path))?;
        // It lies in a folder that is ours alone.
        let kind = files::FileKind {
            name: "a record of attach",
            is_one: |_| true,
        };
        Destination::new(&self.path, kind)?.write(&serde_json::to_vec(self)?)
    }

    /// Takes that export off, and undoes the changes that no other needs. Says what it undid.
    pub fn remove(&mut self, device: &Device, program_id: u32) -> Result<Vec<String>> {
        let Some(at) = self
            .attachments
            .iter()
            .position(|known| known.program_id == program_id)
        else {
            return Ok(Vec::new());
        };
        let gone = self.attachments.remove(at);
        // The filter goes before the pins, so that it never runs with an empty program array.
        let filter = Change::FirstFilter { handle: program_id };
        device.undo_on(device.ifindex, &filter)?;
        self.changes.retain(|(_, change)| *change != filter);
        Folder::new(&gone.folder).remove()?;
        ensure!(
            gone.is_gone_from(device)?,
            "something else holds the link of {} (program {}) open or pinned. If it was attached in another mount \
             namespace, detach it there",
            gone.function,
            gone.program_id
        );

        let is_needed = |feature: &String| {
            let mut others = self.attachments.iter();
            others.any(|other| other.needs_off.contains(feature))
        };
        let (mut steps, mut kept) = (Vec::new(), Vec::new());
        for (ifindex, change) in std::mem::take(&mut self.changes).into_iter().rev() {
            let stays = match &change {
                Change::Features { were } => were.keys().any(is_needed),
                Change::SenderFeatures { .. } => {
                    self.attachments.iter().any(|other| other.needs_segments)
                }
                _ => !self.attachments.is_empty(),
            };
            if stays {
                kept.insert(0, (ifindex, change));
            } else {
                steps.extend(device.undo_on(ifindex, &change)?);
            }
        }
        self.changes = kept;
        self.save()?;
        Ok(steps)
    }

    /// A device takes its filters along when it goes, but not the pins.
    pub fn forget_deleted_devices(netns: &std::sync::Arc<Netns>) -> Result<()> {
        let paths = files::within(&testbed::journal_folder().join(FOLDER));
        // Another device's may be removed or rewritten meanwhile.
        for ledger in paths.flat_map(|path| Self::read(&path)) {
            let (cookie, ifindex) = ledger.place;
            let name = ledger
                .path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy();
            if cookie != netns.cookie()? || name.parse::<u64>().is_err() {
                continue;
            }
            let device = Device::unless_gone(netns, ifindex)?;
            let is_there = device
                .map(|device| Self::path_for(&device))
                .transpose()?
                .as_ref()
                == Some(&ledger.path);
            let mut folders = ledger
                .attachments
                .iter()
                .map(|known| Folder::new(&known.folder));
            if !is_there && !folders.clone().any(|folder| folder.has_attached_link()) {
                folders.try_for_each(|folder| folder.remove())?;
                fs::remove_file(&ledger.path)?;
            }
        }
        Ok(())
    }
}

impl Attachment {
    /// The kernel releases a link some time after its last pin is removed.
    fn is_gone_from(&self, device: &Device) -> Result<bool> {
        const STEP: std::time::Duration = std::time::Duration::from_millis(10);
        for _ in 0..500 {
            if !device.tc_programs()?.contains(&self.program_id) {
                return Ok(true);
            }
            std::thread::sleep(STEP);
        }
        Ok(false)
    }
}
