//! Instruments a program to record its execution trace, and maps the trace back to source lines.

use std::collections::BTreeMap;

use anyhow::Result;
use libbpf_rs::MapHandle;

use super::{Instance, ProgramConfig};
use crate::sys::{Mapping, bpf};
use crate::testbed::Netns;
use hookbench_record::model::{Form, SourceLine};
use hookbench_rewrite::bytecode::trace::{
    ENTRIES, INNER_MAP, TraceDetail, TraceEntry, TraceSite, Tracer,
};
use hookbench_rewrite::bytecode::{LineInfo, adapter::AddedOps, deterministic::HelperStubs};
use hookbench_rewrite::{Selection, lines::source_line};

pub struct Trace {
    _map: MapHandle,
    /// The map's value: a count, and then a ring of entries.
    memory: Mapping,
    pub sites: Vec<TraceSite>,
    lines: BTreeMap<LineInfo, SourceLine>,
}

impl Instance {
    /// An instance for `check`, with its nondeterministic helpers replaced. It records a trace only
    /// if given a `detail`.
    pub fn deterministic(
        selection: &Selection,
        form: Form,
        config: &ProgramConfig,
        netns: &Netns,
        stand_ins: HelperStubs,
        detail: Option<TraceDetail>,
    ) -> Result<(Self, Trace)> {
        let mut instance = Self::rewritten(selection, form, config, netns)?;
        let (map, memory) = bpf::mapped_value((1 + ENTRIES) * size_of::<TraceEntry>())?;
        let mut sites = Vec::new();
        if let Some(detail) = detail {
            let maps = instance.linked.maps.iter();
            let inner = maps
                .clone()
                .filter_map(|map| Some(map.def.inner.as_ref()?.key.bytes));
            let inner = inner
                .filter(|&bytes| bytes > 0)
                .min()
                .map(|bytes| (INNER_MAP, bytes));
            let mut tracer = Tracer {
                fd: bpf::fd(&map),
                detail,
                key_bytes: maps
                    .map(|map| (map.fd, map.def.key.bytes))
                    .chain(inner)
                    .collect(),
                sites,
            };
            instance.instrument(|code, _| tracer.instrument(code))?;
            sites = tracer.sites;
        }
        instance.instrument(|code, _| stand_ins.apply(code))?;
        instance.margins = AddedOps::default();
        let lines = sites.iter().flat_map(block_lines);
        let lines = lines.filter_map(|&line| Some((line, source_line(line, instance.own_btf()?)?)));
        let trace = Trace {
            _map: map,
            memory,
            lines: lines.collect(),
            sites,
        };
        Ok((instance.with_tail_calls()?, trace))
    }
}

impl Trace {
    /// Reads and resets the trace. If the ring has wrapped, only the last entries remain.
    pub fn take(&self) -> Vec<TraceEntry> {
        let mut count = [0; size_of::<u64>()];
        self.memory.read(0, &mut count);
        self.memory.write(0, &0u64.to_ne_bytes());
        let count = u64::from_ne_bytes(count) as usize;
        let mut entries = bytemuck::zeroed_vec(count.min(ENTRIES));
        self.memory.read(
            size_of::<TraceEntry>(),
            bytemuck::cast_slice_mut(&mut entries),
        );
        if count > ENTRIES {
            entries.rotate_left(count % ENTRIES);
        }
        entries
    }

    pub fn site(&self, entry: &TraceEntry) -> &TraceSite {
        &self.sites[entry.site as usize]
    }

    pub fn source(&self, line: LineInfo) -> Option<&SourceLine> {
        self.lines.get(&line)
    }

    /// Empty unless the site is a basic block.
    pub fn lines_of(&self, site: &TraceSite) -> impl DoubleEndedIterator<Item = &SourceLine> {
        let lines = block_lines(site).iter();
        lines.filter_map(|&line| self.source(line))
    }
}

fn block_lines(site: &TraceSite) -> &[LineInfo] {
    match site {
        TraceSite::Block { lines, .. } => lines,
        _ => &[],
    }
}
