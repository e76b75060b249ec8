//! Which hook or mode wins in which cases of a sweep.

use std::fmt;

use super::{Overview, shared_state};
use crate::model::{Family, Hook, Key, Unit, param};
use crate::report::Analysed;
use crate::report::advice;
use crate::report::analysed::with_state;
use crate::report::decision::{self, Choice, Contest, Decision, Finding};
use crate::report::document::Table;
use crate::report::grouping::Grouping;
use crate::report::numbers::{self, as_list};
use crate::report::ranking::Ranking;
use crate::stats::Summary;

pub(super) fn cheapest_modes(cases: &[Analysed]) -> Option<String> {
    // Paced senders all take the same time for a packet.
    if cases[0].params().has(param::RATE) {
        return None;
    }
    let outcome = |case| Some(Outcome::Cheapest(Ranking::of_modes(case)?.winners()));
    let outcomes: Option<Vec<Outcome>> = cases.iter().map(outcome).collect();
    Some(in_words(outcomes?, cases))
}

/// How one case came out.
#[derive(PartialEq)]
enum Outcome {
    Winners(Vec<String>),
    Withheld(String),
    Tie(Vec<String>),
    Undecided(Vec<String>),
    NoContest,
    /// In `tx`.
    Cheapest(Vec<String>),
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Winners(labels) => write!(out, "use {}", labels.join(" or ")),
            Self::Withheld(why) => write!(out, "no advice, as {why}"),
            Self::Tie(labels) => write!(out, "{} cost the same within the margin", as_list(labels)),
            Self::Undecided(labels) => write!(out, "the data can't tell {} apart", as_list(labels)),
            Self::NoContest => write!(out, "fewer than two hooks can be compared"),
            Self::Cheapest(labels) => write!(out, "the cheapest is {}", labels.join(" or ")),
        }
    }
}

/// Each outcome after the settings that decide it, with the advice first.
fn in_words(outcomes: Vec<Outcome>, cases: &[Analysed]) -> String {
    let is_open = |outcome: &Outcome| matches!(outcome, Outcome::Tie(_) | Outcome::Undecided(_));
    let open_cases = outcomes.iter().filter(|outcome| is_open(outcome)).count();
    let mut groups = Grouping::of(cases).by(outcomes.into_iter().enumerate());
    // Noise decides how such cases fall into kinds, so the settings would explain nothing.
    let are_mixed = groups
        .iter()
        .filter(|(outcome, _)| is_open(outcome))
        .count()
        > 1;
    groups.retain(|(outcome, _)| !(are_mixed && is_open(outcome)));
    groups.sort_by_key(|(outcome, _)| !matches!(outcome, Outcome::Winners(_)));
    let mut sentences: Vec<String> = groups
        .iter()
        .map(|(outcome, cases)| format!("For {cases}: {outcome}."))
        .collect();
    if are_mixed {
        let which = if sentences.is_empty() {
            "all"
        } else {
            "the other"
        };
        sentences.push(format!(
            "In {which} {open_cases} cases the data shows no hook to be cheaper."
        ));
    }
    sentences.join(" ")
}

/// Between an XDP and a tc hook, the finding is about the kind of hook. Which of a kind is the
/// cheapest often changes from case to case within the noise, and the table has that.
fn kinds_of_hook(contest: &Contest) -> Option<Vec<String>> {
    let pair = [contest.ranking.best(), contest.rival];
    let families = pair.map(|summary| summary.label().arm.family());
    if families[0] == families[1] {
        return None;
    }
    let kind = |summary: &Summary| {
        Some(
            match (summary.label().arm.hook()?, summary.label().arm.family()?) {
                (Hook::Xdpdrv, _) => "native XDP",
                (Hook::ClsBpfPull, _)
                    if contest.winners.iter().all(|winner| {
                        winner.label() == summary.label()
                            || winner.label().arm.family() != Some(Family::Tc)
                    }) =>
                {
                    "tc with a pull"
                }
                (_, Family::Tc) => "tc",
                (_, Family::Xdp) => "generic XDP",
            }
            .to_string(),
        )
    };
    pair.into_iter().map(kind).collect()
}

pub(super) fn add_decision(
    overview: &mut Overview,
    cases: &[Analysed],
    names: &[String],
    unit: Unit,
) {
    let decisions: Vec<Decision> = cases.iter().map(Decision::of).collect();
    let keys: Vec<Key> = decisions
        .iter()
        .filter_map(|decision| match &decision.choice {
            Choice::Contest(contest) => Some(contest.ranking.key),
            _ => None,
        })
        .collect();
    // Where skbs aren't merged, a packet is a wire packet.
    let key = keys
        .iter()
        .find(|&&key| key == Key::CPU_PER_WIRE_PACKET)
        .or(keys.first());
    let measure = decision::measure(key.copied().unwrap_or(Key::TOTAL));
    let title = with_state(
        format!("which hook wins where; saving in {unit} {measure}"),
        shared_state(cases),
    );
    let mut table =
        Table::new(title, "case").columns(["best", "against", "saves", "+/-", "throughput"]);
    let mut outcomes = Vec::new();
    for (decision, name) in decisions.into_iter().zip(names) {
        outcomes.push(add_contest(&mut table, decision.choice, name));
    }
    // A sweep that was made to measure the copy has no choice to report.
    if overview.sentences.is_empty()
        || outcomes
            .iter()
            .any(|outcome| *outcome != Outcome::NoContest)
    {
        overview.sentences.push(in_words(outcomes, cases));
    }
    overview.tables.extend(table.into_block());
}

/// Adds a row for a case in which two hooks can be compared, and says how it came out.
fn add_contest(table: &mut Table, choice: Choice, name: &str) -> Outcome {
    let contest = match choice {
        Choice::Contest(contest) => contest,
        Choice::Unopposed(_) => return Outcome::NoContest,
        Choice::Withheld(reason) => return Outcome::Withheld(advice::why_withheld(reason)),
    };
    let best = contest.ranking.best();
    let [saving, margin] = numbers::difference_cells(Some(contest.saving));
    let [throughput, _] = numbers::change_cells(best.minus(contest.rival, Key::BPS));
    let pair = [best, contest.rival].map(|summary| summary.label().to_string());
    table.row(
        name,
        pair.iter().cloned().chain([saving, margin, throughput]),
    );
    let kinds = kinds_of_hook(&contest);
    let in_order = |mut names: Vec<String>| {
        names.sort();
        names
    };
    match contest.finding {
        Finding::Cheaper => {
            Outcome::Winners(kinds.map_or(contest.winners(), |kinds| kinds[..1].into()))
        }
        Finding::Same => Outcome::Tie(in_order(kinds.unwrap_or(contest.winners()))),
        Finding::CannotTell | Finding::TooFewRounds => {
            Outcome::Undecided(in_order(kinds.unwrap_or(pair.into())))
        }
        Finding::Disputed(..) => Outcome::Withheld("the measures disagree".into()),
    }
}
