//! A comparison or a lookup on a packet's way, and what probing shows about where its values come from.

use std::collections::BTreeSet;

use super::novelty::distance;
use hookbench_rewrite::bytecode::trace::{Entry, Site};

pub struct Goal {
    /// The index of the form that has it.
    pub form: usize,
    pub site: usize,
    /// In a loop, the turn.
    visit: usize,
    pub value: Value,
    /// The offsets of the bytes that bear on the value.
    pub sources: BTreeSet<usize>,
    /// Each offset in a key, with the one in the frame that it is copied from.
    pub copies: Vec<(usize, usize)>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Distance(i64),
    Key(Vec<u8>),
}

impl Value {
    fn of(site: &Site, entry: &Entry) -> Option<Self> {
        match *site {
            Site::Lookup { key_bytes, .. } => Some(Self::Key(
                bytemuck::bytes_of(&entry.values)[..key_bytes].into(),
            )),
            _ => distance(site, entry).map(Self::Distance),
        }
    }
}

impl Goal {
    /// At the last visit of this site, which in a loop is the one that ended it.
    pub fn new(form: usize, site: usize, sites: &[Site], way: &[Entry]) -> Option<Self> {
        let (visit, entry) = visits(site, way).enumerate().last()?;
        let value = Value::of(&sites[site], entry)?;
        let is_about_an_address =
            matches!(value, Value::Distance(distance) if is_a_kernel_address(distance));
        (!is_about_an_address).then(|| Self {
            form,
            site,
            visit,
            value,
            sources: BTreeSet::new(),
            copies: Vec::new(),
        })
    }

    /// `None` if that way doesn't get there.
    pub fn value_on(&self, sites: &[Site], way: &[Entry]) -> Option<Value> {
        Value::of(&sites[self.site], visits(self.site, way).nth(self.visit)?)
    }

    /// Takes in that it had `value` once these bits of this byte were flipped.
    pub fn learn(&mut self, at: usize, flipped: u8, value: &Value) {
        if *value == self.value {
            return;
        }
        self.sources.insert(at);
        if let (Value::Key(was), Value::Key(now)) = (&self.value, value) {
            let copied = (0..was.len()).filter(|&index| was[index] ^ now[index] == flipped);
            self.copies.extend(copied.map(|index| (index, at)));
        }
    }
}

fn visits(site: usize, way: &[Entry]) -> impl Iterator<Item = &Entry> {
    way.iter().filter(move |entry| entry.site as usize == site)
}

/// As a pointer that is tested for null has it. Its upper 16 bits are set, and it is no small number.
fn is_a_kernel_address(distance: i64) -> bool {
    (-1 << 48..-1 << 40).contains(&distance)
}
