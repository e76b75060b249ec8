//! The names of figures, as the CSV has them, and their units.

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

/// What the clock counts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Unit {
    #[default]
    Ns,
    Instructions,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Display)]
#[strum(serialize_all = "lowercase")]
pub enum Side {
    Receiver,
    Sender,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Receiver, Self::Sender];

    pub fn other(self) -> Self {
        match self {
            Self::Receiver => Self::Sender,
            Self::Sender => Self::Receiver,
        }
    }
}

/// What a program decided, in XDP's terms.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
    VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Pass,
    Drop,
    Tx,
    Redirect,
    Aborted,
}

impl Verdict {
    /// In the order of `enum xdp_action`.
    pub const BY_XDP_CODE: [Self; 5] = [
        Self::Aborted,
        Self::Drop,
        Self::Pass,
        Self::Tx,
        Self::Redirect,
    ];
}

/// What was measured. docs/results.md lists the stats of each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Display)]
#[strum(serialize_all = "lowercase")]
pub enum Metric {
    Entry,
    Total,
    #[strum(to_string = "total_{0}")]
    TotalOf(Verdict),
    Own,
    Rtt,
    Oneway,
    Skbs,
    Length,
    Verdicts,
    Rate,
    Cost,
    Packets,
    Outcome,
    Events,
    Machine,
    #[strum(serialize = "entry_ratio")]
    EntryRatio,
    #[strum(serialize = "cost_ratio")]
    CostRatio,
}

/// Which number of a metric.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Display)]
#[strum(serialize_all = "snake_case")]
pub enum Stat {
    N,
    Mean,
    P50,
    P90,
    P99,
    #[strum(serialize = "p99.9")]
    P999,
    /// Each round's p50, averaged. Unlike the p50 of all packets, it shows a few slow rounds.
    RoundP50,
    Max,
    Arrived,
    Seen,
    Copied,
    Cloned,
    Nonlinear,
    ShortHeadroom,
    Lost,
    Read,
    #[strum(transparent)]
    Verdict(Verdict),
    Pps,
    Bps,
    FarEndPps,
    PerPacket,
    PerWirePacket,
    CpuPerPacket,
    CpuPerWirePacket,
    CpuDistance,
    Quiet,
    Used,
    Frequency,
    Stolen,
    Measuring,
    Submitted,
    Completed,
    Received,
    FarEnd,
    Offered,
    Delivered,
    Forwarded,
    Returned,
    Redirected,
    Vanished,
}

impl Stat {
    /// Each percentile, with the fraction of the packets that lie at or below it.
    pub const PERCENTILES: [(Self, f64); 4] = [
        (Self::P50, 0.5),
        (Self::P90, 0.9),
        (Self::P99, 0.99),
        (Self::P999, 0.999),
    ];

    /// For a percentile, the fraction of the packets that lie beyond it.
    pub fn fraction_beyond(self) -> Option<f64> {
        let (_, below) = Self::PERCENTILES
            .into_iter()
            .find(|(stat, _)| *stat == self)?;
        Some(1.0 - below)
    }
}

/// Names one figure of an arm.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub side: Side,
    pub metric: Metric,
    pub stat: Stat,
}

impl Key {
    pub const ENTRY: Self = Self::receiver(Metric::Entry, Stat::P50);
    pub const TOTAL: Self = Self::receiver(Metric::Total, Stat::P50);
    pub const ONEWAY: Self = Self::receiver(Metric::Oneway, Stat::P50);
    pub const PER_WIRE_PACKET: Self = Self::receiver(Metric::Cost, Stat::PerWirePacket);
    pub const PER_PACKET: Self = Self::receiver(Metric::Cost, Stat::PerPacket);
    pub const CPU_PER_PACKET: Self = Self::receiver(Metric::Cost, Stat::CpuPerPacket);
    pub const CPU_PER_WIRE_PACKET: Self = Self::receiver(Metric::Cost, Stat::CpuPerWirePacket);
    pub const CPU_DISTANCE: Self = Self::receiver(Metric::Machine, Stat::CpuDistance);
    pub const QUIET: Self = Self::receiver(Metric::Machine, Stat::Quiet);
    pub const USED: Self = Self::receiver(Metric::Machine, Stat::Used);
    pub const FREQUENCY: Self = Self::receiver(Metric::Machine, Stat::Frequency);
    pub const STOLEN: Self = Self::receiver(Metric::Machine, Stat::Stolen);
    pub const MEASURING: Self = Self::receiver(Metric::Machine, Stat::Measuring);
    pub const PPS: Self = Self::receiver(Metric::Rate, Stat::Pps);
    pub const FAR_END_PPS: Self = Self::receiver(Metric::Rate, Stat::FarEndPps);
    pub const BPS: Self = Self::receiver(Metric::Rate, Stat::Bps);
    pub const SUBMITTED: Self = Self::sender(Metric::Packets, Stat::Submitted);
    pub const COMPLETED: Self = Self::sender(Metric::Packets, Stat::Completed);
    pub const RECEIVED: Self = Self::receiver(Metric::Packets, Stat::Received);

    pub const fn receiver(metric: Metric, stat: Stat) -> Self {
        Self {
            side: Side::Receiver,
            metric,
            stat,
        }
    }

    pub const fn sender(metric: Metric, stat: Stat) -> Self {
        Self {
            side: Side::Sender,
            metric,
            stat,
        }
    }

    /// How much an arm delivers. A count of instructions is no time, so it gives only a cost.
    pub fn throughput(clock: Unit) -> Self {
        match clock {
            Unit::Ns => Self::PPS,
            Unit::Instructions => Self::PER_PACKET,
        }
    }

    /// The name of this figure's ratio between two arms, if it is one that reports give.
    pub fn ratio(self) -> Option<Self> {
        let metric = match (self.metric, self.stat) {
            (Metric::Entry, Stat::P50 | Stat::P90 | Stat::P99) => Metric::EntryRatio,
            (Metric::Cost, Stat::CpuPerPacket | Stat::CpuPerWirePacket | Stat::PerPacket) => {
                Metric::CostRatio
            }
            _ => return None,
        };
        Some(Self { metric, ..self })
    }

    pub fn more_is_better(self) -> bool {
        self.metric == Metric::Rate
    }

    pub fn unit(self, clock: Unit) -> FigureUnit {
        if self.stat == Stat::N {
            return FigureUnit::Count;
        }
        match self.metric {
            Metric::Skbs
            | Metric::Verdicts
            | Metric::Packets
            | Metric::Outcome
            | Metric::Events => FigureUnit::Count,
            Metric::EntryRatio | Metric::CostRatio => FigureUnit::Ratio,
            Metric::Length => FigureUnit::Bytes,
            Metric::Rate => FigureUnit::PerSecond,
            Metric::Machine => match self.stat {
                Stat::Quiet | Stat::Used | Stat::Stolen | Stat::Measuring => FigureUnit::Percent,
                Stat::Frequency => FigureUnit::PerSecond,
                _ => FigureUnit::Clock(Unit::Ns),
            },
            Metric::Entry
            | Metric::Total
            | Metric::TotalOf(_)
            | Metric::Own
            | Metric::Rtt
            | Metric::Oneway
            | Metric::Cost => FigureUnit::Clock(clock),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Display)]
#[strum(serialize_all = "lowercase")]
pub enum FigureUnit {
    #[strum(transparent)]
    Clock(Unit),
    Count,
    Bytes,
    #[strum(serialize = "1/s")]
    PerSecond,
    Percent,
    Ratio,
}
