//! What generic XDP's copy costs, and whether a driver's skbs need it.

use itertools::Itertools;

use super::figures;
use crate::names::Names;
use crate::numbers::{self, as_list, framed, number, percent, with_margin};
use crate::titles;
use hookbench_analysis::stats::{Estimate, Significance};
use hookbench_analysis::{CaseFindings, CopyCost, Copying, Findings};
use hookbench_record::model::Fact;

/// With more cases than this, a sentence gives the range of their costs and not each one.
const MAX_COSTS_IN_A_SENTENCE: usize = 4;

pub fn of(findings: &Findings) -> Vec<String> {
    let sentences = match &findings.cases[..] {
        [case] => [cost_in(case), copying_in(case)],
        _ => [costs_in_sweep(findings), copying_in_sweep(findings)],
    };
    sentences.into_iter().flatten().collect()
}

fn subject(is_estimate: bool) -> &'static str {
    match is_estimate {
        true => "By estimate, linearization",
        false => "Linearization",
    }
}

/// Which figure the cost is.
fn which(cases: &[&CaseFindings]) -> String {
    let lengths = cases
        .iter()
        .map(|of| of.linearization.as_ref()?.merged_length);
    let lengths: Option<Vec<f64>> = lengths.collect();
    let parts = [
        Some("receiver p50".into()),
        lengths.map(|all| format!("merged skbs of {} B", numbers::range(all, number))),
        titles::cache_state(cases),
        titles::windows_used(cases),
    ];
    format!("({})", parts.iter().flatten().join(", "))
}

fn cost_in(case: &CaseFindings) -> Option<String> {
    let linearization = case.linearization.as_ref()?;
    let none_to_give = |why: &str| format!("There is no linearization cost to give: {why}.");
    Some(match linearization.headline {
        CopyCost::NeverCopied => {
            "There is no linearization cost: generic XDP had no need to copy.".into()
        }
        CopyCost::StandInDelayed => {
            none_to_give("its estimate rests on cls_bpf, and something else ran ahead of that")
        }
        CopyCost::UnlikePackets => none_to_give("the arms had different packets"),
        CopyCost::StillCopied(share) => {
            let arm = &linearization.arms[1];
            let share = percent(share);
            none_to_give(&format!(
                "{arm} still copied {share} of the receiver's skbs"
            ))
        }
        CopyCost::Is(cost) if cost.estimate.margin.is_none() => {
            "Too few rounds to tell what linearization costs.".into()
        }
        CopyCost::Is(cost) => {
            let subject = subject(linearization.is_estimate);
            let start = match cost.significance() {
                Significance::Differs => &format!("{subject} costs"),
                Significance::Equivalent => &format!("{subject} costs nothing within the margin:"),
                Significance::Inconclusive => "The data can't tell what linearization costs:",
            };
            let amount = with_margin(cost.estimate);
            let cycles = cost
                .differs()
                .then(|| figures::or_cycles(case, cost.estimate));
            let cycles = cycles.unwrap_or_default();
            format!(
                "{start} {amount} {} per skb{cycles} {}.",
                case.unit,
                which(&[case])
            )
        }
    })
}

pub fn reasons(copying: &Copying) -> Vec<String> {
    let headroom = copying.short_headroom.map(number);
    let reasons = [
        headroom.map(|bytes| format!("{bytes} B headroom")),
        copying.is_nonlinear.then(|| "non-linear".into()),
        copying.is_cloned.then(|| "cloned".into()),
    ];
    reasons.into_iter().flatten().collect()
}

fn copying_in(case: &CaseFindings) -> Option<String> {
    let copying = case.copying.as_ref()?;
    let driver = case.facts.get(Fact::Driver).unwrap_or("this driver");
    let share = percent(copying.share);
    let why = framed(" (", &as_list(reasons(copying)), ")");
    Some(format!(
        "On {driver}, generic XDP copied {share} of the skbs{why}."
    ))
}

fn copying_in_sweep(findings: &Findings) -> Option<String> {
    let names = Names::of_cases(findings);
    let clauses = [(true, "copies"), (false, "needs no copy")].map(|(is_common, verb)| {
        let cases =
            findings.cases_where(|of| of.copying.iter().any(|of| of.is_common == is_common));
        (!cases.is_empty()).then(|| format!("{verb}{}", names.only_for_or_all(&cases)))
    });
    let clauses = clauses.iter().flatten().join(", and ");
    (!clauses.is_empty()).then(|| format!("Generic XDP {clauses}."))
}

fn costs_in_sweep(findings: &Findings) -> Option<String> {
    let names = Names::of_cases(findings);
    let cases = findings.cases.iter().collect_vec();
    // For each case without a significant cost, whether it is shown to have none.
    let mut costs = Vec::new();
    let mut are_free = Vec::new();
    let mut is_estimate = false;
    for case in &cases {
        let Some(linearization) = &case.linearization else {
            continue;
        };
        is_estimate |= linearization.is_estimate;
        match linearization.headline {
            CopyCost::Is(cost) if cost.differs() => costs.push((case.index, cost.estimate)),
            CopyCost::Is(cost) => are_free.push(cost.is_equivalent()),
            other => are_free.push(matches!(other, CopyCost::NeverCopied)),
        }
    }
    let others_are_free = are_free.into_iter().reduce(|a, b| a && b);
    let each = |&(case, cost): &(usize, Estimate)| {
        let cycles = cases[case]
            .in_cycles(cost)
            .map(|cycles| number(cycles.value));
        let cycles = framed(" (", &cycles.unwrap_or_default(), " cycles)");
        format!("{}{cycles} for {}", with_margin(cost), names.name(case))
    };
    let amounts = match costs.len() {
        0 if others_are_free? => {
            return Some("Linearization costs nothing in any case, within the margins.".into());
        }
        0 => return Some("The data doesn't tell what linearization costs.".into()),
        1..=MAX_COSTS_IN_A_SENTENCE => costs.iter().map(each).join("; "),
        _ => ranges(&names, costs),
    };
    let rest = match others_are_free {
        None => "",
        Some(true) => "; nothing in the other cases",
        Some(false) => "; the data doesn't tell it for the other cases",
    };
    let subject = subject(is_estimate);
    let unit = findings.unit();
    let which = which(&cases);
    Some(format!(
        "{subject} costs, in {unit} per skb {which}: {amounts}{rest}."
    ))
}

/// Ranges of costs, one for each value of a setting where that keeps them apart.
fn ranges(names: &Names, mut costs: Vec<(usize, Estimate)>) -> String {
    costs.sort_by(|a, b| a.1.value.total_cmp(&b.1.value));
    let range = |of: &[(usize, Estimate)]| numbers::range(of.iter().map(|of| of.1.value), number);
    for words in names.settings() {
        let parts = Vec::from_iter(costs.chunk_by(|a, b| words[a.0] == words[b.0]));
        let value = |part: &&[(usize, Estimate)]| words[part[0].0];
        let are_few = (2..=MAX_COSTS_IN_A_SENTENCE).contains(&parts.len());
        if are_few && parts.iter().map(value).all_unique() {
            let clause = |part: &&[_]| format!("{} for {}", range(part), value(part));
            return parts.iter().map(clause).join("; ");
        }
    }
    range(&costs)
}

/// The cost against the frame's size.
pub fn fits(findings: &Findings) -> impl Iterator<Item = String> {
    let names = Names::of_cases(findings);
    let unit = findings.unit();
    findings.fits.iter().map(move |(cases, fit)| {
        let count = cases.len();
        let which = names.only_for(cases);
        let intercept = with_margin(fit.intercept);
        let slope = fit.slope.value;
        let margin = numbers::margin(fit.slope, |margin| format!("{margin:.3}"));
        let residual = match count {
            ..=2 => String::new(),
            _ => format!(", and misses a point by up to {}", number(fit.max_residual)),
        };
        format!(
            "A line through the {count} sizes{which} gives {intercept} {unit}, plus {slope:.3} +/- \
             {margin} a byte{residual}."
        )
    })
}
