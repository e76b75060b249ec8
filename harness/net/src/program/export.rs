//! Chooses the form of an export: the fast one, unless this kernel's verifier rejects that.

use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::sys::bpf::Rejection;
use hookbench_record::model::Pull;
use hookbench_rewrite::Selection;
use hookbench_rewrite::bytecode::chain::Pulls;
use hookbench_rewrite::bytecode::{LineInfo, Refusal};
use hookbench_rewrite::export::{self, ExportOptions, ExportedObject};

/// The context of a verifier's rejection: where it gave up, and the message that says so.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct RejectedAt {
    pub line: LineInfo,
    pub message: String,
}

struct Known {
    original: Selection,
    options: ExportOptions,
    export: Arc<ExportedObject>,
    is_settled: bool,
}

/// Every set-up links its programs anew, but analysing and verifying them once is enough.
static KNOWN: Mutex<Vec<Known>> = Mutex::new(Vec::new());

fn with_known<T>(
    selection: &Selection,
    options: &ExportOptions,
    visit: impl FnOnce(&mut Known) -> Result<T>,
) -> Result<T> {
    let mut all = KNOWN.lock().expect("a panic ends the process");
    let found = all.iter().position(
        |Known {
             original,
             options: own,
             ..
         }| {
            own == options
                && original.function == selection.function
                && original.object.bytes == selection.object.bytes
        },
    );
    if found.is_none() {
        let export = Arc::new(export::for_tc(selection, options)?);
        all.push(Known {
            original: selection.clone(),
            options: options.clone(),
            is_settled: false,
            export,
        });
    }
    let index = found.unwrap_or(all.len() - 1);
    visit(&mut all[index])
}

/// The export in the form that the verifier has been seen to take, or else in the fast one.
pub fn best_known(selection: &Selection, options: &ExportOptions) -> Result<Arc<ExportedObject>> {
    with_known(selection, options, |known| Ok(known.export.clone()))
}

/// The same with the default options. `None` for a program that was written for tc, or that can't be
/// rewritten.
pub fn by_default(selection: &Selection) -> Option<Arc<ExportedObject>> {
    best_known(selection, &ExportOptions::pulling(Pull::Needed)).ok()
}

/// `verify` is given each form in turn until one loads, unless one has loaded before.
pub fn settle(
    selection: &Selection,
    options: &ExportOptions,
    mut verify: impl FnMut(&ExportedObject) -> Result<()>,
) -> Result<Arc<ExportedObject>> {
    with_known(selection, options, |known| {
        let mut options = options.clone();
        while !known.is_settled {
            let Err(error) = verify(&known.export) else {
                break;
            };
            let is_fast = !matches!(known.export.survey.pulls, Pulls::First(_));
            let Some(rejection) = error.downcast_ref::<Rejection>().filter(|_| is_fast) else {
                return Err(error);
            };
            let message = rejection.message().replace(';', ",");
            options.rejections.push(Refusal {
                reason: format!(
                    "it fails this kernel's verifier in the faster form, with \"{message}\"; give it fewer paths there, or move them into a global function"
                ),
                line: error.downcast_ref().map(|at: &RejectedAt| at.line),
            });
            known.export = export::for_tc(selection, &options)?.into();
        }
        known.is_settled = true;
        Ok(known.export.clone())
    })
}
