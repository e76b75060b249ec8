//! Reads patches in the forms in which people have them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mail_parser::mailbox::mbox::MessageIterator;
use mail_parser::{MessageParser, PartType};

use super::diff::{self, FileDiff};
use crate::files;

const MAX_BYTES: u64 = 64 << 20;

#[derive(Debug, Clone, PartialEq)]
pub struct Patch {
    /// The mail's subject, or the file's name.
    pub name: String,
    pub diffs: Vec<FileDiff>,
}

pub fn read(path: &Path) -> Result<Vec<Patch>> {
    let mut patches = Vec::new();
    for path in members(path)? {
        let found = parse(&files::name_of(&path), &files::read_text(&path, MAX_BYTES)?);
        patches.extend(found.with_context(|| path.display().to_string())?);
    }
    ensure!(!patches.is_empty(), "{} holds no patch", path.display());
    Ok(patches)
}

/// The files that a folder or a quilt series stands for. Any other file stands for itself.
fn members(path: &Path) -> Result<Vec<PathBuf>> {
    if path.join("series").is_file() {
        return members(&path.join("series"));
    }
    if path.is_dir() {
        let mut all: Vec<PathBuf> = path
            .read_dir()?
            .map(|entry| Ok(entry?.path()))
            .collect::<Result<_>>()?;
        all.retain(|file| {
            file.extension().is_some_and(|end| {
                ["patch", "diff", "eml", "mbox", "mbx"]
                    .iter()
                    .any(|known| end == *known)
            })
        });
        all.sort();
        return Ok(all);
    }
    let text = files::read_text(path, MAX_BYTES)?;
    let names = text
        .lines()
        .filter_map(|line| line.split('#').next()?.split_whitespace().next());
    let listed: Vec<PathBuf> = names
        .take(10_000)
        .map(|name| path.with_file_name(name))
        .collect();
    let is_series = !text.contains("\n@@ -")
        && (listed.first().is_some_and(|first| first.is_file()) || path.ends_with("series"));
    Ok(if is_series { listed } else { vec![path.into()] })
}

/// A cover letter gives no patch, and no error.
pub fn parse(name: &str, text: &str) -> Result<Vec<Patch>> {
    let text = if text.contains('\n') {
        text.replace("\r\n", "\n")
    } else {
        text.replace('\r', "\n")
    };
    let text = text.trim_start_matches('\n');
    let head = text.split("\n\n").next().unwrap_or_default();
    let has_header = |name: &str| {
        head.lines()
            .any(|line| line.to_ascii_lowercase().starts_with(name))
    };
    let bodies = if text.trim_start().starts_with('<') {
        vec![(name.to_string(), page_text(text))]
    } else if has_header("subject:") && (has_header("from ") || has_header("content-")) {
        mail_bodies(text)
    } else {
        vec![(name.to_string(), text.to_string())]
    };
    let mut patches = Vec::new();
    for (name, body) in bodies {
        let diffs = diff::extract(&body).with_context(|| name.clone())?;
        if !diffs.is_empty() {
            patches.push(Patch { name, diffs });
        }
    }
    Ok(patches)
}

/// Subjects and decoded bodies in the order of their series, without the replies.
fn mail_bodies(text: &str) -> Vec<(String, String)> {
    let messages: Vec<Vec<u8>> = if text.starts_with("From ") {
        MessageIterator::new(text.as_bytes())
            .flatten()
            .map(|message| message.unwrap_contents())
            .collect()
    } else {
        vec![text.into()]
    };
    let mut bodies: Vec<(String, String)> = Vec::new();
    for raw in &messages {
        let Some(message) = MessageParser::default().parse(raw) else {
            continue;
        };
        let parts = message.parts.iter().filter_map(|part| match &part.body {
            PartType::Text(text) => Some(text.to_string()),
            PartType::Binary(bytes) | PartType::InlineBinary(bytes) => {
                Some(String::from_utf8_lossy(bytes).into())
            }
            _ => None,
        });
        let mail = (
            message.subject().unwrap_or("a mail").to_string(),
            parts.collect::<Vec<_>>().join("\n"),
        );
        let is_reply = messages.len() > 1 && mail.0.to_ascii_lowercase().starts_with("re:");
        // An archive's mbox can hold one mail once for each list that it went to.
        if !is_reply && !bodies.contains(&mail) {
            bodies.push(mail);
        }
    }
    let position = |subject: &str| {
        let mut words = subject
            .split(']')
            .flat_map(|tag| tag.rsplit([' ', '[']).next());
        words.find_map(|word| word.split_once('/')?.0.parse::<u32>().ok())
    };
    // Several series in one file keep their order.
    let positions: std::collections::BTreeSet<_> = bodies
        .iter()
        .flat_map(|(subject, _)| position(subject))
        .collect();
    if positions.len() == bodies.len() {
        bodies.sort_by_key(|(subject, _)| position(subject));
    }
    bodies
}

/// Archives show a mail in `<pre>`, so its text is what remains without the tags.
fn page_text(html: &str) -> String {
    let mut text = String::new();
    for (index, piece) in html.split('<').enumerate() {
        let (tag, after) = match piece.split_once('>') {
            Some(parts) if index > 0 => parts,
            _ => ("", piece),
        };
        let name = tag
            .split([' ', '/', '\n'])
            .find(|word| !word.is_empty())
            .unwrap_or_default()
            .to_ascii_lowercase();
        if ["br", "pre", "div"].contains(&&*name)
            && !after.starts_with('\n')
            && (name == "br" || !text.ends_with('\n'))
        {
            text.push('\n');
        }
        text += after;
    }
    html_escape::decode_html_entities(&text).replace('\u{a0}', " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn diff(value: u32) -> String {
        format!(
            "--- a/net/x.c\n+++ b/net/x.c\n@@ -1,3 +1,3 @@\n if (a < b && c)\n \n-\tx = 0;\n+\tx = {value};\n"
        )
    }

    fn mail(subject: &str, headers: &str, body: &str) -> String {
        format!(
            "From 0 Mon Sep 17 00:00:00 2001\nFrom: a@example.org\nSubject: {subject}\n{headers}\n{body}\n"
        )
    }

    fn diffs(text: &str) -> Vec<String> {
        parse("file", text)
            .unwrap()
            .into_iter()
            .flat_map(|patch| patch.diffs)
            .map(|diff| diff.text)
            .collect()
    }

    #[test]
    fn every_form_gives_the_same_diff() {
        let signed = format!("Why.\n---\n net/x.c | 2 +-\n\n{}-- \n2.40\n", diff(1));
        let escaped = html_escape::encode_text(&signed)
            .replace("+\tx = 1;\n", "<span\nclass=add>+\tx = 1;\n</span>");
        let forms = [
            diff(1),
            diff(1).replace('\n', "\r\n"),
            diff(1).replace("\n \n", "\n\n"),
            mail("[PATCH] x", "", &signed),
            mail(
                "[PATCH] x",
                "Content-Transfer-Encoding: quoted-printable\n",
                &signed.replace('=', "=3D").replace("&& c", "&&=\n c"),
            ),
            format!(
                "<!DOCTYPE html><html><body><a href=x>next</a><pre>Subject: x\n\n{escaped}</pre></body></html>"
            ),
            format!("Thread [Next] [Prev]\n\nSubject: [PATCH] x\n\n{signed}\nnext prev parent\n"),
        ];
        for form in forms {
            assert_eq!(diffs(&form), [diff(1)], "{form}");
        }
    }

    #[test]
    fn a_thread_is_put_in_order_without_its_cover_and_replies() {
        let thread = [
            mail("[PATCH v2 net-next 2/2] b", "", &diff(2)),
            mail("[PATCH v2 net-next 0/2] cover", "", "Numbers."),
            mail("Re: [PATCH v2 net-next 1/2] a", "", &diff(9)),
            mail("[PATCH v2 net-next 1/2] a", "", &diff(1)),
        ];
        assert_eq!(diffs(&thread.concat()), [diff(1), diff(2)]);
    }

    #[test]
    fn damage_and_escapes_are_named() {
        let error = |text: &str| format!("{:#}", parse("file", text).unwrap_err());
        assert!(
            error(&diff(1).replace("&& c", "&&\nc"))
                .contains("hunk `@@ -1,3 +1,3 @@` of b/net/x.c")
        );
        assert!(
            error(&diff(1).replace("b/net", "b/../../etc")).contains("outside the source tree")
        );
    }
}
