//! Reads nested values: our own `{name=value}` and `[a, b]`, and what bpftool prints.
//!
//! No JSON library can read the latter. Without `-j` it leaves hex numbers unquoted, it names
//! every anonymous member `""`, and a dump is too large to hold as a tree.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};

const MAX_DEPTH: usize = 64;

#[derive(Debug, Clone, PartialEq)]
pub enum Literal<'t> {
    /// A number, an address, a name or the like.
    Word(&'t str),
    Quoted(Cow<'t, str>),
    List(Vec<Literal<'t>>),
    Fields(Vec<(Cow<'t, str>, Literal<'t>)>),
}

impl<'t> Literal<'t> {
    /// The whole of `text` is one value.
    pub fn parse(text: &'t str) -> Result<Self> {
        let mut parser = Parser::new(text);
        let node = parser.value()?;
        match parser.peek() {
            Some(_) => bail!("something follows the value: {}", parser.location()),
            None => Ok(node),
        }
    }

    pub fn field(&self, wanted: &str) -> Option<&Self> {
        let Self::Fields(fields) = self else {
            return None;
        };
        let (_, value) = fields.iter().find(|(name, _)| name == wanted)?;
        Some(value)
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

    fn location(&self) -> String {
        match self.rest.lines().next() {
            Some(line) => format!("at `{line:.24}`"),
            None => "it ends too soon".into(),
        }
    }

    fn eat(&mut self, wanted: u8) -> bool {
        let is_next = self.peek() == Some(wanted);
        if is_next {
            self.rest = &self.rest[1..];
        }
        is_next
    }

    pub fn value(&mut self) -> Result<Literal<'t>> {
        match self.peek() {
            Some(b'"') => self.quoted().map(Literal::Quoted),
            Some(b'[') => {
                let mut items = Vec::new();
                self.each_item(|parser| parser.value().map(|item| items.push(item)))?;
                Ok(Literal::List(items))
            }
            Some(b'{') => {
                let mut fields = Vec::new();
                self.each_field(|name, parser| {
                    parser.value().map(|value| fields.push((name, value)))
                })?;
                Ok(Literal::Fields(fields))
            }
            _ => self.word(b",]}[{=\"\n").map(Literal::Word),
        }
    }

    /// Skips one value, without holding a list in memory.
    pub fn skip(&mut self) -> Result<()> {
        match self.peek() {
            Some(b'[') => self.each_item(Self::skip),
            _ => self.value().map(drop),
        }
    }

    /// Calls `read` to consume each item of the next list.
    pub fn each_item(&mut self, read: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.between(b'[', b']', read)
    }

    /// Calls `read` with each field's name, to consume its value.
    pub fn each_field(
        &mut self,
        mut read: impl FnMut(Cow<'t, str>, &mut Self) -> Result<()>,
    ) -> Result<()> {
        self.between(b'{', b'}', |parser| {
            let name = match parser.peek() {
                Some(b'"') => parser.quoted()?,
                _ => parser.word(b"=:,}{\"")?.into(),
            };
            if !parser.eat(b'=') && !parser.eat(b':') {
                bail!("expected {name}=VALUE: {}", parser.location());
            }
            read(name, parser)
        })
    }

    fn between(
        &mut self,
        open: u8,
        close: u8,
        mut read: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if !self.eat(open) {
            bail!("expected `{}`: {}", char::from(open), self.location());
        }
        self.depth += 1;
        ensure!(self.depth <= MAX_DEPTH, "it nests over {MAX_DEPTH} deep");
        while !self.eat(close) {
            read(self)?;
            if !self.eat(b',') && self.peek() != Some(close) {
                bail!(
                    "expected `,` or `{}`: {}",
                    char::from(close),
                    self.location()
                );
            }
        }
        self.depth -= 1;
        Ok(())
    }

    fn word(&mut self, delimiters: &[u8]) -> Result<&'t str> {
        let end = self
            .rest
            .bytes()
            .position(|byte| delimiters.contains(&byte));
        let (word, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        let word = word.trim();
        ensure!(
            !word.is_empty(),
            "something is missing: {}",
            self.location()
        );
        self.rest = rest;
        Ok(word)
    }

    fn quoted(&mut self) -> Result<Cow<'t, str>> {
        let length = quoted_length(self.rest).context("a string has no end")?;
        let (text, rest) = self.rest.split_at(length);
        self.rest = rest;
        if text.contains('\\') {
            return serde_json::from_str(text).with_context(|| format!("in {text:.24}"));
        }
        Ok(text[1..length - 1].into())
    }
}

/// The length of the string at the start of `text`, including both quotes.
fn quoted_length(text: &str) -> Option<usize> {
    let mut at = 1;
    loop {
        at += match text.as_bytes().get(at)? {
            b'"' => return Some(at + 1),
            b'\\' => 2,
            _ => 1,
        };
    }
}

/// The offset of the first `wanted` byte that is outside all strings and brackets.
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

/// Splits `[inside]rest`.
pub fn bracketed(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_start().strip_prefix('[')?;
    let end = find_outside(text, b"]")?;
    Some((text[..end].trim(), &text[end + 1..]))
}
