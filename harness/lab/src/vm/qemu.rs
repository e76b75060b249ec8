//! One boot. All its files are in memory, so nothing is left behind however we end.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use super::cpus::GuestCpus;
use super::guest::{Answer, LIB, STARTED};
use super::{Guest, GuestJob, Options};
use hookbench_base::files;
use hookbench_net::child::{Child, last_lines};
use hookbench_net::sys::path_of;

/// Fedora has the second too, and RHEL has only the last.
const NAMES: [&str; 3] = ["qemu-system-x86_64", "qemu-kvm", "/usr/libexec/qemu-kvm"];
/// An emulated boot takes some seconds, or some tens of them on a busy machine.
pub const START_UP: Duration = Duration::from_secs(60);
/// The guest's memory, before that for its initramfs and for a large pool of cold payloads.
const BASE_MEBIBYTES: u64 = 768;

pub fn find_qemu() -> Result<PathBuf> {
    let [usual, other, on_rhel] = NAMES;
    NAMES.into_iter().find_map(files::find_on_path).with_context(|| {
        format!("neither {usual} nor {other} is on PATH, and there is no {on_rhel}: install qemu-system-x86 or qemu-kvm")
    })
}

/// How every guest of one command is booted.
pub struct Qemu {
    program: PathBuf,
    pub cpus: GuestCpus,
    mebibytes: u64,
    append: String,
    /// For one boot.
    limit: Duration,
}

impl Qemu {
    /// Refuses what this machine's QEMU can't do, before anything is booted.
    pub fn new(options: &Options, job: &GuestJob) -> Result<Self> {
        let unit = options.unit()?;
        let program = find_qemu()?;
        for nic in &options.nics {
            let device = nic.qemu_device();
            let help = Child::run(
                Command::new(&program).args(["-device", &format!("{device},help")]),
                START_UP,
            )?;
            ensure!(
                help.contains(&format!("{device} options")),
                "this {} can't emulate {nic}: put QEMU 8 or later on PATH",
                files::name_of(&program)
            );
        }
        let cpus = GuestCpus::for_counting(unit)?;
        let pool = if job.needs_cold_pool {
            cpus.cold_pool_bytes()
        } else {
            0
        };
        Ok(Self {
            program,
            cpus,
            mebibytes: BASE_MEBIBYTES + (pool >> 20),
            append: options.append.clone(),
            limit: options.limit(job),
        })
    }

    /// Returns the guest's answer.
    pub fn boot<T: serde::de::DeserializeOwned>(
        &self,
        image: &Path,
        Guest { nic, initramfs }: &Guest,
    ) -> Result<Answer<T>> {
        let Self { append, limit, .. } = self;
        let console = files::memory_file()?;
        let result = files::memory_file()?;
        let (machine, clock) = self.cpus.settings();
        let mut command = Command::new(&self.program);
        command.args(machine.split(' ')).args([
            "-nodefaults",
            "-no-user-config",
            "-no-reboot",
            "-display",
            "none",
            "-nic",
            "none",
        ]);
        if let Some(nic) = nic {
            command.args(nic.qemu_arguments());
        }
        let initramfs_mebibytes = initramfs.metadata()?.len() >> 20;
        command
            .arg("-m")
            .arg((self.mebibytes + 3 * initramfs_mebibytes).to_string());
        command
            .arg("-kernel")
            .arg(image)
            .arg("-initrd")
            .arg(path_of(initramfs));
        let settings = "console=ttyS0 quiet loglevel=5 panic=-1 oops=panic \
        reboot=t nokaslr norandmaps cryptomgr.notests";
        command
            .arg("-append")
            .arg(format!("{settings} {clock} LD_LIBRARY_PATH={LIB} {append}"));
        for port in [&console, &result] {
            command
                .arg("-serial")
                .arg(format!("file:{}", path_of(port).display()));
        }

        let mut qemu = Child::spawn(&mut command, Default::default())?;
        let start = Instant::now();
        self.cpus.pin(&mut qemu, START_UP)?;
        let console = || {
            String::from_utf8_lossy(&fs::read(path_of(&console)).unwrap_or_default()).into_owned()
        };
        let mut status = qemu.wait(START_UP.min(*limit))?;
        if status.is_none() && console().contains(STARTED) {
            status = qemu.wait(limit.saturating_sub(start.elapsed()))?;
        }
        let console = console();
        let mut json = Vec::new();
        let answer = files::open(&path_of(&result))?
            .read_to_end(&mut json)
            .ok()
            .and_then(|_| serde_json::from_slice(&json).ok());
        let end_of_console = match last_lines(&console, 20) {
            end if end.is_empty() => "Its console is empty.".into(),
            end => format!("Its console ends:\n{end}"),
        };
        let cause = match (answer, status) {
            (Some(Ok::<Answer<T>, String>(answer)), _) => {
                return Ok(Answer {
                    end_of_console,
                    ..answer
                });
            }
            (Some(Err(error)), _) => format!("in the guest: {error}"),
            (None, None) => format!(
                "the guest hangs: it timed out after {} s",
                start.elapsed().as_secs()
            ),
            (None, Some(status)) if !status.success() => {
                format!("QEMU failed ({status}){}", qemu.last_words())
            }
            (None, Some(_)) => why_it_reset(&console),
        };
        Err(anyhow!("{cause}\n{end_of_console}"))
    }
}

fn why_it_reset(console: &str) -> String {
    // The dynamic loader's refusal, and the end of init by SIGILL.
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
    match console
        .lines()
        .find_map(|line| line.split_once("Kernel panic"))
    {
        Some((_, why)) => format!("the guest's kernel panicked{why}"),
        None => "the guest reset without a result: is the image whole, with a serial console and \
            initramfs support?"
            .into(),
    }
}
