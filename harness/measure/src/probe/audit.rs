//! The instrument of an audit: what a program did with each packet, and the kernel's reasons for
//! dropping any afterwards.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use anyhow::Result;
use hookbench_programs::layout::{Audit, AuditSettings, KeptFrame};
use libbpf_rs::MapCore;

use super::maps;
use super::tracepoint::RawTracepoint;
use hookbench_net::pcap::OutputFrame;
use hookbench_net::program::Linked;
use hookbench_net::sys::bpf;
use hookbench_record::model::{Family, Verdict};
use hookbench_rewrite::btf::Btf;
use hookbench_rewrite::bytecode::Function;
use hookbench_rewrite::bytecode::frame::Wrapping;

/// `enum skb_drop_reason`, whose numbers differ from one release to the next.
static DROP_REASONS: LazyLock<Vec<(String, i64)>> = LazyLock::new(|| {
    let values = Btf::kernel().map(|btf| btf.enum_values("skb_drop_reason"));
    values.unwrap_or_default()
});

pub struct Auditor {
    linked: Linked,
    /// Before and after the program.
    at_xdp: [Function; 2],
    at_tc: [Function; 2],
    tracepoints: Vec<OwnedFd>,
}

impl Auditor {
    pub fn new() -> Result<Self> {
        let linked = Linked::built_in(hookbench_programs::AUDIT, &[])?;
        let fragment = |name| linked.fragment(name);
        Ok(Self {
            at_xdp: [fragment("xdp_before")?, fragment("xdp_after")?],
            at_tc: [fragment("tc_before")?, fragment("tc_after")?],
            tracepoints: Vec::new(),
            linked,
        })
    }

    pub fn configure(&self, settings: &AuditSettings) -> Result<()> {
        maps::write(&self.linked, "audit_settings", 0, settings)
    }

    pub fn wrapping(&self, family: Family) -> Wrapping<'_> {
        let [prologue, epilogue] = match family {
            Family::Xdp => &self.at_xdp,
            Family::Tc => &self.at_tc,
        };
        Wrapping { prologue, epilogue }
    }

    /// Its tracepoints slow every packet on the machine, so they are attached only during an audit.
    pub fn set_tracing(&mut self, on: bool) -> Result<()> {
        if !on {
            self.tracepoints.clear();
        } else if self.tracepoints.is_empty() {
            let attach =
                |name, tracepoint| RawTracepoint::load(&self.linked, name, tracepoint)?.attach();
            let on_receive = attach("on_receive", c"netif_receive_skb")?;
            self.tracepoints = vec![on_receive, attach("on_drop", c"kfree_skb")?];
        }
        Ok(())
    }

    pub fn clear(&self) -> Result<()> {
        bpf::clear(&self.linked.map("flows_seen")?.handle)?;
        bpf::clear(&self.linked.map("audit")?.handle)
    }

    pub fn counts(&self) -> Result<Audit> {
        maps::read(&self.linked, "audit", 0)
    }

    /// The first frames that left the program since the counts were cleared.
    pub fn kept_frames(&self, counts: &Audit) -> Result<Vec<OutputFrame>> {
        let room = self.linked.map("kept_frames")?.handle.max_entries();
        let mut frames = Vec::new();
        for index in 0..room.min(counts.kept as u32) {
            let kept: KeptFrame = maps::read(&self.linked, "kept_frames", index)?;
            let length = kept.length as usize;
            frames.push(OutputFrame {
                verdict: Verdict::BY_XDP_CODE[kept.verdict as usize],
                length,
                bytes: kept.bytes[..length.min(kept.bytes.len())].to_vec(),
            });
        }
        Ok(frames)
    }
}

/// How many skbs the kernel dropped for each reason, by its name.
pub fn drop_reasons(counts: &Audit) -> BTreeMap<String, u64> {
    let mut named = BTreeMap::new();
    for (number, &count) in counts.drop_reasons.iter().enumerate() {
        if count > 0 {
            let known = DROP_REASONS.iter().rfind(|entry| entry.1 == number as i64);
            let name = known.map(|(name, _)| name.replace("SKB_DROP_REASON_", ""));
            named.insert(name.unwrap_or_else(|| number.to_string()), count);
        }
    }
    named
}
