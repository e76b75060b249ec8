//! An x86 kernel image: the release in its header, and the trailer in which we list its patches.
//!
//! The trailer is UTF-8 text, its length and its CRC-32 as little-endian `u32`s, and `TRAILER_MAGIC`.
//! A bzImage knows its own length, so appending to it is harmless. Secure Boot signatures do the same.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use hookbench_base::files::FileKind;

pub const IN_BUILD_TREE: &str = "arch/x86/boot/bzImage";
pub const FILE_KIND: FileKind = FileKind {
    name: "a kernel image",
    matches: |path| release(path).is_ok(),
};
const TRAILER_MAGIC: &[u8] = b"hookbench patches\n";

/// The release in the setup header (Documentation/arch/x86/boot.rst).
pub fn release(path: &Path) -> Result<String> {
    const MAGIC_OFFSET: usize = 0x202;
    const KERNEL_VERSION_OFFSET: usize = 0x20e;
    /// `kernel_version` points this far before the string.
    const POINTER_BASE: usize = 0x200;
    const MAX_SETUP_BYTES: u64 = 64 << 10;
    let mut setup = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_SETUP_BYTES).read_to_end(&mut setup));
    read.context("can't read it")?;
    ensure!(
        setup.len() > KERNEL_VERSION_OFFSET + 2 && setup[MAGIC_OFFSET..].starts_with(b"HdrS"),
        "it is not a kernel image (an x86 bzImage)"
    );
    let pointer = u16::from_le_bytes(setup[KERNEL_VERSION_OFFSET..][..2].try_into()?);
    let version = setup.iter().skip(POINTER_BASE + usize::from(pointer));
    let first_word = version.take_while(|byte| byte.is_ascii_graphic());
    Ok(first_word.map(|&byte| char::from(byte)).collect())
}

fn crc32(text: &[u8]) -> [u8; 4] {
    let mut crc = flate2::Crc::new();
    crc.update(text);
    crc.sum().to_le_bytes()
}

/// An image without patches gets no trailer.
pub fn append_patch_titles(image: &mut Vec<u8>, titles: &str) -> Result<()> {
    let text = titles.as_bytes();
    if !text.is_empty() {
        let length = u32::try_from(text.len())?.to_le_bytes();
        image.extend([text, &length, &crc32(text), TRAILER_MAGIC].concat());
    }
    Ok(())
}

/// `None` for an image without a trailer.
pub fn patch_titles(image: &[u8]) -> Result<Option<String>> {
    let damaged = "the list of patches at its end is damaged: build it again";
    let rest = image.strip_suffix(TRAILER_MAGIC);
    rest.map(|rest| trailer_text(rest).context(damaged))
        .transpose()
}

fn trailer_text(bytes: &[u8]) -> Option<String> {
    let (rest, crc) = bytes.split_last_chunk()?;
    let (rest, length) = rest.split_last_chunk()?;
    let length = u32::from_le_bytes(*length) as usize;
    let text = &rest[rest.len().checked_sub(length)?..];
    String::from_utf8(text.into())
        .ok()
        .filter(|_| crc32(text) == *crc)
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: &[u8] = b"kernel";

    fn image(subjects: &[&str]) -> Vec<u8> {
        let mut image = KERNEL.to_vec();
        append_patch_titles(&mut image, &subjects.join("; ")).unwrap();
        image
    }

    #[test]
    fn subjects_come_back_and_no_patches_leave_no_trace() {
        let patched = image(&["net: größe", "b.diff"]);
        assert!(patched.starts_with(KERNEL));
        assert_eq!(
            patch_titles(&patched).unwrap().unwrap(),
            "net: größe; b.diff"
        );
        assert_eq!(image(&[]), KERNEL);
        assert_eq!(patch_titles(KERNEL).unwrap(), None);
    }

    #[test]
    fn a_damaged_trailer_names_nothing() {
        let whole = image(&["net: größe"]);
        let names_nothing = |image: &[u8]| !matches!(patch_titles(image), Ok(Some(_)));
        for at in KERNEL.len()..whole.len() {
            assert!(names_nothing(&whole[..at]) && names_nothing(&whole[at + 1..]));
            for bit in 0..8 {
                let mut damaged = whole.clone();
                damaged[at] ^= 1 << bit;
                assert!(names_nothing(&damaged), "bit {bit} of byte {at}");
            }
        }
    }
}
