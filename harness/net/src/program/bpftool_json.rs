//! A map's contents as `bpftool map dump -j` has them, which `--map-file` reads.

use anyhow::Result;
use serde::{Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};

use super::maps::Contents;

#[derive(Serialize)]
#[serde(untagged)]
enum Entry<'a> {
    Plain {
        key: Hex<'a>,
        value: Hex<'a>,
    },
    PerCpu {
        key: Hex<'a>,
        values: Vec<CpuValue<'a>>,
    },
}

#[derive(Serialize)]
struct CpuValue<'a> {
    cpu: usize,
    value: Hex<'a>,
}

struct Hex<'a>(&'a [u8]);

impl Serialize for Hex<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(self.0.iter().map(|byte| format!("{byte:#04x}")))
    }
}

/// It is text, since a tree of JSON values would take kilobytes for each entry.
pub fn of(map: &Contents) -> Result<Box<RawValue>> {
    let entries = map.entries().map(|(key, value)| {
        let key = Hex(key);
        if !map.is_per_cpu {
            let value = Hex(value);
            return Entry::Plain { key, value };
        }
        let values = value.chunks(map.value_bytes).map(Hex).enumerate();
        let values = values.map(|(cpu, value)| CpuValue { cpu, value }).collect();
        Entry::PerCpu { key, values }
    });
    Ok(to_raw_value(&Vec::from_iter(entries))?)
}
