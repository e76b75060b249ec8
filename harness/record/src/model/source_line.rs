//! A line of a program's source.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SourceLine {
    /// Without its folder.
    pub file: String,
    pub number: u32,
    /// Empty if the compiler couldn't read the file.
    pub text: String,
}

impl SourceLine {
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
