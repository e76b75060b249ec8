//! Lifts the unified diffs out of whatever text surrounds them.

use std::path::{Component, Path};

use anyhow::{Result, bail, ensure};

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
#[derive(Debug, Clone, Default, PartialEq)]
pub struct FileDiff {
    /// As the headers give them, with any `a/` or `b/` still on.
    pub paths: Vec<String>,
    /// A character for each byte, as source files come in any encoding.
    pub text: String,
}

pub fn extract(text: &str) -> Result<Vec<FileDiff>> {
    let lines: Vec<&str> = text
        .lines()
        .map(|line| line.trim_end_matches('\r'))
        .collect();
    let mut diffs = Vec::new();
    let mut at = 0;
    while at < lines.len() {
        let start = at;
        let starts =
            |at: usize, prefix: &str| lines.get(at).is_some_and(|line| line.starts_with(prefix));
        let mut paths: Vec<&str> = Vec::new();
        if let Some(names) = lines[at].strip_prefix("diff --git ") {
            paths.extend(names.split_ascii_whitespace());
            at += 1;
            while GIT_HEADERS.iter().any(|header| starts(at, header)) {
                at += 1;
            }
            ensure!(
                !starts(at, "GIT binary patch") && !starts(at, "Binary files"),
                "{names} has a binary patch, which isn't supported"
            );
        }
        if starts(at, "--- ") && starts(at + 1, "+++ ") {
            paths = lines[at..at + 2]
                .iter()
                .flat_map(|line| path_in(&line[4..]))
                .collect();
            at += 2;
            ensure!(
                starts(at, "@@ -"),
                "the diff of {} has no hunk",
                paths.join(" and ")
            );
            while starts(at, "@@ -") {
                at += hunk_length(&lines[at..], &paths)?;
            }
        }
        paths.retain(|path| *path != "/dev/null");
        for path in &paths {
            ensure!(
                path.is_ascii() && !path.starts_with('"'),
                "a diff names {path}, and only ASCII file names are supported"
            );
            let is_inside = Path::new(path)
                .components()
                .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
            ensure!(
                is_inside,
                "a diff names {path}, which is outside the source tree"
            );
        }
        if !paths.is_empty() && at > start + 1 {
            // Mailers strip the space that starts an empty line of context.
            let text = lines[start..at]
                .iter()
                .flat_map(|line| [if line.is_empty() { " " } else { line }, "\n"])
                .collect();
            diffs.push(FileDiff {
                paths: paths.into_iter().map(String::from).collect(),
                text,
            });
        }
        at = at.max(start + 1);
    }
    Ok(diffs)
}

/// A tab ends a name that has spaces. Without one, a space begins the time stamp.
fn path_in(header: &str) -> Option<&str> {
    match header.split_once('\t') {
        Some((path, _)) => Some(path.trim()),
        None => header.split_ascii_whitespace().next(),
    }
}

/// How many of `lines` the hunk at their start takes. Its header gives the counts.
fn hunk_length(lines: &[&str], paths: &[&str]) -> Result<usize> {
    let count = |range: &str| {
        range
            .split_once(',')
            .map_or(Some(1), |(_, count)| count.parse::<usize>().ok())
    };
    let mut counts = lines[0].split(' ').skip(1).map(count);
    let mut left = counts.next().flatten().zip(counts.next().flatten());
    let mut length = 1;
    while let Some((old, new)) = left {
        let (from_old, from_new) = match lines.get(length).map(|line| line.bytes().next()) {
            Some(Some(b'\\')) => (0, 0),
            _ if old == 0 && new == 0 => return Ok(length),
            Some(Some(b' ') | None) => (1, 1),
            Some(Some(b'-')) => (1, 0),
            Some(Some(b'+')) => (0, 1),
            _ => break,
        };
        left = old.checked_sub(from_old).zip(new.checked_sub(from_new));
        length += 1;
    }
    bail!(
        "hunk `{}` of {} is cut short, or a mailer has wrapped its lines",
        lines[0],
        paths.last().unwrap_or(&"")
    )
}
