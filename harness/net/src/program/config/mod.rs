//! A program's configuration: the globals, map entries, map sizes and tail calls that the user
//! gives.

pub(super) mod compile;
mod encode;
pub mod fuzz;
mod source;
mod syntax;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::linked::GlobalValue;
use super::live::{LargeMaps, MapCopy, Original, Snapshot};
use super::types::Types;
use crate::testbed::RECEIVER_IFINDEX;
pub use compile::ConfigNotes;
use compile::{Compiled, MapDefs};
use encode::Lvalue;
use hookbench_base::error::{list_of_available, usage};
use hookbench_record::model::DeviceTraits;
use hookbench_rewrite::elf::{self, TailCall};
use hookbench_rewrite::{Object, Selection};
use source::{KeyRange, MapSource, Statement};

/// Compiled entries, with what they depend on: the maps, and the value of `@redirect`.
type Cached = ((MapDefs, Option<u32>), Arc<Compiled>);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ProgramConfig {
    /// A path such as `config.port`, and its value.
    globals: Vec<(String, String)>,
    sources: Vec<MapSource>,
    /// The maps that the sources name.
    filled: BTreeSet<String>,
    /// Roughly how many entries the sources contain.
    pub entries: usize,
    pub tail_calls: Vec<TailCall>,
    /// The slots that the source fills, but that are empty in the running program.
    pub emptied_slots: Vec<TailCall>,
    pub map_sizes: Vec<(String, u32)>,
    /// The state of a running program. All the other settings come on top of it.
    pub live: Option<Arc<Snapshot>>,
    /// Without this, every instance has its own copy of each live map.
    #[serde(skip)]
    pub large_maps: Option<LargeMaps>,
    /// The device that `@redirect` stands for, where there is a second link.
    pub redirect_ifindex: Option<u32>,
    /// Set for a baseline version of the program, which need not have every map and global.
    pub may_lack_names: bool,
    /// Sets `BPF_F_ZERO_SEED`, so that two instances of a hash map have the same collisions.
    pub has_fixed_seeds: bool,
    /// The properties of the device, for an exported object's constants.
    pub device: DeviceTraits,
    /// Every set-up fills new maps, and parsing a large dump each time would be slow.
    #[serde(skip)]
    cache: Arc<Mutex<Vec<Cached>>>,
}

impl ProgramConfig {
    /// `NAME=VALUE`, where the name may go on to a field or an element.
    pub fn add_global(&mut self, text: &str) -> Result<()> {
        let (path, value) = split_assignment(text, "NAME=VALUE")?;
        self.globals.push((path.into(), value.into()));
        Ok(())
    }

    /// `MAP[KEY]=VALUE`
    pub fn add_entry(&mut self, text: &str) -> Result<()> {
        let Ok(Statement::Entry(_)) = source::parse_statement(text, None) else {
            bail!("`{text}` is not MAP[KEY]=VALUE");
        };
        self.add_source(MapSource {
            origin: None,
            map: None,
            text: text.to_string().into(),
        })
    }

    /// `MAP[INDEX]=FUNCTION`
    pub fn add_tail_call(&mut self, text: &str) -> Result<()> {
        let entry = match source::parse_statement(text, None) {
            Ok(Statement::Entry(entry)) if entry.outer.is_none() => entry,
            _ => bail!("`{text}` is not MAP[INDEX]=FUNCTION"),
        };
        let index = entry.key.parse();
        self.tail_calls.push(TailCall {
            map: entry.map.into(),
            index: index.with_context(|| format!("the index in `{text}`"))?,
            function: entry.value.into(),
        });
        Ok(())
    }

    /// `MAP=ENTRIES`
    pub fn add_map_size(&mut self, text: &str) -> Result<()> {
        let (map, entries) = split_assignment(text, "MAP=ENTRIES")?;
        let entries = entries.parse().context(format!("the size in `{text}`"))?;
        self.map_sizes.push((map.into(), entries));
        Ok(())
    }

    /// Lines of `NAME=VALUE` and `MAP[KEY]=VALUE`, or bpftool's dump of `map`.
    pub fn add_file(&mut self, origin: &str, map: Option<&str>, text: String) -> Result<()> {
        ensure!(
            !text.trim().is_empty(),
            "{origin}: the file is empty, as a dump that failed would be"
        );
        self.add_source(MapSource {
            origin: Some(origin.into()),
            map: map.map(String::from),
            text: text.into(),
        })
    }

    /// Parses the whole source, so that a damaged one fails before anything is set up.
    fn add_source(&mut self, source: MapSource) -> Result<()> {
        source.each_statement(&mut |statement| {
            let (map, entries) = match statement {
                Statement::Global(path, value) => {
                    self.globals.push((path.into(), value.into()));
                    return Ok(());
                }
                Statement::Entry(entry) => {
                    let text = if entry.key.is_empty() {
                        entry.value
                    } else {
                        entry.key
                    };
                    let range = KeyRange::parse(text).ok().flatten();
                    (entry.map, range.map_or(1, |range| range.count()))
                }
                Statement::Dumped(entry) => (entry.map, 1),
            };
            if !self.filled.contains(map) {
                self.filled.insert(map.into());
            }
            self.entries = self.entries.saturating_add(entries);
            Ok(())
        })?;
        self.sources.push(source);
        Ok(())
    }

    /// Call this after adding the user's own settings. One of `programs` must be the original.
    pub fn start_from(&mut self, original: &Original, programs: &[&Selection]) -> Result<()> {
        let snapshot = Snapshot::take(original, programs, self)?;
        self.entries = self.entries.saturating_add(snapshot.entry_count());
        self.tail_calls.extend(snapshot.added_slots());
        self.emptied_slots = snapshot.emptied_slots();
        self.live = Some(snapshot.into());
        Ok(())
    }

    /// For a private link's receiver.
    pub fn receiver_ifindex(&self) -> u32 {
        let live = self.live.as_ref().and_then(|live| live.ifindex());
        live.unwrap_or(RECEIVER_IFINDEX)
    }

    pub(super) fn live_map(&self, name: &str) -> Option<&MapCopy> {
        self.live.as_ref()?.maps.get(name)
    }

    /// The slots to fill, in order.
    pub(super) fn tail_calls_of(&self, selection: &Selection) -> Result<Vec<TailCall>> {
        let mut slots = selection.declared_tail_calls()?;
        slots.retain(|slot| !self.emptied_slots.contains(slot));
        Ok([slots, self.tail_calls.clone()].concat())
    }

    /// Whether it has an entry or a tail call for this map.
    pub fn fills(&self, map: &str) -> bool {
        self.filled.contains(map) || self.tail_calls.iter().any(|call| call.map == map)
    }

    pub(super) fn compiled_for(&self, defs: MapDefs) -> Result<Arc<Compiled>> {
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (defs, self.redirect_ifindex);
        // A name that the baseline may lack must still be an error for the new version.
        let is_valid = |known: &Compiled| self.may_lack_names || known.remarks.missing.is_empty();
        if let Some((_, known)) = cache.iter().find(|hit| hit.0 == key && is_valid(&hit.1)) {
            return Ok(known.clone());
        }
        let compiled = compile::compile(&self.sources, &key.0, key.1, self.may_lack_names);
        let compiled = Arc::new(compiled.map_err(|error| usage(format!("{error:#}")))?);
        cache.push((key, compiled.clone()));
        Ok(compiled)
    }

    /// The globals that change. Setting a member leaves the rest as it was.
    pub(super) fn globals_for(&self, object: &Object) -> Result<(Vec<GlobalValue>, ConfigNotes)> {
        let live = self
            .live
            .as_ref()
            .map_or(Ok(Vec::new()), |of| of.globals_for(object))?;
        let (given, remarks) = self.globals_from(object, |global| {
            let is_it = |(section, offset, _): &&GlobalValue| {
                (section, *offset) == (&global.section, global.offset)
            };
            match live.iter().find(is_it) {
                Some((.., value)) => Ok(value.clone()),
                None => global.initial_value(&object.bytes),
            }
        })?;
        Ok(([live, given].concat(), remarks))
    }

    /// Those that the user sets, starting from each global's `current` value.
    pub(super) fn globals_from(
        &self,
        object: &Object,
        current: impl Fn(&elf::Global) -> Result<Vec<u8>>,
    ) -> Result<(Vec<GlobalValue>, ConfigNotes)> {
        if self.globals.is_empty() {
            return Ok(Default::default());
        }
        let known = elf::globals(&object.bytes)?;
        let types = Types::new(elf::btf(&object.bytes)?);
        let (mut changed, mut remarks) = (BTreeMap::new(), ConfigNotes::default());
        for (path, value) in &self.globals {
            let Some((global, inside)) = find_global(&known, path) else {
                if self.may_lack_names {
                    remarks.missing.insert(path.clone());
                    continue;
                }
                let names: Vec<&str> = known.iter().map(|global| global.name.as_str()).collect();
                let name = path.split(['.', '[']).next().unwrap_or_default();
                let (file, known) = (&object.name, list_of_available(&names));
                return Err(usage(format!("{file} has no global named {name} {known}")));
            };
            let of = types.of_global(&global.name, global.size);
            let unchanged = (global.section.clone(), global.offset, current(global)?);
            let (.., bytes) = changed.entry(&global.name).or_insert(unchanged);
            let value = source::expand(value, self.redirect_ifindex);
            if inside.is_empty() && encode::is_wrong_byte_order(&value, &of) {
                remarks.in_host_order.insert(path.clone());
            }
            let set = match inside {
                "" => encode::put_whole(&value, &of, bytes),
                _ => (Lvalue::whole(&of).at(inside)).and_then(|part| part.put_text(&value, bytes)),
            };
            set.map_err(|error| usage(format!("global {path}: {error:#}")))?;
        }
        Ok((changed.into_values().collect(), remarks))
    }
}

fn split_assignment<'t>(text: &'t str, form: &str) -> Result<(&'t str, &'t str)> {
    let parts = text.split_once('=');
    let (name, value) = parts.with_context(|| format!("`{text}` is not {form}"))?;
    Ok((name.trim(), value.trim()))
}

/// Splits a path into a global and the rest. The longest name wins, because that of a function's
/// static variable contains a dot.
fn find_global<'a>(known: &'a [elf::Global], path: &'a str) -> Option<(&'a elf::Global, &'a str)> {
    let split = |global: &'a elf::Global| Some((global, path.strip_prefix(&global.name)?));
    let candidates = known.iter().filter_map(split);
    candidates
        .filter(|(_, rest)| rest.is_empty() || rest.starts_with(['.', '[']))
        .max_by_key(|(global, _)| global.name.len())
}
