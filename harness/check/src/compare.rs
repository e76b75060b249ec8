//! Hands the packets to both forms in each way, and collects how they differ.

use std::collections::BTreeSet;

use anyhow::Result;

use super::bench::{CONTROL, ORIGINAL};
use super::checksum;
use super::findings::{Difference, Tally};
use super::judge::{Judge, Witness};
use super::outcome::{Aspect, Maps, Mismatch};
use super::trial::{Packet, Trial};
use crate::handover::Handover;
use hookbench_base::error::Interrupted;
use hookbench_record::model::Family;
use hookbench_rewrite::hex;

/// A packet on which the two differ may leave their maps apart, and so spoil the rest. They are then
/// tried again without it.
const MOST_PASSES: usize = 4;

pub struct Comparison<'b, 'a> {
    judge: Judge<'b, 'a>,
    packets: &'b [Packet],
    /// The packets that differ in a linear skb already. Another way would only show that again.
    set_aside: BTreeSet<usize>,
    needs_fresh_maps: bool,
    /// The original's sites, but for those of trials that an assumption rules out.
    pub reached: BTreeSet<usize>,
    pub tallies: Vec<Tally>,
    pub differences: Vec<Difference>,
    /// Trials in which the original differed from its control, and the maps in which it did.
    pub unsteady: u64,
    pub unsteady_maps: BTreeSet<String>,
}

/// A trial of the packet that has this index.
type Numbered = (usize, Trial);

impl<'b, 'a> Comparison<'b, 'a> {
    pub fn of(judge: Judge<'b, 'a>, packets: &'b [Packet]) -> Result<Self> {
        let mut comparison = Self {
            judge,
            packets,
            set_aside: BTreeSet::new(),
            needs_fresh_maps: true,
            reached: BTreeSet::new(),
            tallies: Vec::new(),
            differences: Vec::new(),
            unsteady: 0,
            unsteady_maps: BTreeSet::new(),
        };
        for &handover in <Handover as strum::VariantArray>::VARIANTS {
            let tally = comparison.try_all(handover)?;
            comparison.tallies.push(tally);
        }
        Ok(comparison)
    }

    fn trials(&self, handover: Handover) -> Vec<Numbered> {
        let all = self
            .packets
            .iter()
            .enumerate()
            .filter(|(index, _)| !self.set_aside.contains(index));
        let chosen = all.clone().filter(|(_, packet)| packet.is_a_specimen());
        let as_given = all.filter(|(_, packet)| Trial::plain(&packet.frame).handover == handover);
        // A program that remembers flows takes another way the second time.
        let packets = as_given.chain(chosen);
        let trials_of = |(index, packet): (usize, &Packet)| {
            let trials = Trial::all_of(handover, &packet.frame).into_iter();
            trials.map(move |trial| (index, trial))
        };
        packets.flat_map(trials_of).collect()
    }

    fn try_all(&mut self, handover: Handover) -> Result<Tally> {
        let mut tally = Tally::new(handover);
        let mut assumed = self.judge.assumed.iter();
        if let Some(name) = assumed.find(|name| name.rules_out(handover)) {
            tally.not_tried = Some(format!("you vouch for {name}"));
            return Ok(tally);
        }
        let is_in_maps = |known: &Difference| {
            known.handover == Handover::Linear && known.is_in_maps && known.is_failure
        };
        if self.differences.iter().any(is_in_maps) {
            tally.not_tried = Some("the maps differ in a linear skb already".into());
            return Ok(tally);
        }
        if handover == Handover::AfterPauses && !self.judge.bench.reads_a_clock() {
            tally.not_tried = Some("it reads no clock".into());
            return Ok(tally);
        }
        if handover == Handover::HardwareChecksum {
            let (tally, difference) = checksum::try_all(self.judge.bench, self.packets)?;
            self.differences.extend(difference);
            return Ok(tally);
        }
        let mut trials = self.trials(handover);
        if let Err(error) = self.judge.bench.prepare(handover) {
            if error.is::<Interrupted>() {
                return Err(error);
            }
            tally.not_tried = Some(format!("{error:#}"));
            return Ok(tally);
        }
        // An export is told when it is loaded whether its device strips tags.
        self.needs_fresh_maps |=
            handover == Handover::TagStripped && self.judge.bench.has_an_export();
        for pass in 0..MOST_PASSES {
            let mut counts = Tally::new(handover);
            let mut suspects = self.pass(&trials, &mut counts)?;
            if pass == 0 {
                tally = counts;
            }
            let in_maps = self.compare_maps()?;
            let maps_differ = in_maps.is_some();
            match (in_maps, suspects.first()) {
                (Some(mismatch), None) => {
                    suspects.extend(self.blame_for_maps(handover, &trials, mismatch)?);
                }
                // An earlier packet may have parted the maps, and the suspects only show it.
                (_, Some((first, suspect))) if maps_differ || suspect.is_failure => {
                    if let Some(culprit) = self.first_to_change_maps(&trials[..*first])? {
                        suspects = vec![culprit];
                    }
                }
                _ => {}
            }
            let explained = self.report(&trials, &suspects)?;
            tally.differing += explained.len() as u64;
            tally.unrepeated = (suspects.len() - explained.len()) as u64;
            if handover == Handover::Linear {
                self.set_aside
                    .extend(explained.iter().map(|&at| trials[at].0));
            }
            if suspects.is_empty()
                || !maps_differ && tally.unrepeated == 0
                || self.is_settled(handover)
            {
                break;
            }
            let differing: BTreeSet<usize> = explained.iter().map(|&at| trials[at].0).collect();
            trials.retain(|(packet, _)| !differing.contains(packet));
        }
        Ok(tally)
    }

    /// Whether another pass could add nothing that matters.
    fn is_settled(&self, handover: Handover) -> bool {
        let mut known = self
            .differences
            .iter()
            .filter(|known| known.handover == handover);
        known.any(|known| known.is_failure && (known.is_in_maps || handover != Handover::Linear))
    }

    /// Returns the trials in which the outcomes differ, by their places.
    fn pass(&mut self, trials: &[Numbered], tally: &mut Tally) -> Result<Vec<(usize, Witness)>> {
        if std::mem::take(&mut self.needs_fresh_maps) {
            self.judge.bench.load_afresh()?;
        }
        let _on_one_cpu = self.judge.bench.stay_on_cpu()?;
        let at_tc = self.judge.bench.index_at(Family::Tc);
        let mut suspects = Vec::new();
        for (at, (_, trial)) in trials.iter().enumerate() {
            let mut runs = self.judge.bench.run(trial)?;
            // On a busy Linux 6.1, two copies of even a stateless program are now and then seen to differ.
            if runs[ORIGINAL].outcome != runs[CONTROL].outcome {
                runs = self.judge.bench.run(trial)?;
            }
            tally.sent += 1;
            tally.as_asked += u64::from(runs[at_tc].is_as_asked);
            self.unsteady += u64::from(runs[ORIGINAL].outcome != runs[CONTROL].outcome);
            let sites = runs[ORIGINAL].way.iter().map(|entry| entry.site as usize);
            let witness = self.judge.of_outcomes(trial, &runs);
            if witness.as_ref().is_none_or(|witness| witness.is_failure) {
                self.reached.extend(sites);
            }
            suspects.extend(witness.map(|witness| (at, witness)));
        }
        Ok(suspects)
    }

    fn compare_maps(&mut self) -> Result<Option<Mismatch>> {
        let maps: [Maps; 3] = self.judge.bench.maps()?;
        let [original, _, control] = &maps;
        let unsteady = original
            .iter()
            .filter(|(name, entries)| control[*name] != **entries);
        self.unsteady_maps
            .extend(unsteady.map(|(name, _)| name.clone()));
        let mismatch = Mismatch::of_maps(&maps);
        self.needs_fresh_maps = mismatch.is_some();
        Ok(mismatch)
    }

    fn first_to_change_maps(&mut self, trials: &[Numbered]) -> Result<Option<(usize, Witness)>> {
        let trials: Vec<&Trial> = trials.iter().map(|(_, trial)| trial).collect();
        self.needs_fresh_maps = true;
        self.judge.first_to_change_maps(&trials)
    }

    fn blame_for_maps(
        &mut self,
        handover: Handover,
        trials: &[Numbered],
        at_the_end: Mismatch,
    ) -> Result<Option<(usize, Witness)>> {
        if let Some(found) = self.first_to_change_maps(trials)? {
            return Ok(Some(found));
        }
        // What an earlier failure has left in a map that can't be read may be the cause.
        if !self.differences.iter().any(|known| known.is_failure) {
            self.differences
                .push(Difference::at_the_end(handover, at_the_end));
        }
        Ok(None)
    }

    /// Reports the first of each kind. Returns the places of those whose kind has been reported.
    fn report(&mut self, trials: &[Numbered], suspects: &[(usize, Witness)]) -> Result<Vec<usize>> {
        let mut explained = Vec::new();
        let mut unrepeated = Vec::new();
        for (at, suspect) in suspects {
            let packet = &self.packets[trials[*at].0];
            let handover = suspect.trial.handover;
            let is_in_maps = suspect.mismatch.aspect == Aspect::Maps;
            let kind = (handover, &suspect.explained_by, is_in_maps);
            let is_known = |known: &Difference| {
                (known.handover, &known.explained_by, known.is_in_maps) == kind
            };
            if unrepeated.contains(&kind) {
                continue;
            }
            if !self.differences.iter().any(is_known) {
                let Some(witness) = self.made_sure(trials, suspects, *at, suspect)? else {
                    unrepeated.push(kind);
                    continue;
                };
                self.differences
                    .push(difference(packet, &trials[*at].1, witness));
            }
            explained.push(*at);
        }
        Ok(explained)
    }

    fn made_sure(
        &mut self,
        trials: &[Numbered],
        suspects: &[(usize, Witness)],
        at: usize,
        suspect: &Witness,
    ) -> Result<Option<Witness>> {
        if !suspect.is_failure {
            return Ok(Some(suspect.clone()));
        }
        self.needs_fresh_maps = true;
        let agreed = (0..at).filter(|earlier| suspects.iter().all(|(place, _)| place != earlier));
        let earlier: Vec<&Trial> = agreed.map(|earlier| &trials[earlier].1).collect();
        self.judge.confirm(suspect, &earlier)
    }
}

fn difference(packet: &Packet, first_seen_in: &Trial, witness: Witness) -> Difference {
    let Witness {
        trial,
        mismatch,
        explained_by,
        is_failure,
        parting,
        earlier_packets,
    } = witness;
    let is_cut = trial.frames != first_seen_in.frames;
    Difference {
        packet: format!("{}{}", packet.name, if is_cut { ", cut down" } else { "" }),
        input: hex(&trial.frames[0]),
        linear_bytes: trial.linear_bytes,
        frames: trial.frames.len(),
        earlier_packets,
        parting,
        explained_by,
        is_failure,
        ..Difference::at_the_end(trial.handover, mismatch)
    }
}
