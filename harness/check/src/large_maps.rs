//! Spares a check the filling and the reading of large live maps after each step.
//!
//! Each form gets one copy for the search and one for the comparison. After each scenario, only the
//! keys that the search saw change are compared, and at the end all are. Since the copies are never
//! reset, that can show only that the forms agree. If they may not, the comparison is done again
//! with fresh maps at every load.

use anyhow::Result;

use crate::executor::{ORIGINAL, OTHER};
use hookbench_net::program::ProgramConfig;
use hookbench_net::program::live::LargeMaps;
use hookbench_net::program::maps::KeysByMap;

/// The search tries fewer than this, each with another value.
const SAMPLE_KEYS: usize = 1000;

pub struct KeptMaps {
    pub of_form: [LargeMaps; 3],
    /// A dump has only these keys of each.
    pub watched: KeysByMap,
}

impl KeptMaps {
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
        (!large.is_empty()).then(|| Self {
            of_form: Default::default(),
            watched: sampled.map(sample).collect(),
        })
    }

    /// New copies, of which no key is watched yet.
    pub fn renewed(&self) -> Self {
        let names = self.of_form[ORIGINAL].names().into_iter();
        Self {
            of_form: Default::default(),
            watched: names.map(|name| (name, Vec::new())).collect(),
        }
    }

    /// Call this once the new copies are filled, and before any packet.
    pub fn watch_changes_in(&mut self, search: &Self) -> Result<()> {
        let changed = search.of_form[ORIGINAL].differing_keys(&self.of_form[ORIGINAL])?;
        self.watched.extend(changed);
        Ok(())
    }

    pub fn forms_agree(&self) -> Result<bool> {
        let differing = self.of_form[ORIGINAL].differing_keys(&self.of_form[OTHER])?;
        Ok(differing.values().all(Vec::is_empty))
    }
}
