//! What was seen of an arm's frames, apart from counting them.

use std::fmt;
use std::str::FromStr;

use strum::{Display, EnumString};

use super::{Facts, TapPath, fact};

/// Which of a tap's receive paths the frames took.
#[derive(Debug, Clone, PartialEq)]
pub enum TapPathSeen {
    One(TapPath),
    Both,
    NotObserved { reason: String },
}

const BOTH: &str = "both";
const NOT_OBSERVED: &str = "not observed: ";

impl fmt::Display for TapPathSeen {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::One(path) => path.fmt(out),
            Self::Both => out.write_str(BOTH),
            Self::NotObserved { reason } => write!(out, "{NOT_OBSERVED}{reason}"),
        }
    }
}

impl FromStr for TapPathSeen {
    type Err = strum::ParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.strip_prefix(NOT_OBSERVED) {
            Some(reason) => Ok(Self::NotObserved {
                reason: reason.into(),
            }),
            None if text == BOTH => Ok(Self::Both),
            None => text.parse().map(Self::One),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Display, EnumString)]
pub enum PayloadSeen {
    #[strum(serialize = "intact")]
    Intact,
    #[strum(serialize = "WRONG")]
    Damaged,
}

impl PayloadSeen {
    pub fn is_wrong(self) -> bool {
        self == Self::Damaged
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Display, EnumString)]
pub enum ChecksumSeen {
    #[strum(serialize = "right")]
    Right,
    #[strum(serialize = "left to the device, rightly")]
    Offloaded,
    #[strum(serialize = "WRONG")]
    Wrong,
    #[strum(serialize = "WRONG: left to a device that has no checksum offload")]
    NeverComputed,
}

impl ChecksumSeen {
    pub fn is_wrong(self) -> bool {
        matches!(self, Self::Wrong | Self::NeverComputed)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Display, EnumString)]
pub enum LayoutSeen {
    #[strum(serialize = "linear")]
    Linear,
    #[strum(serialize = "in fragments")]
    Fragments,
    #[strum(serialize = "WRONG: in fragments, from a device that has no scatter-gather")]
    FragmentsWithoutSupport,
}

impl LayoutSeen {
    pub fn is_wrong(self) -> bool {
        self == Self::FragmentsWithoutSupport
    }
}

/// What was wrong with the frames of an arm that has these observations, as in "payload WRONG".
pub fn wrong_parts(observed: &Facts) -> impl Iterator<Item = String> + use<> {
    let checksum = observed.get(fact::CHECKSUM).filter(|seen| seen.is_wrong());
    let layout = observed.get(fact::LAYOUT).filter(|seen| seen.is_wrong());
    let payload = observed.get(fact::PAYLOAD).filter(|seen| seen.is_wrong());
    let all = [
        checksum.map(|seen| format!("checksum {seen}")),
        layout.map(|seen| format!("layout {seen}")),
        payload.map(|seen| format!("payload {seen}")),
    ];
    all.into_iter().flatten()
}
