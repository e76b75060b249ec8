//! Parses the subject of a patch mail, such as `[PATCH net-next v4 2/3] net: do something`.

use itertools::Itertools;

/// Sorts from oldest to newest, except that an RFC may also follow a version for merging.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Revision {
    pub version: u32,
    pub is_past_rfc: bool,
    is_resend: bool,
}

/// The words in brackets, in lower case.
fn tags(subject: &str) -> impl Iterator<Item = String> {
    let tags = subject.split('[').skip(1);
    let tags = tags.filter_map(|rest| Some(rest.split_once(']')?.0));
    tags.flat_map(|tag| tag.split([' ', ',', '\u{a0}']))
        .map(str::to_lowercase)
}

pub fn revision(subject: &str) -> Revision {
    let version = |tag: String| {
        let number = tag.trim_start_matches("patch").strip_prefix('v')?;
        number.parse().ok()
    };
    Revision {
        version: tags(subject).find_map(version).unwrap_or(1),
        is_past_rfc: !tags(subject).any(|tag| tag.starts_with("rfc")),
        is_resend: tags(subject).any(|tag| tag == "resend" || tag == "repost"),
    }
}

/// The number and the total in `2/3`. A cover letter is number 0.
pub fn part(subject: &str) -> Option<(u32, u32)> {
    tags(subject).find_map(|tag| {
        let (number, total) = tag.split_once('/')?;
        number.parse().ok().zip(total.parse().ok())
    })
}

/// The subject on one line, without its leading tags. `None` if that leaves nothing.
///
/// mail-parser's `thread_name` won't do: it takes prefixes such as `fs:` for a translated `Fwd:`.
pub fn title(subject: &str) -> Option<String> {
    let mut rest = subject.trim_start();
    while let Some((_, after)) = rest.strip_prefix('[').and_then(|tag| tag.split_once(']')) {
        rest = after.trim_start();
    }
    let rest = rest.replace(char::is_control, " ");
    Some(rest.split_whitespace().join(" ")).filter(|title| !title.is_empty())
}
