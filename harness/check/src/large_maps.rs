//! Spares a check the filling and the reading of large live maps after each step.
//!
//! Each form gets one copy for the search and one for the comparison. A program can change only an
//! entry whose key it has passed to a helper, so after each scenario only the keys in the traces are
//! compared, unless those may be incomplete. Since the copies are never reset, that can show only that
//! the forms agree. If they may not, the comparison is done again with fresh maps at every load.

use anyhow::Result;

use crate::executor::{ORIGINAL, OTHER};
use crate::program::ProgramUnderTest;
use hookbench_net::program::ProgramConfig;
use hookbench_net::program::live::LargeMaps;
use hookbench_net::program::maps::KeysByMap;
use hookbench_rewrite::bytecode::trace::{ENTRIES, INNER_MAP, TraceEntry, TraceSite};

/// The search tries fewer than this, each with another value.
const SAMPLE_KEYS: usize = 1000;

pub struct KeptMaps {
    pub of_form: [LargeMaps; 3],
    /// A dump has only these keys of each.
    pub watched: KeysByMap,
    /// Whether some other entry may have changed since the maps were last compared whole.
    pub has_unwatched_keys: bool,
}

impl KeptMaps {
    fn watching(watched: KeysByMap) -> Self {
        Self {
            of_form: Default::default(),
            watched,
            has_unwatched_keys: false,
        }
    }

    /// `None` if no map is large.
    pub fn for_search(config: &ProgramConfig) -> Option<Self> {
        let live = config.live.as_ref()?;
        let large = live.large_maps();
        // The search should try the user's own keys too.
        let sampled = large.iter().filter(|name| !config.fills(name));
        let sample = |name: &&str| {
            (
                name.to_string(),
                live.keys_of_distinct_values(name, SAMPLE_KEYS),
            )
        };
        (!large.is_empty()).then(|| Self::watching(sampled.map(sample).collect()))
    }

    /// New copies, of which no key is watched yet.
    pub fn renewed(self) -> Self {
        let names = self.of_form[ORIGINAL].names().into_iter();
        Self::watching(names.map(|name| (name, Default::default())).collect())
    }

    /// `trace` must have the operands.
    pub fn watch_keys_in(&mut self, program: &ProgramUnderTest, trace: &[TraceEntry]) {
        self.has_unwatched_keys |= trace.len() >= ENTRIES;
        for entry in trace {
            match *program.trace.site(entry) {
                TraceSite::UnknownKey | TraceSite::Lookup { map: INNER_MAP, .. } => {
                    self.has_unwatched_keys = true
                }
                TraceSite::Lookup { map, key_bytes } | TraceSite::Update { map, key_bytes } => {
                    let mut maps = program.instance.linked.maps.iter();
                    if let Some(map) = maps.find(|one| one.fd == map)
                        && let Some(keys) = self.watched.get_mut(&map.name)
                    {
                        if key_bytes == map.def.key.bytes {
                            keys.insert(bytemuck::bytes_of(&entry.values)[..key_bytes].into());
                        } else {
                            self.has_unwatched_keys = true;
                        }
                    }
                }
                _ => {}
            }
        }
    }

    /// Whether the two forms' maps are the same in the entries that a dump leaves out.
    pub fn are_otherwise_alike(&mut self) -> Result<bool> {
        match std::mem::take(&mut self.has_unwatched_keys) {
            true => self.of_form[ORIGINAL].has_same_entries(&self.of_form[OTHER]),
            false => Ok(true),
        }
    }
}
