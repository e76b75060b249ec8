//! Takes the mails of a series out of an mbox, as `git am` does, and puts them in order.
//!
//! Text here has a character for each byte, since a patch's bytes must reach the source unchanged.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use encoding_rs::mem::decode_latin1;
use mail_parser::decoders::base64::base64_decode;
use mail_parser::decoders::quoted_printable::quoted_printable_decode;
use mail_parser::{Encoding, MessageParser, MessagePart, PartType};

/// The inverse of `decode_latin1`.
pub fn bytes_of(text: &str) -> Vec<u8> {
    text.chars().map(|byte| byte as u8).collect()
}

/// Subjects and decoded bodies in the order of their series, without the replies. A mail
/// that has no subject gets the name of its file.
pub fn bodies(file_name: &str, text: &str) -> Result<Vec<(String, String)>> {
    let messages = split(text);
    let mut bodies: Vec<(String, String)> = Vec::new();
    for raw in messages.iter().map(|message| bytes_of(message)) {
        let Some(message) = MessageParser::default().parse(&raw) else {
            continue;
        };
        let parts: Vec<String> = message
            .parts
            .iter()
            .filter_map(|part| decoded(part, &raw))
            .collect();
        let mail = (
            message.subject().unwrap_or(file_name).to_string(),
            parts.join("\n"),
        );
        let is_reply = messages.len() > 1 && mail.0.to_ascii_lowercase().starts_with("re:");
        // An archive's mbox can hold one mail once for each list that it went to.
        if !is_reply && !bodies.contains(&mail) {
            bodies.push(mail);
        }
    }
    let subjects: Vec<&str> = bodies.iter().map(|(subject, _)| subject.as_str()).collect();
    require_every_part(&subjects)?;
    // Several series in one file keep their order.
    let number = |subject: &str| position(subject).map(|(number, _)| number);
    let numbers: BTreeSet<u32> = subjects
        .iter()
        .filter_map(|subject| number(subject))
        .collect();
    if numbers.len() == bodies.len() {
        bodies.sort_by_key(|(subject, _)| number(subject));
    }
    Ok(bodies)
}

fn split(text: &str) -> Vec<String> {
    let mut messages = vec![String::new()];
    for line in text.split_inclusive('\n') {
        if is_separator(line) {
            messages.push(String::new());
        } else if let Some(message) = messages.last_mut() {
            *message += line;
        }
    }
    messages.retain(|message| !message.is_empty());
    messages
}

/// git doesn't escape a line of a message that starts with "From ". A separator also has a time
/// of day, and a year after that.
fn is_separator(line: &str) -> bool {
    let is_number =
        |word: &str, digits| word.len() == digits && word.bytes().all(|byte| byte.is_ascii_digit());
    let is_time =
        |word: &str| word.split(':').count() == 3 && word.split(':').all(|part| is_number(part, 2));
    line.starts_with("From ")
        && line
            .split_ascii_whitespace()
            .skip_while(|word| !is_time(word))
            .any(|word| is_number(word, 4))
}

/// Without its transfer encoding, but still in its own character set.
fn decoded(part: &MessagePart, raw: &[u8]) -> Option<String> {
    if !matches!(
        part.body,
        PartType::Text(_) | PartType::Binary(_) | PartType::InlineBinary(_)
    ) {
        return None;
    }
    let body = raw.get(part.offset_body as usize..part.offset_end as usize)?;
    let bytes = match part.encoding {
        Encoding::None => body.into(),
        Encoding::Base64 => base64_decode(body)?,
        Encoding::QuotedPrintable => quoted_printable_decode(body)?,
    };
    Some(decode_latin1(&bytes).into())
}

/// The 2 and the 3 of `[PATCH v4 2/3]`.
fn position(subject: &str) -> Option<(u32, u32)> {
    let tags = subject
        .split('[')
        .skip(1)
        .filter_map(|rest| Some(rest.split_once(']')?.0));
    tags.flat_map(|tag| tag.split([' ', ','])).find_map(|word| {
        let (number, total) = word.split_once('/')?;
        number.parse().ok().zip(total.parse().ok())
    })
}

/// One mail alone was picked on purpose. Several of a series must be all of it.
pub fn require_every_part(subjects: &[&str]) -> Result<()> {
    const MOST_NAMED: usize = 10;
    let parts: BTreeSet<(u32, u32)> = subjects
        .iter()
        .filter_map(|subject| position(subject))
        .collect();
    let totals: BTreeSet<u32> = parts.iter().map(|(_, total)| *total).collect();
    for total in totals {
        let present = parts.iter().filter(|(_, of)| *of == total).count();
        let missing = (1..=total).filter(|number| !parts.contains(&(*number, total)));
        let missing: Vec<String> = missing
            .take(MOST_NAMED)
            .map(|number| number.to_string())
            .collect();
        if present > 1 && !missing.is_empty() {
            bail!(
                "the series of {total} lacks part {}. To apply only some, give each as a --patch of its own",
                missing.join(", ")
            );
        }
    }
    Ok(())
}
