//! Chooses one program of an object, as `FILE.o:FUNCTION` does.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use crate::elf;
use crate::object::{Object, ObjectProgram, ProgramRole, split_section_name};
use hookbench_base::error::usage;
use hookbench_programs::BUILT_IN;
use hookbench_record::model::{BuiltIn, Family, ProgramName};

/// One program of an object.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Selection {
    pub object: Object,
    pub function: String,
    pub written_for: Family,
    /// The file, as the user named it. A built-in program has none.
    pub path: Option<PathBuf>,
    pub built_in: Option<BuiltIn>,
}

impl Object {
    pub fn select_function(self, name: &str) -> Result<Selection> {
        self.select(Some(name), Family::Tc)
    }

    /// Chooses by function or section name, or else the only program for `preferred`.
    fn select(self, wanted: Option<&str>, preferred: Family) -> Result<Selection> {
        let (file, entries) = (&self.name, || self.entries.iter());
        let names = entries().filter(|e| e.role != ProgramRole::Unrelated);
        let names = names.map(|entry| &entry.name).collect_vec();
        ensure!(
            !self.entries.is_empty(),
            "{file}: it holds no XDP or tc program: no function has a section of its own, such as SEC(\"xdp\"), or its symbols were stripped"
        );
        ensure!(
            !names.is_empty(),
            "{file}: it holds no XDP or tc program: its sections are {}",
            entries().map(|entry| &entry.section).join(", ")
        );
        let best = match wanted {
            Some(name) => entries()
                .filter(|entry| entry.name == name || entry.section == name)
                .min_set_by_key(|entry| entry.name != name),
            None => entries().min_set_by_key(|entry| match entry.role {
                ProgramRole::Device(family) => (0, entry.is_tail_called, family != preferred),
                ProgramRole::MapEntry => (1, false, false),
                ProgramRole::Unrelated => (2, false, false),
            }),
        };
        let [entry @ ObjectProgram { name, section, .. }] = best[..] else {
            let problem = match wanted {
                Some(name) if best.is_empty() => format!("has no program named {name}"),
                _ => "holds several programs".into(),
            };
            let names = names.iter().join(", ");
            let text = format!("{file} {problem}; choose one with {file}:FUNCTION from: {names}");
            return Err(usage(text));
        };
        match entry.role {
            ProgramRole::Device(written_for) => Ok(Selection {
                function: name.clone(),
                object: self,
                written_for,
                path: None,
                built_in: None,
            }),
            ProgramRole::MapEntry => bail!(
                "{name} (section {section}) runs from a devmap or cpumap entry, not on a device, \
                 and tc has no counterpart to that"
            ),
            ProgramRole::Unrelated => {
                bail!("{name} (section {section}) is neither an XDP nor a tc program")
            }
        }
    }
}

impl Selection {
    pub fn can_tail_call(&self, function: &str) -> bool {
        self.object.entry(function).is_some_and(|entry| {
            entry.role == ProgramRole::Device(self.written_for) || entry.is_of_either_family
        })
    }

    /// Leaves out slots that hold programs of another type, which it can't tail-call.
    pub fn declared_tail_calls(&self) -> Result<Vec<elf::TailCall>> {
        let mut calls = elf::declared_tail_calls(&self.object.bytes)?;
        calls.retain(|call| self.can_tail_call(&call.function));
        Ok(calls)
    }

    /// The name of its section or function, if that contains the word "egress".
    pub fn sign_of_egress(&self) -> Option<String> {
        let section = &self.object.entry(&self.function)?.section;
        let says_so = |name: &&String| {
            name.split(|c: char| !c.is_alphabetic())
                .any(|word| word.eq_ignore_ascii_case("egress"))
        };
        [section, &self.function].into_iter().find(says_so).cloned()
    }

    /// Whether its section asks for `BPF_F_XDP_HAS_FRAGS`.
    pub fn takes_fragments(&self) -> bool {
        let entry = self.object.entry(&self.function);
        entry.is_some_and(|entry| split_section_name(&entry.section).0 == "xdp.frags")
    }

    /// Reads `NAME`, `FILE` or `FILE:FUNCTION`.
    pub fn open(spec: &str, preferred: Family) -> Result<Self> {
        if let Some((name, bytes)) = BUILT_IN.iter().find(|(name, _)| *name == spec) {
            return Ok(Self {
                built_in: Some(name.parse()?),
                ..Object::parse(name, bytes.to_vec())?.select(None, preferred)?
            });
        }
        let (path, function) = Self::split(spec);
        if !path.exists() && !spec.contains(['/', '.']) {
            let names = BUILT_IN.iter().map(|(name, _)| name).join(", ");
            let text = format!("{spec} is neither a file nor a built-in program ({names})");
            return Err(usage(text));
        }
        Ok(Self {
            path: Some(path.into()),
            ..Object::read(path)?.select(function, preferred)?
        })
    }

    /// A colon may be part of the file's name, so an existing file wins.
    pub fn split(spec: &str) -> (&Path, Option<&str>) {
        match spec.rsplit_once(':') {
            Some((path, function)) if !Path::new(spec).exists() => {
                (Path::new(path), Some(function))
            }
            _ => (Path::new(spec), None),
        }
    }

    pub fn label(&self) -> ProgramName {
        match self.built_in {
            Some(name) => ProgramName::BuiltIn(name),
            None => ProgramName::Users {
                file: self.object.name.clone(),
                function: self.function.clone(),
            },
        }
    }
}
