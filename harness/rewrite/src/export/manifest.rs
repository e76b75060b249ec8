//! Metadata stored in an export, so that `attach` and `check` need only its file.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use object::{Object as _, ObjectSection};
use serde::{Deserialize, Serialize};

use crate::Object;
use crate::elf::{self, TailCall};
use hookbench_record::model::HookDifference;

/// A string table that holds one JSON string. Loaders silently skip that section type.
pub(super) const SECTION: &str = ".hookbench";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub entry: String,
    pub prefers_tcx: bool,
    /// The rows that apply, each with its cause, as in "resizes packets (my.c:12)".
    pub differences: BTreeMap<HookDifference, String>,
    /// Maps whose `pinning` value libbpf doesn't know. The export doesn't pin them.
    pub dropped_pins: Vec<String>,
    /// Prog arrays with a slot that is tail-called but that the source leaves empty.
    pub open_arrays: BTreeSet<String>,
    /// Set if exactly one slot is empty and exactly one stage is in no slot.
    pub only_candidate: Option<TailCall>,
}

impl Manifest {
    /// `None` for an object that `export` didn't write.
    pub fn of(object: &Object) -> Result<Option<Self>> {
        let file = elf::parse(&object.bytes)?;
        let Some(section) = file.section_by_name(SECTION) else {
            return Ok(None);
        };
        let json = section.data()?.split(|&byte| byte == 0).nth(1);
        let name = &object.name;
        serde_json::from_slice(json.unwrap_or_default()).with_context(|| {
            format!("{name} is damaged, or was exported by another release: export it again")
        })
    }

    pub fn has(&self, difference: HookDifference) -> bool {
        self.differences.contains_key(&difference)
    }

    pub(super) fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok([&[0], &serde_json::to_vec(self)?[..], &[0]].concat())
    }
}
