//! The ways of attaching a program that `run` compares, and their properties.

use serde::{Deserialize, Serialize};

use super::named_values;

named_values! {
    #[derive(PartialOrd, Ord)]
    pub enum Hook {
        /// No program: the baseline for rates
        None,
        /// Generic XDP, which first copies an skb that is cloned, non-linear or short of headroom
        Xdpgeneric,
        /// Generic XDP without that copy
        XdpgenericNolinear,
        /// Generic XDP, loaded with BPF_F_XDP_HAS_FRAGS
        XdpgenericFrags,
        /// A direct-action cls_bpf filter on clsact ingress
        #[strum(serialize = "cls_bpf")]
        ClsBpf,
        /// cls_bpf, after pulling the whole packet into the linear part
        #[strum(serialize = "cls_bpf-pull")]
        ClsBpfPull,
        /// A TCX ingress link (Linux 6.6)
        Tcx,
        /// Native XDP: rates and latencies only
        Xdpdrv,
    }
}

impl Hook {
    /// Where the program goes, and how it is loaded for that.
    pub fn attachment(self) -> Option<(Point, Form)> {
        match self {
            Self::None => None,
            Self::Xdpgeneric | Self::XdpgenericNolinear => Some((Point::GenericXdp, Form::Xdp)),
            Self::XdpgenericFrags => Some((Point::GenericXdp, Form::XdpFrags)),
            Self::ClsBpf => Some((Point::ClsBpf, Form::Tc(Pull::Needed))),
            Self::ClsBpfPull => Some((Point::ClsBpf, Form::Tc(Pull::Everything))),
            Self::Tcx => Some((Point::Tcx, Form::Tc(Pull::Needed))),
            Self::Xdpdrv => Some((Point::NativeXdp, Form::Xdp)),
        }
    }

    pub fn point(self) -> Option<Point> {
        self.attachment().map(|(point, _)| point)
    }

    pub fn family(self) -> Option<Family> {
        self.attachment().map(|(_, form)| form.family())
    }

    /// Native XDP runs before the marker, so it has no span to time.
    pub fn can_be_timed(self) -> bool {
        self.point().is_some_and(|point| point != Point::NativeXdp)
    }

    /// Whether it avoids the copy by one of the [`Method`]s.
    pub fn needs_method(self) -> bool {
        self == Self::XdpgenericNolinear
    }
}

/// Where in the kernel a program is attached.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Point {
    GenericXdp,
    NativeXdp,
    ClsBpf,
    Tcx,
}

impl Point {
    pub fn is_xdp(self) -> bool {
        matches!(self, Self::GenericXdp | Self::NativeXdp)
    }

    /// Whether detaching waits for an RCU grace period, which is as long as many windows.
    pub fn is_slow_to_detach(self) -> bool {
        matches!(self, Self::NativeXdp | Self::Tcx)
    }
}

/// The two families of hooks, which differ in context and in verdict codes.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    #[strum(serialize = "XDP")]
    Xdp,
    #[strum(serialize = "tc")]
    Tc,
}

impl Family {
    /// The hooks that give a program what it was written for, the most faithful first.
    pub fn reference_hooks(self) -> &'static [Hook] {
        match self {
            Self::Xdp => &[
                Hook::Xdpgeneric,
                Hook::XdpgenericNolinear,
                Hook::XdpgenericFrags,
                Hook::ClsBpfPull,
            ],
            Self::Tc => &[Hook::ClsBpf, Hook::Tcx],
        }
    }
}

/// How a program is loaded. A devmap or a program array serves one form only.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    Xdp,
    XdpFrags,
    Tc(Pull),
}

/// How much of a packet is made linear for an XDP program at tc. A program that was written
/// for tc pulls for itself, so only the second applies to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pull {
    /// What it needs.
    Needed,
    Everything,
}

impl Form {
    pub fn family(self) -> Family {
        match self {
            Self::Xdp | Self::XdpFrags => Family::Xdp,
            Self::Tc(_) => Family::Tc,
        }
    }
}

named_values! {
    /// How `xdpgeneric-nolinear` avoids the copy.
    pub enum Method {
        /// Write 0 to the device's xdpgeneric_linearize file (patched kernels)
        Knob,
        /// Prepare each skb before it crosses the link
        Prelinearized,
    }
}

impl Method {
    /// Prelinearizing only moves the copy ahead of the hook, so that arm has no rate and can't be deployed.
    pub fn saves_the_copy(self) -> bool {
        self == Self::Knob
    }
}
