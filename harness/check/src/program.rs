//! One form of the program, loaded with maps of its own and attached to its link.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result};

use crate::case::TestCase;
use crate::effects::Effects;
use crate::link::TestLink;
use crate::mismatch::{GLOBAL_PREFIX, MapDump};
use crate::monitor::Monitor;
use crate::options::CheckOptions;
use hookbench_net::program::events::Buffer;
use hookbench_net::program::live::LargeMaps;
use hookbench_net::program::maps::{self, Layout};
use hookbench_net::program::{Instance, Trace};
use hookbench_net::sys::bpf::Program;
use hookbench_net::testbed::{Device, TcAttachment, UndoStack};
use hookbench_record::model::{Family, Form, Point, Pull};
use hookbench_rewrite::bytecode::trace::{TraceDetail, TraceEntry};

/// Of a perf buffer, for each CPU. It is drained after every packet.
const PERF_PAGES: usize = 16;

/// What one program did with one test case.
pub struct Execution {
    pub effects: Effects,
    pub trace: Vec<TraceEntry>,
    /// Whether the skb was seen to have the scenario's layout.
    pub is_verified: bool,
}

/// Fields drop in order.
pub struct ProgramUnderTest {
    attachments: UndoStack,
    is_on_tun: bool,
    needs_tailroom: bool,
    /// Its ring buffers and perf buffers, by name.
    pub buffers: BTreeMap<String, Buffer>,
    events: Receiver<(String, Vec<u8>)>,
    pub program: Program,
    pub trace: Trace,
    pub instance: Instance,
}

impl ProgramUnderTest {
    pub fn new(
        check: &CheckOptions,
        detail: Option<TraceDetail>,
        link: &TestLink,
        monitor: &Monitor,
        large_maps: Option<LargeMaps>,
    ) -> Result<Self> {
        let form = match link.hook {
            Family::Xdp => Form::Xdp,
            Family::Tc => Form::Tc(Pull::Needed),
        };
        let mut config = check.config.clone();
        config.device = link.traits()?;
        config.large_maps = large_maps;
        let (selection, netns) = (check.selection_at(link.hook), &link.bed.receiver.netns);
        let (instance, trace) = Instance::deterministic(
            selection,
            form,
            &config,
            netns,
            monitor.stubs(&link.bed.targets())?,
            detail,
        )?;
        let program = monitor.load_instrumented(&instance, link.hook)?;
        let (sender, events) = mpsc::channel();
        let mut buffers = BTreeMap::new();
        for map in &instance.linked.maps {
            let (sender, name) = (sender.clone(), map.name.clone());
            let on_event = move |event: &[u8]| drop(sender.send((name.clone(), event.to_vec())));
            let buffer = Buffer::open(&map.handle, PERF_PAGES, on_event);
            let buffer = buffer.with_context(|| format!("reading the events of {}", map.name))?;
            buffers.extend(buffer.map(|buffer| (map.name.clone(), buffer)));
        }
        let mut loaded = Self {
            attachments: UndoStack::default(),
            is_on_tun: false,
            needs_tailroom: instance.calls_helper(libbpf_sys::BPF_FUNC_xdp_adjust_tail),
            buffers,
            events,
            program,
            trace,
            instance,
        };
        loaded.attach(&link.bed.receiver, link)?;
        Ok(loaded)
    }

    fn attach(&mut self, device: &Device, link: &TestLink) -> Result<()> {
        let (program, undo) = (&self.program, &mut self.attachments);
        if link.hook == Family::Xdp {
            return device.attach(Point::GenericXdp, program, undo).map(drop);
        }
        let prefers_tcx = link.manifest.as_ref().is_some_and(|own| own.prefers_tcx);
        if let TcAttachment::Link(tcx_link) = device.attach_first(program, prefers_tcx, undo)? {
            undo.keep_link(tcx_link);
        }
        Ok(())
    }

    pub fn run(
        &mut self,
        case: &TestCase,
        time: u64,
        link: &TestLink,
        monitor: &Monitor,
    ) -> Result<Execution> {
        if let Some((tun, _)) = link.tun.as_ref().filter(|_| !self.is_on_tun) {
            self.attach(tun, link)?;
            self.is_on_tun = true;
        }
        monitor.begin(case, time, self.needs_tailroom)?;
        let (mut effects, is_verified) = link.send(case, monitor)?;
        // In the order of their names, as two objects need not declare their buffers in one order.
        self.buffers.values().for_each(Buffer::drain);
        effects.events = self.events.try_iter().collect();
        Ok(Execution {
            effects,
            trace: self.trace.take(),
            is_verified,
        })
    }

    /// Two objects need not lay their globals out alike, so each global counts as a map of its own.
    pub fn dump_maps(&self, only: &maps::KeysByMap) -> Result<MapDump> {
        let mut dump = maps::dump(&self.instance.linked.maps, only)?.maps;
        for map in &self.instance.linked.maps {
            if let Some(globals) = maps::globals(map)
                && let Some(section) = dump.remove(&map.name)
            {
                for (global, bytes) in globals {
                    dump.insert(
                        format!("{GLOBAL_PREFIX}{}", global.name),
                        section.part(bytes),
                    );
                }
            }
        }
        Ok(dump)
    }

    /// For a name in its dump.
    pub fn layout_of(&self, name: &str) -> Option<Layout> {
        self.instance.linked.maps.iter().rev().find_map(|map| {
            let Some(name) = name.strip_prefix(GLOBAL_PREFIX) else {
                return (map.name == name).then(|| Layout::of(map));
            };
            let (global, _) = maps::globals(map)?
                .into_iter()
                .rfind(|(of, _)| of.name == name)?;
            let value = global.of.clone();
            Some(Layout {
                value,
                ..Layout::of(map)
            })
        })
    }
}
