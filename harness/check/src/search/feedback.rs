//! Coverage feedback: what one traced program has done so far, and whether a trace adds to that.

use hookbench_rewrite::bytecode::trace::{TraceEntry, TraceSite};

// Each trace site has a bit for each event that can be seen there.
/// For a comparison, this means that it fell through.
const REACHED: u8 = 1;
const JUMPED: u8 = 2;
const PATHS: u8 = REACHED | JUMPED;
/// An off-by-one shows only if the operands are equal or one apart.
const ONE_BELOW: u8 = 4;
const EQUAL: u8 = 8;
const ONE_ABOVE: u8 = 16;
const EVERYTHING: u8 = PATHS | ONE_BELOW | EQUAL | ONE_ABOVE;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Novelty {
    Nothing,
    /// A comparison had a boundary value for the first time.
    Boundary,
    Path,
}

pub struct Feedback {
    pub sites: Vec<TraceSite>,
    seen: Vec<u8>,
}

impl Feedback {
    pub fn new(sites: &[TraceSite]) -> Self {
        Self {
            sites: sites.into(),
            seen: vec![0; sites.len()],
        }
    }

    pub fn novelty(&self, trace: &[TraceEntry]) -> Novelty {
        let new = events(&self.sites, trace).map(|(site, bits)| bits & !self.seen[site]);
        match new.fold(0, |all, bits| all | bits) {
            0 => Novelty::Nothing,
            bits if bits & PATHS == 0 => Novelty::Boundary,
            _ => Novelty::Path,
        }
    }

    /// Returns the first site at which the trace took a new path.
    pub fn add(&mut self, trace: &[TraceEntry]) -> Option<u64> {
        let mut first_new = None;
        for (site, bits) in events(&self.sites, trace) {
            if bits & !self.seen[site] & PATHS != 0 {
                first_new.get_or_insert(site as u64);
            }
            self.seen[site] |= bits;
        }
        first_new
    }

    /// For each basic block, whether it has run.
    pub fn blocks(&self) -> impl Iterator<Item = bool> {
        let sites = self.sites.iter().zip(&self.seen);
        sites.filter_map(|(site, &bits)| {
            matches!(site, TraceSite::Block { .. }).then_some(bits != 0)
        })
    }

    pub fn went_both_ways(&self, comparison: usize) -> bool {
        self.seen[comparison] & PATHS == PATHS
    }

    pub fn is_exhausted(&self, comparison: usize) -> bool {
        self.seen[comparison] == EVERYTHING
    }
}

fn events(sites: &[TraceSite], trace: &[TraceEntry]) -> impl Iterator<Item = (usize, u8)> {
    trace.iter().enumerate().map(move |(index, entry)| {
        let site = entry.site as usize;
        let boundary = match distance(&sites[site], entry) {
            None => return (site, REACHED),
            Some(-1) => ONE_BELOW,
            Some(0) => EQUAL,
            Some(1) => ONE_ABOVE,
            Some(_) => 0,
        };
        // Sites are numbered in the order of the code.
        let fell_through = trace.get(index + 1).map(|next| next.site) == Some(entry.site + 1);
        (site, boundary | if fell_through { REACHED } else { JUMPED })
    })
}

/// The branch distance: a comparison's first operand minus its second. `None` at any other site.
pub fn distance(site: &TraceSite, entry: &TraceEntry) -> Option<i64> {
    let TraceSite::Comparison {
        constant,
        is_32_bit,
    } = *site
    else {
        return None;
    };
    let second = constant.map_or(entry.values[1] as i64, i64::from);
    let distance = (entry.values[0] as i64).wrapping_sub(second);
    Some(if is_32_bit {
        (distance as i32).into()
    } else {
        distance
    })
}
