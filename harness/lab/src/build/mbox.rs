//! Takes the mails of a series out of an mbox, as `git am` does.
//!
//! Text here has a character for each byte, since a patch's bytes must reach the source unchanged.

use encoding_rs::mem::decode_latin1;
use mail_parser::decoders::base64::base64_decode;
use mail_parser::decoders::quoted_printable::quoted_printable_decode;
use mail_parser::{Encoding, HeaderValue, MessageParser, MessagePart, PartType};

/// The inverse of `decode_latin1`.
pub fn bytes_of(text: &str) -> Vec<u8> {
    text.chars().map(|byte| byte as u8).collect()
}

#[derive(Default)]
pub struct Mail {
    pub subject: String,
    pub body: String,
    pub origin: Origin,
}

/// By which the revisions of a series know each other.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Origin {
    /// The sender's address.
    pub author: Option<String>,
    /// Its own message id, and those of the mails that it follows.
    pub thread: Vec<String>,
}

/// Decoded, and without the replies. A mail that has no subject gets the name of its file.
pub fn mails(file_name: &str, text: &str) -> Vec<Mail> {
    let messages = split(text);
    let mut mails: Vec<Mail> = Vec::new();
    for raw in messages.iter().map(|message| bytes_of(message)) {
        let Some(message) = MessageParser::default().parse(&raw) else {
            continue;
        };
        let parts: Vec<String> = message
            .parts
            .iter()
            .filter_map(|part| decoded(part, &raw))
            .collect();
        let followed = [message.in_reply_to(), message.references()];
        let followed = followed
            .into_iter()
            .filter_map(HeaderValue::as_text_list)
            .flatten();
        let ids = followed.map(AsRef::as_ref).chain(message.message_id());
        let author = message.from().and_then(|from| from.first()?.address());
        let mail = Mail {
            subject: message.subject().unwrap_or(file_name).to_string(),
            body: parts.join("\n"),
            origin: Origin {
                author: author.map(String::from),
                thread: ids.map(String::from).collect(),
            },
        };
        let is_reply = messages.len() > 1 && mail.subject.to_ascii_lowercase().starts_with("re:");
        // An archive's mbox can hold one mail once for each list that it went to.
        let is_same = |known: &Mail| (&known.subject, &known.body) == (&mail.subject, &mail.body);
        if !is_reply && !mails.iter().any(is_same) {
            mails.push(mail);
        }
    }
    mails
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
