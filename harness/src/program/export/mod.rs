//! An XDP program as an object for tc. This is the one rewrite: `export` saves its result, and `run`
//! and `check` load it.

mod departures;
mod maps;
mod write;

pub use departures::Departure;
pub use maps::{DeclaredMap, Pinning};

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use libbpf_sys as k;

use super::elf::TailCall;
use super::object::Entry;
use super::unlinked::{self, Program, Unlinked};
use super::{Object, Selection, elf};
use crate::bytecode::adapter::{self, Margins, Pulled};
use crate::bytecode::usage::{Act, Reach, Usage};
use crate::bytecode::{Code, passthrough, to_tc};
use crate::model::{Family, Pull};

/// The two section names that loaders take for tc. aya knows only the second.
#[derive(Debug, Clone, Copy, PartialEq, strum::IntoStaticStr, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Section {
    Tc,
    Classifier,
}

pub struct Export {
    pub bytes: Vec<u8>,
    pub caveats: BTreeSet<&'static str>,
    pub survey: Survey,
    /// How much the entry makes linear.
    pub pulled: Pulled,
    /// Whether that is less than the program can read.
    is_cut_short: bool,
    pub margins: Margins,
    /// The programs that are there for the entry to tail-call.
    pub stages: Vec<String>,
    /// The object's other programs, each with the refusal if it might have been a stage.
    pub left_out: Vec<(String, Option<String>)>,
    pub maps: Vec<DeclaredMap>,
    /// The names of the maps that the entry and each stage refer to.
    map_names: BTreeMap<String, Vec<String>>,
    /// Whether its code refers to a global variable.
    pub has_globals: bool,
    /// How the original might drop or change a packet, unless it provably can't.
    pub harm: Option<&'static str>,
}

impl Export {
    /// Fails if these slots lead from `entry` to a program that couldn't be rewritten.
    pub fn require_stages(&self, entry: &str, slots: &[TailCall]) -> Result<()> {
        let mut reached = vec![entry];
        let mut done = 0;
        while let Some(&name) = reached.get(done) {
            done += 1;
            let mut left_out = self.left_out.iter();
            if let Some((_, Some(refusal))) = left_out.find(|(other, _)| other == name) {
                bail!("{refusal}");
            }
            let maps = self.map_names.get(name).map_or(&[][..], Vec::as_slice);
            for slot in slots.iter().filter(|slot| maps.contains(&slot.map)) {
                if !reached.contains(&slot.function.as_str()) {
                    reached.push(&slot.function);
                }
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
        })
    }
}

/// What a program and its stages do with a packet. A place is a file and a line, where the object has them.
pub struct Survey {
    pub reach: Reach,
    pub reach_place: Option<String>,
    acts: BTreeMap<Act, Option<String>>,
}

/// What goes wrong with an skb that GRO has made of several frames, the surest first.
const BROKEN_BY_MERGING: [(Act, &str); 10] = [
    (Act::GrowsHead, "resizes packets"),
    (Act::ShrinksHead, "resizes packets"),
    (Act::MovesTail, "resizes packets"),
    (Act::WritesNetworkData, "edits packets"),
    (Act::WritesEtherType, "edits packets"),
    (
        Act::JudgesMtu,
        "has the kernel check packets against an MTU",
    ),
    (Act::Redirects, "redirects packets"),
    (Act::TakesLength, "may read the packet's length"),
    (Act::ReadsPayload, "may read the payload"),
    (
        Act::DecidesByRecord,
        "acts on what it recorded of earlier packets",
    ),
];

impl Survey {
    /// `None` for a program that was written for tc, or that can't be rewritten.
    pub fn of(selection: &Selection) -> Option<Self> {
        let export = for_tc(selection, Pull::Needed, Section::Tc).ok()?;
        Some(export.survey)
    }

    fn new(usage: &Usage, source: &Unlinked) -> Self {
        let acts = usage.acts.iter();
        Self {
            reach: usage.reach,
            reach_place: source.place(usage.reach_line),
            acts: acts
                .map(|(act, line)| (*act, source.place(*line)))
                .collect(),
        }
    }

    pub fn may(&self, act: Act) -> bool {
        self.acts.contains_key(&act)
    }

    pub fn changes_packets(&self) -> bool {
        let changes = [
            Act::Writes,
            Act::GrowsHead,
            Act::ShrinksHead,
            Act::MovesTail,
        ];
        changes.into_iter().any(|act| self.may(act))
    }

    pub fn reads_past_headers(&self) -> bool {
        self.reach > Reach::HEADERS
    }

    /// What it does that a merged skb can break, if anything, as in "resizes packets (my.c:12)".
    pub fn broken_by_merging(&self) -> Option<String> {
        let found = BROKEN_BY_MERGING
            .iter()
            .find_map(|(act, what)| Some((*what, self.acts.get(act)?)));
        let by_reach = ("may read the payload", &self.reach_place);
        Some(
            match found.or(self.reads_past_headers().then_some(by_reach))? {
                (what, Some(place)) => format!("{what} ({place})"),
                (what, None) => what.into(),
            },
        )
    }
}

/// The result depends on nothing but the arguments. `section` is the entry's.
pub fn for_tc(selection: &Selection, pull: Pull, section: Section) -> Result<Export> {
    let entry = &selection.function;
    ensure!(
        selection.written_for == Family::Xdp,
        "{entry} is a tc program already"
    );
    elf::refuse_calls_to_programs(&selection.object.name, &selection.object.bytes)?;
    let mut source = Unlinked::new(&selection.object.bytes)?;
    let (symbols, shims) = (source.symbols(), unlinked::shims()?);
    let mut programs = vec![(section.into(), source.program(entry)?)];
    let makes_tail_calls = programs[0].1.code.calls_helper(k::BPF_FUNC_tail_call);
    let (mut stages, mut left_out) = (Vec::new(), Vec::new());
    let entries = &selection.object.entries;
    for other in entries.iter().filter(|other| other.name != *entry) {
        // A control plane may put any of them in a program array, whatever the source declares.
        if !(makes_tail_calls && selection.can_tail_call(&other.name)) {
            left_out.push((other.name.clone(), None));
            continue;
        }
        let rewritable = source.program(&other.name).and_then(|program| {
            to_tc::translate(&program.code, &symbols, &shims, 0)
                .map_err(|refusal| source.explain(&refusal))?;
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
    // The stages have added their relocations.
    let symbols = source.symbols();
    let usage = Usage::of(&originals, &symbols).map_err(explain)?;
    let names = [entry].into_iter().chain(&stages).cloned();
    let map_names = names
        .zip(originals.iter().map(|code| source.maps_in(code)))
        .collect();
    let maps = maps::declared(&source, &selection.object, &map_names, &usage);
    let has_globals = originals
        .iter()
        .any(|code| code.ops().any(|op| source.refers_to_global(op)));
    let harm = originals
        .iter()
        .find_map(|code| passthrough::possible_harm(code, Family::Xdp));
    let pulled = what_to_pull(&usage, pull);
    let mut caveats = BTreeSet::new();
    for (_, Program { code, .. }) in &mut programs {
        let translation =
            to_tc::translate(code, &symbols, &shims, pulled.bytes).map_err(explain)?;
        caveats.extend(translation.caveats);
        *code = translation.code;
    }
    let margins = adapter::adapt(&mut programs[0].1.code, &usage, pulled, &shims);
    for (_, Program { code, .. }) in &mut programs {
        *code = code.with_far_jumps_bridged();
    }
    let export = Export {
        bytes: write::object(&source, &programs)?,
        caveats,
        survey: Survey::new(&usage, &source),
        pulled,
        is_cut_short: pull == Pull::Headers && usage.reach > Reach::HEADERS,
        margins,
        stages,
        left_out,
        maps,
        map_names,
        has_globals,
        harm,
    };
    export.require_stages(entry, &selection.declared_tail_calls()?)?;
    Ok(export)
}

/// The export of `original` that `candidate` is, if it is one, with whichever options.
pub fn that_gave(candidate: &Selection, original: &Selection) -> Option<Export> {
    if candidate.function != original.function {
        return None;
    }
    let section = candidate
        .object
        .entry(&candidate.function)?
        .section
        .parse()
        .ok()?;
    [Pull::Needed, Pull::Everything, Pull::Headers]
        .into_iter()
        .find_map(|pull| {
            let export = for_tc(original, pull, section).ok()?;
            (export.selection(original).ok()?.object.bytes == candidate.object.bytes)
                .then_some(export)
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
        None => Section::Classifier.into(),
    }
}
