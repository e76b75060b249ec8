//! Finds the maps that a loader has pinned in bpffs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;
use libbpf_rs::MapHandle;
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use crate::sys::loaded::{self, map_id};
use hookbench_base::files::dir_entries;

pub const BPFFS: &str = "/sys/fs/bpf";
/// Where libbpf, `ip` and `tc` pin a map that has `LIBBPF_PIN_BY_NAME`.
pub const PIN_ROOTS: [&str; 4] = [
    BPFFS,
    "/sys/fs/bpf/xdp/globals",
    "/sys/fs/bpf/tc/globals",
    "/sys/fs/bpf/ip/globals",
];

pub fn is_in_bpffs(path: &Path) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC)
}

/// The paths at which a map is pinned by this name, and the id of the map at each.
pub(super) fn by_name(name: &str) -> Result<(Vec<PathBuf>, Vec<u32>)> {
    let paths = PIN_ROOTS.iter().map(|root| Path::new(root).join(name));
    let with_id = |path: PathBuf| {
        let map = MapHandle::from_pinned_path(&path);
        let map = map.with_context(|| format!("{} is no map", path.display()))?;
        Ok((path, map_id(&map)?))
    };
    paths.filter(|path| path.is_file()).map(with_id).collect()
}

/// Opens a map in a directory where libbpf or `attach` has pinned an object's maps. libbpf prefixes a
/// data section's name with the object's.
pub(super) fn open_in(dir: &Path, name: &str) -> Result<MapHandle> {
    let exact = dir.join(without_dots(name));
    let is_like = |path: &PathBuf| {
        name.starts_with('.') && path.to_string_lossy().ends_with(&without_dots(name))
    };
    let like = || dir_entries(dir).filter(is_like).exactly_one().ok();
    let path = exact.exists().then_some(exact).or_else(like);
    let path = path.filter(|path| pinned_id(path).is_some());
    let path = path.with_context(|| {
        format!(
            "{} has no such map, and the program's device or id:N would give all of them",
            dir.display()
        )
    })?;
    Ok(MapHandle::from_pinned_path(path)?)
}

/// bpf_lookup() rejects any name with a dot.
pub fn without_dots(name: &str) -> String {
    name.replace('.', "_")
}

/// `None` for anything but a map.
pub fn pinned_id(path: &Path) -> Option<u32> {
    loaded::pin_fdinfo(path, "map_id").ok().flatten()
}
