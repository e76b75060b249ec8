//! What an export says of itself, so that `attach` and `check` need only its file.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use object::{Object as _, ObjectSection};
use serde::{Deserialize, Serialize};

use crate::Object;
use crate::elf::{self, TailCall};
use hookbench_record::model::HookDifference;

/// A string table with one string, in JSON. Loaders pass over that type of section in silence.
pub(super) const SECTION: &str = ".hookbench";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub entry: String,
    pub prefers_tcx: bool,
    /// The rows that apply, each with its cause, as in "resizes packets (my.c:12)".
    pub differences: BTreeMap<HookDifference, String>,
    /// The maps that the source pins in a way that libbpf doesn't know. The export's BTF pins none of them.
    pub dropped_pins: Vec<String>,
    /// The program arrays with a slot that is tail-called, and that the source doesn't fill.
    pub open_arrays: BTreeSet<String>,
    /// Where one slot is open, and one stage is left.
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
        serde_json::from_slice(json.unwrap_or_default())
            .map(Some)
            .with_context(|| {
                format!(
                    "{} is damaged, or was exported by another release: export it again",
                    object.name
                )
            })
    }

    pub fn has(&self, difference: HookDifference) -> bool {
        self.differences.contains_key(&difference)
    }

    pub(super) fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok([&[0], &serde_json::to_vec(self)?[..], &[0]].concat())
    }
}
