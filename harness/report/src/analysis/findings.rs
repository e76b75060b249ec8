//! All that one result shows, or several side by side.

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::across::Across;
use super::advice::Advice;
use super::case::Case;
use super::change::Comparison;
use super::doubts::{self, Concern, Doubt};
use super::linearization::lines_by_size;
use super::measured::Measured;
use super::profile::Profiles;
use super::versions;
use super::windows::{Rule, Used, offers_quiet_windows};
use crate::stats::Line;
use hookbench_record::model::{Fact, Facts, Kind, Offloads, Question, Unit, cpu_model};
use hookbench_record::{Clock, Record};

#[derive(Debug)]
pub struct Findings {
    pub question: Question,
    pub kind: Kind,
    /// One, or one for each result or kernel that is compared.
    pub sources: Vec<Source>,
    /// Those of every source, in order.
    pub cases: Vec<Case>,
    /// Its columns are the baseline and the program.
    pub versions: Option<Comparison>,
    /// Its columns are the sources.
    pub across: Option<Comparison>,
    /// The linearization cost against the frame's size, with the places of the cases that gave it.
    pub lines: Vec<(Vec<usize>, Line)>,
    pub profiles: Profiles,
    pub concerns: Vec<Concern>,
}

#[derive(Debug)]
pub struct Source {
    pub name: String,
    /// Otherwise it is a file.
    pub is_kernel: bool,
    pub tool: String,
    pub command: String,
    pub clock: Clock,
    pub environment: Facts,
}

impl Findings {
    /// A record that holds several kernels gives their comparison.
    pub fn of(record: &Record) -> Result<Self> {
        let kernels = record.by_kernel();
        let results: Vec<(&str, &Record)> = match &kernels {
            Some(kernels) => named(kernels),
            None => vec![("", record)],
        };
        let cases = measured(&results);
        let mut findings = Self::new(record.question, &results, &cases)?;
        findings.versions = versions::compare(&cases);
        let changed = findings
            .versions
            .iter()
            .flat_map(|versions| versions.problems.changes_in_fate());
        findings.concerns.extend(changed.cloned());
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
            let [model, other_model] = [base, record].map(emulated_cpu);
            ensure!(
                other_model == model,
                "{first} counts the instructions of {model} and {name} those of {other_model}, which \
                 runs other code: measure both with one hookbench and one QEMU"
            );
            ensure!(
                record.kind == base.kind,
                "one of {first} and {name} is from `run` and the other from `tx`"
            );
        }
        let results = named(results);
        Self::new(Question::DidItChange, &results, &measured(&results))
    }

    fn new(question: Question, results: &[(&str, &Record)], measured: &[Measured]) -> Result<Self> {
        let sources: Vec<Source> = results.iter().map(Source::of).collect();
        let cases: Vec<Case> = measured
            .iter()
            .map(|case| Case::of(case, question))
            .collect();

        let ended_early = results.iter().any(|(_, record)| !record.complete);
        let mut concerns = Vec::from_iter(ended_early.then(|| Concern::general(Doubt::EndedEarly)));
        let offer_quiet = results
            .iter()
            .map(|(_, record)| offers_quiet_windows(record));
        if offer_quiet.unique().count() > 1 {
            concerns.push(Concern::general(Doubt::QuietWindowsUnused));
        }
        for (index, (case, found)) in measured.iter().zip(&cases).enumerate() {
            concerns.extend(doubts::of_case(index, case, found, question));
        }
        concerns.extend(doubts::recorded(measured));

        let (mut comparison, mut matched) = (None, Vec::new());
        if results.len() > 1 {
            let names = results.iter().map(|(name, _)| *name).collect_vec();
            let across = Across::new(measured, &names)?;
            concerns.extend(across.concerns(sources.iter().all(|source| source.is_kernel)));
            let found = comparison.insert(across.comparison());
            concerns.extend(found.problems.changes_in_fate().cloned());
            matched = across.matched;
        }
        Ok(Self {
            question,
            kind: results[0].1.kind,
            sources,
            profiles: Profiles::of(measured, &cases, question, &matched),
            cases,
            versions: None,
            across: comparison,
            lines: lines_by_size(measured),
            concerns,
        })
    }

    pub fn unit(&self) -> Unit {
        self.sources[0].clock.unit
    }

    /// The places of the cases that had too few quiet windows.
    pub fn on_shared_core(&self) -> Vec<usize> {
        let cases = self.cases.iter();
        cases
            .positions(|case| case.origin.used() == Used::SharedCore)
            .collect()
    }

    /// Whether hooks were compared for a user's program, and never with GRO on.
    pub fn leave_gro_untried(&self) -> bool {
        let is_wire = |case: &Case| case.params.offloads == Some(Offloads::Wire);
        let has_advice = |case: &Case| {
            case.has_users_program && case.advice.as_ref().is_some_and(Advice::advises_leader)
        };
        self.cases.iter().all(is_wire) && self.cases.iter().any(has_advice)
    }

    /// Whether the program and its baseline treated packets differently, at any hook.
    pub fn versions_behave_differently(&self) -> bool {
        self.cases.iter().any(|case| case.versions_differ_in_work)
            || self
                .versions
                .as_ref()
                .is_some_and(Comparison::has_change_in_fate)
    }

    /// The one that answers the question: the program's two
    /// versions if it has a baseline.
    pub fn comparison(&self) -> Option<&Comparison> {
        self.versions.as_ref().or(self.across.as_ref())
    }
}

impl Source {
    fn of((name, record): &(&str, &Record)) -> Self {
        let kernel = Some(name.to_string());
        let mut cases = record.cases.iter();
        Self {
            name: name.to_string(),
            is_kernel: cases.all(|case| case.params.kernel == kernel),
            tool: record.tool.clone(),
            command: record.command.clone(),
            clock: record.clock,
            environment: record.environment.clone(),
        }
    }
}

fn named(results: &[(String, Record)]) -> Vec<(&str, &Record)> {
    results
        .iter()
        .map(|(name, record)| (name.as_str(), record))
        .collect()
}

fn measured<'a>(results: &[(&str, &'a Record)]) -> Vec<Measured<'a>> {
    let records = results.iter().map(|(_, record)| *record).collect_vec();
    let rule = Rule::of(&records);
    let of_result = |(source, record)| Measured::all(source, record, &rule);
    records
        .into_iter()
        .enumerate()
        .flat_map(of_result)
        .collect()
}

/// Empty for a result that is in ns.
fn emulated_cpu(record: &Record) -> String {
    let is_emulated = record.clock.unit == Unit::Instructions;
    let model = record
        .environment
        .get(Fact::Cpu)
        .map(cpu_model)
        .filter(|_| is_emulated);
    model.unwrap_or_default().into()
}
