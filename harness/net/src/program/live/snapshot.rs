//! A copy of a running program's maps, globals and tail calls.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use libbpf_rs::{MapCore, MapHandle};
use serde::{Deserialize, Serialize};

use super::contents::{Contents, MapCopy, Reader};
use super::identity;
use super::matching::MapMatcher;
use super::original::Original;
use crate::program::ProgramConfig;
use crate::program::linked::GlobalValue;
use crate::sys::{self, loaded::map_id};
use crate::testbed::{LOOPBACK_IFINDEX, RECEIVER_IFINDEX};
use hookbench_rewrite::declared::{self, DeclaredMap};
use hookbench_rewrite::elf::{self, TailCall};
use hookbench_rewrite::facts::CodeFacts;
use hookbench_rewrite::{Object, Selection};

/// No device can have this name.
const NO_DEVICE: &str = "";

/// It is taken once, so every instance starts alike whatever the daemon does meanwhile. All is by its
/// name in the source, so it serves the program's other forms and versions too. Where one of those
/// declares another size, other flags or another default than the original, it keeps its own.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    original: String,
    /// By `CLOCK_MONOTONIC`, from which the time stamps in its entries are.
    pub taken_at: u64,
    /// The name and the ifindex of the device that it runs on, if the program can tell.
    device: Option<(String, u32)>,
    pub(in crate::program) maps: BTreeMap<String, MapCopy>,
    /// The name of each of those, by its id in the kernel.
    pub(in crate::program) names: BTreeMap<u32, String>,
    /// The `max_entries` and the flags that the source gives each.
    declared: BTreeMap<String, [u32; 2]>,
    globals: Vec<LiveGlobal>,
    /// Without the slots that the user fills.
    tail_calls: Vec<TailCall>,
    /// The slots that the source fills.
    declared_slots: Vec<TailCall>,
}

#[derive(Debug, Serialize, Deserialize)]
struct LiveGlobal {
    section: String,
    name: String,
    offset: usize,
    /// In the source.
    initial: Vec<u8>,
    value: Vec<u8>,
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
        let facts = CodeFacts::of(programs)?;
        let mut reader = Reader { facts, bytes: 0 };
        let mut snapshot = Self {
            original: original.to_string(),
            declared_slots: own.declared_tail_calls()?,
            taken_at: sys::now_ns(),
            ..Self::default()
        };
        if facts.reads_its_ifindex {
            let device = original
                .device()?
                .filter(|(_, ifindex)| *ifindex != LOOPBACK_IFINDEX);
            snapshot.device = Some(device.unwrap_or((NO_DEVICE.into(), RECEIVER_IFINDEX)));
        }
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
            for (global, value) in live.globals(map)? {
                self.globals.push(LiveGlobal {
                    section: global.section.clone(),
                    name: global.name.clone(),
                    offset: global.offset,
                    initial: global.initial_value(&own.object.bytes)?,
                    value,
                });
            }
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
        self.declared
            .insert(name.clone(), [map.max_entries, map.flags]);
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

    /// Its maps and globals may name that, so the receiver must have it.
    pub(in crate::program) fn ifindex(&self) -> Option<u32> {
        self.device.as_ref().map(|(_, ifindex)| *ifindex)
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

    pub fn keys_of_distinct_values(&self, map: &str, most: usize) -> BTreeSet<Vec<u8>> {
        let entries = self.maps.get(map).into_iter().flat_map(MapCopy::entries);
        let distinct = entries.unique_by(|(_, value)| *value).take(most);
        distinct.map(|(key, _)| key.to_vec()).collect()
    }

    /// The values for an object's globals.
    pub(in crate::program) fn globals_for(&self, object: &Object) -> Result<Vec<GlobalValue>> {
        let mut values = Vec::new();
        // The static variables of several source files may have one name. They are paired in order.
        let own = elf::globals(&object.bytes)?
            .into_iter()
            .sorted_by_key(|global| global.offset);
        for ((section, name), own) in
            own.into_group_map_by(|of| (of.section.clone(), of.name.clone()))
        {
            let live = self
                .globals
                .iter()
                .filter(|of| of.name == name && of.section == section);
            for (own, live) in own.iter().zip(live.sorted_by_key(|global| global.offset)) {
                if own.initial_value(&object.bytes)? == live.initial {
                    values.push((section.clone(), own.offset, live.value.clone()));
                }
            }
        }
        Ok(values)
    }

    /// The size that the loader gave a map, unless this object declares another than the original.
    pub(in crate::program) fn entries_for(&self, map: &str, declared: u32) -> Option<u32> {
        let [original, _] = *self.declared.get(map)?;
        (original == declared).then(|| self.maps[map].max_entries)
    }

    /// The same for its flags.
    pub(in crate::program) fn flags_for(&self, map: &str, declared: u32) -> Option<u32> {
        let [_, original] = *self.declared.get(map)?;
        (original == declared).then(|| self.maps[map].flags_for(declared))
    }

    /// The live maps that the instances look into, which only this host can.
    pub fn shared_maps(&self) -> impl Iterator<Item = &MapHandle> {
        let inner = self.maps.values().flat_map(MapCopy::inner_maps);
        let all = self.maps.values().chain(inner.map(|inner| &inner.copy));
        all.filter_map(MapCopy::shared)
    }
}

/// The one of `programs` that is the original, with the maps of its object's programs. Of several
/// that may be, it is the first with the fewest maps that the loader must have resized.
fn identify<'p>(
    original: &Original,
    programs: &[&'p Selection],
) -> Result<(&'p Selection, Vec<DeclaredMap>)> {
    let resized = |maps: &[DeclaredMap]| {
        let matcher = MapMatcher {
            maps,
            original: Some(original),
        };
        let is_resized = |map: &&DeclaredMap| matches!(matcher.find(map, false), Ok(Some(live)) if live.handle.max_entries() != map.max_entries);
        maps.iter().filter(is_resized).count()
    };
    let (mut candidates, mut reasons) = (Vec::new(), Vec::new());
    for &own in programs {
        let functions = own.object.entries.iter().map(|entry| &*entry.name);
        let functions = functions.filter(|name| own.can_tail_call(name));
        let maps = declared::used_by(&own.object, &functions.collect_vec())?;
        let same = |loaded| identity::require_same(loaded, own, &maps);
        match original.entry().map_or(Ok(()), same) {
            Ok(()) => candidates.push((own, maps)),
            Err(error) => reasons.push(format!("{} isn't {original}: {error}", own.label())),
        }
    }
    let best = candidates.into_iter().min_by_key(|(_, maps)| resized(maps));
    best.ok_or_else(|| {
        anyhow!(
            "{}. --maps-from needs the object that the running program was loaded from. \
         `run` takes that as --baseline too, beside a newer one",
            reasons.join("; ")
        )
    })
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
        parts.extend(
            self.device
                .iter()
                .map(|(name, ifindex)| match name.as_str() {
                    NO_DEVICE => format!("its device is unknown, so it sees ifindex {ifindex}"),
                    _ => format!("it sees ifindex {ifindex}, as on {name}"),
                }),
        );
        write!(out, "{}: {}", self.original, parts.join("; "))
    }
}
