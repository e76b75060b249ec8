//! Counts what becomes of the packets on a private link.
//!
//! The counts come from the program, three devices and the IP layer, and must agree exactly. So they
//! are read with the traffic stopped: from the sender's own CPU, which preempts the sender, and
//! repeatedly until two readings are equal.

use std::sync::Weak;

use anyhow::{Context, Result};
use hookbench_programs::layout::{Audit, AuditSettings};

use crate::host::Audited;
use crate::plan::RunWork;
use crate::probe::audit::{self, Auditor};
use hookbench_net::sys::{self, xsk::CountingSocket};
use hookbench_net::testbed::{Device, Testbed};
use hookbench_record::model::Offloads;
use hookbench_record::packets::{ETHERNET_BYTES, VLAN_TAG_BYTES};
use hookbench_record::{HeaderCounts, Outcome};

/// One or two are enough, unless the sender can't be preempted.
const MAX_READINGS: usize = 50;

/// The kernel's own counters, in packets.
#[derive(Clone, Copy, Default, PartialEq)]
struct KernelCounters {
    at_receiver: u64,
    /// These are skbs, however many frames each was merged from.
    delivered: u64,
    replies: u64,
    /// In either direction.
    forwarded: u64,
    at_sender: u64,
    at_far_end: u64,
    /// What the program redirected to the receiver's AF_XDP socket.
    at_socket: u64,
    /// Packets that arrived on a router's second link.
    from_far_end: u64,
    udp_checksum_errors: u64,
}

impl KernelCounters {
    fn read(testbed: &Testbed, socket: &Weak<CountingSocket>) -> Result<Self> {
        let receiver = testbed.receiver.as_ref().context("there is no receiver")?;
        let arrived = |device: Option<&Device>| match device {
            Some(device) => anyhow::Ok(device.counters()?.packets),
            None => Ok(0),
        };
        let ip = receiver.netns.ip_counters()?;
        Ok(Self {
            at_receiver: arrived(Some(receiver))?,
            delivered: ip.delivered,
            replies: ip.sent,
            forwarded: ip.forwarded,
            udp_checksum_errors: ip.udp_checksum_errors,
            from_far_end: arrived(testbed.second_port.as_ref())?,
            at_sender: arrived(testbed.sender.as_ref())?,
            at_far_end: arrived(testbed.far_ends.first())?,
            at_socket: socket.upgrade().map_or(Ok(0), |one| one.arrivals())?,
        })
    }

    fn since(self, start: Self) -> Self {
        Self {
            at_receiver: self.at_receiver - start.at_receiver,
            delivered: self.delivered - start.delivered,
            replies: self.replies.saturating_sub(start.replies),
            forwarded: self.forwarded - start.forwarded,
            from_far_end: self.from_far_end - start.from_far_end,
            udp_checksum_errors: self.udp_checksum_errors - start.udp_checksum_errors,
            at_sender: self.at_sender - start.at_sender,
            at_far_end: self.at_far_end - start.at_far_end,
            at_socket: self.at_socket.saturating_sub(start.at_socket),
        }
    }
}

pub struct LinkAudit {
    pub auditor: Auditor,
    settings: AuditSettings,
    senders_cpu: usize,
    is_merging: bool,
    socket: Weak<CountingSocket>,
    start: KernelCounters,
}

impl LinkAudit {
    pub fn new(work: &RunWork, senders_cpu: usize) -> Result<Self> {
        let common = &work.common;
        let is_merging = common.offloads == Some(Offloads::Gro);
        let settings = AuditSettings {
            counts_segments: is_merging.into(),
            longest_frame: (common.mtu + ETHERNET_BYTES + VLAN_TAG_BYTES) as u32,
            keeps_frames: work.keeps_frames.into(),
            ..AuditSettings::default()
        };
        Ok(Self {
            auditor: Auditor::new()?,
            settings,
            senders_cpu,
            is_merging,
            socket: Weak::new(),
            start: KernelCounters::default(),
        })
    }

    pub fn open(&mut self, testbed: &Testbed, socket: Weak<CountingSocket>) -> Result<()> {
        self.socket = socket;
        let receiver = testbed.receiver.as_ref().context("there is no receiver")?;
        self.auditor.configure(&AuditSettings {
            ifindex: receiver.ifindex,
            netns_inode: receiver.netns.inode,
            ..self.settings
        })?;
        (self.start, ()) = self.at_rest(testbed, || self.auditor.clear())?;
        Ok(())
    }

    pub fn close(&self, testbed: &Testbed, has_program: bool) -> Result<Audited> {
        let (end, mut counts) = self.at_rest(testbed, || self.auditor.counts())?;
        let frames = self.auditor.kept_frames(&counts)?;
        if !has_program {
            counts.skbs[PASS] = counts.skbs_in;
            counts.frames[PASS] = counts.frames_in;
        }
        let is_router = testbed.second_port.is_some();
        let mut outcome = outcome(&counts, end.since(self.start), is_router);
        // GRO may still hold frames that the device has counted.
        if self.is_merging {
            outcome.offered = counts.frames.iter().sum();
        }
        Ok(Audited { outcome, frames })
    }

    /// Runs `work` while no packet moves. Also returns the counters at that moment.
    fn at_rest<T>(
        &self,
        testbed: &Testbed,
        work: impl Fn() -> Result<T>,
    ) -> Result<(KernelCounters, T)> {
        let _affinity = sys::Affinity::of_thread([self.senders_cpu])?;
        // With hundreds of possible CPUs, two readings outlast an ordinary thread's time slice.
        let _priority = sys::RealTimeGuard::if_allowed();
        let mut before = KernelCounters::read(testbed, &self.socket)?;
        for _ in 0..MAX_READINGS {
            let result = work()?;
            let after = KernelCounters::read(testbed, &self.socket)?;
            if after == before {
                return Ok((after, result));
            }
            before = after;
        }
        anyhow::bail!("the traffic never came to rest")
    }
}

const PASS: usize = libbpf_sys::XDP_PASS as usize;

/// Where packets ended up is taken from the kernel's counters, whatever the verdicts say.
fn outcome(counts: &Audit, kernel: KernelCounters, is_router: bool) -> Outcome {
    let [aborted, dropped, passed, bounced, redirected] = counts.frames;
    // At tc the program sees GRO's merged skbs. At XDP any merging comes after it.
    let met_merged_skbs = passed > counts.skbs[PASS] || counts.skbs_in > counts.skbs[PASS];
    let (frames, skbs) = if met_merged_skbs && passed > 0 {
        (passed, counts.skbs[PASS])
    } else {
        (counts.frames_in, counts.skbs_in)
    };
    let as_frames = |count: u64| (count * frames).checked_div(skbs).unwrap_or(count);
    // A router forwards replies to the first link. Packets from its own stack may leave by either link.
    let at_sender = kernel.at_sender.saturating_sub(kernel.from_far_end);
    let came_back = at_sender.saturating_sub(kernel.replies);
    let own_at_far_end = if is_router {
        kernel.replies.saturating_sub(at_sender)
    } else {
        0
    };
    let went_on = kernel.at_far_end.saturating_sub(own_at_far_end);
    let forwarded = as_frames(kernel.forwarded.saturating_sub(kernel.from_far_end));
    let forwarded_on = forwarded.min(went_on);
    let forwarded_back = (forwarded - forwarded_on).min(came_back);
    let mut drop_reasons = audit::drop_reasons(counts);
    // A long datagram's checksum is checked in recvmsg, where the skb has no device to tell its namespace.
    if kernel.udp_checksum_errors > 0 {
        drop_reasons.insert("UDP_CSUM".into(), kernel.udp_checksum_errors);
    }
    let census = counts.census;
    Outcome {
        // A tap's counter misses some of what native XDP drops.
        offered: kernel.at_receiver.max(counts.frames.iter().sum()),
        passed,
        dropped: dropped + aborted,
        sent_on: bounced + redirected,
        delivered: as_frames(kernel.delivered),
        forwarded: forwarded_on + forwarded_back,
        returned: came_back - forwarded_back,
        redirected: went_on - forwarded_on + kernel.at_socket,
        to_socket: kernel.at_socket,
        resized: counts.resized,
        oversize: counts.oversize,
        longest_sent: counts.longest_sent,
        checksum_edits: counts.checksum_edits,
        drop_reasons,
        headers: Some(HeaderCounts {
            skbs: census.skbs,
            ipv4: census.ipv4,
            ipv6: census.ipv6,
            tagged: census.tagged,
            vlan: census.vlan as u16,
            flows: census.flows,
        }),
    }
}

#[test]
fn what_the_stack_got_counts_though_every_verdict_was_a_drop() {
    let dropped = [0, 100, 0, 0, 0];
    let counts = Audit {
        skbs_in: 100,
        frames_in: 100,
        skbs: dropped,
        frames: dropped,
        ..Audit::default()
    };
    let kernel = KernelCounters {
        at_receiver: 100,
        delivered: 100,
        ..KernelCounters::default()
    };
    assert_eq!(outcome(&counts, kernel, false).delivered, 100);
}
