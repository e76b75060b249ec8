//! What `export` prints: what the object does, and how to attach it.

use std::path::Path;

use itertools::Itertools;

use hookbench_base::shell::{ShellCommand, operand};
use hookbench_record::model::{HookDifference, Pull, Remedy};
use hookbench_report::document::{Block, Document};
use hookbench_report::numbers::as_list;
use hookbench_rewrite::Selection;
use hookbench_rewrite::bytecode::chain::Pulls;
use hookbench_rewrite::bytecode::usage::WHOLE_PACKET;
use hookbench_rewrite::export::{ExportedObject, Slowdown};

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

fn explained(slowdown: &Slowdown, consequence: &str, purpose: &str) -> String {
    let remedy = slowdown
        .remedy
        .iter()
        .map(|remedy| format!(" {purpose}, {remedy}."));
    format!(
        "The program {}, so {consequence}.{}",
        slowdown.cause,
        String::from_iter(remedy)
    )
}

impl Deployment<'_> {
    pub fn instructions(&self) -> Document {
        let mut document = Document::new("hookbench export");
        let mut text = format!("{} {}", self.what_was_written(), self.what_is_pulled());
        text.extend(
            self.what_gro_needs()
                .map(|sentences| format!(" {sentences}")),
        );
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
        let survey = &self.export.survey;
        let amount = |bytes| match bytes {
            WHOLE_PACKET => "the whole packet".into(),
            bytes => format!("the first {bytes} bytes"),
        };
        let what = match survey.pulls {
            _ if self.pull == Pull::Everything => {
                return "With --pull, it pulls the whole packet wherever a part of it isn't linear. Like generic XDP, that copies it.".into();
            }
            Pulls::Never | Pulls::First(0) => return "It pulls nothing.".into(),
            Pulls::Late(None) => {
                return "It pulls only what a packet's path reads, and only if that isn't linear."
                    .into();
            }
            Pulls::Late(Some(early)) => {
                format!("on that path the export pulls {}", amount(early.bytes))
            }
            Pulls::First(bytes) => format!("the export pulls {} before it starts", amount(bytes)),
        };
        let slowdown = survey.excess_pull.iter();
        slowdown
            .map(|of| explained(of, &what, "To pull less"))
            .collect()
    }

    fn what_gro_needs(&self) -> Option<String> {
        let survey = &self.export.survey;
        match (
            &survey.gro_off,
            survey.differences.get(&HookDifference::Segments),
        ) {
            (Some(slowdown), _) => Some(explained(slowdown, "GRO must be off", "To keep it on")),
            (None, Some(cause)) => Some(format!(
                "The program {cause}, so it runs once for each segment that GRO has merged. On a NIC, GRO can stay on."
            )),
            (None, None) => None,
        }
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
            .filter(|found| !found.covered_by().iter().any(|&other| manifest.has(other)))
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
