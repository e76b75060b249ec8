//! Reads patches in the forms in which people have them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use encoding_rs::mem::decode_latin1;
use itertools::Itertools;

use super::diff;
use super::mbox::{self, Mail};
use super::series::{self, Patch};
use super::subject;
use hookbench_base::{files, terminal};

const MAX_BYTES: u64 = 64 << 20;

/// The patches to apply, in order.
pub fn read(path: &Path) -> Result<Vec<Patch>> {
    // A quilt series lists what its author chose, so each of its files stands by itself.
    let is_one_collection = path.is_dir() && !path.join("series").is_file();
    let mut patches = Vec::new();
    for member in members(path)? {
        let found = parse(
            &files::name_of(&member),
            &files::read_eight_bit(&member, MAX_BYTES)?,
        );
        let found = found.with_context(|| member.display().to_string())?;
        if is_one_collection {
            patches.extend(found);
        } else {
            patches.extend(newest(&member, found)?);
        }
    }
    if is_one_collection {
        patches = newest(path, patches)?;
    }
    ensure!(!patches.is_empty(), "{} holds no patch", path.display());
    Ok(patches)
}

fn newest(path: &Path, mails: Vec<Patch>) -> Result<Vec<Patch>> {
    let selected = series::select(mails).with_context(|| path.display().to_string())?;
    for (older, newer) in selected.superseded {
        terminal::note(format_args!("left out {older}, which {newer} replaces"));
    }
    Ok(selected.patches)
}

/// The files that a folder or a quilt series stands for. Any other file stands for itself.
pub fn members(path: &Path) -> Result<Vec<PathBuf>> {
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

/// A cover letter is a patch without diffs.
pub fn parse(file_name: &str, bytes: &[u8]) -> Result<Vec<Patch>> {
    let text = decode_latin1(bytes);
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
    let is_page = text.trim_start().starts_with('<');
    let is_mail =
        !is_page && has_header("subject:") && (has_header("from ") || has_header("content-"));
    let plain = |body| Mail {
        subject: file_name.into(),
        body,
        ..Mail::default()
    };
    let mails = if is_page {
        let page = page_text(&String::from_utf8_lossy(&mbox::bytes_of(text)));
        vec![plain(decode_latin1(page.as_bytes()).into())]
    } else if is_mail {
        mbox::mails(file_name, text)
    } else {
        vec![plain(text.into())]
    };
    let mut patches = Vec::new();
    for Mail {
        subject: name,
        body,
        origin,
    } in mails
    {
        let subject = if is_mail {
            subject::tidied(&name)
        } else {
            let all = subject::above_diffs(&body);
            series::require_one_revision(&all)?;
            let tidied = all.iter().filter_map(|subject| subject::tidied(subject));
            Some(tidied.format("; ").to_string()).filter(|all| !all.is_empty())
        };
        patches.push(Patch {
            diffs: diff::extract(&body).with_context(|| name.clone())?,
            name,
            subject: subject.unwrap_or_else(|| file_name.into()),
            origin,
        });
    }
    Ok(patches)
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
        series::select(parse("file", text.as_bytes()).unwrap())
            .unwrap()
            .patches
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
    fn only_the_newest_revision_is_applied() {
        let plain = |subject: &str, value| mail(subject, "", &diff(value));
        let threaded = |subject: &str, id: &str, value| {
            mail(
                subject,
                &format!("Message-ID: <{id}@x>\nIn-Reply-To: <top@x>\n"),
                &diff(value),
            )
        };
        let by_another = plain("[PATCH] c", 3).replace("a@example", "b@example");
        for (mails, expected) in [
            (
                vec![plain("[PATCH v10] a", 2), plain("[PATCH v9] a", 1)],
                &[2][..],
            ),
            (vec![plain("[RFC PATCH] a", 1), plain("[PATCH] a", 2)], &[2]),
            (
                vec![plain("[PATCH] a", 1), plain("[PATCH RESEND] a", 2)],
                &[2],
            ),
            (
                vec![plain("[PATCH] a", 1), plain("[PATCHv2,net] a", 2)],
                &[2],
            ),
            (
                vec![
                    threaded("[PATCH] a", "1", 1),
                    threaded("[PATCH V2] renamed", "2", 2),
                ],
                &[2],
            ),
            (
                vec![plain("[PATCH] a", 1), by_another, plain("[PATCH v2] a", 2)],
                &[3, 2],
            ),
            (vec![plain("[PATCH] a", 1), plain("[PATCH] b", 2)], &[1, 2]),
            (
                vec![
                    plain("[PATCH 1/3] a", 7),
                    plain("[PATCH 3/3] dropped", 8),
                    plain("[PATCH v2 2/2] b", 2),
                    plain("[PATCH v2 1/2] a", 1),
                ],
                &[1, 2],
            ),
        ] {
            let expected = Vec::from_iter(expected.iter().map(|&value| diff(value)));
            assert_eq!(diffs(&mails.concat()), expected, "{mails:?}");
        }
    }

    #[test]
    fn revisions_that_leave_a_doubt_are_refused() {
        for (subjects, cause) in [
            (
                &["[PATCH 1/2] a", "[PATCH 2/2] b", "[PATCH v2 2/2] b"][..],
                "lacks part 1",
            ),
            (
                &["[PATCH 1/2] a", "[PATCH 2/2] b", "[PATCH v2] b"],
                "all of its series",
            ),
            (&["[PATCH] a", "[PATCH v2] renamed"], "can't tell whether"),
            (&["[RFC v3] a", "[PATCH] a"], "can't tell whether"),
        ] {
            let mails =
                String::from_iter(subjects.iter().map(|subject| mail(subject, "", &diff(1))));
            let error = series::select(parse("file", mails.as_bytes()).unwrap()).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }

    #[test]
    fn so_is_a_page_with_two_revisions_which_has_no_mails_to_choose_from() {
        let page = format!(
            "Thread\n\nSubject: [PATCH] a\n\n{}Subject: [PATCH v2] a\n\n{}",
            diff(1),
            diff(2)
        );
        let error = parse("file", page.as_bytes()).unwrap_err();
        assert!(error.to_string().contains("several revisions"), "{error}");
    }

    #[test]
    fn a_patch_is_called_by_its_decoded_subject_or_its_file() {
        let subject_of = |text: String| parse("x.diff", text.as_bytes()).unwrap().remove(0).subject;
        let diff = diff(1);
        for (header, expected) in [
            ("[PATCH v2 1/3] [net] net: a [b]", "net: a [b]"),
            ("[PATCH] net: one\n two\tthree", "net: one two three"),
            ("[PATCH] größe", "größe"),
            (
                "[PATCH] =?UTF-8?q?gr=C3=B6?=\n =?UTF-8?q?=C3=9Fe?=",
                "größe",
            ),
            ("=?ISO-8859-1?Q?=5BPATCH=5D_gr=F6=DFe?=", "größe"),
            ("[PATCH] =?GB2312?B?1tDOxA==?=", "中文"),
            ("=?UTF-8?q?a=1B=0Ab?=", "a b"),
            ("[PATCH]", "x.diff"),
            ("", "x.diff"),
        ] {
            for form in [
                mail(header, "", &diff),
                format!("From: someone\nSubject: {header}\n\nWhy.\n---\n{diff}"),
                format!(
                    "<pre>Subject: <b>{header}</b>\n\n{}</pre>",
                    html_escape::encode_text(&diff)
                ),
            ] {
                assert_eq!(subject_of(form.clone()), expected, "{form}");
            }
        }
        let two = format!("Subject: a\n\n{diff}Subject: b\n\n{diff}Subject: Re: b\n");
        assert_eq!(subject_of(two), "a; b");
        assert_eq!(subject_of(diff), "x.diff");
    }

    #[test]
    fn damage_and_escapes_are_named() {
        let error = |text: &str| format!("{:#}", parse("file", text.as_bytes()).unwrap_err());
        assert!(
            error(&diff(1).replace("&& c", "&&\nc"))
                .contains("hunk `@@ -1,3 +1,3 @@` of b/net/x.c")
        );
        assert!(
            error(&diff(1).replace("b/net", "b/../../etc")).contains("outside the source tree")
        );
    }
}
