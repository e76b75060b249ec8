//! Shell commands that are printed for someone to paste.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use shell_quote::{Bash, Quote, Sh};

/// Placeholders for private values in a saved command line.
pub const MASKED_ADDRESS: &str = "ADDRESS";
pub const MASKED_NUMBER: &str = "NUMBER";

/// Words quoted for bash, in printable ASCII. A line may be broken between any two.
#[derive(Debug, Clone, PartialEq)]
pub struct ShellCommand {
    words: Vec<String>,
}

impl ShellCommand {
    /// `template` is shell syntax, with spaces only between words. Each `{}` takes one of `texts`, quoted.
    pub fn new(template: &'static str, texts: &[&dyn AsRef<OsStr>]) -> Self {
        Self { words: Vec::new() }.and(template, texts)
    }

    /// Appends words, from a template as in [`Self::new`].
    pub fn and(mut self, template: &'static str, texts: &[&dyn AsRef<OsStr>]) -> Self {
        assert_eq!(template.matches("{}").count(), texts.len());
        let mut texts = texts.iter().map(quoted::<Bash>);
        for word in template.split(' ') {
            let mut pieces = word.split("{}");
            let first = pieces.next().unwrap_or_default().to_string();
            let rest = pieces.zip(&mut texts);
            self.words
                .push(rest.fold(first, |word, (piece, text)| word + &text + piece));
        }
        self
    }

    pub fn with(mut self, arguments: &Arguments) -> Self {
        self.words.extend(arguments.0.iter().map(quoted::<Bash>));
        self
    }

    pub fn from_line(line: &str) -> Self {
        Arguments::of_line(line).command()
    }

    pub fn words(&self) -> &[String] {
        &self.words
    }
}

impl fmt::Display for ShellCommand {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.words.join(" "))
    }
}

/// The unquoted words of a command line, or some of them. Each `take` removes what it returns.
#[derive(Debug, Clone)]
pub struct Arguments(Vec<String>);

impl Arguments {
    /// Parses a result's command line. One with unbalanced quotes becomes a single word.
    pub fn of_line(line: &str) -> Self {
        Self(shell_words::split(line).unwrap_or_else(|_| vec![line.into()]))
    }

    pub fn words(&self) -> &[String] {
        &self.0
    }

    pub fn command(&self) -> ShellCommand {
        ShellCommand { words: Vec::new() }.with(self)
    }

    pub fn take_first(&mut self) -> Self {
        Self(self.0.drain(..self.0.len().min(1)).collect())
    }

    pub fn take_through(&mut self, last: &str) -> Option<Self> {
        let at = self.0.iter().position(|word| word == last)?;
        Some(Self(self.0.drain(..=at).collect()))
    }

    /// These options, with their values.
    pub fn take(&mut self, names: &[&str]) -> Self {
        let mut taken = Vec::new();
        let mut all = std::mem::take(&mut self.0).into_iter();
        while let Some(word) = all.next() {
            let has_value_attached = |name: &&str| {
                let is_short = !name.starts_with("--");
                word.strip_prefix(name)
                    .is_some_and(|rest| is_short || rest.starts_with('='))
            };
            if names.contains(&word.as_str()) {
                taken.extend([word].into_iter().chain(all.next()));
            } else if names.iter().any(has_value_attached) {
                taken.push(word);
            } else {
                self.0.push(word);
            }
        }
        Self(taken)
    }

    /// Of long options that have been taken.
    pub fn values(self) -> Vec<String> {
        let value = |word: String| match word.strip_prefix("--") {
            Some(option) => option.split_once('=').map(|(_, value)| value.into()),
            None => Some(word),
        };
        self.0.into_iter().filter_map(value).collect()
    }
}

/// The command line to save in a result, in the POSIX quoting that [`ShellCommand::from_line`] parses.
pub fn line(words: &[String]) -> String {
    Vec::from_iter(words.iter().map(quoted::<Sh>)).join(" ")
}

/// Prefixes `./` to a path that a command would take for an option.
pub fn operand(path: impl AsRef<Path>) -> PathBuf {
    match path.as_ref() {
        path if path.as_os_str().as_bytes().starts_with(b"-") => Path::new(".").join(path),
        path => path.into(),
    }
}

/// Leaves NAME=VALUE bare. The library would quote it, which only a command's first word needs.
fn quoted<Shell: Quote<Vec<u8>>>(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().as_bytes();
    let mut pieces = word.split(|&byte| byte == b'=');
    if pieces.all(|piece| Shell::quote(piece) == piece) {
        return String::from_utf8_lossy(word).into();
    }
    String::from_utf8_lossy(&Shell::quote(word)).into()
}
