//! Which hook to use, or which mode is the cheapest.

use itertools::Itertools;

use super::{figures, windows};
use crate::analysis::{
    Advice, Case, Checked, Choice, Condition, Contest, Evidence, Export, Finding, Findings, Reason,
};
use crate::layout::document::Block;
use crate::layout::names::Names;
use crate::layout::numbers::{self, as_list, percent};
use hookbench_base::shell::{Command, MASKED_ADDRESS, MASKED_NUMBER, operand};
use hookbench_record::model::{Arm, Family, Hook, Label, Link, Offloads};

pub fn of(findings: &Findings) -> Vec<String> {
    match &findings.cases[..] {
        [case] => of_case(case),
        _ => of_sweep(findings),
    }
}

pub fn of_case(case: &Case) -> Vec<String> {
    let Some(advice) = &case.advice else {
        return Vec::new();
    };
    let mut sentences = vec![match &advice.choice {
        Choice::Withheld(reason) => format!("No advice: {}.", why_withheld(*reason)),
        Choice::Unopposed(label) => format!(
            "{label} takes {}, and there is nothing to compare it with.",
            cost(case, label)
        ),
        Choice::Contest(contest) => of_contest(case, contest),
    }];
    sentences.extend(offloads(&[case]).filter(|_| !needs_gro_off(case)));
    let evidence = advice.evidence.as_ref();
    sentences.extend(evidence.map(|evidence| of_evidence(evidence, None)));
    sentences.extend(advice.over_forwarding.map(|gap| {
        let gap = numbers::with_margin(gap.estimate);
        format!("The kernel's own forwarding takes {gap} less still.")
    }));
    sentences.extend(not_compared(advice).map(|arms| format!("{arms}.")));
    sentences
}

fn needs_gro_off(case: &Case) -> bool {
    let evidence = case
        .advice
        .as_ref()
        .and_then(|advice| advice.evidence.as_ref());
    evidence.is_some_and(|evidence| evidence.needs_gro_off)
}

/// The program is named where there are several.
fn of_evidence(evidence: &Evidence, name: Option<&str>) -> String {
    let program = name.unwrap_or("the program");
    match &evidence.checked {
        Some(Checked::Alike {
            packets,
            coverage,
            exceptions,
            ..
        }) => {
            let reach = coverage
                .map(|coverage| format!(" that reach {} of its blocks", percent(coverage.share())));
            let except =
                (!exceptions.is_empty()).then(|| format!(", except {}", as_list(exceptions)));
            format!(
                "{} does the same at both hooks on {packets} packets{}{}.",
                name.unwrap_or("The program"),
                reach.unwrap_or_default(),
                except.unwrap_or_default()
            )
        }
        Some(Checked::Failed { reason }) => {
            format!("Whether {program} does the same there couldn't be checked: {reason}.")
        }
        _ => format!("`hookbench check` tells whether {program} does the same there."),
    }
}

/// Under which the advice among `cases` was earned.
fn offloads(cases: &[&Case]) -> Option<String> {
    let is_advised = |case: &&&Case| case.advice.as_ref().is_some_and(Advice::is_given);
    let in_words = |case: &&Case| {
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
    let all = cases
        .iter()
        .filter(is_advised)
        .filter_map(in_words)
        .unique()
        .map(String::from)
        .collect_vec();
    (!all.is_empty()).then(|| format!("That holds {}.", as_list(&all)))
}

fn cost(case: &Case, label: &Label) -> String {
    let key = case.measures.cost;
    let amount = numbers::value(case.labelled(label).and_then(|arm| arm.get(key)));
    format!("{amount} {}", figures::after_amount(key, case.unit))
}

fn of_contest(case: &Case, contest: &Contest) -> String {
    let Contest {
        leader,
        rival,
        saving,
        ..
    } = contest;
    let cost = cost(case, leader);
    let lead = match leader.arm {
        Arm::Hook(_) if needs_gro_off(case) => {
            format!("Use {leader}, with GRO off: it takes {cost}")
        }
        Arm::Hook(_) => format!("Use {leader}: it takes {cost}"),
        _ => format!("Send with {leader}: it takes {cost}"),
    };
    let amount = numbers::with_margin(saving.estimate);
    match &contest.finding {
        Finding::TooFewRounds => format!("Too few rounds to tell {leader} from {rival}."),
        Finding::CannotTell => format!(
            "The data can't tell {leader} from {rival}: the difference is {amount} {}. Measure for longer{}.",
            figures::after_amount(case.measures.cost, case.unit),
            windows::or_all_windows(case)
        ),
        Finding::Disputed(other, key) => format!(
            "No advice, as the measures disagree: {leader} takes the least, {cost}, but {other} has the {}.",
            if key.more_is_better() {
                "higher throughput"
            } else {
                "shorter span"
            }
        ),
        Finding::Same => format!("{lead}{}.", as_good(case, contest)),
        Finding::Cheaper => {
            // On a device, the copied share has a sentence or a column of its own.
            let copies = contest
                .copies_spared
                .filter(|_| case.copying.is_none())
                .map(percent);
            let copies = copies.map(|share| format!(", which copied {share} of the skbs"));
            let copies = copies.unwrap_or_default();
            format!(
                "{lead}, {amount} less than {rival}{copies}{}.",
                as_good(case, contest)
            )
        }
    }
}

fn as_good(case: &Case, contest: &Contest) -> String {
    let reach = |label: &Label| {
        let gap = case
            .labelled(label)?
            .minus(case.labelled(&contest.leader)?, case.measures.cost)?;
        gap.estimate.reach()
    };
    let Some(widest) = contest.as_good.iter().filter_map(reach).reduce(f64::max) else {
        return String::new();
    };
    format!(
        "; {} as good, within {} {}",
        is_or_are(&contest.as_good),
        numbers::bound(widest),
        case.unit
    )
}

/// The arms with their verb.
fn is_or_are(labels: &[Label]) -> String {
    let verb = if labels.len() == 1 { "is" } else { "are" };
    let names = labels.iter().map(Label::to_string).collect_vec();
    format!("{} {verb}", as_list(&names))
}

fn not_compared(advice: &Advice) -> Option<String> {
    let arms = &advice.not_compared;
    let why = if *arms == [Label::of(Hook::Xdpdrv)] {
        "native XDP has no span to time, and here there is no whole cost"
    } else {
        "the cost wasn't measured there"
    };
    (!arms.is_empty()).then(|| format!("{} not compared: {why}", is_or_are(arms)))
}

fn why_withheld(reason: Reason) -> &'static str {
    match reason {
        Reason::Under(Condition::Sniffer) => {
            "a sniffer is listening on the device, which may have decided the figures"
        }
        Reason::Under(Condition::OthersAhead) => {
            "another program or filter runs ahead of ours, which may have decided the figures"
        }
        Reason::Under(Condition::Emulated) => "this machine is emulated, so its times mean nothing",
        Reason::NoneQualifies => {
            "no arm that can be deployed was measured and behaved as it should"
        }
        Reason::OriginalStalled => {
            "the traffic didn't get through the hook that the program was written for"
        }
        Reason::EmulatedNic => "the whole cost holds interrupts, whose number the emulator decides",
        Reason::MissedWork => "the traffic missed the program's work",
        Reason::UnlikePackets => "the arms didn't get the same packets",
        Reason::UnlikeEvents => "the arms lost different shares of the program's events",
        Reason::NotFollowed => "the packets that the program sent on weren't followed",
    }
}

/// A sentence for the cases that have advice, and one for each reason that others have none.
fn of_sweep(findings: &Findings) -> Vec<String> {
    let names = Names::of_cases(findings);
    let cases = findings.cases.iter().enumerate();
    let advice = cases
        .filter_map(|(index, case)| Some((index, case.advice.as_ref()?)))
        .collect_vec();
    let mut advised = Vec::new();
    let mut without = Vec::new();
    for &(index, advice) in &advice {
        match &advice.choice {
            Choice::Contest(contest) if contest.advises_leader() => advised.push((index, contest)),
            Choice::Contest(contest) => without.push((
                index,
                match contest.finding {
                    Finding::Disputed(..) => "the measures disagree",
                    _ => "the data can't tell which is the best",
                },
            )),
            Choice::Unopposed(_) if findings.cases[index].export_lacks_gro => without.push((
                index,
                "the program's export turns GRO off, as generic XDP does, so compare them under wire",
            )),
            Choice::Unopposed(_) => without.push((index, "only one arm qualifies")),
            Choice::Withheld(reason) => without.push((index, why_withheld(*reason))),
        }
    }
    let mut sentences = Vec::from_iter(of_leaders(&advised, &names));
    // Otherwise the names of the cases say which offloads each piece of advice is for.
    let has_one_answer = without.is_empty()
        && advised
            .iter()
            .map(|(_, contest)| contest.leader.arm.family())
            .all_equal();
    if has_one_answer
        || findings
            .cases
            .iter()
            .map(|case| case.params.offloads)
            .all_equal()
    {
        let advised_cases = advised.iter().map(|&(index, _)| &findings.cases[index]);
        sentences.extend(offloads(&advised_cases.collect_vec()));
    }
    sentences.extend(evidence_in_sweep(findings, &names));
    let is_dearer = |case: &Case| {
        case.advice
            .as_ref()
            .is_some_and(|advice| advice.over_forwarding.is_some())
    };
    let dearer = findings.cases.iter().positions(is_dearer).collect_vec();
    if !dearer.is_empty() {
        let cases = names.only_for(&dearer);
        sentences.push(format!(
            "The kernel's own forwarding takes less than any hook that qualifies{cases}."
        ));
    }
    for (why, members) in grouped(without) {
        sentences.push(format!("No advice{}: {why}.", names.only_for(&members)));
    }
    let left_out = advice.iter().filter_map(|(_, advice)| not_compared(advice));
    sentences.extend(left_out.unique().map(|arms| format!("{arms}.")));
    sentences
}

/// A sentence for each program, and one for the cases that need GRO off.
fn evidence_in_sweep(findings: &Findings, names: &Names) -> Vec<String> {
    let program_of = |case: &Case| {
        case.shown_params
            .get("program")
            .unwrap_or_default()
            .to_string()
    };
    let has_one_program = findings.cases.iter().map(program_of).all_equal();
    let of_program = |case: &Case| {
        let evidence = case.advice.as_ref()?.evidence.as_ref()?;
        let name = (!has_one_program).then(|| program_of(case));
        Some(of_evidence(evidence, name.as_deref()))
    };
    let needing = findings.cases.iter().positions(needs_gro_off).collect_vec();
    // The need is the program's, whatever the case in which it was found.
    let whose = if has_one_program {
        String::new()
    } else {
        names.only_for(&needing)
    };
    let about_gro = (!needing.is_empty()).then(|| format!("At tc, GRO must stay off{whose}."));
    about_gro
        .into_iter()
        .chain(findings.cases.iter().filter_map(of_program).unique())
        .collect()
}

/// Which of `cls_bpf` and `tcx` leads often changes from case to case within the noise. The sentence
/// then says "tc", and the table has each case's.
fn of_leaders(advised: &[(usize, &Contest)], names: &Names) -> Option<String> {
    let is_plain_tc = |label: &Label| {
        label.arm.family() == Some(Family::Tc) && label.arm != Hook::ClsBpfPull.into()
    };
    let leaders = || advised.iter().map(|(_, contest)| &contest.leader);
    let has_both = !leaders().filter(|leader| is_plain_tc(leader)).all_equal();
    let name = |leader: &Label| {
        if has_both && is_plain_tc(leader) {
            "tc".into()
        } else {
            leader.to_string()
        }
    };
    let with_equal = |contest: &Contest| {
        let is_tie = contest.finding == Finding::Same && contest.as_good.contains(&contest.rival);
        match (name(&contest.leader), is_tie.then(|| name(&contest.rival))) {
            (leader, Some(rival)) if rival != leader => format!("{leader} or, as good, {rival}"),
            (leader, _) => leader,
        }
    };
    let groups = grouped(
        advised
            .iter()
            .map(|&(index, contest)| (index, with_equal(contest))),
    );
    let clause = |(leader, members): &(String, Vec<usize>)| match names.only_for(members) {
        all if all.is_empty() => format!("{leader} in every case"),
        some => format!("{leader}{some}"),
    };
    let start = if leaders().next()?.arm.hook().is_some() {
        "Use"
    } else {
        "Send with"
    };
    Some(format!("{start} {}.", groups.iter().map(clause).join("; ")))
}

/// Each distinct value in order of first appearance, with the places that have it.
fn grouped<T: PartialEq>(all: impl IntoIterator<Item = (usize, T)>) -> Vec<(T, Vec<usize>)> {
    let mut groups: Vec<(T, Vec<usize>)> = Vec::new();
    for (place, value) in all {
        match groups.iter_mut().find(|(known, _)| *known == value) {
            Some((_, members)) => members.push(place),
            None => groups.push((value, vec![place])),
        }
    }
    groups
}

/// The command that writes a user's XDP program for tc, if one serves all of `cases` that advise a hook.
pub fn export_command(cases: &[Case]) -> Vec<Block> {
    let advice = cases.iter().filter_map(|case| case.advice.as_ref());
    let advising = advice.filter(|advice| advice.advises_leader());
    let exports: Option<Vec<&Export>> = advising.map(|advice| advice.export.as_ref()).collect();
    // One object goes to either of the plain tc hooks.
    let object = |export: &&Export| {
        (
            export.file.clone(),
            export.function.clone(),
            export.hook == Hook::ClsBpfPull,
        )
    };
    let exports = exports.filter(|all| all.iter().map(object).all_equal());
    let Some(Export {
        file,
        is_path_known,
        function,
        hook,
    }) = exports.and_then(|all| all.first().copied())
    else {
        return Vec::new();
    };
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
    let where_to = (!is_path_known).then(|| format!("In the folder that holds {file}:"));
    where_to
        .map(Block::Paragraph)
        .into_iter()
        .chain([Block::Command(command)])
        .collect()
}

/// The same run again, with GRO as well.
pub fn gro_command(findings: &Findings) -> Vec<Block> {
    if !findings.leave_gro_untried() {
        return Vec::new();
    }
    let line = &findings.sources[0].command;
    let command = Command::from_line(line).without_option(&["--offloads", "--output", "-o"]);
    let masks = [MASKED_ADDRESS, MASKED_NUMBER]
        .into_iter()
        .filter(|mask| line.contains(mask))
        .join(" and ");
    let mending = match masks.as_str() {
        "" => String::new(),
        masks => format!(", with your own in place of {masks}"),
    };
    vec![
        Block::Paragraph(format!(
            "A NIC has GRO on, and generic XDP turns it off. To measure that too{mending}:"
        )),
        Block::Command(command.and("--offloads wire,gro", &[])),
    ]
}
