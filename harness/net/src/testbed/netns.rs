//! A network namespace that has no name, so that it ends with its last holder.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use super::netlink::Netlink;
use super::snmp::IpCounters;
use crate::sys;
use hookbench_base::files::read_setting;

/// They keep stray packets, and work that isn't the hook's, out of a private namespace.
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
    snmp: File,
    snmp6: Option<File>,
    packet_sockets: Option<File>,
    pub inode: u32,
    /// Whether we made it. Otherwise it is the one that we were started in.
    pub is_private: bool,
}

impl Netns {
    pub fn private() -> Result<Arc<Self>> {
        on_another_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).context("making a network namespace")?;
            for (name, value) in QUIET {
                // A missing setting belongs to a part of the kernel that isn't there.
                let _ = fs::write(format!("/proc/sys/net/{name}"), value);
            }
            Self::of_this_thread(true)
        })
    }

    pub fn current() -> Result<Arc<Self>> {
        Self::of_this_thread(false)
    }

    /// Someone else's, to look into. Like one of ours, it has to be entered.
    pub(super) fn of_file(file: &File) -> Result<Arc<Self>> {
        on_another_thread(|| {
            setns(file, CloneFlags::CLONE_NEWNET).context("entering a network namespace")?;
            Self::of_this_thread(true)
        })
    }

    fn of_this_thread(is_private: bool) -> Result<Arc<Self>> {
        let file =
            File::open("/proc/thread-self/ns/net").context("opening the network namespace")?;
        Ok(Arc::new(Self {
            inode: file.metadata()?.ino() as u32,
            file,
            netlink: Netlink::open()?,
            socket: socket(
                AddressFamily::Inet,
                SockType::Datagram,
                SockFlag::SOCK_CLOEXEC,
                None,
            )?,
            sysfs: sys::private_sysfs().ok(),
            snmp: File::open("/proc/thread-self/net/snmp")
                .context("opening the namespace's IPv4 counters")?,
            snmp6: File::open("/proc/thread-self/net/snmp6").ok(),
            packet_sockets: File::open("/proc/thread-self/net/packet").ok(),
            is_private,
        }))
    }

    /// Runs `work` inside. No thread that outlives this call ever changes namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        if !self.is_private {
            return work();
        }
        on_another_thread(|| {
            setns(&self.file, CloneFlags::CLONE_NEWNET).context("entering a network namespace")?;
            work()
        })
    }

    /// What a child needs to enter, unless it would start inside anyway.
    pub fn for_child(&self) -> Result<Option<OwnedFd>> {
        if self.is_private {
            Ok(Some(self.file.try_clone()?.into()))
        } else {
            Ok(None)
        }
    }

    /// The kernel sums every counter over all possible CPUs, which can take a millisecond.
    pub fn ip_counters(&self) -> Result<IpCounters> {
        let ipv6 = self.snmp6.as_ref().map(read_afresh).transpose()?;
        IpCounters::parse(&read_afresh(&self.snmp)?, ipv6.as_deref())
    }

    /// The congestion control that a new TCP socket gets here.
    pub fn tcp_algorithm(&self) -> Result<Option<String>> {
        self.enter(|| Ok(read_setting("/proc/sys/net/ipv4/tcp_congestion_control")))
    }

    /// Whether a packet socket takes every protocol from this device, or from all.
    pub fn has_sniffer(&self, ifindex: u32) -> bool {
        let table = self
            .packet_sockets
            .as_ref()
            .and_then(|file| read_afresh(file).ok())
            .unwrap_or_default();
        table.lines().any(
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

fn read_afresh(mut file: &File) -> std::io::Result<String> {
    std::io::Seek::rewind(&mut file)?;
    std::io::read_to_string(file)
}

fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let joined = std::thread::scope(|scope| scope.spawn(work).join());
    joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
