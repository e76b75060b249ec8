//! The subjects of a kernel's patches, kept after its bzImage so that they go wherever the file does.
//!
//! The trailer is UTF-8 text, its length and its CRC-32 as little-endian 32-bit numbers, and `MAGIC`.
//! A bzImage knows its own length, so what follows it does no harm: a Secure Boot signature is there too.

use anyhow::{Context, Result};

const MAGIC: &[u8] = b"hookbench patches\n";

fn checksum(text: &[u8]) -> [u8; 4] {
    let mut crc = flate2::Crc::new();
    crc.update(text);
    crc.sum().to_le_bytes()
}

/// An image without patches stays as it is.
pub fn append(image: &mut Vec<u8>, subjects: &[&str]) -> Result<()> {
    if !subjects.is_empty() {
        let text = subjects.join("; ").into_bytes();
        let length = u32::try_from(text.len())?.to_le_bytes();
        image.extend([&text[..], &length, &checksum(&text), MAGIC].concat());
    }
    Ok(())
}

/// The subjects joined by "; ", or `None` for an image that has no trailer.
pub fn read(image: &[u8]) -> Result<Option<String>> {
    let Some(rest) = image.strip_suffix(MAGIC) else {
        return Ok(None);
    };
    let text =
        checked_text(rest).context("the list of patches at its end is damaged: build it again")?;
    Ok(Some(text.into()))
}

fn checked_text(bytes: &[u8]) -> Option<&str> {
    let (rest, sum) = bytes.split_last_chunk()?;
    let (rest, length) = rest.split_last_chunk()?;
    let start = rest
        .len()
        .checked_sub(u32::from_le_bytes(*length) as usize)?;
    let text = &rest[start..];
    str::from_utf8(text).ok().filter(|_| checksum(text) == *sum)
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: &[u8] = b"kernel";

    fn image(subjects: &[&str]) -> Vec<u8> {
        let mut image = KERNEL.to_vec();
        append(&mut image, subjects).unwrap();
        image
    }

    #[test]
    fn subjects_come_back_and_no_patches_leave_no_trace() {
        let patched = image(&["net: größe", "b.diff"]);
        assert!(patched.starts_with(KERNEL));
        assert_eq!(read(&patched).unwrap().unwrap(), "net: größe; b.diff");
        assert_eq!(image(&[]), KERNEL);
        assert_eq!(read(KERNEL).unwrap(), None);
    }

    #[test]
    fn a_damaged_trailer_names_nothing() {
        let whole = image(&["net: größe"]);
        let names_nothing = |image: &[u8]| !matches!(read(image), Ok(Some(_)));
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
