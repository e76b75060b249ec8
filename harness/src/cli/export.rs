//! `export`: writes the tc form of an XDP program, and says how to attach it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::files::{self, Destination};
use crate::model::{Family, Form};
use crate::program::export::{self, ENTRY_SECTION, Export};
use crate::program::{Instance, Presets, Selection, Variant, workload};
use crate::report::document::{Block, Document};
use crate::report::{Format, render};
use crate::terminal;
use crate::testbed::Netns;

#[derive(clap::Args)]
pub struct ExportArgs {
    /// An XDP object, or a built-in program
    #[arg(value_name = "FILE.o[:FUNCTION]")]
    program: String,
    /// Where to write the object for tc
    #[arg(long, short, value_name = "FILE.o")]
    output: PathBuf,
    /// Make the whole packet readable first, as the cls_bpf-pull arm does
    #[arg(long)]
    pull: bool,
    /// Export without --pull though the program may read past the headers
    #[arg(long, conflicts_with = "pull")]
    force: bool,
}

pub fn export(args: &ExportArgs) -> Result<()> {
    files::require_apart(&[&args.output], &[Selection::split(&args.program).0.into()])?;
    let destination = Destination::new(&args.output)?;
    let selection = Selection::open(&args.program, Family::Xdp)?;
    let label = selection.label();
    let export = export::for_tc(&selection, args.pull)
        .with_context(|| format!("{label} can't be exported"))?;
    let trial = try_here(&selection).with_context(|| format!("{label} can't be exported"))?;
    let reads_on = export.may_read_past_headers || trial == Some(true);
    ensure!(
        !reads_on || args.pull || args.force,
        "{label} may read past the headers, and tc shows it only the linear part of an skb: give --pull, or --force if the headers are enough"
    );
    destination.write(&export.bytes)?;
    let document = instructions(args, &selection, &export, trial.is_some());
    let text = render::document(&document, Format::Text);
    if destination.is_stream {
        terminal::note(text);
        return Ok(());
    }
    terminal::print(&text)
}

/// Whether the program read past the headers in a test run, as `run` finds out. `None` where that
/// can't be tried: without root, or on a kernel that doesn't take the original.
fn try_here(selection: &Selection) -> Result<Option<bool>> {
    let presets = Presets::default();
    let Ok(netns) = Netns::private() else {
        return Ok(None);
    };
    let load = |form| Instance::new(selection, form, &presets, &netns)?.load(Variant::default());
    if load(Form::Xdp).is_err() {
        return Ok(None);
    }
    load(Form::Tc)?;
    Ok(Some(
        workload::reads_past_headers(selection, &presets, &netns).unwrap_or(false),
    ))
}

fn instructions(
    args: &ExportArgs,
    selection: &Selection,
    export: &Export,
    was_tried: bool,
) -> Document {
    let path = args.output.to_string_lossy();
    let file = shell_words::quote(&path);
    let function = &selection.function;
    let folder = shell_words::quote(&format!("/sys/fs/bpf/{function}")).into_owned();
    let pinned = shell_words::quote(&format!("/sys/fs/bpf/{function}/{function}")).into_owned();
    // bpftool fails unless a map that pins itself is told the same place.
    let maps = if export.pins_maps {
        "/sys/fs/bpf".into()
    } else {
        format!("{folder}/maps")
    };
    let say = |text: &str| Block::Paragraph(text.into());
    let clsact = || Block::Command("tc qdisc replace dev \"$DEV\" clsact".into());
    let filter = |source: String| {
        Block::Command(format!(
            "tc filter add dev \"$DEV\" ingress bpf direct-action {source}"
        ))
    };

    let mut document = Document::new("hookbench export");
    document.push(say(&format!(
        "Wrote {} for tc to {path}.",
        selection.label()
    )));
    if selection.object.has_legacy_maps {
        document.push(say("Like the original it has a legacy `maps` section, which tc and bpftool refuse since libbpf 1.0. Load it with the loader that you use now."));
    } else {
        // tc loads one program alone, and a program array empties when nothing holds it.
        if export.tail_called.is_empty() {
            document.extend([
                say("To attach it to the device $DEV with tc:"),
                clsact(),
                filter(format!("object-file {file} section {ENTRY_SECTION}")),
            ]);
        }
        document.extend([
            say("To load it with bpftool, which pins its maps, and attach it to the device $DEV:"),
            Block::Command(format!(
                "bpftool prog loadall {file} {folder} pinmaps {maps}"
            )),
            clsact(),
            filter(format!("object-pinned {pinned}")),
        ]);
    }
    if !export.tail_called.is_empty() {
        document.push(say(&format!("For {function} to tail-call, it also holds: {}. They still return XDP verdicts, so don't attach them.", export.tail_called.join(", "))));
    }
    if !export.unsized_maps.is_empty() {
        document.push(say(&format!("The source gives no size for {}. tc and bpftool need one there; your own loader may set it.", export.unsized_maps.join(", "))));
    }
    if !export.left_out.is_empty() {
        document.push(say(&format!("Left out: {}.", export.left_out.join(", "))));
    }
    let mut caveats = vec![
        "the kernel strips the outer VLAN tag before tc sees a frame, and GRO may have merged several",
    ];
    if !args.pull {
        caveats.push("without --pull the program sees only the linear part of an skb, which may be the headers alone");
    }
    caveats.extend(&export.caveats);
    if !was_tried {
        caveats.push("no kernel has loaded it, which takes root and one that accepts the original");
    }
    document.extend(
        caveats
            .into_iter()
            .map(|caveat| say(&format!("Caveat: {caveat}."))),
    );
    document.push(say("To compare it with the original:"));
    let exported = format!("{path}:{function}");
    document.push(Block::Command(format!(
        "sudo hookbench check {} --tc-program {}",
        shell_words::quote(&args.program),
        shell_words::quote(&exported)
    )));
    document
}
