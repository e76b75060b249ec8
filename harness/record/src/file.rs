//! Reads and writes result files.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use flate2::{Compression, write::GzEncoder};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::format1::{self, OldRecord};
use super::validate::validate;
use super::{FORMAT, Record, json};
use hookbench_base::files::{self, Destination, FileKind};

/// The largest result that opens, uncompressed.
const MAX_BYTES: u64 = 1 << 30;
/// A run stops here, which leaves room for its last round and for the rest of the file.
pub const MAX_ROUND_BYTES: u64 = MAX_BYTES / 4 * 3;
/// A plan is refused if it comes to more. Its rounds may turn out a few times as large as expected.
pub const MAX_PLANNED_BYTES: u64 = MAX_BYTES / 4;

pub const RESULT: FileKind = FileKind {
    name: "a hookbench result",
    matches: |path| {
        let head = Text::File(path).read_as::<Head>();
        head.is_ok_and(|parsed| parsed.is_ok_and(|head| head.cases.is_some()))
    },
};

/// What every format has.
#[derive(Deserialize)]
struct Head {
    format: u32,
    cases: Option<IgnoredAny>,
}

/// JSON that can be read more than once.
#[derive(Clone, Copy)]
enum Text<'a> {
    /// It is never in memory as a whole.
    File(&'a Path),
    InMemory(&'a str),
}

pub fn read(path: &Path) -> Result<Record> {
    let record = if path.is_file() {
        Text::File(path).record()?
    } else {
        Text::InMemory(&files::read_text(path, MAX_BYTES)?).record()?
    };
    record.with_context(|| path.display().to_string())
}

pub fn parse(text: &str) -> Result<Record> {
    Text::InMemory(text).record()?
}

/// In these, the outer error is the file's and names it. The inner one is the JSON's.
impl Text<'_> {
    fn read_as<T: DeserializeOwned>(self) -> Result<serde_json::Result<T>> {
        match self {
            Self::InMemory(text) => Ok(json::read(&mut text.as_bytes())),
            Self::File(path) => {
                files::read_text_with(path, MAX_BYTES, |text| match json::read(text) {
                    Err(error) if error.is_io() => Err(error.into()),
                    parsed => Ok(parsed),
                })
            }
        }
    }

    fn record(self) -> Result<Result<Record>> {
        let checked = |record: Result<Record>| {
            let valid = record.and_then(|record| validate(&record).map(|()| record));
            Ok(valid.context("the result is damaged"))
        };
        let as_current = match self.read_as::<Record>()? {
            Ok(record) if record.format == FORMAT => return checked(Ok(record)),
            other => other.err(),
        };
        let as_format_1 = match self.read_as::<OldRecord>()? {
            Ok(old) if old.format == 1 => return checked(format1::migrate(old)),
            other => other.err(),
        };
        let damaged = |error| anyhow!("the result is damaged: {error}");
        Ok(Err(
            match (self.read_as::<Head>()?, as_format_1, as_current) {
                (Ok(Head { format: 1, .. }), Some(error), _) => damaged(error),
                (Ok(Head { format: FORMAT, .. }), _, Some(error)) => damaged(error),
                (Ok(Head { format, .. }), ..) => {
                    anyhow!(
                        "it has format {format}, and this hookbench reads 1 to {FORMAT}: use a newer one"
                    )
                }
                (Err(error), ..) if error.is_eof() && error.column() == 0 && error.line() <= 2 => {
                    anyhow!("the file is empty")
                }
                (Err(error), ..) if error.is_eof() => anyhow!("the result is truncated ({error})"),
                (Err(error), ..) => {
                    anyhow!("it is not a hookbench result, or is damaged ({error})")
                }
            },
        ))
    }
}

/// About as many bytes as it takes in a file.
pub fn size_of(part: &impl Serialize) -> u64 {
    serde_json::to_vec(part).map_or(0, |json| json.len() as u64)
}

pub fn to_json(record: &Record) -> Result<String> {
    json::write(record)
}

/// The inverse of [`to_json`], without a reader's checks.
pub fn from_json(text: &str) -> Result<Record> {
    Ok(json::read(&mut text.as_bytes())?)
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
