//! One form of the program, with maps of its own, attached to its link.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result};

use super::link::Link;
use super::observer::Observer;
use super::outcome::{GLOBAL, Maps, Outcome};
use super::trial::Trial;
use hookbench_net::program::events::Buffer;
use hookbench_net::program::{Instance, Presets, Trace, maps};
use hookbench_net::sys::bpf::Program;
use hookbench_net::testbed::{Device, Placement, UndoStack};
use hookbench_record::model::{Family, Form, Point};
use hookbench_rewrite::Selection;
use hookbench_rewrite::bytecode::frame::Variant;
use hookbench_rewrite::bytecode::trace::{Detail, Entry};

/// For each CPU. They are read after every packet.
const PERF_PAGES: usize = 16;

/// A program, and the hook that it is to be made ready for.
#[derive(Clone, Copy)]
pub struct Version<'a> {
    pub selection: &'a Selection,
    pub form: Form,
    pub presets: &'a Presets,
}

/// One trial of one subject.
pub struct Run {
    pub outcome: Outcome,
    pub way: Vec<Entry>,
    pub is_as_asked: bool,
}

/// Fields drop in order.
pub struct Subject {
    attached: UndoStack,
    is_on_tun: bool,
    needs_tailroom: bool,
    buffers: Vec<Buffer>,
    events: Receiver<(String, Vec<u8>)>,
    /// The names of the ring buffers and perf buffers.
    pub event_maps: Vec<String>,
    pub program: Program,
    pub trace: Trace,
    pub instance: Instance,
}

impl Subject {
    pub fn new(
        version: Version,
        detail: Option<Detail>,
        link: &Link,
        observer: &Observer,
    ) -> Result<Self> {
        let Version {
            selection,
            form,
            presets,
        } = version;
        let mut presets = presets.clone();
        presets.device = link.traits()?;
        let netns = &link.bed.receiver.netns;
        let (instance, trace) = Instance::steadied(
            selection,
            form,
            &presets,
            netns,
            observer.stand_ins()?,
            detail,
        )?;
        let moves_head = instance.calls_helper(libbpf_sys::BPF_FUNC_xdp_adjust_head);
        let program = instance.load(Variant {
            counter: (link.hook == Family::Tc).then_some(&observer.tell_arrival),
            timing: Some(observer.wrapping(link.hook, moves_head)),
            ..Variant::default()
        })?;
        let (tell, events) = mpsc::channel();
        let (mut buffers, mut event_maps) = (Vec::new(), Vec::new());
        for map in &instance.linked.maps {
            let (tell, name) = (tell.clone(), map.name.clone());
            let keep = move |event: &[u8]| drop(tell.send((name.clone(), event.to_vec())));
            let buffer = Buffer::open(&map.handle, PERF_PAGES, keep);
            if let Some(buffer) =
                buffer.with_context(|| format!("reading the events of {}", map.name))?
            {
                buffers.push(buffer);
                event_maps.push(map.name.clone());
            }
        }
        let mut subject = Self {
            attached: UndoStack::default(),
            is_on_tun: false,
            needs_tailroom: instance.calls_helper(libbpf_sys::BPF_FUNC_xdp_adjust_tail),
            buffers,
            events,
            event_maps,
            program,
            trace,
            instance,
        };
        subject.attach(&link.bed.receiver, link)?;
        Ok(subject)
    }

    fn attach(&mut self, device: &Device, link: &Link) -> Result<()> {
        let (program, undo) = (&self.program, &mut self.attached);
        if link.hook == Family::Xdp {
            return device.attach(Point::GenericXdp, program, undo).map(drop);
        }
        let prefers_tcx = link
            .manifest
            .as_ref()
            .is_some_and(|manifest| manifest.prefers_tcx);
        if let Placement::Link(open) = device.put_first(program, prefers_tcx, undo)? {
            undo.keep_link(open);
        }
        Ok(())
    }

    pub fn run(
        &mut self,
        trial: &Trial,
        time: u64,
        link: &Link,
        observer: &Observer,
    ) -> Result<Run> {
        if let Some(tun) = link.tun().filter(|_| !self.is_on_tun) {
            self.attach(tun, link)?;
            self.is_on_tun = true;
        }
        observer.expect(trial, time, self.needs_tailroom)?;
        let (mut outcome, is_as_asked) = link.send(trial, observer)?;
        self.buffers.iter().for_each(Buffer::drain);
        outcome.events = self.events.try_iter().collect();
        // Two objects need not declare their buffers in one order.
        outcome
            .events
            .sort_by(|(one, _), (other, _)| one.cmp(other));
        Ok(Run {
            outcome,
            way: self.trace.take(),
            is_as_asked,
        })
    }

    /// Of all that [`Self::maps`] gives, and of the event buffers. It reads no map.
    pub fn compared_names(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::from_iter(self.event_maps.clone());
        for map in maps::readable(&self.instance.linked.maps) {
            match maps::globals(map) {
                Some(globals) => names.extend(globals.iter().map(|(name, _)| of_global(name))),
                None => names.extend([map.name.clone()]),
            }
        }
        names
    }

    /// Two objects need not lay their globals out alike, so each counts as a map of its own.
    pub fn maps(&self) -> Result<Maps> {
        let own = &self.instance.linked.maps;
        let mut all = maps::dump(own)?.maps;
        for map in own {
            if let Some(globals) = maps::globals(map)
                && let Some(section) = all.remove(&map.name)
            {
                let of = |(name, bytes)| (of_global(name), section.part(bytes));
                all.extend(globals.into_iter().map(of));
            }
        }
        Ok(all)
    }
}

fn of_global(name: &str) -> String {
    format!("{GLOBAL}{name}")
}
