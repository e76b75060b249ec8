//! The private link on which one program receives its packets, in any scenario.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use libc::{PACKET_IGNORE_OUTGOING, SOL_PACKET};
use nix::sys::socket::{self, MsgFlags};

use crate::case::TestCase;
use crate::effects::{Action, Effects, ExitPoint, SentFrame, SkbMeta};
use crate::monitor::{CaseLog, Filters, Monitor};
use crate::scenario::{SMALL_MTU, Scenario};
use hookbench_deploy::attach::device;
use hookbench_net::sys;
use hookbench_net::sys::packet_ring::PacketRing;
use hookbench_net::testbed::hooks::Direction::{Egress, Ingress};
use hookbench_net::testbed::{CheckBed, Device, UndoStack};
use hookbench_record::model::{DeviceTraits, Family};
use hookbench_rewrite::export::Manifest;

/// The longest IP packet that is sent. With its headroom and `skb_shared_info`, it fits in a page.
pub const MAX_PACKET_BYTES: usize = 3500;
/// Leaves room for a header that the program adds to the longest packet.
const MTU: u32 = MAX_PACKET_BYTES as u32 + 256;
/// How long to wait for a packet that a busy kernel has deferred to ksoftirqd.
const SOFTIRQ_WAIT: Duration = Duration::from_micros(50);
/// The protocol that the sender claims for every frame. Given the true one, it would set the transport
/// header, and veth, unlike a NIC, would pass that on. tc then couldn't trim a frame short of it.
const ETH_P_802_EX1: u16 = 0x88b5;

pub struct TestLink {
    pub hook: Family,
    /// Set if the program is an export. The devices are then configured as by `attach`.
    pub manifest: Option<Manifest>,
    /// False if the export needs GRO off.
    allows_gro: bool,
    socket: OwnedFd,
    scenario: Scenario,
    // These four are created by the first scenario that needs them.
    ring: Option<PacketRing>,
    /// It holds a clone of each skb that is sent.
    sniffer: Option<OwnedFd>,
    segmenter: Option<Device>,
    pub tun: Option<(Device, File)>,
    pub bed: CheckBed,
}

impl TestLink {
    pub fn new(
        hook: Family,
        manifest: Option<Manifest>,
        ifindex: u32,
        is_router: bool,
        filters: &Filters,
    ) -> Result<Self> {
        let bed = CheckBed::new(ifindex, MTU, is_router)?;
        let (sender, receiver) = (&bed.sender, &bed.receiver);
        sender.add_outer_filter(Egress, &filters.before_sending)?;
        sender.add_first_filter(&filters.at_sender)?;
        bed.far_end.add_first_filter(&filters.at_far_end)?;
        receiver.add_outer_filter(Ingress, &filters.behind_program)?;
        for port in [receiver, &bed.second_port] {
            port.add_outer_filter(Egress, &filters.at_egress)?;
        }
        Ok(Self {
            hook,
            manifest,
            allows_gro: true,
            socket: packet_socket(sender, ETH_P_802_EX1)?,
            scenario: Scenario::Linear,
            ring: None,
            sniffer: None,
            segmenter: None,
            tun: None,
            bed,
        })
    }

    /// A filter at the sender emulates VLAN stripping, so the device's features don't show it.
    pub fn traits(&self) -> Result<DeviceTraits> {
        let mut traits = self.bed.receiver.traits()?;
        traits.strips_8021q |= self.scenario == Scenario::TagStripped;
        // GRO is on in one scenario, and no GSO skb is ever sent.
        traits.gso_is_from_gro = Some(true);
        Ok(traits)
    }

    pub fn set_scenario(&mut self, scenario: Scenario, filters: &Filters) -> Result<()> {
        if self.scenario != scenario {
            let previous = std::mem::take(&mut self.scenario);
            self.configure(previous, false, filters)?;
            self.configure(scenario, true, filters)?;
            self.scenario = scenario;
        }
        Ok(())
    }

    fn configure(&mut self, scenario: Scenario, is_on: bool, filters: &Filters) -> Result<()> {
        let bed = &self.bed;
        match scenario {
            Scenario::Cloned => {
                let sniffer = match self.sniffer.take() {
                    Some(sniffer) => sniffer,
                    None => packet_socket(&bed.sender, libc::ETH_P_ALL as u16)?,
                };
                let ignores = i32::from(!is_on);
                sys::set_option(&sniffer, SOL_PACKET, PACKET_IGNORE_OUTGOING, &ignores)?;
                self.sniffer = Some(sniffer);
            }
            Scenario::HeadersInFragments | Scenario::PayloadInFragments if self.ring.is_none() => {
                self.ring = Some(PacketRing::new(packet_socket(&bed.sender, ETH_P_802_EX1)?)?);
            }
            Scenario::SmallMtu => bed.set_second_mtu(if is_on { SMALL_MTU } else { MTU })?,
            // With generic XDP, netif_elide_gro() keeps GRO off anyway.
            Scenario::Merged if self.hook == Family::Tc => {
                if self.segmenter.is_none() {
                    let end = self.segmenter.insert(bed.add_segmenting_link()?);
                    end.add_first_filter(&filters.after_segmenting)?;
                }
                bed.set_gro(is_on)?;
                if let Some(manifest) = &self.manifest {
                    let (features, mut undo) = (device::needs_off(manifest), UndoStack::default());
                    let disabled = device::disable_gro(&bed.receiver, &features, false, &mut undo)?;
                    self.allows_gro = !disabled.contains(&"rx-gro");
                    undo.abandon();
                }
            }
            Scenario::NoEthernet if self.tun.is_none() => {
                let (tun, file) = bed.add_tun()?;
                if let Some(manifest) = &self.manifest {
                    device::require_suitable(&tun, manifest)
                        .map_err(|_| anyhow!("`attach` refuses such a device"))?;
                }
                tun.add_outer_filter(Ingress, &filters.behind_program)?;
                self.tun = Some((tun, file));
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns the effects, and whether the skb was seen to have the scenario's layout.
    ///
    /// The caller is pinned to one CPU, so the softirq has normally run when the send returns.
    pub fn send(&self, case: &TestCase, monitor: &Monitor) -> Result<(Effects, bool)> {
        self.drain_sniffer();
        for frame in &case.frames {
            self.send_frame(frame, case).context("sending a frame")?;
        }
        let mut log = CaseLog::default();
        self.collect(monitor, &mut log);
        if log.effects.outputs.is_empty() && log.effects.verdicts.last() != Some(&Action::Drop) {
            std::thread::sleep(SOFTIRQ_WAIT);
            self.collect(monitor, &mut log);
        }
        let mut arrivals = log.arrivals.iter();
        let is_verified = match case.scenario {
            Scenario::Cloned => self.drain_sniffer() > 0,
            Scenario::HeadersInFragments | Scenario::PayloadInFragments => {
                arrivals.any(|skb| Some(skb.linear_length as usize) == case.linear_bytes)
            }
            Scenario::Merged => !self.allows_gro || arrivals.any(|skb| skb.segments > 1),
            Scenario::TagStripped => arrivals.any(|skb| skb.tag_protocol != 0),
            Scenario::Tagged => true,
            _ => arrivals.any(|skb| skb.linear_length == skb.length),
        };
        Ok((log.into_effects(self.hook, case.scenario), is_verified))
    }

    fn active_tun(&self) -> Option<&File> {
        let (_, file) = self.tun.as_ref()?;
        (self.scenario == Scenario::NoEthernet).then_some(file)
    }

    fn send_frame(&self, frame: &[u8], case: &TestCase) -> Result<()> {
        if let Some(mut tun) = self.active_tun() {
            tun.write_all(frame)?;
        } else if let Some((ring, linear_bytes)) = self.ring.as_ref().zip(case.linear_bytes) {
            ring.send(frame, linear_bytes)?;
        } else {
            socket::send(self.socket.as_raw_fd(), frame, MsgFlags::empty())?;
        }
        Ok(())
    }

    fn collect(&self, monitor: &Monitor, log: &mut CaseLog) {
        monitor.read_into(log);
        while let Some(mut tun) = self.active_tun()
            && let mut frame = vec![0; 2 * MTU as usize]
            && let Ok(length) = tun.read(&mut frame)
        {
            frame.truncate(length);
            let (exit, meta) = (ExitPoint::Sender, SkbMeta::default());
            log.effects.outputs.push(SentFrame { exit, frame, meta });
        }
    }

    /// Returns how many frames it held.
    fn drain_sniffer(&self) -> usize {
        let (Some(sniffer), Scenario::Cloned) = (&self.sniffer, self.scenario) else {
            return 0;
        };
        let receive = || socket::recv(sniffer.as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT).ok();
        std::iter::from_fn(receive).count()
    }
}

fn packet_socket(device: &Device, protocol: u16) -> Result<OwnedFd> {
    let open = || sys::net::packet_socket(device.ifindex, protocol);
    device.netns.enter(open)
}
