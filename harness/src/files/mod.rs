//! Reading users' files within limits, and writing ours without ever leaving half of one.

mod patient;

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use crate::error::ensure_usage;
use crate::signals;
use patient::PatientFile;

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
    let mut reader = BufReader::new(PatientFile::to_read(path).with_context(cant_read)?);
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
    signals::check()?;
    read.with_context(|| format!("{} is damaged or cut short", path.display()))?;
    ensure!(bytes.len() as u64 <= limit, too_large());
    Ok(bytes)
}

/// A byte that isn't UTF-8 becomes U+FFFD.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    Ok(String::from_utf8_lossy(&read_eight_bit(path, limit)?).into_owned())
}

/// A text file's own bytes without a byte order mark. Only UTF-16 is converted, to UTF-8.
pub fn read_eight_bit(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(&read(path, limit)?[..])
        .read_to_end(&mut text)?;
    ensure!(
        !text.iter().take(2).any(|&byte| byte == 0),
        "{} is binary, UTF-32, or UTF-16 without a byte order mark: save it as UTF-8",
        path.display()
    );
    // A second mark would hide the first line of a diff or a configuration, without an error.
    ensure!(
        !text.starts_with("\u{feff}".as_bytes()),
        "{} has two byte order marks: save it as UTF-8 without any",
        path.display()
    );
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
                return PatientFile::to_write(&self.path)?.write_all(bytes);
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

/// What a folder holds. One that can't be read holds nothing.
pub fn within(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

/// Takes a file's absence for success.
pub fn unless_absent(done: std::io::Result<()>) -> std::io::Result<()> {
    match done {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        done => done,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading<T>(bytes: &[u8], read: fn(&Path, u64) -> Result<T>) -> Result<T> {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, bytes)?;
        read(file.path(), 1 << 20)
    }

    fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(unit).collect()
    }

    #[test]
    fn a_byte_order_mark_names_the_encoding_and_is_dropped() {
        let marked = "\u{feff}a=1 # größe\n";
        for bytes in [
            marked.into(),
            utf16(marked, u16::to_le_bytes),
            utf16(marked, u16::to_be_bytes),
        ] {
            assert_eq!(reading(&bytes, read_text).unwrap(), "a=1 # größe\n");
        }
    }

    #[test]
    fn a_stray_byte_harms_no_other_and_stays_in_a_patch() {
        let line = b"\xc3\xa9=1 # gr\xf6\n";
        for bytes in [line.into(), [b"\xef\xbb\xbf", &line[..]].concat()] {
            assert_eq!(reading(&bytes, read_text).unwrap(), "é=1 # gr\u{fffd}\n");
            assert_eq!(reading(&bytes, read_eight_bit).unwrap(), line);
        }
    }

    #[test]
    fn utf16_without_a_mark_and_a_doubled_mark_are_refused() {
        for bytes in [
            utf16("a=1\n", u16::to_le_bytes),
            utf16("a=1\n", u16::to_be_bytes),
            "\u{feff}\u{feff}a=1\n".into(),
        ] {
            let error = reading(&bytes, read_text).unwrap_err();
            assert!(error.to_string().contains("save it as UTF-8"));
        }
    }
}
