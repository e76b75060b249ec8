//! Boots kernels under QEMU in turn, and brings back what hookbench measured inside.

mod boots;
mod cpus;
pub mod guest;
mod image;
mod initramfs;
mod nic;
mod qemu;

pub use boots::{Measured, measure};
pub use nic::{NIC_PORTS, Nic};
pub use qemu::find_qemu;

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use guest::Answer;
use hookbench_base::error::{Interrupted, ensure_usage, usage};
use hookbench_base::{files, terminal};
use hookbench_net::machine;
use hookbench_record::model::{self, Unit, named_values};
use image::Image;
use qemu::Qemu;

const TIME_PER_CASE: Duration = Duration::from_secs(120);

named_values! {
    pub enum Clock {
        /// Nanoseconds, under KVM
        Time,
        /// Instructions, counted by the emulator: steady, and blind to caches
        Instructions,
    }
}

named_values! {
    pub enum Accel {
        /// KVM where the CPU shows vmx or svm, unless instructions are counted
        Auto,
        Kvm,
        Tcg,
    }
}

pub struct Options {
    /// The first is the baseline.
    pub kernels: Vec<PathBuf>,
    /// Empty for the private link.
    pub nics: Vec<Nic>,
    pub clock: Option<Clock>,
    pub accel: Accel,
    /// Of each kernel.
    pub boots: Option<usize>,
    /// For each boot.
    pub timeout: Option<Duration>,
    pub modules: Vec<String>,
    /// More words for the kernel's command line.
    pub append: String,
}

/// What the guest is to do, and what it needs from the host for that.
#[derive(Default)]
pub struct GuestJob {
    pub arguments: Vec<String>,
    pub files: Vec<PathBuf>,
    pub executables: Vec<PathBuf>,
    pub needs_cold_pool: bool,
    pub cases: usize,
    pub duration: Option<Duration>,
    /// Of the result of one boot.
    pub expected_bytes: u64,
}

impl Options {
    /// Each has a boot of its own.
    fn links(&self) -> Vec<Option<Nic>> {
        let mut links = Vec::new();
        for &nic in &self.nics {
            if !links.contains(&Some(nic)) {
                links.push(Some(nic));
            }
        }
        if links.is_empty() { vec![None] } else { links }
    }

    /// For one boot.
    fn limit(&self, job: &GuestJob) -> Duration {
        let asked_for = job.duration.unwrap_or_default();
        let by_default = qemu::START_UP + TIME_PER_CASE * job.cases as u32 + asked_for * 4;
        self.timeout.unwrap_or(by_default)
    }

    /// Time is counted under KVM and instructions under emulation, and never the other way round.
    pub fn unit(&self) -> Result<Unit> {
        if !self.nics.is_empty() {
            ensure_usage!(
                self.clock != Some(Clock::Time) && self.accel != Accel::Kvm,
                "an emulated NIC's times mean nothing, so --nic counts instructions, without KVM"
            );
            return Ok(Unit::Instructions);
        }
        let has_extensions = machine::has_cpu_flag("vmx") || machine::has_cpu_flag("svm");
        let kvm = || {
            File::options()
                .read(true)
                .write(true)
                .open("/dev/kvm")
                .map(drop)
                .context("can't open /dev/kvm")
        };
        let refusal = "emulated times mean nothing, so --clock time needs KVM";
        match (self.clock, self.accel) {
            (Some(Clock::Instructions), Accel::Kvm) => Err(usage(
                "--clock instructions needs the emulator, not --accel kvm",
            )),
            (Some(Clock::Time), Accel::Tcg) => {
                Err(usage(format!("{refusal}: use --clock instructions")))
            }
            (Some(Clock::Instructions), _) | (None, Accel::Tcg) => Ok(Unit::Instructions),
            (None, Accel::Auto) => Ok(if has_extensions && kvm().is_ok() {
                Unit::Ns
            } else {
                Unit::Instructions
            }),
            (Some(Clock::Time), Accel::Auto) if !has_extensions => {
                anyhow::bail!(
                    "{refusal}, and this CPU shows neither vmx nor svm: use --clock instructions"
                )
            }
            _ => kvm().map(|()| Unit::Ns),
        }
    }
}

/// Boots each kernel once, and gives each one's name and answer to `take`. One that fails doesn't stop
/// the others, and the error has the causes of all.
pub fn ask_each<T: DeserializeOwned>(
    options: &Options,
    job: &GuestJob,
    mut take: impl FnMut(String, Answer<T>),
) -> Result<()> {
    let (qemu, kernels) = prepare(options, job)?;
    let count = kernels.len();
    let mut failures = Vec::new();
    for (
        done,
        Kernel {
            name,
            image,
            guests,
        },
    ) in kernels.into_iter().enumerate()
    {
        terminal::progress(done as f64 / count as f64, name.clone());
        match qemu.boot(&image.file, &guests[0]) {
            Ok(answer) => take(name, answer),
            Err(error) if error.is::<Interrupted>() => return Err(error),
            Err(error) => failures.push(format!("{name}: {error:#}")),
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

struct Kernel {
    name: String,
    image: Image,
    guests: Vec<Guest>,
}

/// A kernel with one kind of link.
struct Guest {
    nic: Option<Nic>,
    initramfs: File,
}

fn prepare(options: &Options, job: &GuestJob) -> Result<(Qemu, Vec<Kernel>)> {
    ensure_usage!(
        cfg!(target_arch = "x86_64"),
        "vm runs x86-64 guests on an x86-64 host"
    );
    let qemu = Qemu::new(options, job)?;
    let mut names = Vec::new();
    let mut images = Vec::new();
    for path in &options.kernels {
        names.push(files::name_of(path.components().as_path()));
        images.push(Image::find(path).with_context(|| path.display().to_string())?);
    }
    let mut kernels = Vec::new();
    for (name, image) in model::numbered(&names).into_iter().zip(images) {
        let mut guests = Vec::new();
        for nic in options.links() {
            let modules = image.modules(nic.map_or(&[], Nic::modules), &options.modules)?;
            let initramfs = initramfs::make(job, &qemu.cpus, nic, &image, &modules)?;
            guests.push(Guest { nic, initramfs });
        }
        kernels.push(Kernel {
            name,
            image,
            guests,
        });
    }
    Ok((qemu, kernels))
}
