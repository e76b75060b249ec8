//! The changes in force on someone else's device, kept on disk in case we are killed.
//!
//! There is one file per device, locked while a run has it, with one change a line.
//! It also holds the changes to the devices above and below. It lies
//! in /run, which a reboot empties just as it undoes the changes.

use std::fs::{self, File, TryLockError};
use std::io::{Seek, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Netns;
use super::change::Change;

pub struct Journal {
    path: PathBuf,
    file: File,
    ifindex: u32,
    /// Each change, with the file's length before it was written.
    entries: Mutex<Vec<(u64, Line)>>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Line {
    OfRelative { ifindex: u32, change: Change },
    Own(Change),
}

pub fn folder() -> PathBuf {
    std::env::var_os("HOOKBENCH_JOURNAL").map_or_else(|| "/run/hookbench".into(), PathBuf::from)
}

impl Journal {
    /// `None` while another run holds it.
    pub(super) fn lock(netns: &Netns, ifindex: u32) -> Result<Option<Self>> {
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
                ifindex,
                entries: Mutex::default(),
            })),
        }
    }

    fn line(&self, ifindex: u32, change: &Change) -> Line {
        let change = change.clone();
        if ifindex == self.ifindex {
            Line::Own(change)
        } else {
            Line::OfRelative { ifindex, change }
        }
    }

    pub(super) fn push(&self, ifindex: u32, change: &Change) -> Result<()> {
        let line = self.line(ifindex, change);
        let length = self.file.metadata()?.len();
        if let Err(error) =
            (&self.file).write_all((serde_json::to_string(&line)? + "\n").as_bytes())
        {
            self.file.set_len(length)?;
            return Err(error)
                .with_context(|| format!("can't write the journal {}", self.path.display()));
        }
        self.entries
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push((length, line));
        Ok(())
    }

    /// Does nothing if a later change couldn't be undone: both then wait for a repair.
    pub(super) fn pop(&self, ifindex: u32, change: &Change) -> Result<()> {
        let popped = self
            .entries
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .pop_if(|(_, last)| *last == self.line(ifindex, change));
        if let Some((length, _)) = popped {
            self.file.set_len(length)?;
        }
        Ok(())
    }

    /// What a killed run left. A line that it didn't finish names a change that it never made.
    pub(super) fn left_over(&self) -> Result<Vec<Line>> {
        (&self.file).rewind()?;
        let text = std::io::read_to_string(&self.file)?;
        Ok(text
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect())
    }

    pub(super) fn clear(&self) -> Result<()> {
        Ok(self.file.set_len(0)?)
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if self.file.metadata().is_ok_and(|file| file.len() == 0) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// The index of each device that has a journal, among those of this namespace.
pub fn kept_in(netns: &Netns) -> Result<Vec<u32>> {
    let entries = match fs::read_dir(folder()) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("can't read {}", folder().display()))?,
    };
    let prefix = format!("{}-", netns.cookie()?);
    let mut indices = Vec::new();
    for entry in entries {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let index = name.strip_prefix(&prefix);
        indices.extend(index.and_then(|index| index.parse::<u32>().ok()));
    }
    Ok(indices)
}
