//! How much of a user's program ran, and the commands that run more of it.

use itertools::Itertools;

use super::commands::own_in_place_of_masks;
use crate::document::Block;
use crate::numbers::{framed, percent, range};
use hookbench_analysis::{CaseFindings, Findings};
use hookbench_base::shell::{Arguments, ShellCommand, operand};
use hookbench_record::model::ProgramName;

/// The options of `run` that `check` has too.
const SET_UP: [&str; 7] = [
    "--set",
    "--map",
    "--map-file",
    "--map-size",
    "--maps-from",
    "--tail-call",
    "--tc-program",
];
/// Those that shape generated traffic, which a capture refuses.
const TRAFFIC: [&str; 8] = [
    "--traffic",
    "--size",
    "--flows",
    "--ip",
    "--vlan",
    "--batch",
    "--generator",
    "--receiver",
];
/// A second run would replace the first one's files.
const OUTPUTS: [&str; 4] = ["--output", "-o", "--capture", "--dump-maps"];
/// Those of `vm` that it takes only for measuring.
const MEASURING_IN_A_GUEST: [&str; 3] = ["--boots", "--fail-above", "--format"];

/// A sentence for each user's program.
pub fn shares_that_ran(findings: &Findings) -> Vec<String> {
    let has_one_program = findings.cases.iter().map(program).all_equal();
    let users = findings.cases.iter().filter(|case| case.has_users_program);
    let sentence = |name: &ProgramName| {
        let cases = findings.cases.iter().filter(|of| program(of) == Some(name));
        let shares = range(cases.filter_map(|of| Some(of.coverage?.share())), percent);
        let whose = match has_one_program {
            true => "the program's basic blocks".into(),
            false => format!("the basic blocks of {name}"),
        };
        (!shares.is_empty()).then(|| format!("The timed traffic reached {shares} of {whose}."))
    };
    let programs = users.filter_map(program).unique();
    programs.filter_map(sentence).collect()
}

pub fn blocks(findings: &Findings) -> Vec<Block> {
    let lines = findings.sources.iter().map(|source| &source.command);
    let Ok(line) = lines.unique().exactly_one() else {
        return Vec::new();
    };
    let commands = commands(findings, line);
    if commands.is_empty() {
        return Vec::new();
    }
    let elsewhere = wanting(findings).filter(|case| !case.is_program_path_known);
    let mut files = elsewhere
        .filter_map(|case| Some(users_program(case)?.0))
        .unique();
    let folder = framed(", in the folder that holds ", &files.join(" and "), "");
    let masks = own_in_place_of_masks(&commands.iter().join(" "));
    let why = format!("To time the packets that `check` finds for its other paths{folder}{masks}:");
    let commands = commands.into_iter().map(Block::Command);
    [Block::Paragraph(why)]
        .into_iter()
        .chain(commands)
        .collect()
}

/// A `check` and a `run` for each program that calls for them. `line` is the command that was run.
pub fn commands(findings: &Findings, line: &str) -> Vec<ShellCommand> {
    let mut run = Arguments::of_line(line);
    // `hookbench`, and under `vm` its options too.
    let mut launch = run.take_through("--").unwrap_or_else(|| run.take_first());
    if run.take_first().words() != ["run"] {
        return Vec::new();
    }
    for arguments in [&mut launch, &mut run] {
        arguments.take(&OUTPUTS);
    }
    let mut launch_check = launch.clone();
    launch_check.take(&MEASURING_IN_A_GUEST);
    let specs = run.take(&["--program"]).values();
    let set_up = run.clone().take(&SET_UP);
    run.take(&TRAFFIC);
    // A replayed frame is copied, so it is never cold.
    let caches = run.clone().take(&["--cache"]).values();
    if caches.iter().any(|list| list.contains("cold")) {
        run.take(&["--cache"]);
    }
    // `check`'s longest frames, and what a tunnel makes of them, need more than the default.
    let traffic = match run.clone().take(&["--mtu"]).words().is_empty() {
        true => "--traffic pcap:{} --mtu 1800",
        false => "--traffic pcap:{}",
    };
    let is_sweep = !findings.cases.iter().map(program).all_equal();
    let pair = |case: &CaseFindings| {
        let (file, function) = users_program(case)?;
        let names_it = |spec: &&str| {
            let name = spec.rsplit('/').next().unwrap_or(spec);
            name == file || name == format!("{file}:{function}")
        };
        let mut listed = specs.iter().flat_map(|list| list.split(','));
        let spec = match is_sweep {
            true => listed.find(names_it)?,
            false => specs.first()?,
        };
        let (spec, packets) = (operand(spec), case.packets_file.as_ref()?);
        let check = launch_check.command().and("check {}", &[&spec]);
        let again = launch.command().and("run --program {}", &[&spec]);
        Some([
            check.with(&set_up).and("-o {}", &[packets]),
            again.with(&run).and(traffic, &[packets]),
        ])
    };
    let cases = wanting(findings).unique_by(|case| program(case));
    cases.filter_map(pair).flatten().collect()
}

fn wanting(findings: &Findings) -> impl Iterator<Item = &CaseFindings> {
    let cases = findings.cases.iter();
    cases.filter(|case| case.packets_file.is_some())
}

fn program(case: &CaseFindings) -> Option<&ProgramName> {
    case.params.program.as_ref()
}

/// Its file and its function.
fn users_program(case: &CaseFindings) -> Option<(&str, &str)> {
    match program(case)? {
        ProgramName::Users { file, function } => Some((file, function)),
        ProgramName::BuiltIn(_) => None,
    }
}
