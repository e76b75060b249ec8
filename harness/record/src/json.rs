//! JSON as a result file has it.

use std::io::{BufReader, Read, Write};

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Everything is read through this one type of reader, so that each parser is compiled once.
pub fn read<T: DeserializeOwned>(text: &mut dyn Read) -> serde_json::Result<T> {
    serde_json::from_reader(BufReader::new(text))
}

/// Reads one type as another that has the same JSON.
pub fn convert<T: DeserializeOwned>(from: &impl Serialize) -> Result<T> {
    Ok(read(&mut &*serde_json::to_vec(from)?)?)
}

/// One round a line, so that the file survives editors and diffs well.
pub fn write(value: &impl Serialize) -> Result<String> {
    let mut bytes = Vec::new();
    let mut serializer = serde_json::Serializer::with_formatter(&mut bytes, Shallow::default());
    value.serialize(&mut serializer)?;
    Ok(String::from_utf8(bytes)? + "\n")
}

/// Breaks lines down to the level of a round, and not inside one.
#[derive(Default)]
struct Shallow {
    depth: usize,
}

impl Shallow {
    const ROUND_DEPTH: usize = 6;

    fn open<W: Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> std::io::Result<()> {
        self.depth += 1;
        out.write_all(bracket)
    }

    fn close<W: Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> std::io::Result<()> {
        self.depth -= 1;
        out.write_all(bracket)
    }

    fn item<W: Write + ?Sized>(&self, out: &mut W, first: bool) -> std::io::Result<()> {
        out.write_all(if first { b"" } else { b"," })?;
        if self.depth <= Self::ROUND_DEPTH {
            write!(out, "\n{:1$}", "", self.depth)
        } else {
            Ok(())
        }
    }
}

impl serde_json::ser::Formatter for Shallow {
    fn begin_array<W: Write + ?Sized>(&mut self, out: &mut W) -> std::io::Result<()> {
        self.open(out, b"[")
    }
    fn end_array<W: Write + ?Sized>(&mut self, out: &mut W) -> std::io::Result<()> {
        self.close(out, b"]")
    }
    fn begin_array_value<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> std::io::Result<()> {
        self.item(out, first)
    }
    fn begin_object<W: Write + ?Sized>(&mut self, out: &mut W) -> std::io::Result<()> {
        self.open(out, b"{")
    }
    fn end_object<W: Write + ?Sized>(&mut self, out: &mut W) -> std::io::Result<()> {
        self.close(out, b"}")
    }
    fn begin_object_key<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> std::io::Result<()> {
        self.item(out, first)
    }
}
