//! How `xdpgeneric-nolinear` can avoid the copy on a set-up.

use anyhow::{Result, bail};

use crate::host::Description;
use crate::plan::RunWork;
use hookbench_record::model::Method;

/// The method for `xdpgeneric-nolinear` on a set-up of these parts, or why there is none.
pub fn nolinear_method(work: &RunWork, parts: &[Description]) -> Result<Method> {
    const NO_KNOB: &str = "the kernel has no xdpgeneric_linearize knob";
    const NO_PEER: &str = "there is no veth peer that can prepare skbs";
    let common = &work.common;
    let has_knob = parts.iter().all(|part| part.has_knob);
    // AF_XDP passes tc egress only through the bridge of a private link.
    let has_far_end = parts.len() > 1 || parts[0].addresses.is_some();
    let controls_egress = common.link.is_private() || (has_far_end && !common.traffic.is_xsk());
    let can_prepare = controls_egress && parts.iter().all(|part| part.is_veth);
    match work.nolinear {
        Some(Method::Knob) | None if has_knob => Ok(Method::Knob),
        Some(Method::Prelinearized) | None if can_prepare => Ok(Method::Prelinearized),
        Some(Method::Knob) => bail!(NO_KNOB),
        Some(Method::Prelinearized) => bail!(NO_PEER),
        None => bail!("{NO_KNOB}, and {NO_PEER}"),
    }
}
