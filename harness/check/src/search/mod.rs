//! A coverage-guided fuzzer that builds the corpus, starting from the given packets.
//!
//! Each packet that adds coverage in either form is kept and analysed by `input_to_state`. When none
//! is waiting for that, packets are mutated at random.

mod corpus;
mod feedback;
mod input_to_state;
mod mutate;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::case::CorpusPacket;
use crate::executor::{Executor, ORIGINAL};
use crate::findings::CheckFindings;
use crate::progress::Progress;
use crate::{frames, link, seeds};
use corpus::Corpus;
use feedback::Novelty;
use hookbench_base::files;
use hookbench_net::pcap::Capture;
use input_to_state::Solver;

const RNG_SEED: u64 = 1;
/// The search ends once this many random mutants for each basic block have found nothing.
const MISSES_PER_BLOCK: usize = 20;

/// `timeout` starts once the given packets have run.
pub fn build_corpus(
    executor: &mut Executor,
    max_tries: u64,
    timeout: Duration,
    findings: &mut CheckFindings,
    progress: &mut Progress,
) -> Result<Vec<CorpusPacket>> {
    executor.load_for_search(progress)?;
    let _pinned = executor.pin_to_cpu()?;
    progress.begin_search();
    let mut corpus = Corpus::new(executor, findings, max_tries);
    let mut solver = Solver::new(&corpus)?;
    corpus.findings.source = add_seeds(&mut corpus)?;
    let blocks = corpus.feedback[ORIGINAL].blocks().collect_vec();
    corpus.findings.blocks_given = blocks.iter().filter(|&&has_run| has_run).count();

    corpus.deadline = Instant::now() + timeout;
    let mut rng = fastrand::Rng::with_seed(RNG_SEED);
    let mut misses = 0;
    while misses < MISSES_PER_BLOCK * blocks.len().clamp(10, 200) && corpus.has_budget() {
        let left = corpus.deadline.saturating_duration_since(Instant::now());
        let tries = corpus.findings.tried as f64 / max_tries as f64;
        progress.reach(tries.max(1.0 - left.div_duration_f64(timeout)));
        if let Some((frame, new_paths)) = corpus.queue.pop_front() {
            solver.analyse(&mut corpus, &frame, new_paths)?;
            misses = 0;
        } else {
            let parent = corpus.packets[rng.usize(..corpus.packets.len())]
                .frame
                .clone();
            corpus.try_mutants(&parent, vec![mutate::randomly(&parent, &mut rng)])?;
            misses += 1;
        }
    }
    if Instant::now() >= corpus.deadline {
        let warning = "the search ran out of time, so another run may find other packets";
        corpus.findings.warnings.push(warning.into());
    }
    add_variants(&mut corpus, frames::with_ip_options)?;
    add_variants(&mut corpus, frames::without_udp_checksum)?;
    Ok(corpus.packets)
}

/// Returns a description of where they came from.
fn add_seeds(corpus: &mut Corpus) -> Result<String> {
    let Some(path) = &corpus.executor.check.pcap else {
        for (name, frame) in seeds::packets() {
            corpus.add_seed(name.into(), frame)?;
        }
        return Ok("built-in packets".into());
    };
    let mut capture = Capture::open(path, link::MAX_PACKET_BYTES)?;
    let context = || path.display().to_string();
    while let Some(frame) = capture.next_frame().with_context(context)? {
        let name = format!("packet {} of the capture", capture.tally.read);
        corpus.add_seed(name, frame)?;
    }
    capture.tally.require_frames(path)?;
    Ok(format!("{}: {}", files::name_of(path), capture.tally))
}

/// For inputs that a program handles by arithmetic alone, where no branch guides the search. One
/// variant is kept for each path through the original.
fn add_variants(corpus: &mut Corpus, variant: fn(&[u8]) -> Option<Vec<u8>>) -> Result<()> {
    let parents = corpus.packets.iter().filter(|one| one.is_representative);
    let variants = parents.filter_map(|packet| variant(&packet.frame));
    let variants = variants.filter(|frame| frame.len() <= mutate::MAX_FRAME_BYTES);
    let mut paths = HashSet::new();
    for frame in variants.collect_vec() {
        corpus.run_and_keep_if(frame, |novelty, runs| {
            let path = runs[ORIGINAL].trace.iter().map(|entry| entry.site);
            paths.insert(path.collect_vec()) || novelty == Novelty::Path
        })?;
    }
    Ok(())
}
