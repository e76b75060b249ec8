//! Flame graphs of each arm, and of the difference between two.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use inferno::flamegraph::Options;
use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use itertools::Itertools;

use super::words;
use crate::document::Block;
use hookbench_analysis::profile::{ArmCosts, ArmId, ProfileDiff, Stacks};
use hookbench_analysis::{Findings, Tier};
use hookbench_record::model::ArmName;

/// inferno counts in whole numbers, so a cost is given to it in parts this small.
const PARTS_OF_A_UNIT: f64 = 1000.0;
const TITLE: &str = "hookbench";

pub fn of_arm(arm: &ArmName, stacks: &Stacks) -> Result<Block> {
    let title = format!("Flame graph of {arm}");
    for_a_page(title, folded("", stacks), Options::default())
}

/// One for each profile diff that explains an answer.
pub fn differential_flame_graphs(findings: &Findings) -> Result<Vec<Block>> {
    let diffs = findings.profiles.diffs_in(Tier::Primary);
    diffs
        .flat_map(|diff| differential(findings, diff))
        .collect()
}

/// It has the shape of the costlier side, since what only one side does would be missing from the other's.
fn differential(findings: &Findings, diff: &ProfileDiff) -> Option<Result<Block>> {
    let side = |arm: &ArmId| {
        let stacks = findings.cases[arm.case]
            .labelled(&arm.label)?
            .stacks
            .as_ref()?;
        Some((findings.profiles.costs_of(arm.case, &arm.label)?, stacks))
    };
    let mut sides = [side(&diff.before)?, side(&diff.after)?];
    let (mut names, subject) = words::sides(findings, diff);
    if sides[0].0.whole.value > sides[1].0.whole.value {
        sides.reverse();
        names.reverse();
    }
    let [cheaper, costlier] = sides.map(inclusive_costs);
    let (costs, stacks) = sides[1];
    let lines = stacks.folded.iter().map(|(stack, &samples)| {
        let cost = samples as f64 * costs.per_sample;
        format!("{stack} {:.0}", PARTS_OF_A_UNIT * cost)
    });
    let mut colours = PaletteMap::default();
    // The frame at the bottom has no name.
    colours.insert("", colour_of(0.0));
    for (function, cost) in costlier {
        let other = cheaper.get(function).copied().unwrap_or(0.0);
        colours.insert(function, colour_of((cost - other) / cost.max(other)));
    }
    let mut options = Options::default();
    options.palette_map = Some(&mut colours);
    options.bgcolors = Some(BackgroundColor::Flat(Color::new(255, 255, 255)));
    options.factor = 1.0 / PARTS_OF_A_UNIT;
    options.count_name = words::per_packet(findings, &costs.id);
    let [cheaper, costlier] = names;
    let title = format!(
        "{costlier} against {cheaper}{subject}. Widths are costs in {costlier}. With its callees, a \
         function costs more there if it is red, and less if it is blue. The colour is deepest \
         where only one side has the cost. A narrow frame's colour may be chance."
    );
    Some(for_a_page(title, lines.collect(), options))
}

/// Each function's cost with its callees, over all its callers.
fn inclusive_costs<'f>((costs, stacks): (&ArmCosts, &'f Stacks)) -> BTreeMap<&'f str, f64> {
    let mut all = BTreeMap::new();
    for (stack, &samples) in &stacks.folded {
        for function in stack.split(';').unique() {
            *all.entry(function).or_default() += samples as f64 * costs.per_sample;
        }
    }
    all
}

/// Blue for a `change` of -1, through grey, to red for 1.
fn colour_of(change: f64) -> Color {
    const GREY: f64 = 225.0;
    let strong = (GREY + 30.0 * change.abs()) as u8;
    let weak = (GREY - 125.0 * change.abs()) as u8;
    if change > 0.0 {
        Color::new(strong, weak, weak)
    } else {
        Color::new(weak, weak, strong)
    }
}

/// One interactive graph of every profile, if there is any. Each stands on a frame with its name.
pub fn flame_graph_of_all(findings: &Findings) -> Result<Option<String>> {
    let mut lines = Vec::new();
    for case in &findings.cases {
        for arm in &case.arms {
            let root = match findings.cases.len() {
                1 => format!("{};", arm.label),
                _ => format!("case {}: {};", case.index + 1, arm.label),
            };
            lines.extend(arm.stacks.iter().flat_map(|stacks| folded(&root, stacks)));
        }
    }
    let mut options = Options::default();
    options.title = TITLE.into();
    let svg = (!lines.is_empty()).then(|| draw(lines, options));
    svg.transpose()
}

/// Whether a file that starts so is from [`flame_graph_of_all`].
pub fn is_our_flame_graph(start: &[u8]) -> bool {
    let title = format!(">{TITLE}</text>");
    let start = String::from_utf8_lossy(start);
    start.contains("<!--Flame graph stack visualization.") && start.contains(&title)
}

fn folded(root: &str, stacks: &Stacks) -> Vec<String> {
    let stacks = stacks.folded.iter();
    let line = |(stack, samples)| format!("{root}{stack} {samples}");
    stacks.map(line).collect()
}

fn for_a_page(title: String, lines: Vec<String>, mut options: Options) -> Result<Block> {
    options.title = " ".into();
    options.no_javascript = true;
    options.image_width = Some(1200);
    Ok(Block::Chart {
        title,
        svg: inert(draw(lines, options)?),
        is_wide: true,
    })
}

fn draw(mut lines: Vec<String>, mut options: Options) -> Result<String> {
    for line in &mut lines {
        *line = line.replace(char::is_control, " ");
        // inferno takes a line that starts with # for a comment.
        if line.trim_start().starts_with('#') {
            line.insert(0, '_');
        }
    }
    options.hash = true;
    let mut svg = Vec::new();
    inferno::flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)
        .context("drawing the flame graph")?;
    Ok(String::from_utf8(svg)?)
}

/// Inside a page, inferno's script and styles would act on all of it, so they and their buttons go.
fn inert(mut svg: String) -> String {
    for (open, close) in [("<script", "</script>"), ("<style", "</style>")] {
        if let (Some(start), Some(end)) = (svg.find(open), svg.rfind(close)) {
            svg.replace_range(start..end + close.len(), "");
        }
    }
    let font = r#"font-family="monospace" font-size="12""#;
    svg.replacen(">Reset Zoom<", "><", 1)
        .replacen(">Search<", "><", 1)
        .replacen(r#"onload="init(evt)""#, font, 1)
}
