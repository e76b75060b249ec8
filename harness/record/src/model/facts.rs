//! Named values as a result file keeps them: text in the file, and typed wherever they decide.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The name of one entry of [`Facts`], and the type of its value.
pub struct Field<T> {
    pub name: &'static str,
    value: PhantomData<T>,
}

// Deriving these would ask the same of `T`.
impl<T> Clone for Field<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Field<T> {}

impl<T> Field<T> {
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            value: PhantomData,
        }
    }
}

/// Entries that this release doesn't know are kept and shown, and decide nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Facts(BTreeMap<String, String>);

impl Facts {
    pub fn get<T: FromStr>(&self, field: Field<T>) -> Option<T> {
        self.text(field.name)?.parse().ok()
    }

    pub fn has<T>(&self, field: Field<T>) -> bool {
        self.0.contains_key(field.name)
    }

    pub fn set<T: Display>(&mut self, field: Field<T>, value: T) {
        self.note(field.name, value);
    }

    /// Does nothing for a setting that doesn't apply.
    pub fn set_if_some<T: Display>(&mut self, field: Field<T>, value: Option<T>) {
        if let Some(value) = value {
            self.set(field, value);
        }
    }

    pub fn without<T>(&self, field: Field<T>) -> Self {
        let mut rest = self.clone();
        rest.0.remove(field.name);
        rest
    }

    pub fn rename(&mut self, name: &str, new_name: String) {
        if let Some(value) = self.0.remove(name) {
            self.0.insert(new_name, value);
        }
    }

    /// Adds an entry that is only for people to read.
    pub fn note(&mut self, name: impl Into<String>, value: impl Display) {
        self.0.insert(name.into(), value.to_string());
    }

    /// An entry as it is written, for showing it.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Names and values, in the order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Adds `other`'s entries, in place of any that have the same name.
    pub fn merge(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    /// The entries that all of them have, with the same value.
    pub fn shared_by(all: impl IntoIterator<Item = Self>) -> Self {
        let keep_shared = |mut shared: Self, other: Self| {
            shared
                .0
                .retain(|name, value| other.0.get(name) == Some(value));
            shared
        };
        all.into_iter().reduce(keep_shared).unwrap_or_default()
    }

    /// Each entry that the two don't share, in the order of the names.
    pub fn differences(&self, other: &Self) -> Vec<Difference> {
        let names: BTreeSet<&String> = self.0.keys().chain(other.0.keys()).collect();
        let mut differences = Vec::new();
        for name in names {
            if self.text(name) != other.text(name) {
                differences.push(Difference {
                    name: name.clone(),
                    first: self.text(name).unwrap_or("absent").into(),
                    second: other.text(name).unwrap_or("absent").into(),
                });
            }
        }
        differences
    }

    /// The entries whose names `other` lacks.
    pub fn not_in(&self, other: &Self) -> Self {
        let mut rest = self.clone();
        rest.0.retain(|name, _| !other.0.contains_key(name));
        rest
    }
}

/// An entry in which two sets of facts differ.
pub struct Difference {
    pub name: String,
    pub first: String,
    pub second: String,
}

/// The settings that make a case, as in the CSV's `params`.
pub mod param {
    use super::Field;
    use crate::model::{
        Cache, Checksum, Generator, Ip, Link, Offloads, ProgramName, Receiver, Switch, TapPath,
        Traffic,
    };

    /// Follows the name of a setting that didn't take effect.
    pub const ASKED: &str = "-asked";

    pub const BASELINE: Field<String> = Field::new("baseline");
    pub const BATCH: Field<usize> = Field::new("batch");
    pub const BUSY_POLL: Field<Switch> = Field::new("busy-poll");
    pub const CACHE: Field<Cache> = Field::new("cache");
    pub const CHECKSUM: Field<Checksum> = Field::new("checksum");
    /// In ns. Only where a case's rounds were at several distances, and are shown apart.
    pub const DISTANCE: Field<u64> = Field::new("distance");
    pub const FLOWS: Field<u32> = Field::new("flows");
    pub const FORWARD: Field<Switch> = Field::new("forward");
    pub const GENERATOR: Field<Generator> = Field::new("generator");
    pub const IP: Field<Ip> = Field::new("ip");
    pub const KERNEL: Field<String> = Field::new("kernel");
    pub const LINK: Field<Link> = Field::new("link");
    pub const MTU: Field<usize> = Field::new("mtu");
    pub const NEED_WAKEUP: Field<Switch> = Field::new("need-wakeup");
    pub const NIC: Field<String> = Field::new("nic");
    pub const OFFLOADS: Field<Offloads> = Field::new("offloads");
    pub const PROGRAM: Field<ProgramName> = Field::new("program");
    pub const RATE: Field<f64> = Field::new("rate");
    pub const RECEIVER: Field<Receiver> = Field::new("receiver");
    pub const SCATTER_GATHER: Field<Switch> = Field::new("scatter-gather");
    pub const SIZE: Field<usize> = Field::new("size");
    pub const TAP_PATH: Field<TapPath> = Field::new("tap-path");
    pub const TC_PROGRAM: Field<String> = Field::new("tc-program");
    pub const THREADS: Field<usize> = Field::new("threads");
    pub const TRAFFIC: Field<Traffic> = Field::new("traffic");
    pub const VLAN: Field<u16> = Field::new("vlan");
}
