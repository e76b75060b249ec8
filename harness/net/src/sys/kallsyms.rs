//! The kernel's list of its symbols.

use anyhow::{Context, Result};

pub struct Kallsyms(String);

pub struct Symbol<'k> {
    /// 0 where the kernel hides it.
    pub address: u64,
    /// As `nm` has it.
    pub kind: &'k str,
    pub name: &'k str,
    /// In square brackets.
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

    pub fn address_of(&self, name: &str) -> Option<u64> {
        let found = self.symbols().find(|symbol| symbol.name == name);
        found.map(|symbol| symbol.address)
    }
}
