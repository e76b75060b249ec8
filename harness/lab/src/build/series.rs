//! Chooses the patches to apply from an mbox or a folder: the newest revision of each series, in order.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use itertools::{Itertools, iproduct};

use super::diff::FileDiff;
use super::subject::{self, Revision};
use hookbench_base::terminal;

pub(super) const REMEDY: &str = "give each patch that you want as a --patch of its own";

/// One mail, or one file that isn't a mail. A cover letter has no diffs.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct KernelPatch {
    /// The mail's whole subject, or the file's name.
    pub name: String,
    /// What a result records: the subject without its tags, or the file's name.
    pub title: String,
    /// The address in `From`.
    pub author: Option<String>,
    /// The ids in `Message-ID`, `In-Reply-To` and `References`.
    pub thread: Vec<String>,
    pub diffs: Vec<FileDiff>,
}

impl KernelPatch {
    fn number(&self) -> Option<u32> {
        Some(subject::part(&self.name)?.0)
    }
}

/// The mails that were sent together. A mail without a number is a series by itself.
struct PatchSeries {
    revision: Revision,
    total: Option<u32>,
    mails: Vec<KernelPatch>,
}

impl PatchSeries {
    fn name(&self) -> &str {
        &self.mails[0].name
    }

    fn is_replaced_by(&self, newer: &Self) -> Result<bool> {
        if newer.revision <= self.revision {
            return Ok(false);
        }
        let pairs = || iproduct!(&self.mails, &newer.mails);
        let is_related = pairs()
            .any(|(a, b)| a.title == b.title || a.thread.iter().any(|id| b.thread.contains(id)));
        let is_ambiguous = if is_related {
            // An RFC may precede the first version for merging, or follow one while net-next is closed.
            self.revision.is_past_rfc && !newer.revision.is_past_rfc
        } else {
            self.revision.version != newer.revision.version
                && pairs().any(|(a, b)| a.author.is_some() && a.author == b.author)
        };
        let doubt = format!("can't tell whether {} replaces", newer.name());
        ensure!(!is_ambiguous, "{doubt} {}: {REMEDY}", self.name());
        // Authors often resend only the one patch that a review was about.
        ensure!(
            !is_related || newer.total.is_some() || self.total <= Some(1),
            "{doubt} one patch or all of its series: {REMEDY}"
        );
        Ok(is_related)
    }

    fn require_complete(&self) -> Result<()> {
        const MAX_LISTED: usize = 10;
        let total = self.total.unwrap_or_default();
        let with_diffs = self.mails.iter().filter(|mail| !mail.diffs.is_empty());
        let present: BTreeSet<u32> = with_diffs.filter_map(KernelPatch::number).collect();
        let missing = (1..=total).filter(|number| !present.contains(number));
        let missing = missing.take(MAX_LISTED).join(", ");
        ensure!(
            missing.is_empty(),
            "the series of {total} lacks part {missing}, or its diff. To apply only some, {REMEDY}"
        );
        Ok(())
    }
}

fn group(mails: Vec<KernelPatch>) -> Vec<PatchSeries> {
    let mut all: Vec<PatchSeries> = Vec::new();
    for mail in mails {
        let revision = subject::revision(&mail.name);
        let (number, total) = subject::part(&mail.name).unzip();
        // Several series in one file follow each other, so a repeated number starts the next.
        let has_room = |series: &&mut PatchSeries| {
            (series.revision, series.total) == (revision, total)
                && series.mails.iter().all(|known| known.number() != number)
        };
        if let Some(series) = all.iter_mut().rfind(has_room) {
            series.mails.push(mail);
            series.mails.sort_by_key(KernelPatch::number);
        } else if total.is_some() || !mail.diffs.is_empty() {
            // That leaves out mails such as a bot's report, which are no revision of anything.
            let mails = vec![mail];
            all.push(PatchSeries {
                revision,
                total,
                mails,
            });
        }
    }
    all
}

/// Leaves out cover letters and superseded revisions, and prints a note for each of the latter.
pub fn select(mails: Vec<KernelPatch>) -> Result<Vec<KernelPatch>> {
    let all = group(mails);
    let newest_first = Vec::from_iter(all.iter().sorted_by_key(|series| Reverse(series.revision)));
    let mut selected = Vec::new();
    'series: for series in &all {
        let has_several = series.mails.len() > 1;
        for newer in &newest_first {
            if series.is_replaced_by(newer)? {
                newer.require_complete()?;
                let rest = has_several.then_some(" and the rest of its series");
                let (old, rest, new) = (series.name(), rest.unwrap_or_default(), newer.name());
                terminal::note(format_args!("left out {old}{rest}, which {new} replaces"));
                continue 'series;
            }
        }
        // A single mail of a series was picked on purpose. Several must be all of it.
        if has_several {
            series.require_complete()?;
        }
        let with_diffs = series.mails.iter().filter(|mail| !mail.diffs.is_empty());
        selected.extend(with_diffs.cloned());
    }
    Ok(selected)
}
