//! Finds the first divergence between the two forms' execution traces of one packet.

use std::collections::BTreeSet;

use itertools::Itertools;
use libbpf_sys as k;

use crate::mismatch::Aspect;
use hookbench_net::program::Trace;
use hookbench_record::model::SourceLine;
use hookbench_rewrite::bytecode::trace::{TraceEntry, TraceSite, helper_name};

/// `bpf_skb_adjust_room` must leave an Ethernet and an IP header, or it fails with `-ENOTSUPP`.
const MIN_LENGTH_AT_TC: i32 = 34;
const ENOTSUPP: i32 = 524;

pub struct ExecutionTrace<'a> {
    /// The program's trace sites and source lines.
    pub program: &'a Trace,
    pub entries: &'a [TraceEntry],
}

#[derive(Clone, Copy)]
pub struct HelperCall<'a> {
    helper: u32,
    /// The second, which for a resize is the difference in length or the new length.
    argument: i32,
    result: i32,
    line: Option<&'a SourceLine>,
}

impl HelperCall<'_> {
    fn succeeded(&self) -> bool {
        self.result == 0
    }

    /// By how many bytes an XDP helper was asked to lengthen the packet. 0 for any other helper.
    fn growth(&self) -> i32 {
        match self.helper {
            k::BPF_FUNC_xdp_adjust_head => self.argument.wrapping_neg(),
            k::BPF_FUNC_xdp_adjust_tail => self.argument,
            _ => 0,
        }
    }

    /// An export passes a length of 0 only to make the call fail.
    fn resizes_an_skb(&self) -> bool {
        let helpers = [
            k::BPF_FUNC_skb_adjust_room,
            k::BPF_FUNC_skb_change_head,
            k::BPF_FUNC_skb_change_tail,
        ];
        self.argument != 0 && helpers.contains(&self.helper)
    }

    fn name(&self) -> &'static str {
        helper_name(self.helper).unwrap_or_default()
    }
}

impl<'a> ExecutionTrace<'a> {
    fn calls(&self) -> impl Iterator<Item = HelperCall<'a>> {
        self.entries.array_windows().filter_map(|[before, after]| {
            match (self.program.site(before), self.program.site(after)) {
                (TraceSite::Call { helper, line }, TraceSite::Return) => Some(HelperCall {
                    helper: *helper,
                    argument: before.values[0] as i32,
                    result: after.values[0] as i32,
                    line: line.and_then(|line| self.program.source(line)),
                }),
                _ => None,
            }
        })
    }

    /// The frame's length on arrival, and after each successful call at XDP.
    pub fn lengths(&self, on_arrival: usize) -> Vec<i32> {
        let mut lengths = vec![on_arrival as i32];
        for call in self.calls().filter(HelperCall::succeeded) {
            lengths.push(lengths[lengths.len() - 1].saturating_add(call.growth()));
        }
        lengths
    }

    fn sites(&self) -> impl Iterator<Item = &'a TraceSite> {
        self.entries.iter().map(|entry| self.program.site(entry))
    }

    fn lines_in(&self, sites: impl IntoIterator<Item = &'a TraceSite>) -> LineSet<'a> {
        let lines = sites.into_iter().map(|site| self.program.lines_of(site));
        lines.flatten().map(line_key).collect()
    }

    /// The line of the conditional jump that ends this block.
    fn branch_in(&self, site: &'a TraceSite) -> Option<&'a SourceLine> {
        let is_branch = matches!(site, TraceSite::Block { ends_in_branch, .. } if *ends_in_branch);
        self.program
            .lines_of(site)
            .next_back()
            .filter(|_| is_branch)
    }

    fn branches(&self) -> impl Iterator<Item = &'a SourceLine> {
        self.sites().filter_map(|site| self.branch_in(site))
    }

    /// Looks only at the `shared` lines. Returns the last branch before the first line that `other`
    /// didn't run, and how many lines had run by then.
    fn diverges_from(&self, other: &Self, shared: &LineSet) -> Option<(usize, &'a SourceLine)> {
        let is_shared = |line: &&SourceLine| shared.contains(&line_key(line));
        let run_by_other = other.lines_in(other.sites());
        let (mut run, mut branch) = (LineSet::new(), None);
        for site in self.sites() {
            for line in self.program.lines_of(site).filter(is_shared).map(line_key) {
                if let Some(branch) = branch.filter(|_| !run_by_other.contains(&line)) {
                    return Some((run.len(), branch));
                }
                run.insert(line);
            }
            branch = self.branch_in(site).filter(is_shared).or(branch);
        }
        None
    }
}

type LineSet<'a> = BTreeSet<(&'a str, u32)>;

/// A port is often an edited copy of the original's file, so lines are matched by their text if known.
fn line_key(line: &SourceLine) -> (&str, u32) {
    match line.text.as_str() {
        "" => (&line.file, line.number),
        text => (text, 0),
    }
}

/// Where a variant has two values, the first is from XDP and the second from tc.
pub enum Divergence<'a> {
    /// XDP had no room to grow the packet, and tc resized it.
    NoRoom(HelperCall<'a>, HelperCall<'a>),
    /// A resize succeeded at XDP and failed at tc.
    FailedAtTc(HelperCall<'a>, HelperCall<'a>),
    /// The same helper returned different values.
    Results(HelperCall<'a>, HelperCall<'a>),
    /// The last branch that both reached. One form may have later branches that the other lacks.
    Branch(&'a SourceLine),
    /// The last branch of each, as their sources share none.
    LastBranches(&'a SourceLine, &'a SourceLine),
    SameBranches,
    Unknown,
}

impl<'a> Divergence<'a> {
    pub fn find(xdp: &ExecutionTrace<'a>, tc: &ExecutionTrace<'a>, aspect: Aspect) -> Self {
        if let Some(divergence) = Self::in_queries(xdp, tc).or_else(|| Self::in_resizes(xdp, tc)) {
            return divergence;
        }
        let shared = &xdp.lines_in(&xdp.program.sites) & &tc.lines_in(&tc.program.sites);
        let splits = [(xdp, tc), (tc, xdp)].map(|(one, other)| one.diverges_from(other, &shared));
        if let Some((_, branch)) = splits.into_iter().flatten().min_by_key(|(lines, _)| *lines) {
            return Self::Branch(branch);
        }
        let is_shared = |line: &&SourceLine| shared.contains(&line_key(line));
        let last_of_each = xdp.branches().last().zip(tc.branches().last());
        match (
            aspect,
            xdp.branches().filter(is_shared).last(),
            last_of_each,
        ) {
            (Aspect::Verdict, Some(branch), _) => Self::Branch(branch),
            (Aspect::Verdict, None, Some((own, theirs))) => Self::LastBranches(own, theirs),
            (_, Some(_), _) => Self::SameBranches,
            (_, None, _) => Self::Unknown,
        }
    }

    fn in_queries(xdp: &ExecutionTrace<'a>, tc: &ExecutionTrace<'a>) -> Option<Self> {
        const QUERIES: [u32; 2] = [k::BPF_FUNC_fib_lookup, k::BPF_FUNC_check_mtu];
        let is_query = |call: &HelperCall| QUERIES.contains(&call.helper);
        xdp.calls()
            .filter(is_query)
            .zip(tc.calls().filter(is_query))
            .find(|(own, theirs)| own.helper == theirs.helper && own.result != theirs.result)
            .map(|(own, theirs)| Self::Results(own, theirs))
    }

    fn in_resizes(xdp: &ExecutionTrace<'a>, tc: &ExecutionTrace<'a>) -> Option<Self> {
        let at_xdp = xdp.calls().filter(|call| call.growth() != 0).collect_vec();
        let done_at_xdp = at_xdp.iter().filter(|call| call.succeeded()).collect_vec();
        let at_tc = tc.calls().filter(HelperCall::resizes_an_skb);
        let (done_at_tc, failed_at_tc): (Vec<_>, Vec<_>) = at_tc.partition(HelperCall::succeeded);
        if done_at_tc.len() > done_at_xdp.len() {
            let had_no_room = |call: &HelperCall| !call.succeeded() && call.growth() > 0;
            let index = at_xdp.iter().position(had_no_room)?;
            let done_before = at_xdp[..index].iter().filter(|call| call.succeeded());
            let instead = done_at_tc.get(done_before.count())?;
            return Some(Self::NoRoom(at_xdp[index], *instead));
        }
        let failure = *failed_at_tc.last()?;
        // The counts of successes can be equal, if a trim that failed at tc left enough for a later one.
        let is_trim = failure.helper == k::BPF_FUNC_skb_change_tail;
        let last_trim = done_at_xdp.last().filter(|_| is_trim);
        let success = done_at_xdp.get(done_at_tc.len()).or(last_trim)?;
        Some(Self::FailedAtTc(**success, failure))
    }

    /// Whether a hook's limit on resizing is the cause. `lengths` are the frame's at XDP.
    ///
    /// A port is excused only if it asked tc for the same resize as the original asked of XDP. An
    /// export always does, and works around tc's own limits.
    pub fn is_a_resize_limit(&self, lengths: &[i32], is_an_export: bool) -> bool {
        match self {
            Self::NoRoom(..) if is_an_export => true,
            Self::NoRoom(refused, instead) if instead.helper == k::BPF_FUNC_skb_change_tail => {
                lengths.contains(&instead.argument.saturating_sub(refused.growth()))
            }
            Self::NoRoom(refused, instead) => instead.argument == refused.growth(),
            Self::FailedAtTc(_, failure) if !is_an_export => {
                (failure.helper, failure.result) == (k::BPF_FUNC_skb_adjust_room, -ENOTSUPP)
                    && lengths.iter().any(|&length| length < MIN_LENGTH_AT_TC)
            }
            _ => false,
        }
    }

    pub fn describe(&self) -> Option<String> {
        let with_line = |text: String, call: &HelperCall| match call.line {
            Some(line) => format!("{text}, at {line}"),
            None => text,
        };
        Some(match self {
            Self::NoRoom(call, _) => {
                with_line(format!("{} ran out of room under XDP", call.name()), call)
            }
            Self::FailedAtTc(call, failure) => {
                let (at_xdp, at_tc, result) = (call.name(), failure.name(), failure.result);
                let text = format!("{at_tc} returned {result} at tc, where {at_xdp} had worked");
                with_line(text, call)
            }
            Self::Results(call, other) => {
                let (name, at_xdp, at_tc) = (call.name(), call.result, other.result);
                let text = format!("{name} returned {at_xdp} at XDP and {at_tc} at tc");
                with_line(text, call)
            }
            Self::Branch(line) => format!("at or after {line}"),
            Self::LastBranches(own, theirs) => {
                format!("their sources share no branch. Last at XDP: {own} Last at tc: {theirs}")
            }
            Self::SameBranches => {
                "none in the source that they share: both took the same branches".into()
            }
            Self::Unknown => return None,
        })
    }
}
