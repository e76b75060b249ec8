//! What `export` prints: what the object does, and how to attach it.

mod verify;

pub use verify::verify;

use std::path::Path;

use itertools::Itertools;

use hookbench_base::shell::{Command, operand};
use hookbench_record::model::{HookDifference, Pull, Remedy};
use hookbench_report::layout::document::{Block, Document};
use hookbench_report::layout::numbers::as_list;
use hookbench_rewrite::Selection;
use hookbench_rewrite::bytecode::usage::Reach;
use hookbench_rewrite::export::Export;

/// An export, and what was asked for.
pub struct Deployment<'d> {
    pub selection: &'d Selection,
    /// The program as the user named it.
    pub spec: &'d str,
    pub export: &'d Export,
    pub output: &'d Path,
    pub pull: Pull,
    /// Why this kernel hasn't loaded it.
    pub unverified: Option<&'static str>,
}

impl Deployment<'_> {
    pub fn instructions(&self) -> Document {
        let mut document = Document::new("hookbench export");
        let about = [self.what_was_written(), self.what_is_pulled()].into_iter();
        document.push(Block::Paragraph(
            about.chain(self.why_gro_goes_off()).join(" "),
        ));
        document.extend(self.what_was_forced().map(Block::Warning));
        document.extend(self.about_stages().map(Block::Paragraph));
        let file = operand(self.output);
        for (purpose, command) in [
            (
                "To attach it to $DEV, with the original's maps if that runs there:",
                "sudo hookbench attach {} --dev \"$DEV\"",
            ),
            ("To undo that:", "sudo hookbench detach {} --dev \"$DEV\""),
        ] {
            document.push(Block::Paragraph(purpose.into()));
            document.push(Block::Command(Command::new(command, &[&file])));
        }
        document.push(Block::Paragraph("To compare it with the original:".into()));
        document.push(Block::Command(self.check()));
        let last = [self.for_own_loader()].into_iter().chain(self.remarks());
        document.push(Block::Paragraph(last.collect_vec().join(" ")));
        document
    }

    fn what_was_written(&self) -> String {
        let (label, path) = (self.selection.label(), self.output.display());
        let unverified = self
            .unverified
            .map_or(String::new(), |why| format!(", unverified, as {why}"));
        let mut text = format!("Wrote {label} for tc to {path}{unverified}.");
        let names = self.export.left_out.iter().map(|(name, _)| name).join(", ");
        if !names.is_empty() {
            text += &format!(" Left out: {names}.");
        }
        text
    }

    /// What decided how far the program can read, as in "can read the first 42 bytes (my.c:12)".
    fn reach(&self) -> String {
        let survey = &self.export.survey;
        let what = match survey.reach {
            Reach::Bytes(0) => "reads nothing through packet pointers".into(),
            Reach::Bytes(bytes) => format!("can read the first {bytes} bytes"),
            Reach::Unbounded => "reads at an offset for which no bound was found".into(),
            Reach::Length => "takes the packet's length from its pointers".into(),
        };
        match &survey.reach_place {
            Some(place) => format!("{what} ({place})"),
            None => what,
        }
    }

    fn what_is_pulled(&self) -> String {
        const WHOLE: &str =
            "the whole packet wherever a part of it isn't linear. Like generic XDP, that copies it";
        let reach = self.reach();
        match (self.pull, self.export.survey.reach) {
            (Pull::Everything, _) => {
                format!("The program {reach}. With --pull, the export pulls {WHOLE}.")
            }
            (_, Reach::Bytes(0)) => format!("The program {reach}, so the export pulls nothing."),
            (_, Reach::Bytes(_)) => {
                let spared = self.export.pulled.enough_for_ipv4;
                let spared = spared.map(|bytes| format!(" An IPv4 frame needs only {bytes}."));
                format!(
                    "The program {reach}, so the export pulls those.{}",
                    spared.unwrap_or_default()
                )
            }
            _ => format!("The program {reach}, so the export pulls {WHOLE}."),
        }
    }

    fn why_gro_goes_off(&self) -> Option<String> {
        let cause = self.export.survey.broken_by_merging()?;
        Some(format!("It {cause}, so GRO must be off."))
    }

    fn what_was_forced(&self) -> impl Iterator<Item = String> {
        let differences = self.export.manifest.differences.iter();
        let refused = differences.filter(|(found, _)| found.row().remedy == Remedy::Refusal);
        refused.map(|(found, cause)| {
            let what = found.row().what;
            format!("with --force, it differs from its original. That {cause}, and at tc {what}")
        })
    }

    fn about_stages(&self) -> Option<String> {
        let (entry, manifest) = (&self.selection.function, &self.export.manifest);
        let mut sentences = Vec::new();
        if !self.export.stages.is_empty() {
            sentences.push(format!(
                "For {entry} to tail-call, the object also holds {}. Never attach one of these: they return XDP verdicts.",
                as_list(&self.export.stages)
            ));
        }
        for (name, refusal) in &self.export.left_out {
            if let Some(refusal) = refusal {
                sentences.push(format!("{name} can't be tail-called at tc: {refusal}."));
            }
        }
        for map in manifest
            .open_arrays
            .iter()
            .filter(|_| manifest.only_candidate.is_none())
        {
            sentences.push(format!(
                "The source doesn't say what goes in {map}. Unless the original shows that, give `attach` and `check` \
                 --tail-call '{map}[INDEX]=FUNCTION' for each slot."
            ));
        }
        (!sentences.is_empty()).then(|| sentences.join(" "))
    }

    fn check(&self) -> Command {
        let command = Command::new(
            "sudo hookbench check {} --tc-program {}",
            &[&operand(self.spec), &operand(self.output)],
        );
        match &self.export.manifest.only_candidate {
            Some(call) => {
                let slot = format!("{}[{}]={}", call.map, call.index, call.function);
                command.and("--tail-call {}", &[&slot])
            }
            None => command,
        }
    }

    fn for_own_loader(&self) -> String {
        let is_implied = |found: HookDifference| {
            found
                .covered_by()
                .is_some_and(|row| self.export.manifest.has(row))
        };
        let differences = self.export.manifest.differences.keys();
        let duties = differences.filter(|found| !is_implied(**found));
        let mut duties = duties
            .filter_map(|found| found.row().remedy.duty())
            .unique();
        format!("Your own loader must {}.", duties.join("; "))
    }

    fn remarks(&self) -> Option<String> {
        let rows = self
            .export
            .manifest
            .differences
            .keys()
            .map(|found| found.row());
        let remarks = rows.filter(|row| row.remedy == Remedy::Remark);
        let remarks: Vec<String> = remarks.map(|row| row.what.into()).collect();
        (!remarks.is_empty()).then(|| format!("At tc {}.", as_list(&remarks)))
    }
}
