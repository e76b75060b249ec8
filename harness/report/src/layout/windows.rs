//! Which windows the figures come from, and what the gauge showed.

use itertools::Itertools;

use super::numbers::range;
use crate::analysis::{Gauged, Origin, Used};

/// For a title. `None` where no gauge has a bearing.
pub fn in_brief(origins: impl IntoIterator<Item = Origin>) -> Option<String> {
    let origins = origins.into_iter().collect_vec();
    if origins.iter().all(|origin| *origin == Origin::Ungauged) {
        return None;
    }
    let name = |used| match used {
        Used::Quiet => "quiet windows",
        Used::SharedCore => "shared core",
        Used::All => "all windows",
    };
    let kinds = origins
        .iter()
        .map(|origin| origin.used())
        .unique()
        .collect_vec();
    let names = kinds.iter().copied().map(name).join(" or ");
    let gauged = origins
        .iter()
        .filter_map(|origin| origin.gauged())
        .collect_vec();
    if gauged.is_empty() {
        return Some(names);
    }
    let gigahertz = gauged.iter().map(|gauged| gauged.frequency / 1e9);
    let gigahertz = range(gigahertz, |value| format!("{value:.2}"));
    Some(format!(
        "{names}, {} quiet, {gigahertz} GHz",
        quiet_share(&gauged)
    ))
}

/// Rounded down, so that "100%" is every window.
pub fn quiet_share(gauged: &[Gauged]) -> String {
    let shares = gauged.iter().map(|gauged| 100.0 * gauged.quiet_share);
    range(shares, |percent| percent.floor().to_string()) + "%"
}

/// `None` where the gauge was read, or has no bearing.
pub fn why_unread(origin: Origin) -> Option<String> {
    match origin {
        Origin::Unread(reason) => Some(format!("no gauge of the core, as {reason}")),
        _ => None,
    }
}
