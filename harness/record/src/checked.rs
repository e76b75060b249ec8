//! What a quick `check` found, which advice to move a user's program rests on.

use serde::{Deserialize, Serialize};

use super::Coverage;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Checked {
    Alike {
        packets: u64,
        coverage: Option<Coverage>,
        needs_gro_off: bool,
        /// Where they differ, each as in "with a VLAN tag in the frame".
        exceptions: Vec<String>,
        /// A helper that had another result at the other hook, with its line.
        helper: Option<String>,
    },
    /// They differ whatever the conditions.
    Unlike {
        how: String,
    },
    Failed {
        reason: String,
    },
}
