//! The paired ratios with which an answer begins.

use itertools::Itertools;

use super::figures;
use crate::names::Names;
use crate::numbers::{self, framed, percent_bound, percent_margin};
use hookbench_analysis::stats::{Estimate, Significance};
use hookbench_analysis::{CaseFindings, CopyCost, Findings, Headline, WindowSource};
use hookbench_record::model::{ArmName, Hook, Key, Offloads, Question};

/// With more cases than this, only the table and the CSV compare the arms.
const MAX_CASES_IN_A_SENTENCE: usize = 4;
/// Likewise for cases in which other arms are compared, or another one leads.
const MAX_COMPARISONS_IN_A_SENTENCE: usize = 2;

pub fn of(findings: &Findings) -> Option<String> {
    let names = Names::of_cases(findings);
    let is_one_answer = findings.deciding().count() == 1;
    // One answer may rest on two cases, with GRO off and on. Only the first has the hooks on equal terms.
    let is_wire = |case: &&CaseFindings| case.params.offloads == Some(Offloads::Wire);
    let is_of_gro_off = is_one_answer && findings.cases.len() > 1;
    let which = |case: &CaseFindings| match is_one_answer {
        true => String::new(),
        false => framed(" for ", &names.name(case.index), ""),
    };
    let cases = findings
        .cases
        .iter()
        .filter(|case| !is_of_gro_off || is_wire(case));
    let costs = cases
        .clone()
        .filter_map(|case| Some((case, case.headline.as_ref()?)));
    let costs = costs.collect_vec();
    let entries = cases.filter_map(|case| Some((case, entry_ratio(case)?)));
    let entries = entries
        .filter(|_| findings.question == Question::CostOfCopy)
        .collect_vec();
    if costs.len().max(entries.len()) > MAX_CASES_IN_A_SENTENCE {
        return None;
    }
    let is_alike = |a: &(&CaseFindings, &Headline), b: &(&CaseFindings, &Headline)| {
        let key = |(case, of): &(&CaseFindings, &Headline)| {
            (
                case.cost,
                of.arm.clone(),
                of.versus.clone(),
                of.excess.estimate.value > 0.0,
            )
        };
        key(a) == key(b) && a.1.excess.differs() && b.1.excess.differs()
    };
    let mut clauses = Vec::new();
    for alike in costs.chunk_by(is_alike) {
        let (case, first) = alike[0];
        let mut clause = of_cost(case, first) + &which(case);
        for (case, next) in &alike[1..] {
            clause += &format!(", {}{}", amount(next), which(case));
        }
        clauses.push(clause);
    }
    if clauses.len() > MAX_COMPARISONS_IN_A_SENTENCE {
        return None;
    }
    if let Some(((case, first), rest)) = entries.split_first() {
        let further = rest
            .iter()
            .map(|(case, ratio)| format!(", {}{}", factor(*ratio), which(case)));
        let further: String = further.collect();
        clauses.push(format!(
            "the copy makes entry p50 {} times as long{}{further}",
            factor(*first),
            which(case)
        ));
    }
    let is_probed = findings
        .cases
        .iter()
        .any(|case| case.origin != WindowSource::Unprobed);
    let basis = if is_probed {
        "paired, all windows"
    } else {
        "paired"
    };
    let text = Some(clauses.join("; ")).filter(|text| !text.is_empty())?;
    // An arm's name stays as it is typed.
    let text = match text.split_once(' ') {
        _ if is_of_gro_off => format!("With GRO off, {text}"),
        Some(("generic", rest)) => format!("Generic {rest}"),
        Some(("the", rest)) => format!("The {rest}"),
        _ => text,
    };
    Some(format!("{text} ({basis})."))
}

/// Only where the copy is shown to cost something, against the arm that lacks it.
fn entry_ratio(case: &CaseFindings) -> Option<Estimate> {
    let linearization = case.linearization.as_ref().filter(|of| !of.is_estimate)?;
    let [with, without] = linearization.arms.each_ref().map(|arm| case.labelled(arm));
    let ratio = with?.over(without?, Key::ENTRY)?;
    let has_cost = matches!(linearization.headline, CopyCost::Is(cost) if cost.differs());
    (has_cost && ratio.margin.is_some()).then_some(ratio)
}

fn factor(ratio: Estimate) -> String {
    let margin = numbers::margin(ratio, |margin| format!("{:.2}", margin.max(0.01)));
    format!("{:.2} +/- {margin}", ratio.value)
}

fn of_cost(case: &CaseFindings, headline: &Headline) -> String {
    let Headline {
        arm,
        versus,
        excess,
    } = headline;
    let [arm, versus] = [arm, versus].map(name);
    let figure = figures::what_is_taken(case.cost, case.unit);
    match (excess.significance(), excess.estimate.bound()) {
        (Significance::Equivalent, Some(bound)) => {
            format!(
                "{arm} is within {} of {versus} in {figure}",
                percent_bound(100.0 * bound)
            )
        }
        (Significance::Differs, _) => {
            format!("{arm} takes {} {figure} than {versus}", amount(headline))
        }
        _ => {
            let change = excess.estimate.times(100.0);
            let margin = numbers::margin(change, percent_margin);
            format!(
                "{arm} can't be told from {versus} in {figure}, at {:+.1}% +/- {margin}",
                change.value
            )
        }
    }
}

fn amount(headline: &Headline) -> String {
    let change = headline.excess.estimate.times(100.0);
    let direction = if change.value > 0.0 { "more" } else { "less" };
    let margin = numbers::margin(change, percent_margin);
    format!("{:.1}% +/- {margin} {direction}", change.value.abs())
}

fn name(arm: &ArmName) -> String {
    match *arm == ArmName::of(Hook::Xdpgeneric) {
        true => "generic XDP".into(),
        false => arm.to_string(),
    }
}
