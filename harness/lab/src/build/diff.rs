//! Extracts the unified diffs from whatever text surrounds them.

use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use bstr::{BString, ByteSlice};

/// The extended header lines that may follow `diff --git`.
const GIT_HEADERS: [&str; 9] = [
    "index ",
    "old mode ",
    "new mode ",
    "new file mode ",
    "deleted file mode ",
    "similarity ",
    "dissimilarity ",
    "rename ",
    "copy ",
];

/// The changes to one file.
#[derive(Debug, Clone, PartialEq)]
pub struct FileDiff {
    /// As in the headers, with any `a/` or `b/` prefix.
    pub paths: Vec<String>,
    /// Bytes, because source files come in any encoding.
    pub text: BString,
}

pub fn extract(text: &[u8]) -> Result<Vec<FileDiff>> {
    // Mailers strip the space that starts an empty line of context.
    let lines = text.lines().map(|line| line.trim_end_with(|c| c == '\r'));
    let lines = Vec::from_iter(lines.map(|line| if line.is_empty() { b" " } else { line }));
    let line = |at: usize| lines.get(at).copied().unwrap_or_default().as_bstr();
    let starts = |at: usize, prefix: &str| line(at).starts_with_str(prefix);
    let is_git_header = |at| GIT_HEADERS.iter().any(|header| starts(at, header));
    let mut diffs = Vec::new();
    let mut at = 0;
    while at < lines.len() {
        let start = at;
        let mut paths = Vec::new();
        if let Some(names) = line(at).to_str_lossy().strip_prefix("diff --git ") {
            paths.extend(names.split_ascii_whitespace().map(String::from));
            at += 1;
            while is_git_header(at) {
                at += 1;
            }
            let is_binary = starts(at, "GIT binary patch") || starts(at, "Binary files");
            ensure!(
                !is_binary,
                "{names} has a binary patch, which isn't supported"
            );
        }
        if starts(at, "--- ") && starts(at + 1, "+++ ") {
            paths = vec![path_in(line(at)), path_in(line(at + 1))];
            at += 2;
            ensure!(starts(at, "@@ -"), "the diff of {} has no hunk", paths[1]);
            while starts(at, "@@ -") {
                at += hunk_length(&lines[at..]).with_context(|| {
                    let hunk = format!("hunk `{}` of {}", line(at), paths[1]);
                    format!("{hunk} is cut short or miscounted, or a mailer has wrapped its lines")
                })?;
            }
        }
        if at > start + 1 {
            paths.retain(|path| path != "/dev/null");
            paths.iter().try_for_each(|path| require_in_tree(path))?;
            let text = [lines[start..at].join(&b'\n'), vec![b'\n']].concat().into();
            diffs.push(FileDiff { paths, text });
            continue;
        }
        // Skipping the remains of a damaged diff would apply half a patch. A commit message may
        // quote a bare hunk, though.
        at = start + 1;
        let is_stray_hunk = starts(at, "@@ -") && (starts(start, "+++ ") || !diffs.is_empty());
        ensure!(
            !(is_stray_hunk || is_git_header(start) && is_git_header(at)),
            "`{}` belongs to no diff: the header or hunk above it is damaged",
            line(at)
        );
    }
    Ok(diffs)
}

/// The path in a `---` or `+++` line. A tab ends it, or else the space before a time stamp.
fn path_in(header: &[u8]) -> String {
    let rest = header[4..].to_str_lossy();
    let rest = rest.trim_start();
    let split = rest.split_once('\t').or(rest.split_once(' '));
    split.map_or(rest, |(path, _)| path).trim_end().into()
}

fn require_in_tree(path: &str) -> Result<()> {
    ensure!(
        path.is_ascii() && !path.starts_with('"'),
        "a diff names {path}, and a file name that is quoted or not ASCII is not supported"
    );
    let mut parts = Path::new(path).components();
    ensure!(
        parts.all(|part| matches!(part, Component::Normal(_) | Component::CurDir)),
        "a diff names {path}, which is outside the source tree"
    );
    Ok(())
}

/// The number of lines in the hunk that starts `lines`. `None` if they don't match its header's counts.
fn hunk_length(lines: &[&[u8]]) -> Option<usize> {
    let header = lines[0].to_str_lossy();
    let mut counts = header.split(' ').skip(1).map(|range| {
        let count = range.split_once(',').map_or("1", |(_, count)| count);
        count.parse::<usize>().ok()
    });
    let (mut old, mut new) = (counts.next()??, counts.next()??);
    let mut length = 1;
    loop {
        match lines.get(length).and_then(|line| line.first()) {
            Some(b'\\') => {}
            Some(b'+') => new = new.checked_sub(1)?,
            _ if old == 0 && new == 0 => return Some(length),
            Some(b' ') => (old, new) = (old.checked_sub(1)?, new.checked_sub(1)?),
            Some(b'-') => old = old.checked_sub(1)?,
            _ => return None,
        }
        length += 1;
    }
}
