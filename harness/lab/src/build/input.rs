//! Reads the argument of `--patch`: a file, a folder or a quilt series.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::mail;
use super::series::{self, KernelPatch};
use hookbench_base::files;

const MAX_BYTES: u64 = 64 << 20;
const EXTENSIONS: [&str; 5] = ["patch", "diff", "eml", "mbox", "mbx"];

/// The patches to apply, in order.
pub fn read(path: &Path) -> Result<Vec<KernelPatch>> {
    let members = members(path)?;
    // A quilt series lists what its author chose, so none of its files supersedes another.
    let is_one_mailbox = path.is_dir() && !path.join("series").is_file();
    let mut patches = Vec::new();
    for file in members {
        let bytes = files::read_text_bytes(&file, MAX_BYTES)?;
        let mut found = mail::parse(&files::name_of(&file), &bytes);
        if !is_one_mailbox {
            found = found.and_then(series::select);
        }
        patches.extend(found.with_context(|| file.display().to_string())?);
    }
    if is_one_mailbox {
        patches = series::select(patches).with_context(|| path.display().to_string())?;
    }
    ensure!(!patches.is_empty(), "{} holds no patch", path.display());
    Ok(patches)
}

/// The files of a folder or a quilt series. Any other file is its own only member.
pub fn members(path: &Path) -> Result<Vec<PathBuf>> {
    if path.join("series").is_file() {
        return members(&path.join("series"));
    }
    if path.is_dir() {
        let entries = path.read_dir()?.map_ok(|entry| entry.path());
        let is_patch = |file: &PathBuf| {
            let extension = file.extension().unwrap_or_default();
            EXTENSIONS.iter().any(|known| extension == *known)
        };
        return Ok(entries
            .filter_ok(is_patch)
            .process_results(|all| all.sorted().collect())?);
    }
    // A pipe can be read only once.
    if !path.is_file() {
        return Ok(vec![path.into()]);
    }
    let text = files::read_text(path, MAX_BYTES)?;
    let mut listed = text
        .lines()
        .filter_map(|line| line.split('#').next()?.split_whitespace().next())
        .map(|name| path.with_file_name(name))
        .peekable();
    let is_series = !text.contains("\n@@ -")
        && (listed.peek().is_some_and(|first| first.is_file()) || path.ends_with("series"));
    Ok(if is_series {
        listed.collect()
    } else {
        vec![path.into()]
    })
}
