//! Makes packets that take the two forms of a program where the given ones don't.
//!
//! Each packet that did something new is studied. Flipping its bytes shows which of them reach each
//! comparison and each key on its way, and those are then set to what the program asks for. The idea
//! is that of Aschermann et al., "REDQUEEN: Fuzzing with Input-to-State Correspondence", NDSS 2019.

mod goal;
mod novelty;
mod solve;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;

use super::bench::{Bench, ORIGINAL, OTHER};
use super::frames;
use super::outcome::{Aspect, Mismatch, Outcome};
use super::subject::Run;
use super::trial::{Origin, Packet, Trial};
use goal::{Goal, Value};
use hookbench_record::packets::ETHERNET_BYTES;
use hookbench_rewrite::bytecode::trace::Site;
use novelty::{Novelty, Seen};

const SEED: u64 = 1;
/// Of a packet that is made.
const LONGEST: usize = 1514;
/// Of the given packets, so many are kept whether or not they did anything new.
const MOST_KEPT_IN_ORDER: usize = 10_000;
/// So many packets are studied for a site that hasn't given in.
const TRIES_FOR_A_BOUNDARY: u8 = 1;
const TRIES_FOR_A_PATH: u8 = 4;
const TRIES_FOR_A_KEY: u8 = 8;
const KEYS_OF_A_MAP: usize = 64;
/// A program that sums its payload depends on every byte.
const MOST_PROBES: usize = 400;
/// For each block of the original, so many random changes are tried after the last one that found anything.
const CHANGES_PER_BLOCK: usize = 20;

/// For each form, the site at which a packet took a new path, if it did. The comparisons behind it
/// may be old ones, and yet be about other bytes now, as those of an inner header are.
type Turns = [Option<u64>; 2];

#[derive(Debug, Clone, Copy)]
pub struct Effort {
    pub packets: usize,
    pub time: Duration,
}

pub struct Search<'b, 'a> {
    bench: &'b mut Bench<'a>,
    /// These three have one for each form.
    seen: [Seen; 2],
    tries: [Vec<u8>; 2],
    /// By each map's descriptor.
    keys: [BTreeMap<i32, Vec<Vec<u8>>>; 2],
    /// The ways in which the two have differed, each with the site at which the original ended.
    differences: Vec<(Aspect, Option<u64>)>,
    kept: Vec<Packet>,
    /// By their indexes in `kept`.
    to_study: VecDeque<(usize, Turns)>,
    hashes_tried: HashSet<u64>,
    found: usize,
    tried: usize,
    deadline: Instant,
    effort: Effort,
}

pub struct Found {
    /// The given ones first.
    pub packets: Vec<Packet>,
    pub tried: usize,
    /// Another run may then find other packets.
    pub ran_out_of_time: bool,
}

impl<'b, 'a> Search<'b, 'a> {
    pub fn new(bench: &'b mut Bench<'a>, effort: Effort) -> Result<Self> {
        bench.load_for_search()?;
        let maps = bench.subjects[ORIGINAL].maps()?;
        let subjects = [ORIGINAL, OTHER].map(|form| &bench.subjects[form]);
        let keys = subjects.map(|subject| {
            let own = subject.instance.linked.maps.iter();
            let with_keys = own.filter_map(|map| {
                // Keys that have the same value lead the same way.
                let distinct = maps
                    .get(&map.name)?
                    .entries()
                    .unique_by(|(_, value)| *value);
                Some((
                    map.fd,
                    distinct
                        .take(KEYS_OF_A_MAP)
                        .map(|(key, _)| key.to_vec())
                        .collect_vec(),
                ))
            });
            with_keys.filter(|(_, keys)| !keys.is_empty()).collect()
        });
        Ok(Self {
            seen: subjects.map(|subject| Seen::new(&subject.trace.sites)),
            tries: subjects.map(|subject| vec![0; subject.trace.sites.len()]),
            keys,
            bench,
            differences: Vec::new(),
            kept: Vec::new(),
            to_study: VecDeque::new(),
            hashes_tried: HashSet::new(),
            found: 0,
            tried: 0,
            deadline: Instant::now(),
            effort,
        })
    }

    /// Takes a packet to start from. Returns what the original made of it.
    pub fn start_from(&mut self, mut packet: Packet) -> Result<Outcome> {
        let mut runs = self.bench.run(&Trial::plain(&packet.frame))?;
        packet.is_novel = self.novelty(&runs) > Novelty::Nothing;
        if packet.is_novel || self.kept.len() < MOST_KEPT_IN_ORDER {
            self.keep(packet, &runs);
        }
        Ok(runs.swap_remove(ORIGINAL).outcome)
    }

    /// Of the original, by the packets so far.
    pub fn blocks_reached(&self) -> usize {
        self.blocks()
            .filter(|&block| self.seen[ORIGINAL].has_reached(block))
            .count()
    }

    fn blocks(&self) -> impl Iterator<Item = usize> {
        self.sites(ORIGINAL)
            .iter()
            .positions(|site| matches!(site, Site::Block { .. }))
    }

    pub fn finish(mut self) -> Result<Found> {
        self.deadline = Instant::now() + self.effort.time;
        let mut rng = fastrand::Rng::with_seed(SEED);
        let patience = CHANGES_PER_BLOCK * self.blocks().count().clamp(10, 200);
        let mut fruitless = 0;
        while fruitless < patience && self.may_go_on() {
            if let Some((index, turns)) = self.to_study.pop_front() {
                self.study(&self.kept[index].frame.clone(), turns)?;
                fruitless = 0;
            } else {
                let model = self.kept[rng.usize(..self.kept.len())].frame.clone();
                self.try_once(&model, changed_at_random(&model, &mut rng))?;
                fruitless += 1;
            }
        }
        let ran_out_of_time = Instant::now() >= self.deadline;
        self.add_variants(frames::with_ip_options)?;
        self.add_variants(frames::without_udp_checksum)?;
        Ok(Found {
            ran_out_of_time,
            tried: self.tried,
            packets: self.kept,
        })
    }

    /// For what a program handles by arithmetic, with no branch to lead the search there. One variant
    /// is kept for each way through the original's blocks.
    fn add_variants(&mut self, variant_of: fn(&[u8]) -> Option<Vec<u8>>) -> Result<()> {
        let models = self.kept.iter().filter(|packet| packet.is_a_specimen());
        let variants = models.filter_map(|packet| variant_of(&packet.frame));
        let mut ways = HashSet::new();
        for frame in variants
            .filter(|frame| frame.len() <= LONGEST)
            .collect_vec()
        {
            self.tried += 1;
            let runs = self.bench.run(&Trial::plain(&frame))?;
            let sites = runs[ORIGINAL].way.iter().map(|entry| entry.site);
            if ways.insert(sites.collect_vec()) || self.novelty(&runs) == Novelty::Path {
                self.keep_as_found(frame, &runs);
            }
        }
        Ok(())
    }

    fn may_go_on(&self) -> bool {
        self.tried < self.effort.packets && Instant::now() < self.deadline
    }

    fn sites(&self, form: usize) -> &[Site] {
        &self.bench.subjects[form].trace.sites
    }

    fn novelty(&self, runs: &[Run]) -> Novelty {
        if difference_in(runs).is_some_and(|difference| !self.differences.contains(&difference)) {
            return Novelty::Path;
        }
        let of = |form: usize| self.seen[form].novelty(self.sites(form), &runs[form].way);
        of(ORIGINAL).max(of(OTHER))
    }

    fn keep(&mut self, packet: Packet, runs: &[Run]) {
        if packet.is_novel {
            let turn =
                |form: usize| self.seen[form].first_new_path(self.sites(form), &runs[form].way);
            self.to_study
                .push_back((self.kept.len(), [ORIGINAL, OTHER].map(turn)));
            self.differences.extend(difference_in(runs));
            for (form, seen) in self.seen.iter_mut().enumerate() {
                seen.add(&self.bench.subjects[form].trace.sites, &runs[form].way);
            }
        }
        self.kept.push(packet);
    }

    fn keep_as_found(&mut self, frame: Vec<u8>, runs: &[Run]) {
        self.found += 1;
        let packet = Packet {
            name: format!("found packet {}", self.found),
            frame,
            origin: Origin::Search,
            is_novel: true,
        };
        self.keep(packet, runs);
    }

    /// Runs it as it is, and keeps it if it is as novel as that.
    fn run(&mut self, frame: Vec<u8>, least: Novelty) -> Result<Vec<Run>> {
        self.tried += 1;
        let runs = self.bench.run(&Trial::plain(&frame))?;
        if self.novelty(&runs) >= least {
            self.keep_as_found(frame, &runs);
        }
        Ok(runs)
    }

    /// Runs it with valid lengths and checksums. If those are all that was changed, it runs as it
    /// is, and is kept only for a path that no valid packet has taken.
    fn try_changed(&mut self, model: &[u8], changed: Vec<u8>) -> Result<Vec<Run>> {
        let repaired = frames::repaired(changed.clone());
        if repaired != changed && repaired == frames::repaired(model.into()) {
            self.run(changed, Novelty::Path)
        } else {
            self.run(repaired, Novelty::Boundary)
        }
    }

    fn try_once(&mut self, model: &[u8], changed: Vec<u8>) -> Result<()> {
        if self.may_go_on() && self.hashes_tried.insert(Trial::plain(&changed).hash()) {
            self.try_changed(model, changed)?;
        }
        Ok(())
    }

    fn study(&mut self, frame: &[u8], turns: Turns) -> Result<()> {
        let mut goals = self.goals_of(frame, turns)?;
        if goals.is_empty() {
            return Ok(());
        }
        self.probe(frame, &mut goals)?;
        let longer = self.run(frames::resized(frame, frame.len() + 1), Novelty::Path)?;
        for goal in &goals {
            let when_longer = goal.value_on(self.sites(goal.form), &longer[goal.form].way);
            self.pursue(frame, goal, when_longer)?;
        }
        Ok(())
    }

    fn goals_of(&mut self, frame: &[u8], turns: Turns) -> Result<Vec<Goal>> {
        let mut run = || self.run(frame.into(), Novelty::Path);
        // The first run may be that of a new flow. What differs between the others isn't the packet's doing.
        let [_, runs, again] = [run()?, run()?, run()?];
        let mut goals = Vec::new();
        for form in [ORIGINAL, OTHER] {
            let (sites, way) = (self.sites(form), &runs[form].way);
            let turn_at = way.iter().position(|entry| Some(entry.site) == turns[form]);
            let is_open = |&(at, site): &(usize, usize)| {
                let allowed = self.tries_allowed(form, site);
                let is_behind_turn = turn_at.is_some_and(|turn_at| at > turn_at);
                self.tries[form][site] < allowed
                    || is_behind_turn && matches!(sites[site], Site::Comparison { .. })
            };
            let visits = way.iter().map(|entry| entry.site as usize).enumerate();
            let open = visits.filter(is_open).map(|(_, site)| site).unique();
            let all = open.filter_map(|site| Goal::new(form, site, sites, way));
            goals.extend(all.filter(|goal| {
                goal.value_on(sites, &again[form].way).as_ref() == Some(&goal.value)
            }));
        }
        for goal in &goals {
            let tries = &mut self.tries[goal.form][goal.site];
            *tries = tries.saturating_add(1);
        }
        Ok(goals)
    }

    fn tries_allowed(&self, form: usize, site: usize) -> u8 {
        let seen = &self.seen[form];
        match self.sites(form)[site] {
            Site::Lookup { map, .. } if self.keys[form].contains_key(&map) => TRIES_FOR_A_KEY,
            Site::Comparison { .. } if !seen.went_both_ways(site) => TRIES_FOR_A_PATH,
            Site::Comparison { .. } if !seen.is_exhausted(site) => TRIES_FOR_A_BOUNDARY,
            _ => 0,
        }
    }

    /// Flips ever shorter stretches of the frame, wherever that shows in a goal.
    fn probe(&mut self, frame: &[u8], goals: &mut [Goal]) -> Result<()> {
        const ALL_BITS: u8 = 0xff;
        let whole = 0..frame.len();
        let mut pending = vec![(whole, ALL_BITS)];
        for _ in 0..MOST_PROBES {
            let Some((stretch, bits)) = pending.pop().filter(|_| self.may_go_on()) else {
                break;
            };
            let mut flipped = frame.to_vec();
            flipped[stretch.clone()]
                .iter_mut()
                .for_each(|byte| *byte ^= bits);
            let runs = self.try_changed(frame, flipped)?;
            let value_of = |goal: &Goal| goal.value_on(self.sites(goal.form), &runs[goal.form].way);
            let values = goals.iter().map(value_of).collect_vec();
            if goals
                .iter()
                .zip(&values)
                .all(|(goal, value)| value.as_ref() == Some(&goal.value))
            {
                continue;
            }
            if stretch.len() > 1 {
                pending.extend(halves(stretch).map(|half| (half, bits)));
                continue;
            }
            for (goal, value) in goals.iter_mut().zip(&values) {
                value
                    .iter()
                    .for_each(|value| goal.learn(stretch.start, bits, value));
            }
            // The byte has changed the way. Some of its bits may not.
            if bits == ALL_BITS && values.contains(&None) {
                pending.extend((0..u8::BITS).map(|bit| (stretch.clone(), 1 << bit)));
            }
        }
        Ok(())
    }

    fn pursue(&mut self, frame: &[u8], goal: &Goal, when_longer: Option<Value>) -> Result<()> {
        let distance = match (&goal.value, &self.sites(goal.form)[goal.site]) {
            (Value::Distance(distance), _) => *distance,
            (_, Site::Lookup { map, .. }) => {
                for key in self.keys[goal.form][map].clone() {
                    self.try_once(frame, solve::for_lookup(frame, &goal.copies, &key))?;
                }
                return Ok(());
            }
            _ => return Ok(()),
        };
        if let Some(Value::Distance(when_longer)) = when_longer {
            let lengths = solve::lengths(frame.len(), distance, when_longer.wrapping_sub(distance));
            for length in lengths
                .into_iter()
                .filter(|length| (ETHERNET_BYTES..=LONGEST).contains(length))
            {
                self.try_once(frame, frames::resized(frame, length))?;
            }
        }
        let sources = goal.sources.iter().copied().collect_vec();
        for candidate in solve::for_comparison(frame, distance, &sources) {
            self.try_once(frame, candidate)?;
        }
        if !self.seen[goal.form].went_both_ways(goal.site) && self.tries[goal.form][goal.site] == 1
        {
            for candidate in solve::exhaustively(frame, &sources) {
                self.try_once(frame, candidate)?;
            }
        }
        Ok(())
    }
}

fn difference_in(runs: &[Run]) -> Option<(Aspect, Option<u64>)> {
    let [original, other] = [ORIGINAL, OTHER].map(|form| &runs[form]);
    let mismatch = Mismatch::of_outcomes([&original.outcome, &other.outcome, &original.outcome])?;
    Some((mismatch.aspect, original.way.last().map(|entry| entry.site)))
}

/// The later one first, so that a stack gives the headers their turn before the payload.
fn halves(stretch: Range<usize>) -> [Range<usize>; 2] {
    let middle = stretch.start.midpoint(stretch.end);
    [middle..stretch.end, stretch.start..middle]
}

/// For what no comparison leads to, such as a carry in a checksum.
fn changed_at_random(model: &[u8], rng: &mut fastrand::Rng) -> Vec<u8> {
    const BEHIND_HEADERS: usize = 16;
    let mut frame = model.to_vec();
    if rng.u8(..6) == 0 {
        let longest = if rng.bool() {
            LONGEST
        } else {
            2 * frames::payload_at(model).min(LONGEST / 2)
        };
        frame.resize(rng.usize(ETHERNET_BYTES..=longest), frames::PADDING);
    }
    let reach = frame.len().min(frames::payload_at(&frame) + BEHIND_HEADERS);
    for _ in 0..rng.usize(1..4) {
        let start = rng.usize(..reach);
        let field = &mut frame[start..reach.min(start + (1 << rng.u8(..3)))];
        match rng.u8(..4) {
            0 => field.fill(0),
            1 => field.fill(0xff),
            _ => rng.fill(field),
        }
    }
    frame
}
