//! Separate results or kernels side by side, each against the first.

use anyhow::{Result, bail};
use itertools::Itertools;

use super::change::{Cell, Comparison, Problems, Role, Row, Subject};
use super::doubts::{Concern, Doubt, ValueBySource};
use super::linearization::Pair;
use super::measured::{Measured, copied_share};
use super::windows::Used;
use crate::stats::{Series, Summary, Uncertainty, is_same_distance};
use hookbench_record::model::{self, Fact, Key, KeyValues, Label, Metric, Side, Stat, Unit};

/// What is tested on either side, where the results have it, beside the throughput and the whole cost.
const TESTED: [(Metric, Stat); 10] = [
    (Metric::Entry, Stat::P50),
    (Metric::Entry, Stat::P99),
    (Metric::Total, Stat::P50),
    (Metric::Total, Stat::Mean),
    (Metric::Own, Stat::P50),
    (Metric::Own, Stat::Mean),
    (Metric::Rtt, Stat::P50),
    (Metric::Rtt, Stat::P99),
    (Metric::Oneway, Stat::P50),
    (Metric::Oneway, Stat::P99),
];

/// A case of the first result and its counterpart in each of the others, as places among `cases`.
type Counterparts = Vec<Option<usize>>;

pub struct Across<'c> {
    /// Those of all the results.
    cases: &'c [Measured<'c>],
    pub matched: Vec<Counterparts>,
    /// Why none of some result's figures can be set against the first's.
    incomparable: Option<String>,
}

impl<'c> Across<'c> {
    /// `names` are the results'. Fails if one has nothing in common with the first.
    pub fn new(cases: &'c [Measured<'c>], names: &[&str]) -> Result<Self> {
        let of_source = |source| -> Vec<usize> {
            (0..cases.len())
                .filter(|&at| cases[at].source == source)
                .collect()
        };
        let first = of_source(0);
        let mut matched: Vec<Counterparts> = first.iter().map(|&case| vec![Some(case)]).collect();
        let mut incomparable = None;
        for source in 1..names.len() {
            let others = of_source(source);
            let found = counterparts(cases, &first, &others);
            let share_an_arm = |(before, after): &(&Measured, &Measured)| {
                let mut arms = before.arms.iter();
                arms.any(|arm| after.labelled(arm.label()).is_some())
            };
            let pairs = first.iter().zip(&found);
            let pairs = pairs.filter_map(|(&own, other)| Some((&cases[own], &cases[(*other)?])));
            let pairs = pairs.filter(share_an_arm).collect_vec();
            let [own_name, other_name] = [names[0], names[source]];
            let Some((before, after)) = pairs.first() else {
                let why = what_parts(cases, [&first, &others], [own_name, other_name]);
                bail!("{own_name} and {other_name} have no case and arm in common: {why}");
            };
            if !pairs
                .iter()
                .any(|(a, b)| have_like_windows(a, b, Key::ENTRY))
            {
                incomparable.get_or_insert(format!(
                    "the core is {} in {own_name} and {} in {other_name}, so the two aren't compared: \
                     measure again, or give --windows all",
                    state_of_core(before),
                    state_of_core(after)
                ));
            }
            for (row, counterpart) in matched.iter_mut().zip(found) {
                row.push(counterpart);
            }
        }
        matched.retain(|row| row[1..].iter().any(Option::is_some));
        Ok(Self {
            cases,
            matched,
            incomparable,
        })
    }

    pub fn comparison(&self) -> Comparison {
        let headline = self.headline();
        let mut rows = Vec::new();
        for places in &self.matched {
            let present = || places.iter().flatten().map(|&place| &self.cases[place]);
            let arms = present().flat_map(|case| &case.arms);
            for label in arms.map(Summary::label).unique() {
                let alike = present().filter_map(|case| case.labelled(label));
                for key in alike.flat_map(Summary::keys).unique() {
                    rows.extend(self.row_of_arm(
                        places,
                        label,
                        key,
                        role(&self.cases[places[0].unwrap_or_default()], key, headline),
                    ));
                }
            }
            // It is a time, so it has no place in a table of rates.
            let is_beside_times = [Key::ENTRY, Key::TOTAL].contains(&headline);
            let role = if is_beside_times {
                Role::Headline
            } else {
                Role::Further
            };
            rows.extend(self.row_of_linearization(places, role));
        }
        let mut problems = Problems {
            gaps: self.unlike_windows(),
            incomparable: self.incomparable.clone(),
            ..Problems::default()
        };
        // Figures of unlike windows are missing for that reason.
        if problems.gaps.is_empty() {
            problems.gaps = rows.iter().flat_map(|row| self.lacking(row)).collect();
        }
        problems.compare_results(self.cases, &self.matched);
        Comparison::new(rows, problems, &[])
    }

    /// An arm that is there may still lack a figure, as one that delivers nothing has no latency.
    fn lacking(&self, row: &Row) -> Vec<Concern> {
        let places = self
            .matched
            .iter()
            .find(|places| places[0] == Some(row.case));
        let (Subject::Arm(arm), Some(places), Some(_), true) =
            (&row.subject, places, &row.cells[0], row.is_gated())
        else {
            return Vec::new();
        };
        let gap = |(place, cell): (&Option<usize>, &Option<Cell>)| {
            let place = place
                .filter(|&place| cell.is_none() && self.cases[place].labelled(arm).is_some())?;
            Some(Concern {
                arm: Some(arm.clone()),
                ..Concern::about_case(place, Doubt::LacksFigure(row.key))
            })
        };
        places.iter().zip(&row.cells).filter_map(gap).collect()
    }

    /// The first result's cases whose core was less quiet than a counterpart's, or more so.
    fn unlike_windows(&self) -> Vec<Concern> {
        let of_case = |places: &Counterparts| {
            let first = places[0]?;
            let is_unlike = |key: &Key| {
                let mut others = places[1..].iter().flatten().map(|&at| &self.cases[at]);
                others.any(|other| !have_like_windows(&self.cases[first], other, *key))
            };
            let key = [Key::ENTRY, Key::ONEWAY].into_iter().find(is_unlike)?;
            let is_latency_only = key == Key::ONEWAY;
            Some(Concern::about_case(
                first,
                Doubt::UnlikeWindows { is_latency_only },
            ))
        };
        self.matched.iter().filter_map(of_case).collect()
    }

    /// The time to reach the program, unless that is a user's own, whose time counts too.
    fn headline(&self) -> Key {
        let is_timed = |place: &usize| {
            self.cases[*place]
                .arms
                .iter()
                .any(|arm| arm.has(Key::ENTRY))
        };
        let programs = |row: &Counterparts| {
            let cases = row.iter().flatten().map(|&place| &self.cases[place]);
            cases
                .map(|case| case.params.program.clone())
                .unique()
                .count()
        };
        if !self.matched.iter().flatten().flatten().all(is_timed) {
            self.cases[0].throughput()
        } else if self.cases.iter().any(|case| case.users_program().is_some())
            || self.matched.iter().any(|row| programs(row) > 1)
        {
            Key::TOTAL
        } else {
            Key::ENTRY
        }
    }

    fn row_of_arm(
        &self,
        places: &Counterparts,
        label: &Label,
        key: Key,
        role: Role,
    ) -> Option<Row> {
        self.row(places, Subject::Arm(label.clone()), key, role, |case| {
            let summary = case.labelled(label)?;
            Some((summary.series(key)?.clone(), copied_share(summary)))
        })
    }

    /// An estimate is no counterpart of a measured cost.
    fn row_of_linearization(&self, places: &Counterparts, role: Role) -> Option<Row> {
        let is_estimate = Pair::of(&self.cases[places[0]?])?.is_estimate;
        self.row(places, Subject::Linearization, Key::ENTRY, role, |case| {
            let pair = Pair::of(case).filter(|pair| pair.is_estimate == is_estimate)?;
            Some((pair.cost(Key::ENTRY)?, None))
        })
    }

    /// `figure` gives a case's figure and its copied share. Separate runs are not paired.
    fn row(
        &self,
        places: &Counterparts,
        subject: Subject,
        key: Key,
        role: Role,
        figure: impl Fn(&Measured) -> Option<(Series, Option<f64>)>,
    ) -> Option<Row> {
        let case = places[0]?;
        let of_first = figure(&self.cases[case]).and_then(|(series, _)| series.uncertainty());
        let first_origin = self.cases[case].windows.origin_of(key);
        let cell = |place: &Option<usize>| {
            let origin = self.cases[(*place)?].windows.origin_of(key);
            if !origin.is_like(first_origin) {
                return None;
            }
            let (series, copied) = figure(&self.cases[(*place)?])?;
            let both = of_first.zip(series.uncertainty());
            let of_change = both.map(|(first, own)| Uncertainty::unpaired(first, own));
            let mut cell = Cell::new((*place)?, &series, copied, of_change);
            cell.frequency_gap = origin.frequency_gap(first_origin);
            Some(cell)
        };
        let cells: Vec<_> = places.iter().map(cell).collect();
        cells.iter().any(Option::is_some).then_some(Row {
            case,
            subject,
            key,
            role,
            cells,
        })
    }

    /// What else differs than is meant to, and the cases that have no counterpart.
    pub fn concerns(&self, are_kernels: bool) -> Vec<Concern> {
        let headline = self.headline();
        let differences = self
            .matched
            .iter()
            .flat_map(|places| self.differences(places, are_kernels, headline));
        let concern = |(name, values)| Concern::general(Doubt::Differs { name, values });
        let mut all: Vec<Concern> = differences.unique().map(concern).collect();
        all.extend(self.unlike_windows());
        for case in 0..self.cases.len() {
            if !self
                .matched
                .iter()
                .flatten()
                .any(|place| *place == Some(case))
            {
                all.push(Concern::about_case(case, Doubt::NoCounterpart));
            }
        }
        all
    }

    fn differences(
        &self,
        places: &Counterparts,
        are_kernels: bool,
        headline: Key,
    ) -> Vec<(String, ValueBySource)> {
        let cases = places
            .iter()
            .flatten()
            .map(|&place| &self.cases[place])
            .collect_vec();
        // Where a result lacks an arm that has a row, the table shows that.
        let has_row = |label| {
            cases
                .iter()
                .any(|case| case.labelled(label).is_some_and(|arm| arm.has(headline)))
        };
        let all_have = |label| cases.iter().all(|case| case.labelled(label).is_some());
        let labels = cases.iter().flat_map(|case| &case.arms).map(Summary::label);
        let shown = labels
            .filter(|label| has_row(label) && !all_have(label))
            .collect_vec();
        let conditions = |case: &&Measured| {
            let mut all = case
                .record
                .conditions_of(case.case, |label| !shown.contains(&label));
            if are_kernels {
                all = all.without(Fact::Kernel).without(Fact::Patches);
            }
            (case.source, all)
        };
        let columns = cases.iter().map(conditions).collect_vec();
        let differences = columns
            .iter()
            .flat_map(|(_, other)| columns[0].1.mismatches(other));
        let with_values = |name: String| {
            let value =
                |(source, all): &(usize, KeyValues)| (*source, all.get(&name).map(String::from));
            let values = columns.iter().map(value).collect();
            (name, values)
        };
        differences
            .map(|difference| difference.name)
            .unique()
            .map(with_values)
            .collect()
    }
}

fn role(case: &Measured, key: Key, headline: Key) -> Role {
    let has_wire_packets = case
        .arms
        .iter()
        .any(|arm| arm.has(Key::CPU_PER_WIRE_PACKET));
    let whole_cost = match case.unit() {
        _ if has_wire_packets => Some(Key::CPU_PER_WIRE_PACKET),
        Unit::Ns => Some(Key::CPU_PER_PACKET),
        // It is the same figure as the throughput.
        Unit::Instructions => None,
    };
    let is_tested = key == case.throughput()
        || Some(key) == whole_cost
        || (TESTED.contains(&(key.metric, key.stat))
            && (key.side, key.stat) != (Side::Sender, Stat::Mean));
    if key == headline {
        Role::Headline
    } else if is_tested {
        Role::Further
    } else {
        Role::Listed
    }
}

/// For each of `first`, the one of `others` with equal settings. Failing any, and if there are equally
/// many, the one in the same place. Cases at different distances are never matched.
fn counterparts(cases: &[Measured], first: &[usize], others: &[usize]) -> Counterparts {
    let by_settings = |&before: &usize| {
        let wanted = settings(&cases[before]);
        others.iter().copied().find(|&after| {
            are_equally_far(&cases[before], &cases[after]) && settings(&cases[after]) == wanted
        })
    };
    let found: Counterparts = first.iter().map(by_settings).collect();
    if found.iter().any(Option::is_some) || first.len() != others.len() {
        return found;
    }
    let by_place = |(&before, &after): (&usize, &usize)| {
        are_equally_far(&cases[before], &cases[after]).then_some(after)
    };
    first.iter().zip(others).map(by_place).collect()
}

/// What keeps the two nearest cases of two results apart.
fn what_parts(cases: &[Measured], places: [&[usize]; 2], names: [&str; 2]) -> String {
    let differences = |(a, b): (&Measured, &Measured)| {
        let mut all = settings(a).mismatches(&settings(b));
        let mut add = |name: &str, of: &dyn Fn(&Measured) -> String| {
            all.push(model::Mismatch {
                name: name.into(),
                first: of(a),
                second: of(b),
            });
        };
        if !are_equally_far(a, b) {
            let distance = |case: &Measured| case.distance.map_or(0.0, |distance| distance.value);
            add("the distance between the CPUs", &|case| {
                format!("{:.0} ns", distance(case))
            });
        }
        if a.arms.iter().all(|arm| b.labelled(arm.label()).is_none()) {
            add("the list of arms", &|case| {
                case.arms.iter().map(Summary::label).join(",")
            });
        }
        all
    };
    let pairs = places[0]
        .iter()
        .flat_map(|&a| places[1].iter().map(move |&b| (&cases[a], &cases[b])));
    let fewest = pairs
        .map(differences)
        .min_by_key(Vec::len)
        .unwrap_or_default();
    let in_words = |model::Mismatch {
                        name,
                        first,
                        second,
                    }| {
        format!(
            "{name} is {first} in {} and {second} in {}",
            names[0], names[1]
        )
    };
    fewest.into_iter().map(in_words).join("; ")
}

/// What must be equal in two cases for one to be the other's counterpart.
fn settings(case: &Measured) -> KeyValues {
    case.shown_params.without("kernel").without("distance")
}

fn have_like_windows(a: &Measured, b: &Measured, key: Key) -> bool {
    a.windows.origin_of(key).is_like(b.windows.origin_of(key))
}

fn state_of_core(case: &Measured) -> String {
    match case.windows.origin.gauged() {
        Some(gauged) if gauged.used == Used::Quiet => "quiet".into(),
        Some(gauged) => format!("shared ({}% quiet)", (100.0 * gauged.quiet_share).floor()),
        None => "not gauged".into(),
    }
}

fn are_equally_far(a: &Measured, b: &Measured) -> bool {
    match (a.distance, b.distance) {
        (Some(a), Some(b)) => is_same_distance(a.value, b.value),
        _ => true,
    }
}
