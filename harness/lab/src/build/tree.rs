//! The cached copy of a source tree, kept in sync so that make rebuilds exactly what has changed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use super::apply::PatchedFiles;
use hookbench_base::error::ensure_usage;
use hookbench_base::{files, signals, terminal};
use hookbench_net::child::Child;

pub struct BuildCache {
    pub folder: PathBuf,
    /// The user's tree, or their tarball unpacked.
    pub source: PathBuf,
    _lock: File,
}

/// A fingerprint of each file in our copy of the tree.
type TreeManifest = BTreeMap<PathBuf, u64>;

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

fn fingerprint(file: &fs::Metadata) -> u64 {
    hash((file.len(), file.mtime(), file.mtime_nsec(), file.mode()))
}

fn default_root() -> Option<PathBuf> {
    let xdg = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let caches = xdg.or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    Some(caches.join("hookbench"))
}

impl BuildCache {
    pub fn open(source: &Path, root: Option<&Path>) -> Result<Self> {
        let name = source.display();
        let mut source = fs::canonicalize(source).with_context(|| format!("can't read {name}"))?;
        let root = root.map(PathBuf::from).or_else(default_root);
        let root = std::path::absolute(root.context("there is no home folder: give --cache")?)?;
        let is_tarball = !source.is_dir();
        let version = is_tarball.then_some(fingerprint(&source.metadata()?));
        let folder = root.join(format!(
            "linux-{:016x}",
            hash((&source, version.unwrap_or(0)))
        ));
        ensure_usage!(
            !folder.starts_with(&source),
            "the cache can't lie inside the source"
        );
        let shown = folder.display();
        fs::create_dir_all(&folder).with_context(|| format!("can't make {shown}"))?;
        let _lock = File::create(folder.join("lock"))?;
        let is_free = _lock.try_lock().is_ok();
        ensure!(is_free, "another hookbench is building in {shown}");
        if is_tarball {
            source = unpack(&source, &folder).with_context(|| format!("can't unpack {name}"))?;
        }
        let is_linux = source.join("Makefile").is_file();
        ensure!(
            is_linux,
            "{name} is no Linux source tree: it has no Makefile"
        );
        Ok(Self {
            folder,
            source,
            _lock,
        })
    }

    /// Makes our copy equal to the patched source, and returns its path. Only files that differ from
    /// last time are written, and they get a new mtime, so removing a patch rebuilds as applying it did.
    pub fn sync(&self, patched: &PatchedFiles) -> Result<PathBuf> {
        let tree = self.folder.join("tree");
        let manifest = self.folder.join("manifest.json");
        let json = fs::read(&manifest).unwrap_or_default();
        let old: TreeManifest = serde_json::from_slice(&json).unwrap_or_default();
        // Without a manifest an earlier sync was interrupted, and the copy can't be trusted.
        if fs::remove_file(&manifest).is_err() && tree.exists() {
            fs::remove_dir_all(&tree)?;
        }
        let new = self.manifest(patched)?;
        for path in old.keys().filter(|&path| old.get(path) != new.get(path)) {
            fs::remove_file(tree.join(path))?;
        }
        for path in new.keys().filter(|&path| old.get(path) != new.get(path)) {
            signals::check()?;
            let (from, to) = (self.source.join(path), tree.join(path));
            fs::create_dir_all(to.parent().unwrap_or(&tree))?;
            let written = match patched.get(path) {
                Some(Some((bytes, mode))) => fs::write(&to, bytes)
                    .and_then(|()| fs::set_permissions(&to, fs::Permissions::from_mode(*mode))),
                _ if from.is_symlink() => std::os::unix::fs::symlink(fs::read_link(&from)?, &to),
                _ => fs::copy(&from, &to).map(drop),
            };
            written.with_context(|| format!("can't write {}", to.display()))?;
        }
        fs::write(manifest, serde_json::to_vec(&new)?)?;
        Ok(tree)
    }

    fn manifest(&self, patched: &PatchedFiles) -> Result<TreeManifest> {
        let mut manifest = TreeManifest::new();
        let entries = WalkDir::new(&self.source).min_depth(1).into_iter();
        for entry in entries.filter_entry(|entry| !is_build_output(entry.path())) {
            let entry = entry?;
            if !entry.file_type().is_dir() {
                let path = entry.path().strip_prefix(&self.source)?;
                manifest.insert(path.into(), fingerprint(&entry.path().symlink_metadata()?));
            }
        }
        for (path, content) in patched {
            match content {
                Some(content) => manifest.insert(path.clone(), hash(content)),
                None => manifest.remove(path),
            };
        }
        Ok(manifest)
    }
}

/// Whether git or an in-tree build made this file. kbuild refuses `O=` with an unclean source tree.
/// It records how it made each file in `.NAME.cmd` beside it.
fn is_build_output(path: &Path) -> bool {
    let name = files::name_of(path);
    let generated = [".git", ".config", "include/config", "include/generated"];
    let suffixes = [".o", ".a", ".ko", ".cmd"];
    generated.iter().any(|end| path.ends_with(end))
        || suffixes.iter().any(|end| name.ends_with(end))
        || path.with_file_name(format!(".{name}.cmd")).exists()
}

/// Returns the top of the source tree, which may be one level down in the tarball.
fn unpack(tarball: &Path, folder: &Path) -> Result<PathBuf> {
    let done = folder.join("unpacked");
    let partial = folder.join("unpacking");
    if !done.exists() {
        terminal::note(format_args!("unpacking {}", tarball.display()));
        terminal::working_on("unpacking".into());
        let _ = fs::remove_dir_all(&partial);
        fs::create_dir(&partial)?;
        let mut tar = Command::new("tar");
        tar.args(["--no-same-owner", "-xf"]).arg(tarball);
        Child::run(tar.arg("-C").arg(&partial), Duration::from_secs(1800))?;
        fs::rename(partial, &done)?;
    }
    let mut candidates = [done.clone()].into_iter().chain(files::dir_entries(&done));
    let top = candidates.find(|top| top.join("Makefile").is_file());
    Ok(top.unwrap_or(done))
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
        let cache = BuildCache::open(source.path(), Some(root.path())).unwrap();
        let content = Some((b"patched".to_vec(), 0o644));
        let tree = cache
            .sync(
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
        cache.sync(&PatchedFiles::new()).unwrap();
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
