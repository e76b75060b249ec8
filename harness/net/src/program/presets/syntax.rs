//! Reads nested values: our own `{name=value}` and `[a, b]`, and what bpftool prints.
//!
//! No JSON library will do for the latter. Without `-j` it leaves hex numbers unquoted, it names
//! every anonymous member `""`, and a dump is too large to hold as a tree.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};

const DEEPEST: usize = 64;

#[derive(Debug, Clone, PartialEq)]
pub enum Node<'t> {
    /// A number, an address, a name or the like.
    Word(&'t str),
    Quoted(Cow<'t, str>),
    List(Vec<Node<'t>>),
    Fields(Vec<(Cow<'t, str>, Node<'t>)>),
}

impl<'t> Node<'t> {
    /// The whole of `text` is one value.
    pub fn parse(text: &'t str) -> Result<Self> {
        let mut parser = Parser::new(text);
        let node = parser.value()?;
        ensure!(
            parser.is_at_end(),
            "something follows the value: {}",
            parser.place()
        );
        Ok(node)
    }

    pub fn field(&self, wanted: &str) -> Option<&Self> {
        let Self::Fields(fields) = self else {
            return None;
        };
        fields
            .iter()
            .find(|(name, _)| name == wanted)
            .map(|(_, node)| node)
    }
}

#[derive(Clone)]
pub struct Parser<'t> {
    rest: &'t str,
    depth: usize,
}

impl<'t> Parser<'t> {
    pub fn new(text: &'t str) -> Self {
        Self {
            rest: text,
            depth: 0,
        }
    }

    pub fn peek(&mut self) -> Option<u8> {
        self.rest = self.rest.trim_ascii_start();
        self.rest.bytes().next()
    }

    pub fn is_at_end(&mut self) -> bool {
        self.peek().is_none()
    }

    fn place(&self) -> String {
        match self.rest.lines().next() {
            Some(line) => format!("at `{line:.24}`"),
            None => "it ends too soon".into(),
        }
    }

    fn takes(&mut self, wanted: u8) -> bool {
        let is_next = self.peek() == Some(wanted);
        if is_next {
            self.rest = &self.rest[1..];
        }
        is_next
    }

    pub fn value(&mut self) -> Result<Node<'t>> {
        match self.peek() {
            Some(b'"') => self.quoted().map(Node::Quoted),
            Some(b'[') => {
                let mut items = Vec::new();
                self.each_item(|parser| parser.value().map(|item| items.push(item)))?;
                Ok(Node::List(items))
            }
            Some(b'{') => {
                let mut fields = Vec::new();
                self.each_field(|name, parser| {
                    parser.value().map(|value| fields.push((name, value)))
                })?;
                Ok(Node::Fields(fields))
            }
            _ => self
                .word(|byte| b",]}[{=\"\n".contains(&byte))
                .map(Node::Word),
        }
    }

    /// Passes over one value, and keeps none of it.
    pub fn skip(&mut self) -> Result<()> {
        match self.peek() {
            Some(b'[') => self.each_item(Self::skip),
            _ => self.value().map(drop),
        }
    }

    /// `read` takes each item of the list that comes next.
    pub fn each_item(&mut self, read: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.between(b'[', b']', read)
    }

    /// `read` is given each field's name, and takes its value.
    pub fn each_field(
        &mut self,
        mut read: impl FnMut(Cow<'t, str>, &mut Self) -> Result<()>,
    ) -> Result<()> {
        self.between(b'{', b'}', |parser| {
            let name = match parser.peek() {
                Some(b'"') => parser.quoted()?,
                _ => parser.word(|byte| b"=:,}{\"".contains(&byte))?.into(),
            };
            ensure!(
                parser.takes(b'=') || parser.takes(b':'),
                "expected {name}=VALUE: {}",
                parser.place()
            );
            read(name, parser)
        })
    }

    fn between(
        &mut self,
        open: u8,
        close: u8,
        mut read: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        ensure!(
            self.takes(open),
            "expected `{}`: {}",
            char::from(open),
            self.place()
        );
        self.depth += 1;
        ensure!(self.depth <= DEEPEST, "it nests over {DEEPEST} deep");
        while !self.takes(close) {
            read(self)?;
            if !self.takes(b',') && self.peek() != Some(close) {
                bail!("expected `,` or `{}`: {}", char::from(close), self.place());
            }
        }
        self.depth -= 1;
        Ok(())
    }

    fn word(&mut self, is_end: impl Fn(u8) -> bool) -> Result<&'t str> {
        let length = self
            .rest
            .bytes()
            .position(is_end)
            .unwrap_or(self.rest.len());
        let word = self.rest[..length].trim();
        ensure!(!word.is_empty(), "something is missing: {}", self.place());
        self.rest = &self.rest[length..];
        Ok(word)
    }

    fn quoted(&mut self) -> Result<Cow<'t, str>> {
        let length = quoted_length(self.rest).context("a string has no end")?;
        let (text, rest) = self.rest.split_at(length);
        self.rest = rest;
        if text.contains('\\') {
            return Ok(serde_json::from_str::<String>(text)
                .with_context(|| format!("in {text:.24}"))?
                .into());
        }
        Ok(text[1..length - 1].into())
    }
}

/// Of the string at the start of `text`, with both its quotes.
fn quoted_length(text: &str) -> Option<usize> {
    let mut bytes = text.bytes().enumerate().skip(1);
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'"' => return Some(at + 1),
            b'\\' => drop(bytes.next()),
            _ => {}
        }
    }
    None
}

/// Where the first of the `wanted` bytes is that no string or bracket encloses.
pub fn find_outside(text: &str, wanted: &[u8]) -> Option<usize> {
    let mut depth = 0usize;
    let mut at = 0;
    while let Some(byte) = text.as_bytes().get(at) {
        match byte {
            _ if depth == 0 && wanted.contains(byte) => return Some(at),
            b'"' => at += quoted_length(&text[at..])? - 1,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        at += 1;
    }
    None
}

/// `[inside]rest`, as its two parts.
pub fn bracketed(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_start().strip_prefix('[')?;
    let end = find_outside(text, b"]")?;
    Some((text[..end].trim(), &text[end + 1..]))
}
