//! The changes in force on someone else's device, kept on disk in case we are killed.
//!
//! There is one file per device, locked while a run has it, with one change a line. It lies
//! in /run, which a reboot empties just as it undoes the changes.

use std::fs::{self, File, TryLockError};
use std::io::{Seek, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail};

use super::changes::Change;
use super::{Device, Netns};
use crate::sys;

pub struct Journal {
    path: PathBuf,
    file: File,
    /// Each change, with the file's length before it was written.
    entries: Mutex<Vec<(u64, Change)>>,
}

fn folder() -> PathBuf {
    std::env::var_os("HOOKBENCH_JOURNAL").map_or_else(|| "/run/hookbench".into(), PathBuf::from)
}

impl Journal {
    /// `None` while another run holds it.
    fn lock(netns: &Netns, ifindex: u32) -> Result<Option<Self>> {
        let path = folder().join(format!("{}-{ifindex}", netns.cookie()?));
        let cant = || {
            format!(
                "can't keep a journal in {} (HOOKBENCH_JOURNAL names another folder)",
                folder().display()
            )
        };
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder())
            .with_context(cant)?;
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(&path)
            .with_context(cant)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(cant),
            // Its last holder removed it between our open and our lock.
            Ok(()) if file.metadata()?.nlink() == 0 => Self::lock(netns, ifindex),
            Ok(()) => Ok(Some(Self {
                path,
                file,
                entries: Mutex::default(),
            })),
        }
    }

    pub(super) fn push(&self, change: &Change) -> Result<()> {
        let length = self.file.metadata()?.len();
        if let Err(error) =
            (&self.file).write_all((serde_json::to_string(change)? + "\n").as_bytes())
        {
            self.file.set_len(length)?;
            return Err(error)
                .with_context(|| format!("can't write the journal {}", self.path.display()));
        }
        self.entries
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push((length, change.clone()));
        Ok(())
    }

    /// Does nothing if a later change couldn't be undone: both then wait for a repair.
    pub(super) fn pop(&self, change: &Change) -> Result<()> {
        let popped = self
            .entries
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .pop_if(|(_, last)| last == change);
        if let Some((length, _)) = popped {
            self.file.set_len(length)?;
        }
        Ok(())
    }

    /// What a killed run left. A line that it didn't finish names a change that it never made.
    fn left_over(&self) -> Result<Vec<Change>> {
        (&self.file).rewind()?;
        let text = std::io::read_to_string(&self.file)?;
        Ok(text
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect())
    }

    /// Returns how many changes there were to undo.
    fn repair(&self, device: &Device) -> Result<usize> {
        let changes = self.left_over()?;
        changes
            .iter()
            .rev()
            .try_for_each(|change| device.undo(change))?;
        self.file.set_len(0)?;
        Ok(changes.len())
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if self.file.metadata().is_ok_and(|file| file.len() == 0) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Device {
    /// Takes an existing device for one run. Returns how many changes of a killed run it undid.
    pub fn claim(&mut self) -> Result<usize> {
        let Some(journal) = Journal::lock(&self.netns, self.ifindex)? else {
            bail!("another hookbench is measuring {}", self.name);
        };
        let repaired = journal.repair(self)?;
        self.journal = Some(Arc::new(journal));
        Ok(repaired)
    }
}

/// The devices of this namespace that a killed run left changed. With `repair`, restores them.
pub fn left_changed(repair: bool) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder()) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("can't read {}", folder().display()))?,
    };
    let netns = Netns::current()?;
    let prefix = format!("{}-", netns.cookie()?);
    let mut names = Vec::new();
    for entry in entries {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let Some(ifindex) = name
            .strip_prefix(&prefix)
            .and_then(|index| index.parse().ok())
        else {
            continue;
        };
        let Some(journal) = Journal::lock(&netns, ifindex)? else {
            continue;
        };
        match Device::with_index(&netns, ifindex) {
            Err(error) if sys::errno(&error) == Some(libc::ENODEV) => journal.file.set_len(0)?,
            device => {
                let device = device?;
                let changes = if repair {
                    journal.repair(&device)?
                } else {
                    journal.left_over()?.len()
                };
                if changes > 0 {
                    names.push(device.name);
                }
            }
        }
    }
    Ok(names)
}
