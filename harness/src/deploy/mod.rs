//! What `export` prints: what the object does, how to attach and remove it, and how it still differs.

mod caveats;
mod commands;
mod verify;

pub use verify::verify;

use std::path::Path;

use anyhow::Result;

use crate::bytecode::usage::Reach;
use crate::model::{Hook, Pull};
use crate::program::Selection;
use crate::program::elf::TailCall;
use crate::program::export::{DeclaredMap, Export, Pinning};
use crate::report::document::{Block, Document};
use crate::report::numbers::as_list;

/// An export, and what was asked for.
pub struct Deployment<'d> {
    pub selection: &'d Selection,
    /// The program as the user named it.
    pub spec: &'d str,
    pub export: &'d Export,
    pub output: &'d Path,
    pub hook: Hook,
    pub pull: Pull,
    /// Whether this kernel has loaded it.
    pub is_verified: bool,
}

/// What goes into the program arrays.
#[derive(Default)]
struct Stages<'d> {
    /// As the source has them.
    declared: Vec<TailCall>,
    /// Where one slot is open and one program is left.
    inferred: Option<TailCall>,
    /// The arrays that only the user can fill.
    open: Vec<&'d DeclaredMap>,
}

impl Stages<'_> {
    fn known(&self) -> impl Iterator<Item = &TailCall> {
        self.declared.iter().chain(&self.inferred)
    }
}

impl<'d> Deployment<'d> {
    pub fn instructions(&self) -> Result<Document> {
        let stages = self.stages()?;
        let say = |text: &str| Block::Paragraph(text.into());
        let mut document = Document::new("hookbench export");
        let mut paragraphs = vec![self.what_was_written(), self.what_is_pulled()];
        paragraphs.extend(self.why_gro_goes_off());
        paragraphs.extend(self.about_stages(&stages));
        document.extend(paragraphs.into_iter().map(Block::Paragraph));

        if let Some(obstacle) = self.why_no_tool_loads_it() {
            document.push(Block::Paragraph(format!(
                "{obstacle}, so tc and bpftool can't load it. Have your own loader attach {} at ingress, \
                 ahead of every other program and filter there.",
                self.selection.function
            )));
            document.extend(self.stop_merging().map(Block::Command));
        } else {
            document.extend(self.about_maps().into_iter().map(Block::Paragraph));
            document.push(say(&self.how_it_is_attached()));
            document.extend(self.attach(&stages).into_iter().map(Block::Command));
            document.push(say(
                "Then detach the XDP original, or both will run. To undo that, attach the original again, \
                 run the first of these for each device, and then the second:",
            ));
            document.extend(self.undo().into_iter().map(Block::Command));
        }
        if let Some(command) = self.resume_merging() {
            document.push(say("To turn GRO on again, if it was on:"));
            document.push(Block::Command(command));
        }

        let caveats = self.caveats().into_iter();
        document.extend(caveats.map(|caveat| Block::Paragraph(format!("Caveat: {caveat}."))));
        document.push(say("To compare it with the original:"));
        document.push(Block::Command(self.check(&stages)));
        Ok(document)
    }

    fn used_maps(&self) -> impl Iterator<Item = &'d DeclaredMap> + use<'d> {
        self.export.maps.iter().filter(|map| map.is_used)
    }

    fn map_names(&self, test: impl Fn(&DeclaredMap) -> bool) -> Option<String> {
        let maps = self.used_maps().filter(|map| test(map));
        let names: Vec<String> = maps.map(|map| map.name.clone()).collect();
        (!names.is_empty()).then(|| as_list(&names))
    }

    fn stages(&self) -> Result<Stages<'d>> {
        let mut declared = self.selection.declared_tail_calls()?;
        declared.retain(|call| {
            let is_left_out = self
                .export
                .left_out
                .iter()
                .any(|(name, _)| *name == call.function);
            !is_left_out && self.used_maps().any(|map| map.name == call.map)
        });
        let is_declared = |map: &DeclaredMap, slot: Option<u32>| {
            let mut calls = declared.iter();
            calls.any(|call| call.map == map.name && slot.is_none_or(|slot| slot == call.index))
        };
        let mut open_slots = Vec::new();
        for map in self.used_maps().filter(|map| map.is_program_array()) {
            for &slot in &map.called_slots {
                if !is_declared(map, slot) {
                    open_slots.push((map, slot.or((map.max_entries == 1).then_some(0))));
                }
            }
        }
        let mut spare = self.export.stages.clone();
        spare.retain(|stage| declared.iter().all(|call| call.function != *stage));
        let mut stages = Stages {
            declared,
            ..Stages::default()
        };
        if let (&[(map, Some(index))], [function]) = (&open_slots[..], &spare[..]) {
            stages.inferred = Some(TailCall {
                map: map.name.clone(),
                index,
                function: function.clone(),
            });
        } else {
            stages.open = open_slots.into_iter().map(|(map, _)| map).collect();
            stages.open.dedup_by_key(|map| &map.name);
        }
        Ok(stages)
    }

    fn what_was_written(&self) -> String {
        let (label, path) = (self.selection.label(), self.output.display());
        let mut text = format!("Wrote {label} for tc to {path}.");
        let left_out = self.export.left_out.iter();
        let names: Vec<String> = left_out.map(|(name, _)| name.clone()).collect();
        if !names.is_empty() {
            text += &format!(" Left out: {}.", names.join(", "));
        }
        text
    }

    /// What decided how far the program can read, as in "can read the first 42 bytes (my.c:12)".
    fn reach(&self) -> String {
        let survey = &self.export.survey;
        let what = match survey.reach {
            Reach::Bytes(0) => "reads nothing through packet pointers".into(),
            Reach::Bytes(bytes) => format!("can read the first {bytes} bytes"),
            Reach::Unbounded => "reads at an offset for which no bound was found".into(),
            Reach::Length => "takes the packet's length from its pointers".into(),
        };
        match &survey.reach_place {
            Some(place) => format!("{what} ({place})"),
            None => what,
        }
    }

    fn what_is_pulled(&self) -> String {
        const WHOLE: &str =
            "the whole packet wherever a part of it isn't linear. Like generic XDP, that copies it";
        let reach = self.reach();
        let survey = &self.export.survey;
        match (self.pull, survey.reach) {
            (Pull::Everything, _) => {
                format!("The program {reach}. With --pull, the export pulls {WHOLE}.")
            }
            (Pull::Headers, _) if survey.reads_past_headers() => format!(
                "The program {reach}. With --force, the export pulls only the first {} bytes.",
                self.export.pulled.bytes
            ),
            (_, Reach::Bytes(0)) => format!("The program {reach}, so the export pulls nothing."),
            (_, Reach::Bytes(_)) => {
                let spared = self.export.pulled.enough_for_ipv4;
                let spared = spared.map(|bytes| format!(" An IPv4 frame needs only {bytes}."));
                format!(
                    "The program {reach}, so the export pulls those wherever fewer are linear.{}",
                    spared.unwrap_or_default()
                )
            }
            _ => format!("The program {reach}, so the export pulls {WHOLE}."),
        }
    }

    fn why_gro_goes_off(&self) -> Option<String> {
        let what = self.export.survey.broken_by_merging()?;
        Some(format!(
            "It {what}, which can go wrong on an skb that was merged from several frames. So GRO \
             and LRO must be off, as they are under generic XDP."
        ))
    }

    fn about_stages(&self, stages: &Stages) -> Vec<String> {
        let (entry, held) = (&self.selection.function, &self.export.stages);
        let mut paragraphs = Vec::new();
        if !held.is_empty() {
            paragraphs.push(format!(
                "For {entry} to tail-call, the object also holds {}. Never attach one of these: they return XDP verdicts.",
                as_list(held)
            ));
        }
        for (name, refusal) in &self.export.left_out {
            if let Some(refusal) = refusal {
                paragraphs.push(format!("{name} can't be tail-called at tc: {refusal}"));
            }
        }
        if let Some(TailCall {
            map,
            index,
            function,
        }) = &stages.inferred
        {
            paragraphs.push(format!(
                "The source doesn't say what goes in {map}[{index}]. The commands take {function}, the only candidate."
            ));
        }
        for map in &stages.open {
            paragraphs.push(format!(
                "Left to do: the source doesn't say what goes in {}. For each slot, set $INDEX (below 256) and $STAGE, \
                 and run the command that has both. $STAGE is a program's pin, as in {}/NAME. A stage from another file \
                 must be exported and loaded too, and what its export says of GRO and caveats holds here.",
                map.name,
                self.folder()
            ));
        }
        paragraphs
    }

    fn why_no_tool_loads_it(&self) -> Option<String> {
        if self.selection.object.has_legacy_maps {
            return Some("Like the original, it has a legacy `maps` section".into());
        }
        let lacking = self.export.maps.iter().filter(|map| map.lacks_size());
        let names: Vec<String> = lacking.map(|map| map.name.clone()).collect();
        (!names.is_empty()).then(|| format!("The source gives no size for {}", as_list(&names)))
    }

    fn about_maps(&self) -> Vec<String> {
        let is_pinned = |map: &DeclaredMap| map.pinning == Pinning::ByName;
        let mut paragraphs = Vec::new();
        if let Some(shared) = self.map_names(|map| is_pinned(map) && !map.serves_one_hook()) {
            paragraphs.push(format!(
                "It takes {shared} from /sys/fs/bpf, or from where `ip` pins maps. A map that is pinned in neither place starts empty."
            ));
        }
        if let Some(moved) = self.map_names(|map| is_pinned(map) && map.serves_one_hook()) {
            paragraphs.push(format!(
                "The kernel won't share {moved} between XDP and tc. A pin that /sys/fs/bpf has by that name is set aside until the undo, and the export pins a new map there."
            ));
        }
        let starts_empty = |map: &DeclaredMap| {
            let is_shared = is_pinned(map) && !map.serves_one_hook();
            !is_shared && !map.is_program_array() && !map.carries_events()
        };
        if let Some(empty) = self.map_names(starts_empty) {
            paragraphs.push(format!(
                "These maps start empty: {empty}. Fill any that needs it after loading, and before the last command attaches the program."
            ));
        }
        if self.export.has_globals {
            paragraphs.push("Its globals start as the source has them. If your loader sets any, load the object with that.".into());
        }
        paragraphs
    }

    fn how_it_is_attached(&self) -> String {
        let (tools, limit) = if self.hook == Hook::Tcx {
            (
                "bpftool 7.5 or later, on Linux 6.6 or later",
                "Going ahead of other TCX programs takes bpftool 7.7, which can't detach it while one is behind it",
            )
        } else {
            (
                "bpftool 7.1 or later and with tc, as the first filter",
                "tc refuses if another kind of filter has pref 1, or if the device's filter block is shared",
            )
        };
        format!(
            "To attach it to the device $DEV with {tools}, run these as root. For another device, leave out the first. {limit}."
        )
    }
}
