//! The arms that may be recommended, in order of cost.

use super::{Analysed, warnings};
use crate::model::Key;
use crate::stats::Summary;

pub(super) struct Ranking<'c> {
    /// At least one, and the cheapest first.
    arms: Vec<&'c Summary<'c>>,
    /// The cost by which they are ranked.
    pub key: Key,
}

impl<'c> Ranking<'c> {
    /// Leaves out a mode whose frames arrived wrong.
    pub fn of_modes(case: &'c Analysed) -> Option<Self> {
        let sound = case
            .arms
            .iter()
            .filter(|summary| warnings::faults(summary.arm).is_empty());
        Self::by(Key::PER_PACKET, sound.collect())
    }

    pub fn by(key: Key, choices: Vec<&'c Summary<'c>>) -> Option<Self> {
        let mut costs = Vec::new();
        for summary in choices {
            if let Some(cost) = summary.value(key)
                && !summary.label().is_null_control()
            {
                costs.push((cost, summary));
            }
        }
        if costs.is_empty() {
            return None;
        }
        costs.sort_by(|(a, _), (b, _)| a.total_cmp(b));
        Some(Self {
            arms: costs.into_iter().map(|(_, summary)| summary).collect(),
            key,
        })
    }

    pub fn arms(&self) -> impl Iterator<Item = &'c Summary<'c>> {
        self.arms.iter().copied()
    }

    pub fn best(&self) -> &'c Summary<'c> {
        self.arms[0]
    }

    /// Whether the data can't tell `other` from the best.
    pub fn is_tied(&self, other: &Summary) -> bool {
        let difference = other.minus(self.best(), self.key);
        difference.is_none_or(|difference| !difference.differs())
    }

    /// The labels of the best and of those that are tied with it.
    pub fn winners(&self) -> Vec<String> {
        let tied = self.arms.iter().filter(|summary| self.is_tied(summary));
        tied.map(|summary| summary.label().to_string()).collect()
    }

    /// The cheapest arm that is not tied with the best.
    pub fn first_loser(&self) -> Option<&'c Summary<'c>> {
        self.arms
            .iter()
            .copied()
            .find(|summary| !self.is_tied(summary))
    }

    /// The best arm of the other family of hooks, or else the runner-up.
    pub fn rival(&self) -> Option<&'c Summary<'c>> {
        let family = self.best().label().arm.family();
        let of_other_family = self
            .arms
            .iter()
            .find(|other| other.label().arm.family() != family);
        of_other_family.or(self.arms.get(1)).copied()
    }
}
