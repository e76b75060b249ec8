//! What `export` prints: what the object does, and how to attach it.

use std::path::Path;

use itertools::Itertools;

use hookbench_base::shell::{ShellCommand, operand};
use hookbench_record::model::{Pull, Remedy};
use hookbench_report::document::{Block, Document};
use hookbench_report::numbers::as_list;
use hookbench_rewrite::Selection;
use hookbench_rewrite::bytecode::usage::Reach;
use hookbench_rewrite::export::ExportedObject;

/// An export, and the arguments that made it.
pub struct Deployment<'d> {
    pub selection: &'d Selection,
    /// The program as the user named it.
    pub spec: &'d str,
    pub export: &'d ExportedObject,
    pub output: &'d Path,
    pub pull: Pull,
    /// Why this kernel hasn't loaded it.
    pub unverified: Option<&'static str>,
}

impl Deployment<'_> {
    pub fn instructions(&self) -> Document {
        let mut document = Document::new("hookbench export");
        let mut text = format!("{} {}", self.what_was_written(), self.what_is_pulled());
        if let Some(cause) = self.export.survey.why_gro_must_be_off() {
            text += &format!(" It {cause}, so GRO must be off.");
        }
        document.push(Block::Paragraph(text));
        document.extend(self.what_was_forced().map(Block::Warning));
        document.extend(self.tail_call_notes().map(Block::Paragraph));
        let attach = "To attach it to $DEV, with the original's maps if that runs there:";
        let with_file = |template| ShellCommand::new(template, &[&operand(self.output)]);
        document.extend([
            Block::Paragraph(attach.into()),
            Block::Command(with_file("sudo hookbench attach {} --dev \"$DEV\"")),
            Block::Paragraph("To undo that:".into()),
            Block::Command(with_file("sudo hookbench detach {} --dev \"$DEV\"")),
            Block::Paragraph("To compare it with the original:".into()),
            Block::Command(self.check_command()),
            Block::Paragraph(self.for_own_loader()),
        ]);
        document
    }

    fn what_was_written(&self) -> String {
        let (label, path) = (self.selection.label(), self.output.display());
        let unverified = self.unverified.map(|why| format!(", unverified, as {why}"));
        let unverified = unverified.unwrap_or_default();
        let mut text = format!("Wrote {label} for tc to {path}{unverified}.");
        let names = self.export.left_out.iter().map(|(name, _)| name).join(", ");
        if !names.is_empty() {
            text += &format!(" Left out: {names}.");
        }
        text
    }

    fn what_is_pulled(&self) -> String {
        const WHOLE: &str =
            "the whole packet wherever a part of it isn't linear. Like generic XDP, that copies it";
        let survey = &self.export.survey;
        let mut access = match survey.reach {
            Reach::Bytes(0) => "reads nothing through packet pointers".into(),
            Reach::Bytes(bytes) => format!("can read the first {bytes} bytes"),
            Reach::Unbounded => "reads at an offset for which no bound was found".into(),
            Reach::Length => "takes the packet's length from its pointers".into(),
        };
        if let Some(source_line) = &survey.reach_location {
            access += &format!(" ({source_line})");
        }
        if self.pull == Pull::Everything {
            return format!("The program {access}. With --pull, the export pulls {WHOLE}.");
        }
        let pulled = match (survey.reach, self.export.pulled.enough_for_ipv4) {
            (Reach::Bytes(0), _) => "nothing".into(),
            (Reach::Bytes(_), None) => "those".into(),
            (Reach::Bytes(_), Some(bytes)) => format!("those. An IPv4 frame needs only {bytes}"),
            _ => WHOLE.to_string(),
        };
        format!("The program {access}, so the export pulls {pulled}.")
    }

    fn what_was_forced(&self) -> impl Iterator<Item = String> {
        let differences = self.export.manifest.differences.iter();
        let refused = differences.filter(|(found, _)| found.row().remedy == Remedy::Refusal);
        refused.map(|(found, cause)| {
            let what = found.row().what;
            format!("with --force, it differs from its original. That {cause}, and at tc {what}")
        })
    }

    fn tail_call_notes(&self) -> Option<String> {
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
        let is_inferred = manifest.only_candidate.is_some();
        for map in manifest.open_arrays.iter().filter(|_| !is_inferred) {
            sentences.push(format!(
                "The source doesn't say what goes in {map}. Unless the original shows that, give `attach` and `check` \
                 --tail-call '{map}[INDEX]=FUNCTION' for each slot."
            ));
        }
        (!sentences.is_empty()).then(|| sentences.join(" "))
    }

    fn check_command(&self) -> ShellCommand {
        let command = ShellCommand::new(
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

    /// What any other loader must do, and the differences that remain even then.
    fn for_own_loader(&self) -> String {
        let manifest = &self.export.manifest;
        let differences = || manifest.differences.keys();
        let mut duties = differences()
            .filter(|found| !found.covered_by().is_some_and(|other| manifest.has(other)))
            .filter_map(|found| found.row().remedy.loader_requirement())
            .unique();
        let mut text = format!("Your own loader must {}.", duties.join("; "));
        let remaining = differences().filter(|found| found.row().remedy == Remedy::Remark);
        let remarks: Vec<String> = remaining.map(|found| found.row().what.into()).collect();
        if !remarks.is_empty() {
            text += &format!(" At tc {}.", as_list(&remarks));
        }
        text
    }
}
