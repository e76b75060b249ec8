//! What a case compares, and how a result names each of those things.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Family, Hook, Mode};

/// The most arms that one case may have.
pub const MAX_ARMS: usize = 32;

/// The name of the arm that `tx --traffic-cmd` adds.
const COMMAND: &str = "command";
const BASELINE: &str = "@baseline";

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Arm {
    /// An arm of `run`.
    Hook(Hook),
    /// An arm of `tx`.
    Mode(Mode),
    /// The user's own sender, in `tx`.
    Command,
    /// A name in a result file that this release doesn't know.
    Unknown(String),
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

    fn from_name(name: &str) -> Self {
        if let Ok(hook) = name.parse() {
            Self::Hook(hook)
        } else if let Ok(mode) = name.parse() {
            Self::Mode(mode)
        } else if name == COMMAND {
            Self::Command
        } else {
            Self::Unknown(name.into())
        }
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
            Self::Unknown(name) => out.write_str(name),
        }
    }
}

/// One arm of one case. An arm that is named again is a null control, written `NAME#2`.
/// One that runs the older version of the program is written `NAME@baseline`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Label {
    pub arm: Arm,
    /// 1 the first time that the case has this arm, 2 the second time, and so on.
    occurrence: usize,
    is_baseline: bool,
}

impl Label {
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

impl fmt::Display for Label {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&with_occurrence(&self.arm, self.occurrence))?;
        out.write_str(if self.is_baseline { BASELINE } else { "" })
    }
}

impl From<String> for Label {
    fn from(text: String) -> Self {
        if let Some(name) = text.strip_suffix(BASELINE)
            && !name.ends_with(BASELINE)
        {
            return Self::from(name.to_string()).for_baseline();
        }
        if let Some((name, number)) = text.rsplit_once('#')
            && let Ok(occurrence) = number.parse()
            && with_occurrence(name, occurrence) == text
        {
            return Self {
                arm: Arm::from_name(name),
                occurrence,
                is_baseline: false,
            };
        }
        Self::of(Arm::from_name(&text))
    }
}

impl From<Label> for String {
    fn from(label: Label) -> Self {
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
        for label in Label::all([once.clone(), once].concat()) {
            assert_eq!(Label::from(label.to_string()), label);
        }
    }

    #[test]
    fn any_text_is_written_as_it_was_read() {
        for text in [
            "",
            "#",
            "tcx#1",
            "tcx#0",
            "tcx#02",
            "tcx#+2",
            "tcx#2#3",
            "xdp-new#2",
            "tcx@baseline",
            "tcx@baseline@baseline",
            "tcx@baseline#2",
        ] {
            assert_eq!(Label::from(text.to_string()).to_string(), text);
        }
    }

    #[test]
    fn a_name_that_only_looks_like_a_hook_has_no_family() {
        assert_eq!(Label::from("xdpish".to_string()).arm.family(), None);
        assert_eq!(
            Label::from("xdpdrv#2".to_string()).arm.family(),
            Some(Family::Xdp)
        );
    }
}
