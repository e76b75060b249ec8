//! Lays the findings of `check` out.

use std::collections::BTreeMap;

use anyhow::Result;
use itertools::Itertools;

use super::findings::{Answer, Difference, Findings, Tally};
use super::link::SMALL_MTU;
use super::outcome::GLOBAL;
use crate::handover::Handover;
use hookbench_report::layout::document::{Block, Document};
use hookbench_report::layout::{self, Format, render};

const BYTES_SHOWN: usize = 128;
const LINES_LISTED: usize = 60;

pub fn of_one(findings: &Findings, format: Format) -> Result<String> {
    Ok(match format {
        Format::Json => serde_json::to_string_pretty(findings)? + "\n",
        Format::Csv => layout::facts_as_csv(&all_facts(findings))?,
        _ => {
            let mut document = Document::new("hookbench check");
            document.push(Block::Heading(subject(findings)));
            document.extend(blocks(findings));
            render::document(&document, format)
        }
    })
}

/// Each comes with the name of its kernel.
pub fn of_kernels(kernels: &[(String, Findings)], format: Format) -> Result<String> {
    Ok(match format {
        Format::Json => {
            let by_name: BTreeMap<_, _> = kernels
                .iter()
                .map(|(name, findings)| (name, findings))
                .collect();
            serde_json::to_string_pretty(&by_name)? + "\n"
        }
        Format::Csv => {
            let of = |(_, findings): &(String, Findings)| {
                [
                    vec![("kernel".into(), findings.kernel.clone())],
                    all_facts(findings),
                ]
                .concat()
            };
            layout::facts_as_csv(&kernels.iter().flat_map(of).collect_vec())?
        }
        _ => {
            let mut document = Document::new("hookbench check");
            let result_on = |(name, findings): &(String, Findings)| {
                (
                    name.clone(),
                    format!("{}, on Linux {}", result(findings), findings.kernel),
                )
            };
            document.push(Block::Facts(kernels.iter().map(result_on).collect()));
            for (name, findings) in kernels {
                document.section(format!("{name}: {}", subject(findings)), blocks(findings));
            }
            render::document(&document, format)
        }
    })
}

fn subject(findings: &Findings) -> String {
    format!("{} against {}", findings.program, findings.other_form)
}

fn result(findings: &Findings) -> String {
    match findings.answer() {
        Answer::Agree => "agree".into(),
        Answer::CouldNotTell(reason) => format!("couldn't tell: {reason}"),
        Answer::Disagree => "DISAGREE".into(),
    }
}

fn blocks(findings: &Findings) -> Vec<Block> {
    let mut blocks = vec![Block::Facts(facts(findings))];
    let failures = findings
        .differences
        .iter()
        .filter(|difference| difference.is_failure);
    blocks.extend(failures.flat_map(|failure| of_failure(failure, findings)));
    blocks.push(Block::Facts(
        findings
            .handovers
            .iter()
            .map(|tally| of_tally(tally, findings))
            .collect(),
    ));
    blocks.extend(warnings(findings).into_iter().map(Block::Warning));
    blocks
}

fn all_facts(findings: &Findings) -> Vec<(String, String)> {
    let mut all = facts(findings);
    all.extend(
        findings
            .handovers
            .iter()
            .map(|tally| of_tally(tally, findings)),
    );
    let failures = findings
        .differences
        .iter()
        .filter(|difference| difference.is_failure);
    all.extend(failures.flat_map(|failure| {
        let mut facts = facts_of_failure(failure, findings);
        facts.push(("bytes".into(), failure.input.clone()));
        facts
    }));
    all
}

fn list(names: &[String]) -> String {
    if names.is_empty() {
        "none".into()
    } else {
        names.join(", ")
    }
}

fn counted(counts: &BTreeMap<String, u64>) -> String {
    list(
        &counts
            .iter()
            .map(|(what, count)| format!("{what} {count}"))
            .collect_vec(),
    )
}

fn facts(findings: &Findings) -> Vec<(String, String)> {
    let Findings {
        compared,
        found,
        tried,
        given,
        ..
    } = findings;
    let own = &findings.hooks[0];
    let sum = |count: fn(&Tally) -> u64| findings.handovers.iter().map(count).sum::<u64>();
    let maps_differ = findings
        .differences
        .iter()
        .any(|difference| difference.is_in_maps && difference.is_failure);
    let control = match (findings.unsteady, &findings.unsteady_maps[..]) {
        (0, []) => format!("{own} against {own} agrees"),
        (packets, maps) => format!(
            "{own} differs from {own} on {packets} packets and in these maps: {}. Those parts weren't compared",
            list(maps)
        ),
    };
    let facts = [
        ("result", result(findings)),
        ("conditions", conditions(findings)),
        ("input", findings.source.clone()),
        (
            "packets",
            format!("{compared} compared, {found} of them found in {tried} tries"),
        ),
        (
            "verdicts",
            format!(
                "{} (of the {given} given packets)",
                counted(&findings.verdicts)
            ),
        ),
        (
            "live link",
            format!(
                "{} sent, {} differ; the given packets at {own}: {}",
                sum(|tally| tally.sent),
                sum(|tally| tally.differing),
                counted(&findings.fates)
            ),
        ),
        (
            "maps",
            format!(
                "{}compared: {}",
                if maps_differ { "differ; " } else { "" },
                list(&findings.maps_compared)
            ),
        ),
        ("not compared", list(&not_compared(findings))),
        ("control", control),
        ("coverage", coverage(findings)),
        ("not reached", unreached(findings)),
        ("loader", findings.loader.clone()),
    ];
    facts.map(|(name, fact)| (name.into(), fact)).into()
}

fn conditions(findings: &Findings) -> String {
    list(
        &findings
            .assumed
            .iter()
            .map(ToString::to_string)
            .collect_vec(),
    )
}

fn not_compared(findings: &Findings) -> Vec<String> {
    let maps = findings.maps_not_compared.iter();
    let mut all = maps
        .map(|(name, why)| {
            let kind = if name.starts_with(GLOBAL) { "" } else { "map " };
            format!("{kind}{name} ({why})")
        })
        .collect_vec();
    all.extend(
        findings
            .has_metadata
            .then(|| "the metadata ahead of a packet".into()),
    );
    let left_out = findings.given + findings.found - findings.compared;
    if left_out > 0 {
        all.push(format!(
            "what {left_out} later packets of the capture, which took no new path, do to the maps"
        ));
    }
    all
}

fn coverage(findings: &Findings) -> String {
    match &findings.coverage.blocks {
        Ok([reached, all]) => format!(
            "{reached} of {all} basic blocks reached ({}%), {} by the given packets",
            100 * reached / all.max(&1),
            findings.coverage.blocks_given,
        ),
        Err(reason) => format!("not counted: {reason}"),
    }
}

fn unreached(findings: &Findings) -> String {
    let files = &findings.coverage.unreached;
    match findings.coverage.blocks {
        Ok([reached, all]) if reached == all => return "nothing".into(),
        Ok(_) if files.is_empty() => {
            return "only parts of lines, or code without line info".into();
        }
        Err(_) => return "not known".into(),
        Ok(_) => {}
    }
    let mut room = LINES_LISTED;
    let of_file = |(file, numbers): (&String, &Vec<u32>)| {
        let runs = numbers
            .chunk_by(|a, b| a + 1 == *b)
            .take(room)
            .collect_vec();
        room -= runs.len();
        let in_words = |run: &&[u32]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        };
        (!runs.is_empty()).then(|| format!("{file}:{}", runs.iter().map(in_words).join(", ")))
    };
    let listed = files.iter().filter_map(of_file).join("; ");
    let runs: usize = files
        .values()
        .map(|numbers| numbers.chunk_by(|a, b| a + 1 == *b).count())
        .sum();
    if runs > LINES_LISTED {
        format!("{listed}, and more in --format json")
    } else {
        listed
    }
}

fn of_tally(tally: &Tally, findings: &Findings) -> (String, String) {
    let Tally {
        handover,
        sent,
        as_asked,
        differing,
        ..
    } = *tally;
    let mut own = findings
        .differences
        .iter()
        .filter(|difference| difference.handover == handover);
    let grade = if own.clone().any(|difference| difference.is_failure) {
        "DISAGREE"
    } else {
        "as you vouch, such packets don't occur"
    };
    let outcome = match (&tally.not_tried, differing) {
        (Some(reason), _) => format!("not tried: {reason}"),
        _ if sent == 0 => "not tried: no packet suits it".into(),
        (_, 1..) => format!("{differing} of {sent} differ ({grade})"),
        _ if own.next().is_some() => format!("the maps differ after {sent} packets ({grade})"),
        _ if as_asked == 0 => "not tried: no skb reached tc like that".into(),
        _ if handover == Handover::Merged && findings.turns_gro_off => {
            format!("{as_asked} agree, as `attach` turns GRO off")
        }
        _ => format!("{as_asked} agree"),
    };
    let name = match handover {
        Handover::Linear => "linear".into(),
        Handover::Cloned => "cloned".into(),
        Handover::HeadersInFragments => "headers in frags".into(),
        Handover::PayloadInFragments => "payload in frags".into(),
        Handover::FilterBehind => "a filter behind".into(),
        Handover::TagStripped => "VLAN tag stripped".into(),
        Handover::SmallMtu => format!("out at MTU {SMALL_MTU}"),
        Handover::AfterPauses => "after pauses".into(),
        Handover::Merged => "merged by GRO".into(),
        Handover::NoEthernet => "no Ethernet header".into(),
        Handover::HardwareChecksum => "CHECKSUM_COMPLETE".into(),
        Handover::Tagged => "VLAN tag in frame".into(),
    };
    (name, outcome)
}

fn facts_of_failure(failure: &Difference, findings: &Findings) -> Vec<(String, String)> {
    let [own, theirs] = findings.hooks.clone().map(|hook| format!("at {hook}"));
    let mut packet = failure.packet.clone();
    if !failure.input.is_empty() {
        packet += &format!(", {} bytes", failure.input.len() / 2);
    }
    let mut condition = failure.handover.in_words().to_string();
    if let Some(bytes) = failure.linear_bytes {
        condition += &format!(": {bytes} bytes are linear");
    }
    if failure.frames > 1 {
        condition += &format!(": {} such segments in a row", failure.frames);
    }
    match failure.earlier_packets {
        0 => {}
        1 => condition += ", after one packet before it",
        count => condition += &format!(", after the {count} packets before it"),
    }
    let mut facts = vec![
        ("first to differ".into(), packet),
        ("condition".into(), condition),
        ("differs in".into(), failure.differs_in.clone()),
        (own, failure.original.clone()),
        (theirs, failure.other.clone()),
    ];
    facts.extend(
        failure
            .parting
            .clone()
            .map(|parting| ("they part".into(), parting)),
    );
    if let Some(name) = failure.explained_by.last() {
        let names = failure.explained_by.iter().join(" or ");
        let what = name
            .differences()
            .iter()
            .map(|row| row.row().what)
            .join(", or ");
        facts.push((
            "explained by".into(),
            format!("--assume {names}. At tc {what}"),
        ));
    }
    facts
}

fn of_failure(failure: &Difference, findings: &Findings) -> Vec<Block> {
    const DIGITS_IN_A_LINE: usize = 32;
    let lines = failure
        .input
        .as_bytes()
        .chunks(DIGITS_IN_A_LINE)
        .take(2 * BYTES_SHOWN / DIGITS_IN_A_LINE);
    let lines = lines.enumerate().map(|(line, digits)| {
        let words = digits.chunks(4).map(String::from_utf8_lossy).join(" ");
        format!("{:04x}: {words}", line * DIGITS_IN_A_LINE / 2)
    });
    let listing = (!failure.input.is_empty()).then(|| Block::Listing(lines.collect()));
    [Block::Facts(facts_of_failure(failure, findings))]
        .into_iter()
        .chain(listing)
        .collect()
}

fn warnings(findings: &Findings) -> Vec<String> {
    let mut warnings = findings.warnings.clone();
    if findings.ran_out_of_time {
        warnings.push("the search ran out of time, so another run may find other packets".into());
    }
    warnings
}
