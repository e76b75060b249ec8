//! What one case shows, in sentences, and the table that holds their figures.

use super::baseline::Versions;
use super::behaviour::{self, Fault};
use super::decision::{self, Choice, Contest, Decision, Finding, Reason};
use super::device::Copying;
use super::document::{Block, Table};
use super::numbers::{self, as_list, number, percent};
use super::ranking::Ranking;
use super::{Analysed, NOTABLE, linearization, warnings};
use crate::model::{Family, Hook, Key, Kind, Side, Unit, param};
use crate::shell::{Command, operand};
use crate::stats::{Answer, Summary};

/// The answer first.
pub(super) fn for_case(case: &Analysed, kind: Kind) -> Vec<String> {
    if kind == Kind::Tx {
        return Vec::from_iter(for_tx(case));
    }
    let versions = Versions::of(std::slice::from_ref(case), &[]);
    let mut sentences = Vec::from_iter(versions.map(|versions| versions.finding()));
    sentences.extend(linearization::finding(case));
    sentences.extend(Copying::of(case).map(|copying| copying.sentence(case)));
    if chooses_a_hook(case) {
        sentences.extend(choose_hook(case));
    }
    sentences
}

/// A run of only generic XDP, with and without the copy, was made to measure that.
/// One with a baseline was made to compare two programs.
fn chooses_a_hook(case: &Analysed) -> bool {
    if case.params().has(param::BASELINE) {
        return false;
    }
    let measures_the_copy = [Hook::None, Hook::Xdpgeneric, Hook::XdpgenericNolinear];
    let is_needed = |summary: &Summary| {
        summary
            .label()
            .arm
            .hook()
            .is_some_and(|hook| measures_the_copy.contains(&hook))
    };
    linearization::finding(case).is_none()
        || !case.arms.iter().all(is_needed)
        || !case.case.stalled.is_empty()
}

fn choose_hook(case: &Analysed) -> Vec<String> {
    let Decision { choice, ruled_out } = Decision::of(case);
    let mut sentences = Vec::new();
    match &choice {
        Choice::Withheld(reason) => sentences.push(format!("No advice: {}.", why_withheld(*reason))),
        Choice::Unopposed(ranking) => sentences.push(format!(
            "{} takes {}, and no other hook that can be deployed ran and behaved alike, so there is none to compare.",
            ranking.best().label(),
            cost_of_best(ranking, case.unit)
        )),
        Choice::Contest(contest) => {
            sentences.push(finding(contest, case.unit));
            if matches!(contest.finding, Finding::Cheaper | Finding::Same | Finding::CannotTell) {
                sentences.extend(throughput(contest.ranking.best(), contest.rival));
                sentences.extend(hidden_payload(contest.ranking.best()));
            }
            if warnings::hardly_ran(case).is_some() {
                sentences.push("The program hardly ran, so this may not hold once it has work to do.".into());
            }
        }
    }
    sentences.extend(those_ruled_out(&ruled_out));
    sentences
}

/// Where the advice is a tc hook for a user's XDP program: the command that writes it for tc.
pub(super) fn export_command(case: &Analysed) -> Vec<Block> {
    let Some(hook) = hook_to_export_for(case) else {
        return Vec::new();
    };
    // A built-in program has no file.
    let program = case.params().get(param::PROGRAM).unwrap_or_default();
    let Some((name, function)) = program.rsplit_once(':') else {
        return Vec::new();
    };
    let file = case.case.program_path.as_deref().unwrap_or(name);
    let output = format!("{}-tc.o", file.strip_suffix(".o").unwrap_or(file));
    let command = Command::new(
        "hookbench export {} --output {}",
        &[&operand(format!("{file}:{function}")), &operand(output)],
    );
    let command = match hook {
        Hook::Tcx => command.and("--hook tcx", &[]),
        Hook::ClsBpfPull => command.and("--pull", &[]),
        _ => command,
    };
    let mut blocks = Vec::new();
    if case.case.program_path.is_none() {
        blocks.push(Block::Paragraph(format!(
            "In the folder that holds {name}:"
        )));
    }
    blocks.push(Block::Command(command));
    blocks
}

/// Of the tc hooks that are advised, the cheapest. One that pulls everything comes last.
fn hook_to_export_for(case: &Analysed) -> Option<Hook> {
    let Choice::Contest(contest) = Decision::of(case).choice else {
        return None;
    };
    let is_advised =
        chooses_a_hook(case) && matches!(contest.finding, Finding::Cheaper | Finding::Same);
    let is_rewritten =
        behaviour::written_for(case) == Family::Xdp && !case.params().has(param::TC_PROGRAM);
    let is_winner = |arm: &&Summary| contest.winners.iter().any(|w| w.label() == arm.label());
    let winners = contest.ranking.arms().filter(is_winner);
    winners
        .filter_map(|winner| winner.label().arm.hook())
        .filter(|hook| is_advised && is_rewritten && hook.family() == Some(Family::Tc))
        .min_by_key(|hook| *hook == Hook::ClsBpfPull)
}

pub(super) fn why_withheld(reason: Reason) -> String {
    match reason {
        Reason::Under(condition) => format!("{condition}, which may have decided the figures"),
        Reason::NoneQualifies => {
            "no hook that can be deployed was measured and behaved as the program should".into()
        }
        Reason::OriginalStalled => {
            "the traffic didn't get through the hook that the program was written for".into()
        }
        Reason::EmulatedNic => {
            "the whole cost holds interrupts, whose number the emulator decides".into()
        }
        Reason::NotFollowed => "the packets that the program sent on weren't followed".into(),
    }
}

/// A sentence for each kind of fault.
fn those_ruled_out(ruled_out: &[(String, Fault)]) -> Vec<String> {
    let mut by_fault: Vec<(Fault, Vec<String>)> = Vec::new();
    for (arm, fault) in ruled_out {
        match by_fault.iter_mut().find(|(known, _)| known == fault) {
            Some((_, arms)) => arms.push(arm.clone()),
            None => by_fault.push((*fault, vec![arm.clone()])),
        }
    }
    let sentence = |(fault, arms): &(Fault, Vec<String>)| {
        let verb = if arms.len() == 1 { "is" } else { "are" };
        format!("{} {verb} ruled out: {fault}.", as_list(arms))
    };
    by_fault.iter().map(sentence).collect()
}

fn cost_of_best(ranking: &Ranking, unit: Unit) -> String {
    let cost = numbers::value(ranking.best().get(ranking.key));
    format!("{cost} {unit} {}", decision::measure(ranking.key))
}

fn finding(contest: &Contest, unit: Unit) -> String {
    let best = contest.ranking.best();
    let (name, rival) = (best.label(), contest.rival.label());
    let cost = cost_of_best(&contest.ranking, unit);
    let saving = numbers::with_margin(contest.saving.estimate);
    let winners = contest.winners().join(" or ");
    match contest.finding {
        Finding::TooFewRounds => format!("Too few rounds to tell {name} from {rival}."),
        Finding::CannotTell => format!(
            "The data can't tell {name} from {rival}: {name} takes {cost}, and the other {saving} more. Measure for longer."
        ),
        Finding::Same => format!(
            "Use {winners}: the data shows no difference in cost within +/- {}, at about {cost}.",
            number(contest.widest_margin())
        ),
        Finding::Disputed(other, key) => {
            let measure = if key == Key::BPS {
                "higher throughput"
            } else {
                "shorter span"
            };
            format!(
                "No advice, as the measures disagree: {name} takes the least, {cost}, but {} has the {measure}.",
                other.label()
            )
        }
        Finding::Cheaper => {
            let subject = if contest.winners.len() == 1 {
                "it".into()
            } else {
                name.to_string()
            };
            let copying = who_copied(best, contest.rival);
            format!("Use {winners}: {subject} takes {cost}, {saving} less than {rival}{copying}.")
        }
    }
}

fn who_copied(best: &Summary, rival: &Summary) -> String {
    let [by_best, by_rival] = [best, rival].map(|summary| {
        let counts = summary.all_counts(Side::Receiver);
        counts.share(counts.copied)
    });
    match (by_best > NOTABLE, by_rival > NOTABLE) {
        (false, true) => format!(", which copied {} of the skbs first", percent(by_rival)),
        (true, true) => "; both copy".into(),
        (true, false) => format!(", in spite of copying {} of the skbs", percent(by_best)),
        (false, false) => String::new(),
    }
}

fn throughput(best: &Summary, rival: &Summary) -> Option<String> {
    let difference = best.minus(rival, Key::BPS)?;
    let [change, margin] = numbers::change_cells(Some(difference));
    let best = best.label();
    let rival = rival.label();
    Some(match difference.answer() {
        Answer::Differs => {
            format!("Throughput with {best} is {change} +/- {margin} against {rival}.")
        }
        Answer::Same => format!(
            "Throughput shows no difference between {best} and {rival} within +/- {margin}."
        ),
        Answer::CannotTell => {
            format!("The data can't tell their throughputs apart (+/- {margin}).")
        }
    })
}

fn hidden_payload(best: &Summary) -> Option<String> {
    let counts = best.counts(Side::Receiver)?;
    let hidden = counts.share(counts.partly_visible);
    if hidden <= NOTABLE {
        return None;
    }
    Some(format!(
        "{} showed the program only the linear part of {} of the skbs: one that reads the payload \
         needs cls_bpf-pull or xdpgeneric.",
        best.label(),
        percent(hidden)
    ))
}

/// The cheapest hook that qualifies, against each of the others.
pub(super) fn table(case: &Analysed) -> Option<Block> {
    let Choice::Contest(Contest { ranking, .. }) = Decision::of(case).choice else {
        return None;
    };
    if !chooses_a_hook(case) {
        return None;
    }
    let best = ranking.best();
    let title = case.titled(format!("{} {}", case.unit, decision::measure(ranking.key)));
    let mut table = Table::new(title, "arm").columns(["cost", "+/-"]);
    let mut headings = vec!["saves", "+/-", "throughput", "+/-"];
    if ranking.key != case.span {
        headings.extend(["in span", "+/-"]);
    }
    table = table.grouped_columns(&format!("{} against it", best.label()), headings);
    for summary in ranking.arms() {
        let other = (summary.label() != best.label()).then_some(summary);
        let saving =
            |key| numbers::difference_cells(other.and_then(|other| other.minus(best, key)));
        let gain = numbers::change_cells(other.and_then(|other| best.minus(other, Key::BPS)));
        let mut cells = [
            numbers::cells(summary.get(ranking.key)),
            saving(ranking.key),
            gain,
        ]
        .concat();
        if ranking.key != case.span {
            cells.extend(saving(case.span));
        }
        table.row(summary.label(), cells);
    }
    table.into_block()
}

fn for_tx(case: &Analysed) -> Option<String> {
    // Paced senders all take the same time for a packet.
    if case.params().has(param::RATE) {
        return None;
    }
    let ranking = Ranking::of_modes(case)?;
    let best = ranking.best();
    let cost = number(best.value(ranking.key)?);
    if case.batches.groups.len() < 2 && case.arms.len() > 1 {
        return Some("Too few rounds to tell which mode is the cheapest.".into());
    }
    let winners = ranking.winners().join(" or ");
    let mut sentence = format!("Cheapest: {winners}, at {cost} {} per packet", case.unit);
    if let Some(next) = ranking.first_loser() {
        let lead = numbers::with_margin(next.minus(best, ranking.key)?.estimate);
        sentence += &format!(", {lead} less than {}", next.label());
    }
    Some(sentence + ".")
}
