//! hookbench as a guest's init: it does its job, and answers on the second serial port.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};
use nix::mount::{MsFlags, mount};
use nix::sys::termios;
use serde::{Deserialize, Serialize};

use super::{NIC_PORTS, Nic};
use hookbench_base::files::read_setting;
use hookbench_base::terminal;
use hookbench_net::machine::{Cache, Topology};
use hookbench_net::sys;
use hookbench_net::testbed::{Device, Netns};
use hookbench_record::Warning;
use hookbench_record::model::Unit;

pub const ORDERS: &str = "/.hookbench/orders.json";
pub const BIN: &str = "/.hookbench/bin";
pub const LIB: &str = "/.hookbench/lib";
pub const STARTED: &str = "hookbench has started";

#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub arguments: Vec<String>,
    pub unit: Unit,
    /// Under KVM, the host's.
    pub caches: Option<Vec<Cache>>,
    pub nic: Option<Nic>,
    pub folder: PathBuf,
    pub modules: Vec<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub struct Answer<T> {
    pub content: T,
    pub kernels_complaint: Option<Warning>,
    /// As the host saw it, in words for an error.
    #[serde(skip)]
    pub end_of_console: String,
}

pub fn is_init() -> bool {
    std::process::id() == 1 && Path::new(ORDERS).exists()
}

pub fn init<T: Serialize>(work: impl FnOnce(Vec<String>, Unit) -> Result<T>) -> ! {
    terminal::note(STARTED);
    terminal::hide_progress();
    let result = prepare()
        .and_then(|orders| work(orders.arguments, orders.unit))
        .map(|content| Answer {
            content,
            kernels_complaint: kernels_complaint(),
            end_of_console: String::new(),
        })
        .map_err(|error| format!("{error:#}"));
    if let Err(error) = answer(&result) {
        terminal::note(format_args!(
            "can't answer on the second serial port ({error:#}): {:?}",
            result.err()
        ));
    }
    let _ = termios::tcdrain(std::io::stderr());
    // QEMU exits on a reboot. Failing that, the end of init panics the kernel, which reboots.
    let _ = nix::sys::reboot::reboot(nix::sys::reboot::RebootMode::RB_AUTOBOOT);
    std::process::exit(1)
}

fn prepare() -> Result<Orders> {
    // SAFETY: no other thread exists yet.
    unsafe { std::env::set_var("PATH", BIN) };
    for (kind, place) in [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")] {
        mount(
            Some(kind),
            place,
            Some(kind),
            MsFlags::empty(),
            None::<&str>,
        )
        .with_context(|| format!("mounting {kind}"))?;
    }
    let orders: Orders = serde_json::from_slice(&fs::read(ORDERS)?)?;
    if let Some(caches) = &orders.caches {
        Topology::adopt_caches(caches);
    }
    for module in &orders.modules {
        nix::kmod::init_module(&fs::read(module)?, c"").with_context(|| {
            format!(
                "loading the module {}",
                hookbench_base::files::name_of(module)
            )
        })?;
    }
    if let Some(nic) = orders.nic {
        prepare_ports(nic)?;
    }
    std::env::set_current_dir(&orders.folder)?;
    // The date is all that tells one emulated boot from another, and boots must not share their luck.
    fastrand::seed(SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
    Ok(orders)
}

fn prepare_ports(nic: Nic) -> Result<()> {
    const IGB_LARGEST_RING: u32 = 4096;
    let netns = Netns::current()?;
    for name in NIC_PORTS {
        let port = Device::find(&netns, name).ok().with_context(|| format!("this kernel has no {nic} driver. A distribution's generic kernel has, and so has one from `hookbench kernel`"))?;
        // The other models hold a frame back for a full ring. This one drops it.
        if nic == Nic::Igb {
            port.ethtool().set_receive_ring(IGB_LARGEST_RING)?;
        }
    }
    // TCP would overrun the emulated ring, and then spend whole windows waiting to retransmit.
    fs::write("/proc/sys/net/ipv4/tcp_rmem", "4096 131072 262144")
        .context("limiting TCP's window")?;
    // A port delivers up to a ring at a time. What a UDP socket drops of that is never copied to
    // the application, so an arm whose skbs are larger would seem the cheaper.
    fs::write("/proc/sys/net/core/rmem_default", (32 << 20).to_string())
        .context("making room in UDP sockets")
}

/// A kernel that warned may have done anything, and its author wants to know.
fn kernels_complaint() -> Option<Warning> {
    const TAINTED_BY_A_WARNING: u64 = 1 << 9;
    let taints: u64 = read_setting("/proc/sys/kernel/tainted")?.parse().ok()?;
    if taints & TAINTED_BY_A_WARNING == 0 {
        return None;
    }
    let log = sys::kernel_log().unwrap_or_default();
    let first = log
        .lines()
        .find_map(|line| Some(&line[line.find("WARNING:")?..]));
    Some(Warning::KernelWarned {
        first: first.map(String::from),
    })
}

fn answer(result: &impl Serialize) -> Result<()> {
    let port = File::options().write(true).open("/dev/ttyS1")?;
    let mut settings = termios::tcgetattr(&port)?;
    termios::cfmakeraw(&mut settings);
    termios::cfsetspeed(&mut settings, termios::BaudRate::B115200)?;
    termios::tcsetattr(&port, termios::SetArg::TCSANOW, &settings)?;
    let mut packed = GzEncoder::new(&port, Compression::fast());
    std::io::Write::write_all(&mut packed, &serde_json::to_vec(result)?)?;
    Ok(termios::tcdrain(packed.finish()?)?)
}
