//! `attach` and `detach`: their options.

use std::path::PathBuf;

use anyhow::Result;

use super::program_config::SettingArgs;
use hookbench_base::terminal;
use hookbench_deploy::attach::{self, Attach};
use hookbench_net::machine::{self, Capability};
use hookbench_report::document::Document;
use hookbench_report::{Format, render};

#[derive(clap::Args)]
pub struct ExportOnDevice {
    /// What `export` wrote
    #[arg(value_name = "FILE.o")]
    file: PathBuf,
    /// The device at whose ingress it runs
    #[arg(long, value_name = "IFACE")]
    dev: String,
}

#[derive(clap::Args)]
pub struct AttachArgs {
    #[command(flatten)]
    target: ExportOnDevice,
    /// The loaded program, or the directory of pins, whose maps and globals it takes over [default: the original, if that is on the device]
    #[arg(long, value_name = "IFACE|id:N|PIN")]
    maps_from: Option<String>,
    /// Go on where the export would differ from its original, or where the link may reset
    #[arg(long)]
    force: bool,
    #[command(flatten, next_help_heading = "Program set-up")]
    settings: SettingArgs,
}

pub fn attach(args: &AttachArgs) -> Result<()> {
    let attach = Attach {
        file: &args.target.file,
        device: &args.target.dev,
        config: args.settings.read()?,
        maps_from: args.maps_from.as_deref(),
        is_forced: args.force,
    };
    machine::require_capabilities(&Capability::TO_ATTACH)?;
    print(&attach.run()?)
}

pub fn detach(args: &ExportOnDevice) -> Result<()> {
    machine::require_capabilities(&Capability::TO_ATTACH)?;
    print(&attach::detach(&args.file, &args.dev)?)
}

fn print(document: &Document) -> Result<()> {
    terminal::print(&render::document(document, Format::Text))
}
