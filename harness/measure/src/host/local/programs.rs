//! A set-up's programs in each form and variant, loaded once and kept for all its rounds.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use anyhow::Result;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};
use libbpf_sys as k;

use super::deployed::Deployed;
use crate::host::Attachment;
use crate::plan::{RunWork, Version};
use crate::probe::Probe;
use crate::probe::audit::Auditor;
use crate::probe::counter::Counter;
use hookbench_net::program::Linked;
use hookbench_net::sys::bpf::{self, Program};
use hookbench_net::testbed::{self, Device, Netns, Testbed};
use hookbench_record::model::{
    Common, DeviceTraits, Family, Form, Hook, PassKind, Point, Receiver, Side,
};
use hookbench_rewrite::bytecode::frame::Variant;

#[derive(Default)]
pub struct Programs {
    instances: HashMap<Owner, Deployed>,
    loaded: HashMap<Loaded, Program>,
    /// How many frames of the traffic each has been given, where that is kept count of.
    frames_given: HashMap<Owner, u64>,
    parked: Vec<OwnedFd>,
    prelinearize: Option<Program>,
    xskmap: Option<MapHandle>,
    /// Where the program counts packets and bytes, on a link whose own counters won't do.
    pub arrivals: Option<MapHandle>,
    /// Then a filter behind ours takes the tag off.
    has_vlan: bool,
    /// Of the receiver where it is on this host. Both ends share an instance.
    device: DeviceTraits,
}

/// What has an instance to itself. Arms of one form share their code and maps, so that neither can
/// tell them apart, unless each arm's maps are to be dumped or each is to get the same packets.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Owner {
    version: Version,
    form: Form,
    hook: Option<Hook>,
    /// Where it is a copy for one pass alone.
    copy_for: Option<PassKind>,
    is_metered: bool,
}

impl Owner {
    fn of(work: &RunWork, wanted: Attachment, form: Form) -> Self {
        let is_metered = work.is_metered && wanted.pass == PassKind::Marked;
        Self {
            is_metered,
            version: wanted.version,
            form,
            hook: (work.dumps_maps || is_metered).then_some(wanted.hook),
            copy_for: wanted.pass.runs_a_copy().then_some(wanted.pass),
        }
    }
}

/// What may be spliced around a program.
#[derive(Clone, Copy)]
pub struct Instruments<'a> {
    pub probe: &'a Probe,
    pub auditor: Option<&'a Auditor>,
    pub counter: Option<&'a Counter>,
}

/// What tells one loaded program from another. The two ends of a link share one where they can,
/// as each takes a wait for RCU to park and another to unload.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Loaded {
    owner: Owner,
    point: Option<Point>,
    is_marked: bool,
    is_audited: bool,
    is_in_private_netns: bool,
    delivers_to_xsk: bool,
}

impl Programs {
    pub fn new(common: &Common, testbed: &Testbed) -> Result<Self> {
        let device = testbed.receiver.as_ref().or(testbed.sender.as_ref());
        let mut programs = Self {
            has_vlan: common.framing.vlan.is_some(),
            device: device.map_or(Ok(DeviceTraits::default()), Device::traits)?,
            ..Self::default()
        };
        if common.receiver == Receiver::Xsk {
            programs.xskmap = Some(bpf::one_entry_map(MapType::Xskmap, size_of::<RawFd>())?);
        }
        if !common.link.has_reliable_counters() {
            programs.arrivals = Some(bpf::one_entry_map(MapType::Array, size_of::<[u64; 2]>())?);
        }
        Ok(programs)
    }

    pub fn deploy(
        &mut self,
        work: &RunWork,
        wanted: Attachment,
        form: Form,
        netns: &Netns,
    ) -> Result<&Deployed> {
        let owner = Owner::of(work, wanted, form);
        let place = match self.instances.entry(owner) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(place) => place,
        };
        let selection = work.selection(owner.version);
        let mut presets = work.presets.clone();
        presets.may_lack_names = owner.version == Version::Baseline;
        presets.device = self.device;
        Ok(place.insert(Deployed::new(
            selection,
            form,
            &presets,
            netns,
            wanted.pass,
        )?))
    }

    /// `None` for an arm without a program.
    pub fn deployed(&self, work: &RunWork, attached: Attachment) -> Option<&Deployed> {
        let (_, form) = attached.hook.attachment()?;
        self.instances.get(&Owner::of(work, attached, form))
    }

    /// Says that an instance is about to get traffic. Returns whether that is its first.
    pub fn note_traffic(&mut self, work: &RunWork, wanted: Attachment, form: Form) -> bool {
        match self.frames_given.entry(Owner::of(work, wanted, form)) {
            Entry::Occupied(_) => false,
            Entry::Vacant(place) => {
                place.insert(0);
                true
            }
        }
    }

    /// Where in the traffic its next metered pass begins.
    pub fn next_stretch(&mut self, work: &RunWork, wanted: Attachment, form: Form) -> u64 {
        let given = self
            .frames_given
            .entry(Owner::of(work, wanted, form))
            .or_default();
        std::mem::replace(given, *given + work.metered_frames())
    }

    pub fn load(
        &mut self,
        work: &RunWork,
        wanted: Attachment,
        form: Form,
        (side, device): (Side, &Device),
        instruments: Instruments,
    ) -> Result<&Program> {
        let is_receiver = side == Side::Receiver;
        let key = Loaded {
            owner: Owner::of(work, wanted, form),
            point: wanted.hook.point(),
            is_marked: wanted.pass == PassKind::Marked,
            is_audited: wanted.pass == PassKind::Audit && is_receiver,
            is_in_private_netns: device.netns.is_private,
            // The sender's replies go to a UDP socket.
            delivers_to_xsk: is_receiver && self.xskmap.is_some(),
        };
        if !self.loaded.contains_key(&key) {
            let variant = self.variant(key, instruments);
            let program = self
                .deploy(work, wanted, form, &device.netns)?
                .instance
                .load(variant)?;
            let is_used_often = !key.is_audited && key.owner.copy_for.is_none();
            if form.family() == Family::Xdp && device.netns.is_private && is_used_often {
                self.parked.push(testbed::park(&program, &device.netns)?);
            }
            self.loaded.insert(key, program);
        }
        Ok(&self.loaded[&key])
    }

    fn variant<'p>(&self, key: Loaded, instruments: Instruments<'p>) -> Variant<'p> {
        let family = key.owner.form.family();
        let mut variant = Variant {
            is_at_tcx: key.point == Some(Point::Tcx),
            pass_on: !key.is_in_private_netns || self.has_vlan,
            ..Variant::default()
        };
        // What an audited program passes goes up the stack, where it can be counted.
        if key.is_audited {
            variant.audit = instruments.auditor.map(|auditor| auditor.wrapping(family));
            return variant;
        }
        if key.is_marked {
            variant.timing = Some(instruments.probe.timing(family));
        } else {
            variant.count_in = self.arrivals.as_ref().map(raw_fd);
            variant.counter = instruments.counter.map(|counter| counter.prologue(family));
        }
        if key.delivers_to_xsk {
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
