//! Whether generic XDP copies on an existing device's driver, and why.

use super::measured::Measured;
use super::shares::NOTABLE;
use hookbench_record::model::{Hook, Link, Side};

#[derive(Debug)]
pub struct Copying {
    /// Of the receiver's skbs.
    pub share: f64,
    pub is_the_rule: bool,
    pub reasons: Vec<CopyReason>,
}

#[derive(Debug, Clone, Copy)]
pub enum CopyReason {
    /// With the mean bytes in front of a frame.
    Headroom(f64),
    NonLinear,
    Cloned,
}

impl Copying {
    pub(super) fn of(case: &Measured) -> Option<Self> {
        if case.params.link != Some(Link::Dev) {
            return None;
        }
        let counts = case.arm(Hook::Xdpgeneric)?.counts(Side::Receiver)?;
        let is_common = |count| counts.share(count) > NOTABLE;
        let headroom = CopyReason::Headroom(counts.share(counts.headroom));
        let mut reasons = Vec::new();
        for (count, reason) in [
            (counts.short_headroom, headroom),
            (counts.nonlinear, CopyReason::NonLinear),
            (counts.cloned, CopyReason::Cloned),
        ] {
            if is_common(counts.copied) && is_common(count) {
                reasons.push(reason);
            }
        }
        Some(Self {
            share: counts.share(counts.copied),
            is_the_rule: is_common(counts.copied),
            reasons,
        })
    }
}
