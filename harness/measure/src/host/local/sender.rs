//! The sending end of `tx`. A queue takes one AF_XDP buffer pool at a time, so each turn opens its own
//! sockets, unless its mode has the link to itself.

use std::net::UdpSocket;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::link::{Harm, LinkEnds};
use super::lockstep::Lockstep;
use super::queues::ChosenQueue;
use crate::host::{Sending, TxFeatures};
use crate::plan::TxWork;
use hookbench_net::program::{Instance, ProgramConfig};
use hookbench_net::testbed::{Device, UndoStack};
use hookbench_net::traffic::datagram::{self, Pace, Sources, even_shares};
use hookbench_net::traffic::socket::udp_socket;
use hookbench_net::traffic::sources::{FrameSource, KeptSource, Sendmmsg};
use hookbench_net::traffic::{Flow, Totals, xsk};
use hookbench_record::model::{
    Arm, Checksum, Family, Form, Mode, Point, Switch, Transport, TxCase,
};
use hookbench_record::packets::{ANY_PORT, Addresses, PAYLOAD_AT};
use hookbench_rewrite::Selection;
use hookbench_rewrite::bytecode::frame::Instrumentation;

const SCATTER_GATHER: &str = "tx-scatter-gather";

pub struct TxSender {
    flow: Option<Flow>,
    /// Each thread's, where they stay open between turns.
    kept: Vec<KeptSource>,
    /// The completions that they have reported in earlier turns.
    completed_before: u64,
    /// The XDP program and offload changes that zero-copy needs, while they are in force.
    for_zero_copy: Option<UndoStack>,
    lockstep: Option<Arc<Lockstep>>,
    device: Device,
    work: TxWork,
    /// The threads take these in rotation.
    cpus: Vec<usize>,
    /// Only if an end of the link has several queues.
    queue: Option<ChosenQueue>,
}

impl TxSender {
    pub fn new(device: &Device, work: &TxWork, cpus: &[usize]) -> Self {
        Self {
            flow: None,
            kept: Vec::new(),
            completed_before: 0,
            for_zero_copy: None,
            lockstep: None,
            device: device.clone(),
            work: work.clone(),
            cpus: cpus.to_vec(),
            queue: None,
        }
    }

    /// Returns the addresses with the source port that every mode is to have.
    pub fn choose_queue(&mut self, addresses: Addresses) -> Result<Addresses> {
        let TxCase { threads, size, .. } = self.work.case;
        let cpus: Vec<usize> = (0..threads).map(|thread| self.cpu_of(thread)).collect();
        let queue = ChosenQueue::new(&self.device, addresses, size, &cpus)?;
        Ok(self.queue.insert(queue).addresses)
    }

    fn cpu_of(&self, thread: usize) -> usize {
        self.cpus[thread % self.cpus.len()]
    }

    /// Prepares the device for an arm, and returns whether the link may have been reset. Most drivers
    /// send in zero-copy mode only while they have an XDP program. The other modes run without one.
    pub fn prepare(&mut self, arm: &Arm) -> Result<bool> {
        if let (Some(queue), Arm::Mode(Mode::Packet)) = (&self.queue, arm) {
            queue.require_packet_sockets()?;
        }
        let is_zero_copy = *arm == Mode::XskZerocopy.into();
        self.flow = None;
        if is_zero_copy == self.for_zero_copy.is_some() {
            return Ok(false);
        }
        if let Some(mut undo) = self.for_zero_copy.take() {
            undo.undo_all()?;
            return Ok(self.device.may_reset());
        }
        // This refuses a driver that has no zero-copy, before its link is disturbed.
        self.sources(Mode::XskZerocopy, Addresses::PRIVATE, 1, false)?;
        let mut undo = UndoStack::default();
        // Someone else's program serves as well.
        if self.device.xdp_program()?.is_none() {
            let pass = Selection::open("pass", Family::Xdp)?;
            let instance = Instance::new(
                &pass,
                Form::Xdp,
                &ProgramConfig::default(),
                &self.device.netns,
            )?;
            self.device
                .disable_hardware_gro_for(Point::NativeXdp, &mut undo)?;
            let program = instance.load(Instrumentation::default())?;
            self.device.attach(Point::NativeXdp, &program, &mut undo)?;
        }
        self.for_zero_copy = Some(undo);
        Ok(self.device.may_reset())
    }

    pub fn send_one(&self, mode: Mode, addresses: Addresses) -> Result<TxFeatures> {
        for mut source in self.sources(mode, addresses, 1, false)? {
            source.send(1, None)?;
            source.finish()?;
        }
        let mut features = TxFeatures::default();
        for (name, feature) in self.device.ethtool().features()? {
            features.checksums |= feature.active && is_checksum_offload(&name);
            features.scatter_gather |= feature.active && name == SCATTER_GATHER;
        }
        Ok(features)
    }

    pub fn start(&mut self, sending: &Sending, lockstep: Option<Arc<Lockstep>>) -> Result<()> {
        self.flow = None;
        self.lockstep = lockstep;
        let mut flow = Flow::new(sending.lifetime);
        match (&sending.arm, &self.work.command) {
            (Arm::Mode(mode), _) => self.start_threads(&mut flow, *mode, sending)?,
            (Arm::Command, Some(command)) => {
                flow.run_command(command, &self.device, Some(self.cpus[0]))?;
            }
            (arm, _) => bail!("{arm} is no way of sending"),
        }
        self.flow = Some(flow);
        Ok(())
    }

    pub fn is_sending(&mut self) -> Result<bool> {
        self.flow.as_mut().context("nothing is being sent")?.check()
    }

    pub fn stop(&mut self) -> Result<Totals> {
        let flow = self.flow.take().context("nothing is being sent")?;
        let mut totals = flow.finish()?;
        if let Some(completed) = totals.completed.as_mut().filter(|_| !self.kept.is_empty()) {
            *completed -= std::mem::replace(&mut self.completed_before, *completed);
        }
        totals.busy = self.lockstep.take().map(|lockstep| lockstep.busy());
        Ok(totals)
    }

    fn start_threads(&mut self, flow: &mut Flow, mode: Mode, sending: &Sending) -> Result<()> {
        let case = self.work.case.clone();
        let (threads, stamped) = (case.threads, case.rate.is_some());
        let shares = sending.frames.map(|all| even_shares(all, threads as u64));
        let open = || self.sources(mode, sending.addresses, threads, stamped);
        let sources = if self.work.keeps_sockets() {
            if self.kept.is_empty() {
                self.kept = open()?.into_iter().map(KeptSource::new).collect();
            }
            self.kept.iter().map(KeptSource::lend).collect()
        } else {
            open()?
        };
        for (thread, mut usual) in sources.into_iter().enumerate() {
            if let Some(lockstep) = &self.lockstep {
                usual = lockstep.throttle(usual);
            }
            let pace = Pace {
                batch: case.batch,
                rate: case.rate,
                count: shares.as_ref().map(|shares| shares[thread]),
                stamped,
            };
            let (marked, cpu) = (None, self.cpu_of(thread));
            datagram::send(flow, Sources { usual, marked }, None, pace, cpu)?;
        }
        Ok(())
    }

    /// One source for each thread.
    fn sources(
        &self,
        mode: Mode,
        addresses: Addresses,
        threads: usize,
        stamped: bool,
    ) -> Result<Vec<Box<dyn FrameSource>>> {
        let case = &self.work.case;
        let frame = addresses.frame(Transport::Udp, case.size);
        let mut sources: Vec<Box<dyn FrameSource>> = Vec::new();
        if !matches!(mode, Mode::Udp | Mode::Packet) {
            let options = xsk::XskOptions {
                stamped,
                queue: self.queue.as_ref().map_or(0, |queue| queue.for_af_xdp),
                ..xsk::XskOptions::for_tx(mode, case)
            };
            for sender in xsk::senders(&self.device, &frame, &options, threads)? {
                sources.push(Box::new(sender));
            }
            return Ok(sources);
        }
        for thread in 0..threads {
            sources.push(Box::new(if mode == Mode::Udp {
                let socket = self.udp_socket(addresses, thread)?;
                Sendmmsg::new(socket.into(), &frame[PAYLOAD_AT..], None)
            } else {
                Sendmmsg::packet(&self.device, &frame, stamped)?
            }));
        }
        Ok(sources)
    }

    fn udp_socket(&self, mut addresses: Addresses, thread: usize) -> Result<UdpSocket> {
        if let Some(queue) = &self.queue {
            return queue.udp_socket(thread);
        }
        addresses.sender.port = ANY_PORT;
        let socket = udp_socket(&self.device, &mut addresses.sender)?;
        socket.connect((addresses.receiver.ip, addresses.receiver.port))?;
        Ok(socket)
    }
}

fn is_checksum_offload(feature: &str) -> bool {
    feature.starts_with("tx-checksum-ip")
}

pub fn set_features(device: &Device, case: &TxCase, link: &mut LinkEnds) -> Result<()> {
    let scatter_gather = case.scatter_gather.map(|wanted| wanted == Switch::On);
    let checksum_offload = match case.checksum {
        Some(Checksum::Offload) => Some(true),
        Some(Checksum::Software) => Some(false),
        Some(Checksum::None) | None => None,
    };
    let features = device.ethtool().features()?;
    let wanted = |name: &str| {
        if name == SCATTER_GATHER {
            scatter_gather
        } else if is_checksum_offload(name) && features[name].changeable {
            checksum_offload
        } else {
            None
        }
    };
    if device.is_reset_by_features(wanted)? {
        link.permit("--scatter-gather or --checksum", Harm::ResetsLink)?;
    }
    device.change_features(wanted, &mut link.changes)
}
