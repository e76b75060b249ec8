//! Writes a file atomically, and never over an input or an unrelated file.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::interruptible::InterruptibleFile;
use super::{name_of, sudo_user};
use crate::error::ensure_usage;

/// The type of an output. Only an existing file of the same type may be overwritten.
#[derive(Clone, Copy)]
pub struct FileKind {
    /// For messages, such as "a kernel image".
    pub name: &'static str,
    pub matches: fn(&Path) -> bool,
}

/// Refuses an output that is the same file as an input or another output, even through a link.
pub fn require_distinct(outputs: &[&Path], inputs: &[PathBuf]) -> Result<()> {
    // A file that doesn't exist yet is identified by its directory's inode and its name.
    let identity = |path: &Path| match fs::metadata(path) {
        Ok(file) => file.is_file().then(|| (file.dev(), file.ino(), None)),
        Err(_) => {
            let folder = fs::metadata(folder_of(path)).ok()?;
            Some((folder.dev(), folder.ino(), Some(name_of(path))))
        }
    };
    for (index, output) in outputs.iter().enumerate() {
        let Some(own) = identity(output) else {
            continue;
        };
        let is_same = |other: &Path| identity(other).as_ref() == Some(&own);
        let name = output.display();
        ensure_usage!(
            !inputs.iter().any(|input| is_same(input)),
            "{name} is an input, and writing there would destroy it: choose another name"
        );
        ensure_usage!(
            !outputs[..index].iter().any(|other| is_same(other)),
            "{name} is given for two outputs"
        );
    }
    Ok(())
}

fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(folder) if folder != "" => folder,
        _ => Path::new("."),
    }
}

/// An output path, checked before any time is spent on producing the output.
pub struct Destination {
    pub path: PathBuf,
    /// A device or a pipe, which must be written in place, and only once.
    pub is_stream: bool,
}

impl Destination {
    /// An existing file must be empty, or of the same `kind`.
    pub fn new(path: &Path, kind: FileKind) -> Result<Self> {
        let name = path.display();
        let cant = format!("can't write {name}");
        let mut destination = Self {
            path: path.into(),
            is_stream: false,
        };
        if let Ok(existing) = fs::metadata(path) {
            let file_type = existing.file_type();
            ensure!(!file_type.is_dir(), "{cant}: it is a folder");
            ensure!(!file_type.is_block_device(), "{cant}: it is a disk");
            if !file_type.is_file() {
                destination.is_stream = true;
                return Ok(destination);
            }
            ensure_usage!(
                existing.len() == 0 || (kind.matches)(path),
                "{name} isn't {}, and writing there would destroy it: choose another name, or remove it",
                kind.name
            );
        }
        let has_slash = path.to_string_lossy().ends_with('/');
        ensure!(!has_slash, "{cant}: it names a folder");
        // Renaming over a symlink would break it, so its target is replaced, even if it dangles.
        if let Ok(target) = fs::read_link(path) {
            destination.path = fs::canonicalize(path).unwrap_or(folder_of(path).join(target));
        }
        let folder = folder_of(&destination.path);
        let shown = folder.display();
        ensure!(folder.is_dir(), "{cant}: there is no folder {shown}");
        let trial = destination.temporary();
        trial
            .and_then(|mut file| file.write_all(b"\n"))
            .context(cant)?;
        Ok(destination)
    }

    fn temporary(&self) -> io::Result<tempfile::NamedTempFile> {
        tempfile::Builder::new()
            .prefix(".hookbench")
            .permissions(fs::Permissions::from_mode(0o666))
            .tempfile_in(folder_of(&self.path))
            .map_err(|error| error.kind().into())
    }

    /// Replaces the file atomically, so a failure leaves the old one intact. Keeps its mode and owner.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        let write = || -> io::Result<()> {
            if self.is_stream {
                return InterruptibleFile::open_for_writing(&self.path)?.write_all(bytes);
            }
            let mut file = self.temporary()?;
            let replaced = fs::metadata(&self.path).ok();
            // A new file belongs to whoever typed sudo. If chown fails, it stays ours.
            let owner = replaced.as_ref().map(|old| (old.uid(), old.gid()));
            let (uid, gid) = owner.or_else(sudo_user).unzip();
            let _ = std::os::unix::fs::fchown(file.as_file(), uid, gid);
            if let Some(old) = replaced {
                // Some file systems, such as FAT, have no modes to set.
                let _ = file.as_file().set_permissions(old.permissions());
            }
            file.as_file_mut().write_all(bytes)?;
            file.as_file().sync_all()?;
            file.persist(&self.path)?;
            Ok(())
        };
        write().with_context(|| format!("can't write {}", self.path.display()))
    }
}
