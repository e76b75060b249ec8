//! Tells which assumptions would explain a trial in which the two forms differed.

use libbpf_sys as k;
use strum::VariantArray;

use super::outcome::Aspect;
use super::trial::Trial;
use super::way::{Call, Parting};
use crate::assumption::Assumption;
use crate::handover::Handover;
use hookbench_record::packets::Addresses;

/// `bpf_skb_adjust_room` leaves an Ethernet and an IP header.
const SHORTEST_AT_TC: i32 = 34;
/// The kernel's own, with which that helper refuses to leave less.
const ENOTSUPP: i32 = 524;

/// Those that rule this way of handing over out.
pub fn explaining(handover: Handover) -> Vec<Assumption> {
    let all = Assumption::VARIANTS.iter().copied();
    all.filter(|name| name.rules_out(handover)).collect()
}

pub struct Circumstances<'a> {
    pub trial: &'a Trial,
    pub aspect: Aspect,
    pub parting: &'a Parting<'a>,
    /// Those that the form at XDP made.
    pub calls: &'a [Call<'a>],
    pub is_an_export: bool,
}

impl Circumstances<'_> {
    pub fn explanations(&self) -> Vec<Assumption> {
        let mut names = explaining(self.trial.handover);
        names.extend(self.is_readdressed().then_some(Assumption::OwnAddress));
        names.extend(self.is_past_a_limit().then_some(Assumption::ResizesFit));
        names
    }

    /// The frame's, as it came and after each resize at XDP.
    fn lengths(&self) -> Vec<i32> {
        let mut lengths = vec![self.trial.frames[0].len() as i32];
        let successes = self.calls.iter().filter(|call| !call.has_failed());
        for growth in successes.filter_map(Call::growth) {
            lengths.push(lengths[lengths.len() - 1].saturating_add(growth));
        }
        lengths
    }

    /// A port must have asked tc for the same as its original asked of XDP. An export does, and gets
    /// round tc's own limits.
    fn is_past_a_limit(&self) -> bool {
        match self.parting {
            Parting::NoRoom(refused, instead) => {
                let growth = refused.growth().unwrap_or_default();
                let is_the_same = match instead.helper {
                    k::BPF_FUNC_skb_change_tail => self
                        .lengths()
                        .contains(&instead.argument.saturating_sub(growth)),
                    _ => instead.argument == growth,
                };
                self.is_an_export || is_the_same
            }
            Parting::FailedAtTc(_, failure) => {
                let is_the_limit =
                    failure.helper == k::BPF_FUNC_skb_adjust_room && failure.result == -ENOTSUPP;
                let gets_too_short = self.lengths().iter().any(|&length| length < SHORTEST_AT_TC);
                is_the_limit && gets_too_short && !self.is_an_export
            }
            _ => false,
        }
    }

    fn is_readdressed(&self) -> bool {
        let came_for_us = self.trial.frames[0].starts_with(&Addresses::PRIVATE.receiver.mac);
        self.aspect == Aspect::Addressee && !came_for_us && !self.is_an_export
    }
}
