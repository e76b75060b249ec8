//! Text by key, for showing it and for telling where two results differ.

use std::collections::BTreeMap;
use std::fmt::Display;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// The values are for people to read, and are never parsed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct KeyValues<K: Ord = String>(BTreeMap<K, String>);

/// A key for which two [`KeyValues`] have different values.
pub struct Mismatch {
    pub name: String,
    pub first: String,
    pub second: String,
}

impl<K: Ord> Default for KeyValues<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Clone + Display> KeyValues<K> {
    pub fn get(&self, key: impl Into<K>) -> Option<&str> {
        self.0.get(&key.into()).map(String::as_str)
    }

    pub fn has(&self, key: impl Into<K>) -> bool {
        self.get(key).is_some()
    }

    pub fn set(&mut self, key: impl Into<K>, value: impl Display) {
        self.0.insert(key.into(), value.to_string());
    }

    pub fn set_if_some(&mut self, key: impl Into<K>, value: Option<impl Display>) {
        if let Some(value) = value {
            self.set(key, value);
        }
    }

    pub fn without(&self, key: impl Into<K>) -> Self {
        let mut rest = self.clone();
        rest.0.remove(&key.into());
        rest
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &str)> {
        self.0.iter().map(|(key, value)| (key, value.as_str()))
    }

    /// With each key as text, and so in alphabetical order.
    pub fn by_name(&self) -> KeyValues {
        let named = |(key, value): (&K, &str)| (key.to_string(), value.into());
        KeyValues(self.iter().map(named).collect())
    }

    /// Where both have a key, `other`'s value wins.
    pub fn merge(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    /// The entries that all of them have, with the same value.
    pub fn shared_by(all: impl IntoIterator<Item = Self>) -> Self {
        let intersection = |mut shared: Self, other: Self| {
            shared
                .0
                .retain(|key, value| other.0.get(key) == Some(value));
            shared
        };
        all.into_iter().reduce(intersection).unwrap_or_default()
    }

    /// The entries whose keys `other` lacks.
    pub fn not_in(&self, other: &Self) -> Self {
        let mut rest = self.clone();
        rest.0.retain(|key, _| !other.0.contains_key(key));
        rest
    }

    pub fn mismatches(&self, other: &Self) -> Vec<Mismatch> {
        let keys = self.0.keys().merge(other.0.keys()).dedup();
        let mismatch = |key: &K| {
            let [first, second] = [self, other].map(|side| side.get(key.clone()));
            (first != second).then(|| Mismatch {
                name: key.to_string(),
                first: first.unwrap_or("absent").into(),
                second: second.unwrap_or("absent").into(),
            })
        };
        keys.filter_map(mismatch).collect()
    }
}
