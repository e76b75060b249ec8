//! A sweep's answer, with a row for each case.

use itertools::Itertools;

use super::spans::SHOWN;
use crate::analysis::{Case, Choice, Findings};
use crate::layout::document::{Block, Need, Table};
use crate::layout::names::{Names, titled};
use crate::layout::numbers::{self, MISSING, or_missing, percent};
use crate::layout::words::{self, figures};
use hookbench_record::model::{Key, Metric};

pub fn hooks(findings: &Findings) -> Option<Block> {
    let names = Names::of_cases(findings);
    let has_advice = |case: &&Case| case.advice.is_some();
    let keys = findings
        .cases
        .iter()
        .filter(has_advice)
        .map(|case| case.measures.cost)
        .collect_vec();
    // Where skbs aren't merged, a packet is a wire packet.
    let key = *keys
        .iter()
        .find(|&&key| key == Key::CPU_PER_WIRE_PACKET)
        .or(keys.first())?;
    let title = format!("{}, by case", figures::with_unit(key, findings.unit()));
    let mut table = Table::new(titled(title, &findings.cases), "case")
        .columns(["hook", "cost"])
        .needed(Need::Least)
        .columns(["against", "saves", "+/-", "throughput"]);
    for (index, case) in findings.cases.iter().enumerate() {
        let (leader, contest) = match case.advice.as_ref().map(|advice| &advice.choice) {
            Some(Choice::Contest(contest)) => (&contest.leader, Some(contest)),
            Some(Choice::Unopposed(only)) => (only, None),
            _ => continue,
        };
        let arm = case.labelled(leader)?;
        let rival = contest.and_then(|contest| case.labelled(&contest.rival));
        let gain = rival.and_then(|rival| arm.minus(rival, case.measures.throughput));
        let [gain, _] =
            numbers::change_cells(gain.filter(|_| case.measures.throughput.more_is_better()));
        let mut cells = vec![
            leader.to_string(),
            numbers::value(arm.get(case.measures.cost)),
            or_missing(rival.map(|rival| rival.label.to_string())),
        ];
        cells.extend(numbers::difference_cells(
            contest.map(|contest| contest.saving),
        ));
        cells.push(gain);
        table.row(names.name(index) + &other_measure(case, key), cells);
    }
    table.into_block().or_else(|| arms(findings, key))
}

/// For the name of a row whose cost is not the one in the table's title.
fn other_measure(case: &Case, title: Key) -> String {
    match (case.measures.cost, title) {
        (Key::CPU_PER_PACKET, Key::CPU_PER_WIRE_PACKET) => String::new(),
        (own, _) if own == title => String::new(),
        (own, _) => format!(" ({})", figures::name(own)),
    }
}

/// Each arm's figure, for a sweep in which no case has advice.
fn arms(findings: &Findings, key: Key) -> Option<Block> {
    let names = Names::of_cases(findings);
    let title = titled(figures::with_unit(key, findings.unit()), &findings.cases);
    let mut table = Table::new(title, "case and arm").columns(["cost", "+/-"]);
    for (index, case) in findings.cases.iter().enumerate() {
        for arm in &case.arms {
            let name = format!(
                "{} {}{}",
                names.name(index),
                arm.label,
                other_measure(case, key)
            );
            table.row(name, numbers::cells(arm.get(case.measures.cost)));
        }
    }
    table.into_block()
}

/// On existing devices the reasons for the copy take the place of its tails.
pub fn copy(findings: &Findings) -> Option<Block> {
    let names = Names::of_cases(findings);
    let cases = &findings.cases;
    let costs = || cases.iter().filter_map(|case| case.linearization.as_ref());
    let what = if costs().any(|cost| cost.is_estimate) {
        "estimated cost"
    } else {
        "cost"
    };
    let on_devices = cases.iter().any(|case| case.copying.is_some());
    let stats = if on_devices { &SHOWN[..1] } else { &SHOWN[..] };
    let title = format!("the copy on the receiver, {} per skb", findings.unit());
    let mut table = Table::new(titled(title, cases), "case")
        .columns(["copied", "why", "CPUs apart"])
        .grouped_columns("entry p50", ["with"])
        .needed(Need::Least)
        .grouped_columns("entry p50", ["without"])
        .needed(Need::Least);
    for stat in stats {
        table = table.grouped_columns(what, [&stat.to_string(), "+/-"]);
    }
    for (index, case) in cases.iter().enumerate() {
        let (copying, cost) = (case.copying.as_ref(), case.linearization.as_ref());
        if copying.is_none() && cost.is_none() {
            continue;
        }
        let mut cells = vec![
            or_missing(copying.map(|copying| percent(copying.share))),
            copying.map_or(MISSING.into(), |copying| {
                words::copy::reasons(copying).join(", ")
            }),
            numbers::value(case.distance),
        ];
        for side in 0..2 {
            let arm = cost.and_then(|cost| case.labelled(&cost.arms[side]));
            cells.push(numbers::value(arm.and_then(|arm| arm.get(Key::ENTRY))));
        }
        for &stat in stats {
            let key = Key::receiver(Metric::Entry, stat);
            cells.extend(numbers::difference_cells(
                cost.and_then(|cost| cost.cost(key)),
            ));
        }
        table.row(names.name(index), cells);
    }
    table.into_block()
}
