//! Names some of a sweep's cases by the fewest settings that tell them from the rest.

use super::{Analysed, setup};

/// For each case, a word for each setting that the sweep varies, in one order.
pub(super) struct Grouping {
    words: Vec<Vec<String>>,
}

impl Grouping {
    pub fn of(cases: &[Analysed]) -> Self {
        Self {
            words: setup::telling_words(cases),
        }
    }

    /// Such as "parse, or payload with gro and size=64". `members` are places among the cases.
    pub fn describe(&self, members: &[usize]) -> String {
        if members.len() == self.words.len() {
            return "every case".into();
        }
        let mut left = members.to_vec();
        let mut rules: Vec<Vec<&str>> = Vec::new();
        while let Some(&case) = left.first() {
            let settings = self.deciding(case, members);
            left.retain(|&other| !self.agree(case, other, &settings));
            let words = settings
                .iter()
                .map(|&setting| self.words[case][setting].as_str());
            rules.push(words.filter(|word| !word.is_empty()).collect());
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

    /// Each distinct key in order of first appearance, with the description of its cases.
    pub fn by<K: PartialEq>(
        &self,
        keyed: impl IntoIterator<Item = (usize, K)>,
    ) -> Vec<(K, String)> {
        let mut groups: Vec<(K, Vec<usize>)> = Vec::new();
        for (case, key) in keyed {
            match groups.iter_mut().find(|(known, _)| *known == key) {
                Some((_, members)) if members.contains(&case) => {}
                Some((_, members)) => members.push(case),
                None => groups.push((key, vec![case])),
            }
        }
        groups
            .into_iter()
            .map(|(key, members)| (key, self.describe(&members)))
            .collect()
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
        // A case that lacks a setting has no word for it, so a rule can't rest on that alone.
        let is_enough = |settings: &[usize]| {
            let named: Vec<usize> = settings
                .iter()
                .copied()
                .filter(|&setting| !self.words[case][setting].is_empty())
                .collect();
            (0..self.words.len())
                .all(|other| members.contains(&other) || !self.agree(case, other, &named))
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

#[cfg(test)]
mod tests {
    use super::*;

    fn twelve_cases() -> Grouping {
        let mut words = Vec::new();
        for program in ["parse", "payload"] {
            for size in ["size=64", "size=512", "size=1514"] {
                for offloads in ["wire", "gro"] {
                    words.push([program, size, offloads].map(String::from).to_vec());
                }
            }
        }
        Grouping { words }
    }

    #[test]
    fn only_the_settings_that_decide_are_named() {
        let grouping = twelve_cases();
        assert_eq!(
            grouping.describe(&[0, 1, 2, 3, 4, 5, 7, 9, 11]),
            "parse or gro"
        );
        assert_eq!(grouping.describe(&[6, 8, 10]), "payload with wire");
        assert_eq!(grouping.describe(&Vec::from_iter(0..12)), "every case");
    }

    #[test]
    fn a_description_fits_exactly_its_cases() {
        let grouping = twelve_cases();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let members: Vec<usize> = (0..11).filter(|_| rng.bool()).collect();
            let text = grouping.describe(&members);
            let fits = |case: &usize| {
                let has = |word: &str| grouping.words[*case].iter().any(|own| own == word);
                let text = text.replace(',', "").replace(" and ", " with ");
                text.split(" or ").any(|rule| rule.split(" with ").all(has))
            };
            assert_eq!((0..12).filter(fits).collect::<Vec<_>>(), members, "{text}");
        }
    }
}
