//! A sweep's answer, with a row for each case.

use itertools::{Itertools, chain};

use super::spans::SHOWN;
use crate::document::{Block, MARGIN, Priority, Table};
use crate::names::Names;
use crate::numbers::{self, or_missing, percent};
use crate::titles::titled;
use crate::words::{self, figures};
use hookbench_analysis::{CaseFindings, Findings, Recommendation, RivalState};
use hookbench_record::model::{Key, Metric};

pub fn hooks(findings: &Findings) -> Option<Block> {
    let names = Names::of_cases(findings);
    let with_advice = findings.cases.iter().filter(|case| case.advice.is_some());
    // Where skbs aren't merged, a packet is a wire packet.
    let keys = with_advice.map(|case| case.cost);
    let key = keys.find_or_first(|&key| key == Key::CPU_PER_WIRE_PACKET)?;
    // A row whose cost is not the one in the title says so.
    let remark = |case: &CaseFindings| match (case.cost, key) {
        (Key::CPU_PER_PACKET, Key::CPU_PER_WIRE_PACKET) => String::new(),
        (own, _) if own == key => String::new(),
        (own, _) => format!(" ({})", figures::name(own)),
    };
    let title = figures::with_unit(key, findings.unit());
    let mut table = Table::new(
        titled(&format!("{title}, by case"), &findings.cases),
        "case",
    )
    .columns(["hook", "cost"])
    .priority(Priority::Low)
    .columns(["against", "saves", MARGIN, "throughput"]);
    // For a sweep in which no case has advice.
    let mut by_arm =
        Table::new(titled(&title, &findings.cases), "case and arm").with_margins("", ["cost"]);
    for (case, name) in findings.cases.iter().zip(names.all()) {
        for arm in &case.arms {
            let name = format!("{name} {}{}", arm.label, remark(case));
            by_arm.row(name, numbers::cells(arm.get(case.cost)));
        }
        let leader = match case.advice.as_ref().map(|advice| &advice.recommendation) {
            Some(Recommendation::Ranked(ranking)) => &ranking.leader,
            Some(Recommendation::Unopposed(only)) => only,
            _ => continue,
        };
        let arm = case.labelled(leader)?;
        let rival = case.ranking().and_then(|of| case.labelled(&of.rival));
        let state = case
            .ranking()
            .map_or(RivalState::Alike, |of| of.rival_state);
        let is_fair = state != RivalState::Slowed;
        let gain = rival
            .filter(|_| state == RivalState::Alike)
            .and_then(|rival| arm.minus(rival, case.throughput));
        let [gain, _] = numbers::change_cells(gain.filter(|_| case.throughput.more_is_better()));
        let cells = chain!(
            [leader.to_string(), numbers::value(arm.get(case.cost))],
            [or_missing(rival.map(|rival| match state {
                RivalState::GroOff => "XDP, wire".into(),
                _ => rival.label.to_string(),
            }))],
            numbers::difference_cells(case.ranking().filter(|_| is_fair).map(|of| of.saving)),
            [gain]
        );
        table.row(name + &remark(case), cells);
    }
    table.into_block().or_else(|| by_arm.into_block())
}

/// On existing devices the reasons for the copy take the place of its tails.
pub fn copy(findings: &Findings) -> Option<Block> {
    let cases = &findings.cases;
    let mut costs = cases.iter().flat_map(|case| &case.linearization);
    let heading = match costs.any(|cost| cost.is_estimate) {
        true => "estimated cost",
        false => "cost",
    };
    let on_devices = cases.iter().any(|case| case.copying.is_some());
    let stats = if on_devices { &SHOWN[..1] } else { &SHOWN[..] };
    let title = format!("the copy on the receiver, {} per skb", findings.unit());
    let mut table = Table::new(titled(&title, cases), "case")
        .columns(["copied", "why", "CPUs apart"])
        .group("entry p50", ["with"])
        .priority(Priority::Low)
        .group("entry p50", ["without"])
        .priority(Priority::Low)
        .with_margins(heading, stats);
    for (case, name) in cases.iter().zip(Names::of_cases(findings).all()) {
        let (copying, cost) = (case.copying.as_ref(), case.linearization.as_ref());
        let entry = |side: usize| case.labelled(&cost?.arms[side])?.get(Key::ENTRY);
        let cost_at = |&stat| cost?.cost(Key::receiver(Metric::Entry, stat));
        let cells = chain!(
            [copying.map(|copying| percent(copying.share))].map(or_missing),
            [copying.map(|copying| words::copy::reasons(copying).join(", "))].map(or_missing),
            [case.distance, entry(0), entry(1)].map(numbers::value),
            stats
                .iter()
                .map(cost_at)
                .flat_map(numbers::difference_cells)
        );
        if copying.is_some() || cost.is_some() {
            table.row(name, cells);
        }
    }
    table.into_block()
}
