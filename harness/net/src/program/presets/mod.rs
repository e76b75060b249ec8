//! What a user puts into a program before it runs: globals, map entries and tail calls.

pub(super) mod compile;
mod encode;
pub mod fuzz;
mod source;
mod syntax;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::Shape;
use super::types::Types;
use compile::Compiled;
use encode::Place;
use hookbench_base::error::usage;
use hookbench_record::Warning;
use hookbench_record::model::DeviceTraits;
use hookbench_rewrite::Object;
use hookbench_rewrite::elf::{self, TailCall};
use source::{KeyRange, Source, Statement};

/// Each map's name and shape.
type Shapes = Vec<(String, Arc<Shape>)>;

/// The bytes depend on the maps, and on what `@redirect` stands for.
#[derive(Debug)]
struct Remembered {
    shapes: Shapes,
    redirect_ifindex: Option<u32>,
    compiled: Arc<Compiled>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Presets {
    /// A path such as `config.port`, and its value.
    globals: Vec<(String, String)>,
    sources: Vec<Source>,
    /// The maps that those name.
    filled: BTreeSet<String>,
    /// About how many entries the sources make.
    pub entries: usize,
    pub tail_calls: Vec<TailCall>,
    pub map_sizes: Vec<(String, u32)>,
    /// The device that `@redirect` stands for, where there is a second link.
    pub redirect_ifindex: Option<u32>,
    /// For an older version of the program, which need not have every map and global.
    pub may_lack_names: bool,
    /// Gives each hash map the same seed, so that two of them make the same collisions.
    pub has_fixed_seeds: bool,
    /// What an export is told of the device that it is for.
    pub device: DeviceTraits,
    /// Every set-up fills its maps anew, and reading a large dump again would take long.
    #[serde(skip)]
    remembered: Arc<Mutex<Vec<Remembered>>>,
}

/// The globals that were set.
#[derive(Default)]
pub(super) struct Globals {
    /// Each as its section, its offset there and its bytes.
    pub values: Vec<(String, usize, Vec<u8>)>,
    pub remarks: Remarks,
}

/// The names of what wasn't set as the user may expect.
#[derive(Debug, Clone, Default)]
pub struct Remarks {
    /// The maps and globals that the object lacks, where that is allowed.
    pub missing: BTreeSet<String>,
    /// What is declared in network order, and was given a lone number.
    pub in_host_order: BTreeSet<String>,
}

impl Remarks {
    pub(super) fn add(&mut self, more: Self) {
        self.missing.extend(more.missing);
        self.in_host_order.extend(more.in_host_order);
    }

    pub fn warnings(&self) -> impl Iterator<Item = Warning> {
        let names = self.in_host_order.iter().cloned();
        names.map(|name| Warning::HostOrder { name })
    }
}

impl Presets {
    /// `NAME=VALUE`, where the name may go on to a field or an element.
    pub fn add_global(&mut self, text: &str) -> Result<()> {
        let (path, value) = text
            .split_once('=')
            .with_context(|| format!("`{text}` is not NAME=VALUE"))?;
        self.globals.push((path.trim().into(), value.trim().into()));
        Ok(())
    }

    /// `MAP[KEY]=VALUE`
    pub fn add_entry(&mut self, text: &str) -> Result<()> {
        let is_an_entry = matches!(
            source::parse_statement(text, None),
            Ok(Statement::Entry { .. })
        );
        ensure!(is_an_entry, "`{text}` is not MAP[KEY]=VALUE");
        self.add_source(Source {
            origin: None,
            map: None,
            text: text.into(),
        })
    }

    /// `MAP[INDEX]=FUNCTION`
    pub fn add_tail_call(&mut self, text: &str) -> Result<()> {
        let Ok(Statement::Entry {
            map,
            outer: None,
            key,
            value,
        }) = source::parse_statement(text, None)
        else {
            bail!("`{text}` is not MAP[INDEX]=FUNCTION");
        };
        let index = key
            .parse()
            .with_context(|| format!("the index in `{text}`"))?;
        self.tail_calls.push(TailCall {
            map: map.into(),
            index,
            function: value.into(),
        });
        Ok(())
    }

    /// `MAP=ENTRIES`
    pub fn add_map_size(&mut self, text: &str) -> Result<()> {
        let (map, entries) = text
            .split_once('=')
            .with_context(|| format!("`{text}` is not MAP=ENTRIES"))?;
        let entries = entries
            .trim()
            .parse()
            .with_context(|| format!("the size in `{text}`"))?;
        self.map_sizes.push((map.trim().into(), entries));
        Ok(())
    }

    /// Lines of `NAME=VALUE` and `MAP[KEY]=VALUE`, or bpftool's dump of `map`.
    pub fn add_file(&mut self, origin: &str, map: Option<&str>, text: &str) -> Result<()> {
        ensure!(
            !text.trim().is_empty(),
            "{origin}: the file is empty, as a dump that failed would be"
        );
        self.add_source(Source {
            origin: Some(origin.into()),
            map: map.map(String::from),
            text: text.into(),
        })
    }

    /// Reads it through, so that one that is damaged fails before anything is set up.
    fn add_source(&mut self, source: Source) -> Result<()> {
        source.each_statement(&mut |statement| {
            if let Statement::Entry { map, .. } | Statement::Dumped { map, .. } = statement
                && !self.filled.contains(map)
            {
                self.filled.insert(map.into());
            }
            match statement {
                Statement::Global { path, value } => self.globals.push((path.into(), value.into())),
                Statement::Entry { key, .. } => {
                    let range = source::range_ends(key)
                        .and_then(|(first, last)| KeyRange::new(first, last).ok());
                    self.entries = self
                        .entries
                        .saturating_add(range.map_or(1, |range| range.count()));
                }
                Statement::Dumped { .. } => self.entries = self.entries.saturating_add(1),
            }
            Ok(())
        })?;
        self.sources.push(source);
        Ok(())
    }

    /// Whether it has an entry or a tail call for this map.
    pub fn fills(&self, map: &str) -> bool {
        self.filled.contains(map) || self.tail_calls.iter().any(|call| call.map == map)
    }

    /// Puts numbers in place of `@redirect` and `@last_cpu`.
    fn expand<'t>(&self, text: &'t str) -> Cow<'t, str> {
        if !text.contains('@') {
            return text.into();
        }
        // To the kernel, ifindex 0 is no device.
        let ifindex = self.redirect_ifindex.unwrap_or(0);
        let last_cpu = libbpf_rs::num_possible_cpus().map_or(0, |cpus| cpus - 1);
        text.replace("@redirect", &ifindex.to_string())
            .replace("@last_cpu", &last_cpu.to_string())
            .into()
    }

    pub(super) fn compiled_for(&self, shapes: Shapes) -> Result<Arc<Compiled>> {
        let mut remembered = self
            .remembered
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        // What was left out of an older version must still be an error for the newer.
        let is_alike = |known: &&Remembered| {
            known.shapes == shapes
                && known.redirect_ifindex == self.redirect_ifindex
                && (self.may_lack_names || known.compiled.remarks.missing.is_empty())
        };
        if let Some(known) = remembered.iter().find(is_alike) {
            return Ok(known.compiled.clone());
        }
        let compiled =
            Arc::new(compile::compile(self, &shapes).map_err(|error| usage(format!("{error:#}")))?);
        remembered.push(Remembered {
            shapes,
            redirect_ifindex: self.redirect_ifindex,
            compiled: compiled.clone(),
        });
        Ok(compiled)
    }

    /// A field that is set leaves the rest of its global as the source has it.
    pub(super) fn globals_for(&self, object: &Object) -> Result<Globals> {
        self.globals_from(object, |global| global.initial_value(&object.bytes))
    }

    /// The same, where each global has this value so far.
    pub(super) fn globals_from(
        &self,
        object: &Object,
        value_of: impl Fn(&elf::Global) -> Result<Vec<u8>>,
    ) -> Result<Globals> {
        let mut globals = Globals::default();
        if self.globals.is_empty() {
            return Ok(globals);
        }
        let known = elf::globals(&object.bytes)?;
        let mut types = Types::new(elf::btf(&object.bytes)?);
        let mut changed: BTreeMap<&str, (&elf::Global, Vec<u8>)> = BTreeMap::new();
        for (path, value) in &self.globals {
            // A function's static variable has a dot in its name.
            let is_named = |global: &&elf::Global| {
                path.strip_prefix(&global.name)
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
            };
            let Some(global) = known
                .iter()
                .filter(is_named)
                .max_by_key(|global| global.name.len())
            else {
                if self.may_lack_names {
                    globals.remarks.missing.insert(path.clone());
                    continue;
                }
                let names: Vec<&str> = known.iter().map(|global| global.name.as_str()).collect();
                let name = path.split(['.', '[']).next().unwrap_or_default();
                return Err(usage(format!(
                    "{} has no global named {name} {}",
                    object.name,
                    hookbench_base::error::it_has(&names)
                )));
            };
            let of = types.of_global(&global.name, global.size);
            let (_, bytes) = changed
                .entry(&global.name)
                .or_insert((global, value_of(global)?));
            let value = self.expand(value);
            let set = match &path[global.name.len()..] {
                "" => {
                    if encode::goes_against_order(&value, &of) {
                        globals.remarks.in_host_order.insert(path.clone());
                    }
                    encode::put_whole(&value, &of, bytes)
                }
                inside => Place::whole(&of)
                    .at(inside)
                    .and_then(|place| place.put_text(&value, bytes)),
            };
            set.map_err(|error| usage(format!("global {path}: {error:#}")))?;
        }
        for (global, bytes) in changed.into_values() {
            globals
                .values
                .push((global.section.clone(), global.offset, bytes));
        }
        Ok(globals)
    }
}
