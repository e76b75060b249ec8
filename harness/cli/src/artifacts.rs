//! `--capture` and `--dump-maps`: the files that a run writes beside its result.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Result;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use hookbench_base::files::{self, Destination, FileKind};
use hookbench_base::terminal;
use hookbench_measure::engine::{Artifact, Observer};
use hookbench_net::pcap::{self, OutputFrame};
use hookbench_net::program::maps::Dump;
use hookbench_record::Record;
use hookbench_record::model::{ArmName, KeyValues};

#[derive(Debug, Clone, clap::Args)]
pub struct ArtifactArgs {
    /// Save the first frames that left the program in each arm, as pcapng
    #[arg(
        long,
        conflicts_with = "dev",
        value_name = "FILE.pcap",
        help_heading = "Output"
    )]
    pub capture: Option<PathBuf>,
    /// Give each arm maps of its own, and save them after the run
    #[arg(long, value_name = "FILE.json", help_heading = "Output")]
    pub dump_maps: Option<PathBuf>,
}

const DUMP: FileKind = FileKind {
    name: "a file from --dump-maps",
    matches: |path| {
        let parse = serde_json::from_reader::<_, Vec<HashMap<String, IgnoredAny>>>;
        let arms = files::open(path).ok().and_then(|text| parse(text).ok());
        arms.is_some_and(|arms| {
            arms.first()
                .is_some_and(|arm| arm.contains_key("not_dumped"))
        })
    },
};

/// Gathers the artifacts, and passes everything else on.
pub struct Collector<'a> {
    observer: &'a mut dyn Observer,
    capture: Option<Destination>,
    dump: Option<Destination>,
    frames: Vec<(String, Vec<OutputFrame>)>,
    dumps: Vec<Value>,
}

impl<'a> Collector<'a> {
    pub fn new(args: &ArtifactArgs, observer: &'a mut dyn Observer) -> Result<Self> {
        let to = |path: &Option<PathBuf>, kind| {
            path.as_ref()
                .map(|path| Destination::new(path, kind))
                .transpose()
        };
        Ok(Self {
            observer,
            capture: to(&args.capture, pcap::CAPTURE)?,
            dump: to(&args.dump_maps, DUMP)?,
            frames: Vec::new(),
            dumps: Vec::new(),
        })
    }

    /// A file for which nothing was collected is left as it is.
    pub fn save(self) -> Result<()> {
        if let Some(destination) = self.capture
            && !self.frames.is_empty()
        {
            destination.write(&pcap::write_by_interface(&self.frames)?)?;
            let path = destination.path.display();
            terminal::note(format_args!("saved the frames in {path}"));
        }
        if let Some(destination) = self.dump
            && !self.dumps.is_empty()
        {
            destination.write((serde_json::to_string(&self.dumps)? + "\n").as_bytes())?;
            let path = destination.path.display();
            terminal::note(format_args!("saved the maps in {path}"));
        }
        Ok(())
    }
}

impl Observer for Collector<'_> {
    fn progress(&mut self, fraction: f64, doing: String) {
        self.observer.progress(fraction, doing);
    }

    fn checkpoint(&mut self, record: &dyn Fn() -> Record) -> Result<()> {
        self.observer.checkpoint(record)
    }

    fn artifact(&mut self, params: &KeyValues, arm: &ArmName, artifact: Artifact) {
        match artifact {
            Artifact::Frames(frames) => {
                let mut name = arm.to_string();
                for (setting, value) in params.iter() {
                    name += &format!(" {setting}={value}");
                }
                self.frames.push((name, frames));
            }
            Artifact::Maps(dump) => self.dumps.push(as_json(params, arm, dump)),
        }
    }
}

/// Each map is laid out as `bpftool map dump -j` has it, which `--map-file` reads.
fn as_json(params: &KeyValues, arm: &ArmName, dump: Dump) -> Value {
    let in_hex =
        |bytes: &[u8]| -> Value { bytes.iter().map(|byte| format!("{byte:#04x}")).collect() };
    let mut maps = serde_json::Map::new();
    for (name, map) in dump.maps {
        let mut entries = Vec::new();
        for (key, values) in map.entries() {
            entries.push(if map.is_per_cpu {
                let of_cpu = |(cpu, value)| json!({ "cpu": cpu, "value": in_hex(value) });
                let values: Value = values
                    .chunks(map.value_bytes)
                    .enumerate()
                    .map(of_cpu)
                    .collect();
                json!({ "key": in_hex(key), "values": values })
            } else {
                json!({ "key": in_hex(key), "value": in_hex(values) })
            });
        }
        maps.insert(name, entries.into());
    }
    json!({ "params": params, "arm": arm, "maps": maps, "not_dumped": dump.unread })
}
