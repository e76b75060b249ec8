//! Which hook to use and why, for one case and across a sweep.

use super::document::{Block, Table};
use super::doubts::{self, NOTABLE};
use super::numbers::{self, NO_DIFFERENCE, number, percent};
use super::{Analysed, rates, setup};
use crate::arm::Method;
use crate::record::{Kind, Side, Unit};
use crate::stats::{Estimate, Key, Summary};

/// The arms that may be recommended, cheapest first.
struct Ranking<'c> {
    arms: Vec<&'c Summary<'c>>,
    key: Key,
}

impl<'c> Ranking<'c> {
    /// No one can deploy the prelinearized arm, and one that behaved differently is no choice.
    fn of_hooks(case: &'c Analysed) -> Option<Self> {
        let is_choice = |s: &&Summary| {
            s.arm.method != Some(Method::Prelinearized)
                && doubts::behaves_differently(case, s).is_none()
        };
        let arms: Vec<&Summary> =
            case.arms.iter().filter(|s| s.arm.name() != "none").filter(is_choice).collect();
        let counts = || arms.iter().filter_map(|summary| summary.counts(Side::Receiver));
        let is_merged = counts().any(|counts| counts.share(counts.wire_packets) > 1.0 + NOTABLE);
        Self::by(if is_merged { Key::PER_WIRE_PACKET } else { Key::TOTAL }, arms)
    }

    fn by(key: Key, mut arms: Vec<&'c Summary<'c>>) -> Option<Self> {
        arms.retain(|summary| {
            summary.get(key).is_some() && summary.arm.label == summary.arm.name()
        });
        arms.sort_by(|a, b| {
            a.value(key).partial_cmp(&b.value(key)).unwrap_or(std::cmp::Ordering::Equal)
        });
        (!arms.is_empty()).then_some(Self { arms, key })
    }

    fn best(&self) -> &'c Summary<'c> {
        self.arms[0]
    }

    fn is_tied(&self, other: &Summary) -> bool {
        other.minus(self.best(), self.key).is_none_or(|difference| !difference.is_significant())
    }

    /// The best and those that the data can't tell from it.
    fn winners(&self) -> Vec<&str> {
        self.arms
            .iter()
            .filter(|summary| self.is_tied(summary))
            .map(|summary| &*summary.arm.label)
            .collect()
    }

    /// The best arm of the other family of hooks, else the runner-up.
    fn rival(&self) -> Option<&'c Summary<'c>> {
        let is_xdp = |summary: &Summary| summary.arm.label.starts_with("xdp");
        self.arms
            .iter()
            .find(|summary| is_xdp(summary) != is_xdp(self.best()))
            .or(self.arms.get(1))
            .copied()
    }
}

fn with_margin(estimate: Estimate) -> String {
    format!("{} +/- {}", number(estimate.value), numbers::margin(Some(estimate)))
}

/// How `arm`'s throughput differs from `other`'s: a percentage or `~`, and the margin.
fn throughput_change(arm: &Summary, other: &Summary) -> Option<[String; 2]> {
    Some(numbers::change(Some(arm.minus(other, Key::BPS)?), other.value(Key::BPS)))
}

pub(super) fn for_run(case: &Analysed, unit: Unit) -> Option<String> {
    let Some(ranking) = Ranking::of_hooks(case) else {
        return Some("No recommendation: no hook that can be deployed was timed and behaved as the program should.".into());
    };
    let (best, key, winners) = (ranking.best(), ranking.key, ranking.winners());
    let measure = if key == Key::TOTAL {
        "per packet on the receiver (total p50)"
    } else {
        "per wire packet on the receiver (mean total)"
    };
    let cost = format!("{} {} {measure}", number(best.value(key)?), unit.name());
    let label = &best.arm.label;
    let Some(rival) = ranking.rival() else {
        return Some(format!(
            "{label} takes {cost}. No other hook that can be deployed ran and behaved alike, so there is none to compare."
        ));
    };
    let (rival_label, saving) = (&rival.arm.label, rival.minus(best, key)?);
    let copied = |summary: &Summary| {
        summary.counts(Side::Receiver).map_or(0.0, |counts| counts.share(counts.copied))
    };
    let mut sentences = vec![if ranking.is_tied(rival) {
        format!(
            "Use {}: the data shows no difference in cost ({NO_DIFFERENCE}), at about {cost}.",
            winners.join(" or ")
        )
    } else {
        let subject = if winners.len() == 1 { "it" } else { label };
        let why = match (copied(best), copied(rival)) {
            (own, theirs) if theirs - own > NOTABLE => {
                format!(", which copied {} of the skbs first", percent(theirs))
            }
            (own, _) if own > NOTABLE => "; both copy".into(),
            _ => String::new(),
        };
        format!(
            "Use {}: {subject} takes {cost}, {} less than {rival_label}{why}.",
            winners.join(" or "),
            with_margin(saving)
        )
    }];
    sentences.extend(throughput_change(best, rival).map(|[change, margin]| match &*change {
        NO_DIFFERENCE => format!(
            "Throughput shows no difference between {label} and {rival_label} (+/- {margin})."
        ),
        _ => format!("Throughput with {label} is {change} +/- {margin} against {rival_label}."),
    }));
    let counts = best.counts(Side::Receiver)?;
    if counts.share(counts.partly_visible) > NOTABLE {
        let hidden = percent(counts.share(counts.partly_visible));
        sentences.push(format!("It showed the program only the linear part of {hidden} of the skbs: one that reads the payload needs cls_bpf-pull or xdpgeneric."));
    }
    let native = case
        .arm("xdpdrv")
        .and_then(|native| throughput_change(native, best))
        .filter(|[change, _]| change.starts_with('+'));
    sentences.extend(native.map(|[change, _]| {
        format!("Native XDP, which can't be timed this way, delivered {change} more still.")
    }));
    Some(sentences.join(" "))
}

/// Modes whose frames arrived wrong are no choice.
fn ranked_modes<'c>(case: &'c Analysed) -> Option<Ranking<'c>> {
    let is_sound =
        |summary: &&Summary| !summary.arm.observed.values().any(|found| found.starts_with("WRONG"));
    Ranking::by(Key::PER_PACKET, case.arms.iter().filter(is_sound).collect())
}

pub(super) fn for_tx(case: &Analysed, unit: Unit) -> Option<String> {
    if case.case.params.contains_key("rate") {
        return None;
    }
    let ranking = ranked_modes(case)?;
    let (best, cost) = (ranking.best(), number(ranking.best().value(ranking.key)?));
    let lead = ranking.arms.iter().find(|summary| !ranking.is_tied(summary)).and_then(|next| {
        Some(format!(
            ", {} less than {}",
            with_margin(next.minus(best, ranking.key)?),
            next.arm.label
        ))
    });
    Some(format!(
        "Cheapest: {}, at {cost} {} per packet{}.",
        ranking.winners().join(" or "),
        unit.name(),
        lead.unwrap_or_default()
    ))
}

/// What a sweep shows as a whole: the winner of each case, and every case's rates side by side.
pub(super) fn overview(cases: &[Analysed], kind: Kind, unit: Unit) -> Vec<Block> {
    let names = setup::short_names(cases);
    let mut blocks = vec![Block::Heading(format!("All {} cases", cases.len()))];
    if kind == Kind::Run {
        blocks.extend(decision(cases, &names, unit));
    }
    let key = rates::throughput_key(unit);
    let mut labels: Vec<&str> = Vec::new();
    for summary in
        cases.iter().flat_map(|case| &case.arms).filter(|summary| summary.get(key).is_some())
    {
        labels.extend((!labels.contains(&&*summary.arm.label)).then_some(&*summary.arm.label));
    }
    let title = if unit == Unit::Ns {
        "packets per second, as delivered"
    } else {
        "instructions per delivered packet"
    };
    let mut table = Table::new(title, "case").columns("", &labels);
    for (case, name) in cases.iter().zip(&names).filter(|_| !labels.is_empty()) {
        table.row(
            name,
            labels
                .iter()
                .map(|label| numbers::value(case.arm(label).and_then(|summary| summary.get(key)))),
        );
    }
    blocks.extend(table.into_block());
    blocks
}

fn decision(cases: &[Analysed], names: &[String], unit: Unit) -> Vec<Block> {
    let title = format!("which hook wins where; saving in {} per wire packet", unit.name());
    let mut table =
        Table::new(title, "case").columns("", &["best", "against", "saves", "+/-", "throughput"]);
    let mut wins: Vec<(String, Vec<&str>)> = Vec::new();
    for (case, name) in cases.iter().zip(names) {
        let ranking = Ranking::of_hooks(case);
        let contest = ranking.as_ref().and_then(|ranking| Some((ranking, ranking.rival()?)));
        let outcome = match contest {
            Some((ranking, rival)) => {
                let (best, saving) = (ranking.best(), rival.minus(ranking.best(), ranking.key));
                let throughput =
                    numbers::or_missing(throughput_change(best, rival).map(|[change, _]| change));
                table.row(
                    name,
                    [
                        best.arm.label.clone(),
                        rival.arm.label.clone(),
                        numbers::difference(saving),
                        numbers::margin(saving),
                        throughput,
                    ],
                );
                if ranking.is_tied(rival) {
                    format!("The data can't tell {} apart", ranking.winners().join(" and "))
                } else {
                    format!("Use {}", best.arm.label)
                }
            }
            None => "Fewer than two hooks can be compared".into(),
        };
        match wins.iter_mut().find(|(known, _)| *known == outcome) {
            Some((_, places)) => places.push(name),
            None => wins.push((outcome, vec![name])),
        }
    }
    let sentence = |(outcome, places): &(String, Vec<&str>)| match wins.len() {
        1 => format!("{outcome} in every case."),
        _ => format!("{outcome} for {}.", places.join("; ")),
    };
    let advice = Block::Advice(wins.iter().map(sentence).collect::<Vec<_>>().join(" "));
    table.into_block().into_iter().chain([advice]).collect()
}
