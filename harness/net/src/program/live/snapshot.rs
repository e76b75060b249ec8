//! A copy of a running program's maps, globals and tail calls.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::contents::{Contents, MapCopy, Reader};
use super::identity;
use super::matching::MapMatcher;
use super::original::Original;
use crate::program::ProgramConfig;
use crate::sys::loaded::map_id;
use hookbench_rewrite::Selection;
use hookbench_rewrite::declared::{self, DeclaredMap};
use hookbench_rewrite::elf::{Global, TailCall};

/// It is taken once, so every instance starts alike whatever the daemon does meanwhile. All is by its
/// name in the source, so it serves the program's other forms and versions too.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    original: String,
    pub(in crate::program) maps: BTreeMap<String, MapCopy>,
    /// The name of each of those, by its id in the kernel.
    pub(in crate::program) names: BTreeMap<u32, String>,
    globals: BTreeMap<String, Vec<u8>>,
    /// Without the slots that the user fills.
    tail_calls: Vec<TailCall>,
    /// The slots that the source fills.
    declared_slots: Vec<TailCall>,
}

impl Snapshot {
    /// One of `programs` must be the original. `given` has the user's settings, which come on top.
    pub(in crate::program) fn take(
        original: &Original,
        programs: &[&Selection],
        given: &ProgramConfig,
    ) -> Result<Self> {
        let (own, maps) = identify(original, programs)?;
        let matcher = MapMatcher {
            maps: &maps,
            original: Some(original),
        };
        let pushes = |program: &&Selection| program.object.may_push();
        let mut reader = Reader {
            may_push: programs.iter().any(pushes),
            bytes: 0,
        };
        let mut snapshot = Self {
            original: original.to_string(),
            declared_slots: own.declared_tail_calls()?,
            ..Self::default()
        };
        let mut taken = BTreeSet::new();
        loop {
            let slots = [&snapshot.tail_calls[..], &given.tail_calls].concat();
            let mut reached = declared::reached_maps(&own.function, &slots, &maps).into_iter();
            let Some(map) = reached.find(|map| taken.insert(&map.name)) else {
                return Ok(snapshot);
            };
            snapshot
                .add(map, &matcher, &mut reader, own, given)
                .with_context(|| format!("{} can't be taken from {original}", map.name))?;
        }
    }

    fn add(
        &mut self,
        map: &DeclaredMap,
        matcher: &MapMatcher,
        reader: &mut Reader,
        own: &Selection,
        given: &ProgramConfig,
    ) -> Result<()> {
        let live = matcher.find(map, map.is_pinned_by_name)?;
        let (name, live) = (&map.name, live.context("there is no such map")?);
        if map.is_data_section() {
            let globals = live.globals(map)?.into_iter();
            self.globals
                .extend(globals.map(|(global, value)| (global.name.clone(), value)));
            return Ok(());
        }
        if map.is_program_array() {
            for slot in live.tail_calls(name, &own.object, &given.tail_calls)? {
                let advised = |error| anyhow!("{error}. Name a stage with --tail-call");
                self.tail_calls.push(slot.map_err(advised)?);
            }
        }
        let copy = reader.read(&live.handle, given.fills(name))?;
        self.names.insert(map_id(&live.handle)?, name.clone());
        self.maps.insert(name.clone(), copy);
        Ok(())
    }

    /// The slots that the loader or the daemon has filled.
    pub(in crate::program) fn added_slots(&self) -> Vec<TailCall> {
        let is_added = |slot: &&TailCall| !self.declared_slots.contains(slot);
        self.tail_calls.iter().filter(is_added).cloned().collect()
    }

    pub(in crate::program) fn emptied_slots(&self) -> Vec<TailCall> {
        let is_emptied =
            |slot: &&TailCall| self.maps.contains_key(&slot.map) && !self.tail_calls.contains(slot);
        self.declared_slots
            .iter()
            .filter(is_emptied)
            .cloned()
            .collect()
    }

    pub fn entry_count(&self) -> usize {
        self.maps.values().map(MapCopy::entry_count).sum()
    }

    /// Those that are slow to make, and the named maps inside them.
    pub fn large_maps(&self) -> BTreeSet<&str> {
        let mut large = BTreeSet::new();
        for (name, copy) in &self.maps {
            if copy.is_slow_to_make() {
                large.insert(name.as_str());
                let named = copy
                    .inner_maps()
                    .iter()
                    .filter_map(|inner| self.names.get(&inner.id));
                large.extend(named.map(String::as_str));
            }
        }
        large
    }

    pub fn keys_of_distinct_values(&self, map: &str, most: usize) -> Vec<Vec<u8>> {
        let entries = self.maps.get(map).into_iter().flat_map(MapCopy::entries);
        let distinct = entries.unique_by(|(_, value)| *value).take(most);
        distinct.map(|(key, _)| key.to_vec()).collect()
    }

    /// `None` if the running program has no global of that name.
    pub(in crate::program) fn value_of(&self, global: &Global) -> Result<Option<Vec<u8>>> {
        let value = self.globals.get(&global.name);
        let (name, own) = (&global.name, global.size);
        let theirs = value.map_or(own, Vec::len);
        ensure!(
            theirs == own,
            "the global {name} has {own} bytes here, and {theirs} in {}",
            self.original
        );
        Ok(value.cloned())
    }

    /// Whether the instances look into a live map, which only this host can.
    pub fn shares_a_map(&self) -> bool {
        let inner = self.maps.values().flat_map(MapCopy::inner_maps);
        let mut all = self.maps.values().chain(inner.map(|inner| &inner.copy));
        all.any(|copy| copy.shared().is_some())
    }
}

/// The first of `programs` that is the original, with the maps of its object's programs.
fn identify<'p>(
    original: &Original,
    programs: &[&'p Selection],
) -> Result<(&'p Selection, Vec<DeclaredMap>)> {
    let mut reasons = Vec::new();
    for &own in programs {
        let functions = own.object.entries.iter().map(|entry| &*entry.name);
        let functions = functions.filter(|name| own.can_tail_call(name));
        let maps = declared::used_by(&own.object, &functions.collect_vec())?;
        let same = |loaded| identity::require_same(loaded, own, &maps);
        match original.entry().map_or(Ok(()), same) {
            Ok(()) => return Ok((own, maps)),
            Err(error) => reasons.push(format!("{} isn't {original}: {error}", own.label())),
        }
    }
    Err(anyhow!(
        "{}. --maps-from needs the object that the running program was loaded from. \
         `run` takes that as --baseline too, beside a newer one",
        reasons.join("; ")
    ))
}

/// As in "my_filter (id 7): blocked (12 entries), 2 globals; empty: flows".
impl fmt::Display for Snapshot {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let count = |count: usize, one: &str, many: &str| match count {
            1 => format!("1 {one}"),
            _ => format!("{count} {many}"),
        };
        let (mut taken, mut empty, mut not_taken) = (Vec::new(), Vec::new(), Vec::new());
        for (name, copy) in &self.maps {
            let entries = count(copy.entry_count(), "entry", "entries");
            let slots = self.tail_calls.iter().filter(|slot| slot.map == *name);
            let what = match &copy.contents {
                Contents::NotTaken => {
                    not_taken.push(name);
                    continue;
                }
                Contents::Shared(_) => "read in place".into(),
                Contents::Programs => count(slots.count(), "tail call", "tail calls"),
                Contents::Maps(all) => format!("{entries} in {}", count(all.len(), "map", "maps")),
                _ if copy.entry_count() == 0 => {
                    empty.push(name);
                    continue;
                }
                Contents::Devices { .. } => format!("{entries}, pointed at the second link"),
                Contents::Entries(_) => entries,
            };
            taken.push(format!("{name} ({what})"));
        }
        if !self.globals.is_empty() {
            taken.push(count(self.globals.len(), "global", "globals"));
        }
        let mut parts = Vec::from_iter((!taken.is_empty()).then(|| taken.join(", ")));
        for (label, names) in [("empty", empty), ("not copied", not_taken)] {
            parts.extend(
                (!names.is_empty()).then(|| format!("{label}: {}", names.iter().join(", "))),
            );
        }
        if parts.is_empty() {
            parts.push("it has no maps or globals".into());
        }
        write!(out, "{}: {}", self.original, parts.join("; "))
    }
}
