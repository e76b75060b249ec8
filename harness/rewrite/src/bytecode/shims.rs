//! Shims: functions written in BPF C whose bytecode is spliced into an export.

use std::collections::BTreeMap;

use super::Function;

/// The placeholder descriptors by which shims refer to the map and the constants of `export.h`.
pub const SCRATCH_MAP: i32 = -1;
pub const DEVICE_CONSTANTS: i32 = -2;
pub const GSO_CONSTANT: i32 = -3;

/// By function name. `export::shims` loads them.
pub type Shims = BTreeMap<String, Function>;
