//! A line of a case's `caveats`: the name of a row in the table of differences, or a sentence.

use serde::{Deserialize, Serialize};

use crate::model::{HookDifference, Remedy};

/// Results from before the table have sentences, which begin so, in place of these rows.
const EARLIER_SENTENCES: [(&str, HookDifference); 7] = [
    ("bpf_redirect goes through", HookDifference::RedirectTarget),
    ("bpf_redirect_map becomes", HookDifference::RedirectTarget),
    ("bpf_xdp_adjust_head becomes", HookDifference::ResizeLimits),
    ("bpf_xdp_adjust_tail becomes", HookDifference::ResizeLimits),
    ("a merged skb that grows", HookDifference::Gro),
    ("a direct write to the packet", HookDifference::Clones),
    (
        "bpf_fib_lookup and bpf_check_mtu",
        HookDifference::MtuHelpers,
    ),
];

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Remark {
    text: String,
    pub difference: Option<HookDifference>,
}

impl Remark {
    /// `None` for a row that the export or its attachment takes care of.
    pub fn in_words(&self) -> Option<String> {
        match self.text.parse().map(HookDifference::row) {
            Ok(row) => (row.remedy == Remedy::Remark).then(|| format!("at tc {}", row.what)),
            Err(_) => Some(self.text.clone()),
        }
    }
}

impl From<String> for Remark {
    fn from(text: String) -> Self {
        let mut earlier = EARLIER_SENTENCES.into_iter();
        let earlier = earlier.find_map(|(start, row)| text.starts_with(start).then_some(row));
        let difference = text.parse().ok().or(earlier);
        Self { text, difference }
    }
}

impl From<Remark> for String {
    fn from(remark: Remark) -> Self {
        remark.text
    }
}
