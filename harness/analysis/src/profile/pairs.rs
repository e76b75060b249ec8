//! Which arms' profiles are compared.

use itertools::Itertools;

use super::arm::ProfiledArm;
use super::copy::ARMS_WITHOUT_COPY;
use super::diff::{ArmPair, ProfileDiff};
use crate::case::CaseFindings;
use crate::change::Tier;
use crate::matching::{Counterparts, are_comparable};
use hookbench_record::model::{ArmName, Hook, Key, Mode, Question};

pub fn diffs(
    arms: &[ProfiledArm],
    cases: &[CaseFindings],
    question: Question,
    matched: &[Counterparts],
) -> Vec<ProfileDiff> {
    let mut pairs = Vec::new();
    // Each arm of a later result is compared with the same arm of the first.
    for (before, after) in arms.iter().cartesian_product(arms) {
        let matches =
            |of: &Counterparts| of.first.index == before.id.case && of.contains(after.case);
        if after.case.source > 0
            && before.id.label == after.id.label
            && matched.iter().any(matches)
            && are_comparable(before.case, after.case, Key::ENTRY)
        {
            pairs.push((Tier::Secondary, [before, after]));
        }
    }
    for of_case in arms.chunk_by(|a, b| a.id.case == b.id.case) {
        let main = main_pair(of_case, &cases[of_case[0].id.case], question);
        for [earlier, later] in of_case.iter().array_combinations() {
            let ranked = |sides| Some((tier_within_case(sides, main, question)?, sides));
            let ranked = ranked([earlier, later]).or_else(|| ranked([later, earlier]));
            let ranked = ranked.filter(|_| matched.is_empty());
            pairs.push(ranked.unwrap_or((Tier::CsvOnly, [later, earlier])));
        }
    }
    // Whoever asks whether anything changed reads every arm's table for one answer.
    let is_in_family = |tier| question == Question::DidItChange && tier != Tier::CsvOnly;
    let family = pairs.iter().filter(|(tier, _)| is_in_family(*tier)).count();
    let diffs = pairs.into_iter().filter_map(|(tier, sides)| {
        let family = if is_in_family(tier) { family } else { 1 };
        ArmPair { sides, family }.diff(tier)
    });
    let mut diffs = diffs.collect_vec();
    if question == Question::DidItChange {
        promote_the_most_changed(&mut diffs);
    }
    diffs
}

/// The arm that the others are compared with, and the one whose difference from it is the answer.
fn main_pair<'p>(
    arms: &'p [ProfiledArm],
    case: &CaseFindings,
    question: Question,
) -> Option<[&'p ArmName; 2]> {
    let labels = || arms.iter().map(|arm| &arm.id.label);
    let find = |wanted: &ArmName| labels().find(|label| *label == wanted);
    let of_the_copy = || {
        let without = ARMS_WITHOUT_COPY.map(ArmName::of).iter().find_map(find)?;
        Some([without, find(&ArmName::of(Hook::Xdpgeneric))?])
    };
    let of_the_ranking = || {
        Some([
            find(&case.ranking()?.leader)?,
            find(&case.ranking()?.rival)?,
        ])
    };
    let base = case.reference().and_then(|arm| find(&arm.label));
    let base = base.or(labels().next())?;
    let with_base = |other: &'p ArmName| (other != base).then_some([base, other]);
    let any_two = labels().find_map(with_base);
    let preferred = match question {
        Question::CostOfCopy => of_the_copy(),
        // Plain UDP is the baseline that reviewers ask for.
        Question::WhichMode => find(&ArmName::of(Mode::Udp))
            .and_then(with_base)
            .or(any_two),
        _ => None,
    };
    preferred.or_else(of_the_ranking).or(any_two)
}

/// `None` unless a report shows the two as before and after, in this order.
fn tier_within_case(
    sides: [&ProfiledArm; 2],
    main: Option<[&ArmName; 2]>,
    question: Question,
) -> Option<Tier> {
    let [before, after] = sides.map(|arm| &arm.id.label);
    if question == Question::DidItChange {
        (!after.is_baseline() && *before == after.for_baseline()).then_some(Tier::Secondary)
    } else if main? == [before, after] {
        Some(Tier::Primary)
    } else {
        (main?[0] == before).then_some(Tier::Secondary)
    }
}

/// Where none has changed, the first that has a program.
fn promote_the_most_changed(diffs: &mut [ProfileDiff]) {
    let merit = |diff: &ProfileDiff| {
        let of_lines = diff.lines.as_ref().map_or(0.0, |lines| lines.excess());
        let has_program = diff.after.label.arm != Hook::None.into();
        (of_lines + diff.functions.excess(), has_program)
    };
    let shown = diffs.iter_mut().filter(|diff| diff.tier == Tier::Secondary);
    let shown = shown.map(|diff| (merit(diff), diff));
    // Of equals, `max_by` takes the last.
    let best = shown
        .rev()
        .max_by(|(a, _), (b, _)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
    if let Some((_, diff)) = best {
        diff.tier = Tier::Primary;
    }
}
