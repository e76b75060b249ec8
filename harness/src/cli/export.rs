//! `export`: writes the tc form of an XDP program, and says how to attach it.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::values::one_of;
use crate::deploy::{self, Deployment};
use crate::files::{self, Destination};
use crate::model::{Family, Hook, Pull};
use crate::program::Selection;
use crate::program::export::{self, Section};
use crate::report::{Format, render};
use crate::terminal;

#[derive(clap::Args)]
pub struct ExportArgs {
    /// An XDP object, or a built-in program
    #[arg(value_name = "FILE.o[:FUNCTION]")]
    program: String,
    /// Where to write the object for tc
    #[arg(long, short, value_name = "FILE.o")]
    output: PathBuf,
    /// Where the printed commands attach it
    #[arg(long, default_value = "cls_bpf", value_parser = one_of(&[Hook::ClsBpf, Hook::Tcx]))]
    hook: Hook,
    /// Make the whole packet readable first, as the cls_bpf-pull arm does
    #[arg(long)]
    pull: bool,
    /// Pull only the headers, though the program may read past them
    #[arg(long, conflicts_with = "pull")]
    force: bool,
}

pub fn export(args: &ExportArgs) -> Result<()> {
    files::require_apart(&[&args.output], &[Selection::split(&args.program).0.into()])?;
    let destination = Destination::new(&args.output)?;
    let selection = Selection::open(&args.program, Family::Xdp)?;
    let pull = match (args.pull, args.force) {
        (true, _) => Pull::Everything,
        (_, true) => Pull::Headers,
        _ => Pull::Needed,
    };
    // Scripts for cls_bpf name the section `tc`. aya attaches at TCX, and refuses that name.
    let section = match args.hook {
        Hook::Tcx => Section::Classifier,
        _ => Section::Tc,
    };
    let cant = || format!("{} can't be exported", selection.label());
    let export = export::for_tc(&selection, pull, section).with_context(cant)?;
    let deployment = Deployment {
        selection: &selection,
        spec: &args.program,
        export: &export,
        output: &args.output,
        hook: args.hook,
        pull,
        is_verified: deploy::verify(&selection, &export).with_context(cant)?,
    };
    let text = render::document(&deployment.instructions()?, Format::Text);
    destination.write(&export.bytes)?;
    if destination.is_stream {
        terminal::note(text);
        return Ok(());
    }
    terminal::print(&text)
}
