//! `--capture` and `--dump-maps`: the files that a run writes beside its result.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use hookbench_base::files::{self, Destination, FileKind};
use hookbench_base::terminal;
use hookbench_measure::engine::{Artifact, Observer};
use hookbench_net::pcap::{self, OutputFrame};
use hookbench_net::program::{bpftool_json, maps::Dump};
use hookbench_record::Record;
use hookbench_record::model::{ArmName, KeyValues};

#[derive(Debug, Clone, clap::Args)]
pub struct ArtifactArgs {
    /// Save the first frames that left the program in each arm, as pcapng
    #[arg(
        long,
        hide_short_help = true,
        conflicts_with = "dev",
        value_name = "FILE.pcap",
        help_heading = "Output"
    )]
    pub capture: Option<PathBuf>,
    /// Give each arm maps of its own, and save them after the run
    #[arg(
        long,
        hide_short_help = true,
        value_name = "FILE.json",
        help_heading = "Output"
    )]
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

#[derive(Serialize)]
struct SavedDump {
    params: KeyValues,
    arm: ArmName,
    maps: BTreeMap<String, Box<RawValue>>,
    not_dumped: BTreeMap<String, String>,
}

impl SavedDump {
    fn of((params, arm, dump): (KeyValues, ArmName, Dump)) -> Result<Self> {
        let mut maps = BTreeMap::new();
        for (name, map) in dump.maps {
            maps.insert(name, bpftool_json::of(&map)?);
        }
        Ok(Self {
            params,
            arm,
            maps,
            not_dumped: dump.unread,
        })
    }
}

/// Gathers the artifacts, and passes everything else on.
pub struct Collector<'a> {
    observer: &'a mut dyn Observer,
    capture: Option<Destination>,
    dump: Option<Destination>,
    frames: Vec<(String, Vec<OutputFrame>)>,
    dumps: Vec<(KeyValues, ArmName, Dump)>,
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
            let arms: Result<Vec<_>> = self.dumps.into_iter().map(SavedDump::of).collect();
            destination.write((serde_json::to_string(&arms?)? + "\n").as_bytes())?;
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
            Artifact::Maps(dump) => self.dumps.push((params.clone(), arm.clone(), dump)),
        }
    }
}
