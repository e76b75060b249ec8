//! An XDP program as an object for tc. This is the one rewrite: `export` saves its result, and `run`
//! and `check` load it.

mod manifest;
mod shims;
mod survey;
mod write;

pub use manifest::Manifest;
pub use shims::{device_constants, shims};
pub use survey::Survey;

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use libbpf_sys as k;
use object::{Object as _, ObjectSymbol};

use crate::bytecode::adapter::{self, Margins, Pulled};
use crate::bytecode::to_tc::{self, Chain};
use crate::bytecode::usage::{Reach, Usage};
use crate::bytecode::{Code, passthrough};
use crate::declared::{self, DeclaredMap};
use crate::elf::{self, TailCall};
use crate::object::Entry;
use crate::unlinked::{Program, Unlinked};
use crate::{Object, Selection};
use hookbench_record::model::{Act, Family, HookDifference, Pull};

/// The two section names that loaders take for tc. Scripts for cls_bpf name the first. aya attaches
/// at TCX, and knows only the second.
const TC: &str = "tc";
const CLASSIFIER: &str = "classifier";

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub pull: Pull,
    pub prefers_tcx: bool,
    /// Whether to go on where the table of differences refuses the program.
    pub is_forced: bool,
}

impl Options {
    pub fn pulling(pull: Pull) -> Self {
        Self {
            pull,
            prefers_tcx: false,
            is_forced: false,
        }
    }
}

pub struct Export {
    pub bytes: Vec<u8>,
    pub manifest: Manifest,
    pub survey: Survey,
    /// How much the entry makes linear.
    pub pulled: Pulled,
    pub margins: Margins,
    /// The programs that are there for the entry to tail-call.
    pub stages: Vec<String>,
    /// The object's other programs, each with the refusal if it might have been a stage.
    pub left_out: Vec<(String, Option<String>)>,
    maps: Vec<DeclaredMap>,
    /// How the original might drop or change a packet, unless it provably can't.
    pub harm: Option<&'static str>,
}

impl Export {
    /// Fails if these slots lead from `entry` to a program that couldn't be rewritten.
    pub fn require_stages(&self, entry: &str, slots: &[TailCall]) -> Result<()> {
        let reached = declared::reached(entry, slots, &self.maps);
        for (name, refusal) in &self.left_out {
            if let Some(refusal) = refusal.as_ref().filter(|_| reached.contains(&**name)) {
                bail!("{refusal}");
            }
        }
        Ok(())
    }

    /// Its entry, as a tc program.
    pub fn selection(&self, original: &Selection) -> Result<Selection> {
        Ok(Selection {
            object: Object::parse(&original.object.name, self.bytes.clone())?,
            function: original.function.clone(),
            written_for: Family::Tc,
            path: None,
            built_in: original.built_in,
        })
    }
}

/// `None` for a program that was written for tc, or that can't be rewritten.
pub fn survey(selection: &Selection) -> Option<Survey> {
    let export = for_tc(selection, Options::pulling(Pull::Needed)).ok()?;
    Some(export.survey)
}

/// The result depends on nothing but the arguments.
pub fn for_tc(selection: &Selection, options: Options) -> Result<Export> {
    let entry = &selection.function;
    ensure!(
        selection.written_for == Family::Xdp,
        "{entry} is a tc program already"
    );
    elf::refuse_calls_to_programs(&selection.object.name, &selection.object.bytes)?;
    let mut source = Unlinked::new(&selection.object.bytes)?;
    let (symbols, shims) = (source.symbols(), shims()?);
    let section = if options.prefers_tcx { CLASSIFIER } else { TC };
    let mut programs = vec![(section, source.program(entry)?)];
    let makes_tail_calls = programs[0].1.code.calls_helper(k::BPF_FUNC_tail_call);
    let admitted = |programs: &[&Code], selection: &Selection, source: &Unlinked| {
        let usage = survey::usage(programs, selection, source)?;
        if !options.is_forced {
            survey::refuse(&usage, source)?;
        }
        anyhow::Ok(usage)
    };
    let (mut stages, mut left_out) = (Vec::new(), Vec::new());
    let entries = &selection.object.entries;
    for other in entries.iter().filter(|other| other.name != *entry) {
        // A control plane may put any of them in a program array, whatever the source declares.
        if !(makes_tail_calls && selection.can_tail_call(&other.name)) {
            left_out.push((other.name.clone(), None));
            continue;
        }
        let rewritable = source.program(&other.name).and_then(|program| {
            to_tc::translate(&program.code, &symbols, &shims, Chain::default())
                .map_err(|refusal| source.explain(&refusal))?;
            admitted(&[&program.code], selection, &source)?;
            Ok(program)
        });
        match rewritable {
            Ok(program) => {
                programs.push((section_for(other), program));
                stages.push(other.name.clone());
            }
            Err(error) => left_out.push((other.name.clone(), Some(format!("{error:#}")))),
        }
    }

    let explain = |refusal| source.explain(&refusal);
    let originals: Vec<&Code> = programs.iter().map(|(_, program)| &program.code).collect();
    // What can't be forced is refused first.
    to_tc::translate(originals[0], &symbols, &shims, Chain::default()).map_err(explain)?;
    let mut usage = admitted(&originals, selection, &source)?;
    let names = [entry].into_iter().chain(&stages).map(String::as_str);
    let maps = declared::used_by(&selection.object, &names.collect_vec())?;
    if !maps.is_empty() {
        usage.acts.insert(Act::HasState, None);
    }
    let harm = originals
        .iter()
        .find_map(|code| passthrough::possible_harm(code, Family::Xdp));
    let pulled = what_to_pull(&usage, options.pull);
    let chain = Chain {
        pulled: pulled.bytes,
        moves_head_both_ways: usage.meets(HookDifference::RemovedBytes),
    };
    for (_, Program { code, .. }) in &mut programs {
        *code = to_tc::translate(code, &symbols, &shims, chain).map_err(explain)?;
    }
    let margins = adapter::adapt(&mut programs[0].1.code, &usage, pulled, &shims);
    for (_, Program { code, .. }) in &mut programs {
        *code = code.with_far_jumps_bridged();
    }
    let survey = Survey::new(&usage, &source);
    let slots = selection.declared_tail_calls()?;
    let open = open_slots(&usage, &source, &maps, &slots);
    let manifest = Manifest {
        entry: entry.clone(),
        prefers_tcx: options.prefers_tcx,
        differences: survey.differences.clone(),
        dropped_pins: selection.object.dropped_pins.clone(),
        open_arrays: open.iter().map(|(map, _)| map.clone()).collect(),
        only_candidate: only_candidate(&open, &stages, &slots),
    };
    let export = Export {
        bytes: write::object(&source, &programs, &manifest)?,
        manifest,
        survey,
        pulled,
        margins,
        stages,
        left_out,
        maps,
        harm,
    };
    export.require_stages(entry, &slots)?;
    Ok(export)
}

/// Each as its array and its index, if that is fixed.
type OpenSlots = BTreeSet<(String, Option<u32>)>;

/// Those that are tail-called, and that the source doesn't fill.
fn open_slots(
    usage: &Usage,
    source: &Unlinked,
    maps: &[DeclaredMap],
    declared: &[TailCall],
) -> OpenSlots {
    let mut open = OpenSlots::new();
    for map in maps.iter().filter(|map| map.is_program_array()) {
        let symbol = source.file.symbol_by_name(&map.name);
        let id = symbol.map(|symbol| symbol.index().0 as i32);
        for call in &usage.tail_calls {
            let fills_it = |slot: &TailCall| {
                slot.map == map.name && call.index.is_none_or(|index| index == slot.index)
            };
            if (call.map.is_none() || call.map == id) && !declared.iter().any(fills_it) {
                let index = call.index.or((map.max_entries == 1).then_some(0));
                open.insert((map.name.clone(), index));
            }
        }
    }
    open
}

fn only_candidate(open: &OpenSlots, stages: &[String], declared: &[TailCall]) -> Option<TailCall> {
    let is_spare = |stage: &&String| declared.iter().all(|slot| slot.function != **stage);
    let (map, index) = open.iter().exactly_one().ok()?;
    Some(TailCall {
        map: map.clone(),
        index: (*index)?,
        function: stages.iter().filter(is_spare).exactly_one().ok()?.clone(),
    })
}

/// IPv4 is spared only where the `cls_bpf` and `tcx` arms pull what the export does. Otherwise the
/// export is measured as `cls_bpf-pull`, and has to cost what that does.
fn what_to_pull(usage: &Usage, pull: Pull) -> Pulled {
    let bytes = |reach| match reach {
        Reach::Bytes(bytes) => bytes,
        Reach::Unbounded | Reach::Length => adapter::WHOLE_PACKET,
    };
    let Usage {
        reach, ipv4_reach, ..
    } = *usage;
    match pull {
        Pull::Everything => Pulled::always(adapter::WHOLE_PACKET),
        _ if reach <= Reach::HEADERS => Pulled {
            bytes: bytes(reach),
            enough_for_ipv4: (ipv4_reach < reach).then(|| bytes(ipv4_reach)),
        },
        Pull::Headers => Pulled::always(bytes(Reach::HEADERS)),
        Pull::Needed => Pulled::always(bytes(reach)),
    }
}

/// A section named `ID/INDEX` tells iproute2 where the program goes.
fn section_for(stage: &Entry) -> &str {
    match elf::slot_in_section_name(&stage.section) {
        Some(_) => &stage.section,
        None => CLASSIFIER,
    }
}
