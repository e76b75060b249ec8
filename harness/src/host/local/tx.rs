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
    work: TxWork,
}

impl TxSetUp {
    pub fn new(work: TxWork, device: Option<DeviceEnd>, cpus: Cpus) -> Result<Self> {
        let link = match device {
            Some(end) => LinkEnds::borrow(end, cpus)?,
            None => LinkEnds::private(private_testbed(&work)?, cpus)?,
        };
        let mut set_up = Self {
            sender: None,
            sink: None,
            link,
            work,
        };
        set_up.build_ends()?;
        Ok(set_up)
    }

    /// Each pass opens its own sockets, so on a borrowed device there is nothing to renew.
    pub fn renew(&mut self) -> Result<()> {
        if self.link.is_private() {
            self.link.renew(|| private_testbed(&self.work))?;
            self.build_ends()?;
        }
        Ok(())
    }

    fn build_ends(&mut self) -> Result<()> {
        let cpus = self.link.cpus;
        if let Some(device) = self.link.testbed.sender.clone() {
            self.sender = Some(Sender::new(device, self.work.clone(), cpus)?);
        }
        if let Some(device) = self.link.testbed.receiver.clone() {
            self.sink = Some(Sink::new(device, cpus.receiver, &mut self.link.changes)?);
        }
        Ok(())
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

fn private_testbed(work: &TxWork) -> Result<Testbed> {
    Testbed::veth(work.case.mtu as u32, Offloads::Wire, false)
}
