//! Turns the entries' text into bytes for one object's maps, in batches.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::source::{KeyRange, Statement, range_ends};
use super::{Presets, Remarks, encode};
use crate::program::Shape;

/// Of all keys and values together, as a range makes many out of one line.
const MOST_BYTES: usize = 1 << 30;

/// What to do to the maps, in order.
#[derive(Debug, PartialEq)]
pub enum Step {
    Entries(Batch),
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
pub struct Batch {
    pub map: String,
    /// Where the entries are for a map that `map` holds: its key there.
    pub outer: Option<Vec<u8>>,
    pub keys: Vec<u8>,
    pub values: Vec<u8>,
    /// More than one only from the dump of a per-CPU map.
    pub values_per_key: usize,
}

#[derive(Debug, Default)]
pub struct Compiled {
    pub steps: Vec<Step>,
    pub remarks: Remarks,
    bytes: usize,
}

struct Compiler<'c> {
    presets: &'c Presets,
    shapes: &'c [(String, Arc<Shape>)],
    done: Compiled,
}

pub fn compile(presets: &Presets, shapes: &[(String, Arc<Shape>)]) -> Result<Compiled> {
    let mut compiler = Compiler {
        presets,
        shapes,
        done: Compiled::default(),
    };
    for source in &presets.sources {
        source.each_statement(&mut |statement| compiler.add(statement))?;
    }
    Ok(compiler.done)
}

impl<'c> Compiler<'c> {
    fn add(&mut self, statement: Statement) -> Result<()> {
        match statement {
            Statement::Global { .. } => Ok(()),
            Statement::Entry {
                map,
                outer,
                key,
                value,
            } => {
                let Some(shape) = self.shape(map)? else {
                    return Ok(());
                };
                let outer = outer.map(|outer| self.presets.expand(outer));
                let added = self.add_entry(
                    map,
                    shape,
                    outer.as_deref(),
                    &self.presets.expand(key),
                    &self.presets.expand(value),
                );
                added.with_context(|| format!("{map}[{key}]"))
            }
            Statement::Dumped { map, key, values } => {
                let Some(shape) = self.shape(map)? else {
                    return Ok(());
                };
                ensure!(
                    shape.inner.is_none(),
                    "{map} holds maps, and a dump has only their ids: dump each of those"
                );
                ensure!(
                    key.is_some() || shape.max_entries == 1,
                    "an entry of the dump has no key"
                );
                self.count(1, shape, values.len())?;
                let batch = self.batch(map, None, values.len());
                let number = batch.keys.len() / shape.key.bytes.max(1) + 1;
                match key {
                    Some(key) => encode::append_dumped(key, &shape.key, &mut batch.keys)
                        .with_context(|| format!("{map}: the key of entry {number}"))?,
                    None => batch.keys.extend(vec![0; shape.key.bytes]),
                }
                for value in values {
                    encode::append_dumped(value, &shape.value, &mut batch.values)
                        .with_context(|| format!("{map}: the value of entry {number}"))?;
                }
                Ok(())
            }
        }
    }

    /// `None` for a map that may be missing, and is.
    fn shape(&mut self, map: &str) -> Result<Option<&'c Shape>> {
        // The kernel keeps 15 characters of a name, and that is what a dump has.
        const KERNELS_NAME: usize = 15;
        if let Some((_, shape)) = self.shapes.iter().find(|(name, _)| name == map) {
            return Ok(Some(shape));
        }
        if !self.presets.may_lack_names {
            let names: Vec<&str> = self.shapes.iter().map(|(name, _)| name.as_str()).collect();
            let advice = if map.len() == KERNELS_NAME {
                ". A dump cuts a name short: give it as MAP=FILE"
            } else {
                ""
            };
            bail!(
                "the program has no map named {map} {}{advice}",
                hookbench_base::error::it_has(&names)
            );
        }
        self.done.remarks.missing.insert(map.into());
        Ok(None)
    }

    fn add_entry(
        &mut self,
        map: &str,
        shape: &Shape,
        outer: Option<&str>,
        key: &str,
        value: &str,
    ) -> Result<()> {
        match (outer, &shape.inner) {
            (None, None) => self.add_values(map, shape, None, key, value),
            (None, Some(_)) => {
                let keys = self.keys(shape, key)?;
                let inner = self.inner(value)?;
                self.done.steps.push(Step::Inner {
                    map: map.into(),
                    keys,
                    inner,
                });
                Ok(())
            }
            (Some(outer), Some(inner)) => {
                for outer in self.keys(shape, outer)?.chunks(shape.key.bytes.max(1)) {
                    self.add_values(map, inner, Some(outer), key, value)?;
                }
                Ok(())
            }
            (Some(_), None) => bail!("it holds no maps, so it takes one key"),
        }
    }

    fn inner(&self, value: &str) -> Result<Inner> {
        if self.shapes.iter().any(|(name, _)| name == value) {
            return Ok(Inner::Named(value.into()));
        }
        match value.split_once(':') {
            None if value == "new" || value == "{}" => Ok(Inner::New(None)),
            Some(("new", entries)) => Ok(Inner::New(Some(
                entries.trim().parse().context("the new map's size")?,
            ))),
            _ => bail!(
                "it holds maps, so a value is `new`, `new:ENTRIES` or the name of another map"
            ),
        }
    }

    fn add_values(
        &mut self,
        map: &str,
        shape: &Shape,
        outer: Option<&[u8]>,
        key: &str,
        value: &str,
    ) -> Result<()> {
        let (first_key, last_key) = range_ends(key).unwrap_or((key, key));
        for (part, text, of) in [
            ("key", first_key, &shape.key),
            ("key", last_key, &shape.key),
            ("value", value, &shape.value),
        ] {
            if encode::goes_against_order(text, of) {
                let name = format!("the {part} of {map}");
                self.done.remarks.in_host_order.insert(name);
            }
        }
        let keys = self.keys(shape, key)?;
        let value = encode::whole(value, &shape.value).context("the value")?;
        let batch = self.batch(map, outer, 1);
        batch
            .values
            .extend(value.repeat(keys.len().checked_div(shape.key.bytes).unwrap_or(1)));
        batch.keys.extend(keys);
        Ok(())
    }

    fn keys(&mut self, shape: &Shape, key: &str) -> Result<Vec<u8>> {
        let Some((first, last)) = range_ends(key) else {
            self.count(1, shape, 1)?;
            return encode::whole(key, &shape.key).context("the key");
        };
        let range = KeyRange::new(first, last)?;
        self.count(range.count(), shape, 1)?;
        let mut keys = Vec::new();
        range
            .append_keys(shape.key.bytes, &mut keys)
            .context("the key")?;
        Ok(keys)
    }

    fn count(&mut self, entries: usize, shape: &Shape, values_per_key: usize) -> Result<()> {
        let each = shape.key.bytes + shape.value.bytes * values_per_key;
        self.done.bytes = self
            .done
            .bytes
            .saturating_add(entries.saturating_mul(each.max(1)));
        ensure!(
            self.done.bytes <= MOST_BYTES,
            "the entries are over the limit of {} GiB",
            MOST_BYTES >> 30
        );
        Ok(())
    }

    /// The last one, if it is for the same map.
    fn batch(&mut self, map: &str, outer: Option<&[u8]>, values_per_key: usize) -> &mut Batch {
        let steps = &mut self.done.steps;
        let can_go_on = matches!(
            steps.last(),
            Some(Step::Entries(last)) if last.map == map && last.outer.as_deref() == outer && last.values_per_key == values_per_key
        );
        if !can_go_on {
            let outer = outer.map(Vec::from);
            steps.push(Step::Entries(Batch {
                map: map.into(),
                outer,
                keys: Vec::new(),
                values: Vec::new(),
                values_per_key,
            }));
        }
        match steps.last_mut() {
            Some(Step::Entries(batch)) => batch,
            _ => unreachable!("a batch has just been found or added"),
        }
    }
}
