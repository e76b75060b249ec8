//! The settings of one case, with every default filled in.

use serde::{Deserialize, Serialize};

use super::{
    Cache, Checksum, Framing, Generator, Ip, Link, Offloads, Params, Receiver, Side, Switch,
    TapPath, Traffic, Transport,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunCase {
    pub link: Link,
    /// Whether the receiver is a router, and the traffic ends beyond its second link.
    pub forwards: bool,
    pub mtu: usize,
    /// `None` leaves them as they are.
    pub offloads: Option<Offloads>,
    /// Only on a tap.
    pub tap_path: Option<TapPath>,
    pub traffic: Traffic,
    /// Only for generated traffic.
    pub generator: Option<Generator>,
    /// The Ethernet frame without FCS. Only for generated traffic.
    pub size: Option<usize>,
    pub batch: usize,
    pub is_batch_named: bool,
    /// Frames a second, if the traffic is paced.
    pub rate: Option<f64>,
    pub receiver: Receiver,
    pub wake_ups: WakeUps,
    /// `None` on an existing device, which leaves the payload wherever it does.
    pub cache: Option<Cache>,
    /// This and the next two are `None` unless the user gave the option.
    pub flows: Option<u32>,
    pub ip: Option<Ip>,
    pub vlan: Option<u16>,
}

/// When a datagram receiver runs, on a CPU that it shares with the sender.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum WakeUps {
    AsScheduled,
    /// It reads each datagram before the next is sent.
    ForEachDatagram,
    /// Only at the end of the sender's time slice. A gated run uses this, to leave its time to the packets.
    Seldom,
}

/// What the cases of one job have in common. It lacks the settings in which they may differ: the
/// size, the batch, the tap's path, and whether the payload is hot or cold.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobSettings {
    pub link: Link,
    pub forwards: bool,
    pub mtu: usize,
    pub offloads: Option<Offloads>,
    pub traffic: Traffic,
    pub generator: Option<Generator>,
    pub rate: Option<f64>,
    pub receiver: Receiver,
    pub wake_ups: WakeUps,
    /// Cases with other flows would leave their entries in the program's maps.
    pub flows: Option<u32>,
    pub framing: Framing,
    pub uses_one_cpu: bool,
    pub has_application_latency: bool,
    /// Whether frames exceed the MTU. Only a tap opened with `IFF_VNET_HDR` accepts those.
    pub sends_gso: bool,
}

impl JobSettings {
    /// Under two-way traffic the program is attached at the sender too, unless the receiver is a
    /// router.
    pub fn runs_program_on(&self, side: Side) -> bool {
        side == Side::Receiver || (self.traffic.is_two_way() && !self.forwards)
    }
}

impl RunCase {
    pub fn uses_netperf(&self) -> bool {
        self.generator == Some(Generator::Netperf)
    }

    pub fn framing(&self) -> Framing {
        Framing::new(self.ip, self.vlan)
    }

    /// The longest frame that the MTU allows.
    pub fn full_frame(&self) -> usize {
        self.framing().full_frame(self.mtu)
    }

    pub fn is_cold(&self) -> bool {
        self.cache == Some(Cache::Cold)
    }

    /// Whether its traffic gives an `rtt` or a `oneway`.
    fn has_application_latency(&self) -> bool {
        if self.generator != Some(Generator::Builtin) {
            return false;
        }
        match self.traffic.transport() {
            Transport::Tcp => self.traffic.is_request_response(),
            // Writing a time stamp into a cold payload would warm it.
            Transport::Udp => !self.is_cold(),
        }
    }

    /// Cases for which this is equal can share a set-up.
    pub fn common(&self) -> JobSettings {
        JobSettings {
            link: self.link,
            forwards: self.forwards,
            mtu: self.mtu,
            offloads: self.offloads,
            traffic: self.traffic.clone(),
            generator: self.generator,
            rate: self.rate,
            receiver: self.receiver,
            wake_ups: self.wake_ups,
            flows: self.flows,
            framing: self.framing(),
            uses_one_cpu: self.cache.is_some_and(Cache::uses_one_cpu),
            has_application_latency: self.has_application_latency(),
            sends_gso: self.size.is_some_and(|size| size > self.full_frame()),
        }
    }

    /// Its settings as the result records them, without the programs.
    pub fn params(&self) -> Params {
        let sends_batches = self.generator == Some(Generator::Builtin)
            && self.traffic.transport() == Transport::Udp
            && self.tap_path.is_none()
            && !self.is_cold();
        Params {
            traffic: Some(self.traffic.redacted()),
            link: Some(self.link),
            forward: self.forwards.then_some(Switch::On),
            mtu: Some(self.mtu),
            size: self.size,
            offloads: self.offloads,
            cache: self.cache,
            tap_path: self.tap_path,
            generator: self.generator,
            receiver: Some(self.receiver).filter(|&receiver| receiver != Receiver::Socket),
            batch: (sends_batches || self.is_batch_named).then_some(self.batch),
            rate: self.rate,
            flows: self.flows,
            ip: self.ip,
            vlan: self.vlan,
            ..Params::default()
        }
    }
}

/// A setting that is `None` wasn't asked for, and is left as the device or the socket has it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TxCase {
    pub link: Link,
    pub mtu: usize,
    pub size: usize,
    pub batch: usize,
    pub threads: usize,
    pub rate: Option<f64>,
    pub scatter_gather: Option<Switch>,
    pub checksum: Option<Checksum>,
    pub need_wakeup: Option<Switch>,
    pub busy_poll: Option<Switch>,
}

impl TxCase {
    pub fn params(&self) -> Params {
        Params {
            link: Some(self.link),
            mtu: Some(self.mtu),
            size: Some(self.size),
            batch: Some(self.batch),
            threads: Some(self.threads),
            rate: self.rate,
            scatter_gather: self.scatter_gather,
            checksum: self.checksum,
            need_wakeup: self.need_wakeup,
            busy_poll: self.busy_poll,
            ..Params::default()
        }
    }
}
