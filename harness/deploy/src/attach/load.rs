//! Loads an export with the maps of its original. It changes nothing outside this process.

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;

use super::device::counts_segments;
use super::map_plan::{self, MapPlan, MapPlanner};
use super::pins::PinDir;
use super::state::{AttachState, AttachedExport};
use hookbench_net::program::live::Original;
use hookbench_net::program::{Instance, ProgramConfig};
use hookbench_net::sys::bpf::Program;
use hookbench_net::testbed::Device;
use hookbench_record::model::DeviceTraits;
use hookbench_rewrite::bytecode::frame::Instrumentation;
use hookbench_rewrite::declared::{self, DeclaredMap};
use hookbench_rewrite::export::Manifest;
use hookbench_rewrite::{Object, Selection};

pub struct Attach<'a> {
    pub file: &'a Path,
    pub device: &'a str,
    pub config: ProgramConfig,
    pub maps_from: Option<&'a str>,
    pub is_forced: bool,
}

pub struct LoadedExport {
    pub selection: Selection,
    pub manifest: Manifest,
    pub maps: Vec<DeclaredMap>,
    pub original: Option<Original>,
    pub plan: MapPlan,
    pub instance: Instance,
    pub program: Program,
    /// What the export was told about the device.
    pub traits: DeviceTraits,
    /// The constants whose values aren't the object's.
    pub changed_constants: Vec<String>,
}

impl Attach<'_> {
    /// `replaced` is the earlier export of the same file, if there is one on the device.
    pub(super) fn load(
        &mut self,
        object: Object,
        manifest: Manifest,
        device: &Device,
        state: &AttachState,
        replaced: Option<&AttachedExport>,
    ) -> Result<LoadedExport> {
        let unmodified = object.bytes.clone();
        let mut selection = object.select_function(&manifest.entry)?;
        let programs = selection.object.entries.iter().map(|entry| &*entry.name);
        let maps = declared::used_by(&selection.object, &programs.collect_vec())?;
        let original = match self.maps_from {
            Some(spec) => Some(Original::named_by(
                spec,
                &[&selection.function],
                &device.netns,
            )?),
            None => match Original::find_on(device, &selection.function, &maps) {
                Err(_) if self.is_forced => None,
                found => found?,
            },
        };
        // If someone has removed the earlier export's filter, its maps live on in its pins.
        let orphaned = replaced.map(|export| PinDir::new(&export.pin_dir).maps());
        let original = original.or(orphaned.filter(|maps| maps.is_dir()).map(Original::Pins));
        let as_export = original
            .as_ref()
            .and_then(|found| state.export_that_is(found));
        let planner = MapPlanner {
            constants_to_copy: as_export.map(|export| &export.changed_constants[..]),
            manifest: &manifest,
            maps: &maps,
            original: original.as_ref(),
            is_forced: self.is_forced,
        };
        let plan = planner.plan(&mut selection, &mut self.config)?;
        self.config.device = device.traits()?;
        if counts_segments(&manifest, self.config.device) && device.may_get_skbs_past_its_peer()? {
            self.config.device.gso_is_from_gro = Some(false);
        }
        let instance = Instance::using(&plan.reused, &selection, &self.config, &device.netns)?;
        Ok(LoadedExport {
            program: instance.load(Instrumentation::default())?,
            changed_constants: map_plan::changed_constants(&maps, &instance, &unmodified)?,
            traits: self.config.device,
            selection,
            manifest,
            maps,
            original,
            plan,
            instance,
        })
    }
}
