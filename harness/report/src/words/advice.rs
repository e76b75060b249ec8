//! Which hook to use, or which mode is the cheapest.

use itertools::Itertools;

use super::figures;
use crate::names::Names;
use crate::numbers::{self, as_list, framed, percent};
use crate::titles;
use hookbench_analysis::{
    Advice, CaseFindings, FilterLoad, Findings, Handicap, Lead, NoAdvice, Ranking, Recommendation,
    RivalState,
};
use hookbench_record::model::{ArmName, Family, Hook, Link, Offloads};
use hookbench_record::{Checked, Condition};

pub fn of(findings: &Findings) -> Vec<String> {
    match findings.deciding().exactly_one() {
        Ok(case) => {
            let others = findings
                .cases
                .iter()
                .filter(|other| other.index != case.index);
            let beaten =
                others.filter(|other| other.advice.iter().any(|of| of.over_forwarding.is_some()));
            let forwarding = offloads(beaten).map(|state| {
                format!(
                    "The kernel's own forwarding takes less than any hook that qualifies {state}."
                )
            });
            of_case(case).into_iter().chain(forwarding).collect()
        }
        Err(_) => of_sweep(findings),
    }
}

pub fn of_case(case: &CaseFindings) -> Vec<String> {
    let Some(advice) = &case.advice else {
        return Vec::new();
    };
    let mut sentences = vec![match &advice.recommendation {
        Recommendation::Withheld(reason) => format!("No advice: {}.", why_withheld(*reason)),
        Recommendation::Unopposed(arm) => {
            let cost = cost(case, arm);
            format!("{arm} takes {cost}, and there is nothing to compare it with.")
        }
        Recommendation::Ranked(ranking) => of_ranking(case, ranking, advice),
    }];
    let says_state = advice
        .ranking()
        .is_some_and(|of| of.rival_state == RivalState::GroOff);
    if advice.recommendation.arm().is_some() && !advice.needs_gro_off && !says_state {
        sentences.extend(offloads([case]).map(|state| format!("That holds {state}.")));
    }
    sentences.extend(advice.filter_load.map(|load| of_filter(load, "")));
    let cause = advice
        .gro_off_cause
        .as_ref()
        .filter(|_| advice.needs_gro_off && advice.export_handicaps.is_empty());
    sentences
        .extend(cause.map(|cause| format!("The export needs GRO off, as the program {cause}.")));
    let with_gro = advice
        .cost_with_gro
        .filter(|_| advice.recommendation.leader().is_some());
    sentences.extend(with_gro.map(|cost| {
        format!(
            "GRO can be on too, and it then takes {}.",
            numbers::value(Some(cost))
        )
    }));
    sentences.extend(of_handicaps(advice, "the program"));
    sentences.extend(of_check(advice, None));
    sentences.extend(advice.over_forwarding.map(|gap| {
        let gap = numbers::with_margin(gap.estimate);
        format!("The kernel's own forwarding takes {gap} less still.")
    }));
    sentences.extend(not_compared(advice));
    sentences
}

fn of_filter(load: FilterLoad, for_cases: &str) -> String {
    let (did, did_not) = match load {
        FilterLoad::LetThrough => ("lets through", "drops"),
        FilterLoad::Dropped => ("drops", "lets through"),
    };
    format!(
        "The advice{for_cases} is for traffic that the filter {did}, not for what it {did_not}."
    )
}

fn of_handicaps(advice: &Advice, program: &str) -> Option<String> {
    let clause = |handicap: &Handicap| match handicap {
        Handicap::ExcessPull(cause) => format!("pulls more than it may need, as {program} {cause}"),
        Handicap::GroOff(cause) => format!("needs GRO off, as {program} {cause}"),
    };
    let clauses = advice.export_handicaps.iter().map(clause).join("; and it ");
    (!clauses.is_empty()).then(|| {
        format!("A port by hand may beat both: the export {clauses}. --tc-program measures one.")
    })
}

/// `None` unless the advice moves the program, which is named where there are several.
fn of_check(advice: &Advice, name: Option<&str>) -> Option<String> {
    let program = name.unwrap_or("the program");
    advice.moves_program.then(|| match &advice.checked {
        Some(Checked::Alike {
            packets,
            coverage,
            exceptions,
            ..
        }) => {
            let program = name.unwrap_or("The program");
            let share = coverage.map(|of| percent(of.share())).unwrap_or_default();
            let reach = framed(" that reach ", &share, " of its blocks");
            let except = framed(", except ", &as_list(exceptions), "");
            format!("{program} does the same at both hooks on {packets} packets{reach}{except}.")
        }
        Some(Checked::Failed { reason }) => {
            format!("Whether {program} does the same there couldn't be checked: {reason}.")
        }
        _ => format!("`hookbench check` tells whether {program} does the same there."),
    })
}

/// Those under which these cases' advice was measured.
fn offloads<'c>(cases: impl IntoIterator<Item = &'c CaseFindings>) -> Option<String> {
    let in_words = |case: &CaseFindings| {
        // Only a case of `run` has traffic.
        case.params.traffic.as_ref()?;
        Some(match (case.params.offloads, case.params.link?) {
            (_, Link::Lo) => "on lo, which has no GRO",
            (Some(Offloads::Wire), _) | (None, Link::Tap) => "with GRO off",
            (Some(Offloads::Gro), _) => "with GRO on",
            (Some(Offloads::Tso), _) => "with TSO on",
            (None, _) => "with the device's offloads as they were",
        })
    };
    let all = as_list(cases.into_iter().filter_map(in_words).unique());
    (!all.is_empty()).then_some(all)
}

fn cost(case: &CaseFindings, label: &ArmName) -> String {
    let amount = numbers::value(case.labelled(label).and_then(|arm| arm.get(case.cost)));
    let windows = case
        .windows
        .origin_of(case.cost)
        .probe()
        .map(|of| titles::name_of(of.used));
    let windows = framed(" (", windows.unwrap_or_default(), ")");
    format!(
        "{amount} {}{windows}",
        figures::after_amount(case.cost, case.unit)
    )
}

/// "Use" a hook, or "Send with" a mode.
fn verb_for(arm: &ArmName) -> &'static str {
    arm.arm.hook().map_or("Send with", |_| "Use")
}

fn of_ranking(case: &CaseFindings, ranking: &Ranking, advice: &Advice) -> String {
    let leader = &ranking.leader;
    let (state, rival) = match ranking.rival_state {
        RivalState::GroOff => (", with GRO on", format!("{} with GRO off", ranking.rival)),
        _ if advice.needs_gro_off => (", with GRO off", ranking.rival.to_string()),
        _ => ("", ranking.rival.to_string()),
    };
    let cost = cost(case, leader);
    let saving = numbers::with_margin(ranking.saving.estimate);
    match &ranking.lead {
        Lead::Inconclusive
            if ranking
                .excess
                .unwrap_or(ranking.saving)
                .estimate
                .margin
                .is_none() =>
        {
            format!("Too few rounds to tell {leader} from {rival}.")
        }
        // The quiet windows alone may show a difference, on which no advice rests.
        Lead::Inconclusive if ranking.excess.is_some() && ranking.saving.differs() => {
            format!("The paired ratio can't tell {leader} from {rival}. Measure for longer.")
        }
        Lead::Disputed(other, key) if *key == case.cost => format!(
            "No advice, as the measures disagree: {leader} takes the least over all windows, and \
             {other} takes less in the quiet ones."
        ),
        Lead::Inconclusive => {
            let unit = figures::after_amount(case.cost, case.unit);
            format!(
                "The data can't tell {leader} from {rival}: the difference is {saving} {unit}. \
                 Measure for longer."
            )
        }
        Lead::Disputed(other, key) => {
            let merit = match key.more_is_better() {
                true => "higher throughput",
                false => "shorter total",
            };
            format!(
                "No advice, as the measures disagree: {leader} takes the least, {cost}, but {other} \
                 has the {merit}."
            )
        }
        Lead::Advised => {
            let mut text = match is_only_against_export(advice) {
                true => format!(
                    "Only the export was measured at tc, and it is no better than {leader}: that takes {cost}"
                ),
                false => format!("{} {leader}{state}: it takes {cost}", verb_for(leader)),
            };
            let is_saving = ranking.saving.differs() && ranking.saving.estimate.value > 0.0;
            if ranking.is_ahead() && is_saving && ranking.rival_state != RivalState::Slowed {
                let cycles = case
                    .in_cycles(ranking.saving.estimate)
                    .filter(|_| ranking.excess.is_some());
                let cycles = framed(
                    " (",
                    &cycles
                        .map(|of| numbers::number(of.value))
                        .unwrap_or_default(),
                    " cycles)",
                );
                text += &format!(", {saving}{cycles} less than {rival}");
                // On a device, the copied share has a sentence or a column of its own.
                if let Some(share) = ranking.copies_spared.filter(|_| case.copying.is_none()) {
                    text += &format!(", which copied {} of the skbs", percent(share));
                }
            }
            if let Some(bound) = ranking
                .as_good_within
                .map(|share| numbers::percent_bound(100.0 * share))
            {
                let arms = figures::is_or_are(&ranking.as_good);
                text += &format!("; {arms} as good, within {bound}");
            }
            text + "."
        }
    }
}

/// Whether XDP leads, against an export that a port by hand might beat.
fn is_only_against_export(advice: &Advice) -> bool {
    let leader = advice.recommendation.leader();
    !advice.export_handicaps.is_empty()
        && leader.is_some_and(|of| of.arm.family() == Some(Family::Xdp))
}

fn not_compared(advice: &Advice) -> Option<String> {
    let arms = &advice.not_compared;
    let why = if *arms == [ArmName::of(Hook::Xdpdrv)] {
        "native XDP has no span to time, and here there is no whole cost"
    } else {
        "the cost wasn't measured there"
    };
    (!arms.is_empty()).then(|| format!("{} not compared: {why}.", figures::is_or_are(arms)))
}

fn why_withheld(reason: NoAdvice) -> &'static str {
    use NoAdvice::*;
    match reason {
        Under(Condition::Sniffer) => {
            "a sniffer is listening on the device, which may have decided the figures"
        }
        Under(Condition::OthersAhead) => {
            "another program or filter runs ahead of ours, which may have decided the figures"
        }
        Under(Condition::Emulated) => "this machine is emulated, so its times mean nothing",
        NoneQualifies => "no arm that can be deployed was measured and behaved as it should",
        OriginalStalled => {
            "the traffic didn't get through the hook that the program was written for"
        }
        EmulatedNic => "the whole cost holds interrupts, whose number the emulator decides",
        MissedWork => "the traffic missed the program's work",
        WrongChecksums => "the program spoils the packets' checksums",
        UnlikePackets => "the arms didn't get the same packets",
        UnlikeEvents => "the arms lost different shares of the program's events",
        NotAudited => "the packets that the program sent on weren't followed",
        AuditFailed => "the audit failed, so nothing shows that the arms did the same work",
    }
}

/// A sentence for the cases that have advice, and one for each reason that others have none.
fn of_sweep(findings: &Findings) -> Vec<String> {
    let names = Names::of_cases(findings);
    let cases = &findings.cases;
    let (mut advised, mut without) = (Vec::new(), Vec::new());
    let deciding = |case: &CaseFindings| {
        let other = case.advice.as_ref().and_then(|advice| advice.superseded_by);
        &cases[other.unwrap_or(case.index)]
    };
    for case in cases {
        let advice = &deciding(case).advice;
        let why = match advice.as_ref().map(|advice| &advice.recommendation) {
            None => continue,
            Some(Recommendation::Ranked(ranking)) => match ranking.lead {
                Lead::Advised if advice.iter().any(is_only_against_export) => {
                    "the export is no better than XDP, and no port by hand was measured"
                }
                Lead::Advised => {
                    advised.push((case.index, ranking));
                    continue;
                }
                Lead::Disputed(..) => "the measures disagree",
                Lead::Inconclusive => "the data can't tell which is the best",
            },
            Some(Recommendation::Unopposed(_)) if case.export_lacks_gro => {
                "the program's export turns GRO off, as generic XDP does, so compare them under wire"
            }
            Some(Recommendation::Unopposed(_)) => "only one arm qualifies",
            Some(Recommendation::Withheld(reason)) => why_withheld(*reason),
        };
        without.push((case.index, why));
    }
    let mut sentences = Vec::from_iter(of_leaders(&advised, &names));
    // Otherwise the names of the cases say which offloads each piece of advice is for.
    let mut families = advised.iter().map(|(_, of)| of.leader.arm.family());
    let has_one_answer = without.is_empty() && families.all_equal();
    if has_one_answer || cases.iter().map(|case| case.params.offloads).all_equal() {
        let states = offloads(advised.iter().map(|&(index, _)| deciding(&cases[index])));
        sentences.extend(states.map(|states| format!("That holds {states}.")));
    }
    let loads = advised.iter().filter_map(|&(index, _)| {
        Some((index, deciding(&cases[index]).advice.as_ref()?.filter_load?))
    });
    for (&load, members) in grouped(&loads.collect_vec()) {
        sentences.push(of_filter(load, &names.only_for(&members)));
    }
    let superseding = cases
        .iter()
        .filter_map(|case| case.advice.as_ref()?.superseded_by);
    let with_gro = superseding.filter(|&index| cases[index].params.offloads == Some(Offloads::Gro));
    if !has_one_answer && with_gro.count() > 0 {
        sentences.push("That is with GRO on at tc, where the program allows it.".into());
    }

    let has_one_program = cases.iter().map(|case| &case.params.program).all_equal();
    let cases_where =
        |test: fn(&Advice) -> bool| findings.cases_where(|of| of.advice.iter().any(test));
    let needing = cases_where(|advice| advice.needs_gro_off && advice.superseded_by.is_none());
    if !needing.is_empty() {
        // The need is the program's, whatever the case in which it was found.
        let whose = names.only_for(if has_one_program { &[] } else { &needing });
        sentences.push(format!("At tc, GRO must stay off{whose}."));
    }
    let of_programs = findings.deciding().filter_map(|case| {
        let program = case.params.program.as_ref().filter(|_| !has_one_program);
        let (advice, name) = (case.advice.as_ref()?, program.map(ToString::to_string));
        let name = name.as_deref();
        Some([
            of_handicaps(advice, name.unwrap_or("the program")),
            of_check(advice, name),
        ])
    });
    sentences.extend(of_programs.flatten().flatten().unique());

    let costlier = cases_where(|advice| advice.over_forwarding.is_some());
    if !costlier.is_empty() {
        let start = "The kernel's own forwarding takes less than any hook that qualifies";
        sentences.push(format!("{start}{}.", names.only_for(&costlier)));
    }
    for (why, members) in grouped(&without) {
        sentences.push(format!("No advice{}: {why}.", names.only_for(&members)));
    }
    let advice = cases.iter().flat_map(|case| &case.advice);
    sentences.extend(advice.filter_map(not_compared).unique());
    sentences
}

/// Which of `cls_bpf` and `tcx` leads often changes from case to case within the noise. The sentence
/// then says "tc", and the table has each case's.
fn of_leaders(advised: &[(usize, &Ranking)], names: &Names) -> Option<String> {
    let is_plain_tc =
        |of: &ArmName| of.arm.family() == Some(Family::Tc) && of.arm != Hook::ClsBpfPull.into();
    let leaders = || advised.iter().map(|(_, ranking)| &ranking.leader);
    let has_both = !leaders().filter(|leader| is_plain_tc(leader)).all_equal();
    let name = |leader: &ArmName| match has_both && is_plain_tc(leader) {
        true => "tc".into(),
        false => leader.to_string(),
    };
    let with_equal = |&(case, of): &(usize, &Ranking)| {
        let (leader, rival) = (name(&of.leader), name(&of.rival));
        match of.as_good.contains(&of.rival) && rival != leader {
            true => (case, format!("{leader} or, as good, {rival}")),
            false => (case, leader),
        }
    };
    let each = advised.iter().map(with_equal).collect_vec();
    let mut clauses =
        grouped(&each).map(|(leader, cases)| leader.clone() + &names.only_for_or_all(&cases));
    let verb = verb_for(leaders().next()?);
    Some(format!("{verb} {}.", clauses.join("; ")))
}

/// Each distinct value in order of first appearance, with the cases that have it.
fn grouped<T: Eq + std::hash::Hash>(all: &[(usize, T)]) -> impl Iterator<Item = (&T, Vec<usize>)> {
    all.iter().map(|(_, value)| value).unique().map(|value| {
        let alike = all.iter().filter(|(_, own)| own == value);
        (value, alike.map(|(case, _)| *case).collect())
    })
}
