//! The link on which one form of the program gets its packets, in each way that a host hands them over.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::socket::{self, MsgFlags};

use super::observer::{Filters, Observation, Observer};
use super::outcome::{Marks, Outcome, Output, Place, Verdict};
use super::trial::Trial;
use crate::handover::Handover;
use hookbench_deploy::attach::device;
use hookbench_net::sys;
use hookbench_net::sys::packet_ring::PacketRing;
use hookbench_net::testbed::hooks::Direction;
use hookbench_net::testbed::{CheckBed, Device, UndoStack};
use hookbench_record::model::{DeviceTraits, Family};
use hookbench_rewrite::export::Manifest;

/// Of a packet that is sent. With its headroom and the shared info, it is within one page.
pub const LARGEST_MTU: usize = 3500;
/// Room for a header that the program adds to the largest frame.
const MTU: u32 = LARGEST_MTU as u32 + 256;
/// The least that IPv6 allows.
pub const SMALL_MTU: u32 = 1280;
/// For ksoftirqd, to which a busy kernel leaves a packet.
const PATIENCE: Duration = Duration::from_micros(50);

pub struct Link {
    pub hook: Family,
    /// Where the form is an export. Its devices are then treated as `attach` would.
    pub manifest: Option<Manifest>,
    /// Whether GRO stays on when it is turned on.
    has_gro: bool,
    outlet: OwnedFd,
    handover: Handover,
    // Each of these is made when it is first needed.
    ring: Option<PacketRing>,
    /// It holds a clone of each skb that is sent.
    sniffer: Option<OwnedFd>,
    segments_end: Option<Device>,
    tun: Option<(Device, File)>,
    pub bed: CheckBed,
}

impl Link {
    pub fn new(
        hook: Family,
        manifest: Option<Manifest>,
        is_router: bool,
        filters: &Filters,
    ) -> Result<Self> {
        let bed = CheckBed::new(MTU, is_router)?;
        bed.sender
            .add_outer_filter(Direction::Egress, &filters.hand_over)?;
        bed.sender.add_first_filter(&filters.at_sender)?;
        bed.far_end.add_first_filter(&filters.at_far_end)?;
        add_filter_behind(&bed.receiver, filters)?;
        for port in [&bed.receiver, &bed.second_port] {
            port.add_outer_filter(Direction::Egress, &filters.at_egress)?;
        }
        Ok(Self {
            hook,
            manifest,
            has_gro: true,
            outlet: outlet(&bed.sender)?,
            handover: Handover::Linear,
            ring: None,
            sniffer: None,
            segments_end: None,
            tun: None,
            bed,
        })
    }

    pub fn tun(&self) -> Option<&Device> {
        self.tun.as_ref().map(|(device, _)| device)
    }

    /// A filter at the sender stands in for a NIC that strips tags, which `attach` would know by its features.
    pub fn traits(&self) -> Result<DeviceTraits> {
        let strips = self.handover == Handover::TagStripped;
        let own = self.bed.receiver.traits()?;
        Ok(DeviceTraits {
            strips_8021q: own.strips_8021q || strips,
            ..own
        })
    }

    /// Sets the link up for trials of this kind, and for no other.
    pub fn prepare(&mut self, handover: Handover, filters: &Filters) -> Result<()> {
        let was = std::mem::replace(&mut self.handover, handover);
        if was != handover {
            self.switch(was, false, filters)?;
            if let Err(error) = self.switch(handover, true, filters) {
                self.handover = Handover::Linear;
                return Err(error);
            }
        }
        Ok(())
    }

    fn switch(&mut self, handover: Handover, is_on: bool, filters: &Filters) -> Result<()> {
        let bed = &self.bed;
        match handover {
            Handover::Cloned => {
                let sniffer = match self.sniffer.take() {
                    Some(sniffer) => sniffer,
                    None => packet_socket(&bed.sender, libc::ETH_P_ALL as u16)?,
                };
                let is_deaf = i32::from(!is_on);
                sys::set_option(
                    &sniffer,
                    libc::SOL_PACKET,
                    libc::PACKET_IGNORE_OUTGOING,
                    &is_deaf,
                )?;
                self.sniffer = Some(sniffer);
            }
            Handover::HeadersInFragments | Handover::PayloadInFragments if self.ring.is_none() => {
                self.ring = Some(PacketRing::new(outlet(&bed.sender)?)?);
            }
            Handover::SmallMtu => bed.set_second_mtu(if is_on { SMALL_MTU } else { MTU })?,
            // Generic XDP would keep GRO off anyway.
            Handover::Merged if self.hook == Family::Tc => {
                if self.segments_end.is_none() {
                    let end = self.segments_end.insert(bed.add_segmenting_link()?);
                    end.add_first_filter(&filters.after_segmenting)?;
                }
                bed.set_gro(is_on)?;
                if let Some(manifest) = &self.manifest {
                    let mut undo = UndoStack::default();
                    self.has_gro = !device::stop_merging(
                        &bed.receiver,
                        &device::needs_off(manifest),
                        false,
                        &mut undo,
                    )?
                    .contains(&"rx-gro");
                    undo.abandon();
                }
            }
            Handover::NoEthernet if self.tun.is_none() => {
                let (tun, file) = bed.add_tun()?;
                if let Some(manifest) = &self.manifest {
                    device::admit(&tun, manifest)
                        .map_err(|_| anyhow!("`attach` refuses such a device"))?;
                }
                add_filter_behind(&tun, filters)?;
                self.tun = Some((tun, file));
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns the outcome, and whether the skb was seen to be as the trial asks.
    ///
    /// The caller stays on one CPU, so the kernel is as a rule done with a frame when the send returns.
    pub fn send(&self, trial: &Trial, observer: &Observer) -> Result<(Outcome, bool)> {
        self.empty_sniffer();
        for frame in &trial.frames {
            self.send_frame(frame, trial.linear_bytes)
                .context("sending a frame")?;
        }
        let mut seen = Observation::default();
        self.collect(observer, &mut seen);
        if seen.outcome.outputs.is_empty() && seen.outcome.verdicts.last() != Some(&Verdict::Drop) {
            std::thread::sleep(PATIENCE);
            self.collect(observer, &mut seen);
        }
        if self.hook == Family::Tc {
            seen.count_clones_as_sent_on();
        }
        seen.outcome.leave_out_runts();
        if self.hook == Family::Xdp && trial.handover != Handover::NoEthernet {
            seen.outcome.assume_ethernet_header();
        }
        if trial.handover == Handover::FilterBehind {
            seen.outcome.leave_out_the_stacks_own();
        }
        let mut arrivals = seen.arrivals.iter();
        let is_as_asked = match trial.handover {
            Handover::Cloned => self.empty_sniffer() > 0,
            Handover::HeadersInFragments | Handover::PayloadInFragments => {
                arrivals.any(|skb| Some(skb.linear_length as usize) == trial.linear_bytes)
            }
            Handover::Merged => !self.has_gro || arrivals.any(|skb| skb.segments > 1),
            Handover::TagStripped => arrivals.any(|skb| skb.tag_protocol != 0),
            Handover::Tagged => true,
            _ => arrivals.any(|skb| skb.linear_length == skb.length),
        };
        Ok((seen.outcome, is_as_asked))
    }

    fn tun_in_use(&self) -> Option<&File> {
        let tun = self
            .tun
            .as_ref()
            .filter(|_| self.handover == Handover::NoEthernet);
        tun.map(|(_, file)| file)
    }

    fn send_frame(&self, frame: &[u8], linear_bytes: Option<usize>) -> Result<()> {
        if let Some(mut tun) = self.tun_in_use() {
            tun.write_all(frame)?;
        } else if let Some((ring, bytes)) = self.ring.as_ref().zip(linear_bytes) {
            ring.send(frame, bytes)?;
        } else {
            socket::send(self.outlet.as_raw_fd(), frame, MsgFlags::empty())?;
        }
        Ok(())
    }

    fn collect(&self, observer: &Observer, seen: &mut Observation) {
        observer.read_into(seen);
        while let Some(mut tun) = self.tun_in_use() {
            let mut frame = vec![0; 2 * MTU as usize];
            let Ok(length) = tun.read(&mut frame) else {
                break;
            };
            frame.truncate(length);
            seen.outcome.outputs.push(Output {
                place: Place::Sender,
                frame,
                marks: Marks::default(),
            });
        }
    }

    /// Returns how many frames it held.
    fn empty_sniffer(&self) -> usize {
        let sniffer = self
            .sniffer
            .as_ref()
            .filter(|_| self.handover == Handover::Cloned);
        let take = || socket::recv(sniffer?.as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT).ok();
        std::iter::from_fn(take).count()
    }
}

fn add_filter_behind(device: &Device, filters: &Filters) -> Result<()> {
    device.add_outer_filter(Direction::Ingress, &filters.behind_program)
}

/// Told the true protocol, the sender would find the transport header, and veth would pass that on
/// as no NIC does. At tc, a frame then couldn't be cut short of it.
fn outlet(device: &Device) -> Result<OwnedFd> {
    const LOCAL_EXPERIMENTAL: u16 = 0x88b5;
    packet_socket(device, LOCAL_EXPERIMENTAL)
}

fn packet_socket(device: &Device, protocol: u16) -> Result<OwnedFd> {
    device
        .netns
        .enter(|| sys::net::packet_socket(device.ifindex, protocol))
}
