//! Looks for a packet that two forms of a program treat differently, at generic XDP and at tc.
//!
//! `search` makes packets that reach as much of both as it can. `compare` hands each to both, on live
//! links, in each way that a host would. `judge` makes sure of a difference and cuts its packet down.

mod assumption;
mod bench;
mod checksum;
mod circumstances;
mod compare;
mod findings;
mod frames;
mod handover;
mod judge;
mod link;
mod observer;
mod outcome;
mod quick;
mod search;
mod stock;
mod subject;
mod trial;
mod way;
pub mod words;

pub use assumption::Assumption;
pub use findings::{Answer, Findings};

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;

use bench::{Bench, ORIGINAL, OTHER};
use compare::Comparison;
use findings::Coverage;
use hookbench_net::pcap::Capture;
use hookbench_net::program::{Presets, Trace, maps};
use hookbench_net::testbed::REDIRECT_IFINDEX;
use hookbench_record::Checked;
use hookbench_record::model::{Family, Form, HookDifference, Pull};
use hookbench_rewrite::Selection;
use hookbench_rewrite::bytecode::trace::Site;
use hookbench_rewrite::export::{self, Manifest, Options};
use judge::Judge;
use search::{Effort, Found, Search};
use subject::Version;
use trial::{Origin, Packet};

const THOROUGH: Effort = Effort {
    packets: 60_000,
    time: Duration::from_secs(2),
};
const QUICK: Effort = Effort {
    packets: 5_000,
    time: Duration::from_millis(500),
};

pub struct Check {
    pub program: Selection,
    pub tc_version: Option<Selection>,
    pub presets: Presets,
    pub pcap: Option<PathBuf>,
    pub assumed: Vec<Assumption>,
}

/// The findings, and the frames that were compared.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Results {
    pub findings: Findings,
    pub frames: Vec<Vec<u8>>,
}

impl Check {
    pub fn run(self) -> Result<Results> {
        self.run_with(THOROUGH, true)
    }

    pub fn run_quickly(mut self) -> Result<Checked> {
        self.assumed.extend(quick::ASSUMED);
        quick::summary(self.run_with(QUICK, false).map(|results| results.findings))
    }

    fn run_with(mut self, effort: Effort, cuts_down: bool) -> Result<Results> {
        self.presets.redirect_ifindex = Some(REDIRECT_IFINDEX);
        self.presets.has_fixed_seeds = true;
        let (manifest, [original, other]) = self.versions()?;
        let mut findings = Findings {
            program: self.program.label().to_string(),
            other_form: match &self.tc_version {
                Some(version) => version.label().to_string(),
                None => format!("its rewrite for {}", other.form.family()),
            },
            hooks: [original, other].map(|version| version.form.family().to_string()),
            kernel: nix::sys::utsname::uname()?.release().display().to_string(),
            assumed: self.assumed.clone(),
            is_an_export: manifest.is_some(),
            turns_gro_off: (manifest.as_ref()).is_some_and(|own| own.has(HookDifference::Gro)),
            ..Findings::default()
        };
        let mut bench = Bench::new(original, other, manifest.as_ref())?;
        let Found { packets, .. } = self.search(&mut bench, effort, &mut findings)?;

        let judge = Judge {
            bench: &mut bench,
            assumed: &self.assumed,
            cuts_down,
        };
        let Comparison {
            reached,
            tallies,
            differences,
            unsteady,
            unsteady_maps,
            ..
        } = Comparison::of(judge, &packets)?;
        findings.first = differences
            .iter()
            .find(|difference| difference.is_failure)
            .cloned();
        (findings.handovers, findings.differences) = (tallies, differences);
        (findings.unsteady, findings.unsteady_maps) =
            (unsteady, unsteady_maps.into_iter().collect());
        findings.coverage = Coverage {
            blocks_given: findings.coverage.blocks_given,
            ..coverage(&bench, &reached)
        };
        describe_subjects(&bench, &mut findings);
        let frames = packets.into_iter().map(|packet| packet.frame).collect();
        Ok(Results { findings, frames })
    }

    /// The original and the other form, with the manifest if that is an export.
    fn versions(&self) -> Result<(Option<Manifest>, [Version<'_>; 2])> {
        let version = |selection, form| Version {
            selection,
            form,
            presets: &self.presets,
        };
        let (program, as_it_is) = (&self.program, Form::Tc(Pull::Needed));
        if program.written_for == Family::Tc {
            return Ok((
                None,
                [version(program, as_it_is), version(program, Form::Xdp)],
            ));
        }
        let original = version(program, Form::Xdp);
        let Some(port) = &self.tc_version else {
            let export = export::for_tc(program, Options::pulling(Pull::Needed));
            let export = export.with_context(|| format!("{} can't run at tc", program.label()))?;
            return Ok((
                Some(export.manifest),
                [original, version(program, as_it_is)],
            ));
        };
        Ok((
            Manifest::of(&port.object)?,
            [original, version(port, as_it_is)],
        ))
    }

    fn search(&self, bench: &mut Bench, effort: Effort, findings: &mut Findings) -> Result<Found> {
        let _on_one_cpu = bench.stay_on_cpu()?;
        let mut search = Search::new(bench, effort)?;
        let mut start_from = |name, frame, origin| {
            let outcome = search.start_from(Packet {
                name,
                frame,
                origin,
                is_novel: false,
            })?;
            findings.given += 1;
            *findings.fates.entry(outcome.fate().into()).or_default() += 1;
            for verdict in outcome.verdicts {
                *findings.verdicts.entry(verdict.name().into()).or_default() += 1;
            }
            anyhow::Ok(())
        };
        findings.source = match &self.pcap {
            None => {
                for (name, frame) in stock::packets() {
                    start_from(name, frame, Origin::Stock)?;
                }
                "stock packets".into()
            }
            Some(path) => {
                let mut capture = Capture::open(path, link::LARGEST_MTU)?;
                while let Some(frame) = capture
                    .next_frame()
                    .with_context(|| path.display().to_string())?
                {
                    start_from(
                        format!("packet {} of the capture", capture.tally.read),
                        frame,
                        Origin::Capture,
                    )?;
                }
                capture.tally.require_frames(path)?;
                format!(
                    "{}: {}",
                    hookbench_base::files::name_of(path),
                    capture.tally
                )
            }
        };
        findings.coverage.blocks_given = search.blocks_reached();
        let found = search.finish()?;
        findings.compared = found.packets.len() as u64;
        findings.found = found
            .packets
            .iter()
            .filter(|packet| packet.origin == Origin::Search)
            .count() as u64;
        (findings.tried, findings.ran_out_of_time) = (found.tried as u64, found.ran_out_of_time);
        Ok(found)
    }
}

fn coverage(bench: &Bench, reached: &BTreeSet<usize>) -> Coverage {
    if let Some(reason) = &bench.untraced {
        return Coverage {
            blocks: Err(reason.clone()),
            ..Coverage::default()
        };
    }
    let trace: &Trace = &bench.subjects[ORIGINAL].trace;
    let blocks = trace
        .sites
        .iter()
        .enumerate()
        .filter(|(_, site)| matches!(site, Site::Block { .. }));
    let (ran, others): (Vec<_>, Vec<_>) = blocks.partition(|(index, _)| reached.contains(index));
    let [lines_run, other_lines] = [&ran, &others].map(|blocks| {
        blocks
            .iter()
            .flat_map(|(_, block)| trace.lines_of(block))
            .collect::<BTreeSet<_>>()
    });
    let mut unreached = BTreeMap::<_, Vec<u32>>::new();
    for line in other_lines.difference(&lines_run) {
        unreached
            .entry(line.file.clone())
            .or_default()
            .push(line.number);
    }
    Coverage {
        blocks: Ok([ran.len(), ran.len() + others.len()]),
        blocks_given: 0,
        unreached,
    }
}

fn describe_subjects(bench: &Bench, findings: &mut Findings) {
    let [original, other] = [ORIGINAL, OTHER].map(|index| &bench.subjects[index].instance);
    findings.loader = other.linked.loader.into();
    findings.warnings = other
        .presets
        .warnings()
        .map(|warning| warning.to_string())
        .collect();
    let [own, theirs] = [ORIGINAL, OTHER].map(|index| bench.subjects[index].compared_names());
    findings.maps_compared = own.intersection(&theirs).cloned().collect_vec();
    findings.maps_not_compared = maps::unreadable(&original.linked.maps);
    findings
        .maps_not_compared
        .retain(|name, _| !own.contains(name));
    let in_one = own.symmetric_difference(&theirs);
    findings
        .maps_not_compared
        .extend(in_one.map(|name| (name.clone(), "in only one of the two".into())));
    findings.has_metadata = original.calls_helper(libbpf_sys::BPF_FUNC_xdp_adjust_meta);
}
