//! What an attached export has in bpffs, and the pins by name that it takes over.
//!
//! ```text
//! hookbench/FOLDER/link          at TCX
//! hookbench/FOLDER/maps/NAME     a program array empties when its last pin or descriptor goes
//! hookbench/FOLDER/named/PATH    a hard link to a pin by name that is the export's
//! hookbench/aside/PATH           what had that name before any export
//! ```
//!
//! Each step of [`Folder::remove`] can be repeated, so that works whenever `attach` was killed.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use libbpf_rs::MapHandle;
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use crate::sys::loaded::{self, map_id};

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
const NAMED: &str = "named";
/// For the slashes of a path that is a file's name.
const SLASH: &str = "%";

pub fn is_mounted() -> bool {
    statfs(BPFFS).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC)
}

pub struct Pinned {
    pub path: PathBuf,
    pub handle: MapHandle,
    pub id: u32,
    pub is_an_exports: bool,
}

pub fn maps_named(name: &str) -> Result<Vec<Pinned>> {
    let paths = FOLDERS.iter().map(|folder| Path::new(folder).join(name));
    let pinned = |path: PathBuf| {
        let handle = MapHandle::from_pinned_path(&path);
        let handle = handle.with_context(|| format!("{} is no map", path.display()))?;
        Ok(Pinned {
            id: map_id(&handle)?,
            is_an_exports: is_claimed(&path),
            handle,
            path,
        })
    };
    paths.filter(|path| path.is_file()).map(pinned).collect()
}

pub fn is_an_exports(name: &str, map: &MapHandle) -> Result<bool> {
    let id = map_id(map)?;
    Ok(maps_named(name)?
        .iter()
        .any(|pin| pin.is_an_exports && pin.id == id))
}

/// The pins of this name that an export must hold, so that a control plane finds the map that it uses.
/// `live` is the map that it shares or has copied.
pub fn to_claim(name: &str, live: Option<&MapHandle>, is_copied: bool) -> Result<Vec<PathBuf>> {
    let Some(live) = live else {
        let usual = Path::new(BPFFS).join(name);
        return Ok(Vec::from_iter(
            (is_mounted() && !usual.exists()).then_some(usual),
        ));
    };
    let id = map_id(live)?;
    let pins = maps_named(name)?.into_iter();
    let pins = pins.filter(|pin| pin.id == id && (is_copied || pin.is_an_exports));
    Ok(pins.map(|pin| pin.path).collect())
}

pub struct Folder(PathBuf);

impl Folder {
    /// bpffs takes no dots.
    pub fn new(name: &str) -> Self {
        Self(Path::new(OURS).join(name.replace('.', "_")))
    }

    pub fn of_maps(&self) -> PathBuf {
        self.0.join("maps")
    }

    fn of_map(&self, name: &str) -> PathBuf {
        self.of_maps().join(name.replace('.', "_"))
    }

    pub fn pin_map(&self, name: &str, map: impl AsFd) -> Result<()> {
        pin(map, &self.of_map(name))
    }

    pub fn pin_link(&self, link: impl AsFd) -> Result<()> {
        pin(link, &self.0.join("link"))
    }

    /// Makes `path` a pin of this map, which [`Self::pin_map`] has pinned.
    pub fn claim(&self, path: &Path, map: &str) -> Result<()> {
        let (own, aside) = (self.0.join(NAMED), Path::new(OURS).join(ASIDE));
        let was_an_exports = is_claimed(path);
        fs::create_dir_all(&own)?;
        fs::hard_link(self.of_map(map), own.join(as_name(path)))?;
        if was_an_exports {
            fs::remove_file(path)?;
        } else if path.exists() {
            fs::create_dir_all(&aside)?;
            fs::rename(path, aside.join(as_name(path)))?;
        }
        fs::hard_link(self.of_map(map), path).with_context(|| format!("pinning {}", path.display()))
    }

    /// Each name goes to another export that has claimed it, or else back to what had it before.
    pub fn remove(&self) -> Result<()> {
        unless_absent(fs::remove_file(self.0.join("link")))?;
        for own in files_in(&self.0.join(NAMED)) {
            let name = own.file_name().unwrap_or_default().to_string_lossy();
            let path = PathBuf::from(name.replace(SLASH, "/"));
            if is_same(&own, &path) {
                fs::remove_file(&path)?;
            }
            let heir = claims_on(&path).find(|claim| *claim != own);
            let aside = Path::new(OURS).join(ASIDE).join(&*name);
            if !path.exists() {
                unless_absent(fs::hard_link(heir.as_ref().unwrap_or(&aside), &path))?;
            }
            if heir.is_none() {
                unless_absent(fs::remove_file(aside))?;
            }
        }
        unless_absent(fs::remove_dir_all(&self.0))?;
        // These stay while another export has something in them.
        let _ = fs::remove_dir(Path::new(OURS).join(ASIDE));
        let _ = fs::remove_dir(OURS);
        Ok(())
    }
}

fn pin(object: impl AsFd, path: &Path) -> Result<()> {
    let cant = || format!("pinning {}", path.display());
    fs::create_dir_all(path.parent().unwrap_or(path)).with_context(cant)?;
    loaded::pin(object, path).with_context(cant)
}

fn as_name(path: &Path) -> String {
    path.to_string_lossy().replace('/', SLASH)
}

fn claims_on(path: &Path) -> impl Iterator<Item = PathBuf> {
    let claims = files_in(Path::new(OURS)).map(|folder| folder.join(NAMED).join(as_name(path)));
    claims.filter(|claim| claim.exists())
}

fn is_claimed(path: &Path) -> bool {
    claims_on(path).any(|claim| is_same(&claim, path))
}

fn is_same(one: &Path, other: &Path) -> bool {
    let inode = |path: &Path| fs::metadata(path).map(|file| file.ino()).ok();
    inode(one).is_some_and(|own| Some(own) == inode(other))
}

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

fn unless_absent(done: std::io::Result<()>) -> std::io::Result<()> {
    match done {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        done => done,
    }
}
