//! Finds a loaded program by its device, its id or its pin.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use libbpf_rs::{MapCore, MapType};

use super::matching::{filled_slots, maps_named_like};
use crate::sys::loaded::LoadedProgram;
use crate::testbed::{Device, Netns};
use hookbench_base::error::usage;
use hookbench_rewrite::declared::DeclaredMap;

/// libxdp's program, whose functions are replaced by the real programs with freplace.
const DISPATCHER: &str = "xdp_dispatcher";

pub enum Original {
    /// The entry program, followed by every program that it can reach by tail calls, and the device by
    /// which it was found.
    Loaded(Vec<LoadedProgram>, Option<Device>),
    /// A directory in which its maps are pinned.
    Pins(PathBuf),
}

impl fmt::Display for Original {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Loaded(programs, _) => programs[0].fmt(out),
            Self::Pins(dir) => dir.display().fmt(out),
        }
    }
}

impl Original {
    /// `spec` is `IFACE`, `id:N`, or the path of a pinned program or of a directory of pinned maps.
    /// Among a device's programs, it prefers one that is named like any of `functions`.
    pub fn named_by(spec: &str, functions: &[&str], netns: &Arc<Netns>) -> Result<Self> {
        let find = || -> Result<Self> {
            let mut device = None;
            let program = if let Some(id) = spec.strip_prefix("id:") {
                let invalid = |_| usage("that is no program's id");
                LoadedProgram::with_id(id.parse().map_err(invalid)?)?
            } else if spec.contains('/') && Path::new(spec).is_dir() {
                return Ok(Self::Pins(spec.into()));
            } else if spec.contains('/') {
                LoadedProgram::pinned_at(Path::new(spec))?
            } else {
                let names = functions.join(" or ");
                best_match(device.insert(Device::find(netns, spec)?), functions)?
                    .with_context(|| format!("it has no XDP program, and no {names} at tc"))?
            };
            let programs = with_tail_callees(behind_dispatcher(program, functions)?)?;
            Ok(Self::Loaded(programs, device))
        };
        find().with_context(|| format!("--maps-from {spec}"))
    }

    /// The program of this name at XDP, or else an earlier export of it at tc.
    ///
    /// Fails if the device's XDP program may be the original under another name, or may contain it.
    pub fn find_on(device: &Device, function: &str, maps: &[DeclaredMap]) -> Result<Option<Self>> {
        let Some(program) = best_match(device, &[function])? else {
            return Ok(None);
        };
        if program.is_named(function) {
            return Ok(Some(Self::Loaded(
                with_tail_callees(program)?,
                Some(device.clone()),
            )));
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

    /// The name and the ifindex of the device that was named, or else of any that runs it at XDP.
    pub(super) fn device(&self) -> Result<Option<(String, u32)>> {
        let Self::Loaded(programs, named) = self else {
            return Ok(None);
        };
        let runs_it = |device: &Device| {
            let Ok(Some((_, id))) = device.xdp_program() else {
                return false;
            };
            let calls_it =
                |called: Vec<LoadedProgram>| called.iter().any(|one| one.id == programs[0].id);
            let dispatcher = LoadedProgram::with_id(id)
                .ok()
                .filter(|one| one.name == DISPATCHER);
            id == programs[0].id
                || dispatcher.is_some_and(|one| one.extensions().is_ok_and(calls_it))
        };
        let found = match named {
            Some(device) => Some(device.clone()),
            None => Device::find(&Netns::current()?, "lo")?
                .all_with_xdp()?
                .into_iter()
                .rfind(runs_it),
        };
        Ok(found.map(|device| (device.name, device.ifindex)))
    }

    /// `None` if only its maps are known.
    pub fn entry(&self) -> Option<&LoadedProgram> {
        match self {
            Self::Loaded(programs, _) => programs.first(),
            Self::Pins(_) => None,
        }
    }
}

fn is_any_of(program: &LoadedProgram, functions: &[&str]) -> bool {
    functions.iter().any(|function| program.is_named(function))
}

/// The first program with one of these names to run on the device, or else its XDP program.
fn best_match(device: &Device, functions: &[&str]) -> Result<Option<LoadedProgram>> {
    let at_xdp = device.xdp_program()?.map(|(_, id)| id);
    let ids = at_xdp.into_iter().chain(device.tc_programs()?);
    let programs: Vec<_> = ids.map(LoadedProgram::with_id).try_collect()?;
    let found = programs
        .into_iter()
        .find_or_first(|one| is_any_of(one, functions));
    Ok(found.filter(|one| is_any_of(one, functions) || Some(one.id) == at_xdp))
}

/// The one program that a dispatcher calls, or the one with such a name. Any other program is itself.
fn behind_dispatcher(program: LoadedProgram, functions: &[&str]) -> Result<LoadedProgram> {
    if program.name != DISPATCHER {
        return Ok(program);
    }
    let mut called = program.extensions()?;
    let all = called.iter().join(", ");
    if called.len() > 1 {
        called.retain(|one| is_any_of(one, functions));
    }
    called.into_iter().exactly_one().ok().with_context(|| {
        format!("that is libxdp's dispatcher. Name one of its programs as id:N from: {all}")
    })
}

fn with_tail_callees(entry: LoadedProgram) -> Result<Vec<LoadedProgram>> {
    let mut programs = vec![entry];
    let mut visited = 0;
    while let Some(program) = programs.get(visited) {
        visited += 1;
        let arrays = program.maps.iter();
        let arrays = arrays.filter(|map| map.map_type() == MapType::ProgArray);
        let slots: Vec<_> = arrays.map(filled_slots).flatten_ok().try_collect()?;
        for (_, id) in slots {
            if programs.iter().all(|known| known.id != id) {
                programs.push(LoadedProgram::with_id(id)?);
            }
        }
    }
    Ok(programs)
}
