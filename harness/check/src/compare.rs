//! Sends the corpus to both forms in each scenario, and records how they differ.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use itertools::Itertools;
use strum::VariantArray;

use crate::case::{self, CorpusPacket, TestCase};
use crate::executor::{CONTROL, Executor, ORIGINAL, OTHER};
use crate::findings::{CaseDifference, CheckFindings, Reproducer, ScenarioCounts};
use crate::mismatch::{FormMismatch, MapDump};
use crate::progress::Progress;
use crate::scenario::Scenario;
use crate::{checksum, triage};
use hookbench_base::error::Interrupted;
use hookbench_net::program::maps;
use hookbench_record::model::Family;
use hookbench_rewrite::bytecode::trace::TraceSite;

/// A packet that differs may leave the two forms with different maps, which invalidates the rest of
/// the pass. The pass is then repeated without that packet.
const MAX_PASSES: usize = 4;

/// Differences that haven't been reproduced yet, by the index of their test case.
type Suspects = BTreeMap<usize, CaseDifference>;

struct Comparator<'b, 'a, 's> {
    progress: &'b mut Progress<'s>,
    executor: &'b mut Executor<'a>,
    corpus: &'b [CorpusPacket],
    findings: &'b mut CheckFindings,
    /// Whether headers are split at every offset, and a packet that differs is minimized.
    is_thorough: bool,
    /// The packets that differ even in a linear skb. Other scenarios would only repeat that.
    excluded: BTreeSet<usize>,
    needs_reload: bool,
    /// The original's trace sites that ran, in test cases that no assumption excuses.
    reached: BTreeSet<usize>,
}

pub fn compare(
    executor: &mut Executor,
    corpus: &[CorpusPacket],
    is_thorough: bool,
    findings: &mut CheckFindings,
    progress: &mut Progress,
) -> Result<()> {
    if let Some(searched) = executor.kept.take() {
        executor.kept = Some(searched.renewed());
        let mut tentative = findings.clone();
        if compare_all(executor, corpus, is_thorough, &mut tentative, progress)? {
            *findings = tentative;
            return Ok(());
        }
        executor.kept = None;
    }
    compare_all(executor, corpus, is_thorough, findings, progress).map(drop)
}

/// With large maps kept, it gives up at the first sign of a difference, and returns false.
fn compare_all(
    executor: &mut Executor,
    corpus: &[CorpusPacket],
    is_thorough: bool,
    findings: &mut CheckFindings,
    progress: &mut Progress,
) -> Result<bool> {
    let mut comparator = Comparator {
        progress,
        executor,
        corpus,
        findings,
        is_thorough,
        excluded: BTreeSet::new(),
        needs_reload: true,
        reached: BTreeSet::new(),
    };
    for &scenario in Scenario::VARIANTS {
        comparator.progress.begin_scenario(scenario);
        let mut counts = ScenarioCounts {
            scenario,
            not_tried: comparator.reason_to_skip(scenario),
            ..ScenarioCounts::default()
        };
        if counts.not_tried.is_none() {
            comparator.test(scenario, &mut counts)?;
        }
        if let Some(kept) = &mut comparator.executor.kept {
            let is_in_doubt =
                counts.unreproduced > 0 || !comparator.findings.differences.is_empty();
            // That scenario runs one form more often than the other.
            let are_comparable = scenario != Scenario::HardwareChecksum;
            if is_in_doubt || are_comparable && !kept.are_otherwise_alike()? {
                return Ok(false);
            }
        }
        comparator.findings.scenarios.push(counts);
    }
    comparator.record_coverage();
    Ok(true)
}

impl Comparator<'_, '_, '_> {
    fn reason_to_skip(&self, scenario: Scenario) -> Option<String> {
        let check = self.executor.check;
        let mut assumed = check.assumed.iter();
        if let Some(name) = assumed.find(|name| scenario.ruled_out_by().contains(name)) {
            return Some(format!("ruled out by --assume {name}"));
        }
        let mut failures = self.findings.failures();
        if failures.any(|known| known.scenario == Scenario::Linear && known.is_in_maps()) {
            return Some("the maps differ in a linear skb already".into());
        }
        let has_clock = |hook| check.selection_at(hook).object.reads_a_clock();
        let needs_clock = scenario == Scenario::AfterPauses;
        (needs_clock && !check.hooks().into_iter().any(has_clock))
            .then(|| "it reads no clock".into())
    }

    /// A representative packet may come twice, as a stateful program takes another path the second time.
    fn cases(&self, scenario: Scenario) -> Vec<TestCase> {
        let all = self.corpus.iter().enumerate();
        let all = all.filter(|(index, _)| !self.excluded.contains(index));
        let representative = all.clone().filter(|(_, packet)| packet.is_representative);
        all.filter(|(_, packet)| TestCase::plain(&packet.frame).scenario == scenario)
            .chain(representative)
            .flat_map(|(index, packet)| {
                let mut cases = TestCase::all_for(scenario, index, &packet.frame);
                if scenario == Scenario::HeadersInFragments && !self.is_thorough && cases.len() > 2
                {
                    let kept = 1 + case::hash(&packet.frame) as usize % (cases.len() - 1);
                    cases.swap(1, kept);
                    cases.truncate(2);
                }
                cases
            })
            .collect()
    }

    fn test(&mut self, scenario: Scenario, counts: &mut ScenarioCounts) -> Result<()> {
        if scenario == Scenario::HardwareChecksum {
            let difference = checksum::test(self.executor, self.corpus, counts)?;
            self.findings.differences.extend(difference);
            return Ok(());
        }
        if let Err(error) = self.executor.set_scenario(scenario) {
            if error.is::<Interrupted>() {
                return Err(error);
            }
            counts.not_tried = Some(format!("{error:#}"));
            return Ok(());
        }
        // An export learns at load time whether its device strips tags.
        self.needs_reload |= scenario == Scenario::TagStripped && self.findings.is_an_export;
        let mut cases = self.cases(scenario);
        for pass in 0..MAX_PASSES {
            let (mut suspects, verified) = self.run_pass(&cases)?;
            if pass == 0 {
                (counts.sent, counts.verified) = (cases.len() as u64, verified);
            }
            let in_maps = self.compare_maps()?;
            let maps_differ = in_maps.is_some();
            // An earlier packet may have made the maps differ, of which the suspects are only symptoms.
            let first = suspects.first_key_value();
            if maps_differ || first.is_some_and(|(_, suspect)| suspect.is_failure) {
                let earlier = &cases[..first.map_or(cases.len(), |(&index, _)| index)];
                self.needs_reload = true;
                if let Some(culprit) = triage::first_map_difference(self.executor, earlier)? {
                    suspects = [culprit].into();
                }
            }
            // After a failure, the cause may be what that left in a map that can't be read.
            if suspects.is_empty() && self.findings.failures().next().is_none() {
                let unattributed = in_maps.map(|mismatch| CaseDifference::new(scenario, mismatch));
                self.findings.differences.extend(unattributed);
            }
            let differing = self.report(&cases, &suspects)?;
            counts.differing += differing.len() as u64;
            counts.unreproduced = (suspects.len() - differing.len()) as u64;
            let differing = BTreeSet::from_iter(differing);
            if scenario == Scenario::Linear {
                self.excluded.extend(&differing);
            }
            let is_clean = !maps_differ && counts.unreproduced == 0;
            if suspects.is_empty() || is_clean || self.is_settled(scenario) {
                break;
            }
            cases.retain(|case| !differing.contains(&case.packet));
        }
        Ok(())
    }

    /// Whether the scenario has failed in a way to which another pass could add nothing.
    fn is_settled(&self, scenario: Scenario) -> bool {
        self.findings.failures().any(|known| {
            known.scenario == scenario && (known.is_in_maps() || scenario != Scenario::Linear)
        })
    }

    /// Returns the cases whose effects differ, and how many skbs had the scenario's layout.
    fn run_pass(&mut self, cases: &[TestCase]) -> Result<(Suspects, u64)> {
        if std::mem::take(&mut self.needs_reload) {
            self.executor.reload()?;
        }
        let _pinned = self.executor.pin_to_cpu()?;
        let (mut suspects, mut verified) = (Suspects::new(), 0);
        for (index, case) in cases.iter().enumerate() {
            self.progress.reach(index as f64 / cases.len() as f64);
            let mut runs = self.executor.run(case)?;
            // On a busy Linux 6.1, two copies of even a stateless program sometimes differ.
            if runs[ORIGINAL].effects != runs[CONTROL].effects {
                runs = self.executor.run(case)?;
                let is_nondeterministic = runs[ORIGINAL].effects != runs[CONTROL].effects;
                self.findings.nondeterministic_cases += u64::from(is_nondeterministic);
            }
            verified += u64::from(runs[self.executor.form_at(Family::Tc)].is_verified);
            let suspect = triage::compare_effects(self.executor, case, &runs);
            if suspect.as_ref().is_none_or(|suspect| suspect.is_failure) {
                let sites = runs[ORIGINAL].trace.iter().map(|entry| entry.site as usize);
                self.reached.extend(sites);
            }
            suspects.extend(suspect.map(|suspect| (index, suspect)));
        }
        Ok((suspects, verified))
    }

    fn compare_maps(&mut self) -> Result<Option<FormMismatch>> {
        let dumps = self.executor.dump_maps()?;
        self.record_map_names(&dumps);
        for (name, entries) in &dumps[ORIGINAL] {
            if dumps[CONTROL][name] != *entries {
                self.findings.nondeterministic_maps.insert(name.clone());
            }
        }
        let mismatch = FormMismatch::in_maps(&dumps, &self.executor.programs);
        self.needs_reload = mismatch.is_some();
        Ok(mismatch)
    }

    fn record_map_names(&mut self, dumps: &[MapDump; 3]) {
        let programs = &self.executor.programs;
        let [own, theirs] = [ORIGINAL, OTHER].map(|form| {
            let names = dumps[form].keys().chain(programs[form].buffers.keys());
            BTreeSet::from_iter(names.cloned())
        });
        let mut skipped = maps::unreadable(&programs[ORIGINAL].instance.linked.maps);
        skipped.retain(|name, _| !own.contains(name));
        for name in own.symmetric_difference(&theirs) {
            skipped.insert(name.clone(), "in only one of the two".into());
        }
        self.findings.maps_not_compared = skipped;
        self.findings.maps_compared = own.intersection(&theirs).cloned().collect();
    }

    /// Reports the first suspect of each kind that reproduces. Returns the corpus index of every
    /// suspect whose kind is reported.
    fn report(&mut self, cases: &[TestCase], suspects: &Suspects) -> Result<Vec<usize>> {
        let kind =
            |one: &CaseDifference| (one.scenario, one.explained_by.clone(), one.is_in_maps());
        let (mut differing, mut unreproduced) = (Vec::new(), Vec::new());
        for (&index, suspect) in suspects {
            if unreproduced.contains(&kind(suspect)) {
                continue;
            }
            let mut reported = self.findings.differences.iter().map(kind);
            if !reported.contains(&kind(suspect)) {
                let Some(difference) = self.confirm(cases, suspects, index)? else {
                    unreproduced.push(kind(suspect));
                    continue;
                };
                self.findings.differences.push(difference);
            }
            differing.push(cases[index].packet);
        }
        Ok(differing)
    }

    /// Reproduces and minimizes a failure. A difference that an assumption excuses is taken as it is.
    fn confirm(
        &mut self,
        cases: &[TestCase],
        suspects: &Suspects,
        index: usize,
    ) -> Result<Option<CaseDifference>> {
        let (mut case, mut found) = (cases[index].clone(), suspects[&index].clone());
        let mut name = self.corpus[case.packet].name.clone();
        if found.is_failure {
            self.needs_reload = true;
            let agreed = (0..index).filter(|earlier| !suspects.contains_key(earlier));
            let earlier = agreed.map(|earlier| &cases[earlier]).collect_vec();
            match triage::reproduce(self.executor, &earlier, &case, &found)? {
                Some(again) => found = again,
                None => return Ok(None),
            }
            if self.is_thorough
                && found.earlier_packets == 0
                && let Some(minimized) = triage::minimize(self.executor, &case, &found)?
            {
                (case, found) = minimized;
                name += ", minimized";
            }
        }
        found.packet = Some(Reproducer::new(name, &case));
        Ok(Some(found))
    }

    fn record_coverage(self) {
        let (findings, trace) = (self.findings, &self.executor.programs[ORIGINAL].trace);
        findings.trace_error = self.executor.trace_error.clone();
        let is_block = |site: &TraceSite| matches!(site, TraceSite::Block { .. });
        let blocks = trace.sites.iter().positions(is_block);
        let (ran, missed): (Vec<_>, Vec<_>) = blocks.partition(|site| self.reached.contains(site));
        (findings.blocks_reached, findings.blocks) = (ran.len(), ran.len() + missed.len());
        let lines_of = |block: usize| trace.lines_of(&trace.sites[block]);
        let [ran, missed] =
            [ran, missed].map(|blocks| BTreeSet::from_iter(blocks.into_iter().flat_map(lines_of)));
        for line in missed.difference(&ran) {
            let numbers = findings.unreached.entry(line.file.clone()).or_default();
            numbers.push(line.number);
        }
    }
}
