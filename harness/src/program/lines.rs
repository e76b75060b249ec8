//! Says where in the source an instruction comes from.

use anyhow::anyhow;

use crate::bytecode::{Line, Refusal};
use crate::files;
use crate::sys::btf::Btf;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceLine {
    /// Without its folder.
    pub file: String,
    pub number: u32,
    /// Empty if the compiler couldn't read the file.
    pub text: String,
}

impl SourceLine {
    pub(super) fn new(line: Line, btf: &Btf) -> Option<Self> {
        Some(Self {
            file: files::name_of(btf.string(line.file).as_ref()),
            number: line.number()?,
            text: btf.string(line.text).trim().into(),
        })
    }

    /// As `FILE:LINE`.
    pub fn place(&self) -> String {
        format!("{}:{}", self.file, self.number)
    }
}

impl std::fmt::Display for SourceLine {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.text.as_str() {
            "" => out.write_str(&self.place()),
            text => write!(out, "{}: {text}", self.place()),
        }
    }
}

/// Adds the source line to a refusal, where the object has one.
pub(super) fn explain(refusal: &Refusal, btf: Option<&Btf>) -> anyhow::Error {
    let Refusal { reason, line } = refusal;
    let Some((line, btf)) = line.zip(btf) else {
        return anyhow!("{reason} (the object has no source lines)");
    };
    match SourceLine::new(line, btf) {
        Some(line) => anyhow!("{reason}, at {line}"),
        None => anyhow!("{reason}"),
    }
}
