//! What spoiled a measurement, as the machine and the engine saw it, each with what to do about it.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Warning {
    Emulated,
    FrequencyScaling {
        cpu: usize,
        governor: String,
    },
    SlowClock {
        source: String,
        read_cost: f64,
    },
    BusyCpu {
        cpu: usize,
        share: f64,
    },
    Steal {
        cpu: usize,
        share: f64,
    },
    Tracer,
    Sniffer,
    RemoteNode {
        device: u32,
        cpu: usize,
        node: u32,
    },
    Drops {
        count: u64,
    },
    OthersAhead {
        others: Vec<String>,
    },
    Repaired {
        steps: String,
    },
    NoCarrier,
    /// A combination of a sweep's settings that can't be had.
    LeftOut {
        reason: String,
    },
    /// `share` is of the capture's bytes.
    CaptureSkipped {
        capture: String,
        share: f64,
        mtu: usize,
        needed_mtu: usize,
    },
    /// A key, value or global that is declared in network order was given a lone number.
    HostOrder {
        name: String,
    },
    EventsUnread {
        reason: String,
    },
    CommandEnded {
        rounds: usize,
    },
    KernelWarned {
        first: Option<String>,
    },
    BootFailed {
        boot: String,
        cause: String,
    },
    OnPeer {
        warning: Box<Warning>,
    },
    /// Of a result that holds several kernels.
    OnKernel {
        kernel: String,
        warning: Box<Warning>,
    },
    Other {
        text: String,
    },
}

/// Something on the machine that favours one hook, so that no advice can be given under it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Condition {
    Sniffer,
    OthersAhead,
    Emulated,
}

impl Warning {
    pub fn without_kernel(&self) -> &Self {
        match self {
            Self::OnKernel { warning, .. } => warning,
            other => other,
        }
    }

    pub fn condition(&self) -> Option<Condition> {
        match self {
            Self::Emulated => Some(Condition::Emulated),
            Self::Sniffer => Some(Condition::Sniffer),
            Self::OthersAhead { .. } => Some(Condition::OthersAhead),
            Self::OnKernel { warning, .. } => warning.condition(),
            _ => None,
        }
    }

    /// Whether `self` makes `other` redundant: the same problem, at least as severe. Each job of a sweep
    /// finds a problem again.
    fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Steal { share, .. }, Self::Steal { share: theirs, .. }) => share >= theirs,
            (
                Self::BusyCpu { cpu, share },
                Self::BusyCpu {
                    cpu: their_cpu,
                    share: theirs,
                },
            ) => cpu == their_cpu && share >= theirs,
            (Self::OnPeer { warning }, Self::OnPeer { warning: theirs }) => warning.covers(theirs),
            _ => self == other,
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Emulated => write!(
                out,
                "this machine is emulated, so its times mean nothing: use `hookbench vm --clock \
                 instructions`"
            ),
            Self::FrequencyScaling { cpu, governor } => write!(
                out,
                "frequency scaling: CPU {cpu} has the {governor} governor. Try \
                 `cpupower frequency-set -g performance`"
            ),
            Self::SlowClock { source, read_cost } => write!(
                out,
                "slow clock source: reading {source} takes {read_cost:.0} ns, which every \
                 figure includes. Use tsc if the machine has it"
            ),
            Self::BusyCpu { cpu, share } => write!(
                out,
                "other processes took up to {:.0}% of CPU {cpu}, before or during the run. Stop \
                 them, or choose idle CPUs with --cpus",
                share * 100.0
            ),
            Self::Steal { cpu, share } => write!(
                out,
                "steal time: the hypervisor took {:.0}% of CPU {cpu}'s time. Trust tails and rates \
                 less, or count with `hookbench vm`",
                share * 100.0
            ),
            Self::Tracer => write!(
                out,
                "another BPF program, perhaps another hookbench, was on the netif_receive_skb \
                 tracepoint. Its time may be in entry and total, and it slows the rates: detach \
                 it, or trust only the differences"
            ),
            Self::Sniffer => write!(
                out,
                "a sniffer is listening on the device. It clones every skb ahead of the tc \
                 hooks: stop it"
            ),
            Self::RemoteNode { device, cpu, node } => write!(
                out,
                "the NIC is on NUMA node {device}, and CPU {cpu}, which handles its packets, on \
                 node {node}. Move its interrupts, or choose CPUs beside it with --cpus"
            ),
            Self::Drops { count } => write!(
                out,
                "the device dropped {count} packets on receive, which no figure covers. Send \
                 less, or enlarge its ring"
            ),
            Self::OthersAhead { others } => write!(
                out,
                "hookbench left alone what was already on the device: {}. Its time is in the \
                 entry of each tc arm that it runs ahead of, and packets that it keeps from one count as lost",
                others.join(", ")
            ),
            Self::Repaired { steps } => write!(
                out,
                "a killed run had left changes on the device; they have been undone: {steps}"
            ),
            Self::NoCarrier => write!(
                out,
                "the link had no carrier when the run ended: check it before you rely on it"
            ),
            Self::LeftOut { reason } => write!(out, "a case is left out, as {reason}"),
            Self::CaptureSkipped {
                capture,
                share,
                mtu,
                needed_mtu,
            } => write!(
                out,
                "{:.0}% of the bytes of {capture} are skipped, as their frames exceed the MTU of \
                 {mtu}. Give --mtu {} or, if the host had merged them, capture again with GRO and TSO off",
                (share * 100.0).floor(),
                needed_mtu.min(&u16::MAX.into())
            ),
            Self::HostOrder { name } => write!(
                out,
                "{name} is declared in network order, and a lone number is put in host order. For \
                 a port or an address write be16:N or be32:N, and to keep it so u16:N or u32:N"
            ),
            Self::EventsUnread { reason } => {
                write!(out, "nothing reads the program's events: {reason}")
            }
            Self::CommandEnded { rounds } => write!(
                out,
                "the traffic command ended before the measuring did, after {rounds} rounds: let \
                 it run longer for tighter intervals"
            ),
            Self::KernelWarned { first } => write!(
                out,
                "the guest's kernel warned, and is tainted: {}",
                first.as_deref().unwrap_or("its log has moved on")
            ),
            Self::BootFailed { boot, cause } => write!(out, "{boot} failed: {cause}"),
            Self::OnPeer { warning } => write!(out, "on the peer: {warning}"),
            Self::OnKernel { kernel, warning } => write!(out, "on {kernel}: {warning}"),
            Self::Other { text } => out.write_str(text),
        }
    }
}

/// A result's warnings, one for each problem.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Warnings(Vec<Warning>);

impl Warnings {
    pub fn add(&mut self, warnings: impl IntoIterator<Item = Warning>) {
        for warning in warnings {
            if !self.0.iter().any(|known| known.covers(&warning)) {
                self.0.retain(|known| !warning.covers(known));
                self.0.push(warning);
            }
        }
    }

    pub fn contains(&self, warning: &Warning) -> bool {
        self.0.contains(warning)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Warning> {
        self.0.iter()
    }
}
