//! The raw system calls that no crate wraps for us. Errors name the call.

pub mod bpf;
pub mod ethtool;
pub mod kallsyms;
pub mod loaded;
pub mod loops;
mod mapping;
pub mod net;
mod numa;
pub mod packet_ring;
mod sched;
pub mod xsk;

pub use mapping::Mapping;
pub use numa::MemoryPolicy;
pub use sched::{
    Affinity, Policy, RealTimeGuard, allowed_cpus, is_allowed, is_runnable, permitted_cpus,
    pin_this_thread, pin_thread, schedule_this_thread, threads_of,
};

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use nix::sched::CloneFlags;
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;

use hookbench_base::error::check_errno;

/// Like [`check_errno`], for a call that has just made a file descriptor.
fn new_fd<T: Into<i64>>(call: &'static str, returned: T) -> Result<OwnedFd> {
    let fd = check_errno(call, returned)? as i32;
    // SAFETY: every caller passes a descriptor that nothing else owns yet.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// The first errno in an error's chain of causes.
pub fn errno(error: &anyhow::Error) -> Option<i32> {
    let errno = |cause: &(dyn std::error::Error + 'static)| match cause.downcast_ref::<io::Error>()
    {
        Some(error) => error.raw_os_error(),
        None => Some(*cause.downcast_ref::<nix::Error>()? as i32),
    };
    error.chain().find_map(errno)
}

/// Sets a perf event's period, in units of what it counts.
pub fn set_sampling_period(event: &impl AsRawFd, period: u64) -> Result<()> {
    const PERF_EVENT_IOC_PERIOD: libc::Ioctl = libc::_IOW::<u64>(b'$' as u32, 4);
    // SAFETY: the request reads one u64.
    let returned = unsafe { libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_PERIOD, &period) };
    check_errno("PERF_EVENT_IOC_PERIOD", returned).map(drop)
}

pub fn set_option<T: Copy>(socket: impl AsFd, level: i32, name: i32, value: &T) -> Result<()> {
    let fd = socket.as_fd().as_raw_fd();
    let size = size_of::<T>() as u32;
    // SAFETY: `value` is readable for `size` bytes.
    let returned = unsafe { libc::setsockopt(fd, level, name, (&raw const *value).cast(), size) };
    check_errno("setsockopt", returned).map(drop)
}

pub fn get_option<T: bytemuck::Pod>(socket: impl AsFd, level: i32, name: i32) -> Result<T> {
    let fd = socket.as_fd().as_raw_fd();
    let mut value = T::zeroed();
    let mut size = size_of::<T>() as u32;
    // SAFETY: `value` is writable for `size` bytes, and any bytes make a valid one.
    check_errno("getsockopt", unsafe {
        libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut size)
    })?;
    Ok(value)
}

/// CLOCK_MONOTONIC, the clock that BPF programs read.
pub fn now_ns() -> u64 {
    read_clock(nix::time::ClockId::CLOCK_MONOTONIC)
}

/// The calling thread's CPU time.
pub fn thread_time_ns() -> u64 {
    read_clock(nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID)
}

fn read_clock(clock: nix::time::ClockId) -> u64 {
    nix::time::clock_gettime(clock).map_or(0, |now| now.num_nanoseconds() as u64)
}

/// A detached sysfs mount that shows the calling thread's network namespace.
pub(crate) fn private_sysfs() -> Result<OwnedFd> {
    const CLOEXEC: u32 = 1;
    const FSCONFIG_CMD_CREATE: u32 = 6;
    // SAFETY: the name is a C string.
    let context = unsafe { libc::syscall(libc::SYS_fsopen, c"sysfs".as_ptr(), CLOEXEC) };
    let context = new_fd("fsopen", context)?;
    let fd = context.as_raw_fd();
    // SAFETY: this command takes no pointers.
    check_errno("fsconfig", unsafe {
        libc::syscall(libc::SYS_fsconfig, fd, FSCONFIG_CMD_CREATE, 0, 0, 0)
    })?;
    // SAFETY: the call takes no pointers.
    new_fd("fsmount", unsafe {
        libc::syscall(libc::SYS_fsmount, fd, CLOEXEC, 0)
    })
}

/// What `dmesg` prints.
pub fn kernel_log() -> Result<String> {
    const READ_ALL: i32 = 3;
    let mut log = vec![0u8; 1 << 20];
    // SAFETY: the buffer is writable for the stated length.
    let length = check_errno("klogctl", unsafe {
        libc::klogctl(READ_ALL, log.as_mut_ptr().cast(), log.len() as i32)
    })?;
    Ok(String::from_utf8_lossy(&log[..length as usize]).into_owned())
}

/// A path by which our children can open one of our files.
pub fn path_of(file: &std::fs::File) -> std::path::PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
}

pub fn own_executable() -> std::path::PathBuf {
    std::env::current_exe()
        .ok()
        .filter(|path| path.exists())
        .unwrap_or_else(|| format!("/proc/{}/exe", std::process::id()).into())
}

/// Where and as whom a child runs.
#[derive(Default)]
pub struct Confinement {
    pub netns: Option<OwnedFd>,
    pub cpu: Option<usize>,
    pub policy: Option<Policy>,
    pub as_nobody: bool,
    pub has_own_session: bool,
}

/// Also sets `PR_SET_PDEATHSIG`, and starts a process group so that Ctrl-C doesn't reach the child.
pub(crate) fn confine(command: &mut Command, confinement: Confinement) {
    const NOBODY: u32 = 65534;
    let parent = nix::unistd::getpid();
    let enter = move || {
        if confinement.has_own_session {
            nix::unistd::setsid()?;
        } else {
            nix::unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
        }
        if let Some(netns) = &confinement.netns {
            nix::sched::setns(netns, CloneFlags::CLONE_NEWNET)?;
        }
        if let Some(cpu) = confinement.cpu {
            pin_this_thread(cpu)?;
        }
        if let Some(policy) = confinement.policy {
            schedule_this_thread(policy)?;
        }
        if confinement.as_nobody {
            // The securebit keeps our capabilities until exec, which may need them to reach the
            // file. The other calls fail only if we aren't root to begin with.
            // SAFETY: the only pointer is an empty group list.
            unsafe {
                libc::prctl(libc::PR_SET_SECUREBITS, libc::SECBIT_NO_SETUID_FIXUP);
                libc::setgroups(0, std::ptr::null());
                libc::setresgid(NOBODY, NOBODY, NOBODY);
                libc::setresuid(NOBODY, NOBODY, NOBODY);
            }
        }
        // Last, because changing credentials clears it.
        nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL)?;
        if nix::unistd::getppid() != parent {
            return Err(io::ErrorKind::Interrupted.into());
        }
        Ok(())
    };
    // SAFETY: the closure makes system calls only; it takes no lock and doesn't allocate.
    unsafe { command.pre_exec(enter) };
}
