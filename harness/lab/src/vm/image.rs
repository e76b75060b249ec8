//! Finds a kernel's image, and the modules that the guest needs from it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use walkdir::WalkDir;

use crate::bzimage::release;
use crate::trailer;
use hookbench_base::files;
use hookbench_net::child::Child;
use hookbench_net::sys;

/// Those that aren't found are taken to be built in. The guest says so if they aren't.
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

pub struct Image {
    pub file: PathBuf,
    pub release: String,
    /// The subjects of those that `kernel` applied.
    pub patches: Option<String>,
    module_root: Option<PathBuf>,
}

impl Image {
    pub fn find(path: &Path) -> Result<Self> {
        let built = path.join("arch/x86/boot/bzImage");
        if built.is_file() {
            return Ok(Self {
                release: release(&built)?,
                patches: patches(&built)?,
                file: built,
                module_root: Some(path.into()),
            });
        }
        let file = fs::canonicalize(if path.is_dir() {
            only_image_in(path)?
        } else {
            path.into()
        })
        .context("can't read it")?;
        let release = release(&file)?;
        // Beside a distribution's /boot/vmlinuz, or around a lib/modules/RELEASE/vmlinuz.
        let roots = file.ancestors().skip(1).flat_map(|top| {
            ["lib/modules", "usr/lib/modules"].map(|to| top.join(to).join(&release))
        });
        let in_build_tree = file
            .ends_with("arch/x86/boot/bzImage")
            .then(|| file.ancestors().nth(4).map(PathBuf::from));
        let module_root = in_build_tree
            .flatten()
            .into_iter()
            .chain(roots)
            .find(|root| root.is_dir());
        Ok(Self {
            patches: patches(&file)?,
            file,
            release,
            module_root,
        })
    }

    /// Its build options: beside a distribution's image, or in its build tree.
    pub fn config(&self) -> Option<PathBuf> {
        let mut places = vec![self.file.with_file_name(format!("config-{}", self.release))];
        if let Some(root) = &self.module_root {
            places.extend([root.join("config"), root.join(".config")]);
        }
        places.into_iter().find(|path| path.is_file())
    }

    /// Names and contents, each after those that it depends on.
    pub fn modules(&self, drivers: &[&str], extra: &[String]) -> Result<Vec<(String, Vec<u8>)>> {
        let entries = self
            .module_root
            .iter()
            .flat_map(WalkDir::new)
            .flatten()
            .map(|entry| entry.into_path());
        let named = entries.filter_map(|path| {
            let name = files::name_of(&path);
            let stem = [".ko", ".ko.xz", ".ko.zst", ".ko.gz"]
                .iter()
                .find_map(|end| name.strip_suffix(end))?;
            Some((stem.replace('-', "_"), path))
        });
        let (mut index, mut ordered): (HashMap<_, _>, _) = (named.collect(), Vec::new());
        for name in extra {
            ensure!(
                index.contains_key(&name.replace('-', "_")),
                "{} has no module {name}",
                self.file.display()
            );
        }
        MODULES
            .iter()
            .chain(drivers)
            .copied()
            .chain(extra.iter().map(String::as_str))
            .try_for_each(|name| add(name, &mut index, &mut ordered))?;
        Ok(ordered)
    }
}

fn add(
    name: &str,
    index: &mut HashMap<String, PathBuf>,
    ordered: &mut Vec<(String, Vec<u8>)>,
) -> Result<()> {
    let Some(path) = index.remove(&name.replace('-', "_")) else {
        return Ok(());
    };
    let bytes = unpacked(&path).with_context(|| format!("reading {}", path.display()))?;
    // An unpacked package has no modules.dep, but each module lists its own needs.
    let needs = bytes
        .split(|&byte| byte == 0)
        .find_map(|field| field.strip_prefix(b"depends="));
    String::from_utf8_lossy(needs.unwrap_or_default())
        .split(',')
        .try_for_each(|need| add(need, index, ordered))?;
    ordered.push((name.into(), bytes));
    Ok(())
}

fn unpacked(module: &Path) -> Result<Vec<u8>> {
    let tool = match module.extension().and_then(|end| end.to_str()) {
        Some("xz") => "xz",
        Some("zst") => "zstd",
        _ => return files::read(module, MAX_MODULE_BYTES),
    };
    let output = files::memory_file()?;
    let stdin = Stdio::from(File::open(module)?);
    let stdout = Some(output.try_clone()?.into());
    Child::spawn_with(
        Command::new(tool).arg("-dc"),
        Default::default(),
        stdin,
        stdout,
    )?
    .finish(Duration::from_secs(60))?;
    files::read(&sys::path_of(&output), MAX_MODULE_BYTES)
}

fn only_image_in(folder: &Path) -> Result<PathBuf> {
    let is_image = |path: &PathBuf| {
        ["vmlinuz", "bzImage"]
            .iter()
            .any(|name| files::name_of(path).starts_with(name))
    };
    let entries = WalkDir::new(folder)
        .max_depth(5)
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_file());
    match &entries
        .map(|entry| entry.into_path())
        .filter(is_image)
        .collect::<Vec<_>>()[..]
    {
        [only] => Ok(only.clone()),
        [] => bail!("it holds no kernel: neither arch/x86/boot/bzImage nor a vmlinuz"),
        several => bail!("it holds several kernels; name one of {several:?}"),
    }
}

fn patches(image: &Path) -> Result<Option<String>> {
    trailer::read(&files::read(image, MAX_IMAGE_BYTES)?)
}
