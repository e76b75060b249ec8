//! Reads and writes result files.

use std::collections::HashMap;
use std::io::{BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flate2::{Compression, write::GzEncoder};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::validate::validate;
use super::{FORMAT, Record};
use hookbench_base::files::{self, Destination, FileKind};

/// What opens, unpacked.
const MAX_BYTES: u64 = 1 << 30;
/// A run stops here, and so leaves room for its last round and for all that is no round.
pub const MOST_BYTES_OF_ROUNDS: u64 = MAX_BYTES / 4 * 3;
/// A plan is refused if it comes to more. Its rounds may turn out a few times as large as expected.
pub const MOST_BYTES_PLANNED: u64 = MAX_BYTES / 4;

pub const RESULT: FileKind = FileKind {
    name: "a hookbench result",
    is_one: |path| {
        let has_fields = |found: HashMap<String, IgnoredAny>| {
            ["format", "cases"]
                .iter()
                .all(|&name| found.contains_key(name))
        };
        read_as(path).is_ok_and(|parsed| parsed.is_ok_and(has_fields))
    },
};

/// What every format has.
#[derive(Deserialize)]
struct Head {
    format: u32,
}

pub fn read(path: &Path) -> Result<Record> {
    // A pipe can't be read again.
    let head = || path.is_file().then(|| read_as(path).ok()).flatten();
    checked(read_as(path)?, head).with_context(|| path.display().to_string())
}

/// The text is never in memory as a whole. The outer error is the file's, and the inner the text's.
fn read_as<T: DeserializeOwned>(path: &Path) -> Result<serde_json::Result<T>> {
    files::read_text_with(path, MAX_BYTES, |text| {
        match serde_json::from_reader(BufReader::new(text)) {
            Err(error) if error.is_io() => Err(error.into()),
            parsed => Ok(parsed),
        }
    })
}

pub fn parse(text: &str) -> Result<Record> {
    checked(serde_json::from_str(text), || {
        Some(serde_json::from_str(text))
    })
}

/// `head` reads the text again, if it can.
fn checked(
    parsed: serde_json::Result<Record>,
    head: impl FnOnce() -> Option<serde_json::Result<Head>>,
) -> Result<Record> {
    let format = match &parsed {
        Ok(record) => record.format,
        Err(error) if error.is_eof() && error.column() == 0 && error.line() <= 2 => {
            bail!("the file is empty")
        }
        Err(error) if error.is_eof() => bail!("the result is truncated ({error})"),
        // A newer format need not fit ours, so look at its version alone.
        Err(error) => match head() {
            Some(head) => {
                head.map_err(|error| anyhow!("it is not a hookbench result ({error})"))?
                    .format
            }
            None => {
                bail!("it is not a hookbench result of format {FORMAT}, or is damaged ({error})")
            }
        },
    };
    ensure!(
        format <= FORMAT,
        "it has format {format}, and this hookbench reads up to {FORMAT}: use a newer one"
    );
    let record = parsed.context("the result is damaged")?;
    validate(&record).context("the result is damaged")?;
    Ok(record)
}

/// About as many bytes as it takes in a file.
pub fn size_of(part: &impl Serialize) -> u64 {
    serde_json::to_vec(part).map_or(0, |json| json.len() as u64)
}

/// One round a line, so that the file survives editors and diffs well.
pub fn to_json(record: &Record) -> Result<String> {
    let mut bytes = Vec::new();
    let mut serializer = serde_json::Serializer::with_formatter(&mut bytes, Shallow::default());
    record.serialize(&mut serializer)?;
    Ok(String::from_utf8(bytes)? + "\n")
}

/// A name that ends in `.gz` gets gzip.
pub fn write(record: &Record, destination: &Destination) -> Result<()> {
    let json = to_json(record)?;
    if destination
        .path
        .extension()
        .is_none_or(|extension| extension != "gz")
    {
        return destination.write(json.as_bytes());
    }
    let mut packed = GzEncoder::new(Vec::new(), Compression::default());
    packed.write_all(json.as_bytes())?;
    destination.write(&packed.finish()?)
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
