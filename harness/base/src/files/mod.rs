//! Reading users' files within limits, and writing ours.

mod destination;
mod patient;

pub use destination::{Destination, FileKind, require_apart};

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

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

/// Gives the content to `reader`, unless it is longer than `limit`.
fn read_with<T>(
    path: &Path,
    limit: u64,
    reader: impl FnOnce(&mut dyn Read) -> std::io::Result<T>,
) -> Result<T> {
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
    let mut content = open(path)?.take(limit + 1);
    let read = reader(&mut content);
    signals::check()?;
    ensure!(content.limit() > 0, too_large());
    read.with_context(|| format!("{} is damaged or cut short", path.display()))
}

fn to_end(content: &mut dyn Read) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    content.read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    read_with(path, limit, to_end)
}

/// Up to `length` bytes from the start of the content. One that can't be read has none.
pub fn start_of(path: &Path, length: u64) -> Vec<u8> {
    let start = open(path).and_then(|content| Ok(to_end(&mut content.take(length))?));
    start.unwrap_or_default()
}

/// A byte that isn't UTF-8 becomes U+FFFD.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    read_text_with(path, limit, |text| std::io::read_to_string(text))
}

/// The same piece by piece.
pub fn read_text_with<T>(
    path: &Path,
    limit: u64,
    reader: impl FnOnce(&mut dyn Read) -> std::io::Result<T>,
) -> Result<T> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder
        .encoding(Some(encoding_rs::UTF_8))
        .bom_override(true);
    read_decoded(path, limit, &mut decoder, reader)
}

/// A text file's own bytes without a byte order mark. Only UTF-16 is converted, to UTF-8.
pub fn read_eight_bit(path: &Path, limit: u64) -> Result<Vec<u8>> {
    read_decoded(
        path,
        limit,
        DecodeReaderBytesBuilder::new().utf8_passthru(true),
        to_end,
    )
}

fn read_decoded<T>(
    path: &Path,
    limit: u64,
    decoder: &mut DecodeReaderBytesBuilder,
    reader: impl FnOnce(&mut dyn Read) -> std::io::Result<T>,
) -> Result<T> {
    const MARK: &[u8] = "\u{feff}".as_bytes();
    let read = read_with(path, limit, |content| {
        let mut text = decoder.strip_bom(true).build(content);
        let start = to_end(&mut text.by_ref().take(MARK.len() as u64))?;
        Ok(if start.iter().take(2).any(|&byte| byte == 0) {
            Err("is binary, UTF-32, or UTF-16 without a byte order mark: save it as UTF-8")
        } else if start == MARK {
            // A second mark would hide the first line of a diff or a configuration, without an error.
            Err("has two byte order marks: save it as UTF-8 without any")
        } else {
            Ok(reader(&mut start.chain(text))?)
        })
    });
    read?.map_err(|problem| anyhow!("{} {problem}", path.display()))
}

/// A file that lives in memory and has no name to leave behind.
pub fn memory_file() -> Result<std::fs::File> {
    use nix::sys::memfd::{MFdFlags, memfd_create};
    Ok(memfd_create("hookbench", MFdFlags::MFD_CLOEXEC)
        .context("memfd_create")?
        .into())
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
    fn utf16_without_a_mark_is_refused() {
        for bytes in [
            utf16("a=1\n", u16::to_le_bytes),
            utf16("a=1\n", u16::to_be_bytes),
        ] {
            let error = reading(&bytes, read_text).unwrap_err();
            assert!(error.to_string().contains("save it as UTF-8"));
        }
    }

    #[test]
    fn a_doubled_mark_never_hides_the_first_line() {
        let bytes = "\u{feff}\u{feff}a=1\n".as_bytes();
        assert_eq!(reading(bytes, read_text).unwrap(), "a=1\n");
        let error = reading(bytes, read_eight_bit).unwrap_err();
        assert!(error.to_string().contains("two byte order marks"));
    }
}
