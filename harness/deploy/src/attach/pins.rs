//! What an attached export has in bpffs, and the original's pins that it takes over.
//!
//! ```text
//! hookbench/FOLDER/link          at TCX
//! hookbench/FOLDER/maps/NAME     a program array empties when its last pin or descriptor goes
//! hookbench/FOLDER/named/PATH    a hard link to a pin that is now the export's
//! hookbench/aside/PATH           what had that name before any export
//! hookbench/base/PATH            if that is a devmap, its entries as the export got them
//! ```
//!
//! Each step of [`Folder::remove`] can be repeated, so that works whenever `attach` was killed.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;
use libbpf_rs::MapHandle;
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use walkdir::{DirEntry, WalkDir};

use super::devmap;
use hookbench_base::files::{unless_absent, within};
use hookbench_net::sys::loaded::{self, map_id};

/// Where libbpf pins a map by its name, and where `ip` and `tc` do.
pub const FOLDERS: [&str; 4] = [
    BPFFS,
    "/sys/fs/bpf/xdp/globals",
    "/sys/fs/bpf/tc/globals",
    "/sys/fs/bpf/ip/globals",
];
pub const BPFFS: &str = "/sys/fs/bpf";
const OURS: &str = "/sys/fs/bpf/hookbench";
const ASIDE: &str = "aside";
const BASE: &str = "base";
const MAPS: &str = "maps";
const NAMED: &str = "named";
const LINK: &str = "link";

pub fn is_mounted() -> bool {
    statfs(BPFFS).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC)
}

pub struct Pinned {
    pub path: PathBuf,
    pub handle: MapHandle,
    pub id: u32,
}

pub fn maps_named(name: &str) -> Result<Vec<Pinned>> {
    let paths = FOLDERS.iter().map(|folder| Path::new(folder).join(name));
    let pinned = |path: PathBuf| {
        let handle = MapHandle::from_pinned_path(&path);
        let handle = handle.with_context(|| format!("{} is no map", path.display()))?;
        Ok(Pinned {
            id: map_id(&handle)?,
            handle,
            path,
        })
    };
    paths.filter(|path| path.is_file()).map(pinned).collect()
}

/// The map of this name in a folder that libbpf or `attach` has pinned an object's maps in. libbpf puts
/// the object's name before a section's.
pub fn in_folder(folder: &Path, name: &str) -> Result<MapHandle> {
    let exact = folder.join(without_dots(name));
    let is_like = |path: &PathBuf| {
        name.starts_with('.') && path.to_string_lossy().ends_with(&without_dots(name))
    };
    let like = || within(folder).filter(is_like).exactly_one().ok();
    let path = exact.exists().then_some(exact).or_else(like);
    let path = path.filter(|path| pinned_id(path).is_some());
    let path = path.with_context(|| format!("{} has no such map", folder.display()))?;
    Ok(MapHandle::from_pinned_path(path)?)
}

pub fn is_an_exports(map: &MapHandle) -> Result<bool> {
    let id = Some(map_id(map)?);
    let mut pins = within(Path::new(OURS)).flat_map(|folder| within(&folder.join(MAPS)));
    Ok(pins.any(|pin| pinned_id(&pin) == id))
}

/// An export's copy, if the pins of this map lead to one.
pub fn successor_of(map: &MapHandle) -> Result<Option<MapHandle>> {
    let id = Some(map_id(map)?);
    let aside = within(&Path::new(OURS).join(ASIDE)).filter(|aside| pinned_id(aside) == id);
    let path = aside
        .map(|aside| as_path(&aside))
        .find(|path| is_claimed(path));
    Ok(path.map(MapHandle::from_pinned_path).transpose()?)
}

/// Where libbpf would pin a new map by this name, if that is free.
pub fn free_for(name: &str) -> Option<PathBuf> {
    Some(Path::new(BPFFS).join(name)).filter(|path| is_mounted() && !path.exists())
}

/// The pins of this map that an export must hold, so that a control plane finds the map that it uses.
pub fn to_claim(live: &MapHandle, is_copied: bool) -> Result<Vec<PathBuf>> {
    let id = Some(map_id(live)?);
    let candidates: Vec<PathBuf> = if is_copied {
        let all = WalkDir::new(BPFFS).into_iter();
        let theirs = all.filter_entry(|entry| entry.path() != Path::new(OURS));
        theirs.flatten().map(DirEntry::into_path).collect()
    } else {
        let claims = within(Path::new(OURS)).flat_map(|folder| within(&folder.join(NAMED)));
        claims.map(|claim| as_path(&claim)).unique().collect()
    };
    let holds_it = |path: &PathBuf| pinned_id(path) == id;
    Ok(candidates.into_iter().filter(holds_it).collect())
}

pub struct Folder(PathBuf);

impl Folder {
    pub fn new(name: &str) -> Self {
        Self(Path::new(OURS).join(without_dots(name)))
    }

    pub fn of_maps(&self) -> PathBuf {
        self.0.join(MAPS)
    }

    fn of_map(&self, name: &str) -> PathBuf {
        self.of_maps().join(without_dots(name))
    }

    pub fn pin_map(&self, name: &str, map: impl AsFd) -> Result<()> {
        pin(map, &self.of_map(name))
    }

    pub fn pin_link(&self, link: impl AsFd) -> Result<()> {
        pin(link, &self.0.join(LINK))
    }

    /// A link loses its index when its device is deleted.
    pub fn has_attached_link(&self) -> bool {
        matches!(
            loaded::about_pin(&self.0.join(LINK), "ifindex"),
            Ok(Some(1..))
        )
    }

    /// Makes `path` a pin of this map, which [`Self::pin_map`] has pinned.
    pub fn claim(&self, path: &Path, map: &str) -> Result<()> {
        let own = self.0.join(NAMED);
        let was_an_exports = is_claimed(path);
        fs::create_dir_all(&own)?;
        fs::hard_link(self.of_map(map), own.join(as_name(path)))?;
        if was_an_exports {
            fs::remove_file(path)?;
        } else if path.exists() {
            let theirs = MapHandle::from_pinned_path(path)?;
            if devmap::is_one(&theirs) {
                unless_absent(fs::remove_file(kept_in(BASE, path)))?;
                pin(devmap::copy(map, &theirs, true)?, &kept_in(BASE, path))?;
            }
            fs::create_dir_all(Path::new(OURS).join(ASIDE))?;
            fs::rename(path, kept_in(ASIDE, path))?;
        }
        fs::hard_link(self.of_map(map), path).with_context(|| format!("pinning {}", path.display()))
    }

    /// Each name goes to another export that has claimed it, or else back to what had it before.
    pub fn remove(&self) -> Result<()> {
        unless_absent(fs::remove_file(self.0.join(LINK)))?;
        for own in within(&self.0.join(NAMED)) {
            let path = as_path(&own);
            let heir = claims_on(&path).find(|claim| *claim != own);
            let aside = kept_in(ASIDE, &path);
            let base = kept_in(BASE, &path);
            if let [Ok(copy), Ok(base), Ok(original)] =
                [&own, &base, &aside].map(MapHandle::from_pinned_path)
            {
                devmap::copy_back(&copy, &base, &original)?;
            }
            if is_same(&own, &path) {
                fs::remove_file(&path)?;
            }
            if !path.exists() {
                unless_absent(fs::hard_link(heir.as_ref().unwrap_or(&aside), &path))?;
            }
            if heir.is_none() {
                unless_absent(fs::remove_file(base))?;
                unless_absent(fs::remove_file(aside))?;
            }
        }
        unless_absent(fs::remove_dir_all(&self.0))?;
        // These stay while another export has something in them.
        for folder in [ASIDE, BASE, ""] {
            let _ = fs::remove_dir(Path::new(OURS).join(folder));
        }
        Ok(())
    }
}

fn pin(object: impl AsFd, path: &Path) -> Result<()> {
    let cant = || format!("pinning {}", path.display());
    fs::create_dir_all(path.parent().unwrap_or(path)).with_context(cant)?;
    loaded::pin(object, path).with_context(cant)
}

/// bpffs takes none.
fn without_dots(name: &str) -> String {
    name.replace('.', "_")
}

/// A path as a file's name.
fn as_name(path: &Path) -> String {
    path.to_string_lossy()
        .replace('%', "%25")
        .replace('/', "%2F")
}

fn kept_in(folder: &str, path: &Path) -> PathBuf {
    Path::new(OURS).join(folder).join(as_name(path))
}

fn as_path(file: &Path) -> PathBuf {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    name.replace("%2F", "/").replace("%25", "%").into()
}

/// `None` for anything but a map.
fn pinned_id(path: &Path) -> Option<u32> {
    loaded::about_pin(path, "map_id").ok().flatten()
}

fn claims_on(path: &Path) -> impl Iterator<Item = PathBuf> {
    let claims = within(Path::new(OURS)).map(|folder| folder.join(NAMED).join(as_name(path)));
    claims.filter(|claim| claim.exists())
}

fn is_claimed(path: &Path) -> bool {
    claims_on(path).any(|claim| is_same(&claim, path))
}

fn is_same(one: &Path, other: &Path) -> bool {
    let inode = |path: &Path| fs::metadata(path).map(|file| file.ino()).ok();
    inode(one).is_some_and(|own| Some(own) == inode(other))
}
