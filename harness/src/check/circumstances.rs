//! Tests whether a trial in which the two forms differed is one of the cases in which they are known to.

use libbpf_sys as k;

use super::link::SMALL_MTU;
use super::outcome::{Aspect, Outcome, Place};
use super::trial::Trial;
use super::way::{Call, Parting};
use crate::model::Handover;
use crate::packets::{Addresses, ETHERNET_BYTES};

/// `bpf_skb_adjust_room` leaves an Ethernet and an IP header.
const SHORTEST_AT_TC: i32 = 34;
/// The kernel's own, with which that helper refuses to leave less.
const ENOTSUPP: i32 = 524;

pub struct Circumstances<'a> {
    pub trial: &'a Trial,
    pub aspect: Aspect,
    pub parting: &'a Parting<'a>,
    /// Those that the form at XDP made.
    pub calls: &'a [Call<'a>],
    /// At XDP and at tc.
    pub outcomes: [&'a Outcome; 2],
}

impl Circumstances<'_> {
    fn successes(&self) -> impl Iterator<Item = &Call<'_>> {
        self.calls.iter().filter(|call| !call.has_failed())
    }

    /// The frame's, as it came and after each resize at XDP.
    fn lengths(&self) -> Vec<i32> {
        let mut lengths = vec![self.trial.frames[0].len() as i32];
        for growth in self.successes().filter_map(Call::growth) {
            lengths.push(lengths[lengths.len() - 1].saturating_add(growth));
        }
        lengths
    }

    /// A port must have asked tc for the same as its original asked of XDP. An export does, in one call or several.
    pub fn is_past_a_limit(&self, is_export: bool) -> bool {
        match self.parting {
            Parting::NoRoom(refused, instead) => {
                let growth = refused.growth().unwrap_or_default();
                let is_the_same = match instead.helper {
                    k::BPF_FUNC_skb_change_tail => self
                        .lengths()
                        .contains(&instead.argument.saturating_sub(growth)),
                    _ => instead.argument == growth,
                };
                is_export || is_the_same
            }
            Parting::FailedAtTc(_, failure) => {
                let is_the_limit =
                    failure.helper == k::BPF_FUNC_skb_adjust_room && failure.result == -ENOTSUPP;
                let gets_too_short = self.lengths().iter().any(|&length| length < SHORTEST_AT_TC);
                // A tun marks the transport header, and tc won't cut that off.
                let keeps_its_headers = self.trial.handover == Handover::NoEthernet
                    && failure.helper == k::BPF_FUNC_skb_change_tail;
                gets_too_short && (is_export || is_the_limit) || keeps_its_headers
            }
            _ => false,
        }
    }

    pub fn is_too_long_for_a_route(&self) -> bool {
        let Parting::Results(_, at_tc) = self.parting else {
            return false;
        };
        self.trial.handover == Handover::SmallMtu
            && at_tc.helper == k::BPF_FUNC_fib_lookup
            && at_tc.result == k::BPF_FIB_LKUP_RET_FRAG_NEEDED as i32
    }

    pub fn is_sent_over_mtu(&self) -> bool {
        let [at_xdp, at_tc] = self.outcomes.map(|outcome| &outcome.outputs[..]);
        let ([], [sent]) = (at_xdp, at_tc) else {
            return false;
        };
        (self.trial.handover, self.aspect) == (Handover::SmallMtu, Aspect::Fate)
            && sent.place == Place::SecondLink
            && sent.frame.len() > ETHERNET_BYTES + SMALL_MTU as usize
    }

    pub fn is_readdressed(&self) -> bool {
        let came_for_us = self.trial.frames[0].starts_with(&Addresses::PRIVATE.receiver.mac);
        self.aspect == Aspect::Addressee && !came_for_us
    }

    pub fn regrows(&self) -> bool {
        let mut of_head = self
            .successes()
            .filter(|call| call.helper == k::BPF_FUNC_xdp_adjust_head);
        of_head.any(|call| call.argument > 0) && of_head.any(|call| call.argument < 0)
    }

    pub fn has_failed_load(&self) -> bool {
        let mut loads = self
            .calls
            .iter()
            .filter(|call| call.helper == k::BPF_FUNC_xdp_load_bytes);
        loads.any(Call::has_failed)
    }
}
