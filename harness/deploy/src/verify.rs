//! Makes an export that this kernel's verifier takes.

use std::sync::Arc;

use anyhow::Result;

use hookbench_net::program::export::{best_known, settle};
use hookbench_net::program::{Instance, ProgramConfig};
use hookbench_net::testbed::Netns;
use hookbench_record::model::{Form, Pull};
use hookbench_rewrite::Selection;
use hookbench_rewrite::bytecode::frame::Instrumentation;
use hookbench_rewrite::export::{ExportOptions, ExportedObject};

/// Fails if the verifier accepts one of the programs at XDP, and rejects it at tc in every form. Also
/// returns the reason if they couldn't all be verified.
pub fn verified_export(
    selection: &Selection,
    options: &ExportOptions,
) -> Result<(Arc<ExportedObject>, Option<&'static str>)> {
    let Ok(netns) = Netns::private() else {
        return Ok((best_known(selection, options)?, Some("that takes root")));
    };
    let config = ProgramConfig::default();
    let load = |object: &Selection, function: &String, form| {
        let mut selection = object.clone();
        selection.function = function.clone();
        Instance::new(&selection, form, &config, &netns)?.load(Instrumentation::default())
    };
    let verify = |export: &ExportedObject| {
        let exported = export.selection(selection)?;
        let mut unverified = None;
        for function in [&selection.function].into_iter().chain(&export.stages) {
            if let Err(error) = load(&exported, function, Form::Tc(Pull::Needed)) {
                if load(selection, function, Form::Xdp).is_ok() {
                    return Err(error);
                }
                unverified = Some("the original doesn't load here either");
            }
        }
        Ok(unverified)
    };
    let mut verified = None;
    let export = settle(selection, options, |form| {
        verify(form).map(|why| verified = Some(why))
    })?;
    let unverified = verified.map_or_else(|| verify(&export), Ok)?;
    Ok((export, unverified))
}
