//! hookbench as a guest's init: it measures, and answers on the second serial port.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};
use nix::mount::{MsFlags, mount};
use nix::sys::termios;
use serde::{Deserialize, Serialize};

use crate::model::Unit;
use crate::record::Record;
use crate::terminal;

pub const ORDERS: &str = "/.hookbench/orders.json";
pub const BIN: &str = "/.hookbench/bin";
pub const LIB: &str = "/.hookbench/lib";
pub const STARTED: &str = "hookbench has started";

#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub arguments: Vec<String>,
    pub unit: Unit,
    pub folder: PathBuf,
    pub modules: Vec<PathBuf>,
}

pub fn is_init() -> bool {
    std::process::id() == 1 && Path::new(ORDERS).exists()
}

pub fn init(measure: impl FnOnce(Vec<String>, Unit) -> Result<Record>) -> ! {
    terminal::note(STARTED);
    terminal::hide_progress();
    let result = prepare()
        .and_then(|orders| measure(orders.arguments, orders.unit))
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
    for module in &orders.modules {
        nix::kmod::init_module(&fs::read(module)?, c"")
            .with_context(|| format!("loading the module {}", crate::files::name_of(module)))?;
    }
    std::env::set_current_dir(&orders.folder)?;
    Ok(orders)
}

fn answer(result: &Result<Record, String>) -> Result<()> {
    let port = File::options().write(true).open("/dev/ttyS1")?;
    let mut settings = termios::tcgetattr(&port)?;
    termios::cfmakeraw(&mut settings);
    termios::cfsetspeed(&mut settings, termios::BaudRate::B115200)?;
    termios::tcsetattr(&port, termios::SetArg::TCSANOW, &settings)?;
    let mut packed = GzEncoder::new(&port, Compression::fast());
    std::io::Write::write_all(&mut packed, &serde_json::to_vec(result)?)?;
    Ok(termios::tcdrain(packed.finish()?)?)
}
