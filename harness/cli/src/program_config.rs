//! The options that give a program something to work with, shared by `run`, `check` and `attach`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;

use hookbench_base::error::{ensure_usage, usage};
use hookbench_base::shell::ShellCommand;
use hookbench_base::{files, terminal};
use hookbench_net::program::ProgramConfig;
use hookbench_net::program::live::{Original, pins};
use hookbench_net::testbed::Netns;
use hookbench_record::model::Family;
use hookbench_rewrite::export::Manifest;
use hookbench_rewrite::{Object, Selection};

const MAX_MAP_FILE_BYTES: u64 = 64 << 20;

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Program set-up")]
pub struct ProgramConfigArgs {
    /// Start from a copy of a running program's maps, globals and tail calls
    #[arg(long, value_name = "IFACE|id:N|PIN")]
    pub maps_from: Option<String>,
    /// Your own tc version of the program, to run at the tc hooks in place of the rewrite
    #[arg(long, value_name = "PROGRAM")]
    pub tc_program: Option<String>,
    #[command(flatten)]
    pub settings: SettingArgs,
    /// Give a map this many entries
    #[arg(long, hide_short_help = true, value_name = "MAP=ENTRIES")]
    pub map_size: Vec<String>,
}

#[derive(Debug, Clone, clap::Args)]
pub struct SettingArgs {
    /// Set a global variable or one of its fields, such as config.port=80
    #[arg(long, value_name = "NAME=VALUE")]
    pub set: Vec<String>,
    /// Put an entry in a map, such as 'blocked[10.0.0.0/8]=1'
    ///
    /// Also 'ring[0..65536]=1',
    /// 'vips[{port=be16:80,proto=17}]={number=1}' or, for a Bloom filter, queue or stack, 'seen[]=1'
    #[arg(long, value_name = "MAP[KEY]=VALUE")]
    pub map: Vec<String>,
    /// Read such settings from a file, one a line, or a map from `bpftool map dump` output
    #[arg(long, value_name = "[MAP=]FILE")]
    pub map_file: Vec<String>,
    /// Put one of the object's programs in a program array
    #[arg(long, hide_short_help = true, value_name = "MAP[INDEX]=FUNCTION")]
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
    /// `programs` are all that it will be used for.
    pub fn read(&self, programs: &[&Selection]) -> Result<ProgramConfig> {
        let mut config = self.settings.read()?;
        for text in &self.map_size {
            config.add_map_size(text).map_err(usage)?;
        }
        if let Some(spec) = &self.maps_from {
            let functions = programs.iter().map(|program| &*program.function);
            let original = Original::named_by(spec, &functions.collect_vec(), &Netns::current()?)?;
            ensure_usage!(
                programs.iter().any(|program| program.built_in.is_none()),
                "--maps-from needs the object that {original} was loaded from: give it as --program FILE.o"
            );
            terminal::working_on(format!("copying the maps of {original}"));
            config.start_from(&original, programs)?;
        }
        Ok(config)
    }

    /// Of an object's several programs, it chooses the one that `--maps-from` names.
    pub fn open(&self, spec: &str, preferred: Family) -> Result<Selection> {
        refuse_loaded_program(spec)?;
        if let (Some(source), (path, None)) = (&self.maps_from, Selection::split(spec))
            && path.is_file()
        {
            let object = Object::read(path)?;
            let functions = object
                .entries
                .iter()
                .map(|entry| &*entry.name)
                .collect_vec();
            let original = Original::named_by(source, &functions, &Netns::current()?)?;
            let is_running = |name: &&str| original.entry().is_some_and(|one| one.is_named(name));
            if let Ok(function) = functions.into_iter().filter(is_running).exactly_one() {
                return Selection::open(&format!("{spec}:{function}"), preferred);
            }
        }
        Selection::open(spec, preferred)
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

/// The kernel keeps only a program's translated code, from which no object can be made.
pub fn refuse_loaded_program(spec: &str) -> Result<()> {
    let path = Path::new(spec);
    let is_an_id = spec
        .strip_prefix("id:")
        .unwrap_or(spec)
        .parse::<u32>()
        .is_ok()
        && !path.exists();
    let source = match is_an_id {
        true => format!("id:{}", spec.trim_start_matches("id:")),
        false => std::path::absolute(path).map_or(spec.into(), |path| path.display().to_string()),
    };
    ensure_usage!(
        !is_an_id && !pins::is_in_bpffs(path),
        "{spec} is a loaded program, and hookbench needs the object that it was loaded from. \
         Give that in its place, and `run`, `check` and `attach` take its maps and globals with {}",
        ShellCommand::new("--maps-from {}", &[&source])
    );
    Ok(())
}

/// Reads `[MAP=]FILE`. An equals sign may be part of the file's name, so an existing file wins.
fn split_map_file(text: &str) -> (Option<&str>, &Path) {
    match text.split_once('=') {
        Some((map, path)) if !Path::new(text).exists() => (Some(map), Path::new(path)),
        _ => (None, Path::new(text)),
    }
}
