//! Maps an instruction's line info to its source line.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};

use crate::btf::Btf;
use crate::bytecode::{LineInfo, Refusal};
use crate::{Object, unlinked::Unlinked};
use hookbench_base::files;
use hookbench_record::model::SourceLine;

/// `None` for a line that has no number.
pub fn source_line(line: LineInfo, btf: &Btf) -> Option<SourceLine> {
    Some(SourceLine {
        file: files::name_of(btf.string(line.file).as_ref()),
        number: line.number()?,
        text: btf.string(line.text).trim().into(),
    })
}

/// Of a function and all that it calls.
pub fn of_program(object: &Object, function: &str) -> Result<BTreeSet<SourceLine>> {
    let source = Unlinked::new(&object.bytes)?;
    let code = source.program(function)?.code;
    let line = |line| source_line(line, source.btf.as_ref()?);
    Ok(code.ops().filter_map(|op| line(op.line?)).collect())
}

/// Adds the source line to a refusal, where the object has one.
pub fn explain(refusal: &Refusal, btf: Option<&Btf>) -> anyhow::Error {
    let Refusal { reason, line } = refusal;
    let Some((line, btf)) = line.zip(btf) else {
        return anyhow!("{reason} (the object has no source lines)");
    };
    match source_line(line, btf) {
        Some(line) => anyhow!("{reason}, at {line}"),
        None => anyhow!("{reason}"),
    }
}
