//! Attaches an export to a device so that it behaves as its original did there, and detaches it.

pub mod device;
mod devmap;
mod load;
mod map_plan;
mod pins;
mod print;
mod state;

pub use load::Attach;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use hookbench_base::signals;
use hookbench_net::testbed::{Device, TcAttachment, UndoStack};
use hookbench_record::model::HookDifference;
use hookbench_report::document::{Block, Document};
use hookbench_rewrite::Object;
use hookbench_rewrite::export::Manifest;
use load::LoadedExport;
use pins::PinDir;
use print::DeviceChanges;
use state::{AttachState, AttachedExport};

impl Attach<'_> {
    pub fn run(mut self) -> Result<Document> {
        let (object, path) = (Object::read(self.file)?, self.file.display());
        let manifest = Manifest::of(&object)?.with_context(|| {
            format!("{path} isn't an export of this release: make one with `hookbench export`")
        })?;
        let (checksum, file) = (checksum(&object), absolute(self.file)?);
        let (device, mut state) = state::lock(self.device)?;
        if !self.is_forced {
            let refused =
                "the export wouldn't do what its original does there, and only --force attaches it";
            device::require_suitable(&device, &manifest).context(refused)?;
        }
        let mut replaced = state.exports.clone();
        replaced.retain(|known| known.checksum == checksum || known.file == file);
        let export = self.load(object, manifest, &device, &state, replaced.last())?;
        let obstacle_to_gro = device::obstacle_to_gro(&device, &export.manifest, export.traits)?;
        let needs_off = match obstacle_to_gro {
            Some(_) => HookDifference::Gro.offloads().into(),
            None => device::needs_off(&export.manifest),
        };
        signals::check()?;

        let program_id = export.program.id;
        state.exports.push(AttachedExport {
            checksum,
            function: export.selection.function.clone(),
            file,
            program_id,
            pin_dir: format!("{}-{}-{program_id}", device.name, device.netns.cookie()?),
            needs_off: needs_off.iter().copied().map_into().collect(),
            changed_constants: export.changed_constants.clone(),
            needs_gso_off: export.manifest.has(HookDifference::Gso)
                || device::counts_segments(&export.manifest, export.traits),
            is_complete: false,
        });
        state.save()?;
        let changes = self.install(&device, &export, &needs_off, &mut state);
        if changes.is_err() {
            state.remove(&device, program_id)?;
        }
        let changes = changes?;
        for earlier in &replaced {
            state.remove(&device, earlier.program_id)?;
        }
        print::attached(
            &device,
            &export,
            &changes,
            obstacle_to_gro,
            !replaced.is_empty(),
            &state,
        )
    }

    /// Installs the last export in `state`. If it fails, only the pins are left to remove.
    fn install(
        &self,
        device: &Device,
        export: &LoadedExport,
        needs_off: &[&'static str],
        state: &mut AttachState,
    ) -> Result<DeviceChanges> {
        let (last, instance, plan) = (state.exports.len() - 1, &export.instance, &export.plan);
        let pin_dir = PinDir::new(&state.exports[last].pin_dir);
        let is_used = |name| plan.origins.contains_key(name);
        for map in export.maps.iter().filter(|map| is_used(&map.name)) {
            if map.is_program_array() {
                pins::require_bpffs(&format!("the program array {}", map.name))?;
            }
            if pins::is_mounted() {
                pin_dir.pin_map(&map.name, &instance.linked.map(&map.name)?.handle)?;
            }
        }
        for (path, map) in &plan.pins {
            pin_dir.claim(path, map)?;
        }

        let mut undo = UndoStack::default();
        let turned_off = device::disable_gro(device, needs_off, self.is_forced, &mut undo)?;
        let mut gso_sender = None;
        if state.exports[last].needs_gso_off {
            gso_sender = device.stop_gso_from_sender(&mut undo)?;
        }
        let prefers_tcx = export.manifest.prefers_tcx;
        let placement = device.attach_first(&export.program, prefers_tcx, &mut undo)?;
        if let TcAttachment::Link(link) = &placement {
            pins::require_bpffs("its TCX link")?;
            pin_dir.pin_link(link)?;
        }
        // This can come last: the original ran without these settings, so the export can for a moment.
        let written =
            instance.configure_reused_maps(&export.selection, &self.config, &plan.reused)?;
        signals::check()?;

        state.changes.extend(undo.changes());
        state.save()?;
        undo.keep()?;
        state.exports[last].is_complete = true;
        state.save()?;
        written.keep();
        Ok(DeviceChanges {
            is_at_tcx: matches!(placement, TcAttachment::Link(_)),
            turned_off,
            gso_sender,
            pinned_in: Some(pin_dir.maps()).filter(|maps| maps.is_dir()),
        })
    }
}

/// Finds the export by its checksum or, if the file has since changed or gone, by its path.
pub fn detach(file: &Path, device: &str) -> Result<Document> {
    let (device, mut state) = state::lock(device)?;
    let (object, path) = (Object::read(file), absolute(file)?);
    let (checksum, file, name) = (
        object.as_ref().ok().map(checksum),
        file.display(),
        &device.name,
    );
    let all = || state.exports.iter();
    let found = all().find(|known| Some(known.checksum) == checksum);
    let text = if let Some(found) = found.or(all().find(|known| known.file == path)) {
        let mut steps = vec![format!("Detached {} from {name}", found.function)];
        steps.extend(state.remove(&device, found.program_id)?);
        steps.join("; ") + "."
    } else {
        object?;
        let others = all().map(|known| &known.file).join(", ");
        ensure!(
            others.is_empty(),
            "{file} isn't attached to {name}. These are: {others}"
        );
        format!("Neither {file} nor any other export is attached to {name} by `hookbench attach`.")
    };
    let mut document = Document::new("hookbench detach");
    document.push(Block::Paragraph(text));
    Ok(document)
}

fn checksum(object: &Object) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(&object.bytes);
    crc.sum()
}

fn absolute(file: &Path) -> Result<String> {
    Ok(std::path::absolute(file)?.to_string_lossy().into())
}
