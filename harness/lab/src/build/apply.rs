//! Applies patches with GNU patch, to copies of only the files that they name.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::series::KernelPatch;
use hookbench_base::terminal;
use hookbench_net::child::Child;

/// Each changed file's bytes and mode, or `None` if it was deleted.
pub type PatchedFiles = BTreeMap<PathBuf, Option<(Vec<u8>, u32)>>;

pub fn apply(patches: &[KernelPatch], source: &Path, fuzz: u8) -> Result<PatchedFiles> {
    let scratch = tempfile::tempdir()?;
    let stage = scratch.path().join("tree");
    let mut staged = BTreeSet::new();
    fs::create_dir(&stage)?;
    for KernelPatch { name, diffs, .. } in patches {
        for diff in diffs {
            let paths = |strip| {
                let whole = diff.paths.iter().map(Path::new);
                whole.map(move |path| PathBuf::from_iter(path.components().skip(strip)))
            };
            let exists = |path: PathBuf| source.join(&path).is_file() || stage.join(path).is_file();
            // -p1, unless only -p0 finds the file.
            let strip = usize::from(paths(1).any(exists) || !paths(0).any(exists));
            for path in paths(strip) {
                let (original, copy) = (source.join(&path), stage.join(&path));
                if staged.insert(path) && original.is_file() {
                    fs::create_dir_all(copy.parent().unwrap_or(&stage))?;
                    fs::copy(original, copy)?;
                }
            }
            let file = paths(strip).next_back().unwrap_or_default();
            let file = file.display();
            fs::write(scratch.path().join("diff"), &diff.text)?;
            let output = run_patch(&stage, strip, fuzz)
                .with_context(|| format!("{name} doesn't apply to {file}, so nothing was built"))?;
            // A hunk in the wrong place would still build, and then something else is measured.
            for hunk in output.lines().filter(|line| line.contains("with fuzz")) {
                let advice = "Check that it is in the right place";
                terminal::warn(format_args!("{name}, {file}: {hunk} {advice}"));
            }
        }
        terminal::note(format_args!("applied {name}"));
    }
    let read = |file: PathBuf| Some((fs::read(&file).ok()?, file.metadata().ok()?.mode()));
    let with_content = |path: PathBuf| (path.clone(), read(stage.join(path)));
    Ok(staged.into_iter().map(with_content).collect())
}

/// Returns what `patch` printed. It ignores whitespace, as text copied from a browser has lost its tabs.
fn run_patch(stage: &Path, strip: usize, fuzz: u8) -> Result<String> {
    let mut patch = Command::new("patch");
    patch.current_dir(stage).env("LC_ALL", "C");
    patch.args([format!("-p{strip}"), format!("--fuzz={fuzz}")]);
    patch.args(["--force", "--ignore-whitespace", "--read-only=ignore"]);
    patch.args(["--no-backup-if-mismatch", "--reject-file=-", "-i../diff"]);
    let mut child = Child::spawn(&mut patch, Default::default())?;
    let status = child.wait(Duration::from_secs(60))?;
    let output = child.output();
    let is_missing = output.contains("can't find file");
    ensure!(!is_missing, "the source has no such file");
    let is_failed_hunk = |line: &&str| line.starts_with("Hunk") && line.contains("FAILED");
    let failed = output.lines().filter(is_failed_hunk).join(" ");
    let hint = (fuzz == 0).then_some(" If the tree has moved on a little, try --fuzz 2");
    ensure!(failed.is_empty(), "{failed}{}", hint.unwrap_or_default());
    let succeeded = status.is_some_and(|status| status.success());
    ensure!(succeeded, "patch failed{}", child.output_excerpt());
    Ok(output)
}
