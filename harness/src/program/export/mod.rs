//! An XDP program as an object for tc: the rewrite that `run` measures, on code that isn't linked yet.

mod write;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use libbpf_sys as k;

use super::object::{Entry, Role};
use super::unlinked::{self, Program, Unlinked};
use super::{Selection, Variant, elf};
use crate::bytecode::frame::Frame;
use crate::bytecode::{reach, to_tc};
use crate::model::Family;

pub const ENTRY_SECTION: &str = "tc";
/// Loaders take this for tc too, and it leaves the entry alone in its section.
const TAIL_CALL_SECTION: &str = "classifier";

const OWN_MAC: &str = "a passed frame that came for another address than the device's, and that the program gives the device's, is still dropped as another host's";

pub struct Export {
    pub bytes: Vec<u8>,
    pub caveats: BTreeSet<&'static str>,
    /// The programs that are there for the entry to tail-call.
    pub tail_called: Vec<String>,
    /// The object's other programs.
    pub left_out: Vec<String>,
    pub unsized_maps: Vec<String>,
    /// Whether the source asks for some map to be pinned by its name.
    pub pins_maps: bool,
    /// By its code alone, and erring towards yes.
    pub may_read_past_headers: bool,
}

/// The result depends on nothing but the arguments.
pub fn for_tc(selection: &Selection, pull: bool) -> Result<Export> {
    let Selection {
        object,
        function: entry,
        written_for,
    } = selection;
    ensure!(
        *written_for == Family::Xdp,
        "{entry} is a tc program already"
    );
    let mut unlinked = Unlinked::new(&object.bytes)?;
    let (symbols, shims) = (unlinked.symbols(), unlinked::shims()?);
    let mut export = Export {
        bytes: Vec::new(),
        caveats: [].into(),
        tail_called: Vec::new(),
        left_out: Vec::new(),
        unsized_maps: unlinked.unsized_maps(),
        pins_maps: !unlinked.maps_where("pinning", |way| way != 0).is_empty(),
        may_read_past_headers: false,
    };
    let mut needs_reclassifying = false;
    let mut rewrite = |name: &str, export: &mut Export| -> Result<Program> {
        let Program { code, functions } = unlinked.program(name)?;
        let explain = |refusal| unlinked.explain(&refusal);
        let translation = to_tc::translate(&code, &symbols, &shims).map_err(explain)?;
        export.may_read_past_headers |= reach::may_pass_the_headers(&code).map_err(explain)?;
        export.caveats.extend(translation.caveats);
        needs_reclassifying |= translation.needs_reclassifying;
        Ok(Program {
            code: translation.code,
            functions,
        })
    };

    let mut programs = vec![(ENTRY_SECTION, rewrite(entry, &mut export)?)];
    let makes_tail_calls = programs[0].1.code.calls_helper(k::BPF_FUNC_tail_call);
    for other in object.entries.iter().filter(|other| other.name != *entry) {
        // A control plane may put any of them in a program array, whatever the source declares.
        let is_callable = other.role == Role::Device(Family::Xdp) || other.is_of_either_family;
        match (makes_tail_calls && is_callable).then(|| rewrite(&other.name, &mut export)) {
            Some(Ok(program)) => {
                programs.push((section_for(other), program));
                export.tail_called.push(other.name.clone());
            }
            Some(Err(error)) if other.is_tail_called => return Err(error),
            _ => export.left_out.push(other.name.clone()),
        }
    }

    let frame = Frame {
        written_for: Family::Xdp,
        runs_at: Family::Tc,
        variant: Variant {
            pull,
            own_mac: shims.get("own_mac"),
            ..Variant::default()
        },
        reclassify: shims.get("reclassify").filter(|_| needs_reclassifying),
    };
    programs[0].1.code = frame.around(programs[0].1.code.clone());
    export
        .caveats
        .extend(needs_reclassifying.then_some(OWN_MAC));
    export.bytes = write::object(&unlinked, &programs)?;
    Ok(export)
}

/// A section named `ID/INDEX` tells iproute2 where the program goes.
fn section_for(program: &Entry) -> &str {
    match elf::slot_in_section_name(&program.section) {
        Some(_) => &program.section,
        None => TAIL_CALL_SECTION,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Without root, this is all that tells.
    #[test]
    fn of_the_built_in_programs_only_payload_reads_past_the_headers() {
        for (name, _) in hookbench_programs::BUILT_IN {
            let export = for_tc(&Selection::open(name, Family::Xdp).unwrap(), false).unwrap();
            assert_eq!(export.may_read_past_headers, *name == "payload", "{name}");
        }
    }
}
