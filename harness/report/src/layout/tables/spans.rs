//! The percentiles of a case's times.

use itertools::Itertools;
use strum::VariantArray;

use crate::analysis::{Arm, Case, Linearization};
use crate::layout::document::{Block, Table};
use crate::layout::names::{cache_state, titled, with_notes};
use crate::layout::numbers::{self, number, or_missing};
use crate::layout::windows::in_brief;
use hookbench_record::model::{Fact, Key, Metric, Side, Stat, Verdict};

pub const SHOWN: [Stat; 3] = [Stat::P50, Stat::P90, Stat::P99];

/// The percentiles of a few sides and metrics, each under its heading.
struct Percentiles {
    table: Table,
    keys: Vec<Key>,
}

impl Percentiles {
    fn new(title: String, groups: [(String, Side, Metric); 2]) -> Self {
        let mut table = Table::new(title, "arm");
        let mut keys = Vec::new();
        for (heading, side, metric) in groups {
            table = table.grouped_columns(&heading, SHOWN);
            keys.extend(SHOWN.map(|stat| Key { side, metric, stat }));
        }
        Self { table, keys }
    }

    fn of_entry(case: &Case) -> Self {
        let groups = Side::BOTH.map(|side| (side.to_string(), side, Metric::Entry));
        Self::new(title_of_span(case, Metric::Entry), groups)
    }

    /// A row of figures, and a row of their margins.
    fn add(&mut self, name: impl ToString, cells: impl Fn(Key) -> [String; 2]) {
        let (figures, margins): (Vec<_>, Vec<_>) =
            self.keys.iter().map(|&key| cells(key).into()).unzip();
        self.table.row(name.to_string(), figures);
        self.table.margin_row(margins);
    }

    fn add_arm(&mut self, arm: &Arm) {
        self.add(&arm.label, |key| numbers::cells(arm.get(key)));
    }

    fn add_cost(&mut self, linearization: &Linearization) {
        let name = if linearization.is_estimate {
            "linearization (est.)"
        } else {
            "linearization cost"
        };
        self.add(name, |key| {
            numbers::difference_cells(linearization.cost(key))
        });
    }
}

fn title_of_span(case: &Case, metric: Metric) -> String {
    let end = match metric {
        Metric::Entry => "first instruction",
        _ => "the program's return",
    };
    titled(
        format!("{metric}, {} per skb: tracepoint to {end}", case.unit),
        [case],
    )
}

/// Both sides with and without the copy, as in the table that was first posted to netdev.
pub fn of_the_copy(case: &Case) -> Option<Block> {
    let Some(linearization) = &case.linearization else {
        return entry(case);
    };
    let mut all = Percentiles::of_entry(case);
    for arm in linearization
        .arms
        .iter()
        .filter_map(|label| case.labelled(label))
    {
        let figures = all.keys.iter().map(|&key| numbers::value(arm.get(key)));
        all.table.row(&arm.label, figures);
    }
    all.add_cost(linearization);
    all.table.into_block()
}

pub fn entry(case: &Case) -> Option<Block> {
    let mut all = Percentiles::of_entry(case);
    for arm in &case.arms {
        all.add_arm(arm);
    }
    for control in case.arms.iter().filter(|arm| arm.label.is_null_control()) {
        if let Some(first) = case
            .arms
            .iter()
            .find(|arm| arm.label.arm == control.label.arm)
        {
            let name = format!("null: {}", control.label);
            all.add(name, |key| {
                numbers::difference_cells(control.minus(first, key))
            });
        }
    }
    if let Some(linearization) = &case.linearization {
        all.add_cost(linearization);
    }
    all.table.into_block()
}

pub fn total(case: &Case) -> Option<Block> {
    let mut table = Table::new(title_of_span(case, Metric::Total), "arm");
    let receivers = SHOWN.map(|stat| Key::receiver(Metric::Total, stat));
    let keys = [&receivers[..], &[Key::sender(Metric::Total, Stat::P50)]].concat();
    for key in &keys {
        table = table.grouped_columns(&key.side.to_string(), [&key.stat.to_string(), "+/-"]);
    }
    for arm in &case.arms {
        table.row(
            &arm.label,
            keys.iter().flat_map(|&key| numbers::cells(arm.get(key))),
        );
    }
    table.into_block()
}

pub fn latency(case: &Case) -> Option<Block> {
    let pacing = match case.params.rate {
        Some(rate) => format!("open-loop at {rate}/s"),
        None => "unpaced, so with queueing".into(),
    };
    let title = format!("application latency, {}: {pacing}", case.unit);
    let place = match case.facts.get(Fact::LatencyCpus) {
        Some(cpus) => Some(format!("on {cpus} CPUs")),
        None => cache_state([case]),
    };
    let title = with_notes(title, [place, in_brief([case.origin_of(Key::ONEWAY)])]);
    let groups = [
        (Side::Sender, Metric::Rtt),
        (Side::Receiver, Metric::Oneway),
    ];
    let mut all = Percentiles::new(
        title,
        groups.map(|(side, metric)| (metric.to_string(), side, metric)),
    );
    for arm in &case.arms {
        all.add_arm(arm);
    }
    all.table.into_block()
}

pub fn by_verdict(case: &Case) -> Option<Block> {
    let title = format!("receiver's total by verdict, {} per skb", case.unit);
    let mut table = Table::new(titled(title, [case]), "arm").columns(["verdict"]);
    for stat in SHOWN {
        table = table.columns([&stat.to_string(), "+/-"]);
    }
    for (arm, &verdict) in case.arms.iter().cartesian_product(Verdict::VARIANTS) {
        let figures = SHOWN.map(|stat| arm.get(Key::receiver(Metric::TotalOf(verdict), stat)));
        if figures[0].is_some() {
            let cells = figures.into_iter().flat_map(numbers::cells);
            table.row(&arm.label, [verdict.to_string()].into_iter().chain(cells));
        }
    }
    table.into_block()
}

pub fn per_cpu(case: &Case) -> Option<Block> {
    let title = format!("receiver per CPU, {} per skb: all rounds pooled", case.unit);
    let mut table = Table::new(titled(title, [case]), "arm")
        .columns(["CPU", "skbs"])
        .grouped_columns("entry", ["p50", "p99"])
        .grouped_columns("total", ["p50", "p99"]);
    for arm in &case.arms {
        for on in &arm.per_cpu {
            let times = on
                .entry
                .into_iter()
                .chain(on.total)
                .map(|time| or_missing(time.map(number)));
            let cells = [on.cpu.to_string(), number(on.skbs as f64)];
            table.row(&arm.label, cells.into_iter().chain(times));
        }
    }
    table.into_block()
}
