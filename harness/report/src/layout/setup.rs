//! How the figures were made, in full: the machine, the settings, the method and the command.

use itertools::Itertools;

use super::colophon::{commands, kernels};
use super::document::Block;
use super::format::Format;
use super::names;
use super::numbers::number;
use super::windows::why_unread;
use super::words::warnings;
use crate::analysis::{Basis, Case, Difference, FEWEST_BEYOND, Findings, Role};
use hookbench_record::model::{Fact, KeyValues};

pub fn title(findings: &Findings) -> String {
    match findings.across {
        Some(_) => "hookbench: before and after".into(),
        None => format!("hookbench {}", findings.kind),
    }
}

/// A case's own facts, with what was read back from the kernel and how its figures were made.
fn facts_of(case: &Case) -> KeyValues {
    let mut facts = case.facts.by_name();
    let observed = || case.arms.iter().map(|arm| &arm.observed);
    let attachments = observed()
        .filter_map(|seen| seen.attached.clone())
        .unique()
        .join("; ");
    if !attachments.is_empty() {
        facts.set("read back", attachments);
    }
    if let Some(coverage) = case.coverage {
        facts.set("reached", coverage);
    }
    if let Some(linearization) = &case.linearization {
        let method = linearization.method.map_or("unknown", <&str>::from);
        facts.set("linearization cost", if linearization.is_estimate {
            "an estimate, as xdpgeneric-nolinear can't run here. It is xdpgeneric minus cls_bpf, \
             which doesn't copy, and is off by the difference between their dispatch".into()
        } else {
            format!("xdpgeneric minus xdpgeneric-nolinear (method: {method})")
        });
    }
    if let Some(why) = why_unread(case.origin) {
        facts.set("windows", format!("all; {why}"));
    }
    let count = match case.rounds {
        [used, all] if used == all => all.to_string(),
        [used, all] => format!("{used} of {all}"),
    };
    facts.set(
        "rounds",
        match case.basis {
            Basis::Runs(runs) => format!("{count}, shuffled, in {runs} separate runs"),
            Basis::Blocks(blocks) => format!("{count}, shuffled, on {blocks} fresh set-ups"),
            Basis::Rounds => {
                format!("{count}, shuffled; the intervals leave out the luck of a set-up")
            }
        },
    );
    facts
}

fn listed(facts: &KeyValues) -> Vec<(String, String)> {
    facts
        .iter()
        .map(|(name, fact)| (name.into(), fact.into()))
        .collect()
}

fn remarks(case: &Case) -> Vec<String> {
    let caveats = case
        .caveats
        .iter()
        .map(|caveat| format!("Caveat: {caveat}."));
    let skipped = case
        .skipped
        .iter()
        .map(|(arm, why)| format!("Skipped {arm}: {why}"));
    let undelivered = case
        .undelivered
        .iter()
        .filter(|found| !found.is_the_programs_doing);
    let undelivered = undelivered.map(|found| {
        format!(
            "Some frames that the program passed reached no transport layer at any hook ({}). That \
             is no fault if they are addressed to no one.",
            warnings::of_loss(&found.loss)
        )
    });
    caveats.chain(undelivered).chain(skipped).collect()
}

/// What every case has alike. It stands once, at the end.
pub struct Common<'f> {
    findings: &'f Findings,
    facts: KeyValues,
    remarks: Vec<String>,
}

impl<'f> Common<'f> {
    pub fn of(findings: &'f Findings) -> Self {
        let mut common = remarks(&findings.cases[0]);
        for own in findings.cases.iter().map(remarks) {
            common.retain(|remark| own.contains(remark));
        }
        Self {
            findings,
            facts: KeyValues::shared_by(findings.cases.iter().map(facts_of)),
            remarks: common,
        }
    }

    /// What belongs to one case alone.
    pub fn beyond(&self, case: &Case) -> Vec<Block> {
        let own = remarks(case)
            .into_iter()
            .filter(|remark| !self.remarks.contains(remark));
        let mut blocks = own.map(Block::Paragraph).collect_vec();
        // In a comparison, the facts that differ are among the warnings.
        let facts = facts_of(case).not_in(&self.facts);
        if self.findings.across.is_none() && !facts.is_empty() {
            blocks.push(Block::Facts(listed(&facts)));
        }
        blocks
    }

    /// Text runs the facts together, and leaves the two longest to the other formats.
    pub fn blocks(&self, format: Format) -> Vec<Block> {
        let findings = self.findings;
        let settings =
            KeyValues::shared_by(findings.cases.iter().map(|case| case.shown_params.clone()));
        let machine = self.machine();
        let mut facts = vec![("Settings".into(), names::in_full(&settings))];
        if format == Format::Text {
            let run_together = |facts: &KeyValues| {
                facts
                    .iter()
                    .map(|(name, fact)| format!("{name}: {fact}."))
                    .join(" ")
            };
            let machine = machine
                .without(Fact::CommandLine)
                .without(Fact::Mitigations);
            facts.push(("Machine".into(), run_together(&machine)));
            facts.push(("Method".into(), run_together(&self.facts)));
        } else {
            facts.extend(listed(&machine).into_iter().chain(listed(&self.facts)));
        }
        facts.push(("Figures".into(), method(findings)));

        let mut blocks = self
            .remarks
            .iter()
            .cloned()
            .map(Block::Paragraph)
            .collect_vec();
        blocks.push(Block::Facts(facts));
        blocks.extend(commands(findings).map(Block::Command));
        blocks
    }

    fn machine(&self) -> KeyValues {
        let sources = &self.findings.sources;
        let mut machine =
            KeyValues::shared_by(sources.iter().map(|source| source.environment.by_name()));
        let clock = sources[0].clock;
        let clock = format!(
            "a read takes {} {}, which is not subtracted; resolution {}",
            number(clock.read_cost),
            clock.unit,
            number(clock.resolution)
        );
        machine.set("clock", clock);
        machine.set("tool", &sources[0].tool);
        if sources.len() > 1 {
            machine.set(Fact::Kernel, kernels(self.findings));
        }
        machine
    }
}

fn method(findings: &Findings) -> String {
    let mut text = format!(
        "+/- is a 95% interval. ~ is no difference within {}%, and ? can't be told. A tail needs \
         {FEWEST_BEYOND} packets beyond it.",
        100.0 * Difference::NARROW
    );
    if let Some(versions) = &findings.versions {
        let count = versions.changes(Role::Headline).count();
        text += &format!(
            " The versions are paired by block, and the intervals of the {count} changes hold together."
        );
    }
    if let Some(across) = &findings.across {
        let [headline, further] =
            [Role::Headline, Role::Further].map(|role| across.changes(role).count());
        text += &format!(" Unpaired: the intervals of the {headline} main changes hold together");
        text += &match further {
            0 => ".".into(),
            _ => format!(", and so do those of the {further} further ones."),
        };
        if !findings
            .cases
            .iter()
            .all(|case| matches!(case.basis, Basis::Runs(_)))
        {
            text += " They come from the spread within a run, which may be less than that between \
                runs; three runs a side settle it.";
        }
    }
    text
}
