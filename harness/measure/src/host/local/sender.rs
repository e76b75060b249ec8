//! The sending end of `tx`. A queue takes one AF_XDP pool at a time, so each pass opens its own.

use std::net::UdpSocket;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::link::{Harm, LinkEnds};
use super::lockstep::Lockstep;
use super::queues::ChosenQueue;
use crate::host::{SenderOffers, Sending};
use crate::plan::TxWork;
use hookbench_net::program::{Instance, Presets};
use hookbench_net::testbed::{Device, UndoStack};
use hookbench_net::traffic::datagram::{self, Pace, Source, Sources, even_shares};
use hookbench_net::traffic::sources::Batches;
use hookbench_net::traffic::{Flow, Place, Totals, xsk};
use hookbench_record::model::{
    Arm, Checksum, Family, Form, Mode, Point, Switch, Transport, TxCase,
};
use hookbench_record::packets::{ANY_PORT, Address, Addresses, PAYLOAD_AT};
use hookbench_rewrite::Selection;
use hookbench_rewrite::bytecode::frame::Variant;

const SCATTER_GATHER: &str = "tx-scatter-gather";

pub struct Sender {
    flow: Option<Flow>,
    /// What zero-copy needs on the device, while that is in force.
    for_zero_copy: Option<UndoStack>,
    lockstep: Option<Arc<Lockstep>>,
    device: Device,
    work: TxWork,
    /// One for each thread, if there are that many.
    cpus: Vec<usize>,
    /// Only where an end of the link has several.
    queue: Option<ChosenQueue>,
}

impl Sender {
    pub fn new(
        device: Device,
        work: TxWork,
        cpus: Vec<usize>,
        link: &mut LinkEnds,
    ) -> Result<Self> {
        set_features(&device, &work.case, link)?;
        Ok(Self {
            flow: None,
            for_zero_copy: None,
            lockstep: None,
            device,
            work,
            cpus,
            queue: None,
        })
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

    /// Refuses a mode whose threads can't all be on the chosen queue.
    pub fn require_queue(&self, arm: &Arm) -> Result<()> {
        match (&self.queue, arm) {
            (Some(queue), Arm::Mode(Mode::Packet)) => queue.require_packet_sockets(),
            _ => Ok(()),
        }
    }

    /// Most drivers send in zero-copy mode only while they have an XDP program. The other modes
    /// run without it. Returns whether the link may have been reset.
    pub fn prepare(&mut self, is_zero_copy: bool) -> Result<bool> {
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
            let instance =
                Instance::new(&pass, Form::Xdp, &Presets::default(), &self.device.netns)?;
            self.device.stop_merging_for(Point::NativeXdp, &mut undo)?;
            self.device.attach(
                Point::NativeXdp,
                &instance.load(Variant::default())?,
                &mut undo,
            )?;
        }
        self.for_zero_copy = Some(undo);
        Ok(self.device.may_reset())
    }

    pub fn send_one(&self, mode: Mode, addresses: Addresses) -> Result<SenderOffers> {
        for mut source in self.sources(mode, addresses, 1, false)? {
            source.send(1, None)?;
            source.finish()?;
        }
        let mut offers = SenderOffers::default();
        for (name, feature) in self.device.ethtool().features()? {
            offers.checksums |= feature.active && is_checksum_offload(&name);
            offers.scatter_gather |= feature.active && name == SCATTER_GATHER;
        }
        Ok(offers)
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
        let mut totals = self
            .flow
            .take()
            .context("nothing is being sent")?
            .finish()?;
        totals.busy = self.lockstep.take().map(|lockstep| lockstep.busy());
        Ok(totals)
    }

    fn start_threads(&self, flow: &mut Flow, mode: Mode, sending: &Sending) -> Result<()> {
        let TxCase {
            batch,
            rate,
            threads,
            ..
        } = self.work.case;
        let stamped = rate.is_some();
        let shares = sending
            .frames
            .map(|frames| even_shares(frames, threads as u64));
        let sources = self.sources(mode, sending.addresses, threads, stamped)?;
        for (thread, mut source) in sources.into_iter().enumerate() {
            if let Some(lockstep) = &self.lockstep {
                source = lockstep.hold(source);
            }
            let count = shares.as_ref().map(|shares| shares[thread]);
            let pace = Pace {
                batch,
                rate,
                count,
                stamped,
            };
            datagram::drive(flow, Sources::one(source), None, pace, self.cpu_of(thread))?;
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
    ) -> Result<Vec<Box<dyn Source>>> {
        let case = &self.work.case;
        let frame = addresses.frame(Transport::Udp, case.size);
        if !matches!(mode, Mode::Udp | Mode::Packet) {
            let options = xsk::Options {
                stamped,
                queue: self.queue.as_ref().map_or(0, |queue| queue.for_af_xdp),
                ..xsk::Options::for_tx(mode, case)
            };
            return xsk::senders(&self.device, &frame, &options, threads);
        }
        let mut sources: Vec<Box<dyn Source>> = Vec::new();
        for thread in 0..threads {
            let batches = if mode == Mode::Udp {
                Batches::udp(self.udp_socket(addresses, thread)?, &frame[PAYLOAD_AT..])
            } else {
                Batches::packet(&self.device, &frame, stamped)?
            };
            sources.push(Box::new(batches));
        }
        Ok(sources)
    }

    fn udp_socket(&self, addresses: Addresses, thread: usize) -> Result<UdpSocket> {
        if let Some(queue) = &self.queue {
            return queue.udp_socket(thread);
        }
        let mut own = Address {
            port: ANY_PORT,
            ..addresses.sender
        };
        let place = Place {
            device: &self.device,
            cpu: self.cpus[0],
        };
        let socket = place.udp_socket(&mut own)?;
        socket.connect((addresses.receiver.ip, addresses.receiver.port))?;
        Ok(socket)
    }
}

fn is_checksum_offload(feature: &str) -> bool {
    feature.starts_with("tx-checksum-ip")
}

fn set_features(device: &Device, case: &TxCase, link: &mut LinkEnds) -> Result<()> {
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
    if device.is_reset_by_asking_for(wanted)? {
        link.permit("--scatter-gather or --checksum", Harm::ResetsLink)?;
    }
    device.change_features(wanted, &mut link.changes)
}
