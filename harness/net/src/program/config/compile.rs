//! Encodes the entries' text as keys and values for one object's maps, in batches.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::encode;
use super::source::{self, DumpEntry, KeyRange, MapSource, Statement, TextEntry, range_ends};
use crate::program::linked::MapDef;
use crate::program::types::Type;
use crate::program::write::Entries;
use crate::sys::loaded::NAME_LENGTH;
use hookbench_base::error::list_of_available;
use hookbench_record::Warning;

/// Each map's name and definition.
pub type MapDefs = Vec<(String, Arc<MapDef>)>;

/// The limit on all keys and values together, since one range can expand to very many.
pub const MAX_BYTES: usize = 1 << 30;

/// What to do to the maps, in order.
#[derive(Debug, PartialEq)]
pub enum Step {
    Entries(EntryBatch),
    /// Puts a map into a map of maps, at each of these keys.
    Inner {
        map: String,
        keys: Vec<u8>,
        inner: Inner,
    },
}

#[derive(Debug, PartialEq)]
pub enum Inner {
    /// An empty one for each key, of this size or the declared one.
    New(Option<u32>),
    /// Another of the object's maps.
    Named(String),
}

#[derive(Debug, PartialEq)]
pub struct EntryBatch {
    pub map: String,
    /// If the entries are for an inner map: its key in `map`.
    pub outer: Option<Vec<u8>>,
    pub entries: Entries,
}

#[derive(Debug, Default)]
pub struct Compiled {
    pub steps: Vec<Step>,
    pub remarks: ConfigNotes,
    bytes: usize,
}

/// The names that weren't set as the user may expect.
#[derive(Debug, Clone, Default)]
pub struct ConfigNotes {
    /// The maps and globals that the object lacks, where that is allowed.
    pub missing: BTreeSet<String>,
    /// Those that are declared big-endian, and were given a bare number.
    pub in_host_order: BTreeSet<String>,
}

impl ConfigNotes {
    pub(crate) fn add(&mut self, more: Self) {
        self.missing.extend(more.missing);
        self.in_host_order.extend(more.in_host_order);
    }

    pub fn warnings(&self) -> impl Iterator<Item = Warning> {
        let names = self.in_host_order.iter().cloned();
        names.map(|name| Warning::HostOrder { name })
    }
}

pub fn compile(
    sources: &[MapSource],
    defs: &MapDefs,
    redirect_ifindex: Option<u32>,
    may_lack_names: bool,
) -> Result<Compiled> {
    let mut compiled = Compiled::default();
    let mut add = |statement: Statement| {
        let map = match &statement {
            Statement::Global(..) => return Ok(()),
            Statement::Entry(entry) => entry.map,
            Statement::Dumped(entry) => entry.map,
        };
        let Some((_, def)) = defs.iter().find(|(name, _)| name == map) else {
            ensure!(may_lack_names, no_such_map(defs, map));
            compiled.remarks.missing.insert(map.into());
            return Ok(());
        };
        match statement {
            Statement::Global(..) => Ok(()),
            Statement::Entry(entry) => compiled
                .add_entry(def, &entry, defs, redirect_ifindex)
                .with_context(|| format!("{map}[{}]", entry.key)),
            Statement::Dumped(entry) => compiled.add_dumped(def, entry),
        }
    };
    for source in sources {
        source.each_statement(&mut add)?;
    }
    Ok(compiled)
}

fn no_such_map(defs: &MapDefs, map: &str) -> String {
    let names: Vec<&str> = defs.iter().map(|(name, _)| name.as_str()).collect();
    // A dump has the name as the kernel has truncated it.
    let hint = match map.len() {
        NAME_LENGTH => ". A dump cuts a name short: give it as MAP=FILE",
        _ => "",
    };
    let known = list_of_available(&names);
    format!("the program has no map named {map} {known}{hint}")
}

fn inner(defs: &MapDefs, value: &str) -> Result<Inner> {
    match value.split_once(':') {
        _ if defs.iter().any(|(name, _)| name == value) => Ok(Inner::Named(value.into())),
        None if value == "new" || value == "{}" => Ok(Inner::New(None)),
        Some(("new", entries)) => {
            let entries = entries.trim().parse().context("the new map's size")?;
            Ok(Inner::New(Some(entries)))
        }
        _ => bail!("it holds maps, so a value is `new`, `new:ENTRIES` or the name of another map"),
    }
}

impl Compiled {
    fn add_dumped(&mut self, def: &MapDef, entry: DumpEntry) -> Result<()> {
        let DumpEntry { map, key, values } = entry;
        ensure!(
            def.inner.is_none(),
            "{map} holds maps, and a dump has only their ids: dump each of those"
        );
        self.count(1, def, values.len())?;
        let batch = self.batch(map, None, values.len());
        let number = batch.keys.len() / def.key.bytes.max(1) + 1;
        match key {
            Some(key) => encode::append_dumped(key, &def.key, &mut batch.keys)
                .with_context(|| format!("{map}: the key of entry {number}"))?,
            None if def.max_entries == 1 => batch.keys.extend(vec![0; def.key.bytes]),
            None => bail!("an entry of the dump has no key"),
        }
        for value in values {
            encode::append_dumped(value, &def.value, &mut batch.values)
                .with_context(|| format!("{map}: the value of entry {number}"))?;
        }
        Ok(())
    }

    fn add_entry(
        &mut self,
        def: &MapDef,
        entry: &TextEntry,
        defs: &MapDefs,
        redirect_ifindex: Option<u32>,
    ) -> Result<()> {
        let expand = |text| source::expand(text, redirect_ifindex);
        let (map, key, value) = (entry.map, &expand(entry.key), &expand(entry.value));
        match (entry.outer, &def.inner) {
            (None, None) => self.add_values(map, def, None, key, value)?,
            (None, Some(_)) => {
                let (map, keys, inner) = (map.into(), self.keys(def, key)?, inner(defs, value)?);
                self.steps.push(Step::Inner { map, keys, inner });
            }
            (Some(outer), Some(inner)) => {
                for outer in self.keys(def, &expand(outer))?.chunks(def.key.bytes.max(1)) {
                    self.add_values(map, inner, Some(outer), key, value)?;
                }
            }
            (Some(_), None) => bail!("it holds no maps, so it takes one key"),
        }
        Ok(())
    }

    fn add_values(
        &mut self,
        map: &str,
        def: &MapDef,
        outer: Option<&[u8]>,
        key: &str,
        value: &str,
    ) -> Result<()> {
        let (first_key, last_key) = range_ends(key).unwrap_or((key, key));
        let (first_value, last_value) = range_ends(value).unwrap_or((value, value));
        for (part, text, of) in [
            ("key", first_key, &def.key),
            ("key", last_key, &def.key),
            ("value", first_value, &def.value),
            ("value", last_value, &def.value),
        ] {
            if encode::is_wrong_byte_order(text, of) {
                let name = format!("the {part} of {map}");
                self.remarks.in_host_order.insert(name);
            }
        }
        if def.key.bytes == 0 {
            ensure!(
                key.is_empty(),
                "it has no keys: push a value with '{map}[]=VALUE'"
            );
            let values = self.expand(def, value, &def.value).context("the value")?;
            self.batch(map, outer, 1).values.extend(values);
            return Ok(());
        }
        let keys = self.keys(def, key)?;
        let value = encode::whole(value, &def.value).context("the value")?;
        let batch = self.batch(map, outer, 1);
        let count = keys.len() / def.key.bytes;
        batch.values.extend(value.repeat(count));
        batch.keys.extend(keys);
        Ok(())
    }

    fn keys(&mut self, def: &MapDef, key: &str) -> Result<Vec<u8>> {
        ensure!(
            !key.is_empty(),
            "it needs a key: only a Bloom filter, a queue and a stack have none"
        );
        self.expand(def, key, &def.key).context("the key")
    }

    /// One key or value, or a range of them.
    fn expand(&mut self, def: &MapDef, text: &str, of: &Type) -> Result<Vec<u8>> {
        let range = KeyRange::parse(text)?;
        self.count(range.as_ref().map_or(1, KeyRange::count), def, 1)?;
        match range {
            Some(range) => range.keys(of.bytes),
            None => encode::whole(text, of),
        }
    }

    fn count(&mut self, entries: usize, def: &MapDef, values_per_key: usize) -> Result<()> {
        let each = def.key.bytes + def.value.bytes * values_per_key;
        let added = entries.saturating_mul(each.max(1));
        self.bytes = self.bytes.saturating_add(added);
        ensure!(
            self.bytes <= MAX_BYTES,
            "the entries are over the limit of {} GiB",
            MAX_BYTES >> 30
        );
        Ok(())
    }

    /// Continues the last batch if it is for the same map, or starts one.
    fn batch(&mut self, map: &str, outer: Option<&[u8]>, values_per_key: usize) -> &mut Entries {
        let steps = &mut self.steps;
        let can_go_on = matches!(
            steps.last(),
            Some(Step::Entries(last)) if last.map == map && last.outer.as_deref() == outer && last.entries.values_per_key == values_per_key
        );
        if !can_go_on {
            steps.push(Step::Entries(EntryBatch {
                map: map.into(),
                outer: outer.map(Vec::from),
                entries: Entries {
                    values_per_key,
                    ..Entries::default()
                },
            }));
        }
        match steps.last_mut() {
            Some(Step::Entries(batch)) => &mut batch.entries,
            _ => unreachable!("a batch has just been found or added"),
        }
    }
}
