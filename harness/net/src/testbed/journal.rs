//! A write-ahead log of the changes in force on an existing device, in case we are killed.
//!
//! Each device has one file, locked for the length of a run, with one change per line. Changes to
//! its upper and lower devices go there too. The file is in /run, which a reboot empties just as it
//! undoes the changes.

use std::fs::{self, File, TryLockError};
use std::io::{Seek, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};

use super::Netns;
use super::change::DeviceChange;
use hookbench_base::files;

/// A change, and the ifindex of the device to which it was made.
type JournalEntry = (u32, DeviceChange);

pub struct Journal {
    path: PathBuf,
    file: File,
    /// Each entry, with its offset in the file.
    entries: Mutex<Vec<(u64, JournalEntry)>>,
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
        let mut builder = fs::DirBuilder::new();
        builder.recursive(true).mode(0o700);
        builder.create(folder()).with_context(cant)?;
        let mut options = File::options();
        options.read(true).append(true).create(true);
        let file = options.open(&path).with_context(cant)?;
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

    pub(super) fn push(&self, entry: JournalEntry) -> Result<()> {
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let offset = self.file.metadata()?.len();
        let line = serde_json::to_string(&entry)? + "\n";
        if let Err(error) = (&self.file).write_all(line.as_bytes()) {
            self.file.set_len(offset)?;
            return Err(error).context(format!("can't write the journal {}", self.path.display()));
        }
        entries.push((offset, entry));
        Ok(())
    }

    /// Does nothing if a later change couldn't be undone: both then wait for a repair.
    pub(super) fn pop(&self, entry: &JournalEntry) -> Result<()> {
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((offset, _)) = entries.pop_if(|(_, last)| last == entry) {
            self.file.set_len(offset)?;
        }
        Ok(())
    }

    /// The entries that a killed run left. An incomplete line is a change that it never made.
    pub(super) fn left_over(&self) -> Result<Vec<JournalEntry>> {
        (&self.file).rewind()?;
        let text = std::io::read_to_string(&self.file)?;
        let lines = text
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        let entries: Result<_, _> = lines.map(serde_json::from_str).collect();
        entries.ok().with_context(|| {
            format!(
                "a killed run left changes in {}, which this hookbench can't read. Run `doctor \
                 --repair` of the one that made them, or undo them by hand and remove the file",
                self.path.display()
            )
        })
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

/// The ifindex of each device of this namespace that has a journal.
pub fn kept_in(netns: &Netns) -> Result<Vec<u32>> {
    let entries = match fs::read_dir(folder()) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("can't read {}", folder().display()))?,
    };
    let prefix = format!("{}-", netns.cookie()?);
    let paths = entries.map(|entry| Ok(entry?.path()));
    let ifindex = |path: &PathBuf| files::name_of(path).strip_prefix(&prefix)?.parse().ok();
    Ok(paths
        .collect::<Result<Vec<_>>>()?
        .iter()
        .filter_map(ifindex)
        .collect())
}
