//! What a traced program has been seen to do, so that a packet that makes it do more is kept.

use hookbench_rewrite::bytecode::trace::{Entry, Site};

// For each site, a bit for each thing that can be seen there.
/// Also of a comparison, that it has fallen through.
const REACHED: u8 = 1;
const JUMPED: u8 = 2;
const PATHS: u8 = REACHED | JUMPED;
/// An off-by-one shows only where the operands are equal, or one apart.
const ONE_BELOW: u8 = 4;
const EQUAL: u8 = 8;
const ONE_ABOVE: u8 = 16;
const EVERYTHING: u8 = PATHS | ONE_BELOW | EQUAL | ONE_ABOVE;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Novelty {
    Nothing,
    Boundary,
    Path,
}

pub struct Seen(Vec<u8>);

impl Seen {
    pub fn new(sites: &[Site]) -> Self {
        Self(vec![0; sites.len()])
    }

    pub fn novelty(&self, sites: &[Site], way: &[Entry]) -> Novelty {
        let new = sightings(sites, way).map(|(site, bits)| bits & !self.0[site]);
        match new.fold(0, |all, bits| all | bits) {
            0 => Novelty::Nothing,
            bits if bits & PATHS == 0 => Novelty::Boundary,
            _ => Novelty::Path,
        }
    }

    pub fn first_new_path(&self, sites: &[Site], way: &[Entry]) -> Option<u64> {
        let new = sightings(sites, way).find(|&(site, bits)| bits & !self.0[site] & PATHS != 0);
        new.map(|(site, _)| site as u64)
    }

    pub fn add(&mut self, sites: &[Site], way: &[Entry]) {
        for (site, bits) in sightings(sites, way) {
            self.0[site] |= bits;
        }
    }

    pub fn has_reached(&self, block: usize) -> bool {
        self.0[block] != 0
    }

    pub fn went_both_ways(&self, comparison: usize) -> bool {
        self.0[comparison] & PATHS == PATHS
    }

    pub fn is_exhausted(&self, comparison: usize) -> bool {
        self.0[comparison] == EVERYTHING
    }
}

fn sightings(sites: &[Site], way: &[Entry]) -> impl Iterator<Item = (usize, u8)> {
    way.iter().enumerate().map(move |(index, entry)| {
        let site = entry.site as usize;
        let Some(distance) = distance(&sites[site], entry) else {
            return (site, REACHED);
        };
        // Sites are numbered in the order of the code.
        let fell_through = way
            .get(index + 1)
            .is_some_and(|next| next.site == entry.site + 1);
        let boundary = match distance {
            -1 => ONE_BELOW,
            0 => EQUAL,
            1 => ONE_ABOVE,
            _ => 0,
        };
        (site, boundary | if fell_through { REACHED } else { JUMPED })
    })
}

/// A comparison's first operand less its second.
pub fn distance(site: &Site, entry: &Entry) -> Option<i64> {
    let Site::Comparison {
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
