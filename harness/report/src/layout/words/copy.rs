//! What generic XDP's copy costs, and whether a driver's skbs need it.

use itertools::Itertools;

use crate::analysis::{Answer, Case, CopyCost, CopyReason, Copying, Estimate, Findings, Used};
use crate::layout::names::{self, Names};
use crate::layout::numbers::{self, as_list, number, percent};
use hookbench_record::model::Fact;

/// With more cases than this, a sentence gives the range of their costs and not each one.
const MOST_COSTS_IN_A_SENTENCE: usize = 4;

pub fn of(findings: &Findings) -> Vec<String> {
    let sentences = match &findings.cases[..] {
        [case] => [cost_in(case), copying_in(case)],
        _ => {
            let names = Names::of_cases(findings);
            [
                costs_in_sweep(findings, &names),
                copying_in_sweep(findings, &names),
            ]
        }
    };
    sentences.into_iter().flatten().collect()
}

fn subject(is_estimate: bool) -> &'static str {
    if is_estimate {
        "By estimate, linearization"
    } else {
        "Linearization"
    }
}

/// Which figure the cost is.
fn which(cases: &[Case]) -> String {
    let lengths = cases
        .iter()
        .map(|case| case.linearization.as_ref()?.merged_length);
    let lengths: Option<Vec<f64>> = lengths.collect();
    let mut used = cases.iter().map(|case| Some(case.origin.gauged()?.used));
    let windows = match used.all_equal_value() {
        Ok(Some(Used::SharedCore)) => Some("shared core".into()),
        Ok(Some(Used::All)) => Some("all windows".into()),
        _ => None,
    };
    let parts = [
        Some("receiver p50".into()),
        lengths.map(|all| format!("merged skbs of {} B", numbers::range(all, number))),
        names::cache_state(cases),
        windows,
    ];
    format!("({})", parts.into_iter().flatten().join(", "))
}

fn cost_in(case: &Case) -> Option<String> {
    let linearization = case.linearization.as_ref()?;
    let cost = match linearization.headline {
        CopyCost::Is(cost) => cost,
        CopyCost::NeverCopied => {
            return Some("There is no linearization cost: generic XDP had no need to copy.".into());
        }
        CopyCost::StandInDelayed => {
            return Some("There is no linearization cost to give: its estimate rests on cls_bpf, and something else ran ahead of that.".into());
        }
        CopyCost::UnlikePackets => {
            return Some(
                "There is no linearization cost to give: the arms had different packets.".into(),
            );
        }
        CopyCost::StillCopied(share) => {
            return Some(format!(
                "There is no linearization cost to give: {} still copied {} of the receiver's skbs.",
                linearization.arms[1],
                percent(share)
            ));
        }
    };
    let subject = subject(linearization.is_estimate);
    let amount = numbers::with_margin(cost.estimate);
    let amount = format!(
        "{amount} {} per skb {}",
        case.unit,
        which(std::slice::from_ref(case))
    );
    Some(match cost.answer() {
        _ if cost.estimate.margin.is_none() => {
            "Too few rounds to tell what linearization costs.".into()
        }
        Answer::Differs => format!("{subject} costs {amount}."),
        Answer::Same => format!("{subject} costs nothing within the margin: {amount}."),
        Answer::CannotTell => format!("The data can't tell what linearization costs: {amount}."),
    })
}

pub fn reasons(copying: &Copying) -> Vec<String> {
    let in_words = |reason: &CopyReason| match reason {
        CopyReason::Headroom(bytes) => format!("{} B headroom", number(*bytes)),
        CopyReason::NonLinear => "non-linear".into(),
        CopyReason::Cloned => "cloned".into(),
    };
    copying.reasons.iter().map(in_words).collect()
}

fn copying_in(case: &Case) -> Option<String> {
    let copying = case.copying.as_ref()?;
    let driver = case.facts.get(Fact::Driver).unwrap_or("this driver");
    let why = match &reasons(copying)[..] {
        [] => String::new(),
        reasons => format!(" ({})", as_list(reasons)),
    };
    let share = percent(copying.share);
    Some(format!(
        "On {driver}, generic XDP copied {share} of the skbs{why}."
    ))
}

fn copying_in_sweep(findings: &Findings, names: &Names) -> Option<String> {
    let clause = |(is_the_rule, verb)| {
        let is_so = |case: &Case| {
            case.copying
                .as_ref()
                .is_some_and(|found| found.is_the_rule == is_the_rule)
        };
        let members = findings.cases.iter().positions(is_so).collect_vec();
        let cases = match names.only_for(&members) {
            all if all.is_empty() => " in every case".into(),
            some => some,
        };
        (!members.is_empty()).then(|| format!("{verb}{cases}"))
    };
    let clauses = [(true, "copies"), (false, "needs no copy")]
        .into_iter()
        .filter_map(clause);
    let clauses = clauses.collect_vec();
    (!clauses.is_empty()).then(|| format!("Generic XDP {}.", clauses.join(", and ")))
}

fn costs_in_sweep(findings: &Findings, names: &Names) -> Option<String> {
    let cases = findings.cases.iter().enumerate();
    let measured = cases
        .filter_map(|(index, case)| Some((index, case.linearization.as_ref()?)))
        .collect_vec();
    let shown = measured
        .iter()
        .map(|(index, found)| Some((*index, found.headline.shown()?)));
    let costs = shown.flatten().collect_vec();
    let mut others = measured
        .iter()
        .map(|(_, found)| found.headline)
        .filter(|cost| cost.shown().is_none());
    let others_cost_nothing = others.all(CopyCost::is_nothing);
    let amounts = match costs.len() {
        0 if measured.is_empty() => return None,
        0 if others_cost_nothing => {
            return Some("Linearization costs nothing in any case, within the margins.".into());
        }
        0 => return Some("The data doesn't tell what linearization costs.".into()),
        1..=MOST_COSTS_IN_A_SENTENCE => {
            let each = |&(index, cost)| {
                format!("{} for {}", numbers::with_margin(cost), names.name(index))
            };
            costs.iter().map(each).join("; ")
        }
        _ => ranges(names, costs.clone()),
    };
    let subject = subject(measured.iter().any(|(_, found)| found.is_estimate));
    let rest = match (costs.len() < measured.len(), others_cost_nothing) {
        (false, _) => "",
        (true, true) => "; nothing in the other cases",
        (true, false) => "; the data doesn't tell it for the other cases",
    };
    let (unit, which) = (findings.unit(), which(&findings.cases));
    Some(format!(
        "{subject} costs, in {unit} per skb {which}: {amounts}{rest}."
    ))
}

/// Ranges of costs, one for each value of a setting where that keeps them apart.
fn ranges(names: &Names, mut costs: Vec<(usize, Estimate)>) -> String {
    costs.sort_by(|a, b| a.1.value.total_cmp(&b.1.value));
    let range = |part: &[(usize, Estimate)]| {
        numbers::range(part.iter().map(|(_, cost)| cost.value), number)
    };
    for words in names.settings() {
        let parts = costs
            .chunk_by(|a, b| words[a.0] == words[b.0])
            .collect_vec();
        let values = parts.iter().map(|part| words[part[0].0]).collect_vec();
        if (2..=MOST_COSTS_IN_A_SENTENCE).contains(&parts.len()) && values.iter().all_unique() {
            let each = parts.iter().zip(values);
            return each
                .map(|(part, value)| format!("{} for {value}", range(part)))
                .join("; ");
        }
    }
    range(&costs)
}

/// The cost against the frame's size.
pub fn lines(findings: &Findings, names: &Names) -> Vec<String> {
    let mut sentences = Vec::new();
    for (cases, line) in &findings.lines {
        let slope_margin = line
            .slope
            .margin
            .map_or("?".into(), |margin| format!("{margin:.3}"));
        let mut sentence = format!(
            "A line through the {} sizes{} gives {} {}, plus {:.3} +/- {slope_margin} a byte",
            cases.len(),
            names.only_for(cases),
            numbers::with_margin(line.at_zero),
            findings.unit(),
            line.slope.value
        );
        if cases.len() > 2 {
            sentence += &format!(", and misses a point by up to {}", number(line.worst_miss));
        }
        sentences.push(sentence + ".");
    }
    sentences
}
