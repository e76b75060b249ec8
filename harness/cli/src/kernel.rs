//! `kernel`: builds a guest kernel.

use std::path::PathBuf;

use anyhow::Result;

use hookbench_lab::build;

#[derive(clap::Args)]
pub struct KernelArgs {
    /// A Linux source tree, or a tarball of one
    #[arg(long, value_name = "DIR|TARBALL")]
    source: PathBuf,
    /// A diff, a mail, an mbox, a saved archive page, a quilt series or a folder of patches;
    /// several are applied in order
    #[arg(long, value_name = "FILE")]
    patch: Vec<PathBuf>,
    /// Let a hunk ignore up to N lines of context at each end, and warn of each that does
    #[arg(long, default_value_t = 0, value_name = "N", value_parser = clap::value_parser!(u8).range(..=3))]
    fuzz: u8,
    /// More CONFIG_ lines, on top of the guest configuration
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Stop once the patches have applied
    #[arg(long)]
    dry_run: bool,
    /// Where to put the bzImage
    #[arg(long, short, required_unless_present = "dry_run", value_name = "IMAGE")]
    output: Option<PathBuf>,
    /// Where to keep the copy of the source and the objects [default: ~/.cache/hookbench]
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
}

pub fn kernel(args: KernelArgs) -> Result<()> {
    build::build(&build::BuildOptions {
        source: args.source,
        patches: args.patch,
        fuzz: args.fuzz,
        config: args.config,
        output: if args.dry_run { None } else { args.output },
        cache: args.cache,
    })
}
