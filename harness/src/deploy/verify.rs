//! Has this kernel's verifier look at an export.

use anyhow::Result;

use crate::model::{Form, Pull};
use crate::program::export::Export;
use crate::program::{Instance, Presets, Selection, Variant};
use crate::testbed::Netns;

/// Fails if the kernel takes one of the programs at XDP and refuses it at tc. Returns whether it has
/// taken them all, which it can't without root, or if it refuses an original too.
pub fn verify(selection: &Selection, export: &Export) -> Result<bool> {
    let Ok(netns) = Netns::private() else {
        return Ok(false);
    };
    let presets = Presets::default();
    let load = |selection: &Selection, form| {
        Instance::new(selection, form, &presets, &netns)?.load(Variant::default())
    };
    let named = |selection: &Selection, function: &String| Selection {
        function: function.clone(),
        ..selection.clone()
    };
    let exported = export.selection(selection)?;
    let mut has_taken_all = true;
    for function in [&selection.function].into_iter().chain(&export.stages) {
        if let Err(error) = load(&named(&exported, function), Form::Tc(Pull::Needed)) {
            if load(&named(selection, function), Form::Xdp).is_ok() {
                return Err(error);
            }
            has_taken_all = false;
        }
    }
    Ok(has_taken_all)
}
