//! Boots kernels under QEMU in turn, and brings back what hookbench measured inside.

pub mod guest;
mod image;
mod initramfs;
mod qemu;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::error::{ensure_usage, usage};
use crate::record::{Record, Unit};
use crate::{arm, files, machine, terminal};
use image::Image;

/// The fewest from which `compare` can tell the spread between boots.
const BOOTS_TO_COMPARE: u8 = 3;

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Clock {
    /// Nanoseconds, under KVM
    Time,
    /// Instructions, counted by the emulator: free of noise, and blind to caches
    Instructions,
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Accel {
    /// KVM where the CPU shows vmx or svm, unless instructions are counted
    Auto,
    Kvm,
    Tcg,
}

#[derive(clap::Args)]
pub struct VmOptions {
    /// A bzImage, a kernel build tree or an unpacked distribution kernel; the first is the baseline
    #[arg(long, required = true, value_name = "IMAGE")]
    pub kernel: Vec<PathBuf>,
    /// What the figures count [default: time under KVM, else instructions]
    #[arg(long)]
    clock: Option<Clock>,
    /// How QEMU runs the guest
    #[arg(long, default_value = "auto")]
    accel: Accel,
    /// Boots of each kernel [default: 3 when comparing, else 1]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=100))]
    boots: Option<u8>,
    /// Give up on a boot after this long [default: 60s to start, then 2m a case]
    #[arg(long, value_parser = crate::plan::duration)]
    timeout: Option<Duration>,
    /// Also load this module in the guest
    #[arg(long, value_name = "NAME")]
    module: Vec<String>,
    /// Add to the guest's kernel command line
    #[arg(long, value_name = "WORDS")]
    append: Option<String>,
    /// `run` or `tx`, and its options
    #[arg(last = true, required = true)]
    pub command: Vec<String>,
}

/// What the guest is to do, and what it needs from the host for that.
#[derive(Default)]
pub struct Work {
    pub arguments: Vec<String>,
    pub files: Vec<PathBuf>,
    pub executables: Vec<PathBuf>,
    pub cases: usize,
    pub duration: Option<Duration>,
}

impl VmOptions {
    /// Time is counted under KVM and instructions under emulation, and never the other way round.
    fn unit(&self) -> Result<Unit> {
        let has_extensions = machine::has_cpu_flag("vmx") || machine::has_cpu_flag("svm");
        let kvm = || {
            std::fs::File::options()
                .read(true)
                .write(true)
                .open("/dev/kvm")
                .map(drop)
                .context("can't open /dev/kvm")
        };
        let refusal = "emulated times mean nothing, so --clock time needs KVM";
        match (self.clock, self.accel) {
            (Some(Clock::Instructions), Accel::Kvm) => {
                Err(usage("--clock instructions needs the emulator, not --accel kvm"))
            }
            (Some(Clock::Time), Accel::Tcg) => {
                Err(usage(format!("{refusal}: use --clock instructions")))
            }
            (Some(Clock::Instructions), _) | (None, Accel::Tcg) => Ok(Unit::Instructions),
            (None, Accel::Auto) => {
                Ok(if has_extensions && kvm().is_ok() { Unit::Ns } else { Unit::Instructions })
            }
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
pub fn measure(options: &VmOptions, work: &Work, record: &mut Record) -> Result<()> {
    ensure_usage!(cfg!(target_arch = "x86_64"), "vm runs x86-64 guests on an x86-64 host");
    let unit = options.unit()?;
    let images = options
        .kernel
        .iter()
        .map(|path| Image::find(path).with_context(|| path.display().to_string()));
    let images: Vec<Image> = images.collect::<Result<_>>()?;
    let names = arm::numbered(
        options
            .kernel
            .iter()
            .map(|path| files::name_of(&path.components().collect::<PathBuf>()))
            .collect(),
    );
    let archives =
        images.iter().map(|image| initramfs::make(work, unit, &image.modules(&options.module)?));
    let archives: Vec<_> = archives.collect::<Result<_>>()?;
    let boots =
        usize::from(options.boots.unwrap_or(if images.len() > 1 { BOOTS_TO_COMPARE } else { 1 }));
    let usual =
        Duration::from_secs(60 + 120 * work.cases as u64) + work.duration.unwrap_or_default() * 4;
    let append = options.append.as_deref().unwrap_or_default();

    let mut runs = vec![Vec::new(); images.len()];
    let outcome = (0..boots * images.len()).try_for_each(|turn| {
        let (index, boot) = (turn % images.len(), turn / images.len() + 1);
        terminal::progress(
            turn as f64 / (boots * images.len()) as f64,
            format!("{}, boot {boot} of {boots}", names[index]),
        );
        let result = qemu::boot(
            &images[index].file,
            &archives[index],
            unit,
            append,
            options.timeout.unwrap_or(usual),
        );
        result.map(|run| runs[index].push(run)).with_context(|| names[index].clone())
    });
    let finished = names.into_iter().zip(runs).filter(|(_, runs)| !runs.is_empty());
    let kernels =
        finished.map(|(name, runs)| Ok((name, Record::joined(runs)?))).collect::<Result<_>>()?;
    if let Some(all) = Record::of_kernels(kernels) {
        *record = Record { command: std::mem::take(&mut record.command), ..all };
    }
    outcome
}
