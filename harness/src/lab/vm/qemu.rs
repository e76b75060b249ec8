//! One boot. All its files are in memory, so nothing is left behind however we end.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use super::Nic;
use super::guest::{Answer, LIB, STARTED};
use crate::child::{Child, last_lines};
use crate::files;
use crate::model::Unit;
use crate::sys::{self, path_of};

const QEMU: &str = "qemu-system-x86_64";
/// An emulated boot takes some seconds, or some tens of them on a busy machine.
pub const START_UP: Duration = Duration::from_secs(60);
/// The guest's memory, before that for its initramfs.
const BASE_MEBIBYTES: u64 = 768;

/// Refuses what this machine's QEMU can't do, before anything is booted.
pub fn require(nics: &[Nic]) -> Result<()> {
    files::find_on_path(QEMU)
        .with_context(|| format!("{QEMU} is not on PATH: install qemu-system-x86"))?;
    for nic in nics {
        let device = nic.qemu_device();
        let help = Child::run(
            Command::new(QEMU).args(["-device", &format!("{device},help")]),
            START_UP,
        )?;
        ensure!(
            help.contains(&format!("{device} options")),
            "this {QEMU} can't emulate {nic}: put QEMU 8 or later on PATH"
        );
    }
    Ok(())
}

/// Returns the guest's answer.
pub fn boot<T: serde::de::DeserializeOwned>(
    image: &Path,
    initramfs: &File,
    unit: Unit,
    nic: Option<Nic>,
    append: &str,
    limit: Duration,
) -> Result<Answer<T>> {
    let console = sys::memory_file()?;
    let result = sys::memory_file()?;
    let (machine, clock) = match unit {
        Unit::Ns => ("-accel kvm -cpu host -smp 2,sockets=2", ""),
        // One guest nanosecond is then one instruction. Calibrating and checking the APIC timer
        // would spin for most of the boot, so the guest does without it.
        Unit::Instructions => (
            "-accel tcg -icount shift=0,sleep=off -smp 1 -rtc clock=vm",
            "tsc=reliable tsc_early_khz=1000000 nolapic_timer no_timer_check",
        ),
    };
    let mut command = Command::new(QEMU);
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
        .arg((BASE_MEBIBYTES + 3 * initramfs_mebibytes).to_string());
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
    let console =
        || String::from_utf8_lossy(&fs::read(path_of(&console)).unwrap_or_default()).into_owned();
    let mut status = qemu.wait(START_UP.min(limit))?;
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

fn why_it_reset(console: &str) -> String {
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
