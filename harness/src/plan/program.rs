//! The options that give a program something to work with, shared by `run` and `check`.

use std::path::Path;

use anyhow::{Context, Result};

use crate::bytecode::frame::Hook;
use crate::error::{ensure_usage, usage};
use crate::files;
use crate::program::Selection;
use crate::program::setup::Setup;

const MAX_MAP_FILE_BYTES: u64 = 64 << 20;

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Program set-up")]
pub struct ProgramOptions {
    /// Your own tc version of the program, to run at the tc hooks in place of the rewrite
    #[arg(long, value_name = "FILE.o[:FUNCTION]")]
    pub tc_program: Option<String>,
    /// Set a global variable
    #[arg(long, value_name = "NAME=VALUE")]
    pub set: Vec<String>,
    /// Put an entry in a map, such as 'blocked[10.0.0.0/8]=1'
    #[arg(long, value_name = "MAP[KEY]=VALUE")]
    pub map: Vec<String>,
    /// Read such settings from a file, one a line, or a map from `bpftool map dump -j` output
    #[arg(long, value_name = "[MAP=]FILE")]
    pub map_file: Vec<String>,
    /// Give a map this many entries
    #[arg(long, value_name = "MAP=ENTRIES")]
    pub map_size: Vec<String>,
    /// Put one of the object's programs in a program array
    #[arg(long, value_name = "MAP[INDEX]=FUNCTION")]
    pub tail_call: Vec<String>,
}

impl ProgramOptions {
    pub fn setup(&self) -> Result<Setup> {
        let mut setup = Setup::default();
        for text in &self.map_file {
            let (map, path) = Self::split_map_file(text);
            let content = files::read_text(path, MAX_MAP_FILE_BYTES)?;
            setup.add_file(map, &content).with_context(|| path.display().to_string())?;
        }
        self.set.iter().try_for_each(|text| setup.add_global(text)).map_err(usage)?;
        self.map.iter().try_for_each(|text| setup.add_entry(text)).map_err(usage)?;
        self.map_size.iter().try_for_each(|text| setup.add_map_size(text)).map_err(usage)?;
        self.tail_call.iter().try_for_each(|text| setup.add_tail_call(text)).map_err(usage)?;
        Ok(setup)
    }

    pub fn split_map_file(text: &str) -> (Option<&str>, &Path) {
        match text.split_once('=').filter(|_| !Path::new(text).exists()) {
            Some((map, path)) => (Some(map), Path::new(path)),
            None => (None, Path::new(text)),
        }
    }

    pub fn tc_version(&self) -> Result<Option<Selection>> {
        let Some(spec) = &self.tc_program else { return Ok(None) };
        let selection = Selection::open(spec, Hook::Tc)?;
        ensure_usage!(
            selection.written_for == Hook::Tc,
            "--tc-program {} is an XDP program",
            selection.label()
        );
        Ok(Some(selection))
    }
}
