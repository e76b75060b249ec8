//! What only an existing device has to report: why generic XDP copies on its driver, and how
//! much of its traffic the figures cover.

use super::document::{Block, Table};
use super::linearization::Linearization;
use super::numbers::{self, as_list, number, percent};
use super::{Analysed, NOTABLE};
use crate::model::{Hook, Link, Offloads, Side, Traffic, fact, param};
use crate::packets::{ETHERNET_BYTES, VLAN_TAG_BYTES};
use crate::record::{Case, Counts};

/// Whether generic XDP copied on the receiver, and which of its three reasons the skbs gave it.
pub(super) struct Copying {
    counts: Counts,
}

impl Copying {
    pub fn of(case: &Analysed) -> Option<Self> {
        if case.params().get(param::LINK) != Some(Link::Dev) {
            return None;
        }
        Some(Self {
            counts: case.arm(Hook::Xdpgeneric)?.counts(Side::Receiver)?,
        })
    }

    pub fn is_rare(&self) -> bool {
        self.counts.share(self.counts.copied) <= NOTABLE
    }

    fn reasons(&self) -> Vec<String> {
        let counts = &self.counts;
        let headroom = format!("{} B headroom", number(counts.share(counts.headroom)));
        let mut reasons = Vec::new();
        for (count, reason) in [
            (counts.short_headroom, headroom.as_str()),
            (counts.nonlinear, "non-linear"),
            (counts.cloned, "cloned"),
        ] {
            if counts.share(count) > NOTABLE {
                reasons.push(reason.to_string());
            }
        }
        reasons
    }

    pub fn sentence(&self, case: &Analysed) -> String {
        let driver = case
            .case
            .facts
            .get(fact::DRIVER)
            .unwrap_or("this driver".into());
        let copied = percent(self.counts.share(self.counts.copied));
        if self.is_rare() || self.reasons().is_empty() {
            return format!("On {driver}, generic XDP copied {copied} of the skbs.");
        }
        format!(
            "On {driver}, generic XDP copied {copied} of the skbs ({}).",
            as_list(&self.reasons())
        )
    }
}

/// One line for each case of a sweep.
pub(super) fn copy_table(cases: &[Analysed], names: &[String]) -> Option<Block> {
    let mut costs = cases.iter().filter_map(Linearization::of);
    let cost = if costs.any(Linearization::is_estimate) {
        "estimated cost"
    } else {
        "cost"
    };
    let title = format!(
        "does generic XDP copy? p50 {cost} in {} per skb",
        cases[0].unit
    );
    let mut table = Table::new(title, "case").columns(["copied", "why", "cost", "+/-"]);
    for (case, name) in cases.iter().zip(names) {
        let Some(copying) = Copying::of(case) else {
            continue;
        };
        let mut cells = vec![
            percent(copying.counts.share(copying.counts.copied)),
            copying.reasons().join(", "),
        ];
        cells.extend(numbers::difference_cells(
            Linearization::of(case).and_then(Linearization::headline),
        ));
        table.row(name, cells);
    }
    table.into_block()
}

/// Only where the arms didn't all have the same.
pub(super) fn offloads_by_arm(case: &Analysed) -> Option<Block> {
    let mut groups: Vec<(String, Vec<String>)> = Vec::new();
    for arm in &case.case.arms {
        let offloads = arm.observed.get(fact::OFFLOADS)?;
        match groups.iter_mut().find(|(known, _)| *known == offloads) {
            Some((_, arms)) => arms.push(arm.label.to_string()),
            None => groups.push((offloads, vec![arm.label.to_string()])),
        }
    }
    if groups.len() < 2 {
        return None;
    }
    let each: Vec<String> = groups
        .iter()
        .map(|(offloads, arms)| format!("{} had: {offloads}.", as_list(arms)))
        .collect();
    Some(Block::Paragraph(format!(
        "XDP doesn't run with LRO or hardware GRO, and the loss of them is in its figures. {}",
        each.join(" ")
    )))
}

/// The longest skb, if `--offloads wire` was asked for and something merged frames all the same.
pub(super) fn merged_in_spite_of_wire(case: &Case) -> Option<u64> {
    if case.params.get(param::LINK) != Some(Link::Dev)
        || case.params.get(param::OFFLOADS) != Some(Offloads::Wire)
    {
        return None;
    }
    let longest_frame = case.params.get(param::MTU)? + ETHERNET_BYTES + 2 * VLAN_TAG_BYTES;
    let rounds = case.arms.iter().flat_map(|arm| &arm.rounds);
    let longest = rounds
        .filter_map(|round| Some(round.receiver.as_ref()?.length.max))
        .max()?;
    (longest > longest_frame as u64).then_some(longest)
}

pub(super) fn warnings(case: &Analysed) -> Vec<String> {
    let mut all = Vec::new();
    if let Some(longest) = merged_in_spite_of_wire(case.case) {
        all.push(format!(
            "--offloads wire didn't take effect, so the case doesn't bear that label: skbs of up to {} bytes \
             arrived. The link's other end, or a virtual machine's host, leaves them merged",
            number(longest as f64)
        ));
    }
    // A filter of the user's own leaves packets out on purpose.
    if case
        .params()
        .get(param::TRAFFIC)
        .is_some_and(|traffic: Traffic| traffic.is_ours())
    {
        for summary in &case.arms {
            let counts = summary.all_counts(Side::Receiver);
            let others = counts
                .arrived
                .saturating_sub(counts.seen.saturating_add(counts.lost));
            if others as f64 > NOTABLE * counts.arrived as f64 {
                all.push(format!(
                    "{} timed only {} of the {} skbs that arrived: the others weren't the test flow's",
                    summary.label(), number(counts.seen as f64), number(counts.arrived as f64)
                ));
            }
        }
    }
    all
}
