//! Takes an entry and its stages through the passes for tc, in the fast form or in the plain one.

use itertools::Itertools;

use super::adapter::{self, AddedOps};
use super::pull::{self, Driver, EarlyPull, Patches, Plan, Segments};
use super::to_tc::{self, ChainOptions};
use super::usage::PacketUsage;
use super::{Bytecode, ObjectSymbols, Refusal, Shims};
use hookbench_record::model::{Act, HookDifference};

/// The fast form has at most this many times the original's instructions, and this many more for each
/// program.
pub const MAX_GROWTH: (f64, usize) = (2.2, 1500);

pub struct Chain<'c> {
    /// The entry comes first.
    pub programs: &'c [&'c Bytecode],
    pub symbols: &'c ObjectSymbols,
    pub shims: &'c Shims,
    pub usage: &'c PacketUsage,
}

#[derive(Debug, Clone, Copy)]
pub enum Pulls {
    /// These bytes, before the program starts. That is the plain form.
    First(u32),
    Never,
    /// What a packet's path turns out to need, and perhaps more at some op.
    Late(Option<EarlyPull>),
}

pub struct Rewritten {
    pub programs: Vec<Bytecode>,
    /// What the programs may do, given this form.
    pub usage: PacketUsage,
    pub margins: AddedOps,
    pub pulls: Pulls,
}

impl Chain<'_> {
    fn options(&self, pulled: u32, segments: Segments) -> ChainOptions {
        ChainOptions {
            pulled,
            moves_head_both_ways: self.usage.meets(HookDifference::RemovedBytes),
            segments,
        }
    }

    fn finish(&self, mut programs: Vec<Bytecode>, usage: PacketUsage, pulls: Pulls) -> Rewritten {
        let first = if let Pulls::First(bytes) = pulls {
            bytes
        } else {
            0
        };
        let mut margins = adapter::adapt(&mut programs[0], &usage, first, self.shims);
        margins.pulls_late = matches!(pulls, Pulls::Late(_));
        Rewritten {
            programs: programs
                .iter()
                .map(Bytecode::with_far_jumps_bridged)
                .collect(),
            usage,
            margins,
            pulls,
        }
    }

    pub fn plain(&self, pulled: u32) -> Result<Rewritten, Refusal> {
        let options = self.options(pulled, Segments::Together);
        let translate =
            |code: &&Bytecode| to_tc::translate(code, self.symbols, self.shims, options);
        let programs = self.programs.iter().map(translate).try_collect()?;
        Ok(self.finish(programs, self.usage.clone(), Pulls::First(pulled)))
    }

    /// A refusal says why only the plain form will do. A copy of each program's body, which is made where
    /// there is room, saves a call and doubles the verifier's work.
    pub fn fast(&self, may_copy: bool) -> Result<Rewritten, Refusal> {
        let (symbols, mut usage) = (self.symbols, self.usage.clone());
        let with_reaches = self.programs.iter().zip(&self.usage.reaches);
        let plans = with_reaches.map(|(code, reaches)| Plan::new(code, symbols, reaches));
        let mut plans: Vec<Plan> = plans.try_collect()?;
        let undecided = usage.prove_counter(self.programs[0], symbols, &plans[0].length_uses())?;
        plans[0].check_length_at(&undecided);
        let segments = match usage.may(Act::TakesLength) || plans[0].uses_length() {
            _ if !usage.may(Act::Counts) => Segments::Together,
            true => Segments::EachWithLength,
            false => Segments::Each,
        };
        // A stage may return to a function of another program.
        let after_moves = plans.iter().map(|plan| plan.most_after_move).max();
        let options = self.options(after_moves.unwrap_or(0), segments);
        let mut translated = Vec::new();
        for (code, plan) in self.programs.iter().zip(&plans) {
            let patches = Patches::new(code, plan, segments.length_at())?;
            let code = to_tc::translate_patched(code, symbols, self.shims, options, &patches)?;
            translated.push((code, plan, patches));
        }
        let early = plans.iter().rev().filter_map(Plan::largest_early_pull);
        let pulls = match plans.iter().any(Plan::may_pull) {
            true => Pulls::Late(early.max_by_key(|pull| pull.bytes)),
            false => Pulls::Never,
        };
        let driven = |has_copy| {
            let programs = translated.iter().map(|(code, plan, patches)| {
                let (mut code, shims) = (code.clone(), self.shims);
                Driver {
                    plan,
                    patches,
                    segments,
                    has_copy,
                    shims,
                }
                .drive(&mut code);
                code
            });
            let rewritten = self.finish(programs.collect(), usage.clone(), pulls);
            // Otherwise nothing was added that the plain form lacks.
            if self.usage.reach.bytes() > 0 || segments != Segments::Together {
                self.require_within_limits(&rewritten.programs)?;
            }
            Ok(rewritten)
        };
        match may_copy {
            true => driven(true).or_else(|_| driven(false)),
            false => driven(false),
        }
    }

    fn require_within_limits(&self, programs: &[Bytecode]) -> Result<(), Refusal> {
        let (times, plus) = MAX_GROWTH;
        for (old, new) in self.programs.iter().zip(programs) {
            pull::require_room(new)?;
            if new.size() > (times * old.size() as f64) as usize + plus {
                let reason = "it has very many bounds checks for its size; merge them, or inline its small functions";
                return Err(Refusal::new(reason));
            }
        }
        Ok(())
    }
}
