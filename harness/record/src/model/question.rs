//! What a measurement was made to find out. Its report answers that first.

use serde::{Deserialize, Serialize};

use super::{ArmName, BuiltIn, Hook, Kind, Link, Params, ProgramName};

/// The built-in program that does nothing, and so leaves only the hooks to be measured.
const IDLE_PROGRAM: ProgramName = ProgramName::BuiltIn(BuiltIn::Pass);

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    #[default]
    WhichHook,
    CostOfCopy,
    /// Between two versions of a program, or between kernels.
    DidItChange,
    /// Of `tx`.
    WhichMode,
}

impl Question {
    pub fn asked_by(kind: Kind, arms: &[ArmName], cases: &[Params]) -> Self {
        let compares = |case: &Params| case.kernel != cases[0].kernel || case.baseline.is_some();
        if cases.iter().any(compares) {
            return Self::DidItChange;
        }
        if kind == Kind::Tx {
            return Self::WhichMode;
        }
        let has = |hook: Hook| arms.contains(&ArmName::of(hook));
        let is_idle = |case: &Params| matches!(case.program, None | Some(IDLE_PROGRAM));
        let is_on_device = |case: &Params| case.link == Some(Link::Dev);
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
    pub fn offers_a_choice(arms: &[ArmName]) -> bool {
        let measure_the_copy = [Hook::None, Hook::Xdpgeneric, Hook::XdpgenericNolinear];
        let measures_it = |label: &ArmName| {
            let hook = label.arm.hook();
            hook.is_some_and(|hook| measure_the_copy.contains(&hook))
        };
        !arms.iter().all(measures_it)
    }
}
