//! Reads users' files up to a size limit, and writes ours atomically.

mod destination;
mod interruptible;

pub use destination::{Destination, FileKind, require_distinct};

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::signals;
use interruptible::InterruptibleFile;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub fn name_of(path: &Path) -> String {
    let name = path.file_name().unwrap_or(path.as_os_str());
    name.to_string_lossy().into()
}

/// The path relative to the current directory. `None` for an absolute path outside it.
pub fn relative(path: &Path) -> Option<String> {
    let here = std::env::current_dir().ok()?;
    let absolute = here.join(path);
    absolute.strip_prefix(here).ok()?.to_str().map(String::from)
}

/// Opens a file, and decompresses it if it is gzip.
pub fn open(path: &Path) -> Result<Box<dyn BufRead + Send>> {
    let cant_read = || format!("can't read {}", path.display());
    let file = InterruptibleFile::open_for_reading(path).with_context(cant_read)?;
    let mut reader = BufReader::new(file);
    let start = reader.fill_buf().with_context(cant_read)?;
    if start.starts_with(&GZIP_MAGIC) {
        return Ok(Box::new(BufReader::new(MultiGzDecoder::new(reader))));
    }
    Ok(Box::new(reader))
}

/// Streams the content to `reader`, and fails if it is longer than `limit` bytes.
fn read_with<T>(
    path: &Path,
    limit: u64,
    reader: impl FnOnce(&mut dyn Read) -> io::Result<T>,
) -> Result<T> {
    let name = path.display();
    let too_large = || format!("{name} is over the limit of {} MiB", limit >> 20);
    let size = fs::metadata(path).map_or(0, |file| file.len());
    ensure!(size <= limit, too_large());
    let mut content = open(path)?.take(limit + 1);
    let read = reader(&mut content);
    signals::check()?;
    ensure!(content.limit() > 0, too_large());
    read.with_context(|| format!("{name} is damaged or cut short"))
}

fn to_end(mut content: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    content.read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    read_with(path, limit, |content| to_end(content))
}

/// The first `length` bytes of the content, or none if the file can't be read.
pub fn read_prefix(path: &Path, length: u64) -> Vec<u8> {
    let start = open(path).and_then(|content| Ok(to_end(content.take(length))?));
    start.unwrap_or_default()
}

/// Reads UTF-8, or UTF-16 with a byte order mark. An invalid byte becomes U+FFFD.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    read_text_with(path, limit, |text| io::read_to_string(text))
}

/// Like [`read_text`], but streams the text to `reader`.
pub fn read_text_with<T>(
    path: &Path,
    limit: u64,
    reader: impl FnOnce(&mut dyn Read) -> io::Result<T>,
) -> Result<T> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.encoding(Some(encoding_rs::UTF_8));
    decoder.bom_override(true).strip_bom(true);
    read_with(path, limit, |content| reader(&mut decoder.build(content)))
}

/// Like [`read_text`], but keeps bytes that aren't UTF-8, as a patch must.
pub fn read_text_bytes(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.utf8_passthru(true).strip_bom(true);
    read_with(path, limit, |content| to_end(decoder.build(content)))
}

/// Tells one file's content from another's. It is no defence against forgery.
pub fn fingerprint(content: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(content);
    hasher.finish()
}

/// An anonymous file in memory, which disappears with its last descriptor.
pub fn memory_file() -> Result<fs::File> {
    let file = memfd_create("hookbench", MFdFlags::MFD_CLOEXEC).context("memfd_create")?;
    Ok(file.into())
}

/// The uid and gid of whoever ran us through sudo.
pub fn sudo_user() -> Option<(u32, u32)> {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    id("SUDO_UID").zip(id("SUDO_GID"))
}

/// The value in a one-line file of /proc or /sys, if it exists.
pub fn read_setting(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

/// The paths in a directory, or none if it can't be read.
pub fn dir_entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

/// Treats `ENOENT` as success.
pub fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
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
            assert_eq!(reading(&bytes, read_text_bytes).unwrap(), line);
        }
    }
}
