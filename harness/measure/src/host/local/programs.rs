//! A set-up's programs in each form and variant, loaded once and kept for all its rounds.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Weak;

use anyhow::Result;
use libbpf_rs::{MapHandle, MapType};
use libbpf_sys as k;

use super::deployed::Deployed;
use crate::host::Attachment;
use crate::plan::{RunWork, Version};
use crate::probe::TimingProbe;
use crate::probe::audit::Auditor;
use crate::probe::counter::FrameCounter;
use hookbench_net::program::Linked;
use hookbench_net::sys::bpf::{self, Program};
use hookbench_net::sys::xsk::CountingSocket;
use hookbench_net::testbed::{Device, Netns, Parking, Testbed};
use hookbench_net::traffic::xsk::XskReceiver;
use hookbench_record::model::{
    DeviceTraits, Family, Form, Hook, JobSettings, PassKind, Point, Receiver, Side,
};
use hookbench_rewrite::bytecode::frame::Instrumentation;

#[derive(Default)]
pub struct Programs {
    instances: HashMap<InstanceKey, Deployed>,
    loaded: HashMap<ProgramKey, Program>,
    /// How many frames each instance has been given in passes with a quota. An instance has an entry
    /// once it has seen any traffic.
    frames_given: HashMap<InstanceKey, u64>,
    parking: Parking,
    prelinearize: Option<Program>,
    no_op: Option<Program>,
    xskmap: Option<MapHandle>,
    /// The receiver's, for the programs' own xskmaps.
    pub socket: Weak<CountingSocket>,
    /// Where the program counts packets and bytes, on a link whose own counters won't do.
    pub arrivals: Option<MapHandle>,
    /// If so, a filter behind ours removes the tag.
    has_vlan: bool,
    /// The receiving device's, if it is on this host. Both ends share an instance.
    device: DeviceTraits,
}

/// Identifies an instance: a linked program with its own maps. Arms of one form share an instance, so
/// that its memory layout can't favour one of them, unless each arm's maps are to be dumped or each is
/// to get the same packets.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct InstanceKey {
    version: Version,
    form: Form,
    hook: Option<Hook>,
    /// Set for an instrumented copy that serves one kind of pass.
    copy_for: Option<PassKind>,
    has_quota: bool,
    /// A socket takes packets only from its own device, so the sender's xskmaps stay empty.
    is_senders_own: bool,
}

impl InstanceKey {
    /// `None` for an arm without a program.
    pub fn of(work: &RunWork, wanted: Attachment) -> Option<Self> {
        let (_, form) = wanted.hook.attachment()?;
        let has_quota = work.has_quota && wanted.pass == PassKind::Marked;
        Some(Self {
            has_quota,
            is_senders_own: false,
            version: wanted.version,
            form,
            hook: (work.dumps_maps || has_quota).then_some(wanted.hook),
            copy_for: wanted.pass.runs_a_copy().then_some(wanted.pass),
        })
    }
}

/// What may be spliced around a program.
#[derive(Clone, Copy)]
pub struct Instruments<'a> {
    pub probe: &'a TimingProbe,
    pub auditor: Option<&'a Auditor>,
    pub counter: Option<&'a FrameCounter>,
}

/// Identifies a loaded program. The two ends of a link share one where they can, since parking and
/// unloading each wait for an RCU grace period.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ProgramKey {
    instance: InstanceKey,
    point: Option<Point>,
    is_marked: bool,
    is_audited: bool,
    is_in_private_netns: bool,
    delivers_to_xsk: bool,
}

impl Programs {
    pub fn new(common: &JobSettings, testbed: &Testbed) -> Result<Self> {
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

    /// Starts again with no program, and empty maps.
    pub fn renew(&mut self, common: &JobSettings, testbed: &Testbed) -> Result<()> {
        let mut parking = std::mem::take(&mut self.parking);
        parking.release_all();
        *self = Self {
            parking,
            ..Self::new(common, testbed)?
        };
        Ok(())
    }

    pub fn deploy(&mut self, work: &RunWork, key: InstanceKey, netns: &Netns) -> Result<&Deployed> {
        if !self.instances.contains_key(&key) {
            let mut config = work.config.clone();
            config.may_lack_names = key.version == Version::Baseline;
            config.device = self.device;
            let selection = work.selection(key.version);
            let deployed = Deployed::new(selection, key.form, &config, netns, key.copy_for)?;
            if let Some(socket) = self.socket.upgrade().filter(|_| !key.is_senders_own) {
                deployed.instance.linked.deliver_to(&socket.socket)?;
            }
            self.instances.insert(key, deployed);
        }
        Ok(&self.instances[&key])
    }

    /// The instance for one end of the link, given the receiver's.
    pub fn instance_for(
        &mut self,
        side: Side,
        work: &RunWork,
        mut key: InstanceKey,
        netns: &Netns,
    ) -> Result<InstanceKey> {
        let has_xskmaps = self.instances[&key]
            .instance
            .linked
            .xskmaps()
            .next()
            .is_some();
        key.is_senders_own = side == Side::Sender && has_xskmaps && self.xskmap.is_some();
        self.deploy(work, key, netns).map(|_| key)
    }

    /// `None` for an arm without a program.
    pub fn deployed(&self, work: &RunWork, attached: Attachment) -> Option<&Deployed> {
        self.instances.get(&InstanceKey::of(work, attached)?)
    }

    /// Records that an instance is about to get traffic. Returns whether that is its first.
    pub fn note_traffic(&mut self, key: InstanceKey) -> bool {
        let is_first = !self.frames_given.contains_key(&key);
        self.frames_given.entry(key).or_default();
        is_first
    }

    /// Allots the next `count` frames to an instance. Returns the index of the first.
    pub fn next_frames(&mut self, key: InstanceKey, count: u64) -> u64 {
        let given = self.frames_given.entry(key).or_default();
        std::mem::replace(given, *given + count)
    }

    /// The instance must have been deployed.
    pub fn load(
        &mut self,
        instance: InstanceKey,
        wanted: Attachment,
        (side, device): (Side, &Device),
        instruments: Instruments,
    ) -> Result<&Program> {
        let is_receiver = side == Side::Receiver;
        let key = ProgramKey {
            instance,
            point: wanted.hook.point(),
            is_marked: wanted.pass == PassKind::Marked,
            is_audited: wanted.pass == PassKind::Audit && is_receiver,
            is_in_private_netns: device.netns.is_private,
            // The sender's replies go to a UDP socket.
            delivers_to_xsk: is_receiver && self.xskmap.is_some(),
        };
        if !self.loaded.contains_key(&key) {
            let variant = self.variant(key, instruments);
            let program = self.instances[&instance].instance.load(variant)?;
            let is_used_often = !key.is_audited && key.instance.copy_for.is_none();
            if instance.form.family() == Family::Xdp && device.netns.is_private && is_used_often {
                self.parking.park(&program)?;
            }
            self.loaded.insert(key, program);
        }
        Ok(&self.loaded[&key])
    }

    fn variant<'p>(&self, key: ProgramKey, instruments: Instruments<'p>) -> Instrumentation<'p> {
        let family = key.instance.form.family();
        let mut variant = Instrumentation {
            is_at_tcx: key.point == Some(Point::Tcx),
            pass_on: !key.is_in_private_netns || self.has_vlan,
            ..Instrumentation::default()
        };
        // What an audited program passes goes up the stack, where it can be counted.
        if key.is_audited {
            variant.audit = instruments.auditor.map(|auditor| auditor.wrapping(family));
            return variant;
        }
        if key.is_marked {
            variant.timing = Some(instruments.probe.timing(
                family,
                self.instances[&key.instance].instance.is_an_export(),
            ));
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
        loaded_once(&mut self.prelinearize, "prelinearize")
    }

    /// Stands in a TCX link that is to have no effect.
    pub fn no_op(&mut self) -> Result<&Program> {
        loaded_once(&mut self.no_op, "no_op")
    }

    /// Sends it what the XDP arms pass, and what they redirect through xskmaps of their own.
    pub fn deliver_to(&mut self, receiver: &XskReceiver) -> Result<()> {
        if let Some(map) = &self.xskmap {
            bpf::update_fd(map, &bpf::FIRST_KEY, receiver)?;
        }
        self.socket = receiver.socket();
        for (_, deployed) in self.instances.iter().filter(|(key, _)| !key.is_senders_own) {
            deployed.instance.linked.deliver_to(receiver)?;
        }
        Ok(())
    }
}

/// One of the tc programs that are no instrument and no arm's.
fn loaded_once<'p>(slot: &'p mut Option<Program>, name: &str) -> Result<&'p Program> {
    match slot {
        Some(program) => Ok(program),
        none => {
            let linked = Linked::built_in(hookbench_programs::PRELINEARIZE, &[])?;
            Ok(none.insert(linked.load_unchanged(name, k::BPF_PROG_TYPE_SCHED_CLS)?))
        }
    }
}

fn raw_fd(file: &impl AsFd) -> RawFd {
    file.as_fd().as_raw_fd()
}
