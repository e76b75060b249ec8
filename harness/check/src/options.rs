//! What is to be checked.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::assumption::Assumption;
use hookbench_net::program::{ProgramConfig, export::best_known};
use hookbench_record::model::{Family, Pull};
use hookbench_rewrite::Selection;
use hookbench_rewrite::export::{ExportOptions, Manifest};

pub struct CheckOptions {
    pub program: Selection,
    /// The user's port of an XDP program. Without one, the program is compared with its rewrite.
    pub tc_program: Option<Selection>,
    pub config: ProgramConfig,
    /// A capture to use in place of the built-in seed packets.
    pub pcap: Option<PathBuf>,
    pub assumed: Vec<Assumption>,
}

impl CheckOptions {
    /// The hooks of the original and of the other form.
    pub(crate) fn hooks(&self) -> [Family; 2] {
        match self.program.written_for {
            Family::Xdp => [Family::Xdp, Family::Tc],
            Family::Tc => [Family::Tc, Family::Xdp],
        }
    }

    /// The program to load at this hook.
    pub(crate) fn selection_at(&self, hook: Family) -> &Selection {
        match (&self.tc_program, self.program.written_for, hook) {
            (Some(port), Family::Xdp, Family::Tc) => port,
            _ => &self.program,
        }
    }

    /// The tc form's manifest, if that form is an export. Loading the export may change it.
    pub(crate) fn manifest(&self) -> Result<Option<Manifest>> {
        let program = &self.program;
        if program.written_for == Family::Tc {
            return Ok(None);
        }
        if let Some(port) = &self.tc_program {
            return Manifest::of(&port.object);
        }
        let export = best_known(program, &ExportOptions::pulling(Pull::Needed));
        let export = export.with_context(|| format!("{} can't run at tc", program.label()))?;
        Ok(Some(export.manifest.clone()))
    }
}
