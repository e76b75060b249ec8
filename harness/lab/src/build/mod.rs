//! Builds a small guest kernel out of tree. The user's source is only ever read.

pub mod diff;
pub mod mail;
mod mbox;
mod patch;
pub mod series;
mod subject;
#[cfg(test)]
mod tests;
mod tree;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{bzimage, trailer};
use hookbench_base::files::{self, Destination};
use hookbench_base::terminal;
use hookbench_net::child::{Child, SHOWN_LINES, last_lines};
use hookbench_net::sys;
use tree::Cache;

const CONFIG: &str = include_str!("guest.config");
/// kconfig drops an option without a word when its dependencies are missing.
const REQUIRED: [&str; 5] = [
    "DEBUG_INFO_BTF",
    "BPF_EVENTS",
    "BPF_JIT",
    "VETH",
    "NET_CLS_BPF",
];
const TOOLS: [&str; 6] = ["make", "gcc", "flex", "bison", "bc", "pahole"];
const MAX_CONFIG_BYTES: u64 = 1 << 20;
const DEADLINE: Duration = Duration::from_secs(3 * 3600);

pub struct Options {
    /// A Linux source tree, or a tarball of one.
    pub source: PathBuf,
    pub patches: Vec<PathBuf>,
    /// How many lines of context a hunk may lack at each end.
    pub fuzz: u8,
    /// A file of more `CONFIG_` lines.
    pub config: Option<PathBuf>,
    /// Where to put the image. `None` stops once the patches have applied.
    pub output: Option<PathBuf>,
    pub cache: Option<PathBuf>,
}

pub fn make(options: &Options) -> Result<()> {
    let mut inputs = vec![options.source.clone()];
    inputs.extend(options.config.clone());
    for path in &options.patches {
        inputs.extend(mail::members(path)?);
        inputs.push(path.clone());
    }
    files::require_apart(options.output.as_deref().as_slice(), &inputs)?;
    let destination = options
        .output
        .as_deref()
        .map(|path| Destination::new(path, bzimage::IMAGE))
        .transpose()?;
    let mut patches = Vec::new();
    for path in &options.patches {
        patches.extend(mail::read(path)?);
    }
    let extra_config = match &options.config {
        Some(path) => files::read_text(path, MAX_CONFIG_BYTES)?,
        None => String::new(),
    };

    let cache = Cache::open(&options.source, options.cache.as_deref())?;
    let changes = patch::apply(&patches, &cache.source, options.fuzz)?;
    let Some(destination) = destination else {
        return terminal::print(&format!(
            "patches applied: {}; files changed: {}; nothing was built\n",
            patches.len(),
            changes.len()
        ));
    };
    let missing: Vec<&str> = TOOLS
        .into_iter()
        .filter(|tool| files::find_on_path(tool).is_none())
        .collect();
    ensure!(
        missing.is_empty(),
        "building a kernel needs {} (pahole is in dwarves)",
        missing.join(", ")
    );
    terminal::note(format_args!(
        "building in {}; a source's first build takes minutes, and later ones reuse it",
        cache.folder.display()
    ));
    terminal::working_on("building the kernel".into());
    let image = build(&cache.mirror(&changes)?, &cache.folder, &extra_config)?;
    let mut image = fs::read(image)?;
    let subjects: Vec<&str> = patches.iter().map(|patch| patch.subject.as_str()).collect();
    trailer::append(&mut image, &subjects)?;
    destination.write(&image)?;
    terminal::note(format_args!(
        "saved the kernel in {}",
        destination.path.display()
    ));
    Ok(())
}

fn build(tree: &Path, folder: &Path, extra_config: &str) -> Result<PathBuf> {
    let objects = folder.join("objects");
    let fragment = folder.join("guest.config");
    fs::write(
        &fragment,
        format!("{CONFIG}\n{}\n", extra_config.replace('\r', "")),
    )?;
    let make = |target: &str| {
        let mut make = Command::new("make");
        make.current_dir(tree)
            .args(["-s", "O=../objects", "ARCH=x86_64", "LOCALVERSION=", target]);
        make.arg(format!("-j{}", sys::allowed_cpus()?.len()))
            .env("KCONFIG_ALLCONFIG", &fragment);
        // Neither the builder's name nor an outer make's flags belong in the image.
        make.envs([
            ("KBUILD_BUILD_USER", "hookbench"),
            ("KBUILD_BUILD_HOST", "guest"),
        ])
        .env_remove("MAKEFLAGS");
        Child::spawn_family(&make, Default::default())?
            .showing(from_first_error)
            .finish(DEADLINE)
            .with_context(|| format!("make {target} failed"))
    };
    make("allnoconfig")?;
    let config = fs::read_to_string(objects.join(".config"))?;
    let asked = extra_config
        .lines()
        .map(str::trim)
        .filter(|line| line.starts_with("CONFIG_") && line.ends_with("=y"));
    for option in REQUIRED
        .map(|option| format!("CONFIG_{option}=y"))
        .into_iter()
        .chain(asked.map(String::from))
    {
        ensure!(
            config.lines().any(|line| line == option),
            "this source, with these tools, can't be given {option}"
        );
    }
    make("bzImage")?;
    Ok(objects.join("arch/x86/boot/bzImage"))
}

/// The compiler's first error and what follows it, or else the end. Every level of make adds a
/// line of its own, which would push that error out of the last few.
fn from_first_error(output: &str) -> String {
    let lines: Vec<&str> = output.lines().collect();
    let first_error = lines.iter().position(|line| line.contains("error: "));
    let shown = match first_error {
        Some(first) => &lines[first..lines.len().min(first + SHOWN_LINES)],
        None => &lines,
    };
    last_lines(&shown.join("\n"), SHOWN_LINES)
}
