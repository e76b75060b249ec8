//! A case's program in each form and variant, loaded once and kept for all rounds.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::Result;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};
use libbpf_sys as k;

use super::station::{Job, Pass};
use crate::arm::Arm;
use crate::plan::Receiver;
use crate::probe::Probe;
use crate::program::{Form, Instance, Linked, Selection, Variant};
use crate::sys::bpf::{Program, options};
use crate::testbed::{self, Device, Netns};

#[derive(Default)]
pub struct Programs {
    /// Arms of one form share their code and maps, so that neither can tell them apart.
    instances: HashMap<Form, Instance>,
    /// By form, pull, timing and ifindex.
    loaded: HashMap<(Form, bool, bool, u32), Program>,
    parked: Vec<OwnedFd>,
    prelinearize: Option<Program>,
    xskmap: Option<MapHandle>,
    /// A tap's counters miss some of what its native XDP drops, so there the program counts.
    pub arrivals: Option<MapHandle>,
}

impl Job {
    pub fn selection(&self, form: Form) -> &Selection {
        self.tc_version.as_ref().filter(|_| form == Form::Tc).unwrap_or(&self.program)
    }
}

impl Programs {
    pub fn new(job: &Job) -> Result<Self> {
        let create = |is_needed: bool, kind, bytes| {
            let options = options!(bpf_map_create_opts {});
            is_needed
                .then(|| MapHandle::create(kind, Some("hookbench"), 4, bytes, 1, &options))
                .transpose()
        };
        Ok(Self {
            xskmap: create(job.case.receiver == Receiver::Xsk, MapType::Xskmap, 4)?,
            arrivals: create(job.case.tap_path.is_some(), MapType::Array, 16)?,
            ..Self::default()
        })
    }

    pub fn instance(&mut self, job: &Job, form: Form, netns: &Netns) -> Result<&Instance> {
        Ok(match self.instances.entry(form) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(Instance::new(job.selection(form), form, &job.setup, netns)?)
            }
        })
    }

    pub fn load(
        &mut self,
        job: &Job,
        form: Form,
        pass: Pass,
        device: &Device,
        probe: &Probe,
    ) -> Result<&Program> {
        let (pull, ifindex) = (pass.arm == Arm::ClsBpfPull, device.ifindex);
        let key = (form, pull, pass.timed, ifindex);
        if !self.loaded.contains_key(&key) {
            // The sender's replies go to a UDP socket.
            let xskmap = self.xskmap.as_ref().filter(|_| ifindex == testbed::RECEIVER_IFINDEX);
            let variant = Variant {
                ifindex,
                pull,
                pass_on: !device.netns.is_private,
                count_in: self
                    .arrivals
                    .as_ref()
                    .filter(|_| !pass.timed)
                    .map(|map| map.as_fd().as_raw_fd()),
                pass_to_xskmap: xskmap.map(|map| map.as_fd().as_raw_fd()),
                timing: pass.timed.then(|| probe.timing(form.hook())),
            };
            let program = self.instance(job, form, &device.netns)?.load(variant)?;
            if form != Form::Tc && device.netns.is_private {
                self.parked.push(testbed::park(&program, &device.netns)?);
            }
            self.loaded.insert(key, program);
        }
        Ok(&self.loaded[&key])
    }

    pub fn prelinearize(&mut self) -> Result<&Program> {
        let load = || {
            Linked::built_in(hookbench_programs::PRELINEARIZE, &[])?
                .load_unchanged("prelinearize", k::BPF_PROG_TYPE_SCHED_CLS)
        };
        let program = self.prelinearize.take().map_or_else(load, Ok)?;
        Ok(self.prelinearize.insert(program))
    }

    /// Sends what the XDP arms pass to this socket.
    pub fn deliver_to(&self, socket: impl AsFd) -> Result<()> {
        let fd = socket.as_fd().as_raw_fd().to_ne_bytes();
        Ok(self.xskmap.as_ref().map_or(Ok(()), |map| map.update(&[0; 4], &fd, MapFlags::ANY))?)
    }
}
