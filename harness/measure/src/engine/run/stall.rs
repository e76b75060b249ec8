//! Says why the traffic of `run` didn't get through an arm.

use anyhow::{Result, anyhow};
use itertools::Itertools;

use super::RunDriver;
use crate::engine::driver::ArmConfig;
use hookbench_base::error::ArmStalled;
use hookbench_net::program::export;
use hookbench_record::Counts;
use hookbench_record::model::{Hook, PassKind};

impl RunDriver<'_> {
    pub(super) fn is_rejected(&self, config: &ArmConfig) -> Result<bool> {
        Ok(self
            .rejected_audits
            .contains(&config.attachment(PassKind::Audit)?))
    }

    /// Such a flow still trickles, in retransmissions and resets, so its windows aren't all empty.
    pub(super) fn ensure_not_rejected(&self, config: &ArmConfig) -> Result<()> {
        if !self.is_rejected(config)? {
            return Ok(());
        }
        let (arm, traffic) = (&config.arm, &self.work.common.traffic);
        let why = "every packet that it passed found no socket, or had a wrong checksum";
        let message = format!(
            "{} stalls the {traffic} flow under {arm}: {why}. A program that readdresses packets needs \
             one-way traffic: try --traffic xsk",
            self.work.selection(config.version).label()
        );
        let cause = format!("stalled the {traffic} flow: {why}");
        Err(ArmStalled { cause, message }.into())
    }

    /// `seen` is what the program saw during the stall.
    pub(super) fn explain_stall(&mut self, config: &ArmConfig, seen: &Counts) -> anyhow::Error {
        let (arm, version) = (&config.arm, config.version);
        let (traffic, program) = (&self.work.common.traffic, self.work.selection(version));
        if seen.seen == 0 && seen.lost > 0 {
            let mut cause = "something ahead of it takes every packet".to_string();
            if let Some(others) = self.programs_ahead() {
                cause += &format!(" ({others})");
            }
            let message = format!("zero samples under {arm}: {cause}");
            let cause = format!("is shadowed: {cause}");
            return ArmStalled { cause, message }.into();
        }
        let message = format!(
            "zero samples under {arm}: no {traffic} packet that counts has arrived{}",
            self.suspects()
        );
        if !traffic.is_ours() || *arm == Hook::None.into() {
            return anyhow!(message);
        }
        if !traffic.is_two_way() {
            let cause = format!("got none of the {traffic} traffic");
            return ArmStalled { cause, message }.into();
        }
        let mut tally = format!("skbs seen {}", seen.seen);
        for (verdict, count) in seen.verdicts() {
            if count > 0 {
                tally += &format!(", {verdict} {count}");
            }
        }
        let mut cause = format!("stalled the {traffic} flow ({tally})");
        // What a program written for tc can read isn't known.
        let may_read_on =
            || export::by_default(program).is_none_or(|of| of.survey.reads_past_headers());
        if seen.seen > 0 && seen.drop + seen.aborted == seen.seen {
            cause += ". The program dropped everything";
            if seen.partly_visible == 0 {
                self.drop_whole_packets.insert(version);
            }
        }
        if seen.partly_visible > 0 && !self.drop_whole_packets.contains(&version) && may_read_on() {
            cause += ". Likely cause: non-linear data, which a program can't read directly without a pull";
        }
        let message = format!(
            "{} stalls the {traffic} flow under {arm} ({tally}). A program that drops, readdresses, bounces or \
             redirects packets needs one-way traffic: try --traffic udp-stream or xsk",
            program.label()
        );
        ArmStalled { cause, message }.into()
    }

    fn programs_ahead(&self) -> Option<String> {
        let mut others = self.parts.iter().flat_map(|part| &part.others_ahead);
        Some(others.join(", ")).filter(|list| !list.is_empty())
    }

    /// A sentence to follow one that says that nothing arrived. Empty if nothing else was on the devices.
    pub(super) fn suspects(&self) -> String {
        self.programs_ahead().map_or(String::new(), |others| {
            format!(
                ". What was already on the device may drop, bounce or redirect it all: {others}"
            )
        })
    }
}
