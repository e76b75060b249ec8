//! Which of the mails of an mbox or a folder to apply: the newest revision of each series, in order.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::diff::FileDiff;
use super::mbox::Origin;

#[derive(Debug, Clone, PartialEq)]
pub struct Patch {
    /// The mail's subject, or the file's name.
    pub name: String,
    /// What a result calls it: any subject that it has, without the tags, or the file's name.
    pub subject: String,
    pub origin: Origin,
    pub diffs: Vec<FileDiff>,
}

#[derive(Debug)]
pub struct Selected {
    /// Without cover letters.
    pub patches: Vec<Patch>,
    /// The name of each series that is left out, and of the one that replaces it.
    pub superseded: Vec<(String, String)>,
}

const REMEDY: &str = "give each patch that you want as a --patch of its own";

/// From the oldest to the newest, but see [`Series::is_replaced_by`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Revision {
    version: u32,
    is_past_rfc: bool,
    is_resent: bool,
}

/// The words of `[PATCH v4 2/3] [net]`, in lower case.
fn tags(subject: &str) -> impl Iterator<Item = String> {
    let tags = subject.split('[').skip(1);
    let tags = tags.filter_map(|rest| Some(rest.split_once(']')?.0));
    tags.flat_map(|tag| tag.split([' ', ',', '\u{a0}']))
        .map(str::to_lowercase)
}

impl Revision {
    fn of(subject: &str) -> Self {
        let version = |word: String| {
            word.trim_start_matches("patch")
                .strip_prefix('v')?
                .parse()
                .ok()
        };
        Self {
            version: tags(subject).find_map(version).unwrap_or(1),
            is_past_rfc: !tags(subject).any(|word| word.starts_with("rfc")),
            is_resent: tags(subject).any(|word| ["resend", "repost"].contains(&&*word)),
        }
    }
}

impl Patch {
    /// The 2 and the 3 of `[PATCH v4 2/3]`.
    fn position(&self) -> Option<(u32, u32)> {
        tags(&self.name).find_map(|word| {
            let (number, total) = word.split_once('/')?;
            number.parse().ok().zip(total.parse().ok())
        })
    }

    fn revision(&self) -> Revision {
        Revision::of(&self.name)
    }
}

/// For the subjects in a text that can't be taken apart into mails, such as an archive's page.
pub fn require_one_revision(subjects: &[String]) -> Result<()> {
    ensure!(
        subjects
            .iter()
            .map(|subject| Revision::of(subject))
            .all_equal(),
        "it holds several revisions of a series: save the thread as an mbox, or {REMEDY}"
    );
    Ok(())
}

/// The mails that were sent together. One without a number stands alone.
struct Series(Vec<Patch>);

impl Series {
    fn name(&self) -> &str {
        &self.0[0].name
    }

    fn total(&self) -> Option<u32> {
        Some(self.0[0].position()?.1)
    }

    /// Several series in one file follow each other, so a number that comes again begins the next.
    fn takes(&self, mail: &Patch) -> bool {
        mail.position()
            .is_some_and(|(_, total)| self.total() == Some(total))
            && self.0[0].revision() == mail.revision()
            && self
                .0
                .iter()
                .all(|known| known.position() != mail.position())
    }

    /// An RFC may come before the first version for merging, or after one while net-next is closed.
    fn is_replaced_by(&self, other: &Self) -> Result<bool> {
        let [older, newer] = [self, other].map(|series| series.0[0].revision());
        if newer <= older {
            return Ok(false);
        }
        let any_pair = |are_so: fn(&Patch, &Patch) -> bool| {
            let mut pairs = self.0.iter().cartesian_product(&other.0);
            pairs.any(|(own, theirs)| are_so(own, theirs))
        };
        let is_related = any_pair(|a, b| {
            a.subject == b.subject
                || a.origin
                    .thread
                    .iter()
                    .any(|id| b.origin.thread.contains(id))
        });
        let has_same_author =
            any_pair(|a, b| a.origin.author.is_some() && a.origin.author == b.origin.author);
        let is_in_doubt = match is_related {
            true => older.is_past_rfc && !newer.is_past_rfc,
            false => has_same_author && older.version != newer.version,
        };
        ensure!(
            !is_in_doubt,
            "can't tell whether {} replaces {}: {REMEDY}",
            other.name(),
            self.name()
        );
        // Authors often send again just the one patch that a review was about.
        ensure!(
            !is_related || other.total().is_some() || self.total() <= Some(1),
            "can't tell whether {} replaces one patch or all of its series: {REMEDY}",
            other.name()
        );
        Ok(is_related)
    }

    fn require_every_part(&self) -> Result<()> {
        const MOST_NAMED: usize = 10;
        let total = self.total().unwrap_or_default();
        let present: BTreeSet<u32> = self
            .0
            .iter()
            .filter_map(|mail| Some(mail.position()?.0))
            .collect();
        let missing = (1..=total).filter(|number| !present.contains(number));
        match missing.take(MOST_NAMED).join(", ") {
            missing if missing.is_empty() => Ok(()),
            missing => bail!(
                "the series of {total} lacks part {missing}. To apply only some, give each as a --patch of its own"
            ),
        }
    }
}

pub fn select(mails: Vec<Patch>) -> Result<Selected> {
    let mut all: Vec<Series> = Vec::new();
    for mail in mails {
        match all.iter_mut().rfind(|series| series.takes(&mail)) {
            Some(series) => series.0.push(mail),
            None => all.push(Series(vec![mail])),
        }
    }
    for series in &mut all {
        series.0.sort_by_key(Patch::position);
    }
    let mut selected = Selected {
        patches: Vec::new(),
        superseded: Vec::new(),
    };
    // A mail with no diff and no number, such as a bot's report, is no revision of anything.
    all.retain(|series| series.total().is_some() || !series.0[0].diffs.is_empty());
    let newest_first = || {
        all.iter()
            .sorted_by_key(|series| series.0[0].revision())
            .rev()
    };
    for series in &all {
        let mut verdicts = newest_first().map(|other| Ok((series.is_replaced_by(other)?, other)));
        let replacement: Option<Result<_>> =
            verdicts.find(|verdict| !matches!(verdict, Ok((false, _))));
        if let Some((_, newer)) = replacement.transpose()? {
            newer.require_every_part()?;
            let rest = if series.0.len() > 1 {
                " and the rest of its series"
            } else {
                ""
            };
            selected
                .superseded
                .push((format!("{}{rest}", series.name()), newer.name().into()));
            continue;
        }
        // One mail alone was picked on purpose. Several of a series must be all of it.
        if series.0.len() > 1 {
            series.require_every_part()?;
        }
        let with_diffs = series.0.iter().filter(|mail| !mail.diffs.is_empty());
        selected.patches.extend(with_diffs.cloned());
    }
    Ok(selected)
}
