//! The linearization cost: what `entry` is with the copy, less what it is without.

use std::collections::BTreeMap;

use super::numbers::{self, number, percent};
use super::{Analysed, NOTABLE, setup};
use crate::model::{Facts, Hook, Key, Label, Method, Metric, Side, Stat, Unit, param};
use crate::stats::{Answer, Difference, Estimate, Summary, Uncertainty};

/// The arm without the copy may still copy this share of the packets that lie beyond a percentile.
/// With more, the percentile is partly one of copies.
const TOLERATED_SHARE_OF_TAIL: f64 = 0.2;

/// The two arms whose difference is the cost.
#[derive(Clone, Copy)]
pub(super) struct Linearization<'c> {
    copying: &'c Summary<'c>,
    sparing: &'c Summary<'c>,
}

impl<'c> Linearization<'c> {
    pub fn of(case: &'c Analysed) -> Option<Self> {
        Self::among(case, &case.arms)
    }

    /// In the rounds in which the machine ran slower.
    pub fn when_slow(case: &'c Analysed) -> Option<Self> {
        Self::among(case, &case.slow_arms)
    }

    /// Where `xdpgeneric-nolinear` can't run, `cls_bpf` stands in for it.
    fn among(case: &Analysed, arms: &'c [Summary<'c>]) -> Option<Self> {
        let find = |hook: Hook| {
            arms.iter()
                .find(|summary| *summary.label() == Label::of(hook))
        };
        let was_skipped = case.case.skipped(Hook::XdpgenericNolinear);
        let sparing = if was_skipped {
            Hook::ClsBpf
        } else {
            Hook::XdpgenericNolinear
        };
        Some(Self {
            copying: find(Hook::Xdpgeneric)?,
            sparing: find(sparing)?,
        })
    }

    pub fn labels(self) -> [&'c Label; 2] {
        [self.copying.label(), self.sparing.label()]
    }

    pub fn is_estimate(self) -> bool {
        self.sparing.label().arm == Hook::ClsBpf.into()
    }

    pub fn method(self) -> Option<Method> {
        self.sparing.arm.method
    }

    pub fn cost(self, side: Side, stat: Stat) -> Option<Difference> {
        if self.is_estimate() && self.never_copied(side) {
            return None;
        }
        Analysed::difference(
            self.copying,
            self.sparing,
            Key {
                side,
                metric: Metric::Entry,
                stat,
            },
        )
    }

    /// An estimate would then be only the difference between the two hooks' dispatch.
    fn never_copied(self, side: Side) -> bool {
        self.copying
            .counts(side)
            .is_some_and(|counts| counts.share(counts.copied) <= NOTABLE)
    }

    /// The receiver's median.
    pub fn headline(self) -> Option<Difference> {
        self.cost(Side::Receiver, Stat::P50)
    }

    pub fn row_name(self) -> &'static str {
        if self.is_estimate() {
            "linearization (est.)"
        } else {
            "linearization cost"
        }
    }

    pub fn how_it_is_made(self) -> String {
        if self.is_estimate() {
            return "With no xdpgeneric-nolinear here, the linearization cost is an estimate: the \
                entry of xdpgeneric minus that of cls_bpf, which doesn't copy. It is off by the \
                difference between the two hooks' dispatch."
                .into();
        }
        let method = self.method().map_or("unknown", <&str>::from);
        format!(
            "The linearization cost is xdpgeneric minus xdpgeneric-nolinear (method: {method}), in \
             the same rounds."
        )
    }
}

/// Whether one of the two is meant not to copy, and copied too much for this figure to show what
/// the other's copy costs.
pub(super) fn is_spoiled(a: &Summary, b: &Summary, key: Key) -> bool {
    let is_a_span = matches!(key.metric, Metric::Entry | Metric::Total);
    let spoils = |sparing: &Summary, copying: &Summary| {
        let counts = sparing.all_counts(key.side);
        let beyond = key.stat.fraction_beyond().unwrap_or(0.5);
        sparing.label().arm == Hook::XdpgenericNolinear.into()
            && copying.label().arm == Hook::Xdpgeneric.into()
            && counts.share(counts.copied) > TOLERATED_SHARE_OF_TAIL * beyond
    };
    is_a_span && (spoils(a, b) || spoils(b, a))
}

/// The sentence with which a case that has the cost begins.
pub(super) fn finding(case: &Analysed) -> Option<String> {
    let linearization = Linearization::of(case)?;
    let Some(cost) = linearization.headline() else {
        if linearization.never_copied(Side::Receiver) {
            return Some("There is no linearization cost: generic XDP had no need to copy.".into());
        }
        let counts = linearization.sparing.counts(Side::Receiver)?;
        return Some(format!(
            "There is no linearization cost to give: xdpgeneric-nolinear still copied {} of the \
             receiver's skbs.",
            percent(counts.share(counts.copied))
        ));
    };
    let subject = if linearization.is_estimate() {
        "By estimate, linearization"
    } else {
        "Linearization"
    };
    let amount = format!("{} {}", numbers::with_margin(cost.estimate), case.unit);
    let mut sentence = match cost.answer() {
        _ if cost.estimate.margin.is_none() => {
            return Some("Too few rounds to tell what linearization costs.".into());
        }
        Answer::Differs => format!("{subject} costs {amount} per skb"),
        Answer::Same => format!("{subject} costs nothing within the margin: {amount} per skb"),
        Answer::CannotTell => {
            format!("The data can't tell what linearization costs: {amount} per skb")
        }
    };
    match case.cache_state() {
        Some(state) => sentence += &format!(" (receiver p50, {state})"),
        None => sentence += " (receiver p50)",
    }
    if let Some(slow) = Linearization::when_slow(case).and_then(Linearization::headline) {
        let rounds = case.stratum.slow.len();
        sentence += &format!(
            ", and {} in {rounds} rounds when the machine changed to a slower speed",
            number(slow.estimate.value)
        );
    }
    Some(sentence + ".")
}

/// A straight line through each set of sizes that were measured in the same rounds. Sizes that
/// were measured one after another get none, as its slope would be partly drift.
pub(super) fn fitted_lines(cases: &[Analysed], unit: Unit) -> Vec<String> {
    let mut sweeps = BTreeMap::<(usize, Facts), Vec<Point>>::new();
    for case in cases {
        if let (Some(job), Some(point)) = (case.case.job, Point::of(case)) {
            sweeps
                .entry((job, case.params().without(param::SIZE)))
                .or_default()
                .push(point);
        }
    }
    sweeps.retain(|_, points| points.len() > 1);
    let mut shared = sweeps
        .keys()
        .next()
        .map(|(_, params)| params.clone())
        .unwrap_or_default();
    for (_, params) in sweeps.keys() {
        shared.keep_shared_with(params);
    }
    let mut sentences = Vec::new();
    for ((_, params), points) in &sweeps {
        let own = setup::title(&params.not_in(&shared));
        let which = if own.is_empty() {
            own
        } else {
            format!(" for {own}")
        };
        sentences.push(format!(
            "A line through the {} sizes{which} gives {}.",
            points.len(),
            fit(points, unit)
        ));
    }
    sentences
}

struct Point {
    size: f64,
    cost: f64,
    uncertainty: Uncertainty,
}

impl Point {
    fn of(case: &Analysed) -> Option<Self> {
        let linearization = Linearization::of(case)?;
        let cost = linearization.headline()?.estimate.value;
        let copying = linearization.copying.series(Key::ENTRY)?;
        let uncertainty = copying
            .minus(linearization.sparing.series(Key::ENTRY)?)
            .uncertainty()?;
        Some(Self {
            size: case.params().get(param::SIZE)? as f64,
            cost,
            uncertainty,
        })
    }
}

/// By least squares. The margins carry the points' own, and say nothing of how well a line fits.
fn fit(points: &[Point], unit: Unit) -> String {
    let count = points.len() as f64;
    let mean_size = points.iter().map(|point| point.size).sum::<f64>() / count;
    let spread: f64 = points
        .iter()
        .map(|point| (point.size - mean_size).powi(2))
        .sum();
    let weighted_sum = |weight: &dyn Fn(&Point) -> f64| {
        let terms: Vec<_> = points
            .iter()
            .map(|point| (weight(point), point.uncertainty))
            .collect();
        let value = points
            .iter()
            .map(|point| weight(point) * point.cost)
            .sum::<f64>();
        (value, Uncertainty::of_sum(&terms).margin())
    };
    let slope_weight = |point: &Point| (point.size - mean_size) / spread;
    let (per_byte, per_byte_margin) = weighted_sum(&slope_weight);
    let (fixed, fixed_margin) =
        weighted_sum(&|point| 1.0 / count - mean_size * slope_weight(point));
    let misses = points
        .iter()
        .map(|point| (fixed + per_byte * point.size - point.cost).abs());
    let fixed = numbers::with_margin(Estimate {
        value: fixed,
        margin: Some(fixed_margin),
    });
    let mut text = format!("{fixed} {unit}, plus {per_byte:.3} +/- {per_byte_margin:.3} a byte");
    if points.len() > 2 {
        text += &format!(
            ", and misses a point by up to {}",
            number(misses.fold(0.0, f64::max))
        );
    }
    text
}
