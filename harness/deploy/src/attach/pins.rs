//! An attached export's pins in bpffs, and the original's pin paths that it *claims*: those lead to
//! the export's maps until it is detached.
//!
//! ```text
//! hookbench/DIR/link           the TCX link
//! hookbench/DIR/maps/NAME      each map; a program array is cleared when its last pin or fd goes
//! hookbench/DIR/claims/PATH    a hard link to each claimed path
//! hookbench/displaced/PATH     what was pinned at the path before any export claimed it
//! hookbench/snapshots/PATH     if that is a devmap, its entries at that time
//! ```
//!
//! Each step of [`PinDir::remove`] is idempotent, so it works no matter when `attach` was killed.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use libbpf_rs::MapHandle;
use walkdir::{DirEntry, WalkDir};

use super::devmap;
use hookbench_base::files::{dir_entries, ignore_not_found};
use hookbench_net::program::live::pins::{BPFFS, is_in_bpffs, pinned_id, without_dots};
use hookbench_net::sys::loaded::{self, map_id};

const OUR_ROOT: &str = "/sys/fs/bpf/hookbench";
const DISPLACED: &str = "displaced";
const SNAPSHOTS: &str = "snapshots";
const MAPS: &str = "maps";
const CLAIMS: &str = "claims";
const LINK: &str = "link";

pub fn is_mounted() -> bool {
    is_in_bpffs(BPFFS.as_ref())
}

pub fn require_bpffs(what: &str) -> Result<()> {
    ensure!(
        is_mounted(),
        "{what} must be pinned, and there is no bpffs at {BPFFS}: mount -t bpf bpf {BPFFS}"
    );
    Ok(())
}

pub fn belongs_to_an_export(map: &MapHandle) -> Result<bool> {
    let id = Some(map_id(map)?);
    let mut pins = dir_entries(Path::new(OUR_ROOT)).flat_map(|dir| dir_entries(&dir.join(MAPS)));
    Ok(pins.any(|pin| pinned_id(&pin) == id))
}

/// An export's copy of this map, if that has claimed one of the map's pin paths.
pub fn replacement_for(map: &MapHandle) -> Result<Option<MapHandle>> {
    let id = Some(map_id(map)?);
    let displaced = dir_entries(&Path::new(OUR_ROOT).join(DISPLACED))
        .filter(|displaced| pinned_id(displaced) == id);
    let path = displaced
        .map(|displaced| decode_path(&displaced))
        .find(|path| is_claimed(path));
    Ok(path.map(MapHandle::from_pinned_path).transpose()?)
}

/// Where libbpf would pin a new map of this name, unless that path is taken.
pub fn free_path(name: &str) -> Option<PathBuf> {
    Some(Path::new(BPFFS).join(name)).filter(|path| is_mounted() && !path.exists())
}

/// The pin paths of this map that an export must claim, so that a control plane opens the map in use.
/// For a shared map, those are only the paths that other exports have claimed.
pub fn to_claim(live: &MapHandle, is_copied: bool) -> Result<Vec<PathBuf>> {
    let id = Some(map_id(live)?);
    let candidates: Vec<PathBuf> = if is_copied {
        let all = WalkDir::new(BPFFS).into_iter();
        let theirs = all.filter_entry(|entry| entry.path() != Path::new(OUR_ROOT));
        theirs.flatten().map(DirEntry::into_path).collect()
    } else {
        let claims =
            dir_entries(Path::new(OUR_ROOT)).flat_map(|dir| dir_entries(&dir.join(CLAIMS)));
        claims.map(|claim| decode_path(&claim)).unique().collect()
    };
    let holds_it = |path: &PathBuf| pinned_id(path) == id;
    Ok(candidates.into_iter().filter(holds_it).collect())
}

pub struct PinDir(PathBuf);

impl PinDir {
    pub fn new(name: &str) -> Self {
        Self(Path::new(OUR_ROOT).join(without_dots(name)))
    }

    pub fn maps(&self) -> PathBuf {
        self.0.join(MAPS)
    }

    fn map_path(&self, name: &str) -> PathBuf {
        self.maps().join(without_dots(name))
    }

    pub fn pin_map(&self, name: &str, map: impl AsFd) -> Result<()> {
        pin(map, &self.map_path(name))
    }

    pub fn pin_link(&self, link: impl AsFd) -> Result<()> {
        pin(link, &self.0.join(LINK))
    }

    /// A TCX link's ifindex becomes 0 when its device is deleted.
    pub fn has_attached_link(&self) -> bool {
        let ifindex = loaded::pin_fdinfo(&self.0.join(LINK), "ifindex");
        matches!(ifindex, Ok(Some(1..)))
    }

    /// Makes `path` lead to this map, which [`Self::pin_map`] must have pinned.
    pub fn claim(&self, path: &Path, map: &str) -> Result<()> {
        let own = self.0.join(CLAIMS);
        let was_claimed = is_claimed(path);
        fs::create_dir_all(&own)?;
        fs::hard_link(self.map_path(map), own.join(encode_path(path)))?;
        if was_claimed {
            fs::remove_file(path)?;
        } else if path.exists() {
            let theirs = MapHandle::from_pinned_path(path)?;
            if devmap::is_devmap(&theirs) {
                ignore_not_found(fs::remove_file(saved_in(SNAPSHOTS, path)))?;
                pin(
                    devmap::copy(map, &theirs, true)?,
                    &saved_in(SNAPSHOTS, path),
                )?;
            }
            fs::create_dir_all(Path::new(OUR_ROOT).join(DISPLACED))?;
            fs::rename(path, saved_in(DISPLACED, path))?;
        }
        fs::hard_link(self.map_path(map), path)
            .with_context(|| format!("pinning {}", path.display()))
    }

    /// Each claimed path goes to another export that claims it too, or else back to the displaced map.
    pub fn remove(&self) -> Result<()> {
        ignore_not_found(fs::remove_file(self.0.join(LINK)))?;
        for own in dir_entries(&self.0.join(CLAIMS)) {
            let path = decode_path(&own);
            let next_claim = claims_on(&path).find(|claim| *claim != own);
            let displaced = saved_in(DISPLACED, &path);
            let snapshot = saved_in(SNAPSHOTS, &path);
            if let [Ok(copy), Ok(snapshot), Ok(original)] =
                [&own, &snapshot, &displaced].map(MapHandle::from_pinned_path)
            {
                devmap::copy_back(&copy, &snapshot, &original)?;
            }
            if is_same_inode(&own, &path) {
                fs::remove_file(&path)?;
            }
            if !path.exists() {
                ignore_not_found(fs::hard_link(
                    next_claim.as_ref().unwrap_or(&displaced),
                    &path,
                ))?;
            }
            if next_claim.is_none() {
                ignore_not_found(fs::remove_file(snapshot))?;
                ignore_not_found(fs::remove_file(displaced))?;
            }
        }
        ignore_not_found(fs::remove_dir_all(&self.0))?;
        // This fails while another export still uses them.
        for dir in [DISPLACED, SNAPSHOTS, ""] {
            let _ = fs::remove_dir(Path::new(OUR_ROOT).join(dir));
        }
        Ok(())
    }
}

fn pin(object: impl AsFd, path: &Path) -> Result<()> {
    let cant = || format!("pinning {}", path.display());
    fs::create_dir_all(path.parent().unwrap_or(path)).with_context(cant)?;
    loaded::pin(object, path).with_context(cant)
}

/// Percent-encodes a path into a file name.
fn encode_path(path: &Path) -> String {
    let path = path.to_string_lossy();
    path.replace('%', "%25").replace('/', "%2F")
}

fn saved_in(dir: &str, path: &Path) -> PathBuf {
    Path::new(OUR_ROOT).join(dir).join(encode_path(path))
}

fn decode_path(file: &Path) -> PathBuf {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    name.replace("%2F", "/").replace("%25", "%").into()
}

fn claims_on(path: &Path) -> impl Iterator<Item = PathBuf> {
    let claims =
        dir_entries(Path::new(OUR_ROOT)).map(|dir| dir.join(CLAIMS).join(encode_path(path)));
    claims.filter(|claim| claim.exists())
}

fn is_claimed(path: &Path) -> bool {
    claims_on(path).any(|claim| is_same_inode(&claim, path))
}

fn is_same_inode(one: &Path, other: &Path) -> bool {
    let inode = |path: &Path| fs::metadata(path).map(|file| file.ino()).ok();
    inode(one).is_some_and(|own| Some(own) == inode(other))
}
