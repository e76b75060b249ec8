//! Finds the loaded program whose maps and globals an export is to take over.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};

use super::ledger::Attachment;
use super::pins::Folder;
use hookbench_base::error::usage;
use hookbench_net::sys::loaded::{LoadedProgram, kernel_name, map_id};
use hookbench_net::testbed::Device;
use hookbench_rewrite::declared::DeclaredMap;

/// libxdp's, which has the real programs attached to its own functions.
const DISPATCHER: &str = "xdp_dispatcher";

pub enum Original {
    Loaded(Chain),
    /// A folder in which its maps are pinned.
    Pins(PathBuf),
}

/// A loaded program, and after it all that it can tail-call.
pub struct Chain(Vec<LoadedProgram>);

impl fmt::Display for Original {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Loaded(chain) => write!(out, "{} (id {})", chain.entry().name, chain.entry().id),
            Self::Pins(folder) => folder.display().fmt(out),
        }
    }
}

impl Original {
    /// Reads `IFACE`, `id:N` or the path of a pin or of a folder of them.
    pub fn named_by(spec: &str, function: &str, beside: &Device) -> Result<Self> {
        let found = if let Some(id) = spec.strip_prefix("id:") {
            let id = id
                .parse()
                .map_err(|_| usage(format!("{spec} is no program's id")))?;
            LoadedProgram::with_id(id)
        } else if spec.contains('/') && Path::new(spec).is_dir() {
            return Ok(Self::Pins(spec.into()));
        } else if spec.contains('/') {
            LoadedProgram::pinned_at(Path::new(spec))
        } else {
            let device = Device::find(&beside.netns, spec)?;
            let mut all = attached_to(&device)?.into_iter();
            all.find(|program| program.is_named(function))
                .or(xdp_program(&device)?)
                .with_context(|| format!("it has no XDP program, and no {function} at tc"))
        };
        Chain::of(found.with_context(|| format!("--maps-from {spec}"))?).map(Self::Loaded)
    }

    pub(super) fn is(&self, export: &Attachment) -> bool {
        match self {
            Self::Loaded(chain) => chain.entry().id == export.program_id,
            Self::Pins(folder) => *folder == Folder::new(&export.folder).of_maps(),
        }
    }

    /// The program of this name at XDP, or else an earlier export of it at tc.
    ///
    /// Fails if another XDP program there may be the original under another name, or may be hiding it.
    pub fn on(device: &Device, function: &str, maps: &[DeclaredMap]) -> Result<Option<Self>> {
        let mut all = attached_to(device)?.into_iter();
        if let Some(program) = all.find(|program| program.is_named(function)) {
            return Ok(Some(Self::Loaded(Chain::of(program)?)));
        }
        let Some(other) = xdp_program(device)? else {
            return Ok(None);
        };
        let (name, id) = (other.name.clone(), other.id);
        let advice = "Name the original with --maps-from, or give --force to start from the object's own maps";
        if name == DISPATCHER {
            bail!(
                "{} has libxdp's dispatcher, whose programs would all run before the export. \
                 `xdp-loader status` has their ids. {advice}",
                device.name
            );
        }
        let other = Chain::of(other)?;
        for map in maps.iter().filter(|map| !map.is_data_section()) {
            if !other.maps_named_like(map)?.is_empty() {
                bail!(
                    "the XDP program on {} is {name} (id:{id}) and not {function}, but it has a map {} too. {advice}",
                    device.name,
                    map.name
                );
            }
        }
        Ok(None)
    }
}

impl Chain {
    fn of(entry: LoadedProgram) -> Result<Self> {
        let mut programs = vec![entry];
        let mut done = 0;
        while let Some(program) = programs.get(done) {
            done += 1;
            let mut ids = Vec::new();
            for map in program
                .maps
                .iter()
                .filter(|map| map.map_type() == MapType::ProgArray)
            {
                ids.extend(slots_of(map)?.into_iter().map(|(_, id)| id));
            }
            for id in ids {
                if programs.iter().all(|known| known.id != id) {
                    programs.push(LoadedProgram::with_id(id)?);
                }
            }
        }
        Ok(Self(programs))
    }

    pub fn entry(&self) -> &LoadedProgram {
        &self.0[0]
    }

    /// Each once, with a program that uses it. libbpf puts the object's name before a section's.
    pub fn maps_named_like(&self, map: &DeclaredMap) -> Result<Vec<(&LoadedProgram, &MapHandle)>> {
        let name = kernel_name(&map.name);
        let (mut found, mut ids) = (Vec::new(), Vec::new());
        for program in &self.0 {
            for live in &program.maps {
                let own = live.name().to_string_lossy();
                let is_like = own == name || map.is_data_section() && own.ends_with(&name);
                if is_like && !ids.contains(&map_id(live)?) {
                    ids.push(map_id(live)?);
                    found.push((program, live));
                }
            }
        }
        Ok(found)
    }
}

/// Each filled slot's index, and its program's id.
pub fn slots_of(array: &MapHandle) -> Result<Vec<(u32, u32)>> {
    let mut slots = Vec::new();
    for index in 0..array.max_entries() {
        let id = array.lookup(&index.to_ne_bytes(), MapFlags::ANY)?;
        slots.extend(id.map(|id| (index, bytemuck::pod_read_unaligned::<u32>(&id))));
    }
    Ok(slots)
}

fn xdp_program(device: &Device) -> Result<Option<LoadedProgram>> {
    let id = device.xdp_program()?.map(|(_, id)| id);
    id.map(LoadedProgram::with_id).transpose()
}

/// In the order in which they run.
fn attached_to(device: &Device) -> Result<Vec<LoadedProgram>> {
    let at_tc = device
        .tc_programs()?
        .into_iter()
        .map(LoadedProgram::with_id);
    xdp_program(device)?
        .map(Ok)
        .into_iter()
        .chain(at_tc)
        .collect()
}
