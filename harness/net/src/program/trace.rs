//! The log of a program that writes down its way, and its sites in the source's terms.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::Result;
use libbpf_rs::{MapCore, MapHandle};

use super::Linked;
use crate::sys::{Mapping, bpf};
use hookbench_record::model::SourceLine;
use hookbench_rewrite::btf::Btf;
use hookbench_rewrite::bytecode::Line;
use hookbench_rewrite::bytecode::trace::{Detail, ENTRIES, Entry, Site, Tracer};
use hookbench_rewrite::lines::source_line;

pub struct Trace {
    map: MapHandle,
    memory: Mapping,
    pub sites: Vec<Site>,
    lines: BTreeMap<Line, SourceLine>,
}

impl Trace {
    pub(super) fn new() -> Result<Self> {
        let (map, memory) = bpf::mapped_value((1 + ENTRIES) * size_of::<Entry>())?;
        Ok(Self {
            map,
            memory,
            sites: Vec::new(),
            lines: BTreeMap::new(),
        })
    }

    pub(super) fn tracer(&self, linked: &Linked, detail: Detail) -> Tracer {
        let maps = linked.maps.iter();
        Tracer {
            fd: self.map.as_fd().as_raw_fd(),
            detail,
            key_bytes: maps
                .map(|map| (map.fd, map.handle.key_size() as usize))
                .collect(),
            sites: Vec::new(),
        }
    }

    pub(super) fn set_sites(&mut self, sites: Vec<Site>, btf: Option<&Btf>) {
        for site in &sites {
            if let (Site::Block { lines, .. }, Some(btf)) = (site, btf) {
                let known = lines
                    .iter()
                    .filter_map(|&line| Some((line, source_line(line, btf)?)));
                self.lines.extend(known);
            }
        }
        self.sites = sites;
    }

    /// The entries since they were last taken. Of a very long run, the last ones.
    pub fn take(&self) -> Vec<Entry> {
        let mut count = [0; size_of::<u64>()];
        self.memory.read(0, &mut count);
        self.memory.write(0, &0u64.to_ne_bytes());
        let count = u64::from_ne_bytes(count) as usize;
        let mut entries = bytemuck::zeroed_vec(count.min(ENTRIES));
        self.memory
            .read(size_of::<Entry>(), bytemuck::cast_slice_mut(&mut entries));
        if count > ENTRIES {
            entries.rotate_left(count % ENTRIES);
        }
        entries
    }

    pub fn site(&self, entry: &Entry) -> &Site {
        &self.sites[entry.site as usize]
    }

    pub fn source(&self, line: Line) -> Option<&SourceLine> {
        self.lines.get(&line)
    }

    /// None unless the site is a block.
    pub fn lines_of<'t>(
        &'t self,
        site: &'t Site,
    ) -> impl DoubleEndedIterator<Item = &'t SourceLine> {
        let lines = match site {
            Site::Block { lines, .. } => &lines[..],
            _ => &[],
        };
        lines.iter().filter_map(|&line| self.source(line))
    }
}
