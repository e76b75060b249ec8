//! The end of the short form: the kernel, the machine, the settings and the command, in brief.

use itertools::Itertools;

use super::document::Block;
use super::names;
use super::numbers::{as_list, number, range};
use super::windows::why_unread;
use super::words::warnings;
use crate::analysis::{Basis, Findings, Retries};
use hookbench_base::shell::Command;
use hookbench_record::model::{Fact, KeyValues, cpu_model};

pub fn commands(findings: &Findings) -> impl Iterator<Item = Command> {
    let lines = findings
        .sources
        .iter()
        .map(|source| source.command.as_str());
    lines.unique().map(Command::from_line)
}

pub fn block(findings: &Findings) -> Block {
    let cases = || findings.cases.iter();
    let mut parts = vec![kernels(findings), machine(findings), settings(findings)];
    let merged = cases()
        .flat_map(|case| case.merged_lengths.clone())
        .collect_vec();
    parts.extend(
        (!merged.is_empty()).then(|| format!("merged skbs of {} B", range(merged, number))),
    );
    match cases().map(|case| case.has_frags).all_equal_value() {
        Ok(false) => {}
        Ok(true) => parts.push("XDP loaded with BPF_F_XDP_HAS_FRAGS".into()),
        Err(_) => parts.push("xdp.frags programs loaded with BPF_F_XDP_HAS_FRAGS".into()),
    }
    let methods = cases().filter_map(|case| case.linearization.as_ref()?.method);
    parts.extend(methods.unique().map(|method| format!("nolinear: {method}")));
    let skipped = cases().flat_map(|case| case.skipped.iter().map(|(arm, _)| arm.to_string()));
    let skipped = skipped.unique().collect_vec();
    parts.extend((!skipped.is_empty()).then(|| format!("{} couldn't run", as_list(&skipped))));
    parts.push(match cases().map(|case| case.basis).all_equal_value() {
        Ok(Basis::Runs(runs)) => format!("95% intervals over {runs} runs"),
        Ok(Basis::Blocks(blocks)) => format!("95% intervals over {blocks} set-ups"),
        _ => "95% intervals".into(),
    });
    parts.extend(cases().filter_map(|case| why_unread(case.origin)).unique());
    let mut retries = Retries::default();
    for arm in cases().flat_map(|case| &case.arms) {
        retries.add(arm.retries);
    }
    parts.extend((!retries.is_none()).then(|| warnings::retries(retries)));
    parts.retain(|part| !part.is_empty());
    Block::Colophon {
        set_up: parts.join("; ") + ".",
        commands: commands(findings).collect(),
    }
}

/// Each by its release and its patches.
pub fn kernels(findings: &Findings) -> String {
    let names = names::of_sources(findings);
    let kernel = |source| {
        let release = names::fact_of(findings, source, Fact::Kernel)?;
        let patches = names::fact_of(findings, source, Fact::Patches);
        Some(match patches {
            Some(subjects) => format!("{release} with \"{subjects}\""),
            None => release,
        })
    };
    let all = (0..names.len()).map(kernel).collect_vec();
    if let Ok(only) = all.iter().all_equal_value() {
        return only
            .as_ref()
            .map(|kernel| format!("Linux {kernel}"))
            .unwrap_or_default();
    }
    let named = |(name, kernel): (&String, Option<String>)| match kernel {
        Some(kernel) if kernel.starts_with(name.as_str()) => kernel,
        kernel => format!("{} ({name})", kernel.unwrap_or("unknown".into())),
    };
    format!(
        "Linux {}",
        as_list(&names.iter().zip(all).map(named).collect_vec())
    )
}

/// What every source has alike. The warnings have the rest.
fn machine(findings: &Findings) -> String {
    let common = |fact: Fact| {
        let mut each = (0..findings.sources.len())
            .map(|source| names::fact_of(findings, source, fact.clone()));
        each.all_equal_value().ok()?
    };
    let cores = findings.cases.iter().map(|case| case.facts.get(Fact::Core));
    let has_one_core = cores.flatten().all_equal();
    let parts = [
        common(Fact::Cpu).map(|cpu| cpu_model(&cpu).into()),
        common(Fact::Core)
            .filter(|_| has_one_core)
            .map(|core| format!("measured on: {core}")),
        common(Fact::Platform),
        common(Fact::InitOnAlloc).map(|state| format!("init_on_alloc {state}")),
        common(Fact::DebugOptions).and_then(|options| unusual(&options)),
    ];
    parts.into_iter().flatten().join(", ")
}

/// Those of a kernel's debug options that a reader wouldn't expect of a distribution's.
fn unusual(options: &str) -> Option<String> {
    const USUAL: [&str; 4] = [
        "DEBUG_LIST",
        "HARDENED_USERCOPY",
        "KFENCE",
        "PAGE_POISONING",
    ];
    let is_unusual = |word: &&str| word.starts_with(char::is_uppercase) && !USUAL.contains(word);
    let names = options.split(' ').filter(is_unusual).join(" ");
    (!names.is_empty()).then_some(names)
}

/// Those that every case has. The table's title has the cache state.
fn settings(findings: &Findings) -> String {
    let params = KeyValues::shared_by(
        findings
            .cases
            .iter()
            .map(|case| case.shown_params.without("cache")),
    );
    let explain_themselves = ["traffic", "link", "generator"];
    let word = |(name, value): (&str, &str)| {
        if explain_themselves.contains(&name) {
            value.into()
        } else {
            format!("{name}={value}")
        }
    };
    names::ordered(&params).into_iter().map(word).join(" ")
}
