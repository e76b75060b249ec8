//! Commands that are printed for someone to paste.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use shell_quote::{Bash, Quote, Sh};

/// What stands in a saved command for something that is private.
pub const MASKED_ADDRESS: &str = "ADDRESS";
pub const MASKED_NUMBER: &str = "NUMBER";

/// Its words are quoted already, and are printable ASCII. A line may be broken between any two.
#[derive(Debug, Clone, PartialEq)]
pub struct Command {
    words: Vec<String>,
}

impl Command {
    /// The template is shell syntax, with a space only between words. Each `{}` in it takes a text, quoted.
    pub fn new(template: &'static str, texts: &[&dyn AsRef<OsStr>]) -> Self {
        Self { words: Vec::new() }.and(template, texts)
    }

    /// Goes on in the same way.
    pub fn and(mut self, template: &'static str, texts: &[&dyn AsRef<OsStr>]) -> Self {
        assert_eq!(template.matches("{}").count(), texts.len());
        let mut texts = texts.iter().map(|text| quoted::<Bash>(text.as_ref()));
        for word in template.split(' ') {
            let mut pieces = word.split("{}");
            let first = pieces.next().unwrap_or_default().to_string();
            let rest = pieces.zip(&mut texts);
            self.words
                .push(rest.fold(first, |word, (piece, text)| word + &text + piece));
        }
        self
    }

    /// From a line that a result holds. One that is no list of words becomes a single word.
    pub fn from_line(line: &str) -> Self {
        let words = shell_words::split(line).unwrap_or_else(|_| vec![line.into()]);
        Self {
            words: words
                .iter()
                .map(|word| quoted::<Bash>(word.as_ref()))
                .collect(),
        }
    }

    /// Without these options, each of which takes a value.
    pub fn without_option(self, names: &[&str]) -> Self {
        let mut words = Vec::new();
        let mut all = self.words.into_iter();
        while let Some(word) = all.next() {
            let text = word.trim_start_matches("$'");
            let holds_its_value = |name: &&str| {
                let is_short = !name.starts_with("--");
                text.strip_prefix(name)
                    .is_some_and(|rest| is_short || rest.starts_with('='))
            };
            if names.contains(&text) {
                all.next();
            } else if !names.iter().any(holds_its_value) {
                words.push(word);
            }
        }
        Self { words }
    }

    pub fn words(&self) -> &[String] {
        &self.words
    }
}

impl fmt::Display for Command {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.words.join(" "))
    }
}

/// For a result to hold, in the plain POSIX quoting that [`Command::from_line`] reads.
pub fn line(words: &[String]) -> String {
    let words: Vec<String> = words
        .iter()
        .map(|word| quoted::<Sh>(word.as_ref()))
        .collect();
    words.join(" ")
}

/// A path that no command would take for an option.
pub fn operand(path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    if path.as_os_str().as_bytes().starts_with(b"-") {
        Path::new(".").join(path)
    } else {
        path.into()
    }
}

/// The library would quote every NAME=VALUE too, which only a command's first word needs.
fn quoted<Shell: Quote<Vec<u8>>>(word: &OsStr) -> String {
    let word = word.as_bytes();
    let mut pieces = word.split(|&byte| byte == b'=');
    let bytes = if pieces.all(|piece| Shell::quote(piece) == piece) {
        word.into()
    } else {
        Shell::quote(word)
    };
    String::from_utf8_lossy(&bytes).into()
}
