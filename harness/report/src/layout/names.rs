//! Names cases by the settings that tell them apart, and the results or kernels that are compared.

use std::collections::HashMap;

use itertools::Itertools;

use super::numbers::number;
use super::windows::in_brief;
use crate::analysis::{ASKED, Case, Findings, Origin, Payload};
use hookbench_record::model::{Fact, Key, KeyValues};

/// Settings in the order in which people say them. The rest follow by name.
const ORDER: [&str; 9] = [
    "kernel", "nic", "traffic", "program", "link", "mtu", "size", "offloads", "cache",
];

/// Settings whose value says which setting it is.
const SELF_EXPLAINING: [&str; 6] = [
    "generator",
    "nic",
    "traffic",
    "program",
    "offloads",
    "tap-path",
];

pub fn ordered(params: &KeyValues) -> Vec<(&str, &str)> {
    let place = |name: &str| ORDER.iter().position(|known| *known == name);
    let all = params.iter().map(|(name, value)| (name.as_str(), value));
    all.sorted_by_key(|(name, _)| place(name).unwrap_or(ORDER.len()))
        .collect()
}

/// Every setting, as `name=value`.
pub fn in_full(params: &KeyValues) -> String {
    let pairs = ordered(params).into_iter();
    pairs
        .map(|(name, value)| format!("{name}={value}"))
        .join(" ")
}

pub fn title_of(findings: &Findings, case: &Case) -> String {
    match &of_sources(findings)[..] {
        [_] => in_full(&case.shown_params),
        names => format!(
            "{}: {}",
            names[case.source],
            in_full(&case.shown_params.without("kernel"))
        ),
    }
}

/// A fact about one source's machine. Where kernels differ in it, their cases have it.
pub fn fact_of(findings: &Findings, source: usize, fact: Fact) -> Option<String> {
    let mut cases = findings.cases.iter().filter(|case| case.source == source);
    let of_case = cases.find_map(|case| case.facts.get(fact.clone()));
    let environment = &findings.sources[source].environment;
    of_case.or(environment.get(fact)).map(String::from)
}

/// Kernels go by the numbers of their releases, if those tell them apart. Otherwise each source goes
/// by its file's name.
pub fn of_sources(findings: &Findings) -> Vec<String> {
    let sources = &findings.sources;
    let version = |source: usize| {
        let release = fact_of(findings, source, Fact::Kernel)?;
        let number = release
            .split(|c: char| c != '.' && !c.is_ascii_digit())
            .next()?;
        (sources[source].is_kernel && !number.is_empty()).then(|| number.to_string())
    };
    match (0..sources.len()).map(version).collect::<Option<Vec<_>>>() {
        Some(versions) if versions.iter().all_unique() => versions,
        _ => sources.iter().map(|source| source.name.clone()).collect(),
    }
}

/// Where the payload was, if that is the same in all of `cases`. Otherwise their names have it.
pub fn cache_state<'c>(cases: impl IntoIterator<Item = &'c Case>) -> Option<String> {
    let in_words = |case: &Case| {
        Some(match case.payload? {
            Payload::In(cache) => format!("cache {cache}"),
            Payload::Apart(distance) => format!("CPUs {} ns apart", number(distance)),
            Payload::AsFound => "cache as found".into(),
            Payload::Unknown => "cache unknown".into(),
        })
    };
    cases.into_iter().map(in_words).all_equal_value().ok()?
}

/// The title of a table of times or rates, with the cache state and the windows of its cases.
pub fn titled<'c>(title: impl Into<String>, cases: impl IntoIterator<Item = &'c Case>) -> String {
    titled_for(Key::ENTRY, title, cases)
}

/// The same for a table of this figure, which may have windows of its own.
pub fn titled_for<'c>(
    key: Key,
    title: impl Into<String>,
    cases: impl IntoIterator<Item = &'c Case>,
) -> String {
    let cases = cases.into_iter().collect_vec();
    let windows = in_brief(cases.iter().map(|case| case.origin_of(key)));
    with_notes(title, [cache_state(cases), windows])
}

/// The title of a table of counts, which no choice of windows touches.
pub fn titled_counts(title: &str, case: &Case) -> String {
    let windows = (case.origin != Origin::Ungauged).then(|| "all windows".into());
    with_notes(title, [cache_state([case]), windows])
}

pub fn with_notes<const N: usize>(title: impl Into<String>, notes: [Option<String>; N]) -> String {
    match notes.into_iter().flatten().join("; ").as_str() {
        "" => title.into(),
        notes => format!("{} ({notes})", title.into()),
    }
}

/// For each of some cases or rows, a word for each setting in which they vary, in one order.
pub struct Names {
    words: Vec<Vec<String>>,
}

impl Names {
    pub fn of_cases(findings: &Findings) -> Self {
        Self::of(findings, &findings.cases.iter().collect_vec())
    }

    /// A case may come several times, for the rows of its arms.
    pub fn of(findings: &Findings, cases: &[&Case]) -> Self {
        let mut all = KeyValues::default();
        for case in cases {
            for (name, value) in case.shown_params.without("kernel").iter() {
                all.set(name.strip_suffix(ASKED).unwrap_or(name), value);
            }
        }
        let sources = of_sources(findings);
        let mut names = Self {
            words: vec![Vec::new(); cases.len()],
        }
        .and(cases.iter().map(|case| sources[case.source].clone()));
        for (name, _) in ordered(&all) {
            if !follows_from_traffic(cases, name) {
                names = names.and(cases.iter().map(|case| word_for(case, name)));
            }
        }
        names
    }

    /// With one more word for each, unless it is the same for all.
    pub fn and(mut self, words: impl IntoIterator<Item = String>) -> Self {
        let words = words.into_iter().collect_vec();
        if !words.iter().all_equal() {
            for (own, word) in self.words.iter_mut().zip(words) {
                own.push(word);
            }
        }
        self
    }

    /// Empty if there is nothing to tell it from.
    pub fn name(&self, index: usize) -> String {
        self.words[index].join(" ")
    }

    pub fn all(&self) -> Vec<String> {
        (0..self.words.len())
            .map(|index| self.name(index))
            .collect()
    }

    /// Such as " for size=64". Empty if `members` are all that there are.
    pub fn only_for(&self, members: &[usize]) -> String {
        match self.describe(members) {
            description if description.is_empty() => description,
            description => format!(" for {description}"),
        }
    }

    /// Such as "parse, or payload with gro and size=64". `members` are places among the cases.
    /// Empty if they are none, or all that there are.
    pub fn describe(&self, members: &[usize]) -> String {
        if members.is_empty() || members.len() == self.words.len() {
            return String::new();
        }
        if self.words[0].is_empty() {
            return "some cases".into();
        }
        let mut left = members.to_vec();
        let mut rules: Vec<Vec<&str>> = Vec::new();
        while let Some(&case) = left.first() {
            let settings = self.deciding(case, members);
            left.retain(|&other| !self.agree(case, other, &settings));
            let words = settings
                .iter()
                .map(|&setting| self.words[case][setting].as_str());
            rules.push(words.collect());
        }
        let in_words = |words: &Vec<&str>| match &words[..] {
            [first, rest @ ..] if !rest.is_empty() => {
                format!("{first} with {}", rest.join(" and "))
            }
            _ => words.concat(),
        };
        let has_long_rule = rules.iter().any(|words| words.len() > 1);
        let rules: Vec<String> = rules.iter().map(in_words).collect();
        rules.join(if has_long_rule { ", or " } else { " or " })
    }

    /// For each setting, each case's word for it.
    pub fn settings(&self) -> impl Iterator<Item = Vec<&str>> {
        (0..self.words[0].len()).map(|setting| {
            self.words
                .iter()
                .map(|words| words[setting].as_str())
                .collect()
        })
    }

    /// The settings of `case` that no outsider shares all of, with none to spare.
    fn deciding(&self, case: usize, members: &[usize]) -> Vec<usize> {
        let mut settings: Vec<usize> = (0..self.words[case].len()).collect();
        let is_enough = |settings: &[usize]| {
            (0..self.words.len())
                .all(|other| members.contains(&other) || !self.agree(case, other, settings))
        };
        for spare in (0..settings.len()).rev() {
            let fewer: Vec<usize> = settings
                .iter()
                .copied()
                .filter(|&setting| setting != spare)
                .collect();
            if is_enough(&fewer) {
                settings = fewer;
            }
        }
        settings
    }

    fn agree(&self, a: usize, b: usize, settings: &[usize]) -> bool {
        settings
            .iter()
            .all(|&setting| self.words[a][setting] == self.words[b][setting])
    }
}

fn word_for(case: &Case, name: &str) -> String {
    let asked = format!("{name}{ASKED}");
    match (case.shown_params.get(name), case.shown_params.get(&asked)) {
        (Some(value), _) if SELF_EXPLAINING.contains(&name) => value.into(),
        (Some(value), _) => format!("{name}={value}"),
        (None, Some(value)) => format!("{asked}={value}"),
        (None, None) => format!("{name}=-"),
    }
}

/// Whether each kind of traffic has one value of this setting, which then adds nothing to a name.
fn follows_from_traffic(cases: &[&Case], name: &str) -> bool {
    let mut value_by_traffic = HashMap::new();
    name != "traffic"
        && cases.iter().all(|case| {
            let traffic = case.shown_params.get("traffic");
            let word = word_for(case, name);
            *value_by_traffic.entry(traffic).or_insert(word.clone()) == word
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn twelve_cases() -> Names {
        let mut words = Vec::new();
        for program in ["parse", "payload"] {
            for size in ["size=64", "size=512", "size=1514"] {
                for offloads in ["wire", "gro"] {
                    words.push([program, size, offloads].map(String::from).to_vec());
                }
            }
        }
        Names { words }
    }

    #[test]
    fn only_the_settings_that_decide_are_named() {
        let names = twelve_cases();
        assert_eq!(
            names.describe(&[0, 1, 2, 3, 4, 5, 7, 9, 11]),
            "parse or gro"
        );
        assert_eq!(names.describe(&[6, 8, 10]), "payload with wire");
        assert_eq!(names.describe(&Vec::from_iter(0..12)), "");
    }

    #[test]
    fn a_description_fits_exactly_its_cases() {
        let names = twelve_cases();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let members: Vec<usize> = (0..11).filter(|_| rng.bool()).collect();
            let text = names.describe(&members);
            let fits = |case: &usize| {
                let has = |word: &str| names.words[*case].iter().any(|own| own == word);
                let text = text.replace(',', "").replace(" and ", " with ");
                text.split(" or ").any(|rule| rule.split(" with ").all(has))
            };
            assert_eq!((0..12).filter(fits).collect::<Vec<_>>(), members, "{text}");
        }
    }
}
