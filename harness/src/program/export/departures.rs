//! Where an export is known to depart from its original. `export` prints these as caveats, and
//! `check` holds none of them against it.

use super::Export;
use crate::bytecode::usage::Act;
use crate::model::Caveat;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Departure {
    /// With `--force`, it sees less of a packet than it can read.
    CutShort,
    /// Removed bytes don't come back.
    Regrown,
    Tag,
    MergedRecords,
    MergedReads,
    Mtu,
    /// A redirected frame isn't held to its target's MTU.
    OverMtu,
    Readdressed,
    TailLimits,
    HeadLimits,
    NoEthernet,
    LoadBytes,
}

impl Export {
    pub fn has(&self, departure: Departure) -> bool {
        let may = |act| self.survey.may(act);
        let has_caveat = |caveat: Caveat| self.caveats.contains(<&str>::from(caveat));
        let keeps_gro = self.survey.broken_by_merging().is_none();
        let moves_head = may(Act::GrowsHead) || may(Act::ShrinksHead);
        match departure {
            Departure::CutShort => self.is_cut_short,
            Departure::Regrown => may(Act::GrowsHead) && may(Act::ShrinksHead),
            Departure::Tag => {
                may(Act::Reads) || may(Act::TakesLength) || self.survey.changes_packets()
            }
            Departure::MergedRecords => keeps_gro && may(Act::Records),
            Departure::MergedReads => keeps_gro && may(Act::ReadsWhatVaries),
            Departure::Mtu => has_caveat(Caveat::Mtu),
            Departure::OverMtu => may(Act::Redirects),
            Departure::Readdressed => {
                may(Act::Passes) && (may(Act::WritesDestination) || may(Act::ShrinksHead))
            }
            Departure::TailLimits => may(Act::MovesTail),
            Departure::HeadLimits => moves_head,
            Departure::NoEthernet => {
                moves_head
                    || may(Act::Redirects)
                    || may(Act::WritesEtherType)
                    || may(Act::WritesDestination)
            }
            Departure::LoadBytes => has_caveat(Caveat::LoadBytes),
        }
    }
}
