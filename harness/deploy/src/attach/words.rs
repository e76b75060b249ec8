//! What `attach` and `detach` print.

use std::path::Path;

use anyhow::Result;
use rtnetlink::packet_route::link::XdpAttached;

use super::ledger::Ledger;
use super::original::Original;
use super::takeover::Source;
use super::{Changed, Loaded};
use hookbench_base::shell::Command;
use hookbench_net::sys::loaded::LoadedProgram;
use hookbench_net::testbed::Device;
use hookbench_record::model::HookDifference;
use hookbench_report::layout::document::{Block, Document};
use hookbench_report::layout::numbers::as_list;
use hookbench_rewrite::elf::TailCall;

pub(super) fn of_attached(
    device: &Device,
    loaded: &Loaded,
    changed: &Changed,
    ledger: &Ledger,
) -> Result<Document> {
    let (function, name) = (&loaded.selection.function, &device.name);
    let hook = if changed.is_at_tcx { "TCX" } else { "cls_bpf" };
    let mut done = vec![format!(
        "Attached {function} to {name}, first at {hook}, as program {}.",
        loaded.program.id
    )];
    if changed.replaced_an_earlier {
        done.push("It replaces the earlier export from that file.".into());
    }
    if !changed.turned_off.is_empty() {
        let features: Vec<String> = changed.turned_off.iter().map(|&name| name.into()).collect();
        done.push(format!("Turned off {}.", as_list(&features)));
    }
    if let Some(sender) = &changed.sender {
        done.push(format!(
            "Turned off segmentation offload on {sender}, which sends to it."
        ));
    }
    if loaded.manifest.has(HookDifference::VlanTags) {
        let traits = loaded.traits;
        let tags = match (traits.strips_8021q, traits.strips_8021ad) {
            (false, false) => "every VLAN tag in the frame",
            (true, true) => "no outer VLAN tag",
            (true, false) => "an outer VLAN tag only if it is 802.1ad",
            (false, true) => "an outer VLAN tag only if it is 802.1Q",
        };
        done.push(format!(
            "Given the offloads and VLAN devices as they are now, it sees {tags}."
        ));
    }
    let mut document = Document::new("hookbench attach");
    document.push(Block::Paragraph(done.join(" ")));
    document.push(Block::Facts(about_maps(loaded, changed)));

    if let Some((mode, id)) = device.xdp_program()? {
        if matches!(&loaded.original, Some(Original::Loaded(chain)) if chain.entry().id == id) {
            document.push(Block::Paragraph(
                "The original is still attached, so a packet that it passes meets the program twice. \
                 Stop its loader now or, if `ip` attached it:"
                    .into(),
            ));
            let mode = if mode == XdpAttached::SocketBuffer {
                "xdpgeneric"
            } else {
                "xdp"
            };
            document.push(Block::Command(Command::new(
                "sudo ip link set dev {} {} off",
                &[name, &mode],
            )));
        } else {
            let other = LoadedProgram::with_id(id)?;
            let text = format!("The XDP program {} (id {id}) runs before it.", other.name);
            document.push(Block::Paragraph(text));
        }
    }
    if let Some(original @ Original::Loaded(chain)) = &loaded.original
        && device.tc_programs()?.contains(&chain.entry().id)
    {
        let twice = "The program that it took over from is still attached at tc, so a packet that \
                     the export passes meets the program twice.";
        let known = ledger.attachments.iter().find(|known| original.is(known));
        let advice = if known.is_some() {
            "To remove it:"
        } else {
            "Remove it now."
        };
        document.push(Block::Paragraph(format!("{twice} {advice}")));
        document.extend(known.map(|known| {
            Block::Command(Command::new(
                "sudo hookbench detach {} --dev {}",
                &[&known.file, name],
            ))
        }));
    }
    document.extend(
        loaded
            .instance
            .presets
            .warnings()
            .map(|warning| Block::Warning(warning.to_string())),
    );
    Ok(document)
}

fn about_maps(loaded: &Loaded, changed: &Changed) -> Vec<(String, String)> {
    let mut facts = Vec::new();
    if let Some(original) = &loaded.original {
        facts.push(("taken over from", original.to_string()));
    }
    for (source, label) in [
        (Source::Shared, "shared"),
        (Source::Copied, "copied"),
        (Source::Object, "new"),
    ] {
        let maps = loaded
            .takeover
            .sources
            .iter()
            .filter(|(_, own)| **own == source);
        let names: Vec<&str> = maps.map(|(name, _)| &**name).collect();
        facts.extend((!names.is_empty()).then(|| (label, names.join(", "))));
    }
    if !loaded.set_constants.is_empty() {
        let names = loaded.set_constants.join(", ");
        facts.push(("constants", format!("{names}: not as in the object")));
    }
    if let Some(TailCall {
        map,
        index,
        function,
    }) = &loaded.takeover.inferred
    {
        facts.push((
            "tail call",
            format!("{map}[{index}] holds {function}, the only candidate"),
        ));
    }
    let folder = changed.folder.as_ref();
    facts.extend(folder.map(|folder| ("pinned in", folder.of_maps().display().to_string())));
    facts
        .into_iter()
        .map(|(name, fact)| (name.into(), fact))
        .collect()
}

pub(super) fn of_detached(function: &str, device: &Device, steps: &[String]) -> Document {
    let mut done = vec![format!("Detached {function} from {}", device.name)];
    done.extend_from_slice(steps);
    saying(done.join("; ") + ".")
}

pub(super) fn of_absent(file: &Path, device: &Device) -> Document {
    saying(format!(
        "Neither {} nor any other export is attached to {} by `hookbench attach`.",
        file.display(),
        device.name
    ))
}

fn saying(text: String) -> Document {
    let mut document = Document::new("hookbench detach");
    document.push(Block::Paragraph(text));
    document
}
