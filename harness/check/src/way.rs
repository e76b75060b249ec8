//! The way that a form took with one packet, and where two such ways part.

use std::collections::BTreeSet;

use libbpf_sys as k;

use super::outcome::Aspect;
use hookbench_net::program::Trace;
use hookbench_record::model::SourceLine;
use hookbench_rewrite::bytecode::trace::{Entry, Site, helper_name};

pub struct Way<'a> {
    pub trace: &'a Trace,
    pub entries: &'a [Entry],
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub helper: u32,
    /// The second, which for a resize is the change.
    pub argument: i32,
    pub result: i32,
    line: Option<&'a SourceLine>,
}

impl Call<'_> {
    pub fn has_failed(&self) -> bool {
        self.result != 0
    }

    /// By how many bytes an XDP helper was asked to lengthen the packet.
    pub fn growth(&self) -> Option<i32> {
        match self.helper {
            k::BPF_FUNC_xdp_adjust_head => Some(self.argument.wrapping_neg()),
            k::BPF_FUNC_xdp_adjust_tail => Some(self.argument),
            _ => None,
        }
    }

    /// An export's stand-ins ask for a length of 0 only in order to fail.
    fn resizes_an_skb(&self) -> bool {
        self.argument != 0
            && [
                k::BPF_FUNC_skb_adjust_room,
                k::BPF_FUNC_skb_change_head,
                k::BPF_FUNC_skb_change_tail,
            ]
            .contains(&self.helper)
    }

    fn name(&self) -> &'static str {
        helper_name(self.helper).unwrap_or_default()
    }

    fn at_line(&self) -> String {
        self.line
            .map(|line| format!(", at {line}"))
            .unwrap_or_default()
    }
}

impl<'a> Way<'a> {
    pub fn calls(&self) -> Vec<Call<'a>> {
        let call = |[before, after]: &[Entry; 2]| match (
            self.trace.site(before),
            self.trace.site(after),
        ) {
            (Site::Call { helper, line }, Site::Return) => Some(Call {
                helper: *helper,
                argument: before.values[0] as i32,
                result: after.values[0] as i32,
                line: line.and_then(|line| self.trace.source(line)),
            }),
            _ => None,
        };
        self.entries.array_windows().filter_map(call).collect()
    }

    fn sites(&self) -> impl DoubleEndedIterator<Item = &'a Site> {
        self.entries.iter().map(|entry| self.trace.site(entry))
    }

    fn branch_of(&self, site: &'a Site) -> Option<&'a SourceLine> {
        let is_branch = matches!(
            site,
            Site::Block {
                ends_in_branch: true,
                ..
            }
        );
        self.trace.lines_of(site).next_back().filter(|_| is_branch)
    }

    fn all_lines(&self) -> Lines<'a> {
        let lines = self
            .trace
            .sites
            .iter()
            .flat_map(|site| self.trace.lines_of(site));
        lines.map(identity).collect()
    }

    fn lines_run(&self) -> Lines<'a> {
        let lines = self.sites().flat_map(|site| self.trace.lines_of(site));
        lines.map(identity).collect()
    }

    /// Its last branch among `shared` before it ran a shared line that `other` didn't. With it
    /// comes the number of shared lines that it had run by then.
    fn leaves(&self, other: &Self, shared: &Lines) -> Option<(usize, &'a SourceLine)> {
        let others = other.lines_run();
        let (mut own, mut branch) = (Lines::new(), None);
        for site in self.sites() {
            for line in self
                .trace
                .lines_of(site)
                .map(identity)
                .filter(|line| shared.contains(line))
            {
                if let Some(branch) = branch.filter(|_| !others.contains(&line)) {
                    return Some((own.len(), branch));
                }
                own.insert(line);
            }
            branch = self
                .branch_of(site)
                .filter(|line| shared.contains(&identity(line)))
                .or(branch);
        }
        None
    }

    /// The last first.
    fn branches(&self) -> impl Iterator<Item = &'a SourceLine> {
        self.sites().rev().filter_map(|site| self.branch_of(site))
    }
}

type Lines<'a> = BTreeSet<(&'a str, u32)>;

/// A port is often a copy of its original's file, so lines go by their text where that is known.
fn identity(line: &SourceLine) -> (&str, u32) {
    match line.text.as_str() {
        "" => (&line.file, line.number),
        text => (text, 0),
    }
}

pub enum Parting<'a> {
    /// The call with which XDP couldn't grow the packet, and the one with which tc resized it instead.
    NoRoom(Call<'a>, Call<'a>),
    /// The original's resize, and the helper that failed to do it at tc.
    FailedAtTc(Call<'a>, Call<'a>),
    /// One helper's calls at XDP and at tc.
    Results(Call<'a>, Call<'a>),
    /// The last that both took alike. One of them may have branches behind it that the other lacks.
    Branch(&'a SourceLine),
    /// The last of each, at XDP and at tc, where they have none in common.
    LastBranches(&'a SourceLine, &'a SourceLine),
    NoBranch,
    Unknown,
}

impl<'a> Parting<'a> {
    pub fn of(xdp: &Way<'a>, tc: &Way<'a>, aspect: Aspect) -> Self {
        if let Some(parting) = Self::at_helper(&xdp.calls(), &tc.calls()) {
            return parting;
        }
        let shared: Lines = xdp
            .all_lines()
            .intersection(&tc.all_lines())
            .copied()
            .collect();
        let leavings = [xdp.leaves(tc, &shared), tc.leaves(xdp, &shared)]
            .into_iter()
            .flatten();
        if let Some((_, branch)) = leavings.min_by_key(|(lines_before, _)| *lines_before) {
            return Self::Branch(branch);
        }
        let last_shared = xdp.branches().find(|line| shared.contains(&identity(line)));
        match (last_shared, xdp.branches().next().zip(tc.branches().next())) {
            (Some(branch), _) if aspect == Aspect::Verdict => Self::Branch(branch),
            (None, Some((own, theirs))) if aspect == Aspect::Verdict => {
                Self::LastBranches(own, theirs)
            }
            (Some(_), _) => Self::NoBranch,
            (None, _) => Self::Unknown,
        }
    }

    fn at_helper(xdp: &[Call<'a>], tc: &[Call<'a>]) -> Option<Self> {
        let asks_of_kernel =
            |call: &&Call| [k::BPF_FUNC_fib_lookup, k::BPF_FUNC_check_mtu].contains(&call.helper);
        let mut pairs = xdp
            .iter()
            .filter(asks_of_kernel)
            .zip(tc.iter().filter(asks_of_kernel));
        if let Some((own, theirs)) =
            pairs.find(|(own, theirs)| own.helper == theirs.helper && own.result != theirs.result)
        {
            return Some(Self::Results(*own, *theirs));
        }
        let resizes: Vec<&Call> = xdp
            .iter()
            .filter(|call| call.growth().is_some_and(|bytes| bytes != 0))
            .collect();
        let at_tc: Vec<&Call> = tc.iter().filter(|call| call.resizes_an_skb()).collect();
        let successes = at_tc.iter().filter(|call| !call.has_failed());
        let done_at_tc = successes.clone().count();
        let done: Vec<&Call> = resizes
            .iter()
            .copied()
            .filter(|call| !call.has_failed())
            .collect();
        if done_at_tc > done.len() {
            let is_refused = |call: &&Call| call.has_failed() && call.growth() > Some(0);
            let place = resizes.iter().position(is_refused)?;
            let done_before = resizes[..place].iter().filter(|call| !call.has_failed());
            let instead = successes.clone().nth(done_before.count())?;
            return Some(Self::NoRoom(*resizes[place], **instead));
        }
        let failure = at_tc.iter().rfind(|call| call.has_failed())?;
        // As many can have worked at both hooks, if a cut that failed at tc left enough for a later one.
        let cut = done
            .last()
            .filter(|_| failure.helper == k::BPF_FUNC_skb_change_tail);
        Some(Self::FailedAtTc(**done.get(done_at_tc).or(cut)?, **failure))
    }

    /// To follow "they part".
    pub fn in_words(&self) -> Option<String> {
        Some(match self {
            Self::NoRoom(call, _) => format!(
                "{} ran out of room under XDP{}",
                call.name(),
                call.at_line()
            ),
            Self::FailedAtTc(call, failure) => format!(
                "{} returned {} at tc, where {} had worked{}",
                failure.name(),
                failure.result,
                call.name(),
                call.at_line()
            ),
            Self::Results(own, theirs) => format!(
                "{} returned {} at XDP and {} at tc{}",
                own.name(),
                own.result,
                theirs.result,
                own.at_line()
            ),
            Self::Branch(line) => format!("at or after {line}"),
            Self::LastBranches(own, theirs) => {
                format!("their sources share no branch. Last at XDP: {own} Last at tc: {theirs}")
            }
            Self::NoBranch => "at no branch: of the lines that both have, they ran the same".into(),
            Self::Unknown => return None,
        })
    }
}
