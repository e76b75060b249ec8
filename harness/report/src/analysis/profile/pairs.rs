//! Which arms' profiles are set against each other.

use itertools::Itertools;

use super::Profiled;
use super::contrast::{Contrast, Pair, Rank};
use super::copy::SPARING;
use crate::analysis::advice::Advice;
use crate::analysis::case::Case;
use hookbench_record::model::{Hook, Label, Mode, Question};

pub(super) fn contrasts(
    arms: &[Profiled],
    cases: &[Case],
    question: Question,
    matched: &[Vec<Option<usize>>],
) -> Vec<Contrast> {
    let mut pairs = across(arms, matched);
    let is_across = !matched.is_empty();
    for of_case in arms.chunk_by(|a, b| a.of.case == b.of.case) {
        let main = main_pair(of_case, &cases[of_case[0].of.case], question);
        for [earlier, later] in of_case.iter().array_combinations() {
            let (rank, sides) = if is_across {
                (Rank::Listed, [later, earlier])
            } else {
                within(earlier, later, main, question)
            };
            pairs.push(Pair {
                sides,
                rank,
                among: 1,
            });
        }
    }
    // Whoever asks whether anything changed reads every arm's table for one answer.
    let shown = pairs
        .iter()
        .filter(|pair| pair.rank != Rank::Listed)
        .count();
    for pair in &mut pairs {
        if question == Question::DidItChange && pair.rank != Rank::Listed {
            pair.among = shown;
        }
    }
    let mut contrasts = pairs.into_iter().filter_map(Pair::contrast).collect_vec();
    if question == Question::DidItChange {
        promote_the_most_changed(&mut contrasts);
    }
    contrasts
}

/// Each arm of a later result against the same arm of the first.
fn across<'p, 'a>(arms: &'p [Profiled<'a>], matched: &[Vec<Option<usize>>]) -> Vec<Pair<'p, 'a>> {
    let is_counterpart = |before: &Profiled, after: &Profiled| {
        let mut rows = matched.iter().filter(|row| row[0] == Some(before.of.case));
        before.of.label == after.of.label
            && rows.any(|row| row[1..].contains(&Some(after.of.case)))
            && before
                .case
                .windows
                .origin
                .is_like(after.case.windows.origin)
    };
    let pairs = arms.iter().cartesian_product(arms);
    let pairs = pairs.filter(|(before, after)| is_counterpart(before, after));
    let pair = |sides: (&'p Profiled<'a>, &'p Profiled<'a>)| Pair {
        sides: sides.into(),
        rank: Rank::Further,
        among: 1,
    };
    pairs.map(pair).collect()
}

/// The arm that the others are set against, and the one whose difference from it is the answer.
fn main_pair<'p>(arms: &'p [Profiled], case: &Case, question: Question) -> Option<[&'p Label; 2]> {
    let labels = || arms.iter().map(|arm| &arm.of.label);
    let find = |wanted: &Label| labels().find(|label| *label == wanted);
    let of_the_copy = || {
        let sparing = SPARING.map(Label::of);
        Some([
            sparing.iter().find_map(find)?,
            find(&Label::of(Hook::Xdpgeneric))?,
        ])
    };
    let of_the_contest = || {
        let contest = case.advice.as_ref().and_then(Advice::contest)?;
        Some([find(&contest.leader)?, find(&contest.rival)?])
    };
    let of_any_two = || {
        let base = case.reference().and_then(|arm| find(&arm.label));
        let base = base.or(labels().next())?;
        Some([base, labels().find(|label| *label != base)?])
    };
    // Plain UDP is the baseline that reviewers ask for.
    let against_udp = || {
        let ([base, _], udp) = (of_any_two()?, find(&Label::of(Mode::Udp))?);
        (base != udp).then_some([base, udp])
    };
    let preferred = match question {
        Question::CostOfCopy => of_the_copy(),
        Question::WhichMode => against_udp().or_else(of_any_two),
        _ => None,
    };
    preferred.or_else(of_the_contest).or_else(of_any_two)
}

/// The rank of two arms of one case, and the two as before and after.
fn within<'p, 'a>(
    earlier: &'p Profiled<'a>,
    later: &'p Profiled<'a>,
    main: Option<[&Label; 2]>,
    question: Question,
) -> (Rank, [&'p Profiled<'a>; 2]) {
    for sides in [[earlier, later], [later, earlier]] {
        let [before, after] = sides.map(|arm| &arm.of.label);
        if question == Question::DidItChange {
            if !after.is_baseline() && *before == after.for_baseline() {
                return (Rank::Further, sides);
            }
        } else if main == Some([before, after]) {
            return (Rank::Headline, sides);
        } else if main.is_some_and(|[base, _]| base == before) {
            return (Rank::Further, sides);
        }
    }
    (Rank::Listed, [later, earlier])
}

/// Where none has changed, the first that has a program.
fn promote_the_most_changed(contrasts: &mut [Contrast]) {
    let merit = |contrast: &Contrast| {
        let of_parts = contrast.parts.as_ref().map_or(0.0, |parts| parts.weight());
        let has_program = contrast.after.label.arm != Hook::None.into();
        (of_parts + contrast.functions.weight(), has_program)
    };
    let shown = contrasts.iter_mut().filter(|of| of.rank == Rank::Further);
    let by_merit = |a: &&mut Contrast, b: &&mut Contrast| {
        let [(a, a_has_program), (b, b_has_program)] = [merit(a), merit(b)];
        a.total_cmp(&b).then(a_has_program.cmp(&b_has_program))
    };
    // Of equals, `max_by` takes the last.
    if let Some(contrast) = shown.rev().max_by(by_merit) {
        contrast.rank = Rank::Headline;
    }
}
