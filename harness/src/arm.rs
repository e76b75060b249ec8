//! The ways of attaching a program that `run` compares.

use serde::{Deserialize, Serialize};

use crate::program::Form;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
pub enum Arm {
    /// No program: the baseline for rates
    None,
    /// Generic XDP, which first copies an skb that is cloned, non-linear or short of headroom
    Xdpgeneric,
    /// Generic XDP without that copy
    XdpgenericNolinear,
    /// Generic XDP, loaded with BPF_F_XDP_HAS_FRAGS
    XdpgenericFrags,
    /// A direct-action cls_bpf filter on clsact ingress
    #[value(name = "cls_bpf")]
    ClsBpf,
    /// cls_bpf, after pulling the whole packet into the linear part
    #[value(name = "cls_bpf-pull")]
    ClsBpfPull,
    /// A TCX ingress link (Linux 6.6)
    Tcx,
    /// Native XDP: rates and latencies only
    Xdpdrv,
}

/// Where in the kernel a program is attached.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Point {
    GenericXdp,
    NativeXdp,
    ClsBpf,
    Tcx,
}

impl Arm {
    pub fn attachment(self) -> Option<(Point, Form)> {
        Some(match self {
            Self::None => return None,
            Self::Xdpgeneric | Self::XdpgenericNolinear => (Point::GenericXdp, Form::Xdp),
            Self::XdpgenericFrags => (Point::GenericXdp, Form::XdpFrags),
            Self::ClsBpf | Self::ClsBpfPull => (Point::ClsBpf, Form::Tc),
            Self::Tcx => (Point::Tcx, Form::Tc),
            Self::Xdpdrv => (Point::NativeXdp, Form::Xdp),
        })
    }

    /// Native XDP runs before the start marker.
    pub fn is_timed(self) -> bool {
        !matches!(self, Self::None | Self::Xdpdrv)
    }
}

/// How `xdpgeneric-nolinear` avoids the copy.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// Write 0 to the device's xdpgeneric_linearize file (patched kernels)
    Knob,
    /// Prepare each skb before it crosses the link
    Prelinearized,
}

/// The name by which the command line knows a value.
pub fn name_of(value: &impl clap::ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_string()).unwrap_or_default()
}

/// An arm that is named again is a null control, labelled `NAME#2`.
pub fn labels(values: &[impl clap::ValueEnum]) -> Vec<String> {
    numbered(values.iter().map(name_of).collect())
}

/// Tells equal names apart.
pub fn numbered(names: Vec<String>) -> Vec<String> {
    let label = |(index, name): (usize, &String)| match names[..index]
        .iter()
        .filter(|earlier| *earlier == name)
        .count()
    {
        0 => name.clone(),
        earlier => format!("{name}#{}", earlier + 1),
    };
    names.iter().enumerate().map(label).collect()
}
