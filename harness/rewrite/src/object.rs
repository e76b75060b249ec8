//! What an object file holds, read without the kernel's help.

use std::ffi::CString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use object::{Architecture, Object as _, ObjectSection, ObjectSymbol, SectionKind, SymbolKind};

use crate::btf::Btf;
use crate::bytecode::calls;
use crate::elf;
use hookbench_base::error::usage;
use hookbench_base::files;
use hookbench_record::model::{BuiltIn, Family, ProgramName};

const MAX_BYTES: u64 = 64 << 20;

#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Role {
    Device(Family),
    /// XDP that runs from a devmap or cpumap entry.
    MapEntry,
    Unrelated,
}

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Entry {
    pub name: String,
    pub section: String,
    pub role: Role,
    /// Whether the source puts it in a program array.
    pub is_tail_called: bool,
    /// Nothing says what it was written for, so it goes with whichever program tail-calls it.
    pub is_of_either_family: bool,
}

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Object {
    /// The file's name without its folder, or a built-in program's name.
    pub name: String,
    pub bytes: Vec<u8>,
    pub entries: Vec<Entry>,
    pub license: String,
    pub has_legacy_maps: bool,
    /// The maps whose way of pinning libbpf doesn't know. In `bytes` they have none.
    pub dropped_pins: Vec<String>,
}

/// One function of an object, chosen to be attached.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Selection {
    pub object: Object,
    pub function: String,
    pub written_for: Family,
    /// The file, as the user named it. A built-in program has none.
    pub path: Option<PathBuf>,
    pub built_in: Option<BuiltIn>,
}

impl Object {
    pub fn parse(name: &str, bytes: Vec<u8>) -> Result<Self> {
        ensure!(
            bytes.starts_with(b"\x7fELF"),
            "it is not an ELF file; compile with clang -target bpf -c"
        );
        let (bytes, dropped_pins) = elf::modernised(&bytes)?;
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

        let data = |name| {
            file.section_by_name(name)
                .and_then(|section| section.data().ok())
        };
        let btf = data(".BTF").and_then(|bytes| Btf::parse(bytes).ok());
        let tail_calls = elf::declared_tail_calls(&bytes)?;
        let mut entries = Vec::new();
        for symbol in file
            .symbols()
            .filter(|symbol| symbol.kind() == SymbolKind::Text)
        {
            let Some(index) = symbol.section_index() else {
                continue;
            };
            let section = file.section_by_index(index)?;
            let name = symbol.name()?;
            let section_name = section.name()?;
            if section.kind() == SectionKind::Text && !section_name.starts_with(".text") {
                let context = btf.as_ref().and_then(|btf| btf.first_parameter(name));
                let role = role(section_name, context.as_deref());
                entries.push(Entry {
                    name: name.into(),
                    section: section_name.into(),
                    role,
                    is_tail_called: tail_calls.iter().any(|call| call.function == name),
                    is_of_either_family: context.is_none()
                        && elf::slot_in_section_name(section_name).is_some(),
                });
            }
        }
        let license = data("license")
            .unwrap_or_default()
            .split(|&byte| byte == 0)
            .next();
        let license = String::from_utf8_lossy(license.unwrap_or_default()).into_owned();
        let has_legacy_maps = file.sections().any(|s| {
            s.name()
                .is_ok_and(|n| n == "maps" || n.starts_with("maps/"))
        });
        Ok(Self {
            name: name.into(),
            bytes,
            entries,
            license,
            has_legacy_maps,
            dropped_pins,
        })
    }

    pub fn read(path: &Path) -> Result<Self> {
        let object = Self::parse(&files::name_of(path), files::read(path, MAX_BYTES)?);
        object.with_context(|| path.display().to_string())
    }

    /// Changes what a data section starts with. An object without that section stays as it is.
    pub fn overwrite(&mut self, section: &str, offset: usize, bytes: &[u8]) -> Result<()> {
        let file = elf::parse(&self.bytes)?;
        let Some((start, size)) = file
            .section_by_name(section)
            .and_then(|found| found.file_range())
        else {
            return Ok(());
        };
        let place =
            self.bytes[start as usize..][..size as usize].get_mut(offset..offset + bytes.len());
        place.context(elf::DAMAGED)?.copy_from_slice(bytes);
        Ok(())
    }

    pub fn select_function(self, name: &str) -> Result<Selection> {
        self.select(Some(name), Family::Tc)
    }

    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.name == name)
    }

    pub fn may_redirect(&self) -> bool {
        use libbpf_sys as k;
        let helpers = [k::BPF_FUNC_redirect, k::BPF_FUNC_redirect_map];
        self.calls(|helper| helpers.contains(&helper))
    }

    pub fn looks_up_routes(&self) -> bool {
        use libbpf_sys as k;
        self.calls(|helper| [k::BPF_FUNC_fib_lookup, k::BPF_FUNC_redirect_neigh].contains(&helper))
    }

    pub fn reads_a_clock(&self) -> bool {
        self.calls(|helper| crate::bytecode::steady::CLOCKS.contains(&helper))
    }

    /// Whether counting its calls could show anything.
    pub fn has_calls_to_count(&self) -> bool {
        let names_a_lookup = |file: object::File| {
            let mut names = file.symbols().filter_map(|symbol| symbol.name().ok());
            names.any(|name| calls::LOOKUP_KFUNCS.contains(&name))
        };
        self.calls(calls::is_counted_helper) || elf::parse(&self.bytes).is_ok_and(names_a_lookup)
    }

    /// Whether any of its code calls such a helper.
    fn calls(&self, is_wanted: impl Fn(u32) -> bool) -> bool {
        let call = (libbpf_sys::BPF_JMP | libbpf_sys::BPF_CALL).to_le_bytes();
        let Ok(file) = elf::parse(&self.bytes) else {
            return false;
        };
        let code = file
            .sections()
            .filter(|section| section.kind() == SectionKind::Text)
            .flat_map(|section| section.data());
        code.flat_map(|code| code.as_chunks::<8>().0).any(|insn| {
            insn.starts_with(&call) && is_wanted((u64::from_le_bytes(*insn) >> 32) as u32)
        })
    }

    /// Chooses by function or section name; without one, the only program for `preferred`.
    fn select(self, wanted: Option<&str>, preferred: Family) -> Result<Selection> {
        let those = |keep: &dyn Fn(&Entry) -> bool| -> Vec<&Entry> {
            self.entries.iter().filter(|entry| keep(entry)).collect()
        };
        let network = those(&|entry| entry.role != Role::Unrelated);
        if network.is_empty() {
            let sections: Vec<&str> = self
                .entries
                .iter()
                .map(|entry| entry.section.as_str())
                .collect();
            let why = if sections.is_empty() {
                "no function has a section of its own, such as SEC(\"xdp\"), or its symbols were stripped".into()
            } else {
                format!("its sections are {}", sections.join(", "))
            };
            bail!("{}: it holds no XDP or tc program: {why}", self.name);
        }
        let choices = match wanted {
            Some(name) => vec![those(&|e| e.name == name), those(&|e| e.section == name)],
            None => vec![
                those(&|entry| entry.role == Role::Device(preferred) && !entry.is_tail_called),
                those(&|entry| matches!(entry.role, Role::Device(_)) && !entry.is_tail_called),
                those(&|entry| entry.role == Role::Device(preferred)),
                those(&|entry| matches!(entry.role, Role::Device(_))),
                network.clone(),
            ],
        };
        let chosen = choices
            .into_iter()
            .find(|choice| !choice.is_empty())
            .unwrap_or_default();
        let [entry] = chosen[..] else {
            let problem = match wanted {
                Some(name) if chosen.is_empty() => format!("has no program named {name}"),
                _ => "holds several programs".into(),
            };
            let names: Vec<&str> = network.iter().map(|entry| entry.name.as_str()).collect();
            let file = &self.name;
            let names = names.join(", ");
            return Err(usage(format!(
                "{file} {problem}; choose one with {file}:FUNCTION from: {names}"
            )));
        };
        let Entry {
            name,
            section,
            role,
            ..
        } = entry.clone();
        match role {
            Role::Device(written_for) => Ok(Selection {
                object: self,
                function: name,
                written_for,
                path: None,
                built_in: None,
            }),
            Role::MapEntry => bail!(
                "{name} (section {section}) runs from a devmap or cpumap entry, not on a device, \
                 and tc has no counterpart to that"
            ),
            Role::Unrelated => {
                bail!("{name} (section {section}) is neither an XDP nor a tc program")
            }
        }
    }
}

impl Selection {
    pub fn can_tail_call(&self, function: &str) -> bool {
        self.object.entry(function).is_some_and(|entry| {
            entry.role == Role::Device(self.written_for) || entry.is_of_either_family
        })
    }

    /// An array of tc programs is no concern of the XDP program in the same file.
    pub fn declared_tail_calls(&self) -> Result<Vec<elf::TailCall>> {
        let mut calls = elf::declared_tail_calls(&self.object.bytes)?;
        calls.retain(|call| self.can_tail_call(&call.function));
        Ok(calls)
    }

    /// The name of its section or function, if that says that it is meant for egress.
    pub fn sign_of_egress(&self) -> Option<String> {
        let section = &self.object.entry(&self.function)?.section;
        let says_so = |name: &&String| {
            name.split(|c: char| !c.is_alphabetic())
                .any(|word| word.eq_ignore_ascii_case("egress"))
        };
        [section, &self.function].into_iter().find(says_so).cloned()
    }

    /// Whether its section asks for `BPF_F_XDP_HAS_FRAGS`.
    pub fn takes_fragments(&self) -> bool {
        let entry = self.object.entry(&self.function);
        entry.is_some_and(|entry| kind_and_rest(&entry.section).0 == "xdp.frags")
    }

    /// Reads `NAME`, `FILE` or `FILE:FUNCTION`.
    pub fn open(spec: &str, preferred: Family) -> Result<Self> {
        let built_in = hookbench_programs::BUILT_IN;
        if let Some((name, bytes)) = built_in.iter().find(|(name, _)| *name == spec) {
            return Ok(Self {
                built_in: Some(name.parse()?),
                ..Object::parse(name, bytes.to_vec())?.select(None, preferred)?
            });
        }
        let (path, function) = Self::split(spec);
        if !path.exists() && !spec.contains(['/', '.']) {
            let names: Vec<&str> = built_in.iter().map(|(name, _)| *name).collect();
            let names = names.join(", ");
            return Err(usage(format!(
                "{spec} is neither a file nor a built-in program ({names})"
            )));
        }
        let object = Object::read(path)?;
        Ok(Self {
            path: Some(path.into()),
            ..object.select(function, preferred)?
        })
    }

    /// A colon may be part of the file's name, so an existing file wins.
    pub fn split(spec: &str) -> (&Path, Option<&str>) {
        match spec.rsplit_once(':') {
            Some((path, function)) if !Path::new(spec).exists() => {
                (Path::new(path), Some(function))
            }
            _ => (Path::new(spec), None),
        }
    }

    pub fn label(&self) -> ProgramName {
        match self.built_in {
            Some(name) => ProgramName::BuiltIn(name),
            None => ProgramName::Users {
                file: self.object.name.clone(),
                function: self.function.clone(),
            },
        }
    }
}

/// A question mark only tells libbpf not to load it unasked.
fn kind_and_rest(section: &str) -> (&str, &str) {
    let section = section.trim_start_matches('?');
    section.split_once('/').unwrap_or((section, ""))
}

/// The section name decides; where it is one that libbpf doesn't know, the argument's type does.
fn role(section: &str, context: Option<&str>) -> Role {
    let (kind, rest) = kind_and_rest(section);
    match (kind, rest, context) {
        ("xdp" | "xdp.frags", "devmap" | "cpumap", _) | ("xdp_devmap" | "xdp_cpumap", ..) => {
            Role::MapEntry
        }
        ("xdp" | "xdp.frags", ..) => Role::Device(Family::Xdp),
        ("tc" | "tcx" | "classifier" | "action", ..) => Role::Device(Family::Tc),
        _ if knows_section(section.trim_start_matches('?')) => Role::Unrelated,
        (.., Some("xdp_md")) => Role::Device(Family::Xdp),
        (.., Some("__sk_buff")) => Role::Device(Family::Tc),
        (.., Some(_)) => Role::Unrelated,
        _ if ["tc", "cls", "classifier", "ingress", "egress"]
            .iter()
            .any(|p| kind.starts_with(p)) =>
        {
            Role::Device(Family::Tc)
        }
        _ => Role::Device(Family::Xdp),
    }
}

/// Whether libbpf gives the programs in a section of this name a type.
fn knows_section(section: &str) -> bool {
    let (Ok(name), mut kind, mut attach) = (CString::new(section), 0, 0) else {
        return false;
    };
    // SAFETY: the name is a C string and both results are writable.
    unsafe { libbpf_sys::libbpf_prog_type_by_name(name.as_ptr(), &mut kind, &mut attach) == 0 }
}
