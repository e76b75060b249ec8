//! Finds each case of the first result in the others.

use anyhow::{Result, bail};
use itertools::Itertools;

use super::case_stats::CaseStats;
use super::windows::WindowSet;
use crate::stats::is_same_distance;
use hookbench_record::model::{Key, KeyValues};

type CaseRef<'c> = &'c CaseStats<'c>;

/// A case of the first result, and its counterpart in each of the others.
pub struct Counterparts<'c> {
    pub first: CaseRef<'c>,
    pub later: Vec<Option<CaseRef<'c>>>,
}

impl<'c> Counterparts<'c> {
    pub fn present(&self) -> impl Iterator<Item = CaseRef<'c>> + Clone {
        let later = self.later.iter().flatten().copied();
        std::iter::once(self.first).chain(later)
    }

    pub fn contains(&self, case: &CaseStats) -> bool {
        self.present().any(|own| own.index == case.index)
    }
}

/// `names` are the results'. Fails if one has nothing in common with the first. Also gives the reason if
/// none of some result's figures can be compared with the first's.
pub fn match_cases<'c>(
    cases: &'c [CaseStats<'c>],
    names: &[&str],
) -> Result<(Vec<Counterparts<'c>>, Option<String>)> {
    let of_source = |source| Vec::from_iter(cases.iter().filter(|case| case.source == source));
    let firsts = of_source(0);
    let first_name = names[0];
    let unmatched = |&first| Counterparts {
        first,
        later: Vec::new(),
    };
    let mut matched = firsts.iter().map(unmatched).collect_vec();
    let mut incomparable = None;
    for (source, name) in names.iter().enumerate().skip(1) {
        let others = of_source(source);
        let mut pairs = Vec::new();
        for (row, other) in matched.iter_mut().zip(counterparts(&firsts, &others)) {
            row.later.push(other);
            let other = other.filter(|other| share_an_arm(row.first, other));
            pairs.extend(other.map(|other| (row.first, other)));
        }
        let Some(&(before, after)) = pairs.first() else {
            let pairs = firsts.iter().cartesian_product(&others);
            let each = pairs.map(|(a, b)| differences([a, b], [first_name, name]));
            let why = each.min_by_key(Vec::len).unwrap_or_default().join("; ");
            bail!("{first_name} and {name} have no case and arm in common: {why}");
        };
        if !pairs.iter().any(|(a, b)| are_comparable(a, b, Key::ENTRY)) {
            let [before, after] = [before, after].map(state_of_core);
            incomparable.get_or_insert(format!(
                "the core is {before} in {first_name} and {after} in {name}, so the two aren't \
                 compared: measure again, or give --windows all"
            ));
        }
    }
    matched.retain(|row| row.later.iter().any(Option::is_some));
    Ok((matched, incomparable))
}

/// For each of `firsts`, the one of `others` with equal settings. Failing any, and if there are equally
/// many, the one with the same index. Cases at different distances are never matched.
fn counterparts<'c>(firsts: &[CaseRef], others: &[CaseRef<'c>]) -> Vec<Option<CaseRef<'c>>> {
    let by_settings = |a: &CaseRef| {
        let mut others = others.iter().copied();
        others.find(|b| are_equally_far(a, b) && settings(a) == settings(b))
    };
    let found = firsts.iter().map(by_settings).collect_vec();
    if found.iter().any(Option::is_some) || firsts.len() != others.len() {
        return found;
    }
    let pairs = firsts.iter().zip(others);
    pairs
        .map(|(a, &b)| are_equally_far(a, b).then_some(b))
        .collect()
}

/// A clause for each thing that keeps two cases from being counterparts.
fn differences([a, b]: [CaseRef; 2], [first, second]: [&str; 2]) -> Vec<String> {
    let mismatches = settings(a).mismatches(&settings(b)).into_iter();
    let mut all = Vec::from_iter(mismatches.map(|of| (of.name, [of.first, of.second])));
    if !are_equally_far(a, b) {
        let distances = [a, b].map(|case| case.distance.map_or(0.0, |of| of.value));
        let distances = distances.map(|distance| format!("{distance:.0} ns"));
        all.push(("the distance between the CPUs".into(), distances));
    }
    if !share_an_arm(a, b) {
        let arms = [a, b].map(|case| case.arms.iter().map(|arm| arm.label).join(","));
        all.push(("the list of arms".into(), arms));
    }
    let clause = |(name, [a, b]): (String, [String; 2])| {
        format!("{name} is {a} in {first} and {b} in {second}")
    };
    all.into_iter().map(clause).collect()
}

/// What must be equal in two cases for one to be the other's counterpart.
fn settings(case: &CaseStats) -> KeyValues {
    case.settings_without(|params| params.kernel = None)
}

fn share_an_arm(a: &CaseStats, b: &CaseStats) -> bool {
    a.arms.iter().any(|arm| b.labelled(arm.label).is_some())
}

/// Whether they have this figure from like windows.
pub fn are_comparable(a: &CaseStats, b: &CaseStats, key: Key) -> bool {
    let [a, b] = [a.windows, b.windows].map(|windows| windows.origin_of(key));
    a.is_comparable_with(b)
}

fn state_of_core(case: &CaseStats) -> String {
    match case.windows.origin.probe() {
        Some(probe) if probe.used == WindowSet::Quiet => "quiet".into(),
        Some(probe) => format!("shared ({}% quiet)", (100.0 * probe.quiet_share).floor()),
        None => "not probed".into(),
    }
}

fn are_equally_far(a: &CaseStats, b: &CaseStats) -> bool {
    let both = a.distance.zip(b.distance);
    both.is_none_or(|(a, b)| is_same_distance(a.value, b.value))
}
