//! Names cases by the settings that tell them apart, and the results or kernels that are compared.

use itertools::Itertools;

use super::numbers::framed;
use hookbench_analysis::{ASKED, CaseFindings, Findings};
use hookbench_record::model::{Fact, KeyValues};

/// Options in the order in which people say them. The rest follow by name.
const ORDER: [&str; 9] = [
    "kernel", "nic", "traffic", "program", "link", "mtu", "size", "offloads", "cache",
];

/// Options whose value says which option it is.
const SELF_EXPLAINING: [&str; 6] = [
    "generator",
    "nic",
    "traffic",
    "program",
    "offloads",
    "tap-path",
];

/// Every setting as `name=value`, or by its value alone if it is among `bare`.
pub fn settings(params: &KeyValues, bare: &[&str]) -> String {
    let each = ordered(params).map(|(name, value)| setting(name, value, bare));
    each.format(" ").to_string()
}

fn setting(name: &str, value: &str, bare: &[&str]) -> String {
    match bare.contains(&name) {
        true => value.into(),
        false => format!("{name}={value}"),
    }
}

fn ordered(params: &KeyValues) -> impl Iterator<Item = (&String, &str)> {
    let rank = |name: &str| ORDER.iter().take_while(|known| **known != name).count();
    params.iter().sorted_by_key(|(name, _)| rank(name))
}

pub fn title_of(findings: &Findings, case: &CaseFindings) -> String {
    let rest = case.shown_without(|params| params.kernel = None);
    match &of_sources(findings)[..] {
        [_] => settings(&case.shown_params, &[]),
        names => format!("{}: {}", names[case.source], settings(&rest, &[])),
    }
}

/// A fact about one source's machine. Where kernels differ in it, their cases have it.
pub fn fact_of(findings: &Findings, source: usize, fact: Fact) -> Option<&str> {
    let mut cases = findings.cases.iter().filter(|case| case.source == source);
    let of_case = cases.find_map(|case| case.facts.get(fact.clone()));
    of_case.or(findings.sources[source].environment.get(fact))
}

/// Kernels go by their version numbers, if those tell them apart. Otherwise each source goes by its
/// file's name.
pub fn of_sources(findings: &Findings) -> Vec<String> {
    let sources = &findings.sources;
    let version = |source: usize| {
        let release = fact_of(findings, source, Fact::Kernel)?;
        let number = release.split(|c| !matches!(c, '.' | '0'..='9')).next()?;
        (sources[source].is_kernel && !number.is_empty()).then(|| number.to_string())
    };
    match (0..sources.len()).map(version).collect::<Option<Vec<_>>>() {
        Some(versions) if versions.iter().all_unique() => versions,
        _ => sources.iter().map(|source| source.name.clone()).collect(),
    }
}

/// Such as " for size=64", among the cases of its own source. Empty where there is no other.
pub fn for_case(findings: &Findings, case: usize) -> String {
    let peers = findings.cases_where(|of| of.source == findings.cases[case].source);
    let name = Names::of(findings, peers.iter().copied()).name(case - peers[0]);
    framed(" for ", &name, "")
}

/// For each of some cases or rows, a word for each setting in which they vary, in one order.
pub struct Names {
    words: Vec<Vec<String>>,
}

impl Names {
    pub fn of_cases(findings: &Findings) -> Self {
        Self::of(findings, 0..findings.cases.len())
    }

    /// A case may come several times, for the rows of its arms.
    pub fn of(findings: &Findings, cases: impl IntoIterator<Item = usize>) -> Self {
        let cases = Vec::from_iter(cases.into_iter().map(|case| &findings.cases[case]));
        let mut all = KeyValues::default();
        for case in &cases {
            for (name, value) in case.shown_without(|of| of.kernel = None).iter() {
                all.set(name.strip_suffix(ASKED).unwrap_or(name), value);
            }
        }
        let sources = of_sources(findings);
        let words = vec![Vec::new(); cases.len()];
        let mut names = Self { words }.and(cases.iter().map(|case| &sources[case.source]));
        for (name, _) in ordered(&all) {
            if !follows_from_traffic(&cases, name) {
                names = names.and(cases.iter().map(|case| word_for(case, name)));
            }
        }
        names
    }

    /// With one more word for each, unless it is the same for all.
    pub fn and(mut self, words: impl Iterator<Item: ToString>) -> Self {
        let words = words.map(|word| word.to_string()).collect_vec();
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
        self.words.iter().map(|words| words.join(" ")).collect()
    }

    /// Such as " for size=64". Empty if `members` are all that there are.
    pub fn only_for(&self, members: &[usize]) -> String {
        framed(" for ", &self.describe(members), "")
    }

    /// The same, or else " in every case".
    pub fn only_for_or_all(&self, members: &[usize]) -> String {
        let some = Some(self.only_for(members)).filter(|text| !text.is_empty());
        some.unwrap_or(" in every case".into())
    }

    /// Such as "parse, or payload with gro and size=64", for the cases with these indexes.
    /// Empty if they are none, or all that there are.
    pub fn describe(&self, members: &[usize]) -> String {
        if members.is_empty() || members.len() == self.words.len() {
            return String::new();
        }
        if self.words[0].is_empty() {
            return "some cases".into();
        }
        let mut left = members.to_vec();
        let mut rules = Vec::new();
        let mut separator = " or ";
        while let Some(&case) = left.first() {
            let settings = self.deciding(case, members);
            left.retain(|&other| !self.agree(case, other, &settings));
            let mut words = settings.iter().map(|&setting| &*self.words[case][setting]);
            let first = words.next().unwrap_or_default();
            rules.push(first.to_string() + &framed(" with ", &words.join(" and "), ""));
            if settings.len() > 1 {
                separator = ", or ";
            }
        }
        rules.join(separator)
    }

    /// For each setting, each case's word for it.
    pub fn settings(&self) -> impl Iterator<Item = Vec<&str>> {
        let column = |setting: usize| self.words.iter().map(|of| &*of[setting]).collect();
        (0..self.words[0].len()).map(column)
    }

    /// A minimal set of the settings of `case` that no case outside `members` shares in full.
    fn deciding(&self, case: usize, members: &[usize]) -> Vec<usize> {
        let outsiders = (0..self.words.len()).filter(|other| !members.contains(other));
        let mut settings = Vec::from_iter(0..self.words[case].len());
        for index in (0..settings.len()).rev() {
            let setting = settings.remove(index);
            if outsiders.clone().any(|of| self.agree(case, of, &settings)) {
                settings.insert(index, setting);
            }
        }
        settings
    }

    fn agree(&self, a: usize, b: usize, settings: &[usize]) -> bool {
        let (a, b) = (&self.words[a], &self.words[b]);
        settings.iter().all(|&setting| a[setting] == b[setting])
    }
}

fn word_for(case: &CaseFindings, name: &str) -> String {
    let asked = format!("{name}{ASKED}");
    match (case.shown_params.get(name), case.shown_params.get(&asked)) {
        (Some(value), _) => setting(name, value, &SELF_EXPLAINING),
        (None, Some(value)) => format!("{asked}={value}"),
        (None, None) => format!("{name}=-"),
    }
}

/// Whether each kind of traffic has one value of this setting, which then adds nothing to a name.
fn follows_from_traffic(cases: &[&CaseFindings], name: &str) -> bool {
    let traffic = |case: &CaseFindings| case.params.traffic.as_ref().map(ToString::to_string);
    let pairs = cases
        .iter()
        .map(|case| (traffic(case), word_for(case, name)));
    name != "traffic" && pairs.unique().map(|(traffic, _)| traffic).all_unique()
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
