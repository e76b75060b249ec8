//! What the marker and the program's instruments counted of one side's skbs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::Histogram;
use crate::model::Verdict;

/// One side's packets during one window with the marker attached.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub counts: Counts,
    pub entry: Histogram,
    pub total: Histogram,
    /// `total` less `entry`, packet by packet. Only where two versions of a program are compared.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own: Option<Histogram>,
    pub length: Histogram,
    /// `total` again, by verdict. Empty where there was only one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub totals: BTreeMap<Verdict, Histogram>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub per_cpu: BTreeMap<u32, Sample>,
}

impl Sample {
    pub fn total_of(&self, verdict: Verdict) -> Option<&Histogram> {
        let is_the_only_one = self
            .counts
            .verdicts()
            .contains(&(verdict, self.counts.seen));
        if is_the_only_one {
            Some(&self.total)
        } else {
            self.totals.get(&verdict)
        }
    }

    /// Unlike [`Self::add`], this takes samples as they are saved, with `totals` and `per_cpu`.
    pub(crate) fn add_window(&mut self, other: &Self) {
        let parts = |verdict| [self.total_of(verdict), other.total_of(verdict)];
        let is_given =
            |verdict: &Verdict| parts(*verdict).iter().flatten().any(|of| !of.is_empty());
        let given = Verdict::VARIANTS.iter().copied().filter(is_given);
        let mut totals = BTreeMap::new();
        if given.clone().count() > 1 {
            let pooled = |verdict| Histogram::pooled(parts(verdict).into_iter().flatten());
            totals.extend(given.map(|verdict| (verdict, pooled(verdict))));
        }
        self.add(other);
        self.totals = totals;
        for (&cpu, sample) in &other.per_cpu {
            self.per_cpu.entry(cpu).or_default().add(sample);
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.counts.add(&other.counts);
        self.entry.add(&other.entry);
        self.total.add(&other.total);
        self.length.add(&other.length);
        if let Some(own) = &other.own {
            self.own.get_or_insert_default().add(own);
        }
        for (&verdict, total) in &other.totals {
            self.totals.entry(verdict).or_default().add(total);
        }
    }
}

macro_rules! counts {
    ($($(#[$doc:meta])* $field:ident),*) => {
        #[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
        pub struct Counts {
            /// Every skb, whether or not it matched the filter. `None` if they weren't counted.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub arrived: Option<u64>,
            $($(#[$doc])* pub $field: u64),*
        }

        impl Counts {
            pub fn add(&mut self, other: &Self) {
                self.arrived = self.arrived.into_iter().chain(other.arrived).reduce(u64::saturating_add);
                $(self.$field = self.$field.saturating_add(other.$field);)*
            }

            pub(super) fn largest(&self) -> u64 {
                self.arrived.unwrap_or(0)$(.max(self.$field))*
            }
        }
    };
}

counts! {
    seen,
    /// Seen by the marker or by the program, but not by both.
    lost,
    copied,
    cloned,
    nonlinear,
    short_headroom,
    /// The program could read only a part of these directly.
    partly_visible,
    vlan_tagged,
    /// More than `seen` where GRO or TSO merged packets.
    wire_packets,
    /// The bytes in front of the frames, summed.
    headroom,
    pass,
    drop,
    tx,
    redirect,
    aborted
}

impl Counts {
    /// `part` as a fraction of the skbs seen.
    pub fn share(&self, part: u64) -> f64 {
        part as f64 / self.seen.max(1) as f64
    }

    /// More than 1 where GRO or TSO merged packets.
    pub fn packets_per_skb(&self) -> f64 {
        self.share(self.wire_packets)
    }

    pub fn verdicts(&self) -> [(Verdict, u64); 5] {
        [
            (Verdict::Pass, self.pass),
            (Verdict::Drop, self.drop),
            (Verdict::Tx, self.tx),
            (Verdict::Redirect, self.redirect),
            (Verdict::Aborted, self.aborted),
        ]
    }
}
