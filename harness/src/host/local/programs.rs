//! A set-up's programs in each form and variant, loaded once and kept for all its rounds.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use anyhow::Result;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};
use libbpf_sys as k;

use crate::host::{Attachment, PassKind};
use crate::model::{Family, Form, Receiver, RunCase};
use crate::plan::{RunWork, Version};
use crate::probe::Probe;
use crate::program::{Instance, Linked, Variant};
use crate::sys::bpf::{self, Program};
use crate::testbed::{self, Device, Netns};

#[derive(Default)]
pub struct Programs {
    /// Arms of one form share their code and maps, so that neither can tell them apart.
    instances: HashMap<(Version, Form), Instance>,
    loaded: HashMap<Loaded, Program>,
    parked: Vec<OwnedFd>,
    prelinearize: Option<Program>,
    xskmap: Option<MapHandle>,
    /// Where the program counts packets and bytes, on a link whose own counters won't do.
    pub arrivals: Option<MapHandle>,
}

/// What tells one loaded program from another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Loaded {
    version: Version,
    form: Form,
    pull: bool,
    is_marked: bool,
    ifindex: u32,
}

impl Programs {
    pub fn new(case: &RunCase) -> Result<Self> {
        let mut programs = Self::default();
        if case.receiver == Receiver::Xsk {
            programs.xskmap = Some(bpf::one_entry_map(MapType::Xskmap, size_of::<RawFd>())?);
        }
        if !case.link.has_reliable_counters() {
            programs.arrivals = Some(bpf::one_entry_map(MapType::Array, size_of::<[u64; 2]>())?);
        }
        Ok(programs)
    }

    pub fn instance(
        &mut self,
        work: &RunWork,
        version: Version,
        form: Form,
        netns: &Netns,
    ) -> Result<&Instance> {
        match self.instances.entry((version, form)) {
            Entry::Occupied(known) => Ok(known.into_mut()),
            Entry::Vacant(place) => {
                let instance = Instance::new(work.selection(version), form, &work.presets, netns)?;
                Ok(place.insert(instance))
            }
        }
    }

    pub fn load(
        &mut self,
        work: &RunWork,
        wanted: Attachment,
        form: Form,
        device: &Device,
        probe: &Probe,
    ) -> Result<&Program> {
        let key = Loaded {
            version: wanted.version,
            form,
            pull: wanted.hook.pulls(),
            is_marked: wanted.pass == PassKind::Marked,
            ifindex: device.ifindex,
        };
        if !self.loaded.contains_key(&key) {
            let variant = self.variant(key, device, probe);
            let program = self
                .instance(work, key.version, form, &device.netns)?
                .load(variant)?;
            if form.family() == Family::Xdp && device.netns.is_private {
                self.parked.push(testbed::park(&program, &device.netns)?);
            }
            self.loaded.insert(key, program);
        }
        Ok(&self.loaded[&key])
    }

    fn variant<'p>(&self, key: Loaded, device: &Device, probe: &'p Probe) -> Variant<'p> {
        let mut variant = Variant {
            ifindex: key.ifindex,
            pull: key.pull,
            pass_on: !device.netns.is_private,
            ..Variant::default()
        };
        if key.is_marked {
            variant.timing = Some(probe.timing(key.form.family()));
        } else {
            variant.count_in = self.arrivals.as_ref().map(raw_fd);
        }
        // The sender's replies go to a UDP socket.
        if key.ifindex == testbed::RECEIVER_IFINDEX {
            variant.pass_to_xskmap = self.xskmap.as_ref().map(raw_fd);
        }
        variant
    }

    pub fn prelinearize(&mut self) -> Result<&Program> {
        match &mut self.prelinearize {
            Some(program) => Ok(program),
            none => {
                let linked = Linked::built_in(hookbench_programs::PRELINEARIZE, &[])?;
                let program = linked.load_unchanged("prelinearize", k::BPF_PROG_TYPE_SCHED_CLS)?;
                Ok(none.insert(program))
            }
        }
    }

    /// Sends what the XDP arms pass to this socket.
    pub fn deliver_to(&self, socket: &impl AsFd) -> Result<()> {
        if let Some(map) = &self.xskmap {
            map.update(
                &bpf::FIRST_KEY,
                &raw_fd(socket).to_ne_bytes(),
                MapFlags::ANY,
            )?;
        }
        Ok(())
    }
}

fn raw_fd(owner: &impl AsFd) -> RawFd {
    owner.as_fd().as_raw_fd()
}
