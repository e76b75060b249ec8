//! Which arm to use and why, for one case.

use super::numbers::{self, Change, NO_DIFFERENCE, number, percent};
use super::ranking::Ranking;
use super::{Analysed, NOTABLE};
use crate::model::{Hook, Key, Side, Unit, param};
use crate::stats::Summary;

pub(super) fn for_run(case: &Analysed) -> Option<String> {
    let Some(ranking) = Ranking::of_hooks(case) else {
        let nothing = "No recommendation: no hook that can be deployed was timed and behaved as \
            the program should.";
        return Some(nothing.into());
    };
    let best = ranking.best();
    let cost = cost_of_best(&ranking, case.unit)?;
    let Some(rival) = ranking.rival() else {
        return Some(format!(
            "{} takes {cost}. No other hook that can be deployed ran and behaved alike, so there \
             is none to compare.",
            best.label()
        ));
    };
    let mut sentences = vec![choice(&ranking, rival, &cost)?];
    sentences.extend(throughput(best, rival));
    sentences.extend(hidden_payload(best));
    sentences.extend(native_xdp(case, best));
    Some(sentences.join(" "))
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
    let saving = numbers::with_margin(rival.minus(best, ranking.key)?);
    let winners = ranking.winners();
    let subject = if winners.len() == 1 {
        "it".into()
    } else {
        best.label().to_string()
    };
    let winners = winners.join(" or ");
    if ranking.is_tied(rival) {
        return Some(format!(
            "Use {winners}: the data shows no difference in cost ({NO_DIFFERENCE}), at about {cost}."
        ));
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
    let change = Change::between(best, rival, Key::BPS)?;
    let margin = change.margin_text();
    let best = best.label();
    let rival = rival.label();
    if change.is_significant() {
        let change = change.text();
        Some(format!(
            "Throughput with {best} is {change} +/- {margin} against {rival}."
        ))
    } else {
        Some(format!(
            "Throughput shows no difference between {best} and {rival} (+/- {margin})."
        ))
    }
}

fn hidden_payload(best: &Summary) -> Option<String> {
    let counts = best.counts(Side::Receiver)?;
    let hidden = counts.share(counts.partly_visible);
    if hidden <= NOTABLE {
        return None;
    }
    Some(format!(
        "It showed the program only the linear part of {} of the skbs: one that reads the payload \
         needs cls_bpf-pull or xdpgeneric.",
        percent(hidden)
    ))
}

fn native_xdp(case: &Analysed, best: &Summary) -> Option<String> {
    let change = Change::between(case.arm(Hook::Xdpdrv)?, best, Key::BPS)?;
    if !change.is_significant() || change.percent() < 0.0 {
        return None;
    }
    let change = change.text();
    Some(format!(
        "Native XDP, which can't be timed this way, delivered {change} more still."
    ))
}

pub(super) fn for_tx(case: &Analysed) -> Option<String> {
    // Paced senders all take the same time for a packet.
    if case.params().has(param::RATE) {
        return None;
    }
    let ranking = Ranking::of_modes(case)?;
    let best = ranking.best();
    let cost = number(best.value(ranking.key)?);
    let winners = ranking.winners().join(" or ");
    let mut sentence = format!("Cheapest: {winners}, at {cost} {} per packet", case.unit);
    if let Some(next) = ranking.first_loser() {
        let lead = numbers::with_margin(next.minus(best, ranking.key)?);
        sentence += &format!(", {lead} less than {}", next.label());
    }
    Some(sentence + ".")
}
