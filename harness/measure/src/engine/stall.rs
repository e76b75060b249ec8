//! Says why the traffic of `run` didn't get through an arm.

use std::collections::HashSet;

use anyhow::anyhow;
use itertools::Itertools;

use super::driver::Trial;
use crate::host::Description;
use crate::plan::{RunWork, Version};
use hookbench_base::error::ArmStalled;
use hookbench_record::Counts;
use hookbench_record::model::Hook;
use hookbench_rewrite::export;

#[derive(Default)]
pub struct Stalls {
    /// The versions that have dropped every packet of an arm at which they saw each whole.
    drop_whole_packets: HashSet<Version>,
}

impl Stalls {
    /// `seen` is what the program saw meanwhile.
    pub fn explain(
        &mut self,
        work: &RunWork,
        parts: &[Description],
        trial: &Trial,
        seen: &Counts,
    ) -> anyhow::Error {
        let (arm, version) = (&trial.arm, trial.version.unwrap_or(Version::Main));
        let traffic = &work.common.traffic;
        if seen.seen == 0 && seen.lost > 0 {
            let mut cause = "something ahead of it takes every packet".to_string();
            if let Some(others) = others_ahead(parts) {
                cause += &format!(" ({others})");
            }
            return ArmStalled {
                cause: format!("is shadowed: {cause}"),
                message: format!("zero samples under {arm}: {cause}"),
            }
            .into();
        }
        let message = format!(
            "zero samples under {arm}: no {traffic} packet that counts has arrived{}",
            suspects(parts)
        );
        if !traffic.is_ours() || *arm == Hook::None.into() {
            return anyhow!(message);
        }
        if !traffic.is_two_way() {
            return ArmStalled {
                cause: format!("got none of the {traffic} traffic"),
                message,
            }
            .into();
        }
        let mut tally = format!("skbs seen {}", seen.seen);
        for (verdict, count) in seen.verdicts() {
            if count > 0 {
                tally += &format!(", {verdict} {count}");
            }
        }
        let mut cause = format!("stalled the {traffic} flow ({tally})");
        // What a program written for tc can read isn't known.
        let may_read_on = || {
            export::survey(work.selection(version)).is_none_or(|survey| survey.reads_past_headers())
        };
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
            work.selection(version).label()
        );
        ArmStalled { cause, message }.into()
    }
}

fn others_ahead(parts: &[Description]) -> Option<String> {
    let others = parts.iter().flat_map(|part| &part.others_ahead).join(", ");
    (!others.is_empty()).then_some(others)
}

/// A sentence to follow one that says that nothing arrived, or nothing if the devices were bare.
pub fn suspects(parts: &[Description]) -> String {
    others_ahead(parts).map_or(String::new(), |others| {
        format!(". What was already on the device may drop, bounce or redirect it all: {others}")
    })
}
