//! Says where in the source an instruction comes from.

use anyhow::anyhow;

use crate::bytecode::{Line, Refusal};
use crate::files;
use crate::sys::btf::Btf;

/// As `FILE:LINE`.
pub(super) fn place(line: Line, btf: &Btf) -> Option<String> {
    let file = files::name_of(btf.string(line.file).as_ref());
    Some(format!("{file}:{}", line.number()?))
}

/// Adds the source line to a refusal, where the object has one.
pub(super) fn explain(refusal: &Refusal, btf: Option<&Btf>) -> anyhow::Error {
    let Refusal { reason, line } = refusal;
    let Some((line, btf)) = line.zip(btf) else {
        return anyhow!("{reason} (the object has no source lines)");
    };
    match (place(line, btf), btf.string(line.text).trim()) {
        (None, _) => anyhow!("{reason}"),
        (Some(place), "") => anyhow!("{reason}, at {place}"),
        (Some(place), text) => anyhow!("{reason}, at {place}: {text}"),
    }
}
