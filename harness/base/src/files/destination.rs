//! Writes a file without ever leaving half of one, and without destroying someone else's.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::patient::PatientFile;
use super::{name_of, sudo_user};
use crate::error::ensure_usage;

/// What is to be written, and so what may be replaced.
#[derive(Clone, Copy)]
pub struct FileKind {
    /// With its article.
    pub name: &'static str,
    pub is_one: fn(&Path) -> bool,
}

/// Refuses an output that is one of the inputs, or another output, under whatever name.
pub fn require_apart(outputs: &[&Path], inputs: &[PathBuf]) -> Result<()> {
    // One that doesn't exist yet is known by its folder and its name.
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
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty());
    folder.unwrap_or(Path::new("."))
}

/// A place to write to, checked before any time is spent on what goes there.
pub struct Destination {
    pub path: PathBuf,
    /// A device or a pipe, which must be written in place, and only once.
    pub is_stream: bool,
}

impl Destination {
    /// A file that is there already must be empty, or of the same `kind`.
    pub fn new(path: &Path, kind: FileKind) -> Result<Self> {
        let cant_write = || format!("can't write {}", path.display());
        let is_stream = match fs::metadata(path) {
            Ok(found) if found.is_dir() => bail!("{}: it is a folder", cant_write()),
            Ok(found) if found.file_type().is_block_device() => {
                bail!("{}: it is a disk", cant_write())
            }
            Ok(found) => !found.is_file(),
            Err(_) => false,
        };
        ensure!(
            !path.to_string_lossy().ends_with('/'),
            "{}: it names a folder",
            cant_write()
        );
        let is_taken = fs::metadata(path).is_ok_and(|found| found.is_file() && found.len() > 0);
        ensure_usage!(
            !is_taken || (kind.is_one)(path),
            "{} isn't {}, and writing there would destroy it: choose another name, or remove it",
            path.display(),
            kind.name
        );
        let mut destination = Self {
            path: path.into(),
            is_stream,
        };
        // Replacing a link would break it, so its target is replaced.
        if !is_stream && path.is_symlink() {
            let target = fs::canonicalize(path)
                .or_else(|_| fs::read_link(path).map(|target| folder_of(path).join(target)));
            destination.path = target.with_context(cant_write)?;
        }
        if !is_stream {
            let folder = folder_of(&destination.path);
            ensure!(
                folder.is_dir(),
                "{}: there is no folder {}",
                cant_write(),
                folder.display()
            );
            destination
                .temporary()
                .and_then(|mut file| file.write_all(b"\n"))
                .with_context(cant_write)?;
        }
        Ok(destination)
    }

    fn temporary(&self) -> std::io::Result<tempfile::NamedTempFile> {
        let mut builder = tempfile::Builder::new();
        builder
            .prefix(".hookbench")
            .permissions(fs::Permissions::from_mode(0o666));
        builder
            .tempfile_in(folder_of(&self.path))
            .map_err(|error| error.kind().into())
    }

    /// Replaces the file in one step, so a failure leaves the old one whole. It keeps its mode and owner.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        let write = || -> std::io::Result<()> {
            if self.is_stream {
                return PatientFile::to_write(&self.path)?.write_all(bytes);
            }
            let mut file = self.temporary()?;
            let replaced = fs::metadata(&self.path).ok();
            // A new file is for whoever typed sudo. If an owner can't be arranged, the writer keeps it.
            let owner = replaced.as_ref().map(|old| (old.uid(), old.gid()));
            let (uid, gid) = owner.or_else(sudo_user).unzip();
            let _ = std::os::unix::fs::fchown(file.as_file(), uid, gid);
            if let Some(old) = replaced {
                // Some file systems, such as FAT, have no modes to set.
                let _ = file.as_file().set_permissions(old.permissions());
            }
            file.as_file_mut().write_all(bytes)?;
            file.as_file().sync_all()?;
            file.persist(&self.path)
                .map(drop)
                .map_err(|failed| failed.error)
        };
        write().with_context(|| format!("can't write {}", self.path.display()))
    }
}
