//! All that one result shows, or several side by side.

use std::time::Duration;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::case::CaseFindings;
use super::case_stats::CaseStats;
use super::change::Comparison;
use super::diagnostics::{self, Diagnostic, Problem};
use super::linearization::fits_by_size;
use super::matching::match_cases;
use super::profile::Profiles;
use super::windows::{WindowSet, offers_quiet_windows};
use super::{across, gro_states, versions};
use crate::stats::LinearFit;
use crate::thresholds::{MAX_SUGGESTED_DURATION, QUIET_DURATION_RESERVE};
use hookbench_record::model::{Fact, Facts, Kind, Offloads, Question, Unit, cpu_model};
use hookbench_record::{Clock, Record, TimeSpent};

#[derive(Debug)]
pub struct Findings {
    pub question: Question,
    pub kind: Kind,
    /// One, or one for each result or kernel that is compared.
    pub sources: Vec<ResultSource>,
    /// Those of every source, in order.
    pub cases: Vec<CaseFindings>,
    /// Its columns are the baseline and the program.
    pub versions: Option<Comparison>,
    /// Its columns are the sources.
    pub across: Option<Comparison>,
    /// The linearization cost against the frame's size, with the cases that gave it.
    pub fits: Vec<(Vec<usize>, LinearFit)>,
    pub profiles: Profiles,
    pub diagnostics: Vec<Diagnostic>,
}

#[derive(Debug)]
pub struct ResultSource {
    pub name: String,
    /// Otherwise it is a file.
    pub is_kernel: bool,
    pub tool: String,
    pub command: String,
    pub clock: Clock,
    pub environment: Facts,
    pub time_spent: Option<TimeSpent>,
}

impl Findings {
    /// A record that holds several kernels gives their comparison.
    pub fn of(record: &Record) -> Result<Self> {
        let kernels = record.by_kernel();
        let (names, records) = kernels.as_deref().map_or((vec![""], vec![record]), unzip);
        let cases = CaseStats::all(&records);
        let mut findings = Self::new(record.question, &names, &records, &cases)?;
        findings.versions = versions::compare(&cases);
        let changed = findings
            .versions
            .iter()
            .flat_map(Comparison::changes_in_fate);
        findings.diagnostics.extend(changed);
        Ok(findings)
    }

    /// Each of two or more results against the first.
    pub fn comparing(results: &[(String, Record)]) -> Result<Self> {
        let (first, base) = &results[0];
        for (name, record) in results {
            let [unit, other_unit] = [base, record].map(|record| record.clock.unit);
            ensure!(
                other_unit == unit,
                "{first} is in {unit} and {name} in {other_unit}: they can't be compared"
            );
            let cpus = [base, record].map(|record| record.environment.get(Fact::Cpu));
            let [model, other_model] = cpus.map(|cpu| cpu.map_or("", cpu_model));
            ensure!(
                unit == Unit::Ns || other_model == model,
                "{first} counts the instructions of {model} and {name} those of {other_model}, which \
                 runs other code: measure both with one hookbench and one QEMU"
            );
            ensure!(
                record.kind == base.kind,
                "one of {first} and {name} is from `run` and the other from `tx`"
            );
        }
        let (names, records) = unzip(results);
        let cases = CaseStats::all(&records);
        Self::new(Question::DidItChange, &names, &records, &cases)
    }

    fn new(
        question: Question,
        names: &[&str],
        records: &[&Record],
        stats: &[CaseStats],
    ) -> Result<Self> {
        let sources = Vec::from_iter(names.iter().zip(records).map(ResultSource::of));
        let mut cases = Vec::from_iter(stats.iter().map(|case| CaseFindings::of(case, question)));
        gro_states::reconcile(stats, &mut cases);

        let mut diagnostics = Vec::new();
        if records.iter().any(|record| !record.complete) {
            diagnostics.push(Problem::EndedEarly.everywhere());
        }
        if !records
            .iter()
            .copied()
            .map(offers_quiet_windows)
            .all_equal()
        {
            diagnostics.push(Problem::QuietWindowsUnused.everywhere());
        }
        for (case, found) in stats.iter().zip(&cases) {
            diagnostics.extend(diagnostics::of_case(case, found, question));
        }
        diagnostics.extend(diagnostics::recorded(stats));

        let (matched, incomparable) = match_cases(stats, names)?;
        let mut across = (records.len() > 1).then(|| across::compare(stats, &matched));
        if let Some(across) = &mut across {
            across.problems.incomparable = incomparable;
            let are_kernels = sources.iter().all(|source| source.is_kernel);
            diagnostics.extend(across::diagnostics(stats, &matched, are_kernels));
            diagnostics.extend(across.changes_in_fate());
        }
        Ok(Self {
            question,
            kind: records[0].kind,
            sources,
            profiles: Profiles::of(stats, &cases, question, &matched),
            cases,
            versions: None,
            across,
            fits: fits_by_size(stats),
            diagnostics,
        })
    }

    pub fn unit(&self) -> Unit {
        self.sources[0].clock.unit
    }

    /// The `--duration` that would probably get quiet times for the cases that have none, if any would.
    pub fn duration_for_quiet_times(&self) -> Option<Duration> {
        let [source] = &self.sources[..] else {
            return None;
        };
        let probes = self.cases.iter().filter_map(|case| case.origin.probe());
        let shared = probes.filter(|probe| probe.used == WindowSet::SharedCore);
        let shortfalls: Option<Vec<f64>> = shared.map(|probe| probe.shortfall).collect();
        let factor = shortfalls?.into_iter().reduce(f64::max)? * QUIET_DURATION_RESERVE;
        let seconds = Duration::from_nanos(source.time_spent?.in_all).as_secs_f64() * factor;
        let is_within_reach = seconds <= MAX_SUGGESTED_DURATION.as_secs_f64();
        is_within_reach.then(|| Duration::from_secs(seconds.ceil() as u64))
    }

    /// The indexes of the cases that pass a test.
    pub fn cases_where(&self, test: impl Fn(&CaseFindings) -> bool) -> Vec<usize> {
        self.cases.iter().positions(test).collect()
    }

    /// The cases, but for those whose advice another has superseded.
    pub fn deciding(&self) -> impl Iterator<Item = &CaseFindings> {
        let cases = self.cases.iter();
        cases.filter(|case| case.advice.iter().all(|of| of.superseded_by.is_none()))
    }

    /// Whether hooks were compared for a user's program, and never with GRO on, though that might change the advice.
    pub fn leave_gro_untried(&self) -> bool {
        let is_wire = |case: &CaseFindings| case.params.offloads == Some(Offloads::Wire);
        let users = self.cases.iter().filter(|case| case.has_users_program);
        let mut advice = users.flat_map(|case| &case.advice);
        self.cases.iter().all(is_wire)
            && advice.any(|of| of.recommendation.leader().is_some() && !of.needs_gro_off)
    }

    /// Whether the program and its baseline treated packets differently, at any hook.
    pub fn versions_behave_differently(&self) -> bool {
        self.cases.iter().any(|case| case.versions_differ_in_work)
            || self.versions.iter().any(Comparison::has_change_in_fate)
    }

    /// The one that answers the question: that of the program's versions if it has a baseline.
    pub fn comparison(&self) -> Option<&Comparison> {
        self.versions.as_ref().or(self.across.as_ref())
    }
}

impl ResultSource {
    fn of((&name, record): (&&str, &&Record)) -> Self {
        let mut cases = record.cases.iter();
        Self {
            name: name.into(),
            is_kernel: cases.all(|case| case.params.kernel.as_deref() == Some(name)),
            tool: record.tool.clone(),
            command: record.command.clone(),
            clock: record.clock,
            environment: record.environment.clone(),
            time_spent: record.time_spent.filter(|_| record.clock.unit == Unit::Ns),
        }
    }
}

fn unzip(results: &[(String, Record)]) -> (Vec<&str>, Vec<&Record>) {
    results.iter().map(|(name, of)| (name.as_str(), of)).unzip()
}
