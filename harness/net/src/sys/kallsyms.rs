//! The kernel's list of its symbols.

use anyhow::{Context, Result};

pub struct Kallsyms(String);

pub struct Symbol<'k> {
    /// 0 where the kernel hides it.
    pub address: u64,
    /// The type letter, as `nm` prints it.
    pub kind: &'k str,
    pub name: &'k str,
    /// With its square brackets.
    pub module: Option<&'k str>,
}

impl Kallsyms {
    pub fn read() -> Result<Self> {
        let list = std::fs::read_to_string("/proc/kallsyms");
        list.map(Self).context("reading /proc/kallsyms")
    }

    pub fn symbols(&self) -> impl Iterator<Item = Symbol<'_>> {
        self.0.lines().filter_map(|line| {
            let mut fields = line.split_ascii_whitespace();
            Some(Symbol {
                address: u64::from_str_radix(fields.next()?, 16).ok()?,
                kind: fields.next()?,
                name: fields.next()?,
                module: fields.next(),
            })
        })
    }
}
