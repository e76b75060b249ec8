//! Parses the text that gives maps their entries: an option, a file of lines, or bpftool's dump.

use std::borrow::Cow;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::syntax::{self, Literal, Parser};
use hookbench_rewrite::scalar;

/// Entries are kept as text until the maps' types are known.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MapSource {
    /// The file's name, for errors.
    pub origin: Option<String>,
    /// The map for entries that don't name one.
    pub map: Option<String>,
    /// Making an `Arc<str>` would copy a large file.
    pub text: Arc<String>,
}

pub enum Statement<'s> {
    /// A path such as `config.port`, and its value.
    Global(&'s str, &'s str),
    Entry(TextEntry<'s>),
    Dumped(DumpEntry<'s>),
}

pub struct TextEntry<'s> {
    pub map: &'s str,
    /// If the entry is for an inner map: its key in `map`.
    pub outer: Option<&'s str>,
    pub key: &'s str,
    pub value: &'s str,
}

pub struct DumpEntry<'s> {
    pub map: &'s str,
    /// A data section has none.
    pub key: Option<&'s Literal<'s>>,
    /// One, or one for each CPU.
    pub values: Vec<&'s Literal<'s>>,
}

type OnStatement<'v> = &'v mut dyn FnMut(Statement) -> Result<()>;

impl MapSource {
    pub fn each_statement(&self, visit: OnStatement) -> Result<()> {
        let read = if self.is_dump() {
            self.read_dump(visit)
        } else {
            self.read_lines(visit)
        };
        match &self.origin {
            Some(origin) => read.with_context(|| origin.clone()),
            None => read,
        }
    }

    /// A line of `KEY=VALUE` may begin with a bracket too.
    fn is_dump(&self) -> bool {
        let text = self.text.trim_start();
        let first_line = text.lines().next().unwrap_or_default();
        let assigns = first_line.contains('=') && syntax::find_outside(first_line, b"=").is_some();
        text.starts_with(['[', '{']) && !assigns
    }

    /// A statement continues on the next line while a bracket is open.
    fn read_lines(&self, visit: OnStatement) -> Result<()> {
        let mut statement = String::new();
        let mut open_brackets = 0;
        let mut first_line = 0;
        let lines = self.text.split_terminator('\n');
        let lines = lines.flat_map(|line| line.trim_end().split('\r'));
        for (number, line) in (1..).zip(lines) {
            if statement.is_empty() {
                first_line = number;
            }
            statement += without_comment(line, &mut open_brackets).trim();
            if open_brackets > 0 {
                statement.push('\n');
            } else if !statement.is_empty() {
                let visited =
                    parse_statement(&statement, self.map.as_deref()).and_then(&mut *visit);
                match self.origin {
                    Some(_) => visited.with_context(|| format!("line {first_line}"))?,
                    None => visited?,
                }
                statement.clear();
            }
        }
        ensure!(
            statement.is_empty(),
            "a bracket in `{:.40}` is never closed",
            statement.lines().next().unwrap_or_default()
        );
        Ok(())
    }

    fn read_dump(&self, visit: OnStatement) -> Result<()> {
        let mut parser = Parser::new(&self.text);
        while !parser.is_at_end() {
            read_dumped(&mut parser, self.map.as_deref(), visit)?;
        }
        Ok(())
    }
}

/// Also keeps count of the brackets that are open.
fn without_comment<'l>(line: &'l str, open_brackets: &mut usize) -> &'l str {
    let mut is_quoted = false;
    let mut is_escaped = false;
    for (at, byte) in line.bytes().enumerate() {
        match byte {
            b'"' if !is_escaped => is_quoted = !is_quoted,
            _ if is_quoted => {}
            b'#' => return &line[..at],
            b'[' | b'{' => *open_brackets += 1,
            b']' | b'}' => *open_brackets = open_brackets.saturating_sub(1),
            _ => {}
        }
        is_escaped = byte == b'\\' && !is_escaped;
    }
    line
}

/// `NAME=VALUE`, `MAP[KEY]=VALUE`, `MAP[KEY][KEY]=VALUE` or, where the map is known, `KEY=VALUE`.
pub fn parse_statement<'s>(text: &'s str, map: Option<&'s str>) -> Result<Statement<'s>> {
    let Some(equals) = syntax::find_outside(text, b"=") else {
        let form = match map {
            Some(_) => "KEY=VALUE; for a dump of a map without BTF, give bpftool -j",
            None => "NAME=VALUE or MAP[KEY]=VALUE",
        };
        bail!("`{text:.60}` is not {form}");
    };
    let (target, value) = (text[..equals].trim(), text[equals + 1..].trim());
    let (name, indexes) =
        target.split_at(syntax::find_outside(target, b"[").unwrap_or(target.len()));
    // A leading dot is a data section's map, such as `.rodata.config`, and not a member access.
    let is_a_field = name.contains('.') && !name.starts_with('.');
    let first = syntax::bracketed(indexes).filter(|_| !name.is_empty() && !is_a_field);
    let (map, outer, key) = match (first, map) {
        (Some((key, "")), _) => (name.trim(), None, key),
        (Some((outer, rest)), _) => match syntax::bracketed(rest) {
            Some((key, "")) => (name.trim(), Some(outer), key),
            _ => return Ok(Statement::Global(target, value)),
        },
        (None, Some(map)) => (map, None, target),
        (None, None) => return Ok(Statement::Global(target, value)),
    };
    Ok(Statement::Entry(TextEntry {
        map,
        outer,
        key,
        value,
    }))
}

/// Substitutes `@redirect` and `@last_cpu`.
pub fn expand(text: &str, redirect_ifindex: Option<u32>) -> Cow<'_, str> {
    if !text.contains('@') {
        return text.into();
    }
    // To the kernel, ifindex 0 is no device.
    let text = text.replace("@redirect", &redirect_ifindex.unwrap_or(0).to_string());
    let last_cpu = libbpf_rs::num_possible_cpus().map_or(0, |cpus| cpus - 1);
    text.replace("@last_cpu", &last_cpu.to_string()).into()
}

/// Reads one entry, a list of them, or a map with its `elements`, which bpftool prints when several
/// maps match.
fn read_dumped(parser: &mut Parser, map: Option<&str>, visit: OnStatement) -> Result<()> {
    const DAMAGED: &str = "the dump is damaged or cut short";
    if parser.peek() == Some(b'[') {
        // An entry that doesn't fit its map must not be reported as damage to the dump.
        let mut refusal = None;
        let read = parser.each_item(|item| {
            read_dumped(item, map, visit).map_err(|error| {
                refusal = Some(error);
                anyhow::anyhow!(DAMAGED)
            })
        });
        return refusal.map_or(read.context(DAMAGED), Err);
    }

    let mut fields = Vec::new();
    let mut elements = None;
    let read = parser.each_field(|name, parser| {
        if name == "elements" {
            elements = Some(parser.clone());
            return parser.skip();
        }
        parser.value().map(|value| fields.push((name, value)))
    });
    read.context(DAMAGED)?;
    let item = Literal::Fields(fields);
    let quoted = |name| match item.field(name) {
        Some(Literal::Quoted(text)) => Some(text.as_ref()),
        _ => None,
    };
    if let Some(mut elements) = elements {
        return read_dumped(&mut elements, map.or(quoted("name")), visit);
    }
    if let Some(error) = quoted("error") {
        bail!("it holds bpftool's error, and no entries: {error}");
    }

    let map = map.context("this dump doesn't name its map: give it as MAP=FILE")?;
    let values = match (item.field("values"), item.field("value")) {
        (Some(Literal::List(per_cpu)), _) => per_cpu.iter().map(|cpu| cpu.field("value")).collect(),
        // An empty slot of a devmap or the like.
        (_, Some(Literal::Fields(only))) if matches!(&only[..], [(name, Literal::Quoted(_))] if name == "error") =>
        {
            return Ok(());
        }
        (_, value) => value.map(|value| vec![value]),
    };
    let values = values.filter(|values: &Vec<_>| !values.is_empty());
    let values = values.context("an entry of the dump has no value")?;
    let key = item.field("key");
    visit(Statement::Dumped(DumpEntry { map, key, values }))
}

/// The two ends of `FIRST..LAST`, if that is what a key is.
pub fn range_ends(key: &str) -> Option<(&str, &str)> {
    let (first, last) = key.split_once("..")?;
    let is_plain = |end: &str| {
        !end.trim().is_empty() && !end.contains([',', '{', '[', '"']) && !end.starts_with('.')
    };
    (is_plain(first) && is_plain(last)).then(|| (first.trim(), last.trim()))
}

/// A range of numbers or of IPv4 addresses. It includes both ends.
pub struct KeyRange {
    numbers: RangeInclusive<i128>,
    are_addresses: bool,
}

impl KeyRange {
    /// `None` for a key that isn't a range.
    pub fn parse(key: &str) -> Result<Option<Self>> {
        let Some((first, last)) = range_ends(key) else {
            return Ok(None);
        };
        let address = |text: &str| Some(i128::from(text.parse::<Ipv4Addr>().ok()?.to_bits()));
        let numbers = scalar::number(first).zip(scalar::number(last));
        let (first, last) = numbers
            .or(address(first).zip(address(last)))
            .context("the ends of a range are two numbers, or two IPv4 addresses")?;
        ensure!(first <= last, "the range runs backwards");
        Ok(Some(Self {
            numbers: first..=last,
            are_addresses: numbers.is_none(),
        }))
    }

    pub fn count(&self) -> usize {
        let others = self.numbers.end().abs_diff(*self.numbers.start());
        others.saturating_add(1).try_into().unwrap_or(usize::MAX)
    }

    pub fn keys(self, key_bytes: usize) -> Result<Vec<u8>> {
        if self.are_addresses {
            ensure!(
                key_bytes == 4,
                "an address makes 4 bytes where {key_bytes} are needed"
            );
            return Ok(self
                .numbers
                .flat_map(|ip| (ip as u32).to_be_bytes())
                .collect());
        }
        let mut keys = Vec::new();
        for key in self.numbers {
            keys.extend(scalar::integer(key, key_bytes)?);
        }
        Ok(keys)
    }
}
