//! Parses one file of patches: an mbox, a mail, a page saved from a mail archive, or a plain diff.

use anyhow::{Context, Result, ensure};
use bstr::ByteSlice;
use itertools::Itertools;
use mail_parser::decoders::{base64::base64_decode, quoted_printable::quoted_printable_decode};
use mail_parser::mailbox::mbox::MessageIterator;
use mail_parser::{Message, MessageParser, MimeHeaders, PartType};

use super::series::{KernelPatch, REMEDY};
use super::{diff, subject};
use hookbench_base::terminal;

pub fn parse(file_name: &str, bytes: &[u8]) -> Result<Vec<KernelPatch>> {
    let line_end = if bytes.contains(&b'\n') { "\r\n" } else { "\r" };
    let text = bytes.replace(line_end, "\n");
    let text = text.trim_start_with(|c| c == '\n' || c == '\u{feff}');
    let has_header = |name| {
        let mut head = text.lines().take_while(|line| !line.is_empty());
        head.any(|line| line.to_ascii_lowercase().starts_with_str(name))
    };
    if text.trim_ascii_start().starts_with(b"<") {
        parse_text(file_name, strip_html(&text.to_str_lossy()).as_bytes())
    } else if has_header("subject:") && (has_header("from ") || has_header("content-")) {
        parse_mbox(file_name, text)
    } else {
        parse_text(file_name, text)
    }
}

/// Leaves out replies and duplicates. A mail without a subject is named after its file.
fn parse_mbox(file_name: &str, text: &[u8]) -> Result<Vec<KernelPatch>> {
    let mbox = to_mboxrd(text);
    let raw: Vec<_> = MessageIterator::new(&mbox[..]).try_collect()?;
    let parser = MessageParser::default();
    let mails = Vec::from_iter(raw.iter().filter_map(|raw| parser.parse(raw.contents())));
    let mut patches: Vec<KernelPatch> = Vec::new();
    for mail in &mails {
        let name = mail.subject().unwrap_or(file_name).to_string();
        if mails.len() > 1 && name.to_ascii_lowercase().starts_with("re:") {
            continue;
        }
        let mut diffs = Vec::new();
        // A diff in a cover letter, such as an interdiff, is only for reading.
        if !matches!(subject::part(&name), Some((0, _))) {
            let extracted = body(mail).and_then(|body| diff::extract(&body));
            diffs = extracted.context(name.clone())?;
            if diffs.is_empty() {
                terminal::note(format_args!("left out {name}, which has no diff"));
            }
        }
        // An archive's mbox can hold a mail once for each list that it went to.
        if patches
            .iter()
            .any(|seen| seen.name == name && seen.diffs == diffs)
        {
            continue;
        }
        let parents = [mail.in_reply_to(), mail.references()].map(|ids| ids.as_text_list());
        let parents = parents.into_iter().flatten().flatten().map(AsRef::as_ref);
        patches.push(KernelPatch {
            title: subject::title(&name).unwrap_or(file_name.into()),
            name,
            author: mail
                .from()
                .and_then(|from| from.first()?.address())
                .map(String::from),
            thread: parents.chain(mail.message_id()).map(String::from).collect(),
            diffs,
        });
    }
    Ok(patches)
}

/// mail-parser starts a new mail at every "From " line, but `git format-patch` doesn't escape those
/// in a message. As in git's `is_from_line`, only one with a time and then a year is a separator.
fn to_mboxrd(text: &[u8]) -> Vec<u8> {
    let digit_to_9 = |&byte: &u8| if byte.is_ascii_digit() { b'9' } else { byte };
    let has_date = |line: &[u8]| {
        let shape = Vec::from_iter(line.iter().map(digit_to_9));
        let from_time = shape.split_once_str(" 99:99:99");
        from_time.is_some_and(|(_, rest)| rest.contains_str(" 9999"))
    };
    // A mail saved from a client has no separator of its own.
    let mut mbox = b"From -\n".to_vec();
    for line in text.lines_with_terminator() {
        if line.starts_with(b"From ") && !has_date(line) {
            mbox.push(b'>');
        }
        mbox.extend(line);
    }
    mbox
}

/// The text and the attachments, without their transfer encoding. mail-parser's own text is converted
/// to UTF-8, but as with `git am`, a patch's bytes must reach the source unchanged.
fn body(mail: &Message) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    for part in &mail.parts {
        let range = part.offset_body as usize..part.offset_end as usize;
        let raw = mail.raw_message.get(range).unwrap_or_default();
        let encoding = part.content_transfer_encoding().unwrap_or_default();
        let decoded = match (&part.body, &*encoding.to_ascii_lowercase()) {
            (PartType::Multipart(_) | PartType::Html(_), _) => continue,
            (PartType::Message(forwarded), _) => Some(body(forwarded)?),
            (_, "base64") => base64_decode(raw),
            (_, "quoted-printable") => quoted_printable_decode(raw),
            _ => Some(raw.into()),
        };
        text.extend(decoded.with_context(|| format!("its {encoding} encoding is damaged"))?);
        text.push(b'\n');
    }
    Ok(text)
}

/// Text that can't be split into mails, such as a quilt patch or an archive's page, is one patch.
fn parse_text(file_name: &str, text: &[u8]) -> Result<Vec<KernelPatch>> {
    let subjects = subjects_above_diffs(text);
    ensure!(
        subjects
            .iter()
            .map(|one| subject::revision(one))
            .all_equal(),
        "it holds several revisions of a series: save the thread as an mbox, or {REMEDY}"
    );
    let diffs = diff::extract(text)?;
    // Only a cover letter may have no diff. Anything else would go missing from a folder unnoticed.
    ensure!(
        !diffs.is_empty() || text.contains_str("Subject:"),
        "it holds no patch. It must be text, plain or gzipped, and UTF-16 needs a byte order mark"
    );
    let titles = subjects
        .iter()
        .filter_map(|one| subject::title(one))
        .join("; ");
    Ok(vec![KernelPatch {
        name: file_name.into(),
        title: if titles.is_empty() {
            file_name.into()
        } else {
            titles
        },
        diffs,
        ..KernelPatch::default()
    }])
}

/// The last `Subject:` above each diff, decoded.
fn subjects_above_diffs(text: &[u8]) -> Vec<String> {
    let text = [b"\n", text].concat();
    let sections = text.split_str("\nSubject:").skip(1);
    let has_diff = |rest: &&[u8]| rest.contains_str("\n@@ -") || rest.contains_str("\ndiff --git ");
    let decode = |rest: &[u8]| {
        let head = [b"Subject:".as_slice(), rest, b"\n"].concat();
        Some(
            MessageParser::default()
                .parse_headers(&head)?
                .subject()?
                .into(),
        )
    };
    sections.filter(has_diff).filter_map(decode).collect()
}

/// Archives show a mail in `<pre>`, so its text is what remains without the tags. mail-parser's
/// `html_to_text` would collapse the diff's whitespace.
fn strip_html(html: &str) -> String {
    let mut text = String::new();
    for piece in html.split('<') {
        let (tag, after) = piece.split_once('>').unwrap_or(("", piece));
        let name = tag.split([' ', '/', '\n']).find(|word| !word.is_empty());
        let breaks_line = match &*name.unwrap_or_default().to_ascii_lowercase() {
            "br" => true,
            "pre" | "div" => !text.ends_with('\n'),
            _ => false,
        };
        if breaks_line && !after.starts_with('\n') {
            text.push('\n');
        }
        text += after;
    }
    html_escape::decode_html_entities(&text).replace('\u{a0}', " ")
}

#[cfg(test)]
mod tests {
    use super::super::series;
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
            .into_iter()
            .flat_map(|patch| patch.diffs)
            .map(|diff| diff.text.to_string())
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
            format!("\u{feff}{}", diff(1)),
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
    fn an_interdiff_in_a_cover_letter_is_not_applied() {
        let thread = [
            mail("[PATCH v2 0/1] cover", "", &diff(9)),
            mail("[PATCH v2 1/1] a", "", &diff(1)),
        ];
        assert_eq!(diffs(&thread.concat()), [diff(1)]);
    }

    #[test]
    fn a_forwarded_mail_is_read() {
        let forwarded = format!(
            "--b\n\nSee below.\n--b\nContent-Type: message/rfc822\n\nSubject: a\n\n{}\n--b--",
            diff(1)
        );
        let headers = "Content-Type: multipart/mixed; boundary=b\n";
        assert_eq!(diffs(&mail("Fwd: a", headers, &forwarded)), [diff(1)]);
    }

    #[test]
    fn a_from_line_in_a_wrapped_diff_is_no_separator() {
        let expected = diff(1).replace("x = 1;", "/* From here */");
        for escape in ["", ">"] {
            let wrapped = expected
                .replace('=', "=3D")
                .replace("From", &format!("=\n{escape}From"));
            let headers = "Content-Transfer-Encoding: quoted-printable\n";
            assert_eq!(diffs(&mail("a", headers, &wrapped)), [&*expected]);
        }
    }

    #[test]
    fn no_part_of_a_patch_is_skipped_silently() {
        let second_hunk = "@@ -9 +9 @@\n-a\n+b\n";
        let rename = "diff --git a/a b/b\nsimilarity index 100%\nrename from a\nrename to b\n";
        let encoded = "Content-Transfer-Encoding: quoted-printable\n";
        for (text, cause) in [
            (format!("junk{}{}", diff(1), diff(2)), "belongs to no diff"),
            (format!("junk{rename}{}", diff(1)), "belongs to no diff"),
            (format!("{}\n{second_hunk}", diff(1)), "belongs to no diff"),
            (format!("{}+uncounted\n", diff(1)), "miscounted"),
            (
                diff(1).chars().flat_map(|c| [c, '\0']).collect(),
                "holds no patch",
            ),
            (
                mail("a", encoded, &diff(1).replace('=', "==")),
                "encoding is damaged",
            ),
            (
                mail("[PATCH 1/2] a", "", &diff(1)) + &mail("[PATCH 2/2] b", "", "Lost."),
                "lacks part 2",
            ),
        ] {
            let error = parse("file", text.as_bytes())
                .and_then(series::select)
                .unwrap_err();
            assert!(format!("{error:#}").contains(cause), "{text}: {error:#}");
        }
        assert_eq!(
            diffs(&format!("As in:\n{second_hunk}---\n{}", diff(1))),
            [diff(1)]
        );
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
    fn a_page_with_two_revisions_is_refused() {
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
        let subject_of = |text: String| parse("x.diff", text.as_bytes()).unwrap().remove(0).title;
        let diff = diff(1);
        for (header, expected) in [
            ("[PATCH v2 1/3] [net] net: a [b]", "net: a [b]"),
            ("[PATCH] net: one\n two\tthree", "net: one two three"),
            ("[PATCH] größe", "größe"),
            ("[PATCH] fs: a", "fs: a"),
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
