//! Finds a kernel's image, and the modules that the guest needs from it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use walkdir::{DirEntry, WalkDir};

use crate::bzimage::{self, IN_BUILD_TREE};
use hookbench_base::files;
use hookbench_net::child::Child;
use hookbench_net::sys;

/// Every guest needs these. One that isn't found is assumed to be built in, and the guest reports it if not.
const MODULES: [&str; 7] = [
    "unix",
    "af_packet",
    "veth",
    "tun",
    "bridge",
    "sch_ingress",
    "cls_bpf",
];
const MAX_MODULE_BYTES: u64 = 256 << 20;
const MAX_IMAGE_BYTES: u64 = 1 << 30;

/// A module's file name without compression, and its content.
pub type KernelModule = (String, Vec<u8>);

#[derive(Clone)]
pub struct KernelImage {
    pub file: PathBuf,
    pub release: String,
    /// The titles of the patches that `hookbench kernel` applied.
    pub patches: Option<String>,
    module_root: Option<PathBuf>,
}

impl KernelImage {
    /// `path` is a bzImage, a build tree or an unpacked distribution package.
    pub fn find(path: &Path) -> Result<Self> {
        let is_build_tree = path.join(IN_BUILD_TREE).is_file();
        let file = if is_build_tree {
            path.join(IN_BUILD_TREE)
        } else if path.is_dir() {
            fs::canonicalize(only_image_in(path)?)?
        } else {
            fs::canonicalize(path).context("can't read it")?
        };
        let release = bzimage::release(&file)?;
        let module_root = if file.ends_with(IN_BUILD_TREE) {
            file.ancestors().nth(4).map(PathBuf::from)
        } else {
            // Beside a distribution's /boot/vmlinuz, or around a lib/modules/RELEASE/vmlinuz.
            let mut roots = file.ancestors().skip(1).flat_map(|top| {
                ["lib/modules", "usr/lib/modules"].map(|to| top.join(to).join(&release))
            });
            roots.find(|root| root.is_dir())
        };
        Ok(Self {
            patches: bzimage::patch_titles(&files::read(&file, MAX_IMAGE_BYTES)?)?,
            file,
            release,
            module_root,
        })
    }

    /// Its kconfig file: beside a distribution's image, or in its build tree.
    pub fn config(&self) -> Option<PathBuf> {
        let mut paths = vec![self.file.with_file_name(format!("config-{}", self.release))];
        if let Some(root) = &self.module_root {
            paths.extend([root.join("config"), root.join(".config")]);
        }
        paths.into_iter().find(|path| path.is_file())
    }

    /// In load order: each comes after its dependencies.
    pub fn modules(&self, drivers: &[&str], extra: &[String]) -> Result<Vec<KernelModule>> {
        let mut available = HashMap::new();
        for entry in self.module_root.iter().flat_map(WalkDir::new).flatten() {
            let name = entry.file_name().to_string_lossy().replace('-', "_");
            if let Some((stem, "" | ".xz" | ".zst" | ".gz")) = name.rsplit_once(".ko") {
                available.insert(stem.to_string(), entry.into_path());
            }
        }
        for name in extra {
            let exists = available.contains_key(&name.replace('-', "_"));
            ensure!(exists, "{} has no module {name}", self.file.display());
        }
        let mut ordered = Vec::new();
        let wanted = MODULES.iter().chain(drivers).copied();
        for name in wanted.chain(extra.iter().map(String::as_str)) {
            add_with_dependencies(name, &mut available, &mut ordered)?;
        }
        Ok(ordered)
    }
}

fn add_with_dependencies(
    name: &str,
    available: &mut HashMap<String, PathBuf>,
    ordered: &mut Vec<KernelModule>,
) -> Result<()> {
    let Some(path) = available.remove(&name.replace('-', "_")) else {
        return Ok(());
    };
    let bytes = decompress(&path).with_context(|| format!("reading {}", path.display()))?;
    // An unpacked package has no modules.dep, but each module's .modinfo lists its dependencies.
    let mut fields = bytes.split(|&byte| byte == 0);
    let depends = fields.find_map(|field| field.strip_prefix(b"depends="));
    for dependency in String::from_utf8_lossy(depends.unwrap_or_default()).split(',') {
        add_with_dependencies(dependency, available, ordered)?;
    }
    ordered.push((format!("{name}.ko"), bytes));
    Ok(())
}

fn decompress(module: &Path) -> Result<Vec<u8>> {
    let mut tool = match module.extension().and_then(|end| end.to_str()) {
        Some("xz") => Command::new("xz"),
        Some("zst") => Command::new("zstd"),
        _ => return files::read(module, MAX_MODULE_BYTES),
    };
    let output = files::memory_file()?;
    let (stdin, stdout) = (File::open(module)?.into(), output.try_clone()?.into());
    Child::spawn_with(tool.arg("-dc"), Default::default(), stdin, Some(stdout))?
        .finish(Duration::from_secs(60))?;
    files::read(&sys::path_of(&output), MAX_MODULE_BYTES)
}

fn only_image_in(folder: &Path) -> Result<PathBuf> {
    let is_image = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        entry.file_type().is_file() && (name.starts_with("vmlinuz") || name.starts_with("bzImage"))
    };
    let entries = WalkDir::new(folder).max_depth(5).into_iter().flatten();
    match &Vec::from_iter(entries.filter(is_image).map(DirEntry::into_path))[..] {
        [only] => Ok(only.clone()),
        [] => bail!("it holds no kernel: neither {IN_BUILD_TREE} nor a vmlinuz"),
        several => bail!("it holds several kernels; name one of {several:?}"),
    }
}
