//! Runs QEMU. All of a boot's files are memfds, so nothing is left behind however we exit.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;

use super::cpus::KvmCpus;
use super::guest::{GuestConfig, GuestReply, LIB, STARTED};
use super::image::KernelImage;
use super::nic::Nic;
use super::options::{GuestJob, VmOptions};
use super::{initramfs, progress};
use hookbench_base::error::ensure_usage;
use hookbench_base::files;
use hookbench_net::child::{Child, last_lines};
use hookbench_net::sys::path_of;
use hookbench_record::model::{self, Unit};

/// Fedora has the second too, and RHEL has only the last.
const NAMES: [&str; 3] = ["qemu-system-x86_64", "qemu-kvm", "/usr/libexec/qemu-kvm"];
/// An emulated boot takes seconds, or tens of seconds on a busy machine.
const START_TIMEOUT: Duration = Duration::from_secs(60);
const TIMEOUT_PER_CASE: Duration = Duration::from_secs(120);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
/// The guest's RAM, besides its initramfs and a KVM guest's cold pool. An emulated guest's pool fits in it.
const BASE_MEMORY_BYTES: u64 = 768 << 20;
/// The guest runs the host's libraries, which may be built for x86-64-v3. The model is the same on every
/// host, so that counts can be compared. It has no ERMS or FSRM, with which the kernel would copy by
/// `rep movsb`, counted as an instruction per byte. With XSAVE but no XSAVEOPT, the kernel hangs in QEMU.
const TCG_CPU: &str = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,\
    +xsave,+xsaveopt,+avx,+avx2,+bmi1,+bmi2,+f16c,+fma,+abm,+movbe";
const KERNEL_PARAMETERS: &str = "console=ttyS0 quiet loglevel=5 panic=-1 oops=panic reboot=t nokaslr norandmaps cryptomgr.notests";
/// Calibrating and checking the APIC timer would spin for most of an emulated boot, so it is off.
const TCG_PARAMETERS: &str = "tsc=reliable tsc_early_khz=1000000 nolapic_timer no_timer_check";

pub fn find_qemu() -> Result<PathBuf> {
    let [usual, other, on_rhel] = NAMES;
    let found = NAMES.iter().find_map(|name| which::which(name).ok());
    found.with_context(|| {
        format!("neither {usual} nor {other} is on PATH, and there is no {on_rhel}: install qemu-system-x86 or qemu-kvm")
    })
}

/// One kernel with one kind of link, ready to boot.
pub struct Guest {
    /// The kernel's name, unique among those of the command.
    pub kernel: String,
    pub image: KernelImage,
    pub nic: Option<Nic>,
    initramfs: File,
}

impl Guest {
    pub fn name(&self) -> String {
        match self.nic {
            Some(nic) => format!("{} with {nic}", self.kernel),
            None => self.kernel.clone(),
        }
    }
}

/// Boots all the guests of one command.
pub struct Qemu<'a> {
    program: PathBuf,
    options: &'a VmOptions,
    job: &'a GuestJob,
    unit: Unit,
    /// `None` under TCG.
    pub kvm_cpus: Option<KvmCpus>,
}

impl<'a> Qemu<'a> {
    /// Refuses what this machine's QEMU can't do, before anything is booted.
    pub fn new(options: &'a VmOptions, job: &'a GuestJob) -> Result<Self> {
        let is_x86 = cfg!(target_arch = "x86_64");
        ensure_usage!(is_x86, "vm runs x86-64 guests on an x86-64 host");
        let unit = options.unit()?;
        let program = find_qemu()?;
        for nic in &options.nics {
            let device = nic.qemu_device();
            let mut help = Command::new(&program);
            help.args(["-device", &format!("{device},help")]);
            ensure!(
                Child::run(&mut help, START_TIMEOUT)?.contains(&format!("{device} options")),
                "this {} can't emulate {nic}: put QEMU 8 or later on PATH",
                files::name_of(&program)
            );
        }
        Ok(Self {
            program,
            options,
            job,
            unit,
            kvm_cpus: (unit == Unit::Ns).then(KvmCpus::choose).transpose()?,
        })
    }

    /// Prepares a guest for each kernel and link, with those of one kernel side by side.
    pub fn guests(&self) -> Result<Vec<Guest>> {
        let kernels = &self.options.kernels;
        let names = Vec::from_iter(kernels.iter().map(|path| files::name_of(path)));
        let mut guests = Vec::new();
        for (kernel, path) in model::numbered(&names).into_iter().zip(kernels) {
            let image = KernelImage::find(path).with_context(|| path.display().to_string())?;
            for nic in self.options.links() {
                let drivers = nic.map_or(&[][..], Nic::modules);
                let modules = image.modules(drivers, &self.options.modules)?;
                let config = GuestConfig {
                    arguments: self.job.arguments.clone(),
                    unit: self.unit,
                    caches: self.kvm_cpus.as_ref().map(KvmCpus::caches),
                    nic,
                    folder: std::env::current_dir()?,
                    modules: modules.iter().map(|(name, _)| name.clone()).collect(),
                };
                guests.push(Guest {
                    kernel: kernel.clone(),
                    image: image.clone(),
                    nic,
                    initramfs: initramfs::make(self.job, &config, &image, &modules)?,
                });
            }
        }
        Ok(guests)
    }

    fn command(&self, guest: &Guest, serial_ports: [&File; 2]) -> Result<Command> {
        // With `-icount shift=0`, one guest nanosecond is one instruction.
        let mut accel =
            format!("tcg -cpu {TCG_CPU} -icount shift=0,sleep=off -smp 1 -rtc clock=vm");
        let mut clock = TCG_PARAMETERS;
        let mut memory = BASE_MEMORY_BYTES + 3 * guest.initramfs.metadata()?.len();
        if let Some(cpus) = &self.kvm_cpus {
            let count = cpus.host_cpus.len();
            accel = format!(
                "kvm -cpu host,host-cache-info=on -smp {count},sockets={count} -name hookbench,debug-threads=on"
            );
            clock = "";
            if self.job.needs_cold_pool {
                memory += cpus.cold_pool_bytes();
            }
        }
        let nic = guest.nic.map(Nic::qemu_arguments).unwrap_or_default();
        let machine = format!(
            "-accel {accel} -nodefaults -no-user-config -no-reboot -display none -nic none {nic} -m {}",
            memory >> 20
        );
        let append = &self.options.append;
        let parameters = format!("{KERNEL_PARAMETERS} {clock} LD_LIBRARY_PATH={LIB} {append}");
        let mut command = Command::new(&self.program);
        command.args(machine.split_whitespace());
        command.arg("-kernel").arg(&guest.image.file);
        command.arg("-initrd").arg(path_of(&guest.initramfs));
        command.args(["-append", &parameters]);
        for port in serial_ports {
            command.args(["-serial", &format!("file:{}", path_of(port).display())]);
        }
        Ok(command)
    }

    /// `on_progress` is given the guest's latest report now and then, if it makes any.
    pub fn boot<T: DeserializeOwned>(
        &self,
        guest: &Guest,
        on_progress: impl Fn(f64, &str),
    ) -> Result<GuestReply<T>> {
        let work = TIMEOUT_PER_CASE * self.job.cases as u32;
        let work = work + self.job.duration.unwrap_or_default() * 4;
        let timeout = self.options.timeout.unwrap_or(START_TIMEOUT + work);
        let (console, reply) = (files::memory_file()?, files::memory_file()?);
        let mut command = self.command(guest, [&console, &reply])?;
        let mut qemu = Child::spawn(&mut command, Default::default())?;
        let start = Instant::now();
        if let Some(cpus) = &self.kvm_cpus {
            cpus.pin(&mut qemu, START_TIMEOUT)?;
        }
        let read_console = || {
            String::from_utf8_lossy(&fs::read(path_of(&console)).unwrap_or_default()).into_owned()
        };
        // A guest that makes progress doesn't hang, so only the user's own limit counts from the start.
        let (mut reported, mut alive_at) = (None, start);
        let status = loop {
            let status = qemu.wait(PROGRESS_INTERVAL.min(timeout))?;
            let console = read_console();
            let limit = match console.contains(STARTED) {
                true => timeout,
                false => START_TIMEOUT.min(timeout),
            };
            if let Some((share, doing)) = progress::latest(&console) {
                on_progress(share, doing);
                if reported.replace(share) != Some(share) && self.options.timeout.is_none() {
                    alive_at = Instant::now();
                }
            }
            if status.is_some() || alive_at.elapsed() > limit {
                break status;
            }
        };
        let console = progress::without_reports(&read_console());
        let console_tail = match last_lines(&console, 20) {
            tail if tail.is_empty() => "Its console is empty.".into(),
            tail => format!("Its console ends:\n{tail}"),
        };
        let json = files::read_prefix(&path_of(&reply), u64::MAX);
        let reply: Option<Result<GuestReply<T>, String>> = serde_json::from_slice(&json).ok();
        let seconds = start.elapsed().as_secs();
        let cause = match (reply, status) {
            (Some(Ok(mut reply)), _) => {
                reply.console_tail = console_tail;
                return Ok(reply);
            }
            (Some(Err(error)), _) => format!("in the guest: {error}"),
            (None, None) => format!("the guest hangs: it timed out after {seconds} s"),
            (None, Some(status)) if status.success() => cause_of_reset(&console),
            (None, Some(status)) => format!("QEMU failed ({status}){}", qemu.output_excerpt()),
        };
        bail!("{cause}\n{console_tail}")
    }
}

fn cause_of_reset(console: &str) -> String {
    // The dynamic loader's two refusals, and init killed by SIGILL.
    let signs = [
        "CPU ISA level is lower than required",
        "CPU does not support x86-64",
        "kill init! exitcode=0x00000004",
    ];
    if signs.iter().any(|sign| console.contains(sign)) {
        return "hookbench or a library of this host's has instructions that the guest's CPU lacks. \
            The emulator has those of x86-64-v3 from QEMU 7.2, and no AVX-512"
            .into();
    }
    let mut lines = console.lines();
    match lines.find_map(|line| line.split_once("Kernel panic")) {
        Some((_, why)) => format!("the guest's kernel panicked{why}"),
        None => "the guest reset without a result: is the image intact, with a serial console and \
            initramfs support?"
            .into(),
    }
}
