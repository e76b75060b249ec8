//! The end of the short form: the kernel, the machine, the settings and the command, in brief.

use itertools::Itertools;

use super::document::Block;
use super::names::{self, Names, fact_of};
use super::numbers::{as_list, framed, number, percent, range};
use super::titles::why_unprobed;
use super::words::diagnostics;
use hookbench_analysis::Findings;
use hookbench_analysis::stats::BatchUnit;
use hookbench_base::shell::ShellCommand;
use hookbench_record::Retries;
use hookbench_record::model::{ArmName, Fact, KeyValues, cpu_model};

/// The debug options that a reader would expect of a distribution's kernel.
const USUAL_DEBUG_OPTIONS: [&str; 4] = [
    "DEBUG_LIST",
    "HARDENED_USERCOPY",
    "KFENCE",
    "PAGE_POISONING",
];

pub fn commands(findings: &Findings) -> impl Iterator<Item = ShellCommand> {
    let lines = findings.sources.iter().map(|source| &*source.command);
    lines.unique().map(ShellCommand::from_line)
}

pub fn block(findings: &Findings) -> Block {
    let cases = || findings.cases.iter();
    let arms = || cases().flat_map(|case| &case.arms);
    // The table's title has the cache state.
    let shared = KeyValues::shared_by(cases().map(|case| case.shown_without(|of| of.cache = None)));
    let settings = names::settings(&shared, &["traffic", "link", "generator"]);
    let mut parts = vec![kernels(findings), machine(findings), settings];
    let merged = range(arms().filter_map(|arm| arm.merged_length()), number);
    parts.push(framed("merged skbs of ", &merged, " B"));
    match cases().map(|case| case.has_frags).all_equal_value() {
        Ok(false) => {}
        Ok(true) => parts.push("XDP loaded with BPF_F_XDP_HAS_FRAGS".into()),
        Err(_) => parts.push("xdp.frags programs loaded with BPF_F_XDP_HAS_FRAGS".into()),
    }
    let methods = cases().filter_map(|case| case.linearization.as_ref()?.method);
    parts.extend(methods.unique().map(|method| format!("nolinear: {method}")));
    let live = cases().filter_map(|case| case.facts.get(Fact::MapsFrom));
    parts.extend(live.unique().map(|taken| format!("maps from {taken}")));
    parts.extend(skipped(findings));
    parts.push(
        match cases().map(|case| case.batch_unit).all_equal_value() {
            Ok(BatchUnit::Runs(runs)) => format!("95% intervals over {runs} runs"),
            Ok(BatchUnit::Blocks(blocks)) => format!("95% intervals over {blocks} set-ups"),
            _ => "95% intervals".into(),
        },
    );
    parts.extend(cases().filter_map(why_unprobed).unique());
    let mut retries = Retries::default();
    arms().for_each(|arm| retries.add(arm.retries));
    parts.extend((!retries.is_none()).then(|| diagnostics::retries(retries)));
    let stolen = cases()
        .filter_map(|case| case.windows.stolen)
        .filter(|of| of.share > 0.0);
    let stolen = stolen.collect_vec();
    let fate = match stolen.iter().all(|of| of.are_left_out) {
        true => " of the windows lost the CPU, and are in no whole cost",
        false => " of the windows lost the CPU, too many to leave out",
    };
    parts.push(framed(
        "",
        &range(stolen.iter().map(|of| of.share), percent),
        fate,
    ));
    parts.extend(diagnostics::how_to_get_quiet_times(findings));
    parts.retain(|part| !part.is_empty());
    Block::Footer(parts.join("; ") + ".", commands(findings).collect())
}

/// The arms that couldn't run, and in which cases unless in all.
fn skipped(findings: &Findings) -> Vec<String> {
    let names = Names::of_cases(findings);
    let all = findings.cases.iter().flat_map(|case| case.skipped.iter());
    let place =
        |arm: &ArmName| names.only_for(&findings.cases_where(|case| case.skipped.has(arm.clone())));
    let arms = all.map(|(arm, _)| arm).unique().collect_vec();
    let clause = |cases: String| {
        let there = arms.iter().filter(|arm| place(arm) == cases);
        format!("{} couldn't run{cases}", as_list(there))
    };
    arms.iter()
        .map(|arm| place(arm))
        .unique()
        .map(clause)
        .collect()
}

/// Each by its release and its patches.
pub fn kernels(findings: &Findings) -> String {
    let names = names::of_sources(findings);
    let kernel = |source| {
        let release = fact_of(findings, source, Fact::Kernel)?;
        let patches = fact_of(findings, source, Fact::Patches).unwrap_or_default();
        Some(release.to_string() + &framed(" with \"", patches, "\""))
    };
    let named = |(source, name): (usize, &String)| match kernel(source) {
        Some(kernel) if kernel.starts_with(name) => kernel,
        kernel => format!("{} ({name})", kernel.unwrap_or("unknown".into())),
    };
    let list = match (0..names.len()).map(kernel).all_equal_value() {
        Ok(only) => only.unwrap_or_default(),
        Err(_) => as_list(names.iter().enumerate().map(named)),
    };
    framed("Linux ", &list, "")
}

/// What every source has alike. The warnings have the rest.
fn machine(findings: &Findings) -> String {
    let common = |fact: Fact| {
        let mut each = (0..findings.sources.len()).map(|of| fact_of(findings, of, fact.clone()));
        each.all_equal_value().ok().flatten().unwrap_or_default()
    };
    let mut cores = findings
        .cases
        .iter()
        .flat_map(|of| of.facts.get(Fact::Core));
    let core = if cores.all_equal() {
        common(Fact::Core)
    } else {
        ""
    };
    let is_unusual =
        |word: &&str| word.starts_with(char::is_uppercase) && !USUAL_DEBUG_OPTIONS.contains(word);
    let mut debug_options = common(Fact::DebugOptions).split(' ').filter(is_unusual);
    let parts = [
        cpu_model(common(Fact::Cpu)),
        &framed("measured on: ", core, ""),
        common(Fact::Platform),
        &framed("init_on_alloc ", common(Fact::InitOnAlloc), ""),
        &debug_options.join(" "),
    ];
    parts.iter().filter(|part| !part.is_empty()).join(", ")
}
