//! The guest's whole file system: hookbench as init, and what its job needs.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufWriter, Read};
use std::path::{Component, Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cpio::NewcBuilder;

use super::cpus::GuestCpus;
use super::guest::{BIN, LIB, ORDERS, Orders};
use super::image::Image;
use super::{GuestJob, Nic};
use hookbench_base::files;
use hookbench_net::child::Child;
use hookbench_net::sys;

/// The guest holds it in memory twice while unpacking it.
const MAX_FILE_BYTES: u64 = 512 << 20;

pub fn make(
    job: &GuestJob,
    cpus: &GuestCpus,
    nic: Option<Nic>,
    image: &Image,
    modules: &[(String, Vec<u8>)],
) -> Result<File> {
    let mut archive = Archive {
        out: BufWriter::new(files::memory_file()?),
        present: HashSet::new(),
    };
    let folder = std::env::current_dir()?;
    for needed in [
        "/proc".as_ref(),
        "/sys".as_ref(),
        "/dev".as_ref(),
        folder.as_path(),
    ] {
        archive.add_folders(needed)?;
    }
    archive.add_executable(&sys::own_executable(), "/init".as_ref())?;
    for executable in &job.executables {
        archive.add_executable(executable, &Path::new(BIN).join(files::name_of(executable)))?;
    }
    // At the same paths as on the host, so that the command line holds as it was typed.
    job.files
        .iter()
        .try_for_each(|file| archive.add_file(file, &folder.join(file)))?;
    if let Some(config) = image.config() {
        archive.add_file(&config, format!("/boot/config-{}", image.release).as_ref())?;
    }
    let mut orders = Orders {
        arguments: job.arguments.clone(),
        unit: cpus.unit(),
        caches: cpus.caches(),
        nic,
        folder,
        modules: Vec::new(),
    };
    for (name, bytes) in modules {
        let path = Path::new(LIB).join(format!("{name}.ko"));
        archive.add(&path, bytes.len() as u64, &bytes[..])?;
        orders.modules.push(path);
    }
    let orders = serde_json::to_vec(&orders)?;
    archive.add(ORDERS.as_ref(), orders.len() as u64, &orders[..])?;
    Ok(cpio::newc::trailer(archive.out)?.into_inner()?)
}

struct Archive {
    out: BufWriter<File>,
    present: HashSet<PathBuf>,
}

impl Archive {
    fn entry(&mut self, path: &Path, mode: u32, size: u64, mut content: impl Read) -> Result<()> {
        if self.present.insert(path.into()) {
            let name = path
                .to_str()
                .with_context(|| format!("{} is not a UTF-8 path", path.display()))?;
            let mut entry = NewcBuilder::new(name.trim_start_matches('/'))
                .mode(mode)
                .write(&mut self.out, size as u32);
            std::io::copy(&mut content, &mut entry)?;
            entry.finish()?;
        }
        Ok(())
    }

    /// Makes every folder on the way, and returns where the way ends.
    fn add_folders(&mut self, path: &Path) -> Result<PathBuf> {
        let mut here = PathBuf::from("/");
        for part in path.components() {
            match part {
                Component::Normal(name) => {
                    here.push(name);
                    self.entry(&here, libc::S_IFDIR | 0o755, 0, std::io::empty())?;
                }
                Component::ParentDir => drop(here.pop()),
                _ => {}
            }
        }
        Ok(here)
    }

    fn add(&mut self, path: &Path, size: u64, content: impl Read) -> Result<()> {
        let path = self
            .add_folders(path.parent().unwrap_or(path))?
            .join(path.file_name().unwrap_or_default());
        self.entry(&path, libc::S_IFREG | 0o755, size, content)
    }

    fn add_file(&mut self, from: &Path, to: &Path) -> Result<()> {
        let size = fs::metadata(from)
            .with_context(|| format!("can't read {}", from.display()))?
            .len();
        ensure!(
            size <= MAX_FILE_BYTES,
            "{} is over a guest's limit of {} MiB",
            from.display(),
            MAX_FILE_BYTES >> 20
        );
        self.add(to, size, File::open(from)?)
    }

    fn add_executable(&mut self, from: &Path, to: &Path) -> Result<()> {
        self.add_file(from, to)?;
        let mut ldd = Command::new("ldd");
        // Of a library that has several builds, the loader then picks one that the emulator can run.
        ldd.arg(from)
            .env("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-AVX512F");
        let mut ldd = Child::spawn(&mut ldd, Default::default())?;
        // It fails on a static executable, which needs nothing.
        ldd.wait(Duration::from_secs(30))?;
        for line in ldd
            .output()
            .lines()
            .filter_map(|line| Some(line.rsplit_once(" (0x")?.0.trim()))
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
