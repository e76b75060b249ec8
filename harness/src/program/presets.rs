//! What a user puts into a program before it runs: globals, map entries and tail calls.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value as Json;

use super::elf::{self, TailCall};
use super::{Object, value};
use crate::error::usage;

#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct MapEntry {
    pub map: String,
    pub key: String,
    /// One value, or one for each CPU.
    pub values: Vec<String>,
}

/// Values stay text until the size of their place is known.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Presets {
    pub globals: Vec<(String, String)>,
    pub entries: Vec<MapEntry>,
    pub tail_calls: Vec<TailCall>,
    pub map_sizes: Vec<(String, u32)>,
    /// The device that `@redirect` stands for, where there is a second link.
    pub redirect_ifindex: Option<u32>,
}

impl Presets {
    /// `NAME=VALUE`
    pub fn add_global(&mut self, text: &str) -> Result<()> {
        let (name, value) = text
            .split_once('=')
            .with_context(|| format!("`{text}` is not NAME=VALUE"))?;
        self.globals.push((name.trim().into(), value.trim().into()));
        Ok(())
    }

    /// `MAP[KEY]=VALUE`
    pub fn add_entry(&mut self, text: &str) -> Result<()> {
        let [map, key, value] = indexed(text, "MAP[KEY]=VALUE")?;
        self.entries.push(MapEntry {
            map,
            key,
            values: vec![value],
        });
        Ok(())
    }

    /// `MAP[INDEX]=FUNCTION`
    pub fn add_tail_call(&mut self, text: &str) -> Result<()> {
        let [map, index, function] = indexed(text, "MAP[INDEX]=FUNCTION")?;
        let index = index
            .parse()
            .with_context(|| format!("the index in `{text}`"))?;
        self.tail_calls.push(TailCall {
            map,
            index,
            function,
        });
        Ok(())
    }

    /// `MAP=ENTRIES`
    pub fn add_map_size(&mut self, text: &str) -> Result<()> {
        let (map, entries) = text
            .split_once('=')
            .with_context(|| format!("`{text}` is not MAP=ENTRIES"))?;
        let entries = entries
            .trim()
            .parse()
            .with_context(|| format!("the size in `{text}`"))?;
        self.map_sizes.push((map.trim().into(), entries));
        Ok(())
    }

    /// Lines of `NAME=VALUE` and `MAP[KEY]=VALUE`, or bpftool's JSON dump of `map`.
    pub fn add_file(&mut self, map: Option<&str>, text: &str) -> Result<()> {
        ensure!(
            !text.trim().is_empty(),
            "the file is empty, as a dump that failed would be"
        );
        if text.trim_start().starts_with(['[', '{']) {
            let dump = serde_json::from_str(text).context("the JSON is damaged or cut short")?;
            return self.add_dump(map, &dump);
        }
        for (number, line) in text
            .split_terminator('\n')
            .flat_map(|l| l.trim_end().split('\r'))
            .enumerate()
        {
            let line = line.split('#').next().unwrap_or_default().trim();
            let added = match (line, map) {
                ("", _) => continue,
                _ if line.contains('[') => self.add_entry(line),
                (_, Some(map)) => match line.split_once('=') {
                    Some((key, value)) => self.add_entry(&format!("{map}[{key}]={value}")),
                    None => Err(anyhow::anyhow!(
                        "`{line}` is not KEY=VALUE; for a dump, give bpftool -j"
                    )),
                },
                _ => self.add_global(line),
            };
            added.with_context(|| format!("line {}", number + 1))?;
        }
        Ok(())
    }

    fn add_dump(&mut self, map: Option<&str>, dump: &Json) -> Result<()> {
        for item in dump
            .as_array()
            .map_or(std::slice::from_ref(dump), Vec::as_slice)
        {
            // bpftool wraps each map like this when several match.
            if let Some(elements) = item.get("elements") {
                self.add_dump(map.or(item["name"].as_str()), elements)?;
                continue;
            }
            let map = map.context("this dump doesn't name its map: give it as MAP=FILE")?;
            let values = match item["values"].as_array() {
                Some(per_cpu) => per_cpu.iter().map(|cpu| dumped(&cpu["value"])).collect(),
                // An empty slot of a devmap or the like.
                None if item["value"].get("error").is_some() => continue,
                None => dumped(&item["value"]).map(|value| vec![value]),
            };
            self.entries.push(MapEntry {
                map: map.into(),
                key: dumped(&item["key"])?,
                values: values?,
            });
        }
        Ok(())
    }

    pub(super) fn encode(&self, text: &str, size: usize) -> Result<Vec<u8>> {
        // To the kernel, ifindex 0 is no device.
        let ifindex = self.redirect_ifindex.unwrap_or(0);
        value::encode(&text.replace("@redirect", &ifindex.to_string()), size)
    }

    /// Each global as its section, its offset there and its bytes.
    pub(super) fn globals_for(&self, object: &Object) -> Result<Vec<(String, usize, Vec<u8>)>> {
        let known = elf::globals(&object.bytes)?;
        let place = |(name, text): &(String, String)| {
            let Some(global) = known.iter().find(|global| global.name == *name) else {
                let names: Vec<&str> = known.iter().map(|global| global.name.as_str()).collect();
                return Err(usage(format!(
                    "{} has no global named {name} (it has: {})",
                    object.name,
                    names.join(", ")
                )));
            };
            let bytes = self
                .encode(text, global.size)
                .map_err(|e| usage(format!("global {name}: {e:#}")))?;
            Ok((global.section.clone(), global.offset, bytes))
        };
        self.globals.iter().map(place).collect()
    }
}

fn indexed(text: &str, form: &str) -> Result<[String; 3]> {
    let parts = text.split_once('[').and_then(|(map, rest)| {
        let (key, rest) = rest.split_once(']')?;
        Some([map, key, rest.trim_start().strip_prefix('=')?].map(|part| part.trim().to_string()))
    });
    parts.with_context(|| format!("`{text}` is not {form}"))
}

/// A dumped key or value, in our own syntax.
fn dumped(json: &Json) -> Result<String> {
    let byte = |json: &Json| u8::from_str_radix(json.as_str()?.strip_prefix("0x")?, 16).ok();
    let bytes = json
        .as_array()
        .and_then(|bytes| bytes.iter().map(byte).collect::<Option<Vec<u8>>>());
    match (bytes, json) {
        (Some(bytes), _) => Ok(format!("hex:{}", value::hex(&bytes))),
        (_, Json::Number(number)) => Ok(number.to_string()),
        _ => bail!(
            "a key or value in this dump has no raw bytes: make it with `bpftool map dump -j`"
        ),
    }
}
