//! Has this kernel's verifier look at an export.

use anyhow::Result;

use hookbench_net::program::{Instance, Presets};
use hookbench_net::testbed::Netns;
use hookbench_record::model::{Form, Pull};
use hookbench_rewrite::Selection;
use hookbench_rewrite::bytecode::frame::Variant;
use hookbench_rewrite::export::Export;

/// Fails if the kernel takes one of the programs at XDP and refuses it at tc. Says why if it hasn't
/// taken them all.
pub fn verify(selection: &Selection, export: &Export) -> Result<Option<&'static str>> {
    let Ok(netns) = Netns::private() else {
        return Ok(Some("that takes root"));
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
    let mut why_not = None;
    for function in [&selection.function].into_iter().chain(&export.stages) {
        if let Err(error) = load(&named(&exported, function), Form::Tc(Pull::Needed)) {
            if load(&named(selection, function), Form::Xdp).is_ok() {
                return Err(error);
            }
            why_not = Some("the original doesn't load here either");
        }
    }
    Ok(why_not)
}
