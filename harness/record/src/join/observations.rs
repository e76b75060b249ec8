//! What several runs' observations come to. In each, the order of the runs makes no difference.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use itertools::Itertools;

use crate::model::{ChecksumSeen, Facts, Field, LayoutSeen, PayloadSeen, TapPathSeen, fact};
use crate::{Calls, Census, Checked, Coverage, Outcome, Profile};

/// A fact in which they differ has each of its values.
pub fn facts<'f>(runs: impl Iterator<Item = &'f Facts>) -> Facts {
    let mut all = Facts::default();
    for (name, values) in runs.flat_map(Facts::iter).into_group_map() {
        all.note(name, values.into_iter().sorted().dedup().join(" or "));
    }
    all
}

/// The same, but one that decides something has its worst value.
pub fn of_arm<'f>(runs: impl Iterator<Item = &'f Facts> + Clone) -> Facts {
    fn worst<'f, T: FromStr + Display>(
        all: &mut Facts,
        runs: impl Iterator<Item = &'f Facts>,
        field: Field<T>,
        is_wrong: fn(&T) -> bool,
    ) {
        let values = runs.filter_map(|run| run.get(field));
        all.set_if_some(
            field,
            values.max_by_key(|seen| (is_wrong(seen), seen.to_string())),
        );
    }
    let mut all = facts(runs.clone());
    worst(
        &mut all,
        runs.clone(),
        fact::PAYLOAD,
        |seen: &PayloadSeen| seen.is_wrong(),
    );
    worst(
        &mut all,
        runs.clone(),
        fact::CHECKSUM,
        |seen: &ChecksumSeen| seen.is_wrong(),
    );
    worst(&mut all, runs.clone(), fact::LAYOUT, |seen: &LayoutSeen| {
        seen.is_wrong()
    });
    all.set_if_some(
        fact::TAP_PATH,
        tap_path(runs.filter_map(|run| run.get(fact::TAP_PATH))),
    );
    all
}

/// A path that was seen can show a label to be untrue, which is worse than one that wasn't.
fn tap_path(runs: impl Iterator<Item = TapPathSeen>) -> Option<TapPathSeen> {
    let (unseen, seen): (Vec<_>, Vec<_>) =
        runs.partition(|seen| matches!(seen, TapPathSeen::NotObserved { .. }));
    if !seen.iter().all_equal() {
        return Some(TapPathSeen::Both);
    }
    let unseen = unseen.into_iter().min_by_key(ToString::to_string);
    seen.into_iter().next().or(unseen)
}

pub fn least_coverage(runs: impl Iterator<Item = Coverage>) -> Option<Coverage> {
    runs.min_by_key(|&Coverage { reached, blocks }| (reached, blocks))
}

/// The counts are those of the run that found least.
pub fn calls<'c>(runs: impl Iterator<Item = &'c Calls> + Clone) -> Option<Calls> {
    let any = |can: fn(&Calls) -> bool| runs.clone().any(can);
    let work = |of: &&Calls| {
        (
            of.found.saturating_add(of.inserted),
            of.found,
            of.lookups,
            of.runs,
        )
    };
    let least = runs.clone().min_by_key(work)?;
    let routes = runs
        .clone()
        .map(|of| (of.route_lookups == 0, of.routes_found, of.route_lookups));
    let (_, routes_found, route_lookups) = routes.min()?;
    Some(Calls {
        can_look_up: any(|of| of.can_look_up),
        can_route: any(|of| of.can_route),
        can_redirect: any(|of| of.can_redirect),
        runs: least.runs,
        lookups: least.lookups,
        found: least.found,
        route_lookups,
        routes_found,
        inserted: least.inserted,
        barren_maps: union(runs.clone().flat_map(|of| of.barren_maps.clone())),
        printed: runs.clone().map(|of| of.printed).max()?,
    })
}

fn union(names: impl IntoIterator<Item = String>) -> Vec<String> {
    names.into_iter().sorted().dedup().collect()
}

pub fn checked(one: Checked, other: Checked) -> Checked {
    use Checked::{Alike, Failed, Unlike};
    match (one, other) {
        (Unlike { how }, Unlike { how: other }) => Unlike {
            how: how.min(other),
        },
        (unlike @ Unlike { .. }, _) | (_, unlike @ Unlike { .. }) => unlike,
        (Failed { reason }, Failed { reason: other }) => Failed {
            reason: reason.min(other),
        },
        (failed @ Failed { .. }, _) | (_, failed @ Failed { .. }) => failed,
        (
            Alike {
                packets,
                coverage,
                needs_gro_off,
                exceptions,
                helper,
            },
            Alike {
                packets: other_packets,
                coverage: other_coverage,
                needs_gro_off: other_needs_gro_off,
                exceptions: other_exceptions,
                helper: other_helper,
            },
        ) => Alike {
            packets: packets.min(other_packets),
            coverage: least_coverage(coverage.into_iter().chain(other_coverage)),
            needs_gro_off: needs_gro_off || other_needs_gro_off,
            exceptions: union([exceptions, other_exceptions].concat()),
            helper: helper.max(other_helper),
        },
    }
}

/// Repeats were profiled in the same way.
pub fn profile(one: Profile, other: Profile) -> Profile {
    let has_symbol = |(name, is_there): (String, bool)| {
        let is_everywhere = is_there && !other.functions.contains(&(name.clone(), false));
        (name, is_everywhere)
    };
    let functions = one.functions.into_iter().map(has_symbol).collect();
    Profile {
        event: one.event.min(other.event),
        functions,
        scale: one.scale.or(other.scale),
        stacks: summed(one.stacks, other.stacks),
    }
}

fn summed(mut all: BTreeMap<String, u64>, more: BTreeMap<String, u64>) -> BTreeMap<String, u64> {
    for (name, more) in more {
        let count = all.entry(name).or_default();
        *count = count.saturating_add(more);
    }
    all
}

pub fn outcome(one: Outcome, other: Outcome) -> Outcome {
    let sum = |count: fn(&Outcome) -> u64| count(&one).saturating_add(count(&other));
    Outcome {
        offered: sum(|of| of.offered),
        passed: sum(|of| of.passed),
        dropped: sum(|of| of.dropped),
        sent_on: sum(|of| of.sent_on),
        delivered: sum(|of| of.delivered),
        forwarded: sum(|of| of.forwarded),
        returned: sum(|of| of.returned),
        redirected: sum(|of| of.redirected),
        resized: sum(|of| of.resized),
        oversize: sum(|of| of.oversize),
        longest_sent: one.longest_sent.max(other.longest_sent),
        checksum_edits: sum(|of| of.checksum_edits),
        census: one
            .census
            .into_iter()
            .chain(other.census)
            .max_by_key(oddness),
        drop_reasons: summed(one.drop_reasons, other.drop_reasons),
    }
}

/// Its counts don't add up, since the runs have the same flows. The one that stays is the likeliest to
/// show that a label is untrue: it has the largest share of skbs unlike its others, or else the fewest flows.
fn oddness(census: &Census) -> impl Ord + use<> {
    let Census {
        skbs,
        ipv4,
        ipv6,
        tagged,
        vlan,
        flows,
    } = *census;
    let unlike = skbs
        .saturating_sub(ipv4.max(ipv6))
        .max(tagged.min(skbs.saturating_sub(tagged)));
    let per_mille = (1000.0 * unlike as f64 / skbs.max(1) as f64) as u64;
    (
        skbs > 0,
        per_mille,
        std::cmp::Reverse(flows),
        [skbs, ipv4, ipv6, tagged],
        vlan,
    )
}
