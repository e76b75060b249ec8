//! A BPF object file, and the programs in it.

use std::ffi::CString;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use libbpf_sys as k;
use object::{Architecture, Object as _, ObjectSection, ObjectSymbol};

use crate::btf::Btf;
use crate::bytecode::{calls, helpers};
use crate::elf;
use hookbench_base::files;
use hookbench_record::model::Family;

const MAX_BYTES: u64 = 64 << 20;

#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum ProgramRole {
    Device(Family),
    /// XDP that runs from a devmap or cpumap entry.
    MapEntry,
    Unrelated,
}

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct ObjectProgram {
    pub name: String,
    pub section: String,
    pub role: ProgramRole,
    /// Whether the source puts it in a prog array.
    pub(crate) is_tail_called: bool,
    /// Neither its section nor its BTF gives its type, so it takes that of its tail caller.
    pub(crate) is_of_either_family: bool,
}

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Object {
    /// The file's name without its folder, or a built-in program's name.
    pub name: String,
    pub bytes: Vec<u8>,
    pub entries: Vec<ObjectProgram>,
    pub license: String,
    pub has_legacy_maps: bool,
    /// The maps with a `pinning` value that libbpf doesn't know. In `bytes` they are unpinned.
    pub dropped_pins: Vec<String>,
}

impl Object {
    pub fn parse(name: &str, bytes: Vec<u8>) -> Result<Self> {
        ensure!(
            bytes.starts_with(b"\x7fELF"),
            "it is not an ELF file; compile with clang -target bpf -c"
        );
        let (bytes, dropped_pins) = elf::normalized(&bytes)?;
        let file = elf::parse(&bytes)?;
        let architecture = file.architecture();
        ensure!(
            architecture == Architecture::Bpf,
            "it is built for {architecture:?}, not BPF; compile with clang -target bpf"
        );
        ensure!(
            file.is_little_endian(),
            "it is big-endian BPF; compile with clang -target bpfel"
        );
        for section in file.sections() {
            section.data().ok().context(elf::DAMAGED)?;
        }

        let btf = Btf::of_file(&file);
        let tail_calls = elf::declared_tail_calls(&bytes)?;
        let mut entries = Vec::new();
        for symbol in elf::functions(&file) {
            let name = symbol.name()?;
            if let Some(section) = elf::section_of(&file, &symbol).filter(elf::holds_programs) {
                let section = section.name()?;
                let context = btf.as_ref().and_then(|btf| btf.first_parameter(name));
                entries.push(ObjectProgram {
                    name: name.into(),
                    section: section.into(),
                    role: role(section, context.as_deref()),
                    is_tail_called: tail_calls.iter().any(|call| call.function == name),
                    is_of_either_family: context.is_none()
                        && elf::slot_in_section_name(section).is_some(),
                });
            }
        }
        let license = elf::section_data(&file, "license").unwrap_or_default();
        let license = license.split(|&byte| byte == 0).next().unwrap_or_default();
        let is_legacy_maps = |section: &str| section == "maps" || section.starts_with("maps/");
        Ok(Self {
            name: name.into(),
            entries,
            license: String::from_utf8_lossy(license).into_owned(),
            has_legacy_maps: file.sections().flat_map(|s| s.name()).any(is_legacy_maps),
            bytes,
            dropped_pins,
        })
    }

    pub fn read(path: &Path) -> Result<Self> {
        let object = Self::parse(&files::name_of(path), files::read(path, MAX_BYTES)?);
        object.with_context(|| path.display().to_string())
    }

    /// Changes a data section's initial contents. Does nothing if there is no such section.
    pub fn overwrite(&mut self, section: &str, offset: usize, bytes: &[u8]) -> Result<()> {
        let file = elf::parse(&self.bytes)?;
        if let Some((start, size)) = file.section_by_name(section).and_then(|s| s.file_range()) {
            let section = &mut self.bytes[start as usize..][..size as usize];
            let target = section.get_mut(offset..offset + bytes.len());
            target.context(elf::DAMAGED)?.copy_from_slice(bytes);
        }
        Ok(())
    }

    pub fn entry(&self, name: &str) -> Option<&ObjectProgram> {
        self.entries.iter().find(|entry| entry.name == name)
    }

    pub fn may_redirect(&self) -> bool {
        self.calls(|helper| [k::BPF_FUNC_redirect, k::BPF_FUNC_redirect_map].contains(&helper))
    }

    pub fn looks_up_routes(&self) -> bool {
        self.calls(|helper| [k::BPF_FUNC_fib_lookup, k::BPF_FUNC_redirect_neigh].contains(&helper))
    }

    pub fn reads_a_clock(&self) -> bool {
        self.calls(|helper| helpers::CLOCKS.contains(&helper))
    }

    /// Whether it calls any helper or kfunc that [`calls`] counts.
    pub fn has_calls_to_count(&self) -> bool {
        let externs = elf::undefined_symbols(&self.bytes).unwrap_or_default();
        self.calls(|helper| calls::classify_helper(helper).is_some())
            || (externs.iter()).any(|name| calls::LOOKUP_KFUNCS.contains(&&**name))
    }

    /// Whether any of its code calls a helper for which `is_wanted` holds.
    fn calls(&self, is_wanted: impl Fn(u32) -> bool) -> bool {
        let call = (k::BPF_JMP | k::BPF_CALL).to_le_bytes();
        let Ok(file) = elf::parse(&self.bytes) else {
            return false;
        };
        let code = file.sections().filter(elf::is_code).flat_map(|s| s.data());
        code.flat_map(|code| code.as_chunks::<8>().0).any(|insn| {
            insn.starts_with(&call) && is_wanted((u64::from_le_bytes(*insn) >> 32) as u32)
        })
    }
}

/// Splits `TYPE/EXTRAS`. A leading question mark only turns off libbpf's autoload.
pub(crate) fn split_section_name(section: &str) -> (&str, &str) {
    let section = section.trim_start_matches('?');
    section.split_once('/').unwrap_or((section, ""))
}

/// Goes by the section name or, if libbpf doesn't know that, by the type of the first argument.
fn role(section: &str, context: Option<&str>) -> ProgramRole {
    const TC_PREFIXES: [&str; 5] = ["tc", "cls", "classifier", "ingress", "egress"];
    let (kind, rest) = split_section_name(section);
    match (kind, rest, context) {
        ("xdp" | "xdp.frags", "devmap" | "cpumap", _) | ("xdp_devmap" | "xdp_cpumap", ..) => {
            ProgramRole::MapEntry
        }
        ("xdp" | "xdp.frags", ..) => ProgramRole::Device(Family::Xdp),
        ("tc" | "tcx" | "classifier" | "action", ..) => ProgramRole::Device(Family::Tc),
        _ if knows_section(section.trim_start_matches('?')) => ProgramRole::Unrelated,
        (.., Some("xdp_md")) => ProgramRole::Device(Family::Xdp),
        (.., Some("__sk_buff")) => ProgramRole::Device(Family::Tc),
        (.., Some(_)) => ProgramRole::Unrelated,
        _ if TC_PREFIXES.iter().any(|tc| kind.starts_with(tc)) => ProgramRole::Device(Family::Tc),
        _ => ProgramRole::Device(Family::Xdp),
    }
}

/// Whether libbpf gives the programs in a section of this name a type.
fn knows_section(section: &str) -> bool {
    let (Ok(name), mut kind, mut attach) = (CString::new(section), 0, 0) else {
        return false;
    };
    // SAFETY: the name is a C string and both results are writable.
    unsafe { k::libbpf_prog_type_by_name(name.as_ptr(), &mut kind, &mut attach) == 0 }
}
