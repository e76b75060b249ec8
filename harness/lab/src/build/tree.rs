//! The cached copy of a source tree, kept so that make rebuilds exactly what has changed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use super::patch::Changes;
use hookbench_base::error::ensure_usage;
use hookbench_base::{signals, terminal};
use hookbench_net::child::Child;

pub struct Cache {
    pub folder: PathBuf,
    /// The user's tree, or their tarball unpacked.
    pub source: PathBuf,
    _lock: File,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn fingerprint(file: &fs::Metadata) -> u64 {
    hash((file.len(), file.mtime(), file.mtime_nsec(), file.mode()))
}

impl Cache {
    pub fn open(source: &Path, root: Option<&Path>) -> Result<Self> {
        let source =
            fs::canonicalize(source).with_context(|| format!("can't read {}", source.display()))?;
        let home = std::env::var_os("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let root = root
            .map(PathBuf::from)
            .or(home.map(|home| home.join("hookbench")))
            .context("there is no home folder: give --cache")?;
        let version = if source.is_dir() {
            0
        } else {
            fingerprint(&source.metadata()?)
        };
        let folder =
            std::path::absolute(root)?.join(format!("linux-{:016x}", hash((&source, version))));
        ensure_usage!(
            !folder.starts_with(&source),
            "the cache can't lie inside the source"
        );
        fs::create_dir_all(&folder).with_context(|| format!("can't make {}", folder.display()))?;
        let _lock = File::create(folder.join("lock"))?;
        ensure!(
            _lock.try_lock().is_ok(),
            "another hookbench is building in {}",
            folder.display()
        );
        let tree = if source.is_dir() {
            source.clone()
        } else {
            unpack(&source, &folder)?
        };
        ensure!(
            tree.join("Makefile").is_file(),
            "{} is no Linux source tree: it has no Makefile",
            source.display()
        );
        Ok(Self {
            folder,
            source: tree,
            _lock,
        })
    }

    /// Brings our copy in line with the source and the changes. A file is written only when it
    /// should differ from last time, and then with a new time stamp: taking a patch off again
    /// must rebuild just as putting it on did.
    pub fn mirror(&self, changes: &Changes) -> Result<PathBuf> {
        let tree = self.folder.join("tree");
        let manifest = self.folder.join("manifest.json");
        let known = fs::read(&manifest)
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let known: BTreeMap<PathBuf, u64> = known.unwrap_or_default();
        // If we are stopped half-way, the next run must trust nothing.
        if fs::remove_file(&manifest).is_err() && tree.exists() {
            fs::remove_dir_all(&tree)?;
        }
        let mut wanted = BTreeMap::new();
        for entry in WalkDir::new(&self.source)
            .min_depth(1)
            .into_iter()
            .filter_entry(|entry| !is_build_output(entry.path()))
        {
            let entry = entry?;
            if !entry.file_type().is_dir() {
                wanted.insert(
                    entry.path().strip_prefix(&self.source)?.to_path_buf(),
                    fingerprint(&entry.path().symlink_metadata()?),
                );
            }
        }
        for (path, content) in changes {
            wanted.remove(path);
            wanted.extend(
                content
                    .as_ref()
                    .map(|content| (path.clone(), hash(content))),
            );
        }
        known
            .iter()
            .filter(|(path, was)| wanted.get(*path) != Some(was))
            .try_for_each(|(path, _)| fs::remove_file(tree.join(path)))?;
        for (path, _) in wanted
            .iter()
            .filter(|(path, now)| known.get(*path) != Some(now))
        {
            signals::check()?;
            let from = self.source.join(path);
            let to = tree.join(path);
            fs::create_dir_all(to.parent().unwrap_or(&tree))?;
            let written = match changes.get(path) {
                Some(Some((bytes, mode))) => fs::write(&to, bytes)
                    .and_then(|()| fs::set_permissions(&to, fs::Permissions::from_mode(*mode))),
                _ if from.is_symlink() => std::os::unix::fs::symlink(fs::read_link(&from)?, &to),
                _ => fs::copy(&from, &to).map(drop),
            };
            written.with_context(|| format!("can't write {}", to.display()))?;
        }
        fs::write(manifest, serde_json::to_vec(&wanted)?)?;
        Ok(tree)
    }
}

/// What git or a build in the user's tree left there. kbuild refuses a tree that has it, and
/// records how it made each file in `.NAME.cmd` beside it.
fn is_build_output(path: &Path) -> bool {
    let name = hookbench_base::files::name_of(path);
    let folders = [".git", ".config", "include/config", "include/generated"];
    folders.iter().any(|end| path.ends_with(end))
        || [".o", ".a", ".ko", ".cmd"]
            .iter()
            .any(|end| name.ends_with(end))
        || path.with_file_name(format!(".{name}.cmd")).exists()
}

fn unpack(tarball: &Path, folder: &Path) -> Result<PathBuf> {
    let done = folder.join("unpacked");
    let partial = folder.join("unpacking");
    if !done.exists() {
        terminal::note(format_args!("unpacking {}", tarball.display()));
        terminal::working_on("unpacking".into());
        let _ = fs::remove_dir_all(&partial);
        fs::create_dir(&partial)?;
        let mut tar = Command::new("tar");
        tar.args(["--no-same-owner", "-xf"])
            .arg(tarball)
            .arg("-C")
            .arg(&partial);
        Child::run(&mut tar, Duration::from_secs(1800))
            .with_context(|| format!("can't unpack {}", tarball.display()))?;
        fs::rename(partial, &done)?;
    }
    let mut tops = [done.clone()]
        .into_iter()
        .chain(done.read_dir()?.flatten().map(|entry| entry.path()));
    Ok(tops
        .find(|top| top.join("Makefile").is_file())
        .unwrap_or(done))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_changes_is_rewritten_and_a_patch_comes_off_again() {
        let source = tempfile::tempdir().unwrap();
        let root = tempfile::tempdir().unwrap();
        for name in ["Makefile", "a.c", "gone.c", "a.o", ".config"] {
            fs::write(source.path().join(name), name).unwrap();
        }
        let cache = Cache::open(source.path(), Some(root.path())).unwrap();
        let content = Some((b"patched".to_vec(), 0o644));
        let tree = cache
            .mirror(
                &[
                    ("a.c".into(), content.clone()),
                    ("new/b.c".into(), content),
                    ("gone.c".into(), None),
                ]
                .into(),
            )
            .unwrap();
        let read = |name: &str| fs::read_to_string(tree.join(name)).unwrap_or_default();
        assert_eq!(
            ["a.c", "new/b.c", "gone.c", "a.o", ".config"].map(read),
            ["patched", "patched", "", "", ""]
        );

        let long_ago = std::time::SystemTime::UNIX_EPOCH;
        ["Makefile", "a.c"].iter().for_each(|name| {
            File::open(tree.join(name))
                .unwrap()
                .set_modified(long_ago)
                .unwrap()
        });
        cache.mirror(&Changes::new()).unwrap();
        assert_eq!(
            ["a.c", "new/b.c", "gone.c"].map(read),
            ["a.c", "", "gone.c"]
        );
        assert_eq!(
            ["Makefile", "a.c"]
                .map(|name| tree.join(name).metadata().unwrap().modified().unwrap() > long_ago),
            [false, true]
        );
        assert_eq!(
            fs::read_to_string(source.path().join("a.c")).unwrap(),
            "a.c"
        );
    }
}
