//! What each kind of link can carry, and its MTU.

use anyhow::Result;

use super::{DEFAULT_MTU, LOOPBACK_MTU, MTUS, RunOptions, ensure_within};
use hookbench_base::error::ensure_usage;
use hookbench_record::model::{Link, Offloads, Receiver, Traffic};

impl RunOptions {
    pub(super) fn validate_link(&self) -> Result<()> {
        ensure_usage!(
            self.link == Link::Tap || self.tap_paths.is_empty(),
            "--tap-path needs --link tap"
        );
        match self.link {
            Link::Veth => {}
            Link::Tap => ensure_usage!(
                self.offloads.is_empty(),
                "--offloads is for veth; on a tap, a --size above the MTU makes GSO frames"
            ),
            Link::Lo => self.validate_loopback()?,
            Link::Dev => self.validate_device()?,
        }
        if self.forwards {
            ensure_usage!(
                matches!(self.link, Link::Veth | Link::Tap),
                "--forward needs a veth or a tap of hookbench's own"
            );
            ensure_usage!(
                !self.has_vlan(),
                "--forward has no VLAN devices to route between, so it takes no --vlan"
            );
            ensure_usage!(
                self.receiver == Receiver::Socket,
                "--receiver xsk would take the packets that --forward is to send on"
            );
        }
        Ok(())
    }

    fn has_vlan(&self) -> bool {
        self.vlans.iter().any(|&id| id != 0)
    }

    fn validate_loopback(&self) -> Result<()> {
        ensure_usage!(
            self.offloads.iter().all(|&one| one == Offloads::Tso),
            "lo has no wire and no GRO, so its --offloads are always tso"
        );
        let is_from_a_socket = |traffic: &Traffic| traffic.is_generated() && !traffic.is_xsk();
        ensure_usage!(
            self.traffic.iter().all(is_from_a_socket)
                && self.receiver == Receiver::Socket
                && self.flows.is_empty()
                && !self.has_vlan(),
            "lo carries one flow between two TCP or UDP sockets: no AF_XDP, capture, --flows or --vlan"
        );
        Ok(())
    }

    fn validate_device(&self) -> Result<()> {
        let device = self.shared.device.as_ref();
        ensure_usage!(
            device.is_some_and(|device| device.has_far_end()) || self.traffic.is_empty(),
            "--traffic on an existing device needs --peer or --loop to send it"
        );
        ensure_usage!(
            self.traffic.iter().all(Traffic::is_generated),
            "a capture is replayed on the private link only"
        );
        ensure_usage!(
            self.receiver == Receiver::Socket,
            "--receiver xsk would take a real device's queue from its users"
        );
        Ok(())
    }

    pub(super) fn default_mtu(&self) -> usize {
        match &self.shared.device {
            Some(device) => device.mtu,
            None if self.link == Link::Lo => LOOPBACK_MTU,
            None => DEFAULT_MTU,
        }
    }

    /// An existing device may be a loopback. If its limit is lower, the kernel refuses the MTU.
    pub(super) fn validate_mtu(&self, mtu: usize) -> Result<()> {
        let largest = match self.link {
            Link::Veth | Link::Tap => *MTUS.end(),
            Link::Lo | Link::Dev => LOOPBACK_MTU.max(self.default_mtu()),
        };
        ensure_within("--mtu", mtu, *MTUS.start()..=largest, "")
    }
}
