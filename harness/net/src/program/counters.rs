//! Instruments a program to count its basic blocks or its helper calls, and reads the counts.

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::Itertools;
use libbpf_rs::{MapHandle, MapType};
use strum::EnumCount;

use super::tables::Tables;
use super::{Instance, ProgramConfig, export};
use crate::sys::bpf;
use crate::testbed::Netns;
use hookbench_record::model::{Family, Form};
use hookbench_record::{Calls, Coverage};
use hookbench_rewrite::Selection;
use hookbench_rewrite::bytecode::calls::{self, CallCount, CallKind, CountedCalls};
use hookbench_rewrite::bytecode::{adapter::AddedOps, coverage};

pub struct BlockCounters {
    /// An array whose single value has a `u32` for each block.
    map: MapHandle,
    /// The blocks that write to the packet or resize it.
    editing: Vec<usize>,
}

pub struct CallCounters {
    map: MapHandle,
    /// The kinds of call that the program contains.
    present: BTreeSet<CallKind>,
    /// In the order of their counters, which follow those of the kinds of call.
    map_names: Vec<String>,
    can_edit: bool,
    uses_an_xskmap: bool,
    /// Only where every call is counted.
    tables: Option<Tables>,
}

impl Instance {
    /// An instance that counts the executions of each basic block.
    pub fn counting_blocks(
        selection: &Selection,
        form: Form,
        config: &ProgramConfig,
        netns: &Netns,
    ) -> Result<(Self, BlockCounters)> {
        let mut instance = Self::rewritten(selection, form, config, netns)?;
        let mut blocks = 0;
        for (name, code) in &instance.codes {
            blocks += coverage::blocks(code, instance.margins_of(name).unwrap_or_default());
        }
        let map = bpf::one_entry_map(MapType::Array, blocks * size_of::<u32>())?;
        // A rewrite for the other hook has edits of its own.
        let editing = match form.family() == selection.written_for {
            true => instance.editing_blocks()?,
            false => Vec::new(),
        };
        let mut first = 0;
        instance.instrument(|code, margins| {
            let margins = margins.unwrap_or_default();
            let counted = coverage::instrument(code, margins, bpf::fd(&map), first);
            first += coverage::blocks(code, margins);
            counted
        })?;
        instance.margins = AddedOps::default();
        Ok((instance.with_tail_calls()?, BlockCounters { map, editing }))
    }

    fn editing_blocks(&self) -> Result<Vec<usize>> {
        let mut all = Vec::new();
        for (name, code) in &self.codes {
            let edits = coverage::edits(code, self.margins_of(name).unwrap_or_default());
            all.extend(edits.map_err(|refusal| self.linked.explain(&refusal))?);
        }
        Ok(all.into_iter().positions(|edits| edits).collect())
    }

    /// The survey of an XDP program also knows of dynptrs, and holds for its export.
    fn can_edit(&self, selection: &Selection) -> Result<bool> {
        let is_xdp = selection.written_for == Family::Xdp;
        Ok(
            match is_xdp.then(|| export::by_default(selection)).flatten() {
                Some(export) => export.survey.may_edit_packets(),
                None => !self.editing_blocks()?.is_empty(),
            },
        )
    }

    /// An instance that counts its lookups, events and other calls, or only its lost events.
    pub fn counting_calls(
        selection: &Selection,
        form: Form,
        config: &ProgramConfig,
        netns: &Netns,
        counted: CountedCalls,
    ) -> Result<(Self, CallCounters)> {
        let mut instance = Self::rewritten(selection, form, config, netns)?;
        let counts_all = counted == CountedCalls::Everything;
        let can_edit = counts_all && instance.can_edit(selection)?;
        let tables = counts_all.then(|| Tables::of(&instance, config.live.is_some()));
        let tables = tables.transpose()?;
        let maps = instance.linked.maps.iter().sorted_by_key(|map| map.fd);
        let map_names = maps.clone().map(|map| map.name.clone()).collect();
        let bytes = (CallKind::COUNT + maps.len()) * size_of::<CallCount>();
        let map = bpf::one_entry_map(MapType::Array, bytes)?;
        let mut symbols = instance.kfuncs.symbols();
        symbols.map_types = maps.map(|map| (map.fd, map.def.map_type)).collect();
        let mut counter = calls::CallInstrumenter {
            fd: bpf::fd(&map),
            counted,
            symbols: &symbols,
            present: BTreeSet::new(),
        };
        instance.instrument(|code, margins| {
            let mut code = counter.instrument(code, margins.unwrap_or_default())?;
            if margins.is_some() && counts_all {
                counter.count_runs(&mut code.functions[0]);
            }
            Ok(code)
        })?;
        if counts_all {
            instance.margins = AddedOps::default();
        }
        let counters = CallCounters {
            map,
            present: counter.present,
            map_names,
            can_edit,
            uses_an_xskmap: instance.linked.xskmaps().any(|map| instance.uses(map)),
            tables,
        };
        Ok((instance.with_tail_calls()?, counters))
    }
}

impl BlockCounters {
    /// Reads and resets each block's count.
    pub fn take(&self) -> Result<Vec<u32>> {
        let counts = bpf::first_value(&self.map)?;
        bpf::clear(&self.map).map(|()| counts)
    }

    pub fn take_coverage(&self) -> Result<Coverage> {
        let runs = self.take()?;
        Ok(Coverage {
            reached: runs.iter().filter(|&&count| count > 0).count(),
            blocks: runs.len(),
            skipped_edits: self.editing.iter().map(|&block| runs[block]).max() == Some(0),
        })
    }
}

impl CallCounters {
    pub fn has_events(&self) -> bool {
        self.present.contains(&CallKind::Event)
    }

    pub fn lost_events(&self) -> Result<u64> {
        Ok(bpf::first_value::<CallCount>(&self.map)?[CallKind::Event as usize].failed)
    }

    pub fn clear(&self) -> Result<()> {
        bpf::clear(&self.map)
    }

    pub fn calls(&self) -> Result<Calls> {
        let counts: Vec<CallCount> = bpf::first_value(&self.map)?;
        let succeeded = |call: CallKind| counts[call as usize].succeeded;
        let made = |call: CallKind| succeeded(call) + counts[call as usize].failed;
        let has = |call: CallKind| self.present.contains(&call);
        let of_maps = self.map_names.iter().zip(&counts[CallKind::COUNT..]);
        let missed = of_maps.filter(|(_, count)| count.failed > 0 && count.succeeded == 0);
        Ok(Calls {
            maps_without_hits: missed.map(|(name, _)| name.clone()).collect(),
            can_look_up: has(CallKind::Lookup) || has(CallKind::RouteLookup),
            can_route: has(CallKind::RouteLookup),
            can_redirect: has(CallKind::Redirect),
            uses_an_xskmap: self.uses_an_xskmap,
            can_edit: self.can_edit,
            tables: self.tables.as_ref().map_or(Ok(None), Tables::state)?,
            runs: made(CallKind::Run),
            lookups: made(CallKind::Lookup) + made(CallKind::RouteLookup),
            found: succeeded(CallKind::Lookup) + succeeded(CallKind::RouteLookup),
            route_lookups: made(CallKind::RouteLookup),
            routes_found: succeeded(CallKind::RouteLookup),
            inserted: succeeded(CallKind::Insertion),
            printed: made(CallKind::Print),
            ..Calls::default()
        })
    }
}
