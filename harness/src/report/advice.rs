//! What one case shows, in sentences: what linearization costs, and which arm to use and why.

use super::numbers::{self, number, percent};
use super::ranking::Ranking;
use super::{Analysed, NOTABLE, linearization};
use crate::model::{Hook, Key, Kind, Side, Unit, param};
use crate::stats::{Answer, Summary};

/// The answer first.
pub(super) fn for_case(case: &Analysed, kind: Kind) -> Vec<String> {
    if kind == Kind::Tx {
        return Vec::from_iter(for_tx(case));
    }
    let mut sentences = Vec::from_iter(linearization::finding(case));
    // A run of only these was made to measure the copy, and chooses nothing.
    let measures_the_copy = [Hook::None, Hook::Xdpgeneric, Hook::XdpgenericNolinear];
    let is_needed = |summary: &Summary| {
        summary
            .label()
            .arm
            .hook()
            .is_some_and(|hook| measures_the_copy.contains(&hook))
    };
    if sentences.is_empty() || !case.arms.iter().all(is_needed) {
        sentences.extend(choose_hook(case).unwrap_or_default());
    }
    sentences
}

fn choose_hook(case: &Analysed) -> Option<Vec<String>> {
    let Some(ranking) = Ranking::of_hooks(case) else {
        let nothing = "No recommendation: no hook that can be deployed was timed and behaved as \
            the program should.";
        return Some(vec![nothing.into()]);
    };
    let best = ranking.best();
    let cost = cost_of_best(&ranking, case.unit)?;
    let Some(rival) = ranking.rival() else {
        return Some(vec![format!(
            "{} takes {cost}, and no other hook that can be deployed ran and behaved alike, so \
             there is none to compare.",
            best.label()
        )]);
    };
    let mut sentences = vec![choice(&ranking, rival, &cost)?];
    if case.batches.groups.len() > 1 {
        sentences.extend(throughput(best, rival));
        sentences.extend(hidden_payload(best));
        sentences.extend(native_xdp(case, best));
    }
    Some(sentences)
}

fn cost_of_best(ranking: &Ranking, unit: Unit) -> Option<String> {
    let measure = if ranking.key == Key::TOTAL {
        "per packet on the receiver (total p50)"
    } else {
        "per wire packet on the receiver (mean total)"
    };
    Some(format!(
        "{} {unit} {measure}",
        number(ranking.best().value(ranking.key)?)
    ))
}

fn choice(ranking: &Ranking, rival: &Summary, cost: &str) -> Option<String> {
    let best = ranking.best();
    let difference = rival.minus(best, ranking.key)?;
    let saving = numbers::with_margin(difference.estimate);
    let winners = ranking.winners();
    let subject = if winners.len() == 1 {
        "it".into()
    } else {
        best.label().to_string()
    };
    let winners = winners.join(" or ");
    let pair = format!("{} from {}", best.label(), rival.label());
    match (difference.answer(), difference.estimate.margin) {
        (_, None) => return Some(format!("Too few rounds to tell {pair}.")),
        (Answer::CannotTell, _) => {
            return Some(format!(
                "The data can't tell {pair}: {} takes {cost}, and the other {saving} more. Measure \
                 for longer.",
                best.label()
            ));
        }
        (Answer::Same, Some(margin)) => {
            return Some(format!(
                "Use {winners}: the data shows no difference in cost within +/- {}, at about {cost}.",
                number(margin)
            ));
        }
        (Answer::Differs, _) => {}
    }
    let why = if copied_share(rival) - copied_share(best) > NOTABLE {
        format!(
            ", which copied {} of the skbs first",
            percent(copied_share(rival))
        )
    } else if copied_share(best) > NOTABLE {
        "; both copy".into()
    } else {
        String::new()
    };
    let rival = rival.label();
    Some(format!(
        "Use {winners}: {subject} takes {cost}, {saving} less than {rival}{why}."
    ))
}

fn copied_share(summary: &Summary) -> f64 {
    let counts = summary.all_counts(Side::Receiver);
    counts.share(counts.copied)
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

fn native_xdp(case: &Analysed, best: &Summary) -> Option<String> {
    let difference = case.arm(Hook::Xdpdrv)?.minus(best, Key::BPS)?;
    if !difference.differs() || difference.estimate.value < 0.0 {
        return None;
    }
    let [change, _] = numbers::change_cells(Some(difference));
    Some(format!(
        "Native XDP, which can't be timed this way, delivered {change} more still."
    ))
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
