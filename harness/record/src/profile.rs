//! Sampled stacks: a tree of calls for each case, and counts of its nodes in each window.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::model::{Scale, SourceLine};

/// How an arm was profiled.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub event: String,
    /// The functions to report on, and whether the kernel has a symbol for each.
    pub functions: Vec<(String, bool)>,
    /// `None` if nothing was measured that the shares could be scaled to.
    pub scale: Option<Scale>,
}

impl Profile {
    /// The stack of a sample that was taken in user space.
    pub const USER: &str = "[user]";
    /// The frame of hookbench's packet counter, on a link whose own counters are unreliable.
    pub const COUNTER: &str = "[counter]";
}

/// What the profiler saw in some windows, without the samples of idle CPUs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sampled {
    /// How long it ran, in ns.
    pub elapsed: u64,
    /// The time that the samples stand for, in ns.
    pub busy: u64,
    /// By the index of their innermost call in the case's [`CallTree`].
    pub samples: BTreeMap<u32, u64>,
}

impl Sampled {
    pub fn add(&mut self, other: &Self) {
        self.elapsed = self.elapsed.saturating_add(other.elapsed);
        self.busy = self.busy.saturating_add(other.busy);
        for (&call, &more) in &other.samples {
            let count = self.samples.entry(call).or_default();
            *count = count.saturating_add(more);
        }
    }
}

/// One level of a stack.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum StackFrame {
    /// A kernel function, [`Profile::USER`] or [`Profile::COUNTER`].
    Function(String),
    Program(Site),
}

/// A location in the program that is measured.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    pub function: String,
    pub code: Code,
    /// The helper that is called there, whether or not the verifier has inlined it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub helper: Option<String>,
}

/// Where some of a loaded program's instructions come from.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Line(SourceLine),
    /// The program's own code, without line info.
    NoLine,
    /// The code that the rewrite added, to run the program at the other hook.
    Rewrite,
    /// See [`Profile::COUNTER`].
    Counter,
}

impl Code {
    /// As `FILE:LINE`, or a word in brackets.
    pub fn place(&self) -> String {
        match self {
            Self::Line(line) => line.place(),
            Self::NoLine => "[no line]".into(),
            Self::Rewrite => "[rewrite]".into(),
            Self::Counter => Profile::COUNTER.into(),
        }
    }
}

/// A node of the tree. It is saved as two numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "(Option<u32>, u32)", into = "(Option<u32>, u32)")]
pub struct Call {
    /// The index of an earlier call. `None` at the outer end of a stack.
    pub caller: Option<u32>,
    /// An index into the frames.
    pub frame: u32,
}

impl From<(Option<u32>, u32)> for Call {
    fn from((caller, frame): (Option<u32>, u32)) -> Self {
        Self { caller, frame }
    }
}

impl From<Call> for (Option<u32>, u32) {
    fn from(call: Call) -> Self {
        (call.caller, call.frame)
    }
}

/// Every stack that a case's samples had. It only grows, so an index into it stays valid.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CallTree {
    pub frames: Vec<StackFrame>,
    pub calls: Vec<Call>,
}

impl CallTree {
    /// The kernel records 127 frames by default. This bounds what a damaged file can ask for.
    pub const MAX_DEPTH: usize = 256;

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    /// The stack that ends in a call, outermost frame first.
    pub fn stack(&self, call: u32) -> Vec<&StackFrame> {
        let indexes = std::iter::successors(Some(call), |&at| self.calls[at as usize].caller);
        let frames = indexes.map(|at| &self.frames[self.calls[at as usize].frame as usize]);
        let mut stack = Vec::from_iter(frames);
        stack.reverse();
        stack
    }

    /// Whether every index is in range, and every stack is at most [`Self::MAX_DEPTH`] deep.
    pub fn is_valid(&self) -> bool {
        let mut depths: Vec<usize> = Vec::new();
        self.calls.iter().all(|call| {
            let outer = call.caller.map_or(Some(&0), |at| depths.get(at as usize));
            let depth = outer.map_or(usize::MAX, |outer| outer + 1);
            depths.push(depth);
            depth <= Self::MAX_DEPTH && (call.frame as usize) < self.frames.len()
        })
    }

    /// Appends what a [`TreeBuilder`] has gained.
    pub fn extend(&mut self, additions: Self) {
        self.frames.extend(additions.frames);
        self.calls.extend(additions.calls);
    }

    /// Adds the stacks of another tree. Returns the new index of each of its calls.
    pub fn merge(&mut self, other: &Self) -> Vec<u32> {
        let mut builder = TreeBuilder::default();
        builder.frames.extend(self.frames.iter().cloned().zip(0..));
        builder.calls.extend(self.calls.iter().copied().zip(0..));
        builder.lengths = [self.frames.len() as u32, self.calls.len() as u32];
        let mut indexes: Vec<u32> = Vec::new();
        for call in &other.calls {
            let caller = call.caller.map(|at| indexes[at as usize]);
            indexes.push(builder.call(caller, &other.frames[call.frame as usize]));
        }
        self.extend(builder.take_additions());
        indexes
    }
}

/// Gives each frame and each call one index in a [`CallTree`].
#[derive(Default)]
pub struct TreeBuilder {
    frames: HashMap<StackFrame, u32>,
    calls: HashMap<Call, u32>,
    /// Of the whole tree: its frames and its calls.
    lengths: [u32; 2],
    additions: CallTree,
}

impl TreeBuilder {
    /// The index of the call of `frame` by `caller`.
    pub fn call(&mut self, caller: Option<u32>, frame: &StackFrame) -> u32 {
        let [frames, calls] = &mut self.lengths;
        let frame = match self.frames.get(frame) {
            Some(&known) => known,
            None => {
                self.additions.frames.push(frame.clone());
                self.frames.insert(frame.clone(), *frames);
                *frames += 1;
                *frames - 1
            }
        };
        let call = Call { caller, frame };
        *self.calls.entry(call).or_insert_with(|| {
            self.additions.calls.push(call);
            *calls += 1;
            *calls - 1
        })
    }

    /// The index of the innermost call of a stack that has its outermost frame first.
    pub fn stack(&mut self, frames: impl IntoIterator<Item = StackFrame>) -> Option<u32> {
        let enter = |caller, frame| Some(self.call(caller, &frame));
        frames.into_iter().fold(None, enter)
    }

    /// What has been added since this was last asked.
    pub fn take_additions(&mut self) -> CallTree {
        std::mem::take(&mut self.additions)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_tree(rng: &mut fastrand::Rng) -> CallTree {
        let (mut builder, mut tree) = (TreeBuilder::default(), CallTree::default());
        for _ in 0..20 {
            let depth = rng.usize(1..6);
            builder.stack((0..depth).map(|_| StackFrame::Function(rng.char('a'..='d').into())));
            tree.extend(builder.take_additions());
        }
        tree
    }

    #[test]
    fn a_merged_tree_keeps_every_stack_of_both_once() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..100 {
            let (first, second) = (random_tree(&mut rng), random_tree(&mut rng));
            let mut both = first.clone();
            let indexes = both.merge(&second);
            assert!(both.is_valid());
            for call in 0..first.calls.len() as u32 {
                assert_eq!(both.stack(call), first.stack(call));
            }
            for (call, index) in (0..).zip(indexes) {
                assert_eq!(both.stack(index), second.stack(call));
            }
            let stacks = (0..both.calls.len() as u32).map(|call| both.stack(call));
            assert!(itertools::Itertools::all_unique(&mut stacks.into_iter()));
        }
    }

    #[test]
    fn a_circle_or_a_missing_frame_is_invalid() {
        let with = |caller, frame| CallTree {
            frames: vec![StackFrame::Function("f".into())],
            calls: vec![Call { caller, frame }],
        };
        assert!(with(None, 0).is_valid());
        assert!(!with(Some(0), 0).is_valid());
        assert!(!with(None, 1).is_valid());
    }
}
