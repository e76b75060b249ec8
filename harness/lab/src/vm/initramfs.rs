//! The guest's whole file system: hookbench as init, and what its job needs.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Component, Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cpio::NewcBuilder;

use super::guest::{BIN, CONFIG_PATH, GuestConfig, LIB};
use super::image::{KernelImage, KernelModule};
use super::options::GuestJob;
use hookbench_base::files;
use hookbench_net::child::Child;
use hookbench_net::sys;

/// The guest has each file in memory twice while it unpacks the initramfs.
const MAX_FILE_BYTES: u64 = 512 << 20;

pub fn make(
    job: &GuestJob,
    config: &GuestConfig,
    image: &KernelImage,
    modules: &[KernelModule],
) -> Result<File> {
    let mut archive = CpioArchive {
        out: BufWriter::new(files::memory_file()?),
        present: HashSet::new(),
    };
    for mount_point in ["/proc", "/sys", "/dev"] {
        archive.add_folders(mount_point.as_ref())?;
    }
    archive.add_folders(&config.folder)?;
    archive.add_executable(&sys::own_executable(), "/init".as_ref())?;
    for executable in &job.executables {
        archive.add_executable(executable, &Path::new(BIN).join(files::name_of(executable)))?;
    }
    // At the same paths as on the host, so that the command line works as it was typed.
    for file in &job.files {
        archive.add_file(file, &config.folder.join(file))?;
    }
    if let Some(kconfig) = image.config() {
        archive.add_file(&kconfig, format!("/boot/config-{}", image.release).as_ref())?;
    }
    for (name, bytes) in modules {
        archive.add(&Path::new(LIB).join(name), bytes)?;
    }
    archive.add(CONFIG_PATH.as_ref(), &serde_json::to_vec(config)?)?;
    Ok(cpio::newc::trailer(archive.out)?.into_inner()?)
}

struct CpioArchive {
    out: BufWriter<File>,
    present: HashSet<PathBuf>,
}

impl CpioArchive {
    fn entry(&mut self, path: &Path, mode: u32, content: &[u8]) -> Result<()> {
        if self.present.insert(path.into()) {
            let name = path.to_str();
            let name = name.with_context(|| format!("{} is not a UTF-8 path", path.display()))?;
            let header = NewcBuilder::new(name.trim_start_matches('/')).mode(mode);
            let mut entry = header.write(&mut self.out, content.len().try_into()?);
            entry.write_all(content)?;
            entry.finish()?;
        }
        Ok(())
    }

    /// Like `mkdir -p`. Returns the path with every `..` resolved.
    fn add_folders(&mut self, path: &Path) -> Result<PathBuf> {
        let mut here = PathBuf::from("/");
        for part in path.components() {
            match part {
                Component::Normal(name) => {
                    here.push(name);
                    self.entry(&here, libc::S_IFDIR | 0o755, &[])?;
                }
                Component::ParentDir => drop(here.pop()),
                _ => {}
            }
        }
        Ok(here)
    }

    fn add(&mut self, path: &Path, content: &[u8]) -> Result<()> {
        let folder = self.add_folders(path.parent().unwrap_or(path))?;
        let path = folder.join(path.file_name().unwrap_or_default());
        self.entry(&path, libc::S_IFREG | 0o755, content)
    }

    fn add_file(&mut self, from: &Path, to: &Path) -> Result<()> {
        let (name, limit) = (from.display(), MAX_FILE_BYTES >> 20);
        let cant_read = || format!("can't read {name}");
        let file = fs::metadata(from).with_context(cant_read)?;
        ensure!(
            file.is_file(),
            "{name} must be a regular file, to go into a guest"
        );
        ensure!(
            file.len() <= MAX_FILE_BYTES,
            "{name} is over a guest's limit of {limit} MiB"
        );
        self.add(to, &fs::read(from).with_context(cant_read)?)
    }

    /// Also adds its shared libraries.
    fn add_executable(&mut self, from: &Path, to: &Path) -> Result<()> {
        self.add_file(from, to)?;
        let mut ldd = Command::new("ldd");
        // Among a library's glibc-hwcaps builds, the loader then picks one that TCG can run.
        ldd.env("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-AVX512F");
        let mut ldd = Child::spawn(ldd.arg(from), Default::default())?;
        // Its status is ignored: it fails on a static executable, which needs no library.
        ldd.wait(Duration::from_secs(30))?;
        let output = ldd.output();
        for (line, _address) in output
            .lines()
            .filter_map(|line| line.trim().rsplit_once(" (0x"))
        {
            match line.split_once(" => ") {
                Some((name, path)) => self.add_file(path.as_ref(), &Path::new(LIB).join(name))?,
                None if line.starts_with('/') => self.add_file(line.as_ref(), line.as_ref())?,
                None => {}
            }
        }
        Ok(())
    }
}
