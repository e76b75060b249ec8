//! What was read back from the kernel or seen on the wire for one arm, apart from counts.

use serde::{Deserialize, Serialize};
use strum::Display;

use super::TapPath;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Observed {
    /// How the kernel says that the program is attached.
    pub attached: Option<String>,
    /// Those of an existing device, while the arm was attached.
    pub offloads: Option<String>,
    /// Why the audit failed.
    pub not_audited: Option<String>,
    pub tap_path: Option<TapPathSeen>,
    pub payload: Option<PayloadSeen>,
    pub checksum: Option<ChecksumSeen>,
    pub layout: Option<LayoutSeen>,
    /// The names of the joined runs that sent a wrong frame, unless all did.
    pub wrong_in: Option<String>,
}

impl Observed {
    /// What was wrong with the arm's frames, as in "payload WRONG".
    pub fn wrong_parts(&self) -> Vec<String> {
        let checksum = self.checksum.filter(|&seen| seen >= ChecksumSeen::Wrong);
        let layout = self.layout.filter(|&seen| seen > LayoutSeen::Linear);
        let payload = self.payload.filter(|&seen| seen > PayloadSeen::Intact);
        let all = [
            checksum.map(|seen| format!("checksum {seen}")),
            layout.map(|seen| format!("layout {seen}")),
            payload.map(|seen| format!("payload {seen}")),
        ];
        all.into_iter().flatten().collect()
    }
}

/// Which of a tap's receive paths the frames took.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
pub enum TapPathSeen {
    #[strum(transparent)]
    One(TapPath),
    #[strum(to_string = "both")]
    Both,
    #[strum(to_string = "not observed: {reason}")]
    NotObserved { reason: String },
}

/// Declares an observation whose values run from best to worst, so that joined runs keep the maximum.
macro_rules! ordered_by_severity {
    ($($observation:item)*) => {$(
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
        #[serde(rename_all = "snake_case")]
        $observation
    )*};
}

ordered_by_severity! {
    pub enum PayloadSeen {
        #[strum(to_string = "intact")]
        Intact,
        #[strum(to_string = "WRONG")]
        Damaged,
    }

    pub enum ChecksumSeen {
        #[strum(to_string = "left to the device, rightly")]
        Offloaded,
        #[strum(to_string = "right")]
        Right,
        #[strum(to_string = "WRONG")]
        Wrong,
        #[strum(to_string = "WRONG: left to a device that has no checksum offload")]
        NeverComputed,
    }

    pub enum LayoutSeen {
        #[strum(to_string = "in fragments")]
        Fragments,
        #[strum(to_string = "linear")]
        Linear,
        #[strum(to_string = "WRONG: in fragments, from a device that has no scatter-gather")]
        FragmentsWithoutSupport,
    }
}
