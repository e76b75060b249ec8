//! The counters of a program that counts its calls.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use itertools::Itertools;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};
use strum::EnumCount;

use super::linked::Map;
use crate::sys::bpf::{self, FIRST_KEY};
use hookbench_record::Calls;
use hookbench_rewrite::bytecode::calls::{Call, Count};

pub struct CallCounters {
    pub(super) map: MapHandle,
    /// The kinds of call that the program has.
    pub(super) present: BTreeSet<Call>,
    /// In the order of their counters.
    map_names: Vec<String>,
}

impl CallCounters {
    pub(super) fn new(maps: &[Map]) -> Result<Self> {
        let by_fd = maps.iter().sorted_by_key(|map| map.fd);
        Ok(Self {
            map: bpf::one_entry_map(
                MapType::Array,
                (Call::COUNT + maps.len()) * size_of::<Count>(),
            )?,
            map_names: by_fd.map(|map| map.name.clone()).collect(),
            present: BTreeSet::new(),
        })
    }

    pub fn has_events(&self) -> bool {
        self.present.contains(&Call::Event)
    }

    pub fn lost_events(&self) -> Result<u64> {
        Ok(self.read()?[Call::Event as usize].failed)
    }

    pub fn clear(&self) -> Result<()> {
        bpf::clear(&self.map)
    }

    pub fn calls(&self) -> Result<Calls> {
        let counts = self.read()?;
        let succeeded = |call: Call| counts[call as usize].succeeded;
        let made = |call: Call| succeeded(call) + counts[call as usize].failed;
        let has = |call: Call| self.present.contains(&call);
        let of_maps = self.map_names.iter().zip(&counts[Call::COUNT..]);
        let barren = of_maps.filter(|(_, count)| count.failed > 0 && count.succeeded == 0);
        Ok(Calls {
            maps_without_hits: barren.map(|(name, _)| name.clone()).collect(),
            can_look_up: has(Call::Lookup) || has(Call::RouteLookup),
            can_route: has(Call::RouteLookup),
            can_redirect: has(Call::Redirect),
            runs: made(Call::Run),
            lookups: made(Call::Lookup) + made(Call::RouteLookup),
            found: succeeded(Call::Lookup) + succeeded(Call::RouteLookup),
            route_lookups: made(Call::RouteLookup),
            routes_found: succeeded(Call::RouteLookup),
            inserted: succeeded(Call::Insertion),
            printed: made(Call::Print),
        })
    }

    fn read(&self) -> Result<Vec<Count>> {
        let bytes = self.map.lookup(&FIRST_KEY, MapFlags::ANY)?;
        Ok(bytemuck::pod_collect_to_vec(
            &bytes.context("the call counters are gone")?,
        ))
    }
}
