//! A case's rounds with their statistics: what the rest of the analysis works on.

use super::labels::{Labels, Untrue};
use super::shares::are_merged;
use super::windows::{self, Chosen, Rule};
use crate::stats::{Batches, Estimate, Series, Summary, rounds_by_distance};
use hookbench_record::model::{
    Arm, Key, KeyValues, Kind, Label, Link, Offloads, Params, ProgramName, Side, Unit,
};
use hookbench_record::{Case, Condition, Counts, Outcome, Record, Warning};

/// A case whose rounds had several distances between their CPUs becomes one of these for each.
pub struct Measured<'a> {
    /// The place of `record` among those that are analysed together.
    pub source: usize,
    pub record: &'a Record,
    pub case: &'a Case,
    /// The case's settings that took effect.
    pub params: Params,
    /// See [`Labels::shown_params`]. Where rounds are shown apart by distance, it has that too.
    pub shown_params: KeyValues,
    pub untrue: Vec<Untrue>,
    /// The arms' least and greatest median length, if they had different traffic.
    pub unlike_lengths: Option<[f64; 2]>,
    pub arms: Vec<Summary<'a>>,
    /// The rounds that count.
    pub batches: Batches,
    pub windows: Chosen,
    pub distance: Option<Estimate>,
    /// The fair measure of the time from the marker to the return. It is the same for every case of a result.
    pub span: Key,
}

impl<'a> Measured<'a> {
    pub fn all(source: usize, record: &'a Record, rule: &Rule) -> Vec<Self> {
        let mut all = Vec::new();
        for case in &record.cases {
            let mut groups = rounds_by_distance(&case.distances);
            if groups.is_empty() {
                groups.push((0..case.rounds()).collect());
            }
            for rounds in &groups {
                let mut measured = Self::new(source, record, case, rounds, rule);
                if groups.len() > 1 {
                    let distance = measured.distance.map(|found| found.value.round() as u64);
                    measured.shown_params.set_if_some("distance", distance);
                }
                all.push(measured);
            }
        }
        // A median over merged skbs is no cost per packet.
        if all.iter().flat_map(Self::receiver_counts).any(are_merged) {
            for measured in &mut all {
                measured.span = Key::PER_WIRE_PACKET;
            }
        }
        all
    }

    fn new(
        source: usize,
        record: &'a Record,
        case: &'a Case,
        rounds: &[usize],
        rule: &Rule,
    ) -> Self {
        let chosen = rule.choose(case, rounds);
        let batches = windows::batches(record, case, rounds, chosen);
        let midpoint = |round| {
            case.distances
                .get(round)
                .map(|[a, b]: &[f64; 2]| a.midpoint(*b))
        };
        let distances: Vec<_> = (0..case.rounds()).map(midpoint).collect();
        let Labels {
            params,
            shown_params,
            untrue,
            unlike_lengths,
        } = Labels::of(case);
        Self {
            source,
            record,
            case,
            arms: Summary::of_case(case, &params, &record.clock, &batches, chosen.choice),
            params,
            shown_params,
            untrue,
            unlike_lengths,
            windows: chosen,
            distance: Series::mean_of(&batches, &distances).map(|series| series.estimate()),
            batches,
            span: Key::TOTAL,
        }
    }

    pub fn unit(&self) -> Unit {
        self.record.clock.unit
    }

    /// The fair measure of how much gets through.
    pub fn throughput(&self) -> Key {
        // Where a packet may be an skb of any size, only bits compare.
        let counts_skbs = self.params.offloads == Some(Offloads::Tso)
            || (self.record.kind == Kind::Run && self.params.link == Some(Link::Dev));
        match self.unit() {
            Unit::Ns if counts_skbs => Key::BPS,
            unit => Key::throughput(unit),
        }
    }

    /// The names of its file and function. A built-in program has no file.
    pub fn users_program(&self) -> Option<(String, String)> {
        match self.params.program.clone()? {
            ProgramName::BuiltIn(_) => None,
            ProgramName::Users { file, function } => Some((file, function)),
        }
    }

    pub fn labelled(&self, label: &Label) -> Option<&Summary<'a>> {
        self.arms.iter().find(|summary| summary.label() == label)
    }

    /// The arm's first occurrence.
    pub fn arm(&self, arm: impl Into<Arm>) -> Option<&Summary<'a>> {
        self.labelled(&Label::of(arm))
    }

    /// The receiver's counts in each arm that has them.
    pub fn receiver_counts(&self) -> impl Iterator<Item = Counts> {
        let arms = self.arms.iter();
        arms.filter_map(|summary| summary.counts(Side::Receiver))
    }

    pub fn conditions(&self) -> impl Iterator<Item = Condition> {
        self.record.warnings.iter().filter_map(Warning::condition)
    }

    /// Those that its own kernel gave.
    pub fn kernel_warnings(&self) -> impl Iterator<Item = &'a Warning> + use<'a> {
        let own = self.params.kernel.clone();
        let all = self.record.warnings.iter().filter(move |warning| {
            !matches!(warning, Warning::OnKernel { kernel, .. } if Some(kernel) != own.as_ref())
        });
        let all = all.map(Warning::without_kernel);
        all.filter(|warning| matches!(warning, Warning::KernelWarned { .. }))
    }

    /// Those of each arm, in each run.
    pub fn outcomes(&self) -> impl Iterator<Item = &'a Outcome> {
        self.case.arms.iter().flat_map(|arm| &arm.outcomes)
    }

    /// Whether the program sent packets on, and nothing counted what came out. So it is on an
    /// existing device, and in a result that has no outcomes.
    pub fn sends_on_unwatched(&self) -> bool {
        let came_out = |summary: &Summary| summary.value(Key::FAR_END_PPS) > Some(0.0);
        let sends_on = |counts: Counts| counts.tx > 0 || counts.redirect > 0;
        self.receiver_counts().any(sends_on)
            && self.outcomes().next().is_none()
            && !self.arms.iter().any(came_out)
    }
}

/// The share of the receiver's skbs that an arm copied.
pub fn copied_share(summary: &Summary) -> Option<f64> {
    let counts = summary.counts(Side::Receiver)?;
    Some(counts.share(counts.copied))
}
