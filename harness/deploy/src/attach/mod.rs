//! Puts an export on a device so that it does what its original did there, and takes it off again.
//!
//! `original` finds the running program, `takeover` matches its maps, and `device` prevents the
//! differences that the object can't. Nothing is changed until the export has loaded.

pub mod device;
mod devmap;
mod ledger;
mod original;
mod pins;
mod takeover;
mod words;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use libbpf_rs::MapCore;

use hookbench_base::signals;
use hookbench_net::program::{Instance, Presets};
use hookbench_net::sys::bpf::Program;
use hookbench_net::testbed::{Device, Netns, Placement, UndoStack};
use hookbench_record::model::{DeviceTraits, HookDifference};
use hookbench_report::layout::document::Document;
use hookbench_rewrite::bytecode::frame::Variant;
use hookbench_rewrite::declared::{self, DeclaredMap};
use hookbench_rewrite::export::Manifest;
use hookbench_rewrite::{Object, Selection};
use ledger::{Attachment, Ledger};
use original::Original;
use pins::Folder;
use takeover::Takeover;

pub struct Attach<'a> {
    pub file: &'a Path,
    pub device: &'a str,
    pub presets: Presets,
    pub maps_from: Option<&'a str>,
    pub is_forced: bool,
}

/// An export that the kernel has loaded, and that is attached nowhere yet.
struct Loaded {
    selection: Selection,
    manifest: Manifest,
    maps: Vec<DeclaredMap>,
    original: Option<Original>,
    takeover: Takeover,
    instance: Instance,
    program: Program,
    traits: DeviceTraits,
    set_constants: Vec<String>,
    /// The device's features, by ethtool's names.
    needs_off: Vec<&'static str>,
}

impl Loaded {
    fn needs_segments(&self) -> bool {
        self.manifest.has(HookDifference::Gso)
    }
}

/// What was done to the device.
struct Changed {
    is_at_tcx: bool,
    turned_off: Vec<&'static str>,
    /// The device that now segments what it sends to this one.
    sender: Option<String>,
    folder: Option<Folder>,
    replaced_an_earlier: bool,
}

impl Attach<'_> {
    pub fn run(mut self) -> Result<Document> {
        let object = Object::read(self.file)?;
        let manifest = Manifest::of(&object)?.with_context(|| {
            format!(
                "{} isn't an export of this release: make one with `hookbench export`",
                self.file.display()
            )
        })?;
        let checksum = checksum(&object);
        let (device, mut ledger) = claim(self.device)?;
        if !self.is_forced {
            let refused =
                "the export wouldn't do what its original does there, and only --force attaches it";
            device::require_suitable(&device, &manifest).context(refused)?;
        }
        let file = absolute(self.file)?;
        let mut earlier = ledger.attachments.clone();
        earlier.retain(|known| known.checksum == checksum || known.file == file);
        let loaded = self.load(object, manifest, &device, &ledger, earlier.last())?;
        signals::check()?;

        let program_id = loaded.program.id;
        ledger.attachments.push(Attachment {
            checksum,
            function: loaded.selection.function.clone(),
            file,
            program_id,
            folder: format!("{}-{}-{program_id}", device.name, device.netns.cookie()?),
            needs_off: loaded.needs_off.iter().copied().map_into().collect(),
            set_constants: loaded.set_constants.clone(),
            needs_segments: loaded.needs_segments(),
            is_complete: false,
        });
        ledger.save()?;
        let mut changed = match self.change(&device, &loaded, &mut ledger) {
            Ok(changed) => changed,
            Err(error) => {
                ledger.remove(&device, program_id)?;
                return Err(error);
            }
        };
        for earlier in earlier {
            ledger.remove(&device, earlier.program_id)?;
            changed.replaced_an_earlier = true;
        }
        words::of_attached(&device, &loaded, &changed, &ledger)
    }

    fn load(
        &mut self,
        object: Object,
        manifest: Manifest,
        device: &Device,
        ledger: &Ledger,
        earlier: Option<&Attachment>,
    ) -> Result<Loaded> {
        let as_written = object.bytes.clone();
        let mut selection = object.select_function(&manifest.entry)?;
        let programs = selection.object.entries.iter().map(|entry| &*entry.name);
        let maps = declared::used_by(&selection.object, &programs.collect_vec())?;
        let function = &selection.function;
        let original = match self.maps_from {
            Some(spec) => Some(Original::named_by(spec, function, device)?),
            None => match Original::on(device, function, &maps) {
                Err(_) if self.is_forced => None,
                found => found?,
            },
        };
        // Someone has removed its filter, and its pins are all that is left of its maps.
        let left_behind = earlier.map(|earlier| Folder::new(&earlier.folder).of_maps());
        let original = original.or(left_behind.filter(|maps| maps.is_dir()).map(Original::Pins));
        let mut known = ledger.attachments.iter();
        let source = known.find(|known| original.as_ref().is_some_and(|own| own.is(known)));
        let request = takeover::Request {
            set_constants: source.map(|source| &source.set_constants[..]),
            manifest: &manifest,
            maps: &maps,
            original: original.as_ref(),
            is_forced: self.is_forced,
        };
        let takeover = request.plan(&mut selection, &mut self.presets)?;
        self.presets.device = device.traits()?;
        let instance =
            Instance::using(&takeover.existing, &selection, &self.presets, &device.netns)?;
        for slot in &takeover.emptied_slots {
            let array = &instance.linked.map(&slot.map)?.handle;
            // The stage is there only if the entry can reach it.
            let _ = array.delete(&slot.index.to_ne_bytes());
        }
        Ok(Loaded {
            program: instance.load(Variant::default())?,
            set_constants: takeover::set_constants(&maps, &instance, &as_written)?,
            traits: self.presets.device,
            needs_off: device::needs_off_on(device, &manifest)?,
            selection,
            manifest,
            maps,
            original,
            takeover,
            instance,
        })
    }

    /// For the last attachment in the ledger. If it fails, only its pins are left to remove.
    fn change(&self, device: &Device, loaded: &Loaded, ledger: &mut Ledger) -> Result<Changed> {
        let at = ledger.attachments.len() - 1;
        let folder = Folder::new(&ledger.attachments[at].folder);
        let needs_bpffs = |what: &str| {
            ensure!(
                pins::is_mounted(),
                "{what} must be pinned, and there is no bpffs at {0}: mount -t bpf bpf {0}",
                pins::BPFFS
            );
            Ok(())
        };
        let mut has_pins = false;
        for map in &loaded.maps {
            if !loaded.takeover.sources.contains_key(&map.name) {
                continue;
            }
            if map.is_program_array() {
                needs_bpffs(&format!("the program array {}", map.name))?;
            }
            if pins::is_mounted() {
                folder.pin_map(&map.name, &loaded.instance.linked.map(&map.name)?.handle)?;
                has_pins = true;
            }
        }
        for (path, map) in &loaded.takeover.pins {
            folder.claim(path, map)?;
        }

        let mut undo = UndoStack::default();
        let turned_off = device::disable_gro(device, &loaded.needs_off, self.is_forced, &mut undo)?;
        let sender = loaded
            .needs_segments()
            .then(|| device.stop_gso_from_sender(&mut undo));
        let sender = sender.transpose()?.flatten();
        let placement =
            device.put_first(&loaded.program, loaded.manifest.prefers_tcx, &mut undo)?;
        if let Placement::Link(link) = &placement {
            needs_bpffs("its TCX link")?;
            folder.pin_link(link)?;
        }
        // The original has run without these settings, so the export can for a moment.
        let written = loaded.instance.set_in_existing(
            &loaded.selection,
            &self.presets,
            &loaded.takeover.existing,
        )?;
        signals::check()?;

        ledger.changes.extend(undo.changes());
        ledger.save()?;
        undo.keep()?;
        ledger.attachments[at].is_complete = true;
        ledger.save()?;
        written.keep();
        Ok(Changed {
            is_at_tcx: matches!(placement, Placement::Link(_)),
            turned_off,
            sender,
            folder: has_pins.then_some(folder),
            replaced_an_earlier: false,
        })
    }
}

/// The export is known by its bytes or, if the file has changed or gone since, by its path.
pub fn detach(file: &Path, device: &str) -> Result<Document> {
    let (device, mut ledger) = claim(device)?;
    let (object, path) = (Object::read(file), absolute(file)?);
    let own = object.as_ref().ok().map(checksum);
    let all = || ledger.attachments.iter();
    let found = all().find(|known| Some(known.checksum) == own);
    let Some(found) = found
        .or_else(|| all().find(|known| known.file == path))
        .cloned()
    else {
        object?;
        if !ledger.attachments.is_empty() {
            let others = all().map(|known| &known.file).join(", ");
            bail!(
                "{} isn't attached to {}. These are: {others}",
                file.display(),
                device.name
            );
        }
        return Ok(words::of_absent(file, &device));
    };
    let steps = ledger.remove(&device, found.program_id)?;
    Ok(words::of_detached(&found.function, &device, &steps))
}

/// Locks the device, and undoes what a killed `attach` has left on it.
fn claim(name: &str) -> Result<(Device, Ledger)> {
    let netns = Netns::current()?;
    Ledger::forget_deleted_devices(&netns)?;
    let mut device = Device::find(&netns, name)?;
    device.claim()?;
    let mut ledger = Ledger::of(&device)?;
    for unfinished in ledger
        .attachments
        .clone()
        .iter()
        .filter(|known| !known.is_complete)
    {
        ledger.remove(&device, unfinished.program_id)?;
    }
    Ok((device, ledger))
}

fn checksum(object: &Object) -> u32 {
    let mut sum = flate2::Crc::new();
    sum.update(&object.bytes);
    sum.sum()
}

fn absolute(file: &Path) -> Result<String> {
    Ok(std::path::absolute(file)?.to_string_lossy().into())
}
