//! How the figures were made, in full: the machine, the settings, the method and the command.

use itertools::Itertools;

use super::document::Block;
use super::footer::{commands, kernels};
use super::format::Format;
use super::names;
use super::numbers::number;
use super::titles::why_unprobed;
use super::words::causes;
use hookbench_analysis::stats::BatchUnit;
use hookbench_analysis::thresholds::{EQUIVALENCE_MARGIN, MIN_TAIL_PACKETS};
use hookbench_analysis::{CaseFindings, Findings, Tier};
use hookbench_record::model::{Fact, KeyValues};

/// A case's own facts, with what was read back from the kernel and how its figures were made.
fn facts_of(case: &CaseFindings) -> KeyValues {
    let mut facts = case.facts.by_name();
    let attached = case.arms.iter().flat_map(|arm| &arm.observed.attached);
    let attached = Some(attached.unique().join("; ")).filter(|text| !text.is_empty());
    facts.set_if_some("read back", attached);
    facts.set_if_some("reached", case.coverage);
    if let Some(linearization) = &case.linearization {
        let method = linearization.method.map_or("unknown", <&str>::from);
        let how = if linearization.is_estimate {
            "an estimate, as xdpgeneric-nolinear can't run here. It is xdpgeneric minus cls_bpf, \
             which doesn't copy, and is off by the difference between their dispatch"
        } else {
            &format!("xdpgeneric minus xdpgeneric-nolinear (method: {method})")
        };
        facts.set("linearization cost", how);
    }
    facts.set_if_some(
        "windows",
        why_unprobed(case).map(|why| format!("all; {why}")),
    );
    let count = case.rounds.iter().dedup().join(" of ");
    let batches = match case.batch_unit {
        BatchUnit::Runs(runs) => format!(", in {runs} separate runs"),
        BatchUnit::Blocks(blocks) => format!(", on {blocks} fresh set-ups"),
        BatchUnit::Rounds => "; the intervals leave out the per-setup bias".into(),
    };
    facts.set("rounds", format!("{count}, shuffled{batches}"));
    facts
}

fn listed(facts: &KeyValues) -> Vec<(String, String)> {
    Vec::from_iter(facts.iter().map(|(name, fact)| (name.into(), fact.into())))
}

fn remarks(case: &CaseFindings) -> Vec<String> {
    let mut all = Vec::from_iter(case.caveats.iter().map(|text| format!("Caveat: {text}.")));
    if let Some(found) = case.undelivered.as_ref().filter(|of| !of.is_due_to_program) {
        all.push(format!(
            "Some frames that the program passed reached no transport layer at any hook ({}). That \
             is no fault if they are addressed to no one.",
            causes::cause(&found.cause)
        ));
    }
    all.extend(
        case.skipped
            .iter()
            .map(|(arm, why)| format!("Skipped {arm}: {why}")),
    );
    all
}

/// What every case has alike. It stands once, at the end.
pub struct SharedSetUp<'f> {
    findings: &'f Findings,
    facts: KeyValues,
    remarks: Vec<String>,
}

impl<'f> SharedSetUp<'f> {
    pub fn of(findings: &'f Findings) -> Self {
        let mut shared = remarks(&findings.cases[0]);
        for own in findings.cases.iter().map(remarks) {
            shared.retain(|remark| own.contains(remark));
        }
        Self {
            findings,
            facts: KeyValues::shared_by(findings.cases.iter().map(facts_of)),
            remarks: shared,
        }
    }

    /// What belongs to one case alone.
    pub fn beyond(&self, case: &CaseFindings) -> Vec<Block> {
        let mut own = remarks(case);
        own.retain(|remark| !self.remarks.contains(remark));
        let mut blocks = own.into_iter().map(Block::Paragraph).collect_vec();
        // In a comparison, the facts that differ are among the warnings.
        let facts = facts_of(case).not_in(&self.facts);
        if self.findings.across.is_none() && !facts.is_empty() {
            blocks.push(Block::Facts(listed(&facts)));
        }
        blocks
    }

    /// Text runs the facts together, and leaves the two longest to the other formats.
    pub fn blocks(self, format: Format) -> Vec<Block> {
        let findings = self.findings;
        let machine = machine(self.findings);
        let settings = findings.cases.iter().map(|case| case.shown_params.clone());
        let settings = names::settings(&KeyValues::shared_by(settings), &[]);
        let mut facts = vec![("Settings".into(), settings)];
        if format == Format::Text {
            let machine = machine.without(Fact::CommandLine);
            for (heading, all) in [
                ("Machine", machine.without(Fact::Mitigations)),
                ("Method", self.facts),
            ] {
                let mut each = all.iter().map(|(name, fact)| format!("{name}: {fact}."));
                facts.push((heading.into(), each.join(" ")));
            }
        } else {
            facts.extend([listed(&machine), listed(&self.facts)].concat());
        }
        facts.push(("Figures".into(), method(findings)));

        let mut blocks = Vec::from_iter(self.remarks.into_iter().map(Block::Paragraph));
        blocks.push(Block::Facts(facts));
        blocks.extend(commands(findings).map(Block::Command));
        blocks
    }
}

fn machine(findings: &Findings) -> KeyValues {
    let sources = &findings.sources;
    let clock = findings.sources[0].clock;
    let mut machine = KeyValues::shared_by(sources.iter().map(|of| of.environment.by_name()));
    let [read, resolution] = [clock.read_cost, clock.resolution].map(number);
    let unit = clock.unit;
    let clock =
        format!("a read takes {read} {unit}, which is not subtracted; resolution {resolution}");
    machine.set("clock", clock);
    machine.set("tool", &sources[0].tool);
    if sources.len() > 1 {
        machine.set(Fact::Kernel, kernels(findings));
    }
    machine
}

fn method(findings: &Findings) -> String {
    let mut text = format!(
        "+/- is a 95% interval. ~ is no difference within {}%, and ? can't be told. A tail needs \
         {MIN_TAIL_PACKETS} packets beyond it.",
        100.0 * EQUIVALENCE_MARGIN
    );
    if let Some(versions) = &findings.versions {
        let count = versions.changes(Tier::Primary).count();
        text += &format!(
            " The versions are paired by block, and the intervals of the {count} changes hold together."
        );
    }
    if let Some(across) = &findings.across {
        let count = across.changes(Tier::Primary).count();
        text += &format!(" Unpaired: the intervals of the {count} main changes hold together");
        text += &match across.changes(Tier::Secondary).count() {
            0 => ".".into(),
            count => format!(", and so do those of the {count} further ones."),
        };
        let has_runs = |case: &CaseFindings| matches!(case.batch_unit, BatchUnit::Runs(_));
        if !findings.cases.iter().all(has_runs) {
            text += " They come from the spread within a run, which may be less than that between \
                runs; three runs a side settle it.";
        }
    }
    text
}
