//! The text that gives maps their entries: an option, a file of lines, or bpftool's dump.

use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::syntax::{self, Node, Parser};
use hookbench_rewrite::scalar;

/// It stays text until the types of its maps are known.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Source {
    /// The file's name, for errors.
    pub origin: Option<String>,
    /// The map of the entries that name none.
    pub map: Option<String>,
    pub text: Arc<str>,
}

pub enum Statement<'s> {
    Global {
        path: &'s str,
        value: &'s str,
    },
    /// With an `outer` key, it is for the map that `map` holds there.
    Entry {
        map: &'s str,
        outer: Option<&'s str>,
        key: &'s str,
        value: &'s str,
    },
    /// It has one value, or one for each CPU. A section of globals has no key.
    Dumped {
        map: &'s str,
        key: Option<&'s Node<'s>>,
        values: Vec<&'s Node<'s>>,
    },
}

type Visit<'v> = &'v mut dyn FnMut(Statement) -> Result<()>;

impl Source {
    pub fn each_statement(&self, visit: Visit) -> Result<()> {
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
        text.starts_with(['[', '{']) && syntax::find_outside(first_line, b"=").is_none()
    }

    /// A statement goes on over further lines while a bracket is open.
    fn read_lines(&self, visit: Visit) -> Result<()> {
        let mut statement = String::new();
        let mut open_brackets = 0;
        let mut first_line = 0;
        let lines = self
            .text
            .split_terminator('\n')
            .flat_map(|line| line.trim_end().split('\r'));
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

    fn read_dump(&self, visit: Visit) -> Result<()> {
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
        match map {
            Some(_) => bail!(
                "`{text:.60}` is not KEY=VALUE; for a dump of a map without BTF, give bpftool -j"
            ),
            None => bail!("`{text:.60}` is not NAME=VALUE or MAP[KEY]=VALUE"),
        }
    };
    let (target, value) = (text[..equals].trim(), text[equals + 1..].trim());
    let (name, indexes) =
        target.split_at(syntax::find_outside(target, b"[").unwrap_or(target.len()));
    // The map of a section has a name such as `.rodata.config`.
    let is_a_field = name.contains('.') && !name.starts_with('.');
    if !name.is_empty()
        && !is_a_field
        && let Some((first, rest)) = syntax::bracketed(indexes)
    {
        let map = name.trim();
        return match syntax::bracketed(rest) {
            None if rest.is_empty() => Ok(Statement::Entry {
                map,
                outer: None,
                key: first,
                value,
            }),
            Some((key, "")) => Ok(Statement::Entry {
                map,
                outer: Some(first),
                key,
                value,
            }),
            _ => Ok(Statement::Global {
                path: target,
                value,
            }),
        };
    }
    Ok(match map {
        Some(map) => Statement::Entry {
            map,
            outer: None,
            key: target,
            value,
        },
        None => Statement::Global {
            path: target,
            value,
        },
    })
}

/// One entry, a list of them, or a map with its `elements`, as bpftool has it where several match.
fn read_dumped(parser: &mut Parser, map: Option<&str>, visit: Visit) -> Result<()> {
    const DAMAGED: &str = "the dump is damaged or cut short";
    if parser.peek() == Some(b'[') {
        // An entry that doesn't suit its map is no damage to the dump.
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
    let item = Node::Fields(fields);
    let quoted = |name| match item.field(name) {
        Some(Node::Quoted(text)) => Some(text.as_ref()),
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
        (Some(Node::List(per_cpu)), _) => per_cpu.iter().map(|cpu| cpu.field("value")).collect(),
        // An empty slot of a devmap or the like.
        (_, Some(Node::Fields(only))) if matches!(&only[..], [(name, Node::Quoted(_))] if name == "error") =>
        {
            return Ok(());
        }
        (_, value) => value.map(|value| vec![value]),
    };
    let values: Vec<&Node> = values
        .filter(|values| !values.is_empty())
        .context("an entry of the dump has no value")?;
    visit(Statement::Dumped {
        map,
        key: item.field("key"),
        values,
    })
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
    pub fn new(first: &str, last: &str) -> Result<Self> {
        let address = |text: &str| {
            Some(i128::from(
                text.parse::<std::net::Ipv4Addr>().ok()?.to_bits(),
            ))
        };
        let (ends, are_addresses) = match (
            scalar::number(first).zip(scalar::number(last)),
            address(first).zip(address(last)),
        ) {
            (Some(ends), _) => (ends, false),
            (_, Some(ends)) => (ends, true),
            _ => bail!("the ends of a range are two numbers, or two IPv4 addresses"),
        };
        ensure!(ends.0 <= ends.1, "the range runs backwards");
        Ok(Self {
            numbers: ends.0..=ends.1,
            are_addresses,
        })
    }

    pub fn count(&self) -> usize {
        let others = self.numbers.end().abs_diff(*self.numbers.start());
        usize::try_from(others)
            .unwrap_or(usize::MAX)
            .saturating_add(1)
    }

    pub fn append_keys(self, key_bytes: usize, out: &mut Vec<u8>) -> Result<()> {
        ensure!(
            !self.are_addresses || key_bytes == 4,
            "an address makes 4 bytes where {key_bytes} are needed"
        );
        for number in self.numbers {
            if self.are_addresses {
                out.extend((number as u32).to_be_bytes());
            } else {
                out.extend(scalar::integer(number, key_bytes)?);
            }
        }
        Ok(())
    }
}
