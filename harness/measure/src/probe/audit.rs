//! The instrument of an audit: what a program did with each packet, and the kernel's reasons for
//! dropping any afterwards.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use hookbench_programs::layout::{Audit, AuditSettings, KeptFrame};
use libbpf_rs::btf::types::Enum;
use libbpf_rs::{Btf, MapCore, MapFlags};
use libbpf_sys::BPF_PROG_TYPE_RAW_TRACEPOINT;

use hookbench_net::pcap::LeftFrame;
use hookbench_net::program::Linked;
use hookbench_net::sys::bpf::{self, FIRST_KEY};
use hookbench_record::model::{Family, Verdict};
use hookbench_rewrite::bytecode::Function;
use hookbench_rewrite::bytecode::frame::Wrapping;

/// The kernel's names for its reasons, by number. They differ from one release to the next.
static DROP_REASONS: LazyLock<BTreeMap<usize, String>> =
    LazyLock::new(|| read_drop_reasons().unwrap_or_default());

pub struct Auditor {
    linked: Linked,
    /// Before and after the program.
    at_xdp: [Function; 2],
    at_tc: [Function; 2],
    tracepoints: Vec<OwnedFd>,
}

impl Auditor {
    pub fn new(settings: AuditSettings) -> Result<Self> {
        let linked = Linked::built_in(hookbench_programs::AUDIT, &[])?;
        let map = &linked.map("audit_settings")?.handle;
        map.update(&FIRST_KEY, bytemuck::bytes_of(&settings), MapFlags::ANY)?;
        Ok(Self {
            at_xdp: [
                linked.fragment("xdp_before")?,
                linked.fragment("xdp_after")?,
            ],
            at_tc: [linked.fragment("tc_before")?, linked.fragment("tc_after")?],
            tracepoints: Vec::new(),
            linked,
        })
    }

    pub fn wrapping(&self, family: Family) -> Wrapping<'_> {
        let [prologue, epilogue] = match family {
            Family::Xdp => &self.at_xdp,
            Family::Tc => &self.at_tc,
        };
        Wrapping { prologue, epilogue }
    }

    /// Its tracepoints cost every packet on the machine, so they are on only during an audit.
    pub fn set_tracing(&mut self, on: bool) -> Result<()> {
        if !on {
            self.tracepoints.clear();
        } else if self.tracepoints.is_empty() {
            for (name, tracepoint) in [
                ("on_receive", c"netif_receive_skb"),
                ("on_drop", c"kfree_skb"),
            ] {
                let program = self
                    .linked
                    .load_unchanged(name, BPF_PROG_TYPE_RAW_TRACEPOINT)?;
                let attached = program.attach_raw_tracepoint(tracepoint);
                self.tracepoints
                    .push(attached.with_context(|| format!("attaching to {tracepoint:?}"))?);
            }
        }
        Ok(())
    }

    pub fn clear(&self) -> Result<()> {
        bpf::clear(&self.linked.map("flows_seen")?.handle)?;
        bpf::clear(&self.linked.map("audit")?.handle)
    }

    pub fn counts(&self) -> Result<Audit> {
        self.read("audit", 0)
    }

    /// The first frames that left the program since the counts were cleared.
    pub fn kept_frames(&self, counts: &Audit) -> Result<Vec<LeftFrame>> {
        let room = self.linked.map("kept_frames")?.handle.max_entries();
        let mut frames = Vec::new();
        for index in 0..room.min(counts.kept as u32) {
            let kept: KeptFrame = self.read("kept_frames", index)?;
            let length = kept.length as usize;
            frames.push(LeftFrame {
                verdict: Verdict::BY_XDP_CODE[kept.verdict as usize],
                length,
                bytes: kept.bytes[..length.min(kept.bytes.len())].to_vec(),
            });
        }
        Ok(frames)
    }

    fn read<T: bytemuck::Pod>(&self, map: &str, index: u32) -> Result<T> {
        let handle = &self.linked.map(map)?.handle;
        let value = handle.lookup(&index.to_ne_bytes(), MapFlags::ANY)?;
        Ok(bytemuck::pod_read_unaligned(
            &value.with_context(|| format!("{map} has no entry {index}"))?,
        ))
    }
}

/// How many skbs the kernel dropped for each reason, by its name.
pub fn drop_reasons(counts: &Audit) -> BTreeMap<String, u64> {
    let mut named = BTreeMap::new();
    for (number, &count) in counts.drop_reasons.iter().enumerate() {
        if count > 0 {
            let name = DROP_REASONS.get(&number).cloned();
            named.insert(name.unwrap_or_else(|| number.to_string()), count);
        }
    }
    named
}

fn read_drop_reasons() -> Option<BTreeMap<usize, String>> {
    let btf = Btf::from_vmlinux().ok()?;
    let reasons: Enum = btf.type_by_name("skb_drop_reason")?;
    let mut names = BTreeMap::new();
    for reason in reasons.iter() {
        let name = reason.name?.to_string_lossy();
        names.insert(
            reason.value as usize,
            name.trim_start_matches("SKB_DROP_REASON_").into(),
        );
    }
    Some(names)
}
