//! Steers a packet through the comparisons and map lookups in its trace.
//!
//! Flipping the packet's bytes shows which of them reach each operand and each key. Those bytes are
//! then set to what the program tests for. The idea is from Aschermann et al., "REDQUEEN: Fuzzing
//! with Input-to-State Correspondence", NDSS 2019.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use itertools::Itertools;

use super::corpus::{Corpus, NewPaths};
use super::feedback::distance;
use super::mutate;
use crate::executor::{ORIGINAL, OTHER};
use crate::frames;
use crate::program::Execution;
use hookbench_net::program::maps;
use hookbench_rewrite::bytecode::trace::{INNER_MAP, TraceEntry, TraceSite};

// How many packets are analysed for a site that still lacks a boundary value, a branch or a hit.
const BOUNDARY_ATTEMPTS: u8 = 1;
const PATH_ATTEMPTS: u8 = 4;
const KEY_ATTEMPTS: u8 = 8;
const MAX_KEYS_PER_MAP: usize = 64;
const KEYS_PER_INNER_MAP: usize = 8;
/// Bounds the probing of a program that sums its payload, and so depends on every byte.
const MAX_PROBES: usize = 400;

/// A comparison or a lookup in a packet's trace.
struct Goal {
    form: usize,
    site: usize,
    /// Which iteration of a loop.
    visit: usize,
    value: TracedValue,
    /// The offsets of the frame's bytes that affect the value.
    sources: BTreeSet<usize>,
    /// Offsets in a key, each with the offset in the frame that it is copied from.
    copies: Vec<(usize, usize)>,
}

#[derive(PartialEq)]
enum TracedValue {
    Distance(i64),
    /// The map's descriptor, and the key.
    Key(i32, Vec<u8>),
}

impl TracedValue {
    fn new(site: &TraceSite, entry: &TraceEntry) -> Option<Self> {
        let bytes = bytemuck::bytes_of(&entry.values);
        match *site {
            TraceSite::Lookup { map, key_bytes } => Some(Self::Key(map, bytes[..key_bytes].into())),
            _ => distance(site, entry).map(Self::Distance),
        }
    }
}

impl Goal {
    /// Takes the last visit of the site, which in a loop is the one that ended it.
    fn new(form: usize, site: usize, sites: &[TraceSite], trace: &[TraceEntry]) -> Option<Self> {
        let (visit, entry) = visits(site, trace).enumerate().last()?;
        let value = TracedValue::new(&sites[site], entry)?;
        // A test for NULL has a kernel address: its upper 16 bits are set, and it isn't a small number.
        if matches!(value, TracedValue::Distance(at) if (-1 << 48..-1 << 40).contains(&at)) {
            return None;
        }
        Some(Self {
            form,
            site,
            visit,
            value,
            sources: BTreeSet::new(),
            copies: Vec::new(),
        })
    }

    /// `None` if the run didn't get there.
    fn value_in(&self, corpus: &Corpus, runs: &[Execution]) -> Option<TracedValue> {
        let entry = visits(self.site, &runs[self.form].trace).nth(self.visit)?;
        TracedValue::new(&corpus.feedback[self.form].sites[self.site], entry)
    }

    /// Records that flipping these bits of the byte at `at` changed the value to `changed`.
    fn learn(&mut self, at: usize, flipped: u8, changed: &TracedValue) {
        self.sources.insert(at);
        if let (TracedValue::Key(_, was), TracedValue::Key(_, now)) = (&self.value, changed) {
            let copied = (0..was.len()).filter(|&index| was[index] ^ now[index] == flipped);
            self.copies.extend(copied.map(|index| (index, at)));
        }
    }
}

fn visits(site: usize, trace: &[TraceEntry]) -> impl Iterator<Item = &TraceEntry> {
    trace
        .iter()
        .filter(move |entry| entry.site as usize == site)
}

pub struct Solver {
    /// For each form and site, how many packets have been analysed.
    attempts: [Vec<u8>; 2],
    /// The keys that the user has put in each map, by the map's descriptor.
    keys: BTreeMap<i32, Vec<Vec<u8>>>,
}

impl Solver {
    pub fn new(corpus: &Corpus) -> Result<Self> {
        let programs = &corpus.executor.programs;
        let dump = corpus.executor.dump_of(ORIGINAL)?;
        let mut keys = BTreeMap::<_, Vec<_>>::new();
        for map in programs.iter().flat_map(|one| &one.instance.linked.maps) {
            // Keys with the same value lead down the same path.
            let entries = dump
                .get(&map.name)
                .into_iter()
                .flat_map(|own| own.entries());
            for (key, _) in entries
                .unique_by(|(_, value)| *value)
                .take(MAX_KEYS_PER_MAP)
            {
                keys.entry(map.fd).or_default().push(key.to_vec());
            }
        }
        let outer = programs[ORIGINAL].instance.linked.maps.iter();
        let of_each = outer.flat_map(|map| maps::inner_keys(map, KEYS_PER_INNER_MAP));
        for key in of_each.unique().take(MAX_KEYS_PER_MAP) {
            keys.entry(INNER_MAP).or_default().push(key);
        }
        let attempts = [ORIGINAL, OTHER].map(|form| vec![0; corpus.feedback[form].sites.len()]);
        Ok(Self { attempts, keys })
    }

    pub fn analyse(&mut self, corpus: &mut Corpus, frame: &[u8], paths: NewPaths) -> Result<()> {
        let mut goals = self.find_goals(corpus, frame, paths)?;
        if goals.is_empty() {
            return Ok(());
        }
        probe(corpus, frame, &mut goals)?;
        let one_byte_longer = corpus.run(frames::resized(frame, frame.len() + 1))?;
        for goal in &goals {
            let distance = match goal.value {
                TracedValue::Distance(distance) => distance,
                TracedValue::Key(map, _) => {
                    let with_key = |key: &Vec<u8>| mutate::for_lookup(frame, &goal.copies, key);
                    corpus.try_mutants(frame, self.keys[&map].iter().map(with_key).collect())?;
                    continue;
                }
            };
            if let Some(TracedValue::Distance(longer)) = goal.value_in(corpus, &one_byte_longer) {
                let slope = longer.wrapping_sub(distance);
                corpus.try_mutants(frame, mutate::for_bounds_check(frame, distance, slope))?;
            }
            let sources = goal.sources.iter().copied().collect_vec();
            corpus.try_mutants(frame, mutate::for_comparison(frame, distance, &sources))?;
            let is_first_attempt = self.attempts[goal.form][goal.site] == 1;
            if is_first_attempt && !corpus.feedback[goal.form].went_both_ways(goal.site) {
                corpus.try_mutants(frame, mutate::exhaustively(frame, &sources))?;
            }
        }
        Ok(())
    }

    fn find_goals(
        &mut self,
        corpus: &mut Corpus,
        frame: &[u8],
        paths: NewPaths,
    ) -> Result<Vec<Goal>> {
        let mut run = || corpus.run(frame.into());
        // The first run may create a flow. A value that differs between the other two isn't the packet's.
        let [_, runs, again] = [run()?, run()?, run()?];
        let mut goals = Vec::new();
        for form in [ORIGINAL, OTHER] {
            let (feedback, trace) = (&corpus.feedback[form], &runs[form].trace);
            let new_from = trace.iter().position(|one| Some(one.site) == paths[form]);
            let is_open = |&(index, site): &(usize, usize)| {
                let max_attempts = match feedback.sites[site] {
                    TraceSite::Lookup { map, .. } if self.keys.contains_key(&map) => KEY_ATTEMPTS,
                    TraceSite::Comparison { .. } if new_from.is_some_and(|at| index > at) => {
                        return true;
                    }
                    TraceSite::Comparison { .. } if !feedback.went_both_ways(site) => PATH_ATTEMPTS,
                    TraceSite::Comparison { .. } if !feedback.is_exhausted(site) => {
                        BOUNDARY_ATTEMPTS
                    }
                    _ => 0,
                };
                self.attempts[form][site] < max_attempts
            };
            let visits = trace.iter().map(|entry| entry.site as usize).enumerate();
            let open = visits.filter(is_open).map(|(_, site)| site).unique();
            goals.extend(open.filter_map(|site| Goal::new(form, site, &feedback.sites, trace)));
        }
        goals.retain(|goal| goal.value_in(corpus, &again).as_ref() == Some(&goal.value));
        for goal in &goals {
            let attempts = &mut self.attempts[goal.form][goal.site];
            *attempts = attempts.saturating_add(1);
        }
        Ok(goals)
    }
}

/// Finds each goal's source bytes by bisection: flips a range, and splits it if any goal changes.
fn probe(corpus: &mut Corpus, frame: &[u8], goals: &mut [Goal]) -> Result<()> {
    const ALL_BITS: u8 = 0xff;
    let mut pending = vec![(0, frame.len(), ALL_BITS)];
    for _ in 0..MAX_PROBES {
        let Some((start, end, bits)) = pending.pop().filter(|_| corpus.has_budget()) else {
            break;
        };
        let mut mutant = frame.to_vec();
        mutant[start..end].iter_mut().for_each(|byte| *byte ^= bits);
        let runs = corpus.run_mutant(frame, mutant)?;
        let (mut has_changed, mut is_off_path) = (false, false);
        for goal in goals.iter_mut() {
            match goal.value_in(corpus, &runs) {
                Some(value) if value == goal.value => continue,
                Some(value) if end - start == 1 => goal.learn(start, bits, &value),
                Some(_) => {}
                None => is_off_path = true,
            }
            has_changed = true;
        }
        if has_changed && end - start > 1 {
            // The first half is popped first, so the headers come before the payload.
            let middle = start.midpoint(end);
            pending.extend([(middle, end, bits), (start, middle, bits)]);
        } else if is_off_path && bits == ALL_BITS {
            // The whole byte changes the path, but some of its bits may not.
            pending.extend((0..u8::BITS).map(|bit| (start, end, 1 << bit)));
        }
    }
    Ok(())
}
