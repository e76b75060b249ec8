//! What the header of an x86 kernel image says.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use hookbench_base::files::FileKind;

pub const IMAGE: FileKind = FileKind {
    name: "a kernel image",
    is_one: |path| release(path).is_ok(),
};

/// The release in a bzImage's set-up header (Documentation/arch/x86/boot.rst).
pub fn release(image: &Path) -> Result<String> {
    const MAGIC_AT: usize = 0x202;
    const VERSION_POINTER_AT: usize = 0x20e;
    /// The pointer counts from here.
    const HEADER_AT: usize = 0x200;
    const BYTES_READ: u64 = 64 << 10;
    let mut head = Vec::new();
    let read = File::open(image).and_then(|file| file.take(BYTES_READ).read_to_end(&mut head));
    read.context("can't read it")?;
    ensure!(
        head.len() > VERSION_POINTER_AT + 2 && head[MAGIC_AT..].starts_with(b"HdrS"),
        "it is not a kernel image (an x86 bzImage)"
    );
    let pointer = u16::from_le_bytes([head[VERSION_POINTER_AT], head[VERSION_POINTER_AT + 1]]);
    let version = head
        .get(HEADER_AT + usize::from(pointer)..)
        .unwrap_or_default();
    let first_word = version
        .split(|&byte| byte <= b' ')
        .next()
        .unwrap_or_default();
    Ok(String::from_utf8_lossy(first_word).into())
}
