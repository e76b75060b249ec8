//! What both ends of a flow need to know.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::flows::FlowHeaders;
use hookbench_record::model::{Framing, RunCase};
use hookbench_record::packets::Addresses;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FlowSpec {
    pub case: RunCase,
    /// A port of 0 is filled in when its socket is bound.
    pub addresses: Addresses,
    /// Whether the next flow will reuse these ports, so that this one must leave no TIME_WAIT socket.
    pub keeps_its_ports: bool,
    /// netserver's port, once it listens.
    pub control_port: Option<u16>,
    /// The index at which the replay of a capture starts.
    pub first_frame: u64,
    /// Every thread and child stops after this long, even if hookbench hangs.
    pub lifetime: Duration,
}

impl FlowSpec {
    pub(super) fn frame_bytes(&self) -> Result<usize> {
        let RunCase { size, traffic, .. } = &self.case;
        size.with_context(|| format!("{traffic} traffic has no one frame size"))
    }

    pub(super) fn payload_bytes(&self) -> Result<usize> {
        let transport = self.case.traffic.transport();
        Ok(self.frame_bytes()? - self.case.framing().payload_at(transport))
    }

    /// `None` if the frames differ only in their timestamps.
    pub(super) fn headers(&self, addresses: &Addresses, frame: &[u8]) -> Option<FlowHeaders> {
        let is_plain = self.case.flows.is_none() && self.case.framing() == Framing::PLAIN;
        (!is_plain).then(|| FlowHeaders::new(addresses, frame, self.case.flows.unwrap_or(1)))
    }
}
