//! What a result calls a patch.

use mail_parser::MessageParser;

use super::mbox;

/// Without the tags of `[PATCH v2 1/3] [net]`, and on one line. `None` if that leaves nothing.
pub fn tidied(subject: &str) -> Option<String> {
    let mut rest = subject.trim_start();
    while let Some((_, after)) = rest.strip_prefix('[').and_then(|tag| tag.split_once(']')) {
        rest = after.trim_start();
    }
    let rest = rest.replace(char::is_control, " ");
    let words: Vec<&str> = rest.split_whitespace().collect();
    (!words.is_empty()).then(|| words.join(" "))
}

/// The last `Subject:` above each diff, in a text that is no mail, such as a quilt patch or an
/// archive's page. The text has a character for each byte.
pub fn above_diffs(text: &str) -> Vec<String> {
    let mut subjects = Vec::new();
    let mut header = None;
    let mut lines = text.split_inclusive('\n').peekable();
    while let Some(line) = lines.next() {
        if line.starts_with("Subject:") {
            let whole = header.insert(line.to_string());
            while let Some(folded) = lines.next_if(|next| next.starts_with([' ', '\t'])) {
                *whole += folded;
            }
        } else if line.starts_with("@@ -") || line.starts_with("diff --git ") {
            subjects.extend(header.take().and_then(|header| decoded(&header)));
        }
    }
    subjects
}

fn decoded(header: &str) -> Option<String> {
    let head = mbox::bytes_of(&format!("{header}\n"));
    Some(
        MessageParser::default()
            .parse_headers(&head)?
            .subject()?
            .into(),
    )
}
