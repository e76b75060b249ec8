//! What `check` found, and how it is shown.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use super::Check;
use super::subject::Difference;
use crate::model::Family;
use crate::program::Instance;
use crate::program::hex;
use crate::report::document::{Block, Document};
use crate::report::{Format, render};

const BYTES_SHOWN: usize = 96;

#[derive(Serialize)]
pub struct FirstDifference {
    packet: String,
    input: String,
    differs_in: String,
    original: String,
    other: String,
}

impl FirstDifference {
    pub(super) fn new(
        packet: &str,
        frame: &[u8],
        [differs_in, original, other]: Difference,
    ) -> Self {
        Self {
            packet: packet.into(),
            input: hex(frame),
            differs_in,
            original,
            other,
        }
    }
}

#[derive(Serialize)]
pub struct Findings {
    program: String,
    other_form: String,
    hooks: [String; 2],
    loader: &'static str,
    caveats: Vec<&'static str>,
    /// About the set-up options.
    warnings: Vec<String>,
    pub source: String,
    pub compared: u64,
    /// Frames that a test run refuses.
    pub not_run: u64,
    pub differing: u64,
    /// Packets on which the original differed from its own control.
    pub unsteady: u64,
    pub verdicts: BTreeMap<&'static str, u64>,
    /// What became of the original's packets on a live link.
    pub fates: BTreeMap<&'static str, u64>,
    pub differing_live: u64,
    /// Whether a stock packet with a VLAN tag fared differently there.
    pub differs_when_tagged: bool,
    pub maps_compared: Vec<String>,
    /// Each with the reason.
    pub maps_not_compared: BTreeMap<String, String>,
    pub maps_differ: bool,
    pub unsteady_maps: Vec<String>,
    /// Basic blocks reached and in all, or why they couldn't be counted.
    pub blocks: Result<[usize; 2], String>,
    pub first: Option<FirstDifference>,
}

impl Findings {
    pub(super) fn new(check: &Check, hooks: [Family; 2], other: &Instance) -> Self {
        Self {
            program: check.program.label(),
            other_form: check
                .tc_version
                .as_ref()
                .map_or(format!("its rewrite for {}", hooks[1]), |version| {
                    version.label()
                }),
            hooks: hooks.map(|hook| hook.to_string()),
            loader: other.linked.loader,
            caveats: other.caveats.iter().copied().collect(),
            warnings: other
                .presets
                .warnings()
                .map(|warning| warning.to_string())
                .collect(),
            source: String::new(),
            compared: 0,
            not_run: 0,
            differing: 0,
            unsteady: 0,
            verdicts: BTreeMap::new(),
            fates: BTreeMap::new(),
            differing_live: 0,
            differs_when_tagged: false,
            maps_compared: Vec::new(),
            maps_not_compared: BTreeMap::new(),
            maps_differ: false,
            unsteady_maps: Vec::new(),
            blocks: Ok([0, 0]),
            first: None,
        }
    }

    pub fn agree(&self) -> bool {
        self.first.is_none()
    }

    pub fn render(&self, format: Format) -> Result<String> {
        Ok(match format {
            Format::Json => serde_json::to_string_pretty(self)? + "\n",
            Format::Csv => crate::report::facts_as_csv(&self.facts())?,
            _ => render::document(&self.document(), format),
        })
    }

    fn facts(&self) -> Vec<(String, String)> {
        let list = |names: &[String]| {
            if names.is_empty() {
                "none".into()
            } else {
                names.join(", ")
            }
        };
        let tally = |counts: &BTreeMap<&str, u64>| {
            list(
                &counts
                    .iter()
                    .map(|(what, count)| format!("{what} {count}"))
                    .collect::<Vec<_>>(),
            )
        };
        let sent_live: u64 = self.fates.values().sum();
        let mut not_compared: Vec<String> = self
            .maps_not_compared
            .iter()
            .map(|(name, why)| format!("map {name} ({why})"))
            .collect();
        if sent_live < self.compared {
            not_compared.push(format!(
                "the last {} packets on a live link",
                self.compared - sent_live
            ));
        }
        not_compared.push("merged and non-linear skbs, which only `run` makes".into());
        let not_run = if self.not_run > 0 {
            format!("; {} too short for a test run", self.not_run)
        } else {
            String::new()
        };
        let own = &self.hooks[0];
        let control = match (self.unsteady, &self.unsteady_maps[..]) {
            (0, []) => format!("{own} against {own} agrees"),
            (packets, maps) => format!(
                "{own} differs from {own} on {packets} packets and in these maps: {}. \
                 Those parts are excused",
                list(maps)
            ),
        };
        let blocks = match &self.blocks {
            Ok([reached, all]) => format!(
                "{reached} of {all} basic blocks reached ({}%)",
                100 * reached / all.max(&1)
            ),
            Err(reason) => format!("not counted: {reason}"),
        };
        let facts = [
            (
                "result",
                if self.agree() { "agree" } else { "DISAGREE" }.into(),
            ),
            ("input", self.source.clone()),
            (
                "packets",
                format!(
                    "{} compared, {} differ in verdict or bytes{not_run}",
                    self.compared, self.differing
                ),
            ),
            ("verdicts", tally(&self.verdicts)),
            (
                "live link",
                format!(
                    "{sent_live} sent, {} differ; at {own}: {}",
                    self.differing_live,
                    tally(&self.fates)
                ),
            ),
            (
                "maps",
                format!(
                    "{}{}",
                    if self.maps_differ {
                        "differ; compared: "
                    } else {
                        "compared: "
                    },
                    list(&self.maps_compared)
                ),
            ),
            ("not compared", list(&not_compared)),
            ("control", control),
            ("coverage", blocks),
            ("loader", self.loader.into()),
        ];
        facts.map(|(name, fact)| (name.into(), fact)).into()
    }

    fn document(&self) -> Document {
        let mut document = Document::new("hookbench check");
        document.extend([
            Block::Heading(format!("{} against {}", self.program, self.other_form)),
            Block::Facts(self.facts()),
        ]);
        if let Some(FirstDifference {
            packet,
            input,
            differs_in,
            original,
            other,
        }) = &self.first
        {
            let [own, theirs] = self.hooks.clone().map(|hook| format!("at {hook}"));
            let facts = [
                ("first to differ".into(), packet),
                ("differs in".into(), differs_in),
                (own, original),
                (theirs, other),
            ];
            document.push(Block::Facts(
                facts.map(|(name, fact)| (name, fact.clone())).into(),
            ));
            let lines = input
                .as_bytes()
                .chunks(32)
                .take(BYTES_SHOWN / 16)
                .enumerate()
                .map(|(line, digits)| {
                    let words: Vec<_> = digits.chunks(4).map(String::from_utf8_lossy).collect();
                    format!("{:04x}: {}", line * 16, words.join(" "))
                });
            document.push(Block::Listing(lines.collect()));
        }
        document.extend(
            self.caveats
                .iter()
                .map(|caveat| Block::Paragraph(format!("Caveat: {caveat}."))),
        );
        document.extend(self.warnings.iter().cloned().map(Block::Warning));
        if self.differs_when_tagged {
            let warning = "a packet with a VLAN tag fares differently on a live link, where the kernel \
                strips the tag between XDP and tc. If your traffic has tags, check it with --pcap";
            document.push(Block::Warning(warning.into()));
        }
        if self
            .blocks
            .as_ref()
            .is_ok_and(|[reached, all]| reached * 2 < *all)
        {
            let advice = "most of the program never ran. Give it work with --set, \
                --map, --map-file or --pcap";
            document.push(Block::Warning(advice.into()));
        }
        document
    }
}
