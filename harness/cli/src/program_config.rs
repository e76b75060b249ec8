//! The options that give a program something to work with, shared by `run`, `check` and `attach`.

use std::path::{Path, PathBuf};

use anyhow::Result;

use hookbench_base::error::{ensure_usage, usage};
use hookbench_base::files;
use hookbench_net::program::ProgramConfig;
use hookbench_record::model::Family;
use hookbench_rewrite::export::Manifest;
use hookbench_rewrite::{Object, Selection};

const MAX_MAP_FILE_BYTES: u64 = 64 << 20;

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Program set-up")]
pub struct ProgramConfigArgs {
    /// Your own tc version of the program, to run at the tc hooks in place of the rewrite
    #[arg(long, value_name = "FILE.o[:FUNCTION]")]
    pub tc_program: Option<String>,
    #[command(flatten)]
    pub settings: SettingArgs,
    /// Give a map this many entries
    #[arg(long, value_name = "MAP=ENTRIES")]
    pub map_size: Vec<String>,
}

#[derive(Debug, Clone, clap::Args)]
pub struct SettingArgs {
    /// Set a global variable or one of its fields, such as config.port=80
    #[arg(long, value_name = "NAME=VALUE")]
    pub set: Vec<String>,
    /// Put an entry in a map, such as 'blocked[10.0.0.0/8]=1', 'ring[0..65536]=1' or
    /// 'vips[{port=be16:80,proto=17}]={number=1}'
    #[arg(long, value_name = "MAP[KEY]=VALUE")]
    pub map: Vec<String>,
    /// Read such settings from a file, one a line, or a map from `bpftool map dump` output
    #[arg(long, value_name = "[MAP=]FILE")]
    pub map_file: Vec<String>,
    /// Put one of the object's programs in a program array
    #[arg(long, value_name = "MAP[INDEX]=FUNCTION")]
    pub tail_call: Vec<String>,
}

impl SettingArgs {
    pub fn read(&self) -> Result<ProgramConfig> {
        let mut config = ProgramConfig::default();
        for text in &self.map_file {
            let (map, path) = split_map_file(text);
            let content = files::read_text(path, MAX_MAP_FILE_BYTES)?;
            config.add_file(&path.display().to_string(), map, content)?;
        }
        for text in &self.set {
            config.add_global(text).map_err(usage)?;
        }
        for text in &self.map {
            config.add_entry(text).map_err(usage)?;
        }
        for text in &self.tail_call {
            config.add_tail_call(text).map_err(usage)?;
        }
        Ok(config)
    }
}

impl ProgramConfigArgs {
    pub fn read(&self) -> Result<ProgramConfig> {
        let mut config = self.settings.read()?;
        for text in &self.map_size {
            config.add_map_size(text).map_err(usage)?;
        }
        Ok(config)
    }

    pub fn tc_program(&self) -> Result<Option<Selection>> {
        let Some(spec) = &self.tc_program else {
            return Ok(None);
        };
        // An export's stages look like its entry.
        let entry = match Selection::split(spec) {
            (path, None) if path.is_file() => {
                let object = Object::read(path)?;
                Manifest::of(&object)?.map(|manifest| format!("{spec}:{}", manifest.entry))
            }
            _ => None,
        };
        let selection = Selection::open(entry.as_ref().unwrap_or(spec), Family::Tc)?;
        ensure_usage!(
            selection.written_for == Family::Tc,
            "--tc-program {} is an XDP program",
            selection.label()
        );
        Ok(Some(selection))
    }

    /// The files that these options name.
    pub fn files(&self) -> Vec<PathBuf> {
        let programs = self.tc_program.iter().map(|spec| Selection::split(spec).0);
        let maps = self
            .settings
            .map_file
            .iter()
            .map(|text| split_map_file(text).1);
        programs.chain(maps).map(PathBuf::from).collect()
    }
}

/// Reads `[MAP=]FILE`. An equals sign may be part of the file's name, so an existing file wins.
fn split_map_file(text: &str) -> (Option<&str>, &Path) {
    match text.split_once('=') {
        Some((map, path)) if !Path::new(text).exists() => (Some(map), Path::new(path)),
        _ => (None, Path::new(text)),
    }
}
