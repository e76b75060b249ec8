//! Applies patches with GNU patch, to copies of only the files that they name.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::diff::FileDiff;
use super::mbox;
use super::series::Patch;
use hookbench_base::terminal;
use hookbench_net::child::Child;
use hookbench_net::sys::Confinement;

/// Each changed file's bytes and mode, or `None` for one that is deleted.
pub type Changes = BTreeMap<PathBuf, Option<(Vec<u8>, u32)>>;

pub fn apply(patches: &[Patch], source: &Path, fuzz: u8) -> Result<Changes> {
    let scratch = tempfile::tempdir()?;
    let stage = scratch.path().join("tree");
    let mut staged = BTreeSet::new();
    fs::create_dir(&stage)?;
    for patch in patches {
        for diff in &patch.diffs {
            let exists = |strip| {
                paths(diff, strip)
                    .any(|path| source.join(&path).is_file() || stage.join(&path).is_file())
            };
            let strip = usize::from(exists(1) || !exists(0));
            for path in paths(diff, strip) {
                if staged.insert(path.clone()) && source.join(&path).is_file() {
                    let copy = stage.join(&path);
                    fs::create_dir_all(copy.parent().unwrap_or(&stage))?;
                    fs::copy(source.join(&path), &copy)?;
                    fs::set_permissions(
                        &copy,
                        fs::Permissions::from_mode(
                            fs::metadata(&copy)?.permissions().mode() | 0o200,
                        ),
                    )?;
                }
            }
            let file = paths(diff, strip).last().unwrap_or_default();
            fs::write(scratch.path().join("diff"), mbox::bytes_of(&diff.text))?;
            let fuzzy = apply_one(&stage, strip, fuzz).with_context(|| {
                format!(
                    "{} doesn't apply to {}, so nothing was built",
                    patch.name,
                    file.display()
                )
            })?;
            for hunk in fuzzy {
                terminal::warn(format_args!(
                    "{}, {}: {hunk} Check that it is in the right place",
                    patch.name,
                    file.display()
                ));
            }
        }
        terminal::note(format_args!("applied {}", patch.name));
    }
    let content = |path: &Path| {
        Some((
            fs::read(path).ok()?,
            fs::metadata(path).ok()?.permissions().mode(),
        ))
    };
    Ok(staged
        .into_iter()
        .map(|path| (content(&stage.join(&path)), path))
        .map(|(content, path)| (path, content))
        .collect())
}

fn paths(diff: &FileDiff, strip: usize) -> impl Iterator<Item = PathBuf> {
    diff.paths
        .iter()
        .map(move |path| Path::new(path).components().skip(strip).collect())
}

/// Returns what `patch` said of each hunk that needed fuzz: one in the wrong place would build, and
/// measure something else. Whitespace may differ, as a page saved from a browser has spaces for tabs.
fn apply_one(stage: &Path, strip: usize, fuzz: u8) -> Result<Vec<String>> {
    let mut patch = Command::new("patch");
    patch
        .current_dir(stage)
        .env("LC_ALL", "C")
        .arg(format!("-p{strip}"));
    patch.args([
        "--force",
        &format!("--fuzz={fuzz}"),
        "--ignore-whitespace",
        "--no-backup-if-mismatch",
        "--reject-file=-",
        "--input=../diff",
    ]);
    let mut child = Child::spawn(&mut patch, Confinement::default())?;
    if child
        .wait(Duration::from_secs(60))?
        .is_some_and(|status| status.success())
    {
        let output = child.output();
        return Ok(output
            .lines()
            .filter(|line| line.contains("with fuzz"))
            .map(String::from)
            .collect());
    }
    let output = child.output();
    match output
        .lines()
        .filter(|line| line.starts_with("Hunk") && line.contains("FAILED"))
        .collect::<Vec<_>>()
    {
        _ if output.contains("can't find file") => bail!("the source has no such file"),
        hunks if hunks.is_empty() => bail!("patch failed{}", child.last_words()),
        hunks if fuzz == 0 => bail!(
            "{} If the tree has moved on a little, try --fuzz 2",
            hunks.join(" ")
        ),
        hunks => bail!("{}", hunks.join(" ")),
    }
}
