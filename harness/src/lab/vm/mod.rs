//! Boots kernels under QEMU in turn, and brings back what hookbench measured inside.

pub mod guest;
mod image;
mod initramfs;
mod qemu;

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::error::{ensure_usage, usage};
use crate::model::{self, Unit, named_values};
use crate::record::Record;
use crate::{files, machine, terminal};
use image::Image;

/// The fewest from which `compare` can tell the spread between boots.
const BOOTS_TO_COMPARE: usize = 3;
const TIME_PER_CASE: Duration = Duration::from_secs(120);

named_values! {
    pub enum Clock {
        /// Nanoseconds, under KVM
        Time,
        /// Instructions, counted by the emulator: free of noise, and blind to caches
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
pub struct Errand {
    pub arguments: Vec<String>,
    pub files: Vec<PathBuf>,
    pub executables: Vec<PathBuf>,
    pub cases: usize,
    pub duration: Option<Duration>,
}

impl Options {
    /// Time is counted under KVM and instructions under emulation, and never the other way round.
    fn unit(&self) -> Result<Unit> {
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

/// Fills `record` with the boots that finished, even if a later one fails.
pub fn measure(options: &Options, errand: &Errand, record: &mut Record) -> Result<()> {
    ensure_usage!(
        cfg!(target_arch = "x86_64"),
        "vm runs x86-64 guests on an x86-64 host"
    );
    let unit = options.unit()?;
    let mut kernels = prepare(options, errand, unit)?;
    let outcome = boot_in_turn(&mut kernels, options, errand, unit);
    let mut finished = Vec::new();
    for kernel in kernels {
        if !kernel.runs.is_empty() {
            finished.push((kernel.name, Record::joined(kernel.runs)?));
        }
    }
    if let Some(all) = Record::of_kernels(finished) {
        *record = Record {
            command: std::mem::take(&mut record.command),
            ..all
        };
    }
    outcome
}

struct Kernel {
    name: String,
    image: Image,
    initramfs: File,
    /// What each boot has brought back.
    runs: Vec<Record>,
}

fn prepare(options: &Options, errand: &Errand, unit: Unit) -> Result<Vec<Kernel>> {
    let mut names = Vec::new();
    let mut images = Vec::new();
    for path in &options.kernels {
        names.push(files::name_of(path.components().as_path()));
        images.push(Image::find(path).with_context(|| path.display().to_string())?);
    }
    let mut kernels = Vec::new();
    for (name, image) in model::numbered(&names).into_iter().zip(images) {
        let initramfs = initramfs::make(errand, unit, &image, &image.modules(&options.modules)?)?;
        kernels.push(Kernel {
            name,
            image,
            initramfs,
            runs: Vec::new(),
        });
    }
    Ok(kernels)
}

fn boot_in_turn(
    kernels: &mut [Kernel],
    options: &Options,
    errand: &Errand,
    unit: Unit,
) -> Result<()> {
    let default_boots = if kernels.len() > 1 {
        BOOTS_TO_COMPARE
    } else {
        1
    };
    let boots = options.boots.unwrap_or(default_boots);
    let asked_for = errand.duration.unwrap_or_default();
    let default_limit = qemu::START_UP + TIME_PER_CASE * errand.cases as u32 + asked_for * 4;
    let limit = options.timeout.unwrap_or(default_limit);
    let all_boots = boots * kernels.len();
    let mut done = 0;
    for boot in 1..=boots {
        for kernel in kernels.iter_mut() {
            let doing = format!("{}, boot {boot} of {boots}", kernel.name);
            terminal::progress(done as f64 / all_boots as f64, doing);
            let run = qemu::boot(
                &kernel.image.file,
                &kernel.initramfs,
                unit,
                &options.append,
                limit,
            );
            kernel.runs.push(run.with_context(|| kernel.name.clone())?);
            done += 1;
        }
    }
    Ok(())
}
