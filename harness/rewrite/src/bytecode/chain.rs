//! Takes an entry and its stages through the passes for tc, in the fast form or in the plain one.

use itertools::Itertools;

use super::adapter::{self, AddedOps};
use super::call_stack::CallStack;
use super::op::Op;
use super::pull::{Driver, EarlyPull, Patches, Plan, Segments};
use super::to_tc::{self, ChainOptions};
use super::usage::{PacketUsage, WHOLE_PACKET};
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

    fn finish(
        &self,
        mut programs: Vec<Bytecode>,
        usage: PacketUsage,
        pulls: Pulls,
        first_pull: Vec<Op>,
    ) -> Rewritten {
        let mut margins = adapter::adapt(&mut programs[0], &usage, first_pull, self.shims);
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

    /// The plain form.
    pub fn plain(&self) -> Result<Rewritten, Refusal> {
        let segments = match self.usage.is_proved_filter() {
            true => Segments::Any,
            false => Segments::Together,
        };
        self.pulling_first(self.usage.reach.bytes(), segments)
    }

    pub fn pulling_everything(&self) -> Result<Rewritten, Refusal> {
        self.pulling_first(WHOLE_PACKET, Segments::Together)
    }

    fn pulling_first(&self, pulled: u32, segments: Segments) -> Result<Rewritten, Refusal> {
        let options = self.options(pulled, Segments::Together);
        let translate =
            |code: &&Bytecode| to_tc::translate(code, self.symbols, self.shims, options);
        let programs = self.programs.iter().map(translate).try_collect()?;
        let pull = adapter::pull(pulled, segments, self.shims);
        Ok(self.finish(programs, self.usage.clone(), Pulls::First(pulled), pull))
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
        // A stage may return to a function of another program.
        let after_moves = plans.iter().map(|plan| plan.most_after_move).max();
        let mut translated = Vec::new();
        for (code, plan) in self.programs.iter().zip(&plans) {
            let segments = segments_for(plan, &usage);
            let options = self.options(after_moves.unwrap_or(0), segments);
            let patches = Patches::new(code, plan, segments.length_at())?;
            let code = to_tc::translate_patched(code, symbols, self.shims, options, &patches)?;
            translated.push((code, plan, patches, segments));
        }
        let early = plans.iter().rev().filter_map(Plan::largest_early_pull);
        let pulls = match plans.iter().any(Plan::may_pull) {
            true => Pulls::Late(early.max_by_key(|pull| pull.bytes)),
            false => Pulls::Never,
        };
        let driven = |has_copy| {
            let programs = translated
                .iter()
                .map(|&(ref code, plan, ref patches, segments)| {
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
            let rewritten = self.finish(programs.collect(), usage.clone(), pulls, Vec::new());
            // Otherwise nothing was added that the plain form lacks.
            if self.usage.reach.bytes() > 0 || usage.may(Act::Counts) {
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
            CallStack::of(new)?.require_within_limits(new)?;
            if new.size() > (times * old.size() as f64) as usize + plus {
                let reason = "it has very many bounds checks for its size; merge them, or inline its small functions";
                return Err(Refusal::new(reason));
            }
        }
        Ok(())
    }
}

/// A program that may pull gets a segment's length where it can, since that bounds its pulls.
fn segments_for(plan: &Plan, usage: &PacketUsage) -> Segments {
    if usage.may(Act::Counts) {
        match plan.may_pull() || plan.uses_length() || usage.may(Act::TakesLength) {
            true => Segments::EachWithLength,
            false => Segments::Each,
        }
    } else if plan.may_pull() && usage.is_proved_filter() {
        Segments::Any
    } else {
        Segments::Together
    }
}
