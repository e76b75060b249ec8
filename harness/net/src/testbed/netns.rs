//! A network namespace. Ours are anonymous, so the kernel destroys each with its last reference.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use super::netlink::Netlink;
use crate::sys;
use hookbench_base::files::read_setting;

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

/// These keep stray packets and unrelated work out of a private namespace.
const QUIET: [(&str, &str); 5] = [
    // Every kernel has Reno. Under BBR the rate would follow its pacing, not the hook's cost.
    ("ipv4/tcp_congestion_control", "reno"),
    ("ipv6/conf/default/disable_ipv6", "1"),
    ("ipv4/conf/all/forwarding", "0"),
    ("ipv4/conf/default/forwarding", "0"),
    ("bridge/bridge-nf-call-iptables", "0"),
];

pub struct Netns {
    file: File,
    pub(super) netlink: Netlink,
    socket: OwnedFd,
    sysfs: Option<OwnedFd>,
    pub(super) snmp: File,
    pub(super) snmp6: Option<File>,
    packet_sockets: Option<File>,
    pub inode: u32,
    /// False for the namespace in which the process started.
    pub is_private: bool,
}

impl Netns {
    pub fn private() -> Result<Arc<Self>> {
        on_another_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).context("making a network namespace")?;
            for (name, value) in QUIET {
                // A missing sysctl belongs to a subsystem that this kernel lacks.
                let _ = fs::write(format!("/proc/sys/net/{name}"), value);
            }
            Self::of_this_thread(true)
        })
    }

    pub fn current() -> Result<Arc<Self>> {
        Self::of_this_thread(false)
    }

    /// An existing namespace, for inspection. It counts as private, because it must be entered.
    pub(super) fn of_file(file: &File) -> Result<Arc<Self>> {
        on_another_thread(|| {
            setns(file, CloneFlags::CLONE_NEWNET).context("entering a network namespace")?;
            Self::of_this_thread(true)
        })
    }

    fn of_this_thread(is_private: bool) -> Result<Arc<Self>> {
        let file = File::open(OWN_NAMESPACE).context("opening the network namespace")?;
        let flags = SockFlag::SOCK_CLOEXEC;
        Ok(Arc::new(Self {
            inode: file.metadata()?.ino() as u32,
            file,
            netlink: Netlink::open()?,
            socket: socket(AddressFamily::Inet, SockType::Datagram, flags, None)?,
            sysfs: sys::private_sysfs().ok(),
            snmp: File::open("/proc/thread-self/net/snmp")
                .context("opening the namespace's IPv4 counters")?,
            snmp6: File::open("/proc/thread-self/net/snmp6").ok(),
            packet_sockets: File::open("/proc/thread-self/net/packet").ok(),
            is_private,
        }))
    }

    /// Runs `work` in this namespace, on a temporary thread, so that the caller never changes
    /// namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        if !self.is_private {
            return work();
        }
        on_another_thread(|| {
            setns(&self.file, CloneFlags::CLONE_NEWNET).context("entering a network namespace")?;
            work()
        })
    }

    /// The same on the calling thread, for one system call between two turns. Starting a thread would
    /// take longer than the call.
    pub(super) fn visit<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        if !self.is_private {
            return call();
        }
        let home = File::open(OWN_NAMESPACE).context("opening the network namespace")?;
        setns(&self.file, CloneFlags::CLONE_NEWNET).context("entering a network namespace")?;
        let outcome = call();
        setns(home, CloneFlags::CLONE_NEWNET).context("leaving a network namespace")?;
        outcome
    }

    /// The descriptor that a child passes to `setns`. `None` if it inherits this namespace anyway.
    pub fn for_child(&self) -> Result<Option<OwnedFd>> {
        let file = self.is_private.then(|| self.file.try_clone());
        Ok(file.transpose()?.map(OwnedFd::from))
    }

    /// Writes files in a directory under /proc/sys/net.
    pub(super) fn set_sysctls(&self, folder: &str, settings: &[(&str, &str)]) -> Result<()> {
        let write = |&(name, value)| fs::write(format!("/proc/sys/net/{folder}/{name}"), value);
        self.enter(|| Ok(settings.iter().try_for_each(write)?))
    }

    /// The congestion control that a new TCP socket gets here.
    pub fn tcp_algorithm(&self) -> Result<Option<String>> {
        self.enter(|| Ok(read_setting("/proc/sys/net/ipv4/tcp_congestion_control")))
    }

    /// Whether an `ETH_P_ALL` packet socket is bound to this device, or to all devices.
    pub fn has_sniffer(&self, ifindex: u32) -> bool {
        let table = self.packet_sockets.as_ref().map(reread);
        table
            .and_then(Result::ok)
            .unwrap_or_default()
            .lines()
            .any(
                |line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                    [_, _, _, "0003", device, ..] => device == "0" || device == ifindex.to_string(),
                    _ => false,
                },
            )
    }

    /// Unlike the inode, never reused until the next boot.
    pub fn cookie(&self) -> Result<u64> {
        sys::get_option(&self.socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE)
            .context("SO_NETNS_COOKIE needs Linux 5.14")
    }

    pub(super) fn raw_fd(&self) -> i32 {
        self.file.as_raw_fd()
    }

    pub(super) fn any_socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// The root of a sysfs that shows this namespace's devices.
    pub(super) fn sysfs(&self) -> Option<PathBuf> {
        match &self.sysfs {
            Some(mount) => Some(format!("/proc/self/fd/{}", mount.as_raw_fd()).into()),
            None => (!self.is_private).then(|| "/sys".into()),
        }
    }
}

/// A file in /proc/net shows the namespace in which it was opened, so it is kept open.
pub(super) fn reread(mut file: &File) -> std::io::Result<String> {
    std::io::Seek::rewind(&mut file)?;
    std::io::read_to_string(file)
}

fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let joined = std::thread::scope(|scope| scope.spawn(work).join());
    joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
