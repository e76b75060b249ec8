//! What a case compares, and how a result names each of those things.

use std::fmt;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Family, Hook, Mode};

/// The most arms that one case may have.
pub const MAX_ARMS: usize = 32;

/// The name of the arm that `tx --traffic-cmd` adds.
const COMMAND: &str = "command";
const BASELINE: &str = "@baseline";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Arm {
    /// An arm of `run`.
    Hook(Hook),
    /// An arm of `tx`.
    Mode(Mode),
    /// The user's own sender, in `tx`.
    Command,
}

impl Arm {
    pub fn hook(&self) -> Option<Hook> {
        match self {
            Self::Hook(hook) => Some(*hook),
            _ => None,
        }
    }

    pub fn family(&self) -> Option<Family> {
        self.hook()?.family()
    }

    fn from_name(name: &str) -> Option<Self> {
        let hook = name.parse().map(Self::Hook).ok();
        let mode = name.parse().map(Self::Mode).ok();
        hook.or(mode).or((name == COMMAND).then_some(Self::Command))
    }
}

impl From<Hook> for Arm {
    fn from(hook: Hook) -> Self {
        Self::Hook(hook)
    }
}

impl From<Mode> for Arm {
    fn from(mode: Mode) -> Self {
        Self::Mode(mode)
    }
}

impl fmt::Display for Arm {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Hook(hook) => hook.fmt(out),
            Self::Mode(mode) => mode.fmt(out),
            Self::Command => out.write_str(COMMAND),
        }
    }
}

/// One arm of one case. An arm that is named again is a null control, written `NAME#2`.
/// One that runs the older version of the program is written `NAME@baseline`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ArmName {
    pub arm: Arm,
    /// 1 the first time that the case has this arm, 2 the second time, and so on.
    occurrence: usize,
    is_baseline: bool,
}

impl ArmName {
    /// A label for each of `arms`, in order.
    pub fn all(arms: impl IntoIterator<Item = Arm>) -> Vec<Self> {
        let mut labels: Vec<Self> = Vec::new();
        for arm in arms {
            let earlier = labels.iter().filter(|label| label.arm == arm).count();
            labels.push(Self {
                arm,
                occurrence: earlier + 1,
                is_baseline: false,
            });
        }
        labels
    }

    /// The label of an arm's first occurrence.
    pub fn of(arm: impl Into<Arm>) -> Self {
        Self {
            arm: arm.into(),
            occurrence: 1,
            is_baseline: false,
        }
    }

    pub fn for_baseline(&self) -> Self {
        Self {
            is_baseline: true,
            ..self.clone()
        }
    }

    pub fn is_baseline(&self) -> bool {
        self.is_baseline
    }

    pub fn is_null_control(&self) -> bool {
        self.occurrence > 1
    }
}

impl fmt::Display for ArmName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&with_occurrence(&self.arm, self.occurrence))?;
        out.write_str(if self.is_baseline { BASELINE } else { "" })
    }
}

impl TryFrom<String> for ArmName {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let unknown = || format!("no arm is called {text}");
        let name = text.trim_end_matches(BASELINE);
        let (name, occurrence) = name.split_once('#').unwrap_or((name, "1"));
        let label = Self {
            arm: Arm::from_name(name).with_context(unknown)?,
            occurrence: occurrence.parse().with_context(unknown)?,
            is_baseline: text.ends_with(BASELINE),
        };
        ensure!(label.to_string() == text, unknown());
        Ok(label)
    }
}

impl From<ArmName> for String {
    fn from(label: ArmName) -> Self {
        label.to_string()
    }
}

fn with_occurrence(name: impl fmt::Display, occurrence: usize) -> String {
    if occurrence > 1 {
        format!("{name}#{occurrence}")
    } else {
        name.to_string()
    }
}

/// Tells equal names apart, as labels do.
pub fn numbered(names: &[String]) -> Vec<String> {
    let mut distinct = Vec::new();
    for (index, name) in names.iter().enumerate() {
        let earlier = names[..index].iter().filter(|other| *other == name).count();
        distinct.push(with_occurrence(name, earlier + 1));
    }
    distinct
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn every_label_reads_back_as_itself() {
        let hooks = Hook::VARIANTS.iter().map(|&hook| Arm::from(hook));
        let modes = Mode::VARIANTS.iter().map(|&mode| Arm::from(mode));
        let once: Vec<Arm> = hooks.chain(modes).chain([Arm::Command]).collect();
        for label in ArmName::all([once.clone(), once].concat()) {
            for label in [label.for_baseline(), label] {
                assert_eq!(ArmName::try_from(label.to_string()).unwrap(), label);
            }
        }
    }

    #[test]
    fn any_other_text_is_refused() {
        for text in [
            "",
            "#",
            "tcx#1",
            "tcx#0",
            "tcx#02",
            "tcx#+2",
            "tcx#2#3",
            "xdpish",
            "tcx@baseline@baseline",
            "tcx@baseline#2",
        ] {
            assert!(ArmName::try_from(text.to_string()).is_err(), "{text}");
        }
    }
}
