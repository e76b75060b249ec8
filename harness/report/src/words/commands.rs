//! The commands that a report suggests.

use itertools::Itertools;

use crate::document::Block;
use crate::numbers::framed;
use hookbench_analysis::{CaseFindings, ExportHint, Findings};
use hookbench_base::shell::{Arguments, MASKED_ADDRESS, MASKED_NUMBER, ShellCommand, operand};
use hookbench_record::model::Hook;

/// The one that writes a user's XDP program for tc, if one serves all of `cases` that advise a hook.
pub fn export<'c>(cases: impl IntoIterator<Item = &'c CaseFindings>) -> Vec<Block> {
    let advice = cases.into_iter().flat_map(|case| &case.advice);
    let advising = advice.filter(|advice| advice.recommendation.leader().is_some());
    // One object goes to either of the plain tc hooks.
    let object = |of: &ExportHint| {
        (
            of.file.clone(),
            of.function.clone(),
            of.hook == Hook::ClsBpfPull,
        )
    };
    let hints = advising.map(|advice| advice.export.as_ref());
    let Ok(Some(hint)) = hints.unique_by(|hint| hint.map(object)).exactly_one() else {
        return Vec::new();
    };
    let (file, function) = (&hint.file, &hint.function);
    let output = format!("{}-tc.o", file.strip_suffix(".o").unwrap_or(file));
    let [input, output] = [format!("{file}:{function}"), output].map(operand);
    let command = ShellCommand::new("hookbench export {} --output {}", &[&input, &output]);
    let command = Block::Command(match hint.hook {
        Hook::Tcx => command.and("--hook tcx", &[]),
        Hook::ClsBpfPull => command.and("--pull", &[]),
        _ => command,
    });
    let where_to_run = Block::Paragraph(format!("In the folder that holds {file}:"));
    match hint.is_path_known {
        true => vec![command],
        false => vec![where_to_run, command],
    }
}

/// The same run again, with GRO as well.
pub fn with_gro(findings: &Findings) -> Vec<Block> {
    if !findings.leave_gro_untried() {
        return Vec::new();
    }
    let line = &findings.sources[0].command;
    let mut arguments = Arguments::of_line(line);
    arguments.take(&["--offloads", "--output", "-o"]);
    let remark = own_in_place_of_masks(line);
    let why =
        format!("A NIC has GRO on, and generic XDP turns it off. To measure that too{remark}:");
    let command = arguments.command().and("--offloads wire,gro", &[]);
    vec![Block::Paragraph(why), Block::Command(command)]
}

/// A clause for a command that has some.
pub(super) fn own_in_place_of_masks(command: &str) -> String {
    let masks = [MASKED_ADDRESS, MASKED_NUMBER].into_iter();
    let masks = masks.filter(|mask| command.contains(mask)).join(" and ");
    framed(", with your own in place of ", &masks, "")
}
