//! hookbench as a guest's init: it runs its command, and replies on the second serial port.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};
use nix::mount::{MsFlags, mount};
use nix::sys::termios;
use serde::{Deserialize, Serialize};

use super::nic::{NIC_PORTS, Nic};
use hookbench_base::files::read_setting;
use hookbench_base::terminal;
use hookbench_net::machine::{CpuCache, Topology};
use hookbench_net::sys;
use hookbench_net::testbed::{Device, Netns};
use hookbench_record::Warning;
use hookbench_record::model::Unit;

pub(super) const CONFIG_PATH: &str = "/.hookbench/config.json";
pub(super) const BIN: &str = "/.hookbench/bin";
pub(super) const LIB: &str = "/.hookbench/lib";
/// Printed on the console, so that the host can tell a slow job from a boot that hangs.
pub(super) const STARTED: &str = "hookbench has started";

/// What the host tells the guest, in the initramfs.
#[derive(Serialize, Deserialize)]
pub(super) struct GuestConfig {
    pub arguments: Vec<String>,
    pub unit: Unit,
    /// The host's CPU caches, under KVM.
    pub caches: Option<Vec<CpuCache>>,
    pub nic: Option<Nic>,
    /// The working directory.
    pub folder: PathBuf,
    /// File names in `LIB`, in load order.
    pub modules: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct GuestReply<T> {
    pub content: T,
    pub kernel_warning: Option<Warning>,
    /// The console's last lines, worded for an error. The host fills it in.
    #[serde(skip)]
    pub(super) console_tail: String,
}

pub fn is_init() -> bool {
    std::process::id() == 1 && Path::new(CONFIG_PATH).exists()
}

pub fn init<T: Serialize>(work: impl FnOnce(Vec<String>, Unit) -> Result<T>) -> ! {
    terminal::note(STARTED);
    terminal::hide_progress();
    let result = prepare()
        .and_then(|config| work(config.arguments, config.unit))
        .map(|content| GuestReply {
            content,
            kernel_warning: kernel_warning(),
            console_tail: String::new(),
        })
        .map_err(|error| format!("{error:#}"));
    if let Err(error) = reply(&result) {
        let unsent = result.err();
        terminal::note(format_args!("can't reply on ttyS1 ({error:#}): {unsent:?}"));
    }
    let _ = termios::tcdrain(std::io::stderr());
    // QEMU exits on a reboot. Failing that, the exit of init panics the kernel, which reboots.
    let _ = nix::sys::reboot::reboot(nix::sys::reboot::RebootMode::RB_AUTOBOOT);
    std::process::exit(1)
}

fn prepare() -> Result<GuestConfig> {
    // SAFETY: no other thread exists yet.
    unsafe { std::env::set_var("PATH", BIN) };
    for (kind, target) in [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")] {
        let (flags, no_options) = (MsFlags::empty(), None::<&str>);
        mount(Some(kind), target, Some(kind), flags, no_options)
            .with_context(|| format!("mounting {kind}"))?;
    }
    let config: GuestConfig = serde_json::from_slice(&fs::read(CONFIG_PATH)?)?;
    if let Some(caches) = &config.caches {
        Topology::adopt_caches(caches);
    }
    for module in &config.modules {
        nix::kmod::init_module(&fs::read(Path::new(LIB).join(module))?, c"")
            .with_context(|| format!("loading the module {module}"))?;
    }
    if let Some(nic) = config.nic {
        prepare_ports(nic)?;
    }
    std::env::set_current_dir(&config.folder)?;
    // Emulated boots are deterministic but for the date, and must not share one random sequence.
    fastrand::seed(SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
    Ok(config)
}

fn prepare_ports(nic: Nic) -> Result<()> {
    const IGB_MAX_RXD: u32 = 4096;
    let netns = Netns::current()?;
    for name in NIC_PORTS {
        let port = Device::find(&netns, name).ok().with_context(|| {
            format!("this kernel has no {nic} driver: use a distribution's generic kernel, or one from `hookbench kernel`")
        })?;
        // When the RX ring is full, QEMU's other models queue a frame, but igb drops it.
        if nic == Nic::Igb {
            port.ethtool().set_receive_ring(IGB_MAX_RXD)?;
        }
    }
    // TCP would overrun the emulated ring, and then spend whole windows waiting to retransmit.
    fs::write("/proc/sys/net/ipv4/tcp_rmem", "4096 131072 262144")
        .context("limiting TCP's window")?;
    // A port delivers up to a whole ring at once. Datagrams that overflow a UDP socket are never
    // copied to the application, so an arm whose skbs have a larger truesize would seem cheaper.
    fs::write("/proc/sys/net/core/rmem_default", (32 << 20).to_string())
        .context("raising rmem_default")
}

/// After a `WARN` the figures can't be trusted, and the patch's author wants to know.
fn kernel_warning() -> Option<Warning> {
    const TAINT_WARN: u64 = 9;
    let taints: u64 = read_setting("/proc/sys/kernel/tainted")?.parse().ok()?;
    if taints & (1 << TAINT_WARN) == 0 {
        return None;
    }
    let log = sys::kernel_log().unwrap_or_default();
    let from_warning = log.find("WARNING:").map(|start| &log[start..]);
    let first = from_warning.and_then(|rest| Some(rest.lines().next()?.into()));
    Some(Warning::KernelWarned { first })
}

fn reply(result: &impl Serialize) -> Result<()> {
    let port = File::options().write(true).open("/dev/ttyS1")?;
    let mut settings = termios::tcgetattr(&port)?;
    termios::cfmakeraw(&mut settings);
    termios::cfsetspeed(&mut settings, termios::BaudRate::B115200)?;
    termios::tcsetattr(&port, termios::SetArg::TCSANOW, &settings)?;
    let mut gzip = GzEncoder::new(&port, Compression::fast());
    gzip.write_all(&serde_json::to_vec(result)?)?;
    Ok(termios::tcdrain(gzip.finish()?)?)
}
