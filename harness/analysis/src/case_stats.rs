//! A case's rounds with their statistics: what the rest of the analysis works on.

use super::settings::{self, RefutedSetting};
use super::shares::any_are_merged;
use super::windows::{WindowPolicy, WindowSelection};
use crate::stats::{ArmStats, Batches, BinFilter, Estimate, Series, rounds_by_distance};
use hookbench_record::model::{
    Arm, ArmName, Family, Key, KeyValues, Kind, Link, Offloads, Params, ProgramName, Traffic, Unit,
};
use hookbench_record::{Case, Condition, Counts, Outcome, Record, Warning};

/// A case whose rounds had several distances between their CPUs becomes one of these for each.
pub struct CaseStats<'a> {
    /// Among the cases of all the results that are analysed together.
    pub index: usize,
    /// The index of `record` among those results.
    pub source: usize,
    pub record: &'a Record,
    pub result: &'a Case,
    /// The case's settings that took effect.
    pub params: Params,
    /// The same as text, with those that didn't, and with the distance where rounds are split by it.
    pub shown_params: KeyValues,
    pub refuted: Vec<RefutedSetting>,
    /// The lowest and highest of the arms' median lengths, if they had different traffic.
    pub unlike_lengths: Option<[f64; 2]>,
    pub arms: Vec<ArmStats<'a>>,
    /// The rounds that count.
    pub batches: Batches,
    pub windows: WindowSelection,
    pub distance: Option<Estimate>,
    /// The fair measure of the time from the marker to the return. It is the same for every case of a result.
    pub span: Key,
}

impl<'a> CaseStats<'a> {
    pub fn all(records: &[&'a Record]) -> Vec<Self> {
        let policy = WindowPolicy::of(records);
        let mut all = Vec::new();
        for (source, record) in records.iter().enumerate() {
            let start = all.len();
            for case in &record.cases {
                let mut groups = rounds_by_distance(&case.distances);
                if groups.is_empty() {
                    groups.push((0..case.rounds()).collect());
                }
                for rounds in &groups {
                    let mut stats = Self::new(all.len(), source, record, case, rounds, &policy);
                    if let Some(distance) = stats.distance.filter(|_| groups.len() > 1) {
                        let distance = distance.value.round() as u64;
                        stats.shown_params.set("distance", distance);
                    }
                    all.push(stats);
                }
            }
            // A median over merged skbs is not a cost per packet.
            let own = &mut all[start..];
            if own.iter().flat_map(Self::receivers).any(any_are_merged) {
                own.iter_mut()
                    .for_each(|case| case.span = Key::PER_WIRE_PACKET);
            }
        }
        all
    }

    fn new(
        index: usize,
        source: usize,
        record: &'a Record,
        case: &'a Case,
        rounds: &[usize],
        policy: &WindowPolicy,
    ) -> Self {
        let windows = policy.select(record, case, rounds);
        let batches = windows.batches(record, case, rounds);
        let midpoint = |round: usize| case.distances.get(round).map(|[a, b]| a.midpoint(*b));
        let distances = Vec::from_iter((0..case.rounds()).map(midpoint));
        let check = settings::SettingsCheck::new(case);
        let (params, refuted) = check.split();
        Self {
            index,
            source,
            record,
            result: case,
            arms: ArmStats::of_case(case, &params, &record.clock, &batches, windows.filter),
            shown_params: settings::as_text(&params, &refuted),
            params,
            refuted,
            unlike_lengths: check.unlike_lengths(),
            windows,
            distance: Series::mean_of(&batches, &distances).map(|series| series.estimate()),
            batches,
            span: Key::TOTAL,
        }
    }

    /// Its arms' figures again, from other batches or windows.
    pub fn rebatched(&self, batches: &Batches, filter: BinFilter) -> Vec<ArmStats<'a>> {
        let clock = &self.record.clock;
        ArmStats::of_case(self.result, &self.params, clock, batches, filter)
    }

    /// Its arms' figures over all windows, with a batch for each block. The machine's drift cancels out
    /// of their ratios.
    pub fn arms_for_ratios(&self) -> Vec<ArmStats<'a>> {
        let batches = Batches::new(self.result, &self.batches.groups.concat());
        let filter = self.windows.filter.over_all_windows();
        self.rebatched(&batches.by_single_blocks(self.result), filter)
    }

    /// The settings that were asked for as text, without those that `clear` removes.
    pub fn settings_without(&self, clear: fn(&mut Params)) -> KeyValues {
        let mut rest = self.params.clone();
        clear(&mut rest);
        settings::as_text(&rest, &self.refuted)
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

    /// A veth with GRO on costs generic XDP more, which a NIC doesn't.
    pub fn slows_generic_xdp(&self) -> bool {
        (self.params.link, self.params.offloads) == (Some(Link::Veth), Some(Offloads::Gro))
    }

    pub fn has_users_program(&self) -> bool {
        matches!(self.params.program, Some(ProgramName::Users { .. }))
    }

    pub fn written_for(&self) -> Family {
        self.result.written_for.unwrap_or(Family::Xdp)
    }

    pub fn traffic_is(&self, test: fn(&Traffic) -> bool) -> bool {
        self.params.traffic.as_ref().is_some_and(test)
    }

    pub fn labelled(&self, label: &ArmName) -> Option<&ArmStats<'a>> {
        self.arms.iter().find(|arm| arm.label == label)
    }

    /// The arm's first occurrence.
    pub fn arm(&self, arm: impl Into<Arm>) -> Option<&ArmStats<'a>> {
        self.labelled(&ArmName::of(arm))
    }

    pub fn has(&self, key: Key) -> bool {
        self.arms.iter().any(|arm| arm.has(key))
    }

    /// The receiver's counts in each arm that has them.
    pub fn receivers(&self) -> impl Iterator<Item = Counts> {
        self.arms.iter().filter_map(ArmStats::receiver)
    }

    pub fn conditions(&self) -> impl Iterator<Item = Condition> {
        self.record.warnings.iter().filter_map(Warning::condition)
    }

    /// Those that its own kernel gave.
    pub fn kernel_warnings(&self) -> impl Iterator<Item = &Warning> {
        let own = self.record.warnings.iter().filter(|warning| match warning {
            Warning::OnKernel { kernel, .. } => self.params.kernel.as_ref() == Some(kernel),
            _ => true,
        });
        let own = own.map(Warning::without_kernel);
        own.filter(|warning| matches!(warning, Warning::KernelWarned { .. }))
    }

    /// Those of each arm, in each run.
    pub fn outcomes(&self) -> impl Iterator<Item = &'a Outcome> {
        self.result.arms.iter().flat_map(|arm| &arm.outcomes)
    }

    pub fn has_failed_audit(&self) -> bool {
        self.arms
            .iter()
            .any(|arm| arm.result.observed.not_audited.is_some())
    }

    /// Whether the program sent packets on and nothing counted what came out, as on an existing device.
    pub fn sends_on_unaudited(&self) -> bool {
        let came_out = |arm: &ArmStats| arm.value(Key::FAR_END_PPS) > Some(0.0);
        self.receivers().any(|of| of.tx > 0 || of.redirect > 0)
            && self.outcomes().next().is_none()
            && !self.arms.iter().any(came_out)
    }
}
