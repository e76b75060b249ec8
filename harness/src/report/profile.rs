//! A profile as shares, a call tree and a flame graph.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::document::{Block, Table};
use super::numbers::number;
use crate::analysis::{Arm, Findings, Profile};

/// A callee below this share of all samples is left out of the tree, as in `perf report`.
const SHOWN_PERCENT: f64 = 0.5;
const CALLEE_LEVELS: usize = 2;
/// The kernel records 127 frames by default. This bounds what a damaged file can ask for.
const DEEPEST_STACK: usize = 256;
/// Deeper callees are indented no further, so that they fit a mail.
const DEEPEST_INDENT: usize = 14;

pub(super) fn blocks(arm: &Arm, with_charts: bool) -> Result<Vec<Block>> {
    let Some(profile) = arm.profile.as_ref().filter(|profile| profile.samples() > 0) else {
        return Ok(Vec::new());
    };
    let title = format!(
        "profile of {}: {} samples of {}",
        arm.label,
        number(profile.samples() as f64),
        profile.event
    );
    let mut table = Table::new(title, "function, with its callees").columns(["share"]);
    for (function, has_symbol) in profile
        .functions
        .iter()
        .chain([&(Profile::USER.to_string(), true)])
    {
        let unseen = if *has_symbol {
            "not visible (inlined, or not reached)"
        } else {
            "not visible (no such symbol)"
        };
        let unseen = if function == Profile::USER {
            "no samples"
        } else {
            unseen
        };
        table.row(
            function,
            [profile
                .share(function)
                .map_or(unseen.into(), |share| format!("{share:.2}%"))],
        );
    }
    let mut blocks = Vec::from_iter(table.into_block());
    let tree = tree(profile);
    if !tree.is_empty() {
        blocks.push(Block::Listing(tree));
    }
    if with_charts {
        let title = format!("Flame graph of {}", arm.label);
        blocks.push(Block::Chart {
            svg: flame_graph(&[(String::new(), profile)], &title, false)?,
            title,
            is_wide: true,
        });
    }
    Ok(blocks)
}

#[derive(Default)]
struct Node<'a> {
    samples: f64,
    callees: BTreeMap<&'a str, Node<'a>>,
}

/// The chosen functions as they call one another, each with its nearest callees.
fn tree(profile: &Profile) -> Vec<String> {
    let is_chosen = |name: &str| profile.functions.iter().any(|(chosen, _)| chosen == name);
    let mut root = Node::default();
    for (stack, &samples) in &profile.stacks {
        let mut node = &mut root;
        let mut levels_left = 0;
        for function in stack.split(';').take(DEEPEST_STACK) {
            if is_chosen(function) {
                levels_left = CALLEE_LEVELS + 1;
            }
            if levels_left > 0 {
                levels_left -= 1;
                node = node.callees.entry(function).or_default();
                node.samples += samples as f64;
            }
        }
    }
    let mut lines = Vec::new();
    list(&root, 0, 100.0 / profile.samples() as f64, &mut lines);
    lines
}

fn list(node: &Node, depth: usize, percent_per_sample: f64, lines: &mut Vec<String>) {
    let mut callees: Vec<_> = node.callees.iter().collect();
    callees.sort_by(|a, b| b.1.samples.total_cmp(&a.1.samples));
    for (name, callee) in callees {
        let share = callee.samples * percent_per_sample;
        if depth == 0 || share >= SHOWN_PERCENT {
            lines.push(format!(
                "{:indent$}{share:5.2}% {name}",
                "",
                indent = 2 * depth.min(DEEPEST_INDENT)
            ));
            list(callee, depth + 1, percent_per_sample, lines);
        }
    }
}

/// One interactive graph of every profile, if there is any.
pub fn flame_graph_of_all(findings: &Findings) -> Result<Option<String>> {
    let mut profiles = Vec::new();
    for (index, case) in findings.cases.iter().enumerate() {
        for arm in &case.arms {
            let Some(profile) = &arm.profile else {
                continue;
            };
            let name = match findings.cases.len() {
                1 => arm.label.to_string(),
                _ => format!("case {}: {}", index + 1, arm.label),
            };
            profiles.push((name, profile));
        }
    }
    if profiles.is_empty() {
        return Ok(None);
    }
    flame_graph(&profiles, "hookbench", true).map(Some)
}

/// Each profile stands on a frame with its name, unless that is empty.
fn flame_graph(
    profiles: &[(String, &Profile)],
    title: &str,
    is_interactive: bool,
) -> Result<String> {
    let mut lines = Vec::new();
    for (name, profile) in profiles {
        let root = if name.is_empty() {
            String::new()
        } else {
            name.replace(';', ",") + ";"
        };
        lines.extend(profile.stacks.iter().map(|(stack, samples)| {
            format!("{root}{stack} {samples}").replace(char::is_control, " ")
        }));
    }
    // inferno takes a line that starts with # for a comment.
    for line in &mut lines {
        if line.trim_start().starts_with('#') {
            line.insert(0, '_');
        }
    }
    let mut options = inferno::flamegraph::Options::default();
    options.title = if is_interactive { title } else { " " }.into();
    options.hash = true;
    options.no_javascript = !is_interactive;
    options.image_width = (!is_interactive).then_some(1200);
    let mut svg = Vec::new();
    inferno::flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)
        .context("drawing the flame graph")?;
    let svg = String::from_utf8(svg)?;
    Ok(if is_interactive { svg } else { inert(&svg) })
}

/// Inside a page, inferno's script and styles would act on all of it, so they and their buttons go.
fn inert(svg: &str) -> String {
    let without = |svg: &str, tag: &str| match (
        svg.find(&format!("<{tag}")),
        svg.rfind(&format!("</{tag}>")),
    ) {
        (Some(start), Some(end)) => format!("{}{}", &svg[..start], &svg[end + tag.len() + 3..]),
        _ => svg.to_string(),
    };
    let svg = svg
        .replacen(">Reset Zoom<", "><", 1)
        .replacen(">Search<", "><", 1);
    without(&without(&svg, "script"), "style").replacen(
        r#"onload="init(evt)""#,
        r#"font-family="monospace" font-size="12""#,
        1,
    )
}
