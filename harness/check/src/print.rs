//! Formats the findings of `check`.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::Result;
use itertools::Itertools;

use crate::findings::{CaseDifference, CheckFindings, Conclusion, ScenarioCounts};
use crate::mismatch::GLOBAL_PREFIX;
use crate::scenario::Scenario;
use hookbench_report::document::{Block, Document};
use hookbench_report::{Format, render};

const MAX_HEXDUMP_LINES: usize = 8;
const MAX_LINE_RANGES: usize = 60;

/// A label and its text.
type Labelled = (String, String);

pub fn for_this_kernel(findings: &CheckFindings, format: Format) -> Result<String> {
    Ok(match format {
        Format::Json => serde_json::to_string_pretty(findings)? + "\n",
        Format::Csv => hookbench_report::facts_as_csv(&csv_rows(findings))?,
        _ => {
            let mut document = Document::new("hookbench check");
            document.section(title(findings), blocks(findings));
            render::document(&document, format)
        }
    })
}

/// Takes each guest's findings, with the name of its kernel.
pub fn for_guests(guests: &[(String, CheckFindings)], format: Format) -> Result<String> {
    let guests = guests.iter().map(|(name, findings)| (name, findings));
    Ok(match format {
        Format::Json => serde_json::to_string_pretty(&BTreeMap::from_iter(guests))? + "\n",
        Format::Csv => {
            let mut rows = Vec::new();
            for (_, findings) in guests {
                rows.push(("kernel".into(), findings.kernel.clone()));
                rows.extend(csv_rows(findings));
            }
            hookbench_report::facts_as_csv(&rows)?
        }
        _ => {
            let mut document = Document::new("hookbench check");
            let results = guests.clone().map(|(name, findings)| {
                let text = format!("{}, on Linux {}", result(findings), findings.kernel);
                (name.clone(), text)
            });
            document.push(Block::Facts(results.collect()));
            for (name, findings) in guests {
                document.section(format!("{name}: {}", title(findings)), blocks(findings));
            }
            render::document(&document, format)
        }
    })
}

fn title(findings: &CheckFindings) -> String {
    format!("{} against {}", findings.program, findings.other_form)
}

fn result(findings: &CheckFindings) -> String {
    match findings.conclusion() {
        Conclusion::Agree => "agree".into(),
        Conclusion::CouldNotTell(reason) => format!("couldn't tell: {reason}"),
        Conclusion::Disagree => "DISAGREE".into(),
    }
}

fn blocks(findings: &CheckFindings) -> Vec<Block> {
    let mut blocks = vec![Block::Facts(summary(findings))];
    for failure in findings.failures() {
        blocks.push(Block::Facts(failure_fields(failure, findings)));
        blocks.extend(failure.packet.as_ref().map(|packet| hexdump(&packet.bytes)));
    }
    blocks.push(Block::Facts(scenario_rows(findings)));
    blocks.extend(findings.warnings.iter().cloned().map(Block::Warning));
    blocks
}

fn csv_rows(findings: &CheckFindings) -> Vec<Labelled> {
    let mut rows = [summary(findings), scenario_rows(findings)].concat();
    for failure in findings.failures() {
        let bytes = failure.packet.as_ref().map(|packet| packet.bytes.clone());
        rows.extend(failure_fields(failure, findings));
        rows.push(("bytes".into(), bytes.unwrap_or_default()));
    }
    rows
}

fn list(items: impl IntoIterator<Item: Display>) -> String {
    let text = items.into_iter().join(", ");
    if text.is_empty() { "none".into() } else { text }
}

fn counts(counts: &BTreeMap<String, u64>) -> String {
    list(counts.iter().map(|(what, count)| format!("{what} {count}")))
}

fn summary(findings: &CheckFindings) -> Vec<Labelled> {
    let (hook, given) = (&findings.hooks[0], findings.given);
    let (compared, found, tried) = (findings.compared, findings.found, findings.tried);
    let packets = format!("{compared} compared, {found} of them found in {tried} tries");
    let (verdicts, fates) = (counts(&findings.verdicts), counts(&findings.fates));
    let verdicts = format!("{verdicts} (of the {given} given packets)");
    let sent = findings.total(|counts| counts.sent);
    let differing = findings.total(|counts| counts.differing);
    let link = format!("{sent} sent, {differing} differ; the given packets at {hook}: {fates}");
    let mut maps = format!("compared: {}", list(&findings.maps_compared));
    if findings.failures().any(CaseDifference::is_in_maps) {
        maps.insert_str(0, "differ; ");
    }
    let control = match findings.nondeterministic_cases {
        0 if findings.nondeterministic_maps.is_empty() => format!("{hook} against {hook} agrees"),
        cases => format!(
            "{hook} differs from {hook} on {cases} packets and in these maps: {}. Those parts weren't compared",
            list(&findings.nondeterministic_maps)
        ),
    };
    let fields = [
        ("result", result(findings)),
        ("conditions", list(&findings.assumed)),
        ("input", findings.source.clone()),
        ("packets", packets),
        ("verdicts", verdicts),
        ("live link", link),
        ("maps", maps),
        ("not compared", not_compared(findings)),
        ("control", control),
        ("coverage", coverage(findings)),
        ("not reached", unreached(findings)),
        ("loader", findings.loader.clone()),
    ];
    let live = findings.maps_from.clone().map(|taken| ("maps from", taken));
    let all = fields.into_iter().chain(live);
    all.map(|(label, text)| (label.into(), text)).collect()
}

fn not_compared(findings: &CheckFindings) -> String {
    let mut all = Vec::new();
    for (name, reason) in &findings.maps_not_compared {
        let is_global = name.starts_with(GLOBAL_PREFIX);
        let kind = if is_global { "" } else { "map " };
        all.push(format!("{kind}{name} ({reason})"));
    }
    if findings.has_metadata {
        all.push("the XDP metadata".into());
    }
    if let skipped @ 1.. = findings.given + findings.found - findings.compared {
        all.push(format!(
            "what {skipped} later packets of the capture, which took no new path, do to the maps"
        ));
    }
    list(all)
}

fn coverage(findings: &CheckFindings) -> String {
    if let Some(reason) = &findings.trace_error {
        return format!("not counted: {reason}");
    }
    let (reached, all) = (findings.blocks_reached, findings.blocks);
    let (percent, given) = (100 * reached / all.max(1), findings.blocks_given);
    format!("{reached} of {all} basic blocks reached ({percent}%), {given} by the given packets")
}

fn unreached(findings: &CheckFindings) -> String {
    if findings.trace_error.is_some() {
        return "not known".into();
    } else if findings.blocks_reached == findings.blocks {
        return "nothing".into();
    } else if findings.unreached.is_empty() {
        return "only parts of lines, or code without line info".into();
    }
    let mut ranges = findings.unreached.iter().flat_map(|(file, numbers)| {
        let ranges = numbers.chunk_by(|a, b| a + 1 == *b);
        ranges.map(move |range| match range {
            [first, .., last] => (file, format!("{first}-{last}")),
            _ => (file, range[0].to_string()),
        })
    });
    let shown = ranges.by_ref().take(MAX_LINE_RANGES).into_group_map();
    let files = shown.into_iter().sorted();
    let mut files = files.map(|(file, ranges)| format!("{file}:{}", ranges.join(", ")));
    let more = ranges.next().map_or("", |_| ", and more in --format json");
    files.join("; ") + more
}

fn scenario_rows(findings: &CheckFindings) -> Vec<Labelled> {
    let row = |counts: &ScenarioCounts| {
        let (scenario, sent, verified) = (counts.scenario, counts.sent, counts.verified);
        let is_here = |difference: &CaseDifference| difference.scenario == scenario;
        let grade = if findings.failures().any(is_here) {
            "DISAGREE"
        } else {
            "excused by --assume"
        };
        let text = match &counts.not_tried {
            Some(reason) => format!("not tried: {reason}"),
            _ if sent == 0 => "not tried: no packet suits it".into(),
            _ if counts.differing > 0 => format!("{} of {sent} differ ({grade})", counts.differing),
            _ if findings.differences.iter().any(is_here) => {
                format!("the maps differ after {sent} packets ({grade})")
            }
            _ if verified == 0 => "not tried: no such skb reached tc".into(),
            _ if scenario == Scenario::Merged && findings.turns_gro_off => {
                format!("{verified} agree, as `attach` turns GRO off")
            }
            _ => format!("{verified} agree"),
        };
        (scenario.label().into(), text)
    };
    findings.scenarios.iter().map(row).collect()
}

fn failure_fields(failure: &CaseDifference, findings: &CheckFindings) -> Vec<Labelled> {
    let mut name = "no one packet; the maps differ at the end".to_string();
    let mut condition = failure.scenario.phrase().to_string();
    if let Some(packet) = &failure.packet {
        name = format!("{}, {} bytes", packet.name, packet.bytes.len() / 2);
        if let Some(bytes) = packet.linear_bytes {
            condition += &format!(": {bytes} bytes are linear");
        }
        if packet.frames > 1 {
            condition += &format!(": {} such segments in a row", packet.frames);
        }
    }
    match failure.earlier_packets {
        0 => {}
        1 => condition += ", after one packet before it",
        count => condition += &format!(", after the {count} packets before it"),
    }
    let ([own, theirs], mismatch) = (&findings.hooks, failure.mismatch.clone());
    let mut fields = vec![
        ("first to differ".into(), name),
        ("condition".into(), condition),
        ("differs in".into(), mismatch.differs_in),
        (format!("at {own}"), mismatch.original),
        (format!("at {theirs}"), mismatch.other),
    ];
    if let Some(divergence) = &failure.divergence {
        fields.push(("divergence".into(), divergence.clone()));
    }
    if let Some(last) = failure.explained_by.last() {
        let names = failure.explained_by.iter().join(" or ");
        let mut causes = last.differences().iter().map(|cause| cause.row().what);
        let text = format!("--assume {names}. At tc {}", causes.join(", or "));
        fields.push(("explained by".into(), text));
    }
    fields
}

/// Lays hex digits out as `tcpdump -x` does.
fn hexdump(digits: &str) -> Block {
    const BYTES_PER_LINE: usize = 16;
    let lines = digits.as_bytes().chunks(2 * BYTES_PER_LINE).enumerate();
    let lines = lines.take(MAX_HEXDUMP_LINES).map(|(line, digits)| {
        let words = digits.chunks(4).map(String::from_utf8_lossy).join(" ");
        format!("{:04x}: {words}", line * BYTES_PER_LINE)
    });
    Block::Listing(lines.collect())
}
