//! Flame graphs of each arm, and of the difference between two.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use inferno::flamegraph::Options;
use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use itertools::Itertools;

use super::{ranked, words};
use crate::analysis::{Contrast, Costs, Findings, Rank, Stacks};
use crate::layout::document::Block;
use hookbench_record::model::Label;

/// inferno counts in whole numbers, so a cost is given to it in parts this small.
const PARTS_OF_A_UNIT: f64 = 1000.0;
const TITLE: &str = "hookbench";

pub(super) fn of_arm(arm: &Label, stacks: &Stacks) -> Result<Block> {
    Ok(Block::Chart {
        svg: for_a_page(folded("", stacks), Options::default())?,
        title: format!("Flame graph of {arm}"),
        is_wide: true,
    })
}

/// One for each difference that explains an answer.
pub fn differential_flame_graphs(findings: &Findings) -> Result<Vec<Block>> {
    let graphs = ranked(findings, Rank::Headline).map(|of| differential(findings, of));
    graphs.filter_map(Result::transpose).collect()
}

/// It has the shape of the dearer side, since what only one side does would be missing from the other's.
fn differential(findings: &Findings, contrast: &Contrast) -> Result<Option<Block>> {
    let (arm, mut names) = words::sides(findings, contrast);
    let sides = [&contrast.before, &contrast.after];
    let [Some(mut cheaper), Some(mut dearer)] =
        sides.map(|side| findings.profiles.costs_of(side.case, &side.label))
    else {
        return Ok(None);
    };
    if cheaper.whole.value > dearer.whole.value {
        (cheaper, dearer) = (dearer, cheaper);
        names.reverse();
    }
    let line = |(stack, &samples): (&String, &u64)| {
        let cost = samples as f64 * dearer.per_sample;
        format!("{stack} {:.0}", PARTS_OF_A_UNIT * cost)
    };
    let lines = stacks_of(findings, dearer).map(line);
    let mut colours = PaletteMap::default();
    // The frame at the bottom has no name.
    colours.insert("", colour_of(0.0));
    let in_cheaper = costs_with_callees(findings, cheaper);
    for (function, cost) in costs_with_callees(findings, dearer) {
        let other = in_cheaper.get(function).copied().unwrap_or(0.0);
        colours.insert(function, colour_of((cost - other) / cost.max(other)));
    }
    let mut options = Options::default();
    options.palette_map = Some(&mut colours);
    options.bgcolors = Some(BackgroundColor::Flat(Color::new(255, 255, 255)));
    options.factor = 1.0 / PARTS_OF_A_UNIT;
    options.count_name = words::per_packet(findings, dearer);
    let [cheaper, dearer] = names;
    let title = format!(
        "{dearer} against {cheaper}{}{}. Widths are costs in {dearer}. With its callees, a \
         function costs more there if it is red, and less if it is blue. The colour is deepest \
         where only one side has the cost. A narrow frame's colour may be chance.",
        arm.map_or(String::new(), |arm| format!(" under {arm}")),
        words::for_case(findings, contrast.after.case)
    );
    Ok(Some(Block::Chart {
        svg: for_a_page(lines.collect(), options)?,
        title,
        is_wide: true,
    }))
}

fn stacks_of<'f>(
    findings: &'f Findings,
    costs: &Costs,
) -> impl Iterator<Item = (&'f String, &'f u64)> + use<'f> {
    let arm = findings.cases[costs.of.case].labelled(&costs.of.label);
    arm.into_iter()
        .flat_map(|arm| &arm.stacks)
        .flat_map(|stacks| &stacks.folded)
}

/// Each function's cost, over all its callers.
fn costs_with_callees<'f>(findings: &'f Findings, costs: &Costs) -> BTreeMap<&'f str, f64> {
    let mut all = BTreeMap::new();
    for (stack, &samples) in stacks_of(findings, costs) {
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
    for (index, case) in findings.cases.iter().enumerate() {
        for arm in &case.arms {
            let name = match findings.cases.len() {
                1 => arm.label.to_string(),
                _ => format!("case {}: {}", index + 1, arm.label),
            };
            if let Some(stacks) = &arm.stacks {
                lines.extend(folded(&(name.replace(';', ",") + ";"), stacks));
            }
        }
    }
    let mut options = Options::default();
    options.title = TITLE.into();
    (!lines.is_empty())
        .then(|| draw(lines, options))
        .transpose()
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

fn for_a_page(lines: Vec<String>, mut options: Options) -> Result<String> {
    options.title = " ".into();
    options.no_javascript = true;
    options.image_width = Some(1200);
    Ok(inert(&draw(lines, options)?))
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
