//! Decides where each of an export's maps comes from: the original, a pin, or the object.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use libbpf_rs::{MapCore, MapFlags, MapHandle};

use super::original::{Chain, Original, slots_of};
use super::{devmap, pins};
use hookbench_net::program::{Instance, Presets};
use hookbench_net::sys::bpf::FIRST_KEY;
use hookbench_net::sys::loaded::{LoadedProgram, kernel_name, map_id};
use hookbench_rewrite::btf::Btf;
use hookbench_rewrite::declared::{self, DeclaredMap};
use hookbench_rewrite::elf::{Global, TailCall};
use hookbench_rewrite::export::Manifest;
use hookbench_rewrite::{Definition, Selection};

pub struct Request<'a> {
    pub manifest: &'a Manifest,
    /// Those of the entry and of all its stages.
    pub maps: &'a [DeclaredMap],
    pub original: Option<&'a Original>,
    /// If the original is an earlier export, its constants that were set. The others are as the new object has them.
    pub set_constants: Option<&'a [String]>,
    pub is_forced: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Shared,
    /// Constants, and the maps that the kernel ties to XDP or to tc for good.
    Copied,
    Object,
}

#[derive(Default)]
pub struct Takeover {
    /// Of the maps that the entry can come to use.
    pub sources: BTreeMap<String, Source>,
    /// Those that exist already, for the export to use.
    pub existing: BTreeMap<String, MapHandle>,
    /// Those that the source fills, and that are empty in the original.
    pub emptied_slots: Vec<TailCall>,
    /// The one that was filled with the only candidate.
    pub inferred: Option<TailCall>,
    /// The pins that are to be the export's, each with its map's name.
    pub pins: Vec<(PathBuf, String)>,
}

/// A map that is in use already.
struct Live<'a> {
    handle: MapHandle,
    user: Option<&'a LoadedProgram>,
}

impl Request<'_> {
    /// Writes the original's constants into `selection`, and its tail calls into `presets`.
    pub fn plan(&self, selection: &mut Selection, presets: &mut Presets) -> Result<Takeover> {
        let mut takeover = Takeover::default();
        let mut slots = selection.declared_tail_calls()?;
        let given = presets.tail_calls.clone();
        // Each program array that is settled can lead to more programs, and so to more maps.
        loop {
            let all_slots = [&slots[..], &given].concat();
            let reached = declared::reached(&selection.function, &all_slots, self.maps);
            let is_due = |map: &&DeclaredMap| {
                !takeover.sources.contains_key(&map.name)
                    && map.users.iter().any(|user| reached.contains(&**user))
            };
            let Some(map) = self.maps.iter().find(is_due) else {
                break;
            };
            let live = match self.find(map) {
                Err(_) if self.is_forced => None,
                found => found.with_context(|| {
                    format!(
                        "{} can't be taken over, and only --force starts it afresh",
                        map.name
                    )
                })?,
            };
            let source = match &live {
                Some(live) if map.is_program_array() => {
                    takeover
                        .emptied_slots
                        .extend(slots.extract_if(.., |slot| slot.map == map.name));
                    slots.extend(self.stages_in(map, &live.handle, selection, &given)?);
                    presets
                        .map_sizes
                        .push((map.name.clone(), live.handle.max_entries()));
                    Source::Copied
                }
                Some(live) if map.is_constant() => {
                    copy_constants(map, &live.handle, self.set_constants, selection)?;
                    Source::Copied
                }
                Some(live) => self.use_existing(map, live, &mut takeover)?,
                None => {
                    let candidate = self.manifest.only_candidate.clone();
                    let candidate =
                        candidate.filter(|slot| slot.map == map.name && !presets.fills(&map.name));
                    if candidate.is_none() && !self.is_forced {
                        self.require_fit_to_start(map, presets, &slots)?;
                    }
                    takeover.inferred = takeover.inferred.or(candidate.clone());
                    slots.extend(candidate);
                    Source::Object
                }
            };
            let paths = match &live {
                Some(_) if map.is_constant() => Vec::new(),
                Some(live) => pins::to_claim(&live.handle, source == Source::Copied)?,
                None => Vec::from_iter(pins::free_for(&map.name).filter(|_| self.is_pinned(map))),
            };
            let named = paths.into_iter().map(|path| (path, map.name.clone()));
            takeover.pins.extend(named);
            takeover.sources.insert(map.name.clone(), source);
        }
        presets.tail_calls = [slots, given].concat();
        let is_filled = |empty: &TailCall| {
            let mut slots = presets.tail_calls.iter();
            slots.any(|slot| (&slot.map, slot.index) == (&empty.map, empty.index))
        };
        takeover.emptied_slots.retain(|slot| !is_filled(slot));
        Ok(takeover)
    }

    fn is_pinned(&self, map: &DeclaredMap) -> bool {
        map.is_pinned_by_name || self.manifest.dropped_pins.contains(&map.name)
    }

    fn find(&self, map: &DeclaredMap) -> Result<Option<Live<'_>>> {
        let pinned = if self.is_pinned(map) {
            pins::maps_named(&map.name)?
        } else {
            Vec::new()
        };
        let unowned = |handle| Live { handle, user: None };
        let mut live = match (self.original, &pinned[..]) {
            (Some(Original::Loaded(chain)), _) => self.in_original(map, chain, &pinned)?,
            (Some(Original::Pins(folder)), _) => unowned(pins::in_folder(folder, &map.name)?),
            (None, []) => return Ok(None),
            (None, [first, ..]) => {
                ensure!(
                    pinned.iter().all(|pin| pin.id == first.id),
                    "{} hold different maps, and --maps-from must say which is meant",
                    pinned.iter().map(|pin| pin.path.display()).join(" and ")
                );
                unowned(MapHandle::try_from(&first.handle)?)
            }
        };
        // An export has taken its pins over, and the control plane goes by those.
        if map.is_devmap()
            && let Some(copy) = pins::successor_of(&live.handle)?
        {
            live = unowned(copy);
        }
        let (theirs, own) = (definition(&live.handle), map.definition);
        ensure!(
            theirs == own,
            "it is {own} here, and {theirs} in the kernel"
        );
        require_same_globals(map, &live)?;
        Ok(Some(live))
    }

    fn in_original<'o>(
        &self,
        map: &DeclaredMap,
        original: &'o Chain,
        pinned: &[pins::Pinned],
    ) -> Result<Live<'o>> {
        let mut candidates = original.maps_named_like(map)?;
        if candidates.len() > 1 {
            candidates.retain(|(_, live)| definition(live) == map.definition);
        }
        let is_alike = |other: &&DeclaredMap| {
            kernel_name(&other.name) == kernel_name(&map.name) && other.definition == map.definition
        };
        let alike = self.maps.iter().filter(is_alike).collect_vec();
        let program = &original.entry().name;
        ensure!(!candidates.is_empty(), "{program} has no such map");
        if alike.len() > 1 || candidates.len() > 1 {
            // A pin has the whole name. Failing that, the source lines that use a map tell it from the others.
            let is_pinned =
                |live| map_id(live).is_ok_and(|id| pinned.iter().any(|pin| pin.id == id));
            let is_used_alike = |user: &LoadedProgram, live| {
                let lines = user.lines_using(live).unwrap_or_default();
                let fitting = alike.iter().filter(|other| lines.is_subset(&other.lines));
                fitting
                    .exactly_one()
                    .is_ok_and(|found| found.name == map.name)
                    && !lines.is_empty()
            };
            candidates.retain(|(user, live)| is_pinned(live) || is_used_alike(user, live));
        }
        let (user, handle) = candidates.into_iter().exactly_one().map_err(|_| {
            anyhow!(
                "the kernel keeps only {} of its name, and that fits several maps of {program}",
                kernel_name(&map.name)
            )
        })?;
        Ok(Live {
            handle: MapHandle::try_from(handle)?,
            user: Some(user),
        })
    }

    fn use_existing(
        &self,
        map: &DeclaredMap,
        live: &Live,
        takeover: &mut Takeover,
    ) -> Result<Source> {
        let is_of_xdp = match live.user {
            Some(user) => user.is_xdp,
            None => !pins::is_an_exports(&live.handle)?,
        };
        let (handle, source) = if map.is_devmap() && is_of_xdp {
            (
                devmap::copy(&map.name, &live.handle, self.is_forced)?,
                Source::Copied,
            )
        } else {
            (MapHandle::try_from(&live.handle)?, Source::Shared)
        };
        takeover.existing.insert(map.name.clone(), handle);
        Ok(source)
    }

    /// The export's stage for each program in the array, but for the slots that are `given`.
    fn stages_in(
        &self,
        map: &DeclaredMap,
        live: &MapHandle,
        selection: &Selection,
        given: &[TailCall],
    ) -> Result<Vec<TailCall>> {
        let mut slots = Vec::new();
        for (index, id) in slots_of(live)? {
            if given
                .iter()
                .any(|slot| slot.map == map.name && slot.index == index)
            {
                continue;
            }
            let program = LoadedProgram::with_id(id)?;
            let stages = selection.object.entries.iter();
            match stages
                .filter(|stage| program.is_named(&stage.name))
                .exactly_one()
            {
                Ok(stage) => slots.push(TailCall {
                    map: map.name.clone(),
                    index,
                    function: stage.name.clone(),
                }),
                Err(_) if self.is_forced => {}
                Err(_) => bail!(
                    "{}[{index}] holds {} (id {id}), and the export has no one stage of that name. \
                     Name a stage with --tail-call, or give --force to leave the slot empty",
                    map.name,
                    program.name
                ),
            }
        }
        Ok(slots)
    }

    /// For a map that nothing has been found for.
    fn require_fit_to_start(
        &self,
        map: &DeclaredMap,
        presets: &Presets,
        slots: &[TailCall],
    ) -> Result<()> {
        let name = &map.name;
        let is_filled = presets.fills(name);
        ensure!(
            is_filled || !self.manifest.open_arrays.contains(name),
            "the source doesn't say what goes in {name}. Give --tail-call '{name}[INDEX]=FUNCTION' for each slot, \
             or --force to leave them empty"
        );
        ensure!(
            is_filled || !self.is_pinned(map) || slots.iter().any(|slot| slot.map == *name),
            "{name} is pinned by name, and is in none of {}. Name the program that has it with --maps-from, \
             fill it with --map or --map-file, or give --force to start it empty",
            pins::FOLDERS.join(", ")
        );
        ensure!(
            !map.lacks_size(),
            "the source leaves the size of {name} to its loader. Attach while the original is on the device, \
             or name that with --maps-from"
        );
        Ok(())
    }
}

fn definition(map: &MapHandle) -> Definition {
    Definition {
        map_type: map.map_type().into(),
        key_bytes: map.key_size(),
        value_bytes: map.value_size(),
    }
}

/// A section of the same size may be of another version, with other variables.
fn require_same_globals(map: &DeclaredMap, live: &Live) -> Result<()> {
    if map.globals.is_empty() {
        return Ok(());
    }
    let variables = |btf: &Btf| btf.variables_in(&map.name);
    let theirs = match live.user.and_then(|user| user.btf.as_ref()) {
        Some(btf) => variables(btf),
        None => {
            Btf::with_id(live.handle.info()?.info.btf_id).map_or(Vec::new(), |btf| variables(&btf))
        }
    };
    for global in &map.globals {
        let own = global.offset..global.offset + global.size;
        let overlapping = theirs
            .iter()
            .filter(|(_, bytes)| bytes.start < own.end && own.start < bytes.end);
        let overlapping: BTreeSet<_> = overlapping
            .map(|(name, bytes)| (name, bytes.start, bytes.end))
            .collect();
        ensure!(
            overlapping.is_empty() || overlapping.contains(&(&global.name, own.start, own.end)),
            "the loaded program has another global where the export has {}",
            global.name
        );
    }
    Ok(())
}

/// They are copied so that `--set` can change them.
fn copy_constants(
    map: &DeclaredMap,
    live: &MapHandle,
    only: Option<&[String]>,
    selection: &mut Selection,
) -> Result<()> {
    let values = live.lookup(&FIRST_KEY, MapFlags::ANY)?.unwrap_or_default();
    let is_wanted = |global: &&Global| only.is_none_or(|names| names.contains(&global.name));
    for global in map.globals.iter().filter(is_wanted) {
        let value = values.get(global.offset..global.offset + global.size);
        let value = value.with_context(|| format!("{} lies outside {}", global.name, map.name))?;
        selection
            .object
            .overwrite(&map.name, global.offset, value)?;
    }
    Ok(())
}

/// The constants of a loaded export that aren't as `object` has them.
pub fn set_constants(
    maps: &[DeclaredMap],
    instance: &Instance,
    object: &[u8],
) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for map in maps.iter().filter(|map| map.is_constant()) {
        let live = &instance.linked.map(&map.name)?.handle;
        let values = live.lookup(&FIRST_KEY, MapFlags::ANY)?.unwrap_or_default();
        for global in &map.globals {
            let value = values.get(global.offset..global.offset + global.size);
            if value != Some(&global.initial_value(object)?) {
                names.push(global.name.clone());
            }
        }
    }
    Ok(names)
}
