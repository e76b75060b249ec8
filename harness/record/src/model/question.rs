//! What a measurement was made to find out. Its report answers that first.

use serde::{Deserialize, Serialize};

use super::{BuiltIn, Facts, Hook, Kind, Label, Link, ProgramName, param};

/// The built-in program that does nothing, and so leaves only the hooks to be measured.
const IDLE_PROGRAM: ProgramName = ProgramName::BuiltIn(BuiltIn::Pass);

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    WhichHook,
    CostOfCopy,
    /// Between two versions of a program, or between kernels.
    DidItChange,
    /// Of `tx`.
    WhichMode,
}

impl Question {
    /// `cases` holds each case's settings.
    pub fn asked_by(kind: Kind, arms: &[Label], cases: &[Facts]) -> Self {
        let differ_in_kernel =
            |case: &Facts| case.get(param::KERNEL) != cases[0].get(param::KERNEL);
        let has_baseline = |case: &Facts| case.has(param::BASELINE);
        if cases.iter().any(differ_in_kernel) || cases.iter().any(has_baseline) {
            return Self::DidItChange;
        }
        if kind == Kind::Tx {
            return Self::WhichMode;
        }
        let has = |hook: Hook| arms.contains(&Label::of(hook));
        let is_idle = |case: &Facts| {
            case.get(param::PROGRAM)
                .is_none_or(|program| program == IDLE_PROGRAM)
        };
        let is_on_device = |case: &Facts| case.get(param::LINK) == Some(Link::Dev);
        // The copy's cost doesn't depend on the program, so whoever brings one wants a hook for it.
        let is_about_the_copy = if Self::offers_a_choice(arms) {
            has(Hook::XdpgenericNolinear) && cases.iter().all(is_idle)
        } else {
            has(Hook::XdpgenericNolinear) || cases.iter().all(is_on_device)
        };
        if has(Hook::Xdpgeneric) && is_about_the_copy {
            Self::CostOfCopy
        } else {
            Self::WhichHook
        }
    }

    /// Whether any of the arms is there for something else than measuring the copy.
    pub fn offers_a_choice(arms: &[Label]) -> bool {
        let measure_the_copy = [Hook::None, Hook::Xdpgeneric, Hook::XdpgenericNolinear];
        let measures_it = |label: &Label| {
            let hook = label.arm.hook();
            hook.is_some_and(|hook| measure_the_copy.contains(&hook))
        };
        !arms.iter().all(measures_it)
    }
}
