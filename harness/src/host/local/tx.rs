//! This host's part of a set-up for `tx`: the sending end, the counting end, or both.

use anyhow::{Context, Result};

use super::health::Warning;
use super::link::LinkEnds;
use super::sender::Sender;
use super::sink::Sink;
use crate::host::{Description, Reply, TxRequest};
use crate::machine::Cpus;
use crate::model::{Mode, Offloads, Side};
use crate::plan::{DeviceEnd, TxWork};
use crate::testbed::Testbed;

/// Fields drop in order, so the link's settings are restored last.
pub struct TxSetUp {
    sender: Option<Sender>,
    sink: Option<Sink>,
    link: LinkEnds,
}

impl TxSetUp {
    pub fn new(work: TxWork, device: Option<DeviceEnd>, cpus: Cpus) -> Result<Self> {
        let link = match device {
            Some(end) => LinkEnds::borrow(end, cpus)?,
            None => {
                let testbed = Testbed::veth(work.case.mtu as u32, Offloads::Wire, false)?;
                LinkEnds::private(testbed, cpus)?
            }
        };
        let mut set_up = Self {
            sender: None,
            sink: None,
            link,
        };
        if let Some(device) = set_up.link.testbed.sender.clone() {
            set_up.sender = Some(Sender::new(device, work, cpus)?);
        }
        if let Some(device) = set_up.link.testbed.receiver.clone() {
            set_up.sink = Some(Sink::new(device, cpus.receiver, &mut set_up.link.changes)?);
        }
        Ok(set_up)
    }

    pub fn answer(&mut self, request: TxRequest) -> Result<Reply> {
        Ok(match request {
            TxRequest::Listen {
                addresses,
                application,
            } => self.sink()?.listen(addresses, application)?.into(),
            TxRequest::TakeArrivals => self.sink()?.take_arrivals()?.into(),
            TxRequest::StartCapture => self.sink()?.start_capture()?.into(),
            TxRequest::EndCapture => self.sink()?.end_capture()?.into(),
            TxRequest::SendOne { mode, addresses } => {
                if mode == Mode::XskZerocopy {
                    self.link
                        .permit("zero-copy", "takes receive queue 0 from the host")?;
                }
                self.sender()?.send_one(mode, addresses)?.into()
            }
            TxRequest::StartSending(sending) => self.sender()?.start(&sending)?.into(),
            TxRequest::IsSending => self.sender()?.is_sending()?.into(),
            TxRequest::StopSending => self.sender()?.stop()?.into(),
        })
    }

    pub fn describe(&self) -> Result<Description> {
        self.link.describe(Side::Sender)
    }

    pub fn tasks(&self) -> Vec<i32> {
        self.sender.iter().flat_map(Sender::tasks).collect()
    }

    pub fn tear_down(mut self) -> Result<Vec<Warning>> {
        self.sender = None;
        self.link.release()
    }

    fn sender(&mut self) -> Result<&mut Sender> {
        self.sender
            .as_mut()
            .context("this host doesn't have the sending end")
    }

    fn sink(&mut self) -> Result<&mut Sink> {
        self.sink
            .as_mut()
            .context("this host doesn't have the receiving end")
    }
}
