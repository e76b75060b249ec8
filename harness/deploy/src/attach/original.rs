//! Finds the loaded program whose maps and globals an export takes over.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};

use super::pins::PinDir;
use super::state::{AttachState, AttachedExport};
use hookbench_base::error::usage;
use hookbench_net::sys::loaded::{LoadedProgram, kernel_name, map_id};
use hookbench_net::testbed::Device;
use hookbench_rewrite::declared::DeclaredMap;

/// libxdp's program, whose functions are replaced by the real programs with freplace.
const DISPATCHER: &str = "xdp_dispatcher";

pub enum Original {
    /// The entry program, followed by every program that it can reach by tail calls.
    Loaded(Vec<LoadedProgram>),
    /// A directory in which its maps are pinned.
    Pins(PathBuf),
}

impl fmt::Display for Original {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Loaded(programs) => write!(out, "{} (id {})", programs[0].name, programs[0].id),
            Self::Pins(dir) => dir.display().fmt(out),
        }
    }
}

impl Original {
    /// `spec` is `IFACE`, `id:N`, or the path of a pinned program or of a directory of pinned maps.
    pub fn named_by(spec: &str, function: &str, target: &Device) -> Result<Self> {
        let found = if let Some(id) = spec.strip_prefix("id:") {
            let invalid = |_| usage(format!("{spec} is no program's id"));
            LoadedProgram::with_id(id.parse().map_err(invalid)?)
        } else if spec.contains('/') && Path::new(spec).is_dir() {
            return Ok(Self::Pins(spec.into()));
        } else if spec.contains('/') {
            LoadedProgram::pinned_at(Path::new(spec))
        } else {
            best_match(&Device::find(&target.netns, spec)?, function)?
                .with_context(|| format!("it has no XDP program, and no {function} at tc"))
        };
        with_tail_callees(found.with_context(|| format!("--maps-from {spec}"))?).map(Self::Loaded)
    }

    /// The program of this name at XDP, or else an earlier export of it at tc.
    ///
    /// Fails if the device's XDP program may be the original under another name, or may contain it.
    pub fn find_on(device: &Device, function: &str, maps: &[DeclaredMap]) -> Result<Option<Self>> {
        let Some(program) = best_match(device, function)? else {
            return Ok(None);
        };
        if program.is_named(function) {
            return Ok(Some(Self::Loaded(with_tail_callees(program)?)));
        }
        let (device, name, id) = (&device.name, program.name.clone(), program.id);
        let advice = "Name the original with --maps-from, or give --force to start from the object's own maps";
        ensure!(
            name != DISPATCHER,
            "{device} has libxdp's dispatcher, whose programs would all run before the export. \
             `xdp-loader status` has their ids. {advice}"
        );
        let programs = with_tail_callees(program)?;
        for map in maps.iter().filter(|map| !map.is_data_section()) {
            ensure!(
                maps_named_like(&programs, map)?.is_empty(),
                "the XDP program on {device} is {name} (id:{id}) and not {function}, but it has a map {} too. {advice}",
                map.name
            );
        }
        Ok(None)
    }

    pub fn program_id(&self) -> Option<u32> {
        match self {
            Self::Loaded(programs) => Some(programs[0].id),
            Self::Pins(_) => None,
        }
    }

    /// Its entry in `state`, if it is itself an export on that device.
    pub fn as_export<'s>(&self, state: &'s AttachState) -> Option<&'s AttachedExport> {
        state.exports.iter().find(|export| match self {
            Self::Loaded(programs) => programs[0].id == export.program_id,
            Self::Pins(dir) => *dir == PinDir::new(&export.pin_dir).maps(),
        })
    }
}

/// The first program of this name to run on the device, or else its XDP program.
fn best_match(device: &Device, function: &str) -> Result<Option<LoadedProgram>> {
    let at_xdp = device.xdp_program()?.map(|(_, id)| id);
    let ids = at_xdp.into_iter().chain(device.tc_programs()?);
    let programs: Vec<_> = ids.map(LoadedProgram::with_id).try_collect()?;
    let found = programs
        .into_iter()
        .find_or_first(|one| one.is_named(function));
    Ok(found.filter(|one| one.is_named(function) || Some(one.id) == at_xdp))
}

fn with_tail_callees(entry: LoadedProgram) -> Result<Vec<LoadedProgram>> {
    let mut programs = vec![entry];
    let mut visited = 0;
    while let Some(program) = programs.get(visited) {
        visited += 1;
        let is_array = |map: &&MapHandle| map.map_type() == MapType::ProgArray;
        let arrays = program.maps.iter().filter(is_array);
        let slots: Vec<_> = arrays.map(filled_slots).flatten_ok().try_collect()?;
        for (_, id) in slots {
            if programs.iter().all(|known| known.id != id) {
                programs.push(LoadedProgram::with_id(id)?);
            }
        }
    }
    Ok(programs)
}

/// The loaded maps that are named like `map`, each once, with a program that uses it.
/// libbpf prefixes a data section's name with the object's.
pub fn maps_named_like<'p>(
    programs: &'p [LoadedProgram],
    map: &DeclaredMap,
) -> Result<Vec<(&'p LoadedProgram, &'p MapHandle)>> {
    let name = kernel_name(&map.name);
    let (mut found, mut ids) = (Vec::new(), Vec::new());
    for program in programs {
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

/// The index and the program id of each filled slot of a program array.
pub fn filled_slots(array: &MapHandle) -> Result<Vec<(u32, u32)>> {
    let mut slots = Vec::new();
    for index in 0..array.max_entries() {
        let id = array.lookup(&index.to_ne_bytes(), MapFlags::ANY)?;
        slots.extend(id.map(|id| (index, bytemuck::pod_read_unaligned::<u32>(&id))));
    }
    Ok(slots)
}
