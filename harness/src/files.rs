//! Reading users' files within limits, and writing ours without ever leaving half of one.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;

use crate::error::ensure_usage;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

const OTHER_PACKERS: [(&[u8], &str); 4] = [
    (b"\xfd7zXZ\0", "xz"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"BZh91AY", "bzip2"),
    (b"\x04\x22\x4d\x18", "lz4"),
];

pub fn name_of(path: &Path) -> String {
    path.file_name()
        .unwrap_or(path.as_os_str())
        .to_string_lossy()
        .into_owned()
}

/// A path as seen from the current folder, unless it is absolute and leads elsewhere.
pub fn relative(path: &Path) -> Option<String> {
    let here = std::env::current_dir().ok()?;
    let absolute = here.join(path);
    absolute.strip_prefix(here).ok()?.to_str().map(String::from)
}

/// The file's content, unpacked if it is gzip.
pub fn open(path: &Path) -> Result<Box<dyn BufRead + Send>> {
    let cant_read = || format!("can't read {}", path.display());
    let mut reader = BufReader::new(File::open(path).with_context(cant_read)?);
    let start = reader.fill_buf().with_context(cant_read)?;
    if let Some((_, packer)) = OTHER_PACKERS
        .iter()
        .find(|(magic, _)| start.starts_with(magic))
    {
        bail!(
            "{} is packed with {packer}, and only gzip is read: unpack it with `{packer} -d`",
            path.display()
        );
    }
    if start.starts_with(&GZIP_MAGIC) {
        return Ok(Box::new(BufReader::new(MultiGzDecoder::new(reader))));
    }
    Ok(Box::new(reader))
}

pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let too_large = || {
        format!(
            "{} is over the limit of {} MiB",
            path.display(),
            limit >> 20
        )
    };
    ensure!(
        fs::metadata(path).map_or(0, |file| file.len()) <= limit,
        too_large()
    );
    let mut bytes = Vec::new();
    let read = open(path)?.take(limit + 1).read_to_end(&mut bytes);
    read.with_context(|| format!("{} is damaged or cut short", path.display()))?;
    ensure!(bytes.len() as u64 <= limit, too_large());
    Ok(bytes)
}

pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    let bytes = read_eight_bit(path, limit)?;
    Ok(String::from_utf8(bytes).unwrap_or_else(|error| latin1(error.as_bytes())))
}

/// A character for each byte.
pub fn latin1(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

/// A text file's own bytes without a byte order mark. Only UTF-16 is converted, to UTF-8.
pub fn read_eight_bit(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let bytes = read(path, limit)?;
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().map(|pair| unit(*pair)).collect();
        String::from_utf16_lossy(&units).into_bytes()
    };
    let mut text = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=255, 0, _, 0, ..] => utf16(&bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, 0, ..] => utf16(&bytes, u16::from_be_bytes),
        _ => bytes,
    };
    let mark = "\u{feff}".as_bytes();
    let marks = text
        .chunks(mark.len())
        .take_while(|start| *start == mark)
        .count();
    text.drain(..marks * mark.len());
    Ok(text)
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
    pub fn new(path: &Path) -> Result<Self> {
        let cant_write = || format!("can't write {}", path.display());
        let is_stream = match fs::metadata(path) {
            Ok(found) if found.is_dir() => bail!("{}: it is a folder", cant_write()),
            Ok(found) => !found.is_file(),
            Err(_) => false,
        };
        ensure!(
            !path.to_string_lossy().ends_with('/'),
            "{}: it names a folder",
            cant_write()
        );
        let mut destination = Self {
            path: path.into(),
            is_stream,
        };
        // Replacing a link would break it, so its target is replaced.
        if !is_stream
            && path.is_symlink()
            && let Ok(target) = fs::canonicalize(path)
        {
            destination.path = target;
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

    /// Replaces the file in one step, so a failure leaves the old one whole.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        let write = || -> std::io::Result<()> {
            if self.is_stream {
                return fs::write(&self.path, bytes);
            }
            let mut file = self.temporary()?;
            file.as_file_mut().write_all(bytes)?;
            file.as_file().sync_all()?;
            // The file is for whoever typed sudo. If that can't be arranged, root keeps it.
            let (uid, gid) = sudo_user().unzip();
            let _ = std::os::unix::fs::fchown(file.as_file(), uid, gid);
            file.persist(&self.path)
                .map(drop)
                .map_err(|failed| failed.error)
        };
        write().with_context(|| format!("can't write {}", self.path.display()))
    }
}

/// The user and group of whoever ran us through sudo.
pub fn sudo_user() -> Option<(u32, u32)> {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    id("SUDO_UID").zip(id("SUDO_GID"))
}

pub fn find_on_path(program: &str) -> Option<PathBuf> {
    let is_executable = |path: &PathBuf| {
        fs::metadata(path)
            .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path)
        .map(|folder| folder.join(program))
        .find(is_executable)
}

/// A one-line file of /proc or /sys, if it is there.
pub fn read_setting(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path)
        .ok()
        .map(|text| text.trim().to_string())
}
