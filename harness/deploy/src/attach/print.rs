//! What `attach` prints.

use std::path::PathBuf;

use anyhow::Result;
use hookbench_net::testbed::XdpAttached;
use itertools::Itertools;

use super::load::LoadedExport;
use super::state::AttachState;
use hookbench_base::shell::ShellCommand;
use hookbench_net::program::live::Original;
use hookbench_net::sys::loaded::LoadedProgram;
use hookbench_net::testbed::Device;
use hookbench_record::model::HookDifference;
use hookbench_report::document::{Block, Document};
use hookbench_report::numbers::as_list;

pub struct DeviceChanges {
    pub is_at_tcx: bool,
    pub turned_off: Vec<&'static str>,
    /// The device on which segmentation offload was turned off.
    pub gso_sender: Option<String>,
    pub pinned_in: Option<PathBuf>,
}

pub fn attached(
    device: &Device,
    export: &LoadedExport,
    changes: &DeviceChanges,
    obstacle_to_gro: Option<&str>,
    is_a_replacement: bool,
    state: &AttachState,
) -> Result<Document> {
    let (function, name, id) = (&export.selection.function, &device.name, export.program.id);
    let hook = if changes.is_at_tcx { "TCX" } else { "cls_bpf" };
    let mut text = format!("Attached {function} to {name}, first at {hook}, as program {id}.");
    if is_a_replacement {
        text += " It replaces the earlier export from that file.";
    }
    if !changes.turned_off.is_empty() {
        let features: Vec<String> = changes.turned_off.iter().map(|&name| name.into()).collect();
        text += &format!(" Turned off {}.", as_list(&features));
        text.extend(obstacle_to_gro.map(|why| format!(" GRO can't stay on here, as {why}.")));
    }
    if let Some(sender) = &changes.gso_sender {
        text += &format!(
            " Turned off segmentation offload on {sender}, which sends to it, so each segment now arrives as a packet."
        );
    }
    if export.manifest.has(HookDifference::VlanTags) {
        let tags = match (export.traits.strips_8021q, export.traits.strips_8021ad) {
            (false, false) => "every VLAN tag in the frame",
            (true, true) => "no outer VLAN tag",
            (true, false) => "an outer VLAN tag only if it is 802.1ad",
            (false, true) => "an outer VLAN tag only if it is 802.1Q",
        };
        text += &format!(" Given the offloads and VLAN devices as they are now, it sees {tags}.");
    }
    let mut document = Document::new("hookbench attach");
    document.push(Block::Paragraph(text));
    document.push(Block::Facts(map_summary(export, changes)));
    document.extend(still_attached(device, export.original.as_ref(), state)?);
    let warnings = export.instance.config_notes.warnings();
    document.extend(warnings.map(|warning| Block::Warning(warning.to_string())));
    Ok(document)
}

/// Tells of an XDP program that runs before the export, and of an original that is still at tc.
fn still_attached(
    device: &Device,
    original: Option<&Original>,
    state: &AttachState,
) -> Result<Vec<Block>> {
    let original_id = original.and_then(Original::entry).map(|entry| entry.id);
    let mut blocks = Vec::new();
    match device.xdp_program()? {
        Some((mode, id)) if Some(id) == original_id => {
            let text = "The original is still attached, so a packet that it passes meets the program twice. \
                        Stop its loader now or, if `ip` attached it:";
            let is_generic = mode == XdpAttached::SocketBuffer;
            let mode = if is_generic { "xdpgeneric" } else { "xdp" };
            let command =
                ShellCommand::new("sudo ip link set dev {} {} off", &[&device.name, &mode]);
            blocks.extend([Block::Paragraph(text.into()), Block::Command(command)]);
        }
        Some((_, id)) => {
            let name = LoadedProgram::with_id(id)?.name;
            let text = format!("The XDP program {name} (id {id}) runs before it.");
            blocks.push(Block::Paragraph(text));
        }
        None => {}
    }
    if let Some(id) = original_id
        && device.tc_programs()?.contains(&id)
    {
        let twice = "The program that it took over from is still attached at tc, so a packet that \
                     the export passes meets the program twice.";
        let known = original.and_then(|original| state.export_that_is(original));
        let advice = known.map_or("Remove it now.", |_| "To remove it:");
        blocks.push(Block::Paragraph(format!("{twice} {advice}")));
        let detach =
            |file| ShellCommand::new("sudo hookbench detach {} --dev {}", &[file, &device.name]);
        blocks.extend(known.map(|known| Block::Command(detach(&known.file))));
    }
    Ok(blocks)
}

fn map_summary(export: &LoadedExport, changes: &DeviceChanges) -> Vec<(String, String)> {
    let mut facts = Vec::new();
    if let Some(original) = &export.original {
        facts.push(("taken over from".into(), original.to_string()));
    }
    let maps = export.plan.origins.iter();
    let by_origin = maps.map(|(name, origin)| (origin, name)).into_group_map();
    for (origin, names) in by_origin.into_iter().sorted() {
        facts.push((origin.to_string(), names.iter().join(", ")));
    }
    if !export.changed_constants.is_empty() {
        let names = export.changed_constants.join(", ");
        facts.push(("constants".into(), format!("{names}: not as in the object")));
    }
    if let Some(call) = &export.plan.inferred_tail_call {
        let (map, index, function) = (&call.map, call.index, &call.function);
        let text = format!("{map}[{index}] holds {function}, the only candidate");
        facts.push(("tail call".into(), text));
    }
    if let Some(path) = &changes.pinned_in {
        facts.push(("pinned in".into(), path.display().to_string()));
    }
    facts
}
