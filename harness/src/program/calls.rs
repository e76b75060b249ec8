//! The counters of a program that counts its calls.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};
use strum::EnumCount;

use crate::bytecode::calls::{Call, Count};
use crate::record::Calls;
use crate::sys::bpf::{self, FIRST_KEY};

type Counts = [Count; Call::COUNT];

pub struct CallCounters {
    pub(super) map: MapHandle,
    /// The kinds of call that the program has.
    pub(super) present: BTreeSet<Call>,
}

impl CallCounters {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            map: bpf::one_entry_map(MapType::Array, size_of::<Counts>())?,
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
        bpf::update(
            &self.map,
            &FIRST_KEY,
            bytemuck::bytes_of(&Counts::default()),
        )
    }

    pub fn calls(&self) -> Result<Calls> {
        let counts = self.read()?;
        let made = |call: Call| counts[call as usize].made;
        let succeeded = |call: Call| made(call).saturating_sub(counts[call as usize].failed);
        let has = |call: Call| self.present.contains(&call);
        Ok(Calls {
            can_look_up: has(Call::Lookup) || has(Call::RouteLookup),
            can_route: has(Call::RouteLookup),
            can_redirect: has(Call::Redirect),
            runs: made(Call::Run),
            lookups: made(Call::Lookup) + made(Call::RouteLookup),
            found: succeeded(Call::Lookup) + succeeded(Call::RouteLookup),
            inserted: succeeded(Call::Insertion),
            printed: made(Call::Print),
        })
    }

    fn read(&self) -> Result<Counts> {
        let bytes = self.map.lookup(&FIRST_KEY, MapFlags::ANY)?;
        Ok(bytemuck::pod_read_unaligned(
            &bytes.context("the call counters are gone")?,
        ))
    }
}
