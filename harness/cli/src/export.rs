//! `export`: writes the tc form of an XDP program, and says how to attach it.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::values::one_of;
use hookbench_base::files::{self, Destination, FileKind};
use hookbench_base::terminal;
use hookbench_deploy::instructions::Deployment;
use hookbench_record::model::{Family, Hook, Pull};
use hookbench_report::{Format, render};
use hookbench_rewrite::export::ExportOptions;
use hookbench_rewrite::{Object, Selection};

const OBJECT: FileKind = FileKind {
    name: "a BPF object",
    matches: |path| Object::read(path).is_ok(),
};

#[derive(clap::Args)]
pub struct ExportArgs {
    /// An XDP object, or a built-in program
    #[arg(value_name = "FILE.o[:FUNCTION]")]
    program: String,
    /// Where to write the object for tc
    #[arg(long, short, value_name = "FILE.o")]
    output: PathBuf,
    /// Where `attach` is to put it
    #[arg(long, default_value = "cls_bpf", value_parser = one_of(&[Hook::ClsBpf, Hook::Tcx]))]
    hook: Hook,
    /// Make the whole packet readable first, as the cls_bpf-pull arm does
    #[arg(long)]
    pull: bool,
    /// Write it even if it would differ from its original
    #[arg(long)]
    force: bool,
}

pub fn export(args: &ExportArgs) -> Result<()> {
    files::require_distinct(&[&args.output], &[Selection::split(&args.program).0.into()])?;
    let destination = Destination::new(&args.output, OBJECT)?;
    super::program_config::refuse_loaded_program(&args.program)?;
    let selection = Selection::open(&args.program, Family::Xdp)?;
    let pull = if args.pull {
        Pull::Everything
    } else {
        Pull::Needed
    };
    let options = ExportOptions {
        pull,
        prefers_tcx: args.hook == Hook::Tcx,
        is_forced: args.force,
        rejections: Vec::new(),
    };
    let cant = || format!("{} can't be exported", selection.label());
    let (export, unverified) =
        hookbench_deploy::verified_export(&selection, &options).with_context(cant)?;
    let deployment = Deployment {
        selection: &selection,
        spec: &args.program,
        export: &export,
        output: &args.output,
        pull,
        unverified,
    };
    let text = render::document(&deployment.instructions(), Format::Text);
    destination.write(&export.bytes)?;
    if destination.is_stream {
        terminal::note(text);
        return Ok(());
    }
    terminal::print(&text)
}
