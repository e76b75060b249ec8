//! A BPF program for a raw tracepoint.

use std::ffi::CStr;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};

use hookbench_net::program::Linked;
use hookbench_net::sys::bpf::Program;

pub struct RawTracepoint {
    program: Program,
    tracepoint: &'static CStr,
    link: Option<OwnedFd>,
}

impl RawTracepoint {
    pub fn load(linked: &Linked, name: &str, tracepoint: &'static CStr) -> Result<Self> {
        Ok(Self {
            program: linked.load_unchanged(name, libbpf_sys::BPF_PROG_TYPE_RAW_TRACEPOINT)?,
            tracepoint,
            link: None,
        })
    }

    /// It stays attached until the returned link is closed.
    pub fn attach(&self) -> Result<OwnedFd> {
        let name = self.tracepoint.to_string_lossy();
        let link = self.program.attach_raw_tracepoint(self.tracepoint);
        link.with_context(|| format!("attaching to the {name} tracepoint"))
    }

    pub fn set_attached(&mut self, on: bool) -> Result<()> {
        if on != self.link.is_some() {
            self.link = on.then(|| self.attach()).transpose()?;
        }
        Ok(())
    }
}
