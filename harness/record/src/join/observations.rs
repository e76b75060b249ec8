//! Merges what several runs observed. The order of the runs makes no difference.

use itertools::Itertools;

use crate::model::{Facts, Observed, TapPathSeen};
use crate::{Calls, Checked, Coverage, Profile, TableState};

fn each_value<'t>(values: impl IntoIterator<Item = &'t str>) -> Option<String> {
    let all = values.into_iter().sorted().dedup().join(" or ");
    (!all.is_empty()).then_some(all)
}

/// A fact in which they differ has each of its values.
pub fn facts<'f>(runs: impl Iterator<Item = &'f Facts>) -> Facts {
    let mut all = Facts::default();
    for (fact, values) in runs.flat_map(Facts::iter).into_group_map() {
        all.set(fact.clone(), each_value(values).unwrap_or_default());
    }
    all
}

/// The worst of each observation. `runs` has each run's name and what it observed.
pub fn of_arm(runs: &[(&str, &Observed)]) -> Observed {
    let all = || runs.iter().map(|(_, observed)| *observed);
    let wrong = runs.iter().filter(|(_, run)| !run.wrong_parts().is_empty());
    let wrong = wrong.map(|(name, _)| name).collect_vec();
    let already_wrong_in = each_value(all().filter_map(|run| run.wrong_in.as_deref()));
    Observed {
        attached: each_value(all().filter_map(|run| run.attached.as_deref())),
        offloads: each_value(all().filter_map(|run| run.offloads.as_deref())),
        not_audited: each_value(all().filter_map(|run| run.not_audited.as_deref())),
        tap_path: tap_path(all().filter_map(|run| run.tap_path.clone())),
        payload: all().filter_map(|run| run.payload).max(),
        checksum: all().filter_map(|run| run.checksum).max(),
        layout: all().filter_map(|run| run.layout).max(),
        wrong_in: (1..runs.len())
            .contains(&wrong.len())
            .then(|| wrong.iter().join(", "))
            .or(already_wrong_in),
    }
}

/// An observed path wins over an unobserved one, because only it can refute the `tap-path` setting.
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
    runs.reduce(|one, other| {
        let least = std::cmp::min_by_key(one, other, |of| (of.reached, of.blocks));
        Coverage {
            reached: least.reached,
            blocks: least.blocks,
            skipped_edits: one.skipped_edits || other.skipped_edits,
        }
    })
}

/// Keeps the counts of the run with the fewest hits.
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
        uses_an_xskmap: any(|of| of.uses_an_xskmap),
        can_redirect: any(|of| of.can_redirect),
        can_bounce: any(|of| of.can_bounce),
        can_edit: any(|of| of.can_edit),
        tables: runs
            .clone()
            .map(|of| of.tables)
            .min_by_key(|&state| (state != Some(TableState::Empty), state))?,
        runs: least.runs,
        lookups: least.lookups,
        found: least.found,
        route_lookups,
        routes_found,
        inserted: least.inserted,
        maps_without_hits: union(runs.clone().flat_map(|of| of.maps_without_hits.clone())),
        printed: runs.clone().map(|of| of.printed).max()?,
    })
}

pub fn union<T: Ord>(all: impl IntoIterator<Item = T>) -> Vec<T> {
    all.into_iter().sorted().dedup().collect()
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
    }
}
